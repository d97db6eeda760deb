//! Bodies and workers that go wrong, and what they must not take with them.

use std::{future::pending, pin::pin, time::Duration};

use mongo_txn::{
    Runner,
    saga::{Saga, SagaErrorKind, Sagas, Status, Stop},
    testing::Fault,
};
use mongodb::{
    ClientSession,
    bson::{DateTime, Document, doc},
};
use tokio::sync::Notify;

use super::{World, all, confirm, expect};

/// Leaves a saga with the step `a` done, and no worker.
async fn abandon(world: &World, id: &str) {
    let start = Sagas::new(&world.runner).saga("test", id, &());
    let first = start.run(async |saga, ()| {
        world.step(saga, "a").await?;
        world.crash::<Result<(), _>>().await
    });
    world.until_crash(first).await;
    change_head(world, id, doc! { "lease_until": DateTime::from_millis(0) }).await;
}

async fn change_head(world: &World, id: &str, fields: Document) {
    let heads = world.direct.collection::<Document>("sagas");
    let update = heads.update_one(doc! { "_id": id }, doc! { "$set": fields });
    update.await.unwrap();
}

#[tokio::test]
async fn a_cancellation_outlives_a_worker_that_leaves_first() {
    let (world, stop) = (World::new().await, Notify::new());
    abandon(&world, "id").await;
    let start = world.start().cancel_on(stop.notified());
    let left = start.run(async |saga, ()| {
        // Stalls the first try at storing the cancellation.
        world
            .proxy
            .inject(Fault::go_silent("find").on_collection("sagas"));
        stop.notify_one();
        world.step(saga, "renamed").await
    });
    assert_eq!(left.await.unwrap_err().kind(), SagaErrorKind::Mismatch);
    let report = world
        .start()
        .run(async |saga, ()| world.step(saga, "a").await);
    assert!(expect(report.await, Status::Compensated, "a:undone").cancelled);
    assert_eq!(world.trace().await, "a -a");
}

#[tokio::test]
async fn a_cancellation_that_cannot_be_stored_is_reported() {
    let world = World::new().await;
    world
        .proxy
        .inject(Fault::go_silent("createIndexes").always());
    let runner = Runner::builder(&world.db).profile("mongo_txn_saga", |policy| {
        policy.deadline(Duration::from_secs(1))
    });
    let start = Sagas::new(&runner.build().unwrap()).saga("test", "id", &());
    let ended = start.cancel_on(async {}).run(async |_, ()| Ok(())).await;
    let error = ended.unwrap_err().to_string();
    assert!(error.contains("cancellation was not stored"), "{error}");
}

#[tokio::test]
async fn a_closure_that_ends_its_transaction_is_never_done() {
    for (commits, status, steps, trace) in [
        (false, Status::Compensated, "rogue:failed", ""),
        (true, Status::NeedsAttention, "rogue:unknown", "rogue"),
    ] {
        let world = World::new().await;
        let report = world.start().run(async |saga, ()| {
            let rogue = saga.transaction("rogue", async |txn| {
                world.write(txn, "rogue").await?;
                match commits {
                    true => ClientSession::commit_transaction(txn).await?,
                    false => ClientSession::abort_transaction(txn).await?,
                }
                anyhow::Ok(())
            });
            rogue.required().await
        });
        confirm(report.await, status, steps);
        assert_eq!(world.trace().await, trace);
        let steps = all(&world.direct, "sagas.steps", doc! {}).await;
        assert_eq!(steps[0].get_i32("writes").unwrap(), 1);
    }
}

#[tokio::test]
async fn a_takeover_spares_later_work_on_an_old_session_and_forgets_the_session() {
    let world = World::new().await;
    abandon(&world, "id").await;
    let mut session = world.direct.client().start_session().await.unwrap();
    change_head(&world, "id", doc! { "sessions": [session.id()] }).await;
    session.start_transaction().await.unwrap();
    let trace = world.direct.collection("trace");
    let insert = trace.insert_one(doc! { "what": "unrelated" });
    insert.session(&mut session).await.unwrap();

    let remembered = doc! { "sessions": session.id() };
    let report = world.start().run(async |saga, ()| {
        assert!(
            all(&world.direct, "sagas", remembered.clone())
                .await
                .is_empty()
        );
        world.step(saga, "a").await
    });
    confirm(report.await, Status::Completed, "a:done");
    session.commit_transaction().await.unwrap();
    assert_eq!(world.trace().await, "a unrelated");
}

#[tokio::test]
async fn a_body_that_stops_polling_a_step_is_cut_off_and_compensated() {
    let (world, sent) = (World::new().await, Notify::new());
    let sagas = Sagas::builder(&world.runner).undo_allowance(Duration::from_secs(3));
    let start = sagas.build().unwrap().saga("test", "id", &());
    let report = start
        .deadline(Duration::from_secs(8))
        .run(async |saga, ()| {
            let slow = saga.action("slow", async |_| {
                sent.notify_one();
                pending().await
            });
            let mut slow = pin!(slow.look_up(async |_| Ok(None::<()>)).required());
            tokio::select! {
                ended = &mut slow => ended,
                () = sent.notified() => world.failing_step(saga).await,
            }
        });
    confirm(report.await, Status::Compensated, "slow:failed fail:failed");
    assert_eq!(world.trace().await, "");
}

#[tokio::test]
async fn a_panic_in_recovery_costs_only_its_own_saga() {
    let world = World::new().await;
    abandon(&world, "bad").await;
    abandon(&world, "good").await;
    let body = async |saga: &Saga, ()| -> Result<(), Stop> {
        world.step(saga, "a").await?;
        assert_eq!(saga.id(), "good");
        world.step(saga, "b").await
    };
    let mut recovered = world.sagas.recover("test", body).await.unwrap();
    recovered.sort_by(|a, b| a.id.cmp(&b.id));
    confirm(
        recovered.remove(1).result,
        Status::Completed,
        "a:done b:done",
    );
    let error = recovered.remove(0).result.unwrap_err();
    assert_eq!(error.kind(), SagaErrorKind::Panicked);
    assert_eq!(world.trace().await, "a a b");
}

#[tokio::test]
async fn a_mismatch_is_listed_and_sweeps_do_not_fill_the_history() {
    let world = World::new().await;
    abandon(&world, "id").await;
    for _ in 0..3 {
        let changed = world.start().run(async |_, ()| Ok(()));
        assert_eq!(changed.await.unwrap_err().kind(), SagaErrorKind::Mismatch);
    }
    world.lease_expiry().await;
    let listed = world.sagas.list().page().await.unwrap().remove(0);
    assert!(listed.problem.unwrap().contains("next stored step"));

    let report = world
        .start()
        .run(async |saga, ()| world.step(saga, "a").await);
    let report = expect(report.await, Status::Completed, "a:done");
    let history = Vec::from_iter(report.history.iter().map(|event| &*event.what));
    assert_eq!(history, ["started", "resumed", "completed"]);
    assert_eq!(report.problem, None);
}
