//! A closure that borrows compiles, and runs, wherever users put one.

use std::sync::Arc;

use axum::{Router, extract::State, routing::post};
use futures_util::future::BoxFuture;
use mongo_txn::{Error, Runner, Txn, TxnError, with_retry};
use mongodb::error::Error as MongoError;
use tokio::sync::Notify;

use crate::support::Fixture;

async fn handler(State(fixture): State<Arc<Fixture>>, id: String) -> String {
    let stop = Notify::new();
    let call = fixture.runner.transaction("handler").queue_on([&id]);
    let keyed = call.cancel_on(stop.notified()).key("key", &id);
    let receipt = keyed.run(async |txn| fixture.increment(&id, txn).await);
    receipt.await.unwrap().replayed.to_string()
}

#[tokio::test]
async fn in_an_axum_handler() {
    let fixture = Arc::new(Fixture::new().await);
    let _: Router = Router::new()
        .route("/", post(handler))
        .with_state(fixture.clone());
    let replayed = handler(State(fixture.clone()), "a".to_owned()).await;
    assert_eq!((&*replayed, fixture.count("a").await), ("false", 1));
}

#[tokio::test]
async fn under_spawn() {
    let fixture = Arc::new(Fixture::new().await);
    let shared = fixture.clone();
    let task = tokio::spawn(async move {
        let ids = ["a".to_owned(), "b".to_owned()];
        with_retry(&shared.client, async |txn| {
            for id in &ids {
                shared.increment(id, txn).await?;
            }
            Ok::<_, MongoError>(ids.len())
        })
        .await
    });
    assert_eq!(task.await.unwrap().unwrap(), 2);
    assert_eq!((fixture.count("a").await, fixture.count("b").await), (1, 1));
}

async fn twice<E: TxnError>(
    runner: &Runner,
    work: impl AsyncFnOnce(&mut Txn) -> Result<(), E> + Clone,
) -> Result<(), Error<E>> {
    runner.transaction("first").run(work.clone()).await?;
    runner.transaction("second").run(work).await
}

/// The shape that `#[async_trait]` gives a method.
fn boxed<'a>(fixture: &'a Fixture, id: &'a str) -> BoxFuture<'a, anyhow::Result<()>> {
    Box::pin(async move {
        let work = async |txn: &mut Txn| anyhow::Ok(fixture.increment(id, txn).await?);
        Ok(twice(&fixture.runner, work).await?)
    })
}

#[tokio::test]
async fn in_generic_code_behind_a_boxed_future() {
    let fixture = Fixture::new().await;
    boxed(&fixture, "a").await.unwrap();
    assert_eq!(fixture.count("a").await, 2);
}
