//! Carries out an outside action, its look-up and its compensation.

use std::time::Duration;

use mongodb::bson::Bson;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    ActionError, Saga, SagaError, StepState,
    body::OUT_OF_TIME,
    error::Verdict,
    limits::{LONGEST_TIME, clip, encode},
    progress::Task,
    record::{Entry, step_key},
};
use crate::Backoff;

const STOPPED: &str = "the saga was stopped";

/// One attempt at an outside action, its look-up or its compensation.
#[derive(Debug)]
pub struct Call {
    key: String,
    attempt: u32,
    until: Instant,
}

impl Call {
    /// The idempotency key: under 40 ASCII letters, digits and `-`. It is the same for every attempt
    /// by any worker, and for the look-up. A compensation's is its step's with `-undo` added.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// This attempt's number, from 1. No two attempts at an action share one, even across workers.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The time until this attempt is dropped.
    pub fn remaining(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }

    async fn bounded<T>(
        &self,
        work: impl Future<Output = Result<T, ActionError>>,
    ) -> Result<T, ActionError> {
        let ended = timeout_at(self.until, work).await;
        ended.unwrap_or_else(|_| Err(ActionError::unknown("it gave no answer in time")))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Attempts<'s> {
    pub saga: &'s Saga,
    pub backoff: Backoff,
    pub limit: Duration,
}

impl Attempts<'_> {
    pub fn flaw(&self) -> Option<String> {
        if self.limit.is_zero() {
            return Some("its attempt limit must be above zero".to_owned());
        }
        self.backoff.validate("backoff").err().map(clip)
    }

    fn call(&self, entry: &Entry, suffix: &str, attempt: u32, deadline: Instant) -> Call {
        Call {
            key: step_key(&self.saga.lease.run, entry.position) + suffix,
            attempt,
            until: deadline.min(Instant::now() + self.limit.min(LONGEST_TIME)),
        }
    }

    /// When to make retry number `retry`, if there is to be one.
    fn retry_at(&self, error: &ActionError, retry: u32, deadline: Instant) -> Option<Instant> {
        let pause = self.backoff.pause(retry, fastrand::f64())?;
        let at = Instant::now() + pause.min(LONGEST_TIME);
        (error.verdict != Verdict::Refused && at < deadline).then_some(at)
    }

    fn obstacle(&self) -> Option<&'static str> {
        if self.saga.read(|progress| progress.cause.is_some()) {
            return Some(STOPPED);
        }
        (Instant::now() >= self.saga.lease.deadline).then_some(OUT_OF_TIME)
    }

    pub async fn forward<T: Serialize + DeserializeOwned>(
        self,
        mut entry: Entry,
        task: Task,
        work: impl AsyncFnOnce(&Call) -> Result<T, ActionError> + Clone,
        look_up: Option<impl AsyncFnOnce(&Call) -> Result<Option<T>, ActionError> + Clone>,
    ) -> Result<Entry, SagaError> {
        let (saga, deadline) = (self.saga, self.saga.lease.deadline);
        // Only a result or the look-up removes doubt: a later refusal speaks for its attempt alone.
        let mut in_doubt = task == Task::Reopen;
        let mut retry = 0;
        let error = loop {
            if self.obstacle().is_none() {
                entry.state = StepState::Started;
                entry.attempts = entry.attempts.saturating_add(1);
                entry = saga.record(entry).await?;
            }
            if let Some(obstacle) = self.obstacle() {
                break match entry.error.take() {
                    Some(last) => clip(format_args!("{obstacle}, after: {last}")),
                    None => obstacle.to_owned(),
                };
            }
            let call = self.call(&entry, "", entry.attempts, deadline);
            let ended = call.bounded(work.clone()(&call)).await.map(stored);
            let error = match ended {
                Ok(result) => return saga.record(with_result(entry, result)).await,
                Err(error) => error,
            };
            in_doubt |= error.verdict == Verdict::Unknown;
            retry += 1;
            let Some(at) = self.retry_at(&error, retry, deadline) else {
                break error.message;
            };
            entry.error = Some(error.message);
            let _ = timeout_at(at, saga.until(|progress| progress.cause.is_some())).await;
        };
        let unknown = |entry: Entry, why: &str| {
            entry.ended(StepState::Unknown, clip(format_args!("{error}; {why}")))
        };
        let entry = match look_up {
            _ if !in_doubt => entry.ended(StepState::Failed, error),
            None => unknown(entry, "the step has no look-up"),
            Some(look_up) => match self.ask(&entry, look_up).await {
                Ok(Some(result)) => with_result(entry, result),
                Ok(None) => entry.ended(StepState::Failed, error),
                Err(why) => unknown(entry, &format!("the look-up failed: {why}")),
            },
        };
        saga.record(entry).await
    }

    async fn ask<T: Serialize + DeserializeOwned>(
        &self,
        entry: &Entry,
        look_up: impl AsyncFnOnce(&Call) -> Result<Option<T>, ActionError> + Clone,
    ) -> Result<Option<Result<Bson, String>>, String> {
        let (deadline, mut attempt) = (self.saga.undo_deadline(), 0);
        loop {
            attempt += 1;
            let call = self.call(entry, "", attempt, deadline);
            let error = match call.bounded(look_up.clone()(&call)).await {
                Ok(found) => return Ok(found.map(stored)),
                Err(error) => error,
            };
            let at = self.retry_at(&error, attempt, deadline);
            sleep_until(at.ok_or(error.message)?).await;
        }
    }

    pub async fn backward<T: DeserializeOwned>(
        self,
        mut entry: Entry,
        undo: impl AsyncFnOnce(&Call, T) -> Result<(), ActionError> + Clone,
    ) -> Result<Entry, SagaError> {
        let (deadline, mut retry) = (self.saga.undo_deadline(), 0);
        // A later refusal speaks for its attempt alone, so only a success removes doubt.
        let mut unless_undone = match entry.state {
            StepState::Undoing | StepState::UndoUnknown => StepState::UndoUnknown,
            _ => StepState::UndoFailed,
        };
        let entry = loop {
            entry.state = StepState::Undoing;
            entry.undo_attempts = entry.undo_attempts.saturating_add(1);
            entry = self.saga.record(entry).await?;
            let call = self.call(&entry, "-undo", entry.undo_attempts, deadline);
            let value = entry.value()?;
            let Err(error) = call.bounded(undo.clone()(&call, value)).await else {
                let state = StepState::Undone;
                break Entry { state, ..entry };
            };
            if error.verdict == Verdict::Unknown {
                unless_undone = StepState::UndoUnknown;
            }
            retry += 1;
            match self.retry_at(&error, retry, deadline) {
                Some(at) => sleep_until(at).await,
                None => break entry.ended(unless_undone, error.message),
            }
        };
        self.saga.record(entry).await
    }
}

fn stored<T: Serialize + DeserializeOwned>(value: T) -> Result<Bson, String> {
    encode("it took effect, but its result", &value)
}

/// Without its result, an action can be neither built on nor undone.
fn with_result(entry: Entry, result: Result<Bson, String>) -> Entry {
    match result {
        Ok(result) => entry.done(result),
        Err(why) => entry.ended(StepState::Unknown, why),
    }
}
