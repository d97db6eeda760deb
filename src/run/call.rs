//! The state of one call. It owns all it needs, so that it can move to the commit's task.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use mongodb::{
    ClientSession,
    bson::{Bson, oid::ObjectId},
    error::Error as MongoError,
};
use tokio::{task::JoinHandle, time::Instant};

use super::{
    cancel::Cancel,
    journal::Journal,
    plan::{BeforeWork, NameStats, Plan, RunnerShared},
};
use crate::{
    admission::{Due, Queue, QueueTicket, Slot},
    decide::{Decider, ErrorFacts, Fault, GiveUp, Interrupt, Retry},
    driver::{self, Primary},
    model::{Category, CommitTime, Limit, Phase, Reason, Refusal},
    observe::Recorder,
    policy::MAX_DEADLINE,
    receipt::{Claim, InFlight},
};

tokio::task_local! {
    /// Set while a closure is being polled.
    pub(super) static INSIDE_CLOSURE: ();
}

/// Timers fire a little late, so a call aims to end up to this long before its deadline.
const TIMER_SLACK: Duration = Duration::from_millis(20);

/// Attempts and the outcome check end up to this long before the deadline, which leaves time to
/// free the locks before the call returns.
const CLEANUP_RESERVE: Duration = Duration::from_millis(100);

pub(super) type Starting = BoxFuture<'static, Result<Box<ClientSession>, MongoError>>;

pub(crate) struct Call {
    pub setup: Arc<Setup>,
    pub clock: Clock,
    pub attempt: Attempt,
    pub decider: Decider,
    pub ticket: QueueTicket,
    pub slot: Slot,
    /// Held as long as the ticket, which a commit keeps after its caller has gone.
    _in_flight: Option<InFlight>,
    pub journal: Journal,
    /// A search for a server that the attempt limit cut off. The next attempt goes on with it, since
    /// only the driver's own timeout says why there is none. The mutex only makes `Call` `Sync`.
    pub starting: Mutex<Option<Starting>>,
}

/// What does not change during a call.
pub(crate) struct Setup {
    pub id: ObjectId,
    pub shared: Arc<RunnerShared>,
    pub stats: Arc<NameStats>,
    pub options: driver::Options,
    pub after: Option<CommitTime>,
    pub claim: Option<Arc<Claim>>,
    pub before_work: Option<BeforeWork>,
    /// The task that kills an open transaction's session once its time is up.
    pub killing: Mutex<Option<JoinHandle<()>>>,
}

/// Converts between instants and the decider's times.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub started: Instant,
    /// When attempts and the outcome check must end.
    pub deadline: Instant,
    /// When the call must return.
    pub return_by: Instant,
}

/// The latest attempt.
pub(crate) struct Attempt {
    pub number: u32,
    pub started: Instant,
    pub until: Instant,
    /// When its work ended. The pause before the next one counts from here.
    pub ended: Instant,
    /// An operation was dropped or lost its connection, which may be all that its error is about.
    pub lost_operation: bool,
    /// Set once the closure has been rejected, and attempts only store that.
    pub rejection: Option<Bson>,
    /// The last one that left nothing to abandon.
    pub fault: Option<Fault>,
}

impl Clock {
    pub fn start(limit: Duration, reserve: Duration) -> Self {
        let started = Instant::now();
        let (deadline, return_by) = (started + limit, started + limit + reserve);
        Self {
            started,
            deadline,
            return_by,
        }
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }
}

impl Call {
    /// With the reason, if the call must be refused without an attempt.
    pub fn start(mut plan: Plan) -> (Box<Self>, Option<Refusal>) {
        if INSIDE_CLOSURE.try_with(|()| ()).is_ok() {
            // It could otherwise wait in the queue behind the call that is waiting for it.
            (plan.queue, plan.limits) = (Queue::None, None);
            plan.refusal = plan
                .refusal
                .or((!plan.allow_nested).then(|| Reason::NestedCall.into()));
        }
        let (shared, mut policy, id) = (plan.shared, plan.policy, ObjectId::new());
        let (database, observers) = (shared.database.as_deref(), shared.observers.clone());
        let recorder = match plan.is_batch {
            true => Recorder::silent(),
            false => Recorder::start(id.to_hex(), &plan.stats.name, database, observers),
        };
        if let (Some(budget), false) = (&shared.budget, plan.is_batch) {
            budget.call_started();
        }
        let options = driver::Options::new(plan.options, &policy, &shared.client);
        policy.deadline = policy.deadline.min(MAX_DEADLINE);
        policy.deadline -= TIMER_SLACK.min(policy.deadline / 50);
        let reserve = CLEANUP_RESERVE.min(policy.deadline / 20);
        policy.deadline -= reserve;
        let clock = Clock::start(policy.deadline, reserve);
        let limit = plan.limits.and_then(|limits| limits.under(&policy));
        let queue = if policy.queue {
            plan.queue
        } else {
            Queue::None
        };
        let allowed = policy.deadline;
        let decider = Decider::new(policy, plan.claim.is_some(), fastrand::u64(..));
        let by = clock.started + decider.commit_by();
        let ticket = QueueTicket::new(queue, Due { by, allowed }).with_labels(plan.labels);
        let mut call = Box::new(Self {
            slot: Slot::new(limit, ticket.age(), ticket.due()),
            ticket,
            decider,
            setup: Arc::new(Setup {
                id,
                shared,
                stats: plan.stats,
                options,
                after: plan.after,
                claim: plan.claim,
                before_work: plan.before_work,
                killing: Mutex::default(),
            }),
            attempt: Attempt {
                number: 0,
                started: clock.started,
                until: clock.started,
                ended: clock.started,
                lost_operation: false,
                rejection: None,
                fault: None,
            },
            _in_flight: plan.in_flight,
            journal: Journal::new(recorder, clock.return_by),
            starting: Mutex::default(),
            clock,
        });
        if plan.fail_if_in_flight {
            call.decider.fail_if_key_is_busy();
        }
        (call, plan.refusal)
    }

    /// The id that the latest attempt writes into its receipt.
    pub fn attempt_id(&self) -> String {
        format!("{}-{}", self.setup.id, self.attempt.number)
    }

    /// Decides what follows an attempt that left nothing to abandon, and records it.
    pub fn after_fault(&mut self, fault: Fault) -> Result<Retry, GiveUp> {
        (self.attempt.ended, self.attempt.fault) = (Instant::now(), Some(fault));
        let spend = || self.setup.shared.spend_retry();
        let next = self.decider.after_fault(fault, self.clock.now(), spend);
        match next {
            Ok(retry) => self.journal.retry(retry),
            Err(give_up) => self.journal.give_up(give_up),
        }
        next
    }

    /// Runs part of the attempt under its time limit and the call's cancellation.
    pub async fn bounded<T>(
        &mut self,
        cancel: &mut Cancel<'_>,
        work: impl Future<Output = T>,
    ) -> Result<T, Interrupt> {
        tokio::select! {
            biased;
            ran = cancel.within(self.attempt.until, work) => ran,
            never = self.ticket.watch() => match never {},
        }
    }

    /// Classifies and records a driver error.
    pub fn saw_error(&mut self, error: &MongoError, phase: Phase) -> ErrorFacts {
        let facts = self.setup.shared.error_facts(error, phase);
        let timeout = driver::is_connect_timeout(error).then_some(Limit::Connect);
        self.journal.error(facts.category, Some(error), timeout);
        self.look_for_primary(facts.category, Some(error));
        facts
    }

    /// Records that the attempt ran out of time.
    pub fn saw_timeout(&mut self, reached_server: bool) {
        self.record_latency();
        self.slot.timed_out();
        let limit = match self.attempt.until < self.clock.deadline {
            true => Limit::Attempt,
            false => Limit::Deadline,
        };
        self.journal.timed_out(limit, reached_server);
        self.look_for_primary(Some(Category::Network), None);
    }

    fn look_for_primary(&mut self, category: Option<Category>, error: Option<&MongoError>) {
        let client = &self.setup.shared.client;
        let primary = match category {
            Some(Category::Network) => driver::primary(client, error),
            _ => Primary::Present,
        };
        match primary {
            Primary::Missing(state) => {
                self.decider.set_no_primary(true);
                self.journal.note(state);
            }
            // A timeout alone does not take back what the driver's last error said.
            Primary::Unknown if error.is_none() => {}
            Primary::Present | Primary::Unknown => self.decider.set_no_primary(false),
        }
    }

    pub fn record_latency(&self) {
        let took = self.attempt.started.elapsed();
        self.setup.stats.latency.record(took);
    }
}
