//! The stored format, and how long it is kept.

use std::time::Duration;

use mongo_txn::saga::{Saga, SagaErrorKind, Sagas, Status, Stop};
use mongodb::bson::{Bson, DateTime, Document, doc};

use super::{World, all, expect};

const COLLECTIONS: [&str; 3] = ["sagas", "sagas.steps", "sagas.receipts"];

/// A saga in format 1, as its worker left it in the middle of a compensation. Never change it.
const VERSION_1: &str = include_str!("../../fixtures/saga-v1.json");

async fn order(world: &World, saga: &Saga, item: String, crash: bool) -> Result<(), Stop> {
    saga.transaction("reserve", async |txn| {
        world.write(txn, &item).await.map(|()| 3)
    })
    .undo(async |txn, count| world.write(txn, &format!("release {count} {item}")).await)
    .required()
    .await?;
    saga.action("pay", async |_| Ok("charge-1".to_owned()))
        .undo(async |call, charge| {
            world.note(format!("{} {} {charge}", call.key(), call.attempt()));
            if crash { world.crash().await } else { Ok(()) }
        })
        .required()
        .await?;
    world.step(saga, "pack").await?;
    world.failing_step(saga).await
}

fn fixture(collection: &str) -> Vec<Document> {
    let json: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
    serde_json::from_value(json[collection].clone()).unwrap()
}

/// Field names and types, without the values.
fn outline(value: &Bson) -> String {
    match value {
        Bson::Document(fields) => {
            let fields = fields
                .iter()
                .map(|(name, value)| format!("{name}: {}", outline(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        Bson::Array(items) => format!("[{}]", items.first().map(outline).unwrap_or_default()),
        Bson::Int32(_) | Bson::Int64(_) => "integer".to_owned(),
        other => format!("{:?}", other.element_type()),
    }
}

#[tokio::test]
async fn version_1_is_resumed_and_a_later_version_is_refused() {
    let world = World::new().await;
    for name in COLLECTIONS {
        world
            .direct
            .collection(name)
            .insert_many(fixture(name))
            .await
            .unwrap();
    }
    let body = async |saga: &Saga, item| order(&world, saga, item, false).await;
    let start = || world.sagas.saga("order", "order-1", &"widget".to_owned());
    let steps = "reserve:undone pay:undone pack:undone fail:failed";
    let report = expect(start().run(body).await, Status::Compensated, steps);
    assert_eq!(
        world.calls(),
        [format!("{}-undo 2 charge-1", report.steps[1].key)]
    );
    assert_eq!(world.trace().await, "release 3 widget");

    let heads = world.direct.collection::<Document>("sagas");
    heads
        .update_one(doc! {}, doc! { "$set": { "v": 2 } })
        .await
        .unwrap();
    assert_eq!(
        start().run(body).await.unwrap_err().kind(),
        SagaErrorKind::Unreadable
    );
    let abandon = doc! { "$set": { "lease_until": DateTime::from_millis(0) } };
    heads.update_one(doc! {}, abandon).await.unwrap();
    assert!(world.sagas.recover("order", body).await.unwrap().is_empty());
}

#[tokio::test]
async fn version_1_is_what_is_written() {
    let world = World::new().await;
    let start = world.sagas.saga("order", "order-1", &"widget".to_owned());
    world
        .until_crash(start.run(async |saga, item| order(&world, saga, item, true).await))
        .await;
    let outlines =
        |rows: Vec<Document>| Vec::from_iter(rows.into_iter().map(|row| outline(&row.into())));
    for name in COLLECTIONS {
        assert_eq!(
            outlines(all(&world.direct, name, doc! {}).await),
            outlines(fixture(name))
        );
    }
}

async fn expiries(world: &World, collection: &str) -> Vec<Option<DateTime>> {
    let rows = all(&world.direct, collection, doc! {}).await;
    let expiry = |row: &Document| row.get_datetime("expires_at").ok().copied();
    let is_real =
        |at: &DateTime| *at < DateTime::parse_rfc3339_str("9999-01-01T00:00:00Z").unwrap();
    rows.iter().map(|row| expiry(row).filter(is_real)).collect()
}

#[tokio::test]
async fn only_a_finished_saga_expires_and_its_id_then_starts_afresh() {
    let world = World::new().await;
    let first = world.start().run(async |saga, ()| {
        world.step(saga, "a").await?;
        for name in COLLECTIONS {
            assert!(expiries(&world, name).await.iter().all(Option::is_none));
        }
        Ok(())
    });
    let first = expect(first.await, Status::Completed, "a:done");
    let head = expiries(&world, "sagas").await[0].unwrap();
    for name in COLLECTIONS {
        assert!(matches!(expiries(&world, name).await[..], [Some(at)] if at >= head));
        let collection = world.direct.collection::<Document>(name);
        let indexes = collection.list_indexes().await.unwrap();
        let indexes: Vec<_> = futures_util::TryStreamExt::try_collect(indexes)
            .await
            .unwrap();
        let by_expiry = indexes
            .into_iter()
            .find(|index| index.keys == doc! { "expires_at": 1 });
        assert!(
            by_expiry
                .unwrap()
                .options
                .unwrap()
                .expire_after
                .unwrap()
                .is_zero()
        );
    }

    // The head goes first, while the old steps and receipts are still there.
    world
        .direct
        .collection::<Document>("sagas")
        .delete_one(doc! {})
        .await
        .unwrap();
    let second = world
        .start()
        .run(async |saga, ()| world.step(saga, "a").await);
    let second = expect(second.await, Status::Completed, "a:done");
    assert_ne!(first.steps[0].key, second.steps[0].key);
    assert_eq!(world.trace().await, "a a");
}

#[tokio::test]
async fn retention_is_the_starters_whoever_closes_the_saga() {
    let (world, year) = (World::new().await, Duration::from_secs(365 * 24 * 60 * 60));
    let starter = Sagas::builder(&world.runner)
        .lease(super::LEASE)
        .retention(year);
    let start = starter.build().unwrap().saga("test", "id", &());
    let first = start.run(async |saga, ()| {
        world.step(saga, "a").await?;
        world.crash::<Result<(), _>>().await
    });
    world.until_crash(first).await;
    world.lease_expiry().await;
    world.sagas.resolve("id", "checked").await.unwrap();
    for name in COLLECTIONS {
        let expiry = expiries(&world, name).await[0].unwrap().to_system_time();
        assert!(expiry > DateTime::now().to_system_time() + year / 2);
    }
}
