//! Steps that run side by side.

use std::future::pending;

use futures_util::future::try_join_all;
use mongo_txn::{
    Txn,
    saga::{ActionError, Saga, Sagas, Status, Stop},
};
use tokio::{
    sync::{Barrier, Notify},
    time::{Duration, sleep},
    try_join,
};

use super::{LEASE, World, confirm, expect};

#[tokio::test]
async fn transactions_conflict_neither_with_each_other_nor_with_the_heartbeat() {
    let (world, together) = (World::new().await, Barrier::new(20));
    let report = world.start().run(async |saga, ()| {
        let work = async |txn: &mut Txn| {
            world.write(txn, "x").await?;
            anyhow::ensure!(txn.attempt() == 1, "it conflicted");
            together.wait().await;
            sleep(LEASE).await;
            Ok(())
        };
        try_join_all((0..20).map(|n| saga.transaction(&n.to_string(), work).required())).await
    });
    assert_eq!(report.await.unwrap().status, Status::Completed);
    assert_eq!(world.trace().await, ["x"; 20].join(" "));
}

#[tokio::test]
async fn best_effort_keeps_what_succeeded() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        let mail = saga.action("mail", async |_| {
            Err::<i32, _>(ActionError::refused("bounced"))
        });
        let text = saga.action("text", async |_| Ok(2));
        try_join!(mail.optional(), text.optional())
    });
    let report = expect(report.await, Status::Degraded, "mail:failed text:done");
    assert_eq!(report.value, Some((None, Some(2))));
}

#[tokio::test]
async fn all_required_lets_a_slow_step_finish_and_undoes_it() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        let slow = saga.transaction("slow", async |txn| {
            while super::all(&world.direct, "sagas.steps", failed())
                .await
                .is_empty()
            {
                sleep(Duration::from_millis(20)).await;
            }
            world.write(txn, "slow").await
        });
        let slow = slow.undo(async |txn, ()| world.write(txn, "-slow").await);
        try_join!(world.failing_step(saga), slow.required())
    });
    confirm(report.await, Status::Compensated, "fail:failed slow:undone");
    assert_eq!(world.trace().await, "slow -slow");
}

fn failed() -> mongodb::bson::Document {
    mongodb::bson::doc! { "step.state": "failed" }
}

#[tokio::test]
async fn a_branch_that_ends_the_body_does_not_hide_anothers_steps() {
    let (world, others_done) = (World::new().await, Notify::new());
    let report = world.start().run(async |saga, ()| {
        let doomed = async {
            let wait = async |_: &_| {
                others_done.notified().await;
                Ok(())
            };
            saga.action("check", wait).required().await?;
            Err::<(), Stop>("the check found fraud".into())
        };
        let others = async {
            for name in ["a", "b", "c"] {
                world.step(saga, name).await?;
            }
            others_done.notify_one();
            Ok(())
        };
        try_join!(doomed, others)
    });
    let report = expect(
        report.await,
        Status::Compensated,
        "check:done a:undone b:undone c:undone",
    );
    assert_eq!(report.cause.unwrap(), "the check found fraud");
    assert_eq!(world.trace().await, "a b c -c -b -a");
}

#[tokio::test]
async fn a_crash_in_a_group_repeats_only_what_was_unfinished() {
    let world = World::new().await;
    let body = async |saga: &Saga, first: bool| {
        let slow = saga.transaction("slow", async |txn| match first {
            true => pending().await,
            false => world.write(txn, "slow").await,
        });
        let quick = async {
            world.step(saga, "quick").await?;
            if first { world.crash().await } else { Ok(()) }
        };
        try_join!(slow.required(), quick)
    };
    world
        .until_crash(world.start().run(async |saga, ()| body(saga, true).await))
        .await;
    let report = world.start().run(async |saga, ()| body(saga, false).await);
    confirm(report.await, Status::Completed, "quick:done slow:done");
    assert_eq!(world.trace().await, "quick slow");
}

#[tokio::test]
async fn a_dropped_step_is_settled_and_stops_the_saga() {
    let world = World::new().await;
    let sagas = Sagas::new(&world.runner);
    let report = sagas.saga("test", "id", &()).run(async |saga, ()| {
        let pay = saga
            .action("pay", async |_| world.crash().await)
            .look_up(async |_| Ok(Some(7)))
            .undo(async |_, charge| {
                world.note(charge);
                Ok(())
            });
        tokio::select! {
            paid = pay.required() => paid,
            () = world.crash.notified() => Ok(0),
        }
    });
    let report = expect(report.await, Status::Compensated, "pay:undone");
    assert!(report.cause.unwrap().contains("dropped a step"));
    assert_eq!(world.calls(), ["7"]);
}
