//! Takes a saga as far as it can go.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use mongodb::bson::Bson;
use tokio::{sync::watch, time::sleep};

use super::{
    Saga, SagaError, Status, StepState,
    lease::Ending,
    progress::{DROPPED, Progress},
    record::Record,
    serve::Body,
    store::{Opened, Store},
};

const FIRST_POLL: Duration = Duration::from_millis(20);
pub(super) const LONGEST_POLL: Duration = Duration::from_secs(1);

/// Drives the saga while this worker holds it, and otherwise waits for its end or its lease.
pub(super) async fn follow(
    store: &Arc<Store>,
    mut opened: Opened,
    body: Body,
    cancelled: Option<watch::Receiver<bool>>,
) -> Result<Record, SagaError> {
    let (Opened::Held(_, Record { head, .. }) | Opened::Found(Record { head, .. })) = &opened;
    let (name, id, run) = (head.name.clone(), head.id.clone(), head.run.clone());
    let mut pause = FIRST_POLL;
    loop {
        match opened {
            Opened::Held(lease, record) => {
                let driver = Driver {
                    input: record.head.input.clone(),
                    turned_back: record.head.cause.is_some(),
                    saga: Arc::new(Saga::new(*lease, record)),
                    body: &body,
                    cancelled: cancelled.clone(),
                };
                if let Some(record) = driver.run().await? {
                    return Ok(record);
                }
            }
            // It expired while this call was not looking, and its id was used again.
            Opened::Found(record) if record.head.run != run => return Err(SagaError::not_found()),
            Opened::Found(record) if record.head.lease_until.is_none() => return Ok(record),
            Opened::Found(_) => {}
        }
        opened = match store.take_over(&name, &id, Some(&run)).await? {
            Some(held) => held,
            None => {
                sleep(pause).await;
                pause = (pause * 2).min(LONGEST_POLL.min(store.settings.lease / 3));
                Opened::Found(store.load(&id).await?)
            }
        };
    }
}

struct Driver<'a> {
    saga: Arc<Saga>,
    input: Bson,
    /// Whether the head already says that the saga is being undone.
    turned_back: bool,
    body: &'a Body,
    cancelled: Option<watch::Receiver<bool>>,
}

impl Driver<'_> {
    /// `None` if the saga has to be taken over afresh, which fences a step that the body dropped.
    async fn run(&self) -> Result<Option<Record>, SagaError> {
        let ended = self.run_to_end().await;
        let saga = &self.saga.lease.name;
        match &ended {
            Ok(Some(record)) if record.head.status == Status::NeedsAttention => {
                tracing::warn!(saga, "a saga needs attention");
            }
            Ok(Some(record)) => {
                let status = record.head.status.code();
                tracing::debug!(saga, status, "a saga finished");
            }
            Ok(None) => self.saga.lease.release(None).await,
            Err(error) => {
                tracing::warn!(saga, kind = ?error.kind(), "a worker left a saga unfinished");
                self.saga.lease.release(Some(error)).await;
            }
        }
        ended
    }

    async fn run_to_end(&self) -> Result<Option<Record>, SagaError> {
        let saga = &self.saga;
        loop {
            let ending = tokio::select! {
                biased;
                never = self.relay_cancellation() => match never {},
                ending = self.advance() => ending?,
                lost = saga.lease.heartbeat(|| saga.change(Progress::cancel)) => return Err(lost),
            };
            let Some(ending) = ending else {
                return Ok(None);
            };
            // Without the heartbeat, which would take the end of the lease for its loss.
            if let Some(head) = saga.lease.end(&ending).await? {
                let entries = saga.change(|progress| std::mem::take(&mut progress.entries));
                return Ok(Some(Record { head, entries }));
            }
            saga.change(Progress::cancel);
        }
    }

    async fn relay_cancellation(&self) -> Infallible {
        if let Some(mut cancelled) = self.cancelled.clone()
            && cancelled.wait_for(|fired| *fired).await.is_ok()
        {
            self.saga.change(Progress::cancel);
        }
        pending().await
    }

    /// Goes forward if it may, and back if it must.
    async fn advance(&self) -> Result<Option<Ending>, SagaError> {
        let saga = &self.saga;
        if !saga.read(Progress::is_halted) {
            match self.body.pass(saga, &self.input, None).await? {
                Some(Ok(result)) if !saga.read(Progress::is_halted) => {
                    return Ok(Some(Ending::Succeeded(saga.read(success), result)));
                }
                // A step in doubt stops the body, but decides nothing.
                Some(Err(cause)) if saga.read(|progress| progress.problem.is_none()) => {
                    saga.change(|progress| progress.stop(cause));
                }
                _ => {}
            }
        }
        let dropped = saga.read(|progress| progress.dropped);
        if dropped {
            saga.change(|progress| progress.stop(DROPPED));
        }
        let (cause, cancelled) = saga.read(|now| (now.cause.clone(), now.cancelled));
        if let (Some(cause), false) = (cause, self.turned_back) {
            saga.lease.turn_back(&cause, cancelled).await?;
        }
        if dropped {
            return Ok(None);
        }
        loop {
            if let Some(problem) = saga.read(|progress| progress.problem.clone()) {
                return Ok(Some(Ending::Stuck(problem)));
            }
            let Some(target) = saga.read(Progress::next_target) else {
                return Ok(Some(Ending::Compensated));
            };
            self.body.pass(saga, &self.input, Some(target)).await?;
            if !saga.read(|progress| progress.pass.target_done) {
                let problem = "the body dropped a step while it was being settled or undone";
                return Ok(Some(Ending::Stuck(problem.to_owned())));
            }
        }
    }
}

fn success(progress: &Progress) -> Status {
    let mut entries = progress.entries.values();
    match entries.all(|entry| entry.state == StepState::Done) {
        true => Status::Completed,
        false => Status::Degraded,
    }
}
