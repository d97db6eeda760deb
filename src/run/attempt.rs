//! One attempt of a closure, up to the commit: claim the key, run the closure, store its result.

use tokio::time::timeout;

use super::{
    background::TASKS, call::Call, cancel::Cancel, transaction::Open, txn::Txn, work::run_work,
};
use crate::{
    decide::{AbandonCause, Check, Cleanup, Fault, Judgement, judge},
    driver::SessionMark,
    error::TxnError,
    receipt::{Keyed, Stored},
};

tokio::task_local! {
    /// How many attempts a test wants aborted. See `testing::force_retries`.
    pub(crate) static FORCED_RETRIES: u32;
}

/// What an attempt came to, short of its commit.
pub(super) enum Attempted<T, E> {
    /// There is no value if the attempt stores a rejection, or the closure sent the commit itself
    /// and then failed.
    Commit(Option<T>, Check),
    Abandon(AbandonCause<E>, Cleanup),
    /// The key has this receipt, and the server has ended the transaction.
    Replay(Stored),
}

impl<T, E> From<(Fault, Cleanup)> for Attempted<T, E> {
    fn from((fault, cleanup): (Fault, Cleanup)) -> Self {
        Self::Abandon(AbandonCause::Fault(fault), cleanup)
    }
}

pub(super) async fn attempt<T, E, F>(
    call: &mut Call,
    cancel: &mut Cancel<'_>,
    open: &mut Open,
    keyed: Option<&Keyed<T, E>>,
    work: F,
) -> Attempted<T, E>
where
    F: AsyncFnOnce(&mut Txn) -> Result<T, E>,
    E: TxnError,
{
    // Its task overlaps the claim. Most of the attempt's time stays for the closure.
    let before_work = call.setup.before_work.as_ref().map(|start| {
        let txn = open.txn();
        TASKS.spawn(timeout(txn.remaining() / 4, start(txn)))
    });
    let (claim, mut claimed) = (call.setup.claim.clone(), None);
    if let Some(claim) = &claim {
        match Box::pin(call.claim(cancel, claim, open)).await {
            Ok(None) => claimed = Some(SessionMark::of(open.txn())),
            Ok(Some(stored)) => return Attempted::Replay(stored),
            Err(failed) => return failed.into(),
        }
    }

    if call.attempt.rejection.is_some() {
        return commit_or_abandon(call.before_commit(cancel, false), None);
    }
    if let Some(task) = before_work {
        // `run_work` meets the same cancellation, and reports it.
        let _ = Box::pin(call.bounded(cancel, task)).await;
    }
    let (end, state) = run_work(call, cancel, open, claimed, work).await;
    let value = match judge(end, state, open.has_reply()) {
        Judgement::Commit(value) => value,
        Judgement::CheckCommit(value) => {
            return Attempted::Commit(value, call.decider.check().already_sent());
        }
        Judgement::Abandon(cause, cleanup) => return Attempted::Abandon(cause, cleanup),
    };

    if let Some((claim, encode)) = claim.zip(keyed.and_then(|keyed| keyed.encode)) {
        let result = claim.result_to_store(encode, &value);
        if let Err(failed) = Box::pin(call.store(cancel, &claim, open, result)).await {
            return failed.into();
        }
    }
    let forced = FORCED_RETRIES.try_with(|retries| call.attempt.number <= *retries);
    commit_or_abandon(
        call.before_commit(cancel, forced.unwrap_or(false)),
        Some(value),
    )
}

fn commit_or_abandon<T, E>(check: Result<Check, Fault>, value: Option<T>) -> Attempted<T, E> {
    match check {
        Ok(check) => Attempted::Commit(value, check),
        Err(fault) => (fault, Cleanup::Abort).into(),
    }
}
