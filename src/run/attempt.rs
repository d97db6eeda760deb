//! One attempt of a closure, up to the commit: claim the key, run the closure, store its result.

use tokio_util::task::AbortOnDropHandle;

use super::transaction::{Open, OperationError};
use super::{call::Call, cancel::Cancel, txn::Txn, work::run_work};
use crate::{
    decide::{AbandonCause, Check, Cleanup, Fault, Judgement, judge},
    driver::SessionMark,
    error::TxnError,
    model::Phase,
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
    // On a task, so that its round trip overlaps the claim's.
    let before_work = call.setup.before_work.as_ref();
    let before_work =
        before_work.map(|start| AbortOnDropHandle::new(tokio::spawn(start(open.txn()))));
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
    if let Some(task) = before_work
        && let Err(why) = Box::pin(call.bounded(cancel, task)).await
    {
        let error = OperationError::Interrupted(why);
        return call
            .step_failed(error, Phase::Start, open.has_sent())
            .into();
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
