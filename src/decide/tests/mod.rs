mod doubt;
mod properties;
mod replies;
mod retries;
mod simulation;

use std::time::Duration;

use super::{Ask, Decider, Event, Evidence, Fault, Step, Strain, Verdict};
use crate::{Backoff, Category, Policy, PolicyBuilder, Reason};

const START: Duration = Duration::ZERO;

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

const fn transient(category: Category) -> Fault {
    Fault::Transient {
        category,
        hint: None,
        strain: Strain::None,
    }
}

/// A builder whose policy retries every category in the same way.
fn retrying_all(backoff: Backoff) -> PolicyBuilder {
    let retry = |builder: PolicyBuilder, category| builder.retry(category, backoff);
    Category::ALL.into_iter().fold(Policy::builder(), retry)
}

fn unkeyed(policy: PolicyBuilder) -> Decider {
    Decider::new(policy.build().unwrap(), false, 1)
}

fn keyed(policy: PolicyBuilder) -> Decider {
    Decider::new(policy.build().unwrap(), true, 1)
}

fn failed(reason: Reason) -> Step {
    Step::Finish(Verdict::Failed(reason))
}

impl Decider {
    /// The next step, with a retry budget that never runs out.
    fn on(&mut self, event: Event, now: Duration) -> Step {
        self.next(event, now, || true)
    }

    fn fail(&mut self, fault: Fault) -> Step {
        self.on(Event::Failed(fault), START)
    }
}

#[track_caller]
fn pause_of(step: Step) -> Duration {
    match step {
        Step::Wait { pause, .. } => pause,
        _ => panic!("expected a pause, got {step:?}"),
    }
}

/// Checks that, over many calls, a pause covers the range from half of `longest` to all of it.
#[track_caller]
fn assert_jittered(longest: Duration, pause: impl Fn(&mut Decider) -> Duration) {
    let pause = |seed| pause(&mut Decider::new(Policy::default(), false, seed));
    let mut pauses = Vec::from_iter((0..200).map(pause));
    pauses.sort();
    assert!((longest / 2..longest * 11 / 20).contains(&pauses[0]));
    assert!((longest * 19 / 20..=longest).contains(&pauses[199]));
}
