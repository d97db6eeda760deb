//! A transaction that the user commits or rolls back.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use mongodb::ClientSession;
use scopeguard::ScopeGuard;
use tokio::{sync::oneshot, task::JoinHandle};
use tracing::Instrument;

use super::{
    answer::{self, answer, failure},
    background::TASKS,
    call::Call,
    cancel::Cancel,
    plan::{NameStats, Plan},
    supervise::{Ended, Request, supervise},
    transaction::Open,
    txn::Txn,
};
use crate::{
    decide::{Fault, GiveUp, Retry},
    driver::{is_standalone, outside},
    error::{Error, Failure},
    model::{Reason, Report},
};

type Held = (Open, oneshot::Sender<(Open, Request)>);

/// A transaction that you end yourself. Made by [`Transaction::begin`](crate::Transaction::begin).
///
/// Pass it to each operation as `.session(&mut txn)`, or to any function that takes `&mut Txn` or
/// `&mut ClientSession`. Nothing is retried, since the crate does not have the work: prefer a closure
/// where you can.
///
/// Dropping it rolls it back. When its deadline passes, or it is cancelled, its
/// locks are freed with `killSessions` and it can no longer commit. Where that command is refused,
/// they stay until it is committed, rolled back or dropped.
///
/// # Example
///
/// ```
/// use mongodb::bson::{Document, doc};
///
/// # async fn example(runner: mongo_txn::Runner) -> Result<(), Box<dyn std::error::Error>> {
/// let orders = runner.database().collection::<Document>("orders");
/// let mut txn = runner.transaction("import").begin().await?;
/// orders.insert_one(doc! { "item": "widget" }).session(&mut txn).await?;
/// txn.commit().await?;
/// # Ok(()) }
/// ```
#[must_use = "dropping an open transaction rolls it back"]
pub struct OpenTxn {
    held: ScopeGuard<Held, fn(Held)>,
    supervisor: JoinHandle<Ended>,
    stats: Arc<NameStats>,
}

impl OpenTxn {
    pub(crate) async fn begin(plan: Plan, mut cancel: Cancel<'static>) -> Result<Self, Failure> {
        let (mut call, refusal) = Call::start(plan);
        let started = match refusal {
            Some(refusal) => Err(call.journal.refusal(refusal)),
            None => outside(start(&mut call, &mut cancel)).await,
        };
        let mut open = match started {
            Ok(open) => open,
            Err(reason) => return Err(failure(*call, reason)),
        };
        // The attempt limit saves time for a retry, and there will be none.
        call.attempt.until = call.clock.deadline;
        open.txn().until = call.clock.deadline;
        let (span, stats) = (call.journal.recorder.span(), call.setup.stats.clone());
        let (request, requested) = oneshot::channel();
        let supervisor = supervise(call, cancel, requested, open.peek().id().clone());
        let on_drop: fn(Held) = |(open, request)| drop(request.send((open, Request::Drop)));
        Ok(Self {
            held: scopeguard::guard((open, request), on_drop),
            supervisor: TASKS.spawn(supervisor.instrument(span)),
            stats,
        })
    }

    /// Commits, finds out what happened if the result is in doubt, and runs the after-commit hooks.
    ///
    /// Once this future has been polled, the commit goes on even if it is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Failed`] means that nothing was committed, and [`Failure::is_retryable`] says whether
    /// starting over can help. [`Error::Unknown`] means that it may have been. It is never `Rejected`.
    pub async fn commit(self) -> Result<(), Error> {
        self.commit_with_report().await.0
    }

    /// Like [`commit`](Self::commit), and also returns what happened along the way.
    pub async fn commit_with_report(self) -> (Result<(), Error>, Report) {
        let stats = self.stats.clone();
        let (result, report) = match self.end(Request::Commit).await {
            Some((call, end)) => answer(call, end, None),
            None => answer::lost(&stats.name),
        };
        (result.map(drop), report)
    }

    /// Ends the transaction with nothing committed, and frees its locks. It cannot fail: if the server
    /// does not answer at once, the clean-up goes on in the background.
    pub async fn rollback(self) {
        if let Some((call, end)) = self.end(Request::Rollback).await {
            drop(answer(call, end, None));
        }
    }

    async fn end(self, how: Request) -> Ended {
        let (open, request) = ScopeGuard::into_inner(self.held);
        drop(request.send((open, how)));
        self.supervisor.await.ok()?
    }
}

/// Waits for a turn and a server. No work has been done yet, so this much can be retried.
async fn start(call: &mut Call, cancel: &mut Cancel<'_>) -> Result<Open, Reason> {
    let mut retry = Retry::default();
    loop {
        call.wait(retry, cancel).await.map_err(GiveUp::reason)?;
        let fault = match call.begin(cancel).await {
            // The crate would not see the server refuse the user's operations.
            Ok(open) if is_standalone(&call.setup.shared.client) => {
                open.forget();
                Fault::Fatal(Reason::NotReplicaSet)
            }
            Ok(open) => return Ok(open),
            Err(fault) => fault,
        };
        retry = call.after_fault(fault).map_err(GiveUp::reason)?;
    }
}

impl Deref for OpenTxn {
    type Target = Txn;

    fn deref(&self) -> &Txn {
        self.held.0.peek()
    }
}

impl DerefMut for OpenTxn {
    fn deref_mut(&mut self) -> &mut Txn {
        self.held.0.txn()
    }
}

impl<'a> From<&'a mut OpenTxn> for &'a mut ClientSession {
    fn from(txn: &'a mut OpenTxn) -> Self {
        txn
    }
}

impl fmt::Debug for OpenTxn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("OpenTxn");
        fields
            .field("name", &self.stats.name)
            .finish_non_exhaustive()
    }
}
