//! What a saga's body is handed, and what both kinds of step share.

use std::fmt;

use futures_util::future::BoxFuture;
use tokio::{sync::watch, time::Instant};

use super::{
    SagaError,
    lease::Lease,
    progress::Progress,
    record::{Entry, Record},
};

pub(super) const OUT_OF_TIME: &str = "the saga's deadline passed";

/// A running saga, as its body sees it.
///
/// To run steps as a group, join them: `tokio::try_join!` or `try_join_all` over `required()` steps
/// is all-required, and over `optional()` ones best-effort. A step that stops the saga returns only
/// when the others have ended, so none is dropped. Do not race steps against each other or a timer,
/// nor start one inside another: dropping a step stops the saga.
pub struct Saga {
    pub(super) lease: Lease,
    progress: watch::Sender<Progress>,
}

impl Saga {
    pub(super) fn new(lease: Lease, record: Record) -> Self {
        let progress = watch::Sender::new(Progress::new(record));
        Self { lease, progress }
    }

    /// The saga's id.
    pub fn id(&self) -> &str {
        &self.lease.id
    }

    pub(super) fn read<T>(&self, look: impl FnOnce(&Progress) -> T) -> T {
        look(&self.progress.borrow())
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Progress) -> T) -> T {
        let mut made = None;
        self.progress
            .send_modify(|progress| made = Some(change(progress)));
        made.expect("`send_modify` calls its closure")
    }

    pub(super) async fn until(&self, holds: impl Fn(&Progress) -> bool) {
        let mut changes = self.progress.subscribe();
        while !self.read(&holds) {
            let _ = changes.changed().await;
        }
    }

    pub(super) fn undo_deadline(&self) -> Instant {
        Instant::now() + self.lease.store.settings.undo_allowance
    }

    /// Stores an entry, and learns of a cancellation on the way.
    pub(super) fn record(&self, entry: Entry) -> BoxFuture<'_, Result<Entry, SagaError>> {
        Box::pin(async move {
            if self.lease.record(&entry).await? {
                self.change(Progress::cancel);
            }
            Ok(entry)
        })
    }
}

impl fmt::Debug for Saga {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Saga");
        fields.field("name", &self.lease.name);
        fields.finish_non_exhaustive()
    }
}

/// The two ways to run a step, for a builder with a `run(required)`.
macro_rules! endings {
    () => {
        /// Runs the step. If it fails, no further step starts and the saga is compensated.
        ///
        /// # Errors
        ///
        /// If the step failed or the saga cannot go on. Pass it on with `?`: ignoring it does not
        /// change the saga's report.
        pub async fn required(self) -> Result<T, Stop> {
            let value = self.run(true).await?;
            value.ok_or_else(|| "a required step has no result".into())
        }

        /// Runs the step. If it fails, this returns `None` and the saga can end degraded.
        ///
        /// # Errors
        ///
        /// If the saga cannot go on, as when it is cancelled or this step's outcome is unknown.
        pub async fn optional(self) -> Result<Option<T>, Stop> {
            self.run(false).await
        }
    };
}
pub(super) use endings;
