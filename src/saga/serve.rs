//! Runs the user's body whenever the driver asks for a pass.
//!
//! The body's future cannot be boxed as `Send`, so the compiler must look through every future that
//! holds it, and gives up at a depth that users cannot be asked to raise. The driver therefore runs
//! beside the body, in a box, and not around it.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use mongodb::bson::Bson;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    Saga, SagaError, Stop,
    limits::{MOST_STEPS, decode, encode},
    progress::Progress,
};

/// A body that is refused this many steps is looping on an error that it should pass on.
const MOST_REFUSALS: u32 = 2 * MOST_STEPS;

/// Time for a pass to replay and record its steps, beyond what the steps themselves may take.
const MARGIN: Duration = Duration::from_secs(5);
const OVERRAN: &str = "the body was still waiting after the saga's deadline";

/// The stored form of what the body returned, or why it stopped. `None` if it was cut short.
pub(super) type Returned = Option<Result<Bson, String>>;

struct Request {
    saga: Arc<Saga>,
    input: Bson,
    reply: oneshot::Sender<Returned>,
}

/// The driver's handle on the body.
pub(super) struct Body(mpsc::UnboundedSender<Request>);

impl Body {
    /// Runs the body once: forward, or as far as the `target` that is to be settled or undone.
    ///
    /// A compensation is reached this way because its closure may borrow from the body.
    pub async fn pass(
        &self,
        saga: &Arc<Saga>,
        input: &Bson,
        target: Option<u32>,
    ) -> Result<Returned, SagaError> {
        saga.change(|progress| progress.start_pass(target));
        let (reply, returned) = oneshot::channel();
        let _ = self.0.send(Request {
            saga: saga.clone(),
            input: input.clone(),
            reply,
        });
        let returned = returned.await.unwrap_or_default();
        saga.change(Progress::end_pass);
        saga.read(|progress| progress.fatal.clone().map_or(Ok(returned), Err))
    }
}

/// A driver, with its requests for passes.
pub(super) struct Job<'a, R> {
    driver: BoxFuture<'a, R>,
    requests: mpsc::UnboundedReceiver<Request>,
}

impl<'a, R> Job<'a, R> {
    pub fn new<F: Future<Output = R> + Send + 'a>(driver: impl FnOnce(Body) -> F) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let driver = Box::pin(driver(Body(sender)));
        Self { driver, requests }
    }

    pub async fn serve<I, T>(
        mut self,
        body: impl AsyncFnOnce(&Saga, I) -> Result<T, Stop> + Clone,
    ) -> R
    where
        I: DeserializeOwned,
        T: Serialize + DeserializeOwned,
    {
        loop {
            let Request { saga, input, reply } = tokio::select! {
                biased;
                ended = &mut self.driver => return ended,
                Some(request) = self.requests.recv() => request,
            };
            let running = match decode("the saga's input", &input) {
                Ok(input) => Box::pin(body.clone()(&saga, input)),
                Err(error) => {
                    saga.change(|progress| progress.fatal = Some(error));
                    continue;
                }
            };
            let returned = tokio::select! {
                biased;
                ended = &mut self.driver => return ended,
                () = saga.until(is_over) => None,
                returned = running => Some(match returned {
                    Ok(value) => encode("the saga's result", &value),
                    Err(Stop(cause)) => Err(cause),
                }),
                () = sleep_until(cut_off(&saga)) => {
                    // A step in doubt decides nothing.
                    if saga.read(|progress| progress.problem.is_none()) {
                        saga.change(|progress| progress.stop(OVERRAN));
                    }
                    None
                }
            };
            let _ = reply.send(returned);
        }
    }
}

/// When to drop a pass that begins now. A body that hangs would otherwise keep its lease for ever.
fn cut_off(saga: &Saga) -> Instant {
    let allowance = saga.lease.store.settings.undo_allowance;
    match saga.read(|progress| progress.pass.target) {
        None => saga.lease.deadline.max(Instant::now()) + allowance + MARGIN,
        Some(_) => Instant::now() + 3 * allowance + MARGIN,
    }
}

fn is_over(now: &Progress) -> bool {
    let is_looping = now.pass.refusals > MOST_REFUSALS && now.pass.running == 0;
    now.fatal.is_some() || now.pass.target_done || is_looping
}
