//! The one retry loop. It carries out the decider's steps with tokio and the driver.

mod answer;
mod attempt;
mod bounds;
mod budget;
mod call;
mod cleanup;
mod commit;
mod health;
#[cfg(test)]
mod health_tests;
mod open;
mod pending;
mod resolve;
mod standing;
#[cfg(test)]
mod waiting_tests;

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;

pub(crate) use bounds::Cancel;
pub(crate) use budget::Budget;
pub(crate) use call::{LONGEST_DEADLINE, Named, Plan, Services};
#[cfg(feature = "saga")]
pub(crate) use standing::{Mark, Standing};

use crate::{
    Category, Error, Reason, Receipt, Report, Txn, TxnError,
    decide::{Event, Fault, Step, Verdict},
    queue::Line,
    receipt::{Encode, Keyed, Stored},
};
use attempt::{Attempt, Attempted};
use bounds::Interrupt;
use call::Call;
use commit::Sequel;
use health::Health;

tokio::task_local! {
    /// Set while a closure is being polled.
    static INSIDE_CLOSURE: ();
}

/// What the last attempt left for the answer.
enum Product<T, E> {
    Nothing,
    Value(T),
    Rejection(E),
    Stored(Stored),
}

pub(crate) type Answer<T, E> = (Result<Receipt<T>, Error<E>>, Report);

pub(crate) async fn run<T, E, F>(
    mut plan: Box<Plan>,
    mut cancel: Cancel<'_>,
    keyed: Option<Keyed<T>>,
    work: F,
) -> Answer<T, E>
where
    F: AsyncFnOnce(&mut Txn) -> Result<T, E> + Clone,
    E: TxnError,
{
    let mut refusal = plan.refusal.take();
    if INSIDE_CLOSURE.try_with(|()| ()).is_ok() {
        // It could otherwise wait in line behind the call that is waiting for it.
        plan.line = Line::None;
        refusal = refusal.or((!plan.allow_nested).then(|| Reason::NestedCall.into()));
    }
    let named = plan.named.clone();
    let mut call = Call::start(*plan);
    if let Some(refusal) = refusal {
        return answer::refused(call, refusal);
    }

    let (mut product, mut sequel) = (Product::Nothing, Sequel::None);
    let mut step = Step::Wait {
        pause: Duration::ZERO,
        category: None,
    };
    let verdict = loop {
        step = match step {
            Step::Wait { pause, category } => {
                let event = wait(&mut call, &mut cancel, pause, category).await;
                call.decide(event)
            }
            Step::Attempt { until } => {
                // The last attempt's value may hold what the next one needs, such as a lock.
                drop(product);
                let encode = keyed.as_ref().and_then(|keyed| keyed.encode);
                let once = attempt_and_commit(call, &mut cancel, until, encode, work.clone());
                // Boxed, so that a call waiting in the queue stays small.
                let Some((concluded, made)) = Box::pin(once).await else {
                    return answer::lost(&named.name);
                };
                (call, sequel, product) = (concluded.call, concluded.sequel, made);
                concluded.step
            }
            Step::Finish(verdict) => break verdict,
            // Only the commit's task asks questions. Were one left over, doubt is the true answer.
            Step::Ask { .. } => break Verdict::Unknown(Reason::CommitUnconfirmed),
        };
    };
    call.place.leave();
    if let Sequel::Hooks(hooks) = &mut sequel {
        let _ = cancel.within(call.deadline(), hooks).await;
    }
    answer::of(call, verdict, product, sequel, keyed)
}

async fn wait(
    call: &mut Call,
    cancel: &mut Cancel<'_>,
    pause: Duration,
    category: Option<Category>,
) -> Event {
    match category {
        Some(Category::WriteConflict) => call.place.conflicted(pause),
        _ => call.place.leave(),
    }
    let deadline = call.deadline();
    let stopped = |interrupt, out_of_time| {
        Event::Failed(Fault::Fatal(match interrupt {
            Interrupt::Cancelled => Reason::Cancelled,
            Interrupt::TimedOut => out_of_time,
        }))
    };
    if category == Some(Category::ServerResource) {
        let services = &call.services;
        let well = Box::pin(services.health.wait_until_well(&services.client));
        if let Err(interrupt) = cancel.within(deadline, well).await {
            return stopped(interrupt, Reason::ServerUnhealthy);
        }
    }
    if !pause.is_zero()
        && let Err(interrupt) = cancel.within(deadline, sleep(pause)).await
    {
        return stopped(interrupt, Reason::DeadlineExceeded);
    }
    let arrived = Instant::now();
    let entered = cancel.within(deadline, call.place.enter()).await;
    if entered != Ok(false) {
        call.recorder.report.queued += arrived.elapsed();
    }
    entered.map_or_else(
        |why| stopped(why, Reason::DeadlineExceeded),
        |_| Event::Ready,
    )
}

/// `None` if the commit's task was lost, as when the runtime shuts down.
async fn attempt_and_commit<T, E, F>(
    mut call: Box<Call>,
    cancel: &mut Cancel<'_>,
    until: Duration,
    encode: Option<Encode<T>>,
    work: F,
) -> Option<(commit::Concluded, Product<T, E>)>
where
    F: AsyncFnOnce(&mut Txn) -> Result<T, E>,
    E: TxnError,
{
    call.recorder.begin_attempt();
    let (span, until) = (call.recorder.span(), call.instant(until));
    let attempt = Attempt {
        call: &mut call,
        cancel,
        until,
    };
    let Attempted {
        event,
        product,
        txn,
    } = attempt.run(encode, work).instrument(span.clone()).await;

    let mut step = call.consult(event);
    let committing =
        matches!(step, Step::Ask { .. }) || matches!(event, Event::CommitSentElsewhere { .. });
    match txn {
        Some((txn, _)) if committing => {
            let task = tokio::spawn(commit::commit(call, txn, step).instrument(span));
            return Some((task.await.ok()?, product));
        }
        Some((txn, disposal)) => {
            call.record(step);
            let (freed, started) = (cleanup::start(txn.session, disposal), Instant::now());
            let ended = timeout_at(call.deadline().min(started + cleanup::BRIEFLY), freed).await;
            if ended == Ok(Ok(cleanup::Ended::Committed)) {
                step = call.decide(Event::Untraceable);
            }
            if let Step::Wait { pause, .. } = &mut step {
                *pause = pause.saturating_sub(started.elapsed());
            }
        }
        None => call.record(step),
    }
    let sequel = Sequel::None;
    Some((commit::Concluded { call, step, sequel }, product))
}
