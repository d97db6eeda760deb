//! One worker at a time holds a saga.

use futures_util::future::join_all;
use mongo_txn::{
    Runner,
    saga::{Saga, SagaErrorKind, Sagas, Status},
    testing::{Cluster, Fault},
};
use mongodb::{Database, bson::doc};
use tokio::{sync::Notify, time::sleep};

use super::{LEASE, World, confirm, expect, short_leased};
use crate::{
    keys::bump,
    support::{Fixture, heavy_slot, log_in},
};

#[tokio::test]
async fn concurrent_starts_of_one_id_share_one_run() {
    let world = World::new().await;
    let reports = join_all((0..6).map(async |_| {
        let sagas = Sagas::new(&Runner::new(&world.db));
        let report = sagas.saga("test", "id", &()).run(async |saga, ()| {
            world.note("body");
            world.step(saga, "a").await
        });
        expect(report.await, Status::Completed, "a:done")
    }));
    let reports = reports.await;
    assert!(reports.iter().all(|report| *report == reports[0]));
    assert_eq!((world.calls().len(), &*world.trace().await), (1, "a"));
}

#[tokio::test]
async fn the_heartbeat_extends_the_lease_during_a_long_step() {
    let world = World::new().await;
    let extended = doc! { "$expr": { "$gt": [
        { "$subtract": ["$lease_until", "$started_at"] },
        3 * LEASE.as_millis() as i64,
    ] } };
    let report = world.start().run(async |saga, ()| {
        let wait = saga.action("wait", async |_| {
            while super::all(&world.direct, "sagas", extended.clone())
                .await
                .is_empty()
            {
                sleep(LEASE / 10).await;
            }
            Ok(())
        });
        wait.required().await
    });
    let report = expect(report.await, Status::Completed, "wait:done");
    assert_eq!(report.steps[0].attempts, 1);
}

/// The old worker's heartbeats get no answer, so only the epoch check can stop it.
#[tokio::test]
async fn each_write_of_a_stale_worker_is_refused_while_its_successor_is_at_work() {
    join_all(
        ["transaction", "action", "compensation", "success"].map(async |write| {
            let (world, taken_over) = (World::new().await, Notify::new());
            let (stale_ended, first_done) = (Notify::new(), Notify::new());
            let stale = world.start().run(async |saga, ()| {
                world.step(saga, "a").await?;
                // Heartbeats are the only such commands until the worker writes again.
                let beats = Fault::go_silent("findAndModify").on_collection("sagas");
                let beats = world.proxy.inject(beats.always());
                first_done.notify_one();
                taken_over.notified().await;
                if write == "compensation" || write == "success" {
                    beats.clear();
                }
                match write {
                    "transaction" => world.step(saga, "stale").await,
                    "action" => {
                        saga.action("b", async |_| panic!("it ran"))
                            .required()
                            .await
                    }
                    "compensation" => Err("undo".into()),
                    _ => Ok(()),
                }
            });
            let stale = async {
                assert_eq!(stale.await.unwrap_err().kind(), SagaErrorKind::LeaseLost);
                stale_ended.notify_one();
            };
            let body = async |saga: &Saga, ()| {
                world.step(saga, "a").await?;
                taken_over.notify_one();
                stale_ended.notified().await;
                saga.action("b", async |_| Ok(())).required().await
            };
            let successor = async {
                first_done.notified().await;
                let sagas = short_leased(&Runner::new(&world.direct));
                sagas.resume("test", "id", body).await
            };
            confirm(
                tokio::join!(stale, successor).1,
                Status::Completed,
                "a:done b:done",
            );
            assert_eq!(world.trace().await, "a");
        }),
    )
    .await;
}

#[tokio::test]
async fn recovery_takes_only_abandoned_sagas_of_its_name_and_uses_an_index() {
    let world = World::new().await;
    let crash = async |_: &Saga, ()| world.crash::<Result<(), _>>().await;
    let lasting = Sagas::builder(&world.runner)
        .lease(LEASE * 1000)
        .build()
        .unwrap();
    world
        .until_crash(lasting.saga("test", "held", &()).run(crash))
        .await;
    world
        .until_crash(world.sagas.saga("other", "other", &()).run(crash))
        .await;
    world.until_crash(world.start().run(crash)).await;
    let body = async |saga: &Saga, ()| world.step(saga, saga.id()).await;
    while world.sagas.recover("test", body).await.unwrap().is_empty() {
        sleep(LEASE / 10).await;
    }
    assert_eq!(world.trace().await, "id");

    let heads = world.direct.collection::<mongodb::bson::Document>("sagas");
    let by_lease = doc! { "$match": { "name": "name_1_lease_until_1" } };
    let mut usage = heads
        .aggregate([doc! { "$indexStats": {} }, by_lease])
        .await
        .unwrap();
    assert!(usage.advance().await.unwrap());
    let usage = usage.deserialize_current().unwrap();
    assert!(
        usage
            .get_document("accesses")
            .unwrap()
            .get_i64("ops")
            .unwrap()
            > 0
    );
}

#[tokio::test]
async fn on_a_sharded_cluster_a_successor_frees_the_old_workers_locks() {
    let _slot = heavy_slot().await;
    let cluster = Cluster::builder().sharded().start().await.unwrap();
    let world = World::on(Fixture::on(&cluster).await).await;
    succeed_a_worker_that_left_locks(&world, &world.db, &world.direct).await;
}

#[tokio::test]
async fn a_user_with_only_read_write_runs_sagas_and_frees_an_old_workers_locks() {
    let _slot = heavy_slot().await;
    let cluster = Cluster::builder().auth().start().await.unwrap();
    let world = World::on(Fixture::on(&cluster).await).await;
    let user = world.user_with_read_write().await;
    let old = log_in(world.proxy.uri(), &user).await;
    succeed_a_worker_that_left_locks(&world, &old, &log_in(cluster.uri(), &user).await).await;
}

/// The `old` worker goes through the world's proxy, and the `new` one past it.
async fn succeed_a_worker_that_left_locks(world: &World, old: &Database, new: &Database) {
    let first = short_leased(&Runner::new(old)).saga("test", "id", &());
    let first = first.run(async |saga, ()| {
        let count = saga.transaction("count", async |txn| {
            bump(old, txn).await?;
            for clean_up in ["killSessions", "abortTransaction"] {
                world.proxy.inject(Fault::go_silent(clean_up).always());
            }
            world.crash::<anyhow::Result<i32>>().await
        });
        count.required().await
    });
    world.until_crash(first).await;

    // Shorter than the server's lifetime limit, which would free the locks by itself.
    let runner = Runner::builder(new).profile("test", |policy| policy.deadline(LEASE * 40));
    let sagas = short_leased(&runner.build().unwrap());
    let report = sagas.resume("test", "id", async |saga, ()| {
        let count = saga.transaction("count", async |txn| bump(new, txn).await);
        count.required().await
    });
    confirm(report.await, Status::Completed, "count:done");
    assert_eq!(world.count("a").await, 1);
}
