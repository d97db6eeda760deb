//! What an `InDoubt` holds in order to ask again.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use mongodb::error::Error as MongoError;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{
    Cancel, Named, Plan, Services,
    call::Call,
    cleanup,
    pending::{Pending, Stopwatch},
    run,
};
use crate::{
    Policy, Resolution, Txn,
    decide::{Decider, Event, RECORD_TRUSTED_FOR, Step, Verdict},
    error::Resolve,
    receipt::{Claim, Keyed, Stored},
};

pub(super) struct Unresolved {
    services: Arc<Services>,
    claim: Option<Arc<Claim>>,
    limit: Duration,
    call_started: Stopwatch,
    state: Arc<Mutex<State>>,
}

struct State {
    pending: Option<Pending>,
    known: Resolution,
}

impl Unresolved {
    /// For a call with no session to ask, which only its key can settle.
    pub fn by_key(call: &Call) -> Arc<Self> {
        Self::new(call, None)
    }

    /// For a commit that is still in doubt at the deadline. Kills the session, to free its locks.
    pub fn after_commit(call: &Call, mut pending: Pending) -> Arc<Self> {
        let (killing, parked) = (cleanup::kill(&pending.session), pending.park_on_release());
        let unresolved = Self::new(call, Some(pending));
        let state = unresolved.state.clone();
        // A question would race the kill, so it waits, though only for the first try.
        let first_try = state.clone().try_lock_owned();
        tokio::spawn(async move {
            let mut killing = pin!(killing);
            let early = timeout(cleanup::FIRST_TRY, &mut killing).await;
            drop(first_try);
            let killed = match early {
                Ok(killed) => killed,
                Err(_) => killing.await,
            };
            if !killed {
                cleanup::warn_of_locks();
            }
            drop((state, parked));
        });
        unresolved
    }

    fn new(call: &Call, pending: Option<Pending>) -> Arc<Self> {
        let known = Resolution::Unknown;
        Arc::new(Self {
            services: call.services.clone(),
            claim: call.claim.clone(),
            limit: call.decider.policy().commit_limit.min(RECORD_TRUSTED_FOR),
            call_started: Stopwatch::since(call.recorder.started()),
            state: Arc::new(Mutex::new(State { pending, known })),
        })
    }

    async fn ask(&self) -> Resolution {
        let until = Instant::now() + self.limit;
        let Ok(mut state) = timeout_at(until, self.state.lock()).await else {
            return Resolution::Unknown;
        };
        if state.known != Resolution::Unknown {
            return state.known;
        }
        let left = || until.saturating_duration_since(Instant::now());
        let share = if self.claim.is_some() { 2 } else { 1 };
        let mut found = match &mut state.pending {
            Some(pending) => self.ask_session(pending, left() / share).await,
            None => Resolution::Unknown,
        };
        let mut own_commit = found == Resolution::Committed;
        // Even if this call's attempt aborted, another call may have committed under its key.
        if let (Some(claim), false) = (&self.claim, own_commit) {
            let stored = self.probe_key(claim, left()).await;
            let receipt = stored.as_ref().and_then(Option::as_ref);
            let both = state.pending.as_ref().zip(receipt);
            own_commit = both.is_some_and(|(pending, stored)| pending.wrote(stored));
            found = self.read_probe(claim, stored);
        }

        state.known = found;
        let pending = state.pending.take_if(|_| found != Resolution::Unknown);
        drop(state);
        if let Some(hooks) = pending.and_then(|pending| pending.release(own_commit)) {
            let _ = timeout_at(until, hooks).await;
        }
        found
    }

    /// The same outcome check as in the call, under a limit of its own.
    async fn ask_session(&self, pending: &mut Pending, limit: Duration) -> Resolution {
        if pending.sent.elapsed() >= RECORD_TRUSTED_FOR && self.claim.is_some() {
            return Resolution::Unknown;
        }
        let started = Instant::now();
        let mut decider = Decider::new(within(limit), false, fastrand::u64(..));
        let mut event = Event::CommitSentElsewhere { has_value: true };
        loop {
            match decider.next(event, started.elapsed(), || true) {
                Step::Ask { ask, at, until } => {
                    sleep_until(started + at).await;
                    event = Event::Answer(pending.ask(ask, started + until).await.0, None);
                }
                Step::Finish(Verdict::Committed) => return Resolution::Committed,
                Step::Finish(Verdict::Failed(_)) => return Resolution::Aborted,
                _ => return Resolution::Unknown,
            }
        }
    }

    /// Claims the key and gives it up again in one transaction. A read that finds no receipt proves
    /// nothing, but this write cannot commit while any earlier claim still can.
    async fn probe_key(&self, claim: &Claim, limit: Duration) -> Option<Option<Stored>> {
        let named = Named::new("mongo_txn_resolve".to_owned());
        let mut plan = Plan::new(self.services.clone(), named, within(limit));
        let probe = Arc::new(Claim::void(claim.store.clone(), claim.key.clone()));
        (plan.claim, plan.allow_nested) = (Some(probe.clone()), true);
        let keyed = Keyed::any_receipt();
        let give_up = async move |txn: &mut Txn| -> Result<_, MongoError> {
            probe.withdraw(txn).await?;
            Ok(None)
        };
        let (probed, _) = run(plan, Cancel::default(), Some(keyed), give_up).await;
        probed.ok().map(|receipt| receipt.value)
    }

    fn read_probe(&self, claim: &Claim, probed: Option<Option<Stored>>) -> Resolution {
        let found = match probed {
            Some(Some(stored)) => stored.resolves(claim),
            Some(None) => Resolution::Aborted,
            None => Resolution::Unknown,
        };
        // By now this call's own receipt could have expired. Half allows for clocks that disagree.
        let expired = self.call_started.elapsed() >= claim.store.retention / 2;
        match found {
            Resolution::Aborted if expired => Resolution::Unknown,
            found => found,
        }
    }
}

fn within(limit: Duration) -> Policy {
    let mut policy = Policy::default();
    policy.deadline = limit;
    policy
}

impl Resolve for Unresolved {
    fn resolve(&self) -> BoxFuture<'_, Resolution> {
        Box::pin(self.ask())
    }
}
