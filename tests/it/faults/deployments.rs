//! Servers with settings of their own.

use std::time::Duration;

use mongo_txn::{
    Backoff, Category, Reason, Resolution, Runner, server_code,
    testing::{Cluster, ClusterBuilder},
};
use mongodb::{
    Client,
    bson::{Document, doc},
    error::Error as MongoError,
    options::{ClientOptions, TransactionOptions},
};

use super::{commits::assert_proved_committed, logs::Logs, rig::*};
use crate::support::heavy_slot;

async fn with_cluster(builder: ClusterBuilder, test: impl AsyncFnOnce(&Cluster)) {
    let _slot = heavy_slot().await;
    test(&builder.start().await.unwrap()).await;
}

#[tokio::test]
async fn a_standalone_server_gets_one_try_and_advice() {
    with_cluster(Cluster::builder().standalone(), async |cluster| {
        let rig = Rig::on(cluster).await;
        let failure = failure(rig.run(rig.call()).await.0);
        assert_eq!(failure.reason(), Reason::NotReplicaSet);
        assert_eq!(failure.attempts(), 1);
        assert_says(failure, "--replSet");
        assert_eq!(rig.count("a").await, 0);
    })
    .await;
}

#[tokio::test]
async fn refused_credentials_are_failed_and_appear_nowhere() {
    const PASSWORD: &str = "correct-horse-battery";
    with_cluster(Cluster::builder().auth(), async |cluster| {
        let (rig, logs) = (Rig::on(cluster).await, Logs::capture());
        let reader =
            doc! { "createUser": "auditor", "pwd": PASSWORD, "roles": ["readAnyDatabase"] };
        rig.admin(reader).await.unwrap();
        let (_, hosts) = cluster.uri().split_once('@').unwrap();
        // The first cannot log in, and the second may not write.
        for user in ["root", "auditor"] {
            let uri = format!("mongodb://{user}:{PASSWORD}@{hosts}");
            let client = Client::with_options(ClientOptions::parse(uri).await.unwrap()).unwrap();
            let db = client.database(rig.db.name());
            let (runner, counters) = (Runner::new(&db), db.collection::<Document>("counters"));
            let call = runner.transaction("test");
            let answer = call.run(async |txn| {
                let shown = format!("{txn:?}");
                assert!(!shown.contains(PASSWORD), "{shown}");
                counters.delete_many(doc! {}).session(txn).await
            });
            let failure = failure(answer.await);
            assert_eq!(failure.reason(), Reason::Unauthorized, "{failure}");
            assert_eq!(failure.attempts(), 1);
            let (builder, logs) = (Runner::builder(&db), logs.text());
            let shown = format!("{failure} {failure:?} {runner:?} {builder:?} {logs}");
            assert!(!shown.contains(PASSWORD), "{shown}");
        }
        assert_eq!(rig.documents_in("counters").await, 2);
    })
    .await;
}

#[tokio::test]
async fn a_small_server_at_its_limits() {
    let small = Cluster::builder().arg("--wiredTigerCacheSizeGB=0.25");
    let forgetful = small.set_parameter("TransactionRecordMinimumLifetimeMinutes", 0);
    let forgetful = forgetful.set_parameter("logicalSessionRefreshMillis", 500);
    with_cluster(forgetful, async |cluster| {
        a_second_send_waits_for_the_first(&Rig::on(cluster).await).await;
        a_reaped_record_is_no_proof(&Rig::on(cluster).await).await;
        too_large_for_the_cache(&Rig::on(cluster).await).await;
        longer_than_the_lifetime_limit(&Rig::on(cluster).await).await;
    })
    .await;
}

async fn a_second_send_waits_for_the_first(rig: &Rig) {
    let hang = async |mode: &str| {
        let set = doc! { "configureFailPoint": "hangBeforeCommitingTxn", "mode": mode };
        rig.admin(set).await.unwrap();
    };
    let until_running = async |commits: usize| {
        let running = async || {
            let ask = doc! { "currentOp": 1, "active": true, "command.commitTransaction": 1 };
            let found = rig.admin(ask).await.unwrap();
            found.get_array("inprog").unwrap().len() >= commits
        };
        eventually("the commit is running", running).await;
    };
    hang("alwaysOn").await;
    let patient = TransactionOptions::builder().max_commit_time(ms(60_000));
    let call = rig.call_under(telltale().commit_limit(LIMIT));
    let overtake = async {
        until_running(1).await;
        skip(LIMIT);
        until_running(2).await;
        hang("off").await;
    };
    let (answer, ()) = tokio::join!(rig.run(call.options(patient.build())), overtake);
    assert_proved_committed(rig, answer).await;
}

async fn a_reaped_record_is_no_proof(rig: &Rig) {
    rig.commit_then_cut_off();
    let call = rig.call_under(telltale().commit_limit(LIMIT));
    let doubt = rig.run_into_doubt(call).await;
    rig.proxy.clear();

    let commit = rig.sent(COMMIT).remove(0);
    let session = commit.get_document("lsid").unwrap();
    let records = rig.direct.client().database("config");
    let records = records.collection::<Document>("transactions");
    let reaped = async || {
        rig.admin(doc! { "endSessions": [session] }).await.unwrap();
        let record = records.find_one(doc! { "_id.id": session.get("id") }).await;
        record.unwrap().is_none()
    };
    eventually("the record is reaped", reaped).await;
    // A server with the default setting would have taken this long to forget.
    skip(Duration::from_secs(30 * 60));
    assert_eq!(rig.out_of_time(doubt.resolve()).await, Resolution::Unknown);
    rig.assert_ran_and_stored(1, 1).await;
}

async fn too_large_for_the_cache(rig: &Rig) {
    let (blobs, megabyte) = (rig.db.collection("blobs"), "x".repeat(1 << 20));
    // The server sometimes blames cache pressure first.
    let quick = Backoff::fixed(ms(100)).retries(5);
    let call = rig.call_under(telltale().retry(Category::ServerResource, quick));
    let import = call.run(async |txn| {
        for _ in 0..200 {
            let insert = blobs.insert_one(doc! { "data": &megabyte });
            insert.session(&mut *txn).await?;
            rig.take_commands();
        }
        Ok::<_, MongoError>(())
    });
    let failure = failure(import.await);
    assert_eq!(failure.reason(), Reason::TooLarge, "{failure}");
    assert_eq!(failure.driver_error().and_then(server_code), Some(388));
    assert_says(failure, "smaller transactions");
    assert_eq!(rig.documents_in("blobs").await, 0);
}

async fn longer_than_the_lifetime_limit(rig: &Rig) {
    let limit = doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 1 };
    rig.admin(limit).await.unwrap();
    let once = Backoff::fixed(ms(5)).retries(1);
    let call = rig.call_under(telltale().retry(Category::Aborted, once));
    let import = call.run(async |txn| {
        rig.work(txn).await?;
        // This waits until the server ends the transaction.
        rig.increment_directly("a").await;
        rig.increment("b", txn).await
    });
    let failure = failure(import.await);
    assert_eq!(failure.reason(), Reason::KeptAborting);
    assert_says(&failure, "transactionLifetimeLimitSeconds");
    assert_says(&failure, "the last attempt took");
    assert_eq!((rig.runs(), rig.count("b").await), (2, 0));
}
