//! The receipts collection: its format, its expiry and the rights that it needs.

use std::{collections::BTreeMap, fmt::Debug, future::pending};

use mongo_txn::{
    KeyStatus, Settlement,
    testing::{Cluster, Fault},
};
use mongodb::bson::{DateTime, oid::ObjectId};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use tokio::sync::Notify;

use super::*;
use crate::support::{Fixture, heavy_slot, log_in};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Every later release must read these. They expire in the year 9999, or never.
const VERSION_1: &str = include_str!("../../fixtures/receipts-v1.json");

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Shipment {
    Pending,
    Sent { order: ObjectId, at: DateTime },
}

async fn assert_replays<T>(runner: &Runner, key: &str, expected: T)
where
    T: Debug + PartialEq + Serialize + DeserializeOwned,
{
    let request = doc! { "to": "bob", "amount": 250, "urgent": true };
    let call = runner.transaction("transfer").key(key, &request);
    assert_eq!(ok(call.run(never).await), (expected, true), "{key}");
}

#[tokio::test]
async fn receipts_of_format_version_1_are_read() {
    let f = Fixture::new().await;
    let documents: Vec<Document> = serde_json::from_str(VERSION_1).unwrap();
    receipts(&f.direct).insert_many(documents).await.unwrap();

    let runner = &f.runner;
    assert_replays(runner, "unit", ()).await;
    let scalars = (true, 7_u8, -7_i64, u64::MAX, 0.5, "收据".to_owned());
    assert_replays(runner, "scalars", scalars).await;
    assert_replays(runner, "options", [None, Some(None), Some(Some(1))]).await;
    assert_replays(runner, "bytes", ByteBuf::from([0, 1, 255])).await;
    let sent = Shipment::Sent {
        order: ObjectId::from_bytes([0xab; 12]),
        at: DateTime::from_millis(1_700_000_000_000),
    };
    assert_replays(runner, "enums", [Shipment::Pending, sent]).await;
    assert_replays(runner, "map", BTreeMap::from([("a.b".to_owned(), 1)])).await;

    let answer = keyed(runner, "unit").run(never::<()>).await;
    assert_eq!(failed(answer), Reason::KeyReused);
    assert_eq!(failed(bump_under(runner, "void").await), Reason::KeyVoided);
    let status = runner.status::<()>("void").await.unwrap();
    assert_eq!(status, KeyStatus::Voided);
}

#[tokio::test]
async fn receipts_are_written_with_the_fields_of_format_version_1() {
    let f = Fixture::new().await;
    let unit = async |txn: &mut Txn| bump(&f.db, txn).await.map(drop);
    keyed(&f.runner, "unit").run(unit).await.unwrap();
    f.runner.settle::<()>("void").await.unwrap();

    let types = |receipt: Document| -> BTreeMap<_, _> {
        let fields = receipt.into_iter();
        fields.map(|(name, v)| (name, v.element_type())).collect()
    };
    let documents: Vec<Document> = serde_json::from_str(VERSION_1).unwrap();
    for key in ["unit", "void"] {
        let pinned = documents.iter().find(|d| d.get_str("_id").unwrap() == key);
        let written = stored(&f.direct, key).await.unwrap();
        assert_eq!(written.get_i32("v").unwrap(), 1);
        assert_eq!(types(written), types(pinned.unwrap().clone()));
    }
}

#[tokio::test]
async fn a_newer_or_foreign_document_is_an_error_and_is_never_overwritten() {
    let f = Fixture::new().await;
    let newer = doc! { "_id": "newer", "v": 2, "outcome": "anything" };
    let foreign = doc! { "_id": "foreign", "colour": "red" };
    for (document, reason) in [
        (newer, Reason::ReceiptTooNew),
        (foreign, Reason::ReceiptCorrupt),
    ] {
        receipts(&f.direct).insert_one(&document).await.unwrap();
        let key = document.get_str("_id").unwrap();
        let doubt = unknown(bump_under(&f.runner, key).await, reason);
        assert_eq!(doubt.resolve().await, Resolution::Unknown);
        let says_so = doubt.to_string().contains("version 2");
        assert_eq!(says_so, reason == Reason::ReceiptTooNew, "{doubt}");
        let status = f.runner.status::<i32>(key).await.unwrap_err();
        let settle = f.runner.settle::<i32>(key).await.unwrap_err();
        assert_eq!([status.reason(), settle.reason()], [reason; 2]);
        assert_eq!(stored(&f.direct, key).await.as_ref(), Some(&document));
    }
    assert_eq!(f.count("a").await, 0);
}

#[tokio::test]
async fn the_collection_can_have_another_name() {
    let f = Fixture::new().await;
    let runner = Runner::builder(&f.db).receipts_collection("seen").build();
    bump_under(&runner.unwrap(), KEY).await.unwrap();
    let mut names = f.direct.list_collection_names().await.unwrap();
    names.sort();
    assert_eq!(names, ["counters", "seen"]);
}

#[tokio::test]
async fn a_user_with_only_read_write_gets_retention_expiry_settling_and_clean_up() {
    let _slot = heavy_slot().await;
    let set = Cluster::builder().auth();
    let set = set.set_parameter("ttlMonitorSleepSecs", 1);
    let cluster = set.start().await.unwrap();
    let f = Fixture::on(&cluster).await;
    let db = log_in(f.proxy.uri(), &f.user_with_read_write().await).await;
    let runner = Runner::new(&db);

    assert_kept_for(&runner, "week", 7 * DAY).await;
    let changed = Runner::builder(&db)
        .receipts_retention(30 * DAY)
        .build()
        .unwrap();
    assert_kept_for(&changed, "month", 30 * DAY).await;
    assert_eq!(ok(bump_under(&changed, "week").await), (1, true));
    let settled = runner.settle::<i32>("void").await.unwrap();
    assert_eq!(settled, Settlement::Voided);

    let overdue = doc! { "$set": { "expires_at": DateTime::now() } };
    let receipts = receipts(&db);
    let aged = receipts.update_one(doc! { "_id": "week" }, overdue).await;
    assert_eq!(aged.unwrap().modified_count, 1);
    let status = async |key| runner.status::<i32>(key).await.unwrap();
    let gone = async || status("week").await == KeyStatus::NotFound;
    eventually("the receipt expires", gone).await;
    assert_eq!(status("month").await, KeyStatus::Committed(2));
    assert_eq!(status("void").await, KeyStatus::Voided);
    assert_eq!(ok(bump_under(&runner, "week").await), (3, false));

    // Only a kill can free this key: the abort that follows it is lost.
    let aborts = Fault::lose_request("abortTransaction").always();
    f.proxy.inject(aborts);
    let holding = Notify::new();
    let call = keyed(&runner, KEY).cancel_on(holding.notified());
    let cancelled = call.run(async |txn| {
        bump(&db, txn).await?;
        holding.notify_one();
        pending::<Result<i32, _>>().await
    });
    assert_eq!(failed(cancelled.await), Reason::Cancelled);
    let call = keyed(&Runner::new(&f.direct), KEY).deadline(Duration::from_secs(20));
    let answer = call.run(async |txn| bump(&f.direct, txn).await).await;
    assert_eq!((ok(answer), f.count("a").await), ((4, false), 4));
}

async fn assert_kept_for(runner: &Runner, key: &str, retention: Duration) {
    let earliest = DateTime::now().saturating_add_duration(retention);
    bump_under(runner, key).await.unwrap();
    let latest = DateTime::now().saturating_add_duration(retention);
    let receipt = stored(runner.database(), key).await.unwrap();
    let expiry = receipt.get_datetime("expires_at").unwrap();
    assert!((earliest..=latest).contains(expiry), "{expiry}");
}
