//! A transaction whose commit may have been sent, and the questions that can be asked about it.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration, time::SystemTime};

use futures_util::FutureExt;
use mongodb::{
    ClientSession,
    error::Error as MongoError,
    options::{Acknowledgment, TransactionOptions, WriteConcern},
};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use crate::{
    CommitTime, Txn,
    classify::denies_transaction,
    decide::{Ask, Evidence},
    receipt::{Claim, Stored},
    txn::Hook,
};

/// Measures time on two clocks, since the monotonic one stops while the machine sleeps.
#[derive(Clone, Copy)]
pub(super) struct Stopwatch(Instant, SystemTime);

impl Stopwatch {
    /// One that has been running since `start`.
    pub fn since(start: Instant) -> Self {
        let wall = SystemTime::now().checked_sub(start.elapsed());
        Self(start, wall.unwrap_or(SystemTime::UNIX_EPOCH))
    }

    pub fn elapsed(&self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

pub(super) enum Mishap {
    TimedOut,
    Driver(MongoError),
}

pub(super) struct Pending {
    /// Nothing but the commit may run on this, or the server's record is out of reach.
    pub session: Box<ClientSession>,
    pub sent: Stopwatch,
    hooks: Vec<Hook>,
    /// The receipt that the last look found.
    pub found: Option<Stored>,
    /// The key, and the id of the attempt that claimed it.
    claim: Option<(Arc<Claim>, String)>,
    asked_for_majority: bool,
    can_send: bool,
    send_was_dropped: bool,
    parking: Option<oneshot::Sender<Box<ClientSession>>>,
}

impl Pending {
    pub fn new(
        mut txn: Txn,
        sent: Stopwatch,
        options: &TransactionOptions,
        claim: Option<(Arc<Claim>, String)>,
    ) -> Self {
        Self {
            hooks: txn.take_hooks(),
            session: txn.session,
            sent,
            found: None,
            claim,
            asked_for_majority: acknowledgment(options) == Some(&Acknowledgment::Majority),
            can_send: true,
            send_was_dropped: false,
            parking: None,
        }
    }

    pub async fn ask(&mut self, ask: Ask, until: Instant) -> (Evidence, Option<Mishap>) {
        let answer = match ask {
            Ask::Commit => timeout_at(until, self.send(self.asked_for_majority)).await,
            // The driver raises every later send to a majority write concern.
            Ask::Again => timeout_at(until, self.send(true)).await,
            Ask::Receipt => timeout_at(until, Box::pin(self.look_for_receipt(until))).await,
        };
        answer.unwrap_or((Evidence::None, Some(Mishap::TimedOut)))
    }

    async fn send(&mut self, majority: bool) -> (Evidence, Option<Mishap>) {
        if std::mem::replace(&mut self.send_was_dropped, true) {
            self.unpin().await;
        }
        if !self.can_send {
            return (Evidence::None, None);
        }
        let sent = self.session.commit_transaction().await;
        self.send_was_dropped = false;
        let Err(error) = sent else {
            return (Evidence::Committed, None);
        };
        let age = self.sent.elapsed();
        let evidence = match denies_transaction(&error) {
            true => Evidence::Denied { majority, age },
            false => Evidence::None,
        };
        (evidence, Some(Mishap::Driver(error)))
    }

    /// After a dropped commit the driver stays pinned to the `mongos` that went silent. Starting a
    /// transaction unpins it, and one with `w: 0` is then refused before anything else changes.
    async fn unpin(&mut self) {
        if self.can_send {
            let start = self.session.start_transaction();
            // Were it ever accepted, a commit would succeed on the new, empty transaction.
            self.can_send = start.write_concern(WriteConcern::nodes(0)).await.is_err();
        }
    }

    async fn look_for_receipt(&mut self, until: Instant) -> (Evidence, Option<Mishap>) {
        let Some((claim, _)) = &self.claim else {
            return (Evidence::None, None);
        };
        // A read from before this attempt's claim could find a receipt that has since expired.
        let since_claim = CommitTime::of(&self.session);
        let Ok(Some(stored)) = claim.store.find(&claim.key, since_claim, until).await else {
            return (Evidence::None, None);
        };
        let evidence = match self.wrote(&stored) {
            true => Evidence::Committed,
            false => Evidence::OtherReceipt,
        };
        self.found = Some(stored);
        (evidence, None)
    }

    pub fn wrote(&self, stored: &Stored) -> bool {
        let id = self.claim.as_ref().map(|(_, id)| id);
        id.is_some_and(|id| stored.is_from_attempt(id))
    }

    pub fn commit_time(&self) -> Option<CommitTime> {
        match &self.found {
            Some(stored) => stored.seen_at.clone(),
            None => CommitTime::of(&self.session),
        }
    }

    /// Keeps the session out of the pool after its release, for as long as the result lives.
    pub fn park_on_release(&mut self) -> impl Send + use<> {
        let (parking, parked) = oneshot::channel();
        self.parking = Some(parking);
        parked
    }

    /// Lets go of a transaction whose outcome is proved, and starts its hooks if it committed.
    pub fn release(self, committed: bool) -> Option<JoinHandle<()>> {
        let release = move || {
            if let Some(parking) = self.parking {
                let _ = parking.send(self.session);
            }
        };
        if !committed || self.hooks.is_empty() {
            release();
            return None;
        }
        Some(tokio::spawn(async move {
            for hook in self.hooks {
                if AssertUnwindSafe(hook).catch_unwind().await.is_err() {
                    tracing::error!("an after-commit hook panicked; the commit stands");
                }
            }
            // A live session is what makes `Client::shutdown()` wait for the hooks.
            release();
        }))
    }
}

pub(super) fn acknowledgment(options: &TransactionOptions) -> Option<&Acknowledgment> {
    options.write_concern.as_ref()?.w.as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stopwatch_counts_the_time_that_the_machine_slept() {
        let night = Duration::from_secs(8 * 60 * 60);
        assert!(Stopwatch(Instant::now(), SystemTime::now() - night).elapsed() >= night);
    }
}
