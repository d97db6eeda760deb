//! The state of one call. It owns all it needs, so that it can move to the commit's task.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use mongodb::{
    Client,
    error::{Error as MongoError, ErrorKind},
    options::{ReadConcern, ReadPreference, TransactionOptions, WriteConcern},
};
use tokio::time::Instant;

use super::{Budget, Health};
use crate::{
    Category, CommitTime, Limit, Observer, Outcome, Phase, Policy, Reason,
    classify::{classify, deployment_fault, is_connect_timeout, server_code},
    decide::{Decider, Event, Fault, Step, Strain, Verdict},
    error::{Details, Refusal, Trouble},
    observe::{LatencyRecord, Recorder},
    queue::{Lane, Line, Place},
    receipt::Claim,
};

/// Keeps `Instant` arithmetic from overflowing.
pub(crate) const LONGEST_DEADLINE: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// Timers fire a little late, so a call aims to end up to this long before its deadline.
const TIMER_SLACK: Duration = Duration::from_millis(20);

/// The range of `maxTimeMS` that the server takes as a limit.
const SHORTEST_SERVER_LIMIT: Duration = Duration::from_millis(1);
const LONGEST_SERVER_LIMIT: Duration = Duration::from_millis(i32::MAX as u64);

pub(crate) type Classifier =
    Box<dyn Fn(&MongoError, Phase, Option<Category>) -> Option<Category> + Send + Sync>;

/// What the calls of one runner share.
pub(crate) struct Services {
    pub client: Client,
    pub database: Option<String>,
    pub classifier: Option<Classifier>,
    pub observers: Option<Arc<[Box<dyn Observer>]>>,
    pub health: Health,
    pub budget: Option<Budget>,
}

impl Services {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            database: None,
            classifier: None,
            observers: None,
            health: Health::default(),
            budget: None,
        }
    }
}

/// What is learnt about one transaction name or call site.
pub(crate) struct Named {
    pub name: String,
    pub lane: Arc<Mutex<Lane>>,
    pub latency: LatencyRecord,
}

impl Named {
    pub fn new(name: String) -> Arc<Self> {
        Arc::new(Self {
            name,
            lane: Arc::default(),
            latency: LatencyRecord::default(),
        })
    }
}

/// Everything that is settled before a call starts.
pub(crate) struct Plan {
    pub services: Arc<Services>,
    pub named: Arc<Named>,
    pub policy: Policy,
    pub line: Line,
    pub options: TransactionOptions,
    pub after: Option<CommitTime>,
    pub claim: Option<Arc<Claim>>,
    pub allow_nested: bool,
    /// Set if the call must be refused without an attempt.
    pub refusal: Option<Refusal>,
}

impl Plan {
    pub fn new(services: Arc<Services>, named: Arc<Named>, policy: Policy) -> Box<Self> {
        Box::new(Self {
            line: Line::Lane(named.lane.clone()),
            services,
            named,
            policy,
            options: TransactionOptions::default(),
            after: None,
            claim: None,
            allow_nested: false,
            refusal: None,
        })
    }
}

pub(super) struct Call {
    pub services: Arc<Services>,
    pub named: Arc<Named>,
    pub options: Arc<TransactionOptions>,
    pub after: Option<Arc<CommitTime>>,
    pub claim: Option<Arc<Claim>>,
    pub decider: Decider,
    pub recorder: Recorder,
    pub place: Place,
    pub trouble: Trouble,
}

impl Call {
    pub fn start(plan: Plan) -> Box<Self> {
        let (services, mut policy) = (plan.services, plan.policy);
        let (database, observers) = (services.database.as_deref(), services.observers.clone());
        let recorder = Recorder::start(&plan.named.name, database, observers);
        if let Some(budget) = &services.budget {
            budget.call_started();
        }
        let options = Arc::new(with_defaults(plan.options, &policy));
        let place = Place::new(if policy.queue { plan.line } else { Line::None });
        policy.deadline = policy.deadline.min(LONGEST_DEADLINE);
        policy.deadline -= TIMER_SLACK.min(policy.deadline / 50);
        Box::new(Self {
            decider: Decider::new(policy, plan.claim.is_some(), fastrand::u64(..)),
            services,
            named: plan.named,
            options,
            after: plan.after.map(Arc::new),
            claim: plan.claim,
            recorder,
            place,
            trouble: Trouble::default(),
        })
    }

    pub fn instant(&self, since_start: Duration) -> Instant {
        self.recorder.started() + since_start
    }

    pub fn deadline(&self) -> Instant {
        self.instant(self.decider.policy().deadline)
    }

    /// Asks the decider, and records the attempt and the call if the answer ends them.
    pub fn decide(&mut self, event: Event) -> Step {
        let step = self.consult(event);
        self.record(step);
        step
    }

    pub fn consult(&mut self, event: Event) -> Step {
        let budget = &self.services.budget;
        let spend = || budget.as_ref().is_none_or(Budget::spend);
        let now = self.recorder.started().elapsed();
        self.decider.next(event, now, spend)
    }

    pub fn record(&mut self, step: Step) {
        let left = self.deadline().saturating_duration_since(Instant::now());
        match step {
            Step::Wait { pause, .. } => self.recorder.end_attempt(Some(pause), left, false),
            Step::Finish(verdict) => {
                let (outcome, reason) = match verdict {
                    Verdict::Committed => (Outcome::Committed, None),
                    Verdict::Replay => (Outcome::Replayed, None),
                    Verdict::Rejected => (Outcome::Rejected, None),
                    Verdict::Failed(reason) => (Outcome::Failed, Some(reason)),
                    Verdict::Unclaimed(_) => (Outcome::Unknown, Some(Reason::KeyUnclaimed)),
                    Verdict::Unknown(reason) => (Outcome::Unknown, Some(reason)),
                };
                self.recorder.end_attempt(None, left, reason.is_none());
                self.recorder.conclude(outcome, reason);
            }
            Step::Attempt { .. } | Step::Ask { .. } => {}
        }
    }

    pub fn enter(&mut self, phase: Phase) {
        if let Some(attempt) = &mut self.recorder.attempt {
            attempt.phase = phase;
        }
    }

    fn phase(&self) -> Phase {
        let attempt = self.recorder.attempt.as_ref();
        attempt.map_or(Phase::Start, |attempt| attempt.phase)
    }

    /// Sorts and records a driver error.
    pub fn driver_fault(&mut self, error: &MongoError) -> Fault {
        let phase = self.phase();
        let mut category = classify(error, phase);
        if let (Some(overrule), false) = (&self.services.classifier, phase == Phase::Commit) {
            category = overrule(error, phase, category);
        }
        let timeout = is_connect_timeout(error).then_some(Limit::Connect);
        self.note(category, Some(error), timeout);
        let Some(category) = category else {
            return match (deployment_fault(error), phase) {
                (None, Phase::Work) => Fault::Rejected,
                (reason, _) => Fault::Fatal(reason.unwrap_or(Reason::PermanentError)),
            };
        };
        let strain = match (category, &*error.kind) {
            (Category::ServerResource, _) => Strain::Overload,
            (Category::Network, ErrorKind::Io(_)) => Strain::IfRepeated,
            _ => Strain::None,
        };
        let hint = error.base_backoff();
        Fault::Transient {
            category,
            hint,
            strain,
        }
    }

    /// Records trouble on the network that has no driver error, such as a limit that fired.
    pub fn network_fault(&mut self, timeout: Option<Limit>, strain: Strain) -> Fault {
        self.note(Some(Category::Network), None, timeout);
        Fault::Transient {
            category: Category::Network,
            hint: None,
            strain,
        }
    }

    pub fn refuse(&mut self, refusal: Refusal) -> Fault {
        self.trouble = Trouble {
            note: refusal.note,
            ..Trouble::default()
        };
        Fault::Fatal(refusal.reason)
    }

    pub fn note(
        &mut self,
        category: Option<Category>,
        error: Option<&MongoError>,
        timeout: Option<Limit>,
    ) {
        if let Some(attempt) = &mut self.recorder.attempt {
            attempt.category = category;
            attempt.server_code = error.and_then(server_code);
            attempt.timeout = timeout;
        }
        // An attempt that the deadline cut off says less than the error that used up the time.
        let keep = timeout == Some(Limit::Deadline) && self.trouble.error.is_some();
        if !keep {
            self.trouble = Trouble {
                category,
                error: error.cloned(),
                timeout,
                note: None,
            };
        }
    }

    /// Ends the call with an error of this crate's.
    pub fn into_details(mut self: Box<Self>, outcome: Outcome, mut reason: Reason) -> Box<Details> {
        let (queued, elapsed) = (self.recorder.report.queued, self.recorder.started());
        if reason == Reason::DeadlineExceeded && queued > elapsed.elapsed() / 2 {
            reason = Reason::QueueTimeout;
        }
        if let Reason::DeadlineExceeded
        | Reason::QueueTimeout
        | Reason::ServerUnhealthy
        | Reason::CommitUnconfirmed = reason
        {
            self.trouble.timeout = Some(Limit::Deadline);
        }
        self.recorder.conclude(outcome, Some(reason));
        Box::new(Details {
            reason,
            report: self.recorder.deliver(),
            trouble: self.trouble,
        })
    }
}

/// Fills in every unset field, so that none is inherited from the URI.
fn with_defaults(mut options: TransactionOptions, policy: &Policy) -> TransactionOptions {
    let primary = || ReadPreference::Primary.into();
    options.selection_criteria.get_or_insert_with(primary);
    let snapshot = ReadConcern::snapshot;
    options.read_concern.get_or_insert_with(snapshot);
    let majority = WriteConcern::majority();
    let concern = options.write_concern.get_or_insert_default();
    concern.w = concern.w.take().or(majority.w);

    // Below the client's own timer, so that a reply normally comes before the future is dropped.
    let client_limit = policy.commit_limit.min(policy.deadline / 2);
    let server_limit = options.max_commit_time.filter(|limit| !limit.is_zero());
    let server_limit = server_limit.unwrap_or(client_limit / 10 * 9);
    options.max_commit_time = Some(server_limit.clamp(SHORTEST_SERVER_LIMIT, LONGEST_SERVER_LIMIT));
    options
}
