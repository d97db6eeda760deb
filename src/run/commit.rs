//! The commit and its outcome check. They run on their own task, and finish without the caller.

use std::sync::Arc;

use mongodb::options::Acknowledgment;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::{
    call::Call,
    cleanup::{self, Disposal},
    pending::{Mishap, Pending, Stopwatch, acknowledgment},
    resolve::Unresolved,
    standing::Mark,
};
use crate::{
    Limit, Phase, Reason, Resolution, Txn, Warning,
    decide::{Ask, Event, Step, Strain, Verdict},
    error::Resolve,
    receipt::Stored,
};

/// What the commit's task hands back.
pub(super) struct Concluded {
    pub call: Box<Call>,
    pub step: Step,
    pub sequel: Sequel,
}

pub(super) enum Sequel {
    None,
    Hooks(JoinHandle<()>),
    Replay(Stored),
    Doubt(Arc<dyn Resolve>),
}

pub(super) async fn commit(mut call: Box<Call>, txn: Txn, mut step: Step) -> Concluded {
    call.enter(Phase::Commit);
    call.place.work_done();
    let sent = Stopwatch::since(match step {
        Step::Ask {
            ask: Ask::Commit, ..
        } => Instant::now(),
        // The closure sent it, at any time in its attempt.
        _ => call.recorder.attempt_started(),
    });
    let claim = call.claim.clone();
    let claim = claim.map(|claim| (claim, call.recorder.attempt_id()));
    let mut pending = Pending::new(txn, sent, &call.options, claim);

    let (mut checked, mut erred) = (false, false);
    while let Step::Ask { ask, at, until } = step {
        if ask != Ask::Commit {
            checked = true;
            call.place.leave();
        }
        let (at, until) = (call.instant(at), call.instant(until));
        if at > Instant::now() {
            sleep_until(at).await;
        }
        let (evidence, mishap) = tokio::select! {
            biased;
            answer = pending.ask(ask, until) => answer,
            never = call.place.watch() => match never {},
        };
        // Later errors only echo the first.
        let fault = mishap.filter(|_| !erred).map(|mishap| match mishap {
            Mishap::TimedOut => call.network_fault(Some(Limit::Commit), Strain::IfRepeated),
            Mishap::Driver(error) => call.driver_fault(&error),
        });
        erred |= fault.is_some();
        step = call.consult(Event::Answer(evidence, fault));
    }

    let (found, sequel) = conclude(&mut call, pending, step, checked);
    if let (Some(attempt), true) = (&mut call.recorder.attempt, checked) {
        attempt.outcome_check = Some(found);
    }
    call.record(step);
    Concluded { call, step, sequel }
}

fn conclude(
    call: &mut Call,
    mut pending: Pending,
    step: Step,
    checked: bool,
) -> (Resolution, Sequel) {
    match step {
        Step::Finish(Verdict::Committed) => {
            call.place.committed();
            call.recorder.report.commit_time = pending.commit_time();
            let implied_by_majority = matches!(
                acknowledgment(&call.options),
                Some(Acknowledgment::Majority | Acknowledgment::Nodes(1))
            );
            // After a broken connection the driver, too, sends it again with a majority.
            if !implied_by_majority && (checked || Mark::of(&pending.session).is_broken()) {
                call.recorder.warn(Warning::WriteConcernUnconfirmed);
            }
            let hooks = pending.release(true);
            (
                Resolution::Committed,
                hooks.map_or(Sequel::None, Sequel::Hooks),
            )
        }
        // It committed, but the closure left no value to return.
        Step::Finish(Verdict::Unknown(Reason::EndedByClosure)) => {
            pending.release(true);
            let known = Arc::new(Resolution::Committed);
            (Resolution::Committed, Sequel::Doubt(known))
        }
        Step::Finish(Verdict::Unknown(_)) => {
            let unresolved = Unresolved::after_commit(call, pending);
            (Resolution::Unknown, Sequel::Doubt(unresolved))
        }
        _ => {
            let replay = pending.found.take().map_or(Sequel::None, Sequel::Replay);
            // One shard can abort and answer for all while the others still hold their locks.
            cleanup::start(pending.session, Disposal::Kill);
            (Resolution::Aborted, replay)
        }
    }
}
