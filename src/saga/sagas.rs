//! The entry point: starts sagas and resumes them.

use std::{
    convert::Infallible, fmt, future::pending, marker::PhantomData, panic::AssertUnwindSafe,
    sync::Arc, time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::watch, time::sleep};

use super::{
    Recovered, Saga, SagaError, SagaErrorKind, SagaReport, SagasBuilder, Stop,
    drive::{LONGEST_POLL, follow},
    limits::{LONGEST_ID, LONGEST_NAME, check_text, encode},
    record::Record,
    serve::{Body, Job},
    store::{Opened, Request, Store},
};
use crate::{Runner, codec};

const USUAL_DEADLINE: Duration = Duration::from_secs(10 * 60);
const RECOVERED_AT_ONCE: usize = 8;

/// Runs sagas and looks after them. Make one and clone it.
#[derive(Clone)]
pub struct Sagas(pub(super) Arc<Store>);

/// A saga that is being set up. Made by [`Sagas::saga`].
#[must_use = "nothing happens until `.run(..)` is awaited"]
pub struct Start<'a, I> {
    sagas: Sagas,
    request: Result<Request, SagaError>,
    signals: Vec<BoxFuture<'a, ()>>,
    input: PhantomData<fn(I)>,
}

impl Sagas {
    /// Sagas with the default settings, kept in the runner's database.
    pub fn new(runner: &Runner) -> Self {
        Self::builder(runner).assemble()
    }

    /// A builder for other settings.
    pub fn builder(runner: &Runner) -> SagasBuilder {
        SagasBuilder::new(runner)
    }

    /// Begins a call. `name` stands for the body's code and labels telemetry, so it should hold no
    /// ids. `id` stands for this one request, among sagas of every name.
    pub fn saga<'a, I>(&self, name: &str, id: &str, input: &I) -> Start<'a, I>
    where
        I: Serialize + DeserializeOwned,
    {
        Start {
            sagas: self.clone(),
            request: request(name, id, input),
            signals: Vec::new(),
            input: PhantomData,
        }
    }

    /// Like [`Start::run`] for a saga that has started, with its stored input.
    ///
    /// # Errors
    ///
    /// As for [`Start::run`], or if no saga has this name and id.
    pub async fn resume<I, T, F>(
        &self,
        name: &str,
        id: &str,
        body: F,
    ) -> Result<SagaReport<T>, SagaError>
    where
        F: AsyncFnOnce(&Saga, I) -> Result<T, Stop> + Clone,
        I: DeserializeOwned,
        T: Serialize + DeserializeOwned,
    {
        let job = Job::new(async |passes| {
            let record = self.0.load(id).await?;
            if record.head.name != name {
                let reused = "the id belongs to a saga with another name";
                return Err(SagaErrorKind::IdReused.because(reused));
            }
            follow(&self.0, Opened::Found(record), passes, None).await
        });
        job.serve(body).await?.typed_report()
    }

    /// Resumes the sagas of this name whose lease has run out, and returns each id with what came
    /// of it. Call it at start-up and then regularly, from any number of workers.
    ///
    /// One call takes up to 1,000 sagas, 8 at a time, and leaves out any that another worker gets.
    /// A body that panics gives an error for its own id, and the others go on.
    ///
    /// # Errors
    ///
    /// If the search fails.
    pub async fn recover<I, T, F>(
        &self,
        name: &str,
        body: F,
    ) -> Result<Vec<Recovered<T>>, SagaError>
    where
        F: AsyncFnOnce(&Saga, I) -> Result<T, Stop> + Clone,
        I: DeserializeOwned,
        T: Serialize + DeserializeOwned,
    {
        let mut ids = self.0.find_abandoned(name).boxed().await?;
        // Workers that sweep together would otherwise all reach for the same saga.
        fastrand::shuffle(&mut ids);
        let (mut running, mut results) = (FuturesUnordered::new(), Vec::new());
        loop {
            while running.len() < RECOVERED_AT_ONCE
                && let Some(id) = ids.pop()
            {
                let job = self.adopt(name, id.clone()).serve(body.clone());
                running.push(
                    AssertUnwindSafe(job)
                        .catch_unwind()
                        .map(|ended| (id, ended)),
                );
            }
            let Some((id, ended)) = running.next().await else {
                return Ok(results);
            };
            let panicked = |_| Some(Err(SagaErrorKind::Panicked.because("the body panicked")));
            if let Some(ended) = ended.unwrap_or_else(panicked) {
                let result = ended.and_then(Record::typed_report);
                results.push(Recovered { id, result });
            }
        }
    }

    fn adopt<'a>(
        &'a self,
        name: &'a str,
        id: String,
    ) -> Job<'a, Option<Result<Record, SagaError>>> {
        Job::new(
            async move |passes| match self.0.take_over(name, &id, None).await {
                Ok(Some(held)) => Some(follow(&self.0, held, passes, None).await),
                Ok(None) => None,
                Err(error) => Some(Err(error)),
            },
        )
    }

    async fn start(
        &self,
        request: Request,
        signals: Vec<BoxFuture<'_, ()>>,
        passes: Body,
    ) -> Result<Record, SagaError> {
        let opened = match self.0.open(&request).await {
            Ok(opened) => opened,
            // The saga may exist, but so may another request's under this id.
            Err(error) if error.kind() == SagaErrorKind::Unavailable => {
                let mut fired = signals.into_iter().filter_map(FutureExt::now_or_never);
                return Err(match fired.next() {
                    Some(()) => error.without_cancellation(),
                    None => error,
                });
            }
            Err(error) => return Err(error),
        };
        let (cancel, cancelled) = watch::channel(false);
        let ended = tokio::select! {
            biased;
            never = self.cancel_after(signals, &request.id, cancel) => match never {},
            ended = follow(&self.0, opened, passes, Some(cancelled.clone())) => ended,
        };
        let fired = *cancelled.borrow();
        match fired {
            true => self.keep_cancellation(&request.id, ended).await,
            false => ended,
        }
    }

    /// The worker may have left the saga unfinished before its cancellation was stored.
    async fn keep_cancellation(
        &self,
        id: &str,
        mut ended: Result<Record, SagaError>,
    ) -> Result<Record, SagaError> {
        let is_settled = match &ended {
            Ok(record) => record.head.is_finished() || record.head.cancelled,
            Err(error) => error.kind() == SagaErrorKind::NotFound,
        };
        if !is_settled {
            let stored = self.cancel(id).await;
            let cancelled = stored.map_err(SagaError::without_cancellation)?;
            if let Ok(record) = &mut ended {
                record.head.cancelled = cancelled;
            }
        }
        ended
    }

    /// Tells this worker at once, and then the database, which tells any other.
    async fn cancel_after(
        &self,
        signals: Vec<BoxFuture<'_, ()>>,
        id: &str,
        cancelled: watch::Sender<bool>,
    ) -> Infallible {
        if !signals.is_empty() {
            futures_util::future::select_all(signals).await;
            cancelled.send_replace(true);
            while self.cancel(id).await.is_err() {
                sleep(LONGEST_POLL).await;
            }
        }
        pending().await
    }
}

impl<'a, I: DeserializeOwned> Start<'a, I> {
    /// The time from the saga's first start after which its steps fail. The default is 10 minutes.
    /// It is stored, so a later start of the same id does not change it.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        if let Ok(request) = &mut self.request {
            request.deadline = deadline;
        }
        self
    }

    /// Calls [`Sagas::cancel`] when `signal` completes. Any of several signals cancels. If the
    /// cancellation cannot be stored, the call's error says so.
    pub fn cancel_on(mut self, signal: impl Future + Send + 'a) -> Self {
        self.signals.push(signal.map(drop).boxed());
        self
    }

    /// Runs the saga until it has finished or needs attention. If its id has been started before,
    /// this resumes it or returns its report, and waits while another worker holds it.
    ///
    /// `body` runs once going forward, and once more for each step that is undone. Dropping this
    /// future, or a panic, is like a crash: the saga waits to be resumed.
    ///
    /// # Errors
    ///
    /// If the request is invalid, the id has another name or input, the code does not match the
    /// stored steps, the lease is lost or the database cannot be used. A failed step is not an
    /// error: look at the report's status.
    pub async fn run<T, F>(self, body: F) -> Result<SagaReport<T>, SagaError>
    where
        F: AsyncFnOnce(&Saga, I) -> Result<T, Stop> + Clone,
        T: Serialize + DeserializeOwned,
    {
        let (sagas, request) = (self.sagas, self.request?);
        let job = Job::new(|passes| sagas.start(request, self.signals, passes));
        job.serve(body).await?.typed_report()
    }
}

fn request<I>(name: &str, id: &str, input: &I) -> Result<Request, SagaError>
where
    I: Serialize + DeserializeOwned,
{
    check_text("the saga's name", name, LONGEST_NAME)?;
    check_text("the saga's id", id, LONGEST_ID)?;
    let invalid = SagaErrorKind::Invalid;
    let stored = encode("the saga's input", input).map_err(|why| invalid.because(why))?;
    let hash = codec::fingerprint(name, input).map_err(|why| invalid.because(why))?;
    Ok(Request {
        name: name.to_owned(),
        id: id.to_owned(),
        fingerprint: hash.map(|byte| format!("{byte:02x}")).concat(),
        input: stored,
        deadline: USUAL_DEADLINE,
    })
}

impl fmt::Debug for Sagas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sagas").field(&self.0.settings).finish()
    }
}

impl<I> fmt::Debug for Start<'_, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Start").finish_non_exhaustive()
    }
}
