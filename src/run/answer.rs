//! Turns a verdict into what the caller gets.

use std::sync::Arc;

use super::{Answer, Product, call::Call, commit::Sequel, resolve::Unresolved};
use crate::{
    Error, Failure, InDoubt, Limit, Outcome, Reason, Receipt, Report, Resolution,
    decide::Verdict,
    error::{Details, Refusal, Resolve, Trouble},
    receipt::{Keyed, Stored},
};

pub(super) fn of<T, E>(
    mut call: Box<Call>,
    verdict: Verdict,
    product: Product<T, E>,
    sequel: Sequel,
    keyed: Option<Keyed<T>>,
) -> Answer<T, E> {
    match (verdict, product, sequel) {
        (Verdict::Committed, Product::Value(value), _) => {
            let replayed = false;
            (Ok(Receipt { value, replayed }), call.recorder.deliver())
        }
        (Verdict::Rejected, Product::Rejection(error), _) => {
            (Err(Error::Rejected(error)), call.recorder.deliver())
        }
        (Verdict::Replay, Product::Stored(stored), _)
        | (Verdict::Replay, _, Sequel::Replay(stored)) => replay(call, &stored, keyed),
        (Verdict::Failed(reason), ..) => failed(call, reason),
        (Verdict::Unclaimed(why), ..) => {
            let note = call.trouble.note.take();
            let notes = Vec::from_iter([why.cause().to_owned()].into_iter().chain(note));
            call.trouble.note = Some(notes.join(", "));
            if why == Reason::DeadlineExceeded {
                call.trouble.timeout = Some(Limit::Deadline);
            }
            let resolver = Unresolved::by_key(&call);
            unknown(call, Reason::KeyUnclaimed, resolver)
        }
        (Verdict::Unknown(reason), _, Sequel::Doubt(resolver)) => unknown(call, reason, resolver),
        // The closure may have worked outside the transaction, so not even a key can settle it.
        (Verdict::Unknown(reason), ..) => unknown(call, reason, Arc::new(Resolution::Unknown)),
        // A verdict without its product cannot happen. If it did, only doubt would be true.
        _ => lost(&call.named.name),
    }
}

pub(super) fn refused<T, E>(mut call: Box<Call>, refusal: Refusal) -> Answer<T, E> {
    let reason = refusal.reason;
    call.refuse(refusal);
    match reason {
        Reason::ResultUnreadable => unknown(call, reason, Arc::new(Resolution::Committed)),
        Reason::ReceiptTooNew | Reason::ReceiptCorrupt => {
            unknown(call, reason, Arc::new(Resolution::Unknown))
        }
        _ => failed(call, reason),
    }
}

/// For a call whose state went down with the commit's task.
pub(super) fn lost<T, E>(name: &str) -> Answer<T, E> {
    let (reason, mut report) = (Reason::CommitUnconfirmed, Report::new(String::new(), name));
    (report.outcome, report.reason) = (Outcome::Unknown, Some(reason));
    let details = Box::new(Details {
        reason,
        trouble: Trouble::default(),
        report: report.clone(),
    });
    let doubt = InDoubt(details, Arc::new(Resolution::Unknown));
    (Err(Error::Unknown(doubt)), report)
}

fn replay<T, E>(mut call: Box<Call>, stored: &Stored, keyed: Option<Keyed<T>>) -> Answer<T, E> {
    let Some((keyed, claim)) = keyed.zip(call.claim.clone()) else {
        return lost(&call.named.name);
    };
    match (keyed.replay)(&claim, stored) {
        Ok(value) => {
            call.recorder.report.commit_time = stored.seen_at.clone();
            let replayed = true;
            (Ok(Receipt { value, replayed }), call.recorder.deliver())
        }
        Err(refusal) => refused(call, refusal),
    }
}

fn failed<T, E>(call: Box<Call>, reason: Reason) -> Answer<T, E> {
    let details = call.into_details(Outcome::Failed, reason);
    let report = details.report.clone();
    (Err(Error::Failed(Failure(details))), report)
}

fn unknown<T, E>(call: Box<Call>, reason: Reason, resolver: Arc<dyn Resolve>) -> Answer<T, E> {
    let details = call.into_details(Outcome::Unknown, reason);
    let report = details.report.clone();
    (Err(Error::Unknown(InDoubt(details, resolver))), report)
}
