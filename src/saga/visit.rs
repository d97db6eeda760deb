//! A body's visit to one step: waiting for its turn, and handing back what came of it.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio::{task::yield_now, time::timeout};

use super::{
    Saga, SagaError, StepState, Stop,
    progress::{DROPPED, Progress, Task, Turn},
    record::{Entry, Shape},
};

/// How long a step waits for another branch of the body to reach the step recorded before it.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Visit<'s> {
    saga: &'s Saga,
    /// What there is to do. `None` for a replay, and once it is done.
    pub task: Option<Task>,
}

impl<'s> Visit<'s> {
    pub fn begin(
        saga: &'s Saga,
        shape: Shape,
        flaw: Option<String>,
    ) -> BoxFuture<'s, Result<(Self, Entry), Stop>> {
        Box::pin(Self::await_turn(saga, shape, flaw))
    }

    async fn await_turn(
        saga: &'s Saga,
        shape: Shape,
        flaw: Option<String>,
    ) -> Result<(Self, Entry), Stop> {
        let name = shape.name.clone();
        if !replay_until(saga, |now| now.is_turn_of(&name)).await {
            saga.change(|progress| progress.mismatch(format_args!("runs {name:?}")));
        }
        match saga.change(|progress| progress.take_turn(shape, flaw)) {
            Turn::Refuse => Err(halt(saga, None).await),
            Turn::Replay(entry) => Ok((Self { saga, task: None }, entry)),
            Turn::Act(task, entry) => {
                let task = Some(task);
                let visit = Self { saga, task };
                match saga.lease.provide_slot(entry.position).await {
                    Ok(()) => Ok((visit, entry)),
                    Err(error) => Err(halt(saga, Some(error)).await),
                }
            }
        }
    }

    /// What the step returns to the body. `None` is an optional step's failure.
    pub async fn end<T: DeserializeOwned>(
        self,
        acted: Result<Entry, SagaError>,
    ) -> Result<Option<T>, Stop> {
        let saga = self.saga;
        let error = match self.conclude(acted).await {
            Err(error) => Some(error),
            Ok(entry) => match entry.state {
                StepState::Failed if !entry.shape.required => return Ok(None),
                StepState::Failed | StepState::Started | StepState::Unknown => None,
                _ => match entry.value() {
                    Ok(value) => return Ok(Some(value)),
                    Err(error) => Some(error),
                },
            },
        };
        Err(halt(saga, error).await)
    }

    async fn conclude(mut self, acted: Result<Entry, SagaError>) -> Result<Entry, SagaError> {
        let (saga, mut entry) = (self.saga, acted?);
        match self.task {
            // No yield may follow this: the body could drop the step unnoticed.
            Some(_) => entry = self.finish_task(entry).await?,
            // A long replay awaits nothing else, and must not keep the heartbeat from running.
            None => yield_now().await,
        }
        give_way(saga, entry.position).await;
        Ok(entry)
    }

    async fn finish_task(&mut self, mut entry: Entry) -> Result<Entry, SagaError> {
        let saga = self.saga;
        if entry.state == StepState::Done && saga.read(|progress| progress.cancelled) {
            entry.late = true;
            entry = saga.record(entry).await?;
        }
        self.task = None;
        saga.change(|progress| {
            progress.remember(entry.clone());
            progress.pass.running -= 1;
            progress.pass.target_done = progress.pass.target.is_some();
        });
        Ok(entry)
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        if self.task.is_some() {
            self.saga.change(|progress| {
                progress.pass.running -= 1;
                progress.dropped = true;
            });
        }
    }
}

/// Waits for other branches to replay until `ready`. False if they stall first.
async fn replay_until(saga: &Saga, ready: impl Fn(&Progress) -> bool) -> bool {
    while !saga.read(&ready) {
        let ahead = saga.read(|progress| progress.pass.ahead.len());
        let moved = |progress: &Progress| progress.pass.ahead.len() != ahead;
        if timeout(PATIENCE, saga.until(moved)).await.is_err() {
            // After a freeze of the whole process, the other branches have yet to be polled.
            yield_now().await;
            if !saga.read(moved) {
                return false;
            }
        }
    }
    true
}

/// Hands a result over no sooner than the record shows, since what follows it could drop other
/// branches, or take their turn.
async fn give_way(saga: &Saga, position: u32) {
    if !replay_until(saga, |now| !now.holds_back(position)).await {
        saga.change(|now| now.mismatch("does not start it beside the steps that it ran beside"));
    }
    // Once the target is reached, the rest of the body has nothing to add.
    let is_needed = |now: &Progress| now.pass.target.is_none() || !now.pass.ahead.is_empty();
    saga.until(is_needed).await;
    saga.change(|progress| progress.pass.awaited.remove(&position));
}

/// Holds a failure back until no other step could be dropped on account of it.
async fn halt(saga: &Saga, fatal: Option<SagaError>) -> Stop {
    saga.change(|progress| {
        progress.fatal = progress.fatal.take().or(fatal);
        progress.pass.refusals += 1;
    });
    yield_now().await;
    if !replay_until(saga, |now| now.pass.ahead.is_empty()).await {
        saga.change(|progress| progress.mismatch("stops before it"));
    }
    saga.until(|progress| progress.pass.running == 0).await;
    let why = saga.read(|progress| progress.cause.clone().or(progress.problem.clone()));
    Stop(why.unwrap_or_else(|| DROPPED.to_owned()))
}
