//! Sagas, on real servers.

mod actions;
mod cancelling;
mod changed_code;
mod cli;
mod crashes;
mod groups;
mod leases;
mod limits;
mod mishaps;
mod shapes;
mod shop;
mod soak;
mod steps;
mod stored;

use std::{ops::Deref, sync::Mutex, time::Duration};

use futures_util::TryStreamExt;
use mongo_txn::{
    Runner, Txn,
    saga::{Saga, SagaError, SagaReport, Sagas, Start, Status, Stop},
};
use mongodb::{
    Database,
    bson::{Document, doc},
};
use tokio::{sync::Notify, time::sleep};

use crate::support::Fixture;

const LEASE: Duration = Duration::from_millis(900);

fn short_leased(runner: &Runner) -> Sagas {
    Sagas::builder(runner).lease(LEASE).build().unwrap()
}

async fn all(db: &Database, collection: &str, filter: Document) -> Vec<Document> {
    let collection = db.collection(collection);
    let found = collection.find(filter).sort(doc! { "_id": 1 }).await;
    found.unwrap().try_collect().await.unwrap()
}

/// Each step as `name:state`.
fn states<T>(report: &SagaReport<T>) -> String {
    let steps = report.steps.iter();
    Vec::from_iter(steps.map(|step| format!("{}:{}", step.name, step.state))).join(" ")
}

#[track_caller]
fn expect<T: std::fmt::Debug>(
    report: Result<SagaReport<T>, SagaError>,
    status: Status,
    steps: &str,
) -> SagaReport<T> {
    let report = report.unwrap();
    assert_eq!(
        (report.status, &*states(&report)),
        (status, steps),
        "{report:?}"
    );
    report
}

#[track_caller]
fn confirm<T: std::fmt::Debug>(
    report: Result<SagaReport<T>, SagaError>,
    status: Status,
    steps: &str,
) {
    let _ = expect(report, status, steps);
}

/// A database for one saga, with steps that leave a trace.
struct World {
    fixture: Fixture,
    sagas: Sagas,
    calls: Mutex<Vec<String>>,
    crash: Notify,
}

impl Deref for World {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.fixture
    }
}

impl World {
    async fn new() -> Self {
        Self::on(Fixture::new().await).await
    }

    async fn on(fixture: Fixture) -> Self {
        fixture.direct.create_collection("trace").await.unwrap();
        Self {
            sagas: short_leased(&fixture.runner),
            fixture,
            calls: Mutex::default(),
            crash: Notify::new(),
        }
    }

    fn start<'a>(&self) -> Start<'a, ()> {
        self.sagas.saga("test", "id", &())
    }

    async fn write(&self, txn: &mut Txn, what: &str) -> anyhow::Result<()> {
        let trace = self.db.collection("trace");
        trace.insert_one(doc! { "what": what }).session(txn).await?;
        Ok(())
    }

    /// What has been committed, in order.
    async fn trace(&self) -> String {
        let rows = all(&self.direct, "trace", doc! {}).await;
        Vec::from_iter(rows.iter().map(|row| row.get_str("what").unwrap())).join(" ")
    }

    /// A required step that writes `name`, and `-name` when it is undone.
    async fn step(&self, saga: &Saga, name: &str) -> Result<(), Stop> {
        saga.transaction(name, async |txn| self.write(txn, name).await)
            .undo(async |txn, ()| self.write(txn, &format!("-{name}")).await)
            .required()
            .await
    }

    /// A required step that writes and then fails.
    async fn failing_step(&self, saga: &Saga) -> Result<(), Stop> {
        let fail = async |txn: &mut Txn| {
            self.write(txn, "never").await?;
            anyhow::bail!("sold out")
        };
        saga.transaction("fail", fail).required().await
    }

    fn note(&self, call: impl ToString) {
        self.calls.lock().unwrap().push(call.to_string());
    }

    fn calls(&self) -> Vec<String> {
        self.calls.lock().unwrap().clone()
    }

    /// Makes [`until_crash`](Self::until_crash) drop the worker here.
    async fn crash<T>(&self) -> T {
        self.crash.notify_one();
        std::future::pending().await
    }

    async fn until_crash(&self, worker: impl Future<Output: std::fmt::Debug>) {
        tokio::select! {
            ended = worker => panic!("the worker did not crash: {ended:?}"),
            () = self.crash.notified() => {}
        }
    }

    async fn lease_expiry(&self) {
        let expired = doc! { "$expr": { "$lt": ["$lease_until", "$$NOW"] } };
        while all(&self.direct, "sagas", expired.clone()).await.is_empty() {
            sleep(LEASE / 10).await;
        }
    }
}
