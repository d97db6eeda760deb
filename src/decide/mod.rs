//! Every decision of a call: from its state, an event and the time to the next step.
//!
//! There is no I/O, clock or driver here, so tests can drive it through any history. Times are
//! measured from the start of the call.

#[cfg(test)]
mod tests;
mod vocabulary;

use std::time::Duration;

pub(crate) use vocabulary::{Ask, Event, Evidence, Fault, Step, Strain, Verdict};

use crate::{Backoff, Category, Policy, Reason};

/// The server keeps a transaction's record for 30 minutes, then denies even one that committed.
pub(crate) const RECORD_TRUSTED_FOR: Duration = Duration::from_secs(10 * 60);

/// A commit sent with less time than this would likely turn a clean failure into doubt.
const COMMIT_MARGIN: Duration = Duration::from_millis(100);

/// With less time than this, a question could not be answered.
const SHORTEST_QUESTION: Duration = Duration::from_millis(5);

/// A failover breaks a call's connection once or twice; more than that is load on a sick server.
const FREE_RECONNECTS: u32 = 3;

const BUSY_KEY: Backoff =
    Backoff::exponential(Duration::from_millis(5), Duration::from_millis(200));
const CHECKS: Backoff = Backoff::exponential(Duration::from_millis(25), Duration::from_secs(1));

pub(crate) struct Decider {
    policy: Policy,
    rng: fastrand::Rng,
    key: Key,
    retries: [u32; Category::ALL.len()],
    all_retries: u32,
    reconnects: u32,
    busy_waits: u32,
    /// Set from the moment a commit may have been sent. Only proof clears it.
    doubt: Option<Doubt>,
}

#[derive(Clone, Copy, PartialEq)]
enum Key {
    None,
    /// Another call may have committed under it.
    Unclaimed,
    /// It was free when this call last saw it.
    Claimed,
}

#[derive(Clone, Copy)]
struct Doubt {
    /// What a proof of commit leads to.
    if_committed: Verdict,
    /// What a proof of abort leads to: the first error, since later ones only echo it.
    if_aborted: Option<Fault>,
    last_asked: Ask,
    rounds: u32,
}

impl Decider {
    pub fn new(policy: Policy, keyed: bool, seed: u64) -> Self {
        Self {
            policy,
            rng: fastrand::Rng::with_seed(seed),
            key: if keyed { Key::Unclaimed } else { Key::None },
            retries: Default::default(),
            all_retries: 0,
            reconnects: 0,
            busy_waits: 0,
            doubt: None,
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn key_claimed(&mut self) {
        self.key = Key::Claimed;
    }

    pub fn key_contested(&mut self) {
        self.key = Key::Unclaimed;
    }

    /// `spend` takes a token from the shared retry budget, and says whether there was one.
    pub fn next(&mut self, event: Event, now: Duration, spend: impl FnOnce() -> bool) -> Step {
        if let Some(doubt) = self.doubt {
            return self.weigh(doubt, event, now, spend);
        }
        match event {
            Event::Ready | Event::WorkDone if self.too_late(now) => {
                self.give_up(Reason::DeadlineExceeded)
            }
            Event::Ready => {
                let until = now.saturating_add(self.policy.attempt_limit);
                let until = until.min(self.policy.deadline);
                Step::Attempt { until }
            }
            Event::WorkDone => self.doubt(Ask::Commit, Verdict::Committed, None, now),
            Event::CommitSentElsewhere { has_value } => {
                let ended = Reason::EndedByClosure;
                let if_committed = match has_value {
                    true => Verdict::Committed,
                    false => Verdict::Unknown(ended),
                };
                self.doubt(Ask::Again, if_committed, Some(Fault::Fatal(ended)), now)
            }
            Event::Untraceable | Event::Answer(..) => {
                Step::Finish(Verdict::Unknown(Reason::EndedByClosure))
            }
            Event::ReceiptFound => Step::Finish(Verdict::Replay),
            Event::Failed(fault) => self.after_failure(fault, now, spend),
        }
    }

    fn left(&self, now: Duration) -> Duration {
        self.policy.deadline.saturating_sub(now)
    }

    fn too_late(&self, now: Duration) -> bool {
        self.left(now) <= COMMIT_MARGIN.min(self.policy.deadline / 10)
    }

    /// Ends a call whose attempts are all known to have committed nothing.
    fn give_up(&self, reason: Reason) -> Step {
        // No call can have committed through such a deployment, under any key.
        let unsupported = matches!(reason, Reason::NotReplicaSet | Reason::LoadBalanced);
        let key_in_doubt = self.key == Key::Unclaimed && !unsupported;
        Step::Finish(match key_in_doubt {
            true => Verdict::Unclaimed(reason),
            false => Verdict::Failed(reason),
        })
    }

    fn after_failure(&mut self, fault: Fault, now: Duration, spend: impl FnOnce() -> bool) -> Step {
        let (pause, category, costs) = match fault {
            Fault::Rejected => return Step::Finish(Verdict::Rejected),
            Fault::Fatal(reason) => return self.give_up(reason),
            Fault::Rehearsal => (Duration::ZERO, None, false),
            Fault::KeyBusy => {
                self.key_contested();
                self.busy_waits = self.busy_waits.saturating_add(1);
                let pause = BUSY_KEY.pause(self.busy_waits, self.rng.f64());
                (pause.unwrap_or_default(), None, false)
            }
            Fault::Transient { .. } if self.too_late(now) => {
                return self.give_up(Reason::DeadlineExceeded);
            }
            Fault::Transient {
                category,
                hint,
                strain,
            } => {
                let Some(pause) = self.count_retry(category, hint) else {
                    return self.give_up(match category {
                        Category::Aborted => Reason::KeptAborting,
                        _ => Reason::RetriesExhausted,
                    });
                };
                let costs = match strain {
                    Strain::None => false,
                    Strain::IfRepeated => {
                        self.reconnects = self.reconnects.saturating_add(1);
                        self.reconnects > FREE_RECONNECTS
                    }
                    Strain::Overload => true,
                };
                (pause, Some(category), costs)
            }
        };
        if self.too_late(now.saturating_add(pause)) {
            return self.give_up(Reason::DeadlineExceeded);
        }
        if costs && !spend() {
            return self.give_up(Reason::RetryBudgetEmpty);
        }
        Step::Wait { pause, category }
    }

    /// The pause before the next retry in `category`, if the limits allow one.
    fn count_retry(&mut self, category: Category, hint: Option<Duration>) -> Option<Duration> {
        if category != Category::Aborted {
            self.retries[Category::Aborted as usize] = 0;
        }
        let retry = &mut self.retries[category as usize];
        *retry = retry.saturating_add(1);
        self.all_retries = self.all_retries.saturating_add(1);
        if self.all_retries > self.policy.max_retries.unwrap_or(u32::MAX) {
            return None;
        }
        let backoff = self.policy.backoff(category);
        let pause = backoff.pause(*retry, self.rng.f64())?;
        let hint = hint.filter(|_| category == Category::ServerResource);
        Some(pause.max(hint.unwrap_or_default().min(backoff.max_delay)))
    }

    fn doubt(
        &mut self,
        ask: Ask,
        if_committed: Verdict,
        if_aborted: Option<Fault>,
        now: Duration,
    ) -> Step {
        let doubt = Doubt {
            if_committed,
            if_aborted,
            last_asked: ask,
            rounds: 0,
        };
        self.ask(doubt, Duration::ZERO, now)
    }

    fn weigh(
        &mut self,
        mut doubt: Doubt,
        event: Event,
        now: Duration,
        spend: impl FnOnce() -> bool,
    ) -> Step {
        let (evidence, fault) = match event {
            Event::Answer(evidence, fault) => (evidence, fault),
            _ => (Evidence::None, None),
        };
        doubt.if_aborted = doubt.if_aborted.or(fault);
        match evidence {
            Evidence::Committed => return Step::Finish(doubt.if_committed),
            Evidence::OtherReceipt => return Step::Finish(Verdict::Replay),
            Evidence::Denied { majority, age } if majority && age < RECORD_TRUSTED_FOR => {
                self.doubt = None;
                let fault = doubt
                    .if_aborted
                    .unwrap_or(Fault::Fatal(Reason::PermanentError));
                return self.after_failure(fault, now, spend);
            }
            Evidence::Denied { .. } | Evidence::None => {}
        }
        let (ask, pause) = match doubt.last_asked {
            Ask::Commit => (Ask::Again, Duration::ZERO),
            Ask::Again if self.key != Key::None => (Ask::Receipt, Duration::ZERO),
            Ask::Again | Ask::Receipt => {
                doubt.rounds = doubt.rounds.saturating_add(1);
                let pause = CHECKS.pause(doubt.rounds, self.rng.f64());
                (Ask::Again, pause.unwrap_or_default())
            }
        };
        doubt.last_asked = ask;
        self.ask(doubt, pause, now)
    }

    /// No pause or question takes more than half of the time left, so that a silent connection
    /// leaves time to ask on another.
    fn ask(&mut self, doubt: Doubt, pause: Duration, now: Duration) -> Step {
        self.doubt = Some(doubt);
        let ask = doubt.last_asked;
        if ask != Ask::Commit && self.left(now) < SHORTEST_QUESTION {
            return Step::Finish(Verdict::Unknown(Reason::CommitUnconfirmed));
        }
        let at = now.saturating_add(pause.min(self.left(now) / 2));
        let share = (self.left(at) / 2).max(COMMIT_MARGIN).min(self.left(at));
        let until = at.saturating_add(share.min(self.policy.commit_limit));
        Step::Ask { ask, at, until }
    }
}
