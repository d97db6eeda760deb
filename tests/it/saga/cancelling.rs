//! A cancelled saga starts nothing new, and never succeeds.

use mongo_txn::{
    Txn,
    saga::{Sagas, Status},
    testing::Fault,
};
use tokio::sync::Notify;

use super::{World, confirm, expect};

#[tokio::test]
async fn from_elsewhere_it_needs_no_heartbeat_to_be_noticed() {
    for (next, steps) in [
        ("transaction", "a:undone b:failed"),
        ("action", "a:undone b:failed"),
        ("nothing", "a:undone"),
    ] {
        let world = World::new().await;
        let rare_beats = Sagas::new(&world.runner);
        let report = rare_beats.saga("test", "id", &()).run(async |saga, ()| {
            world.step(saga, "a").await?;
            assert!(world.sagas.cancel("id").await?);
            match next {
                "transaction" => world.step(saga, "b").await,
                "action" => {
                    saga.action("b", async |_| panic!("it ran"))
                        .required()
                        .await
                }
                _ => Ok(()),
            }
        });
        assert!(expect(report.await, Status::Compensated, steps).cancelled);
        assert_eq!(world.trace().await, "a -a");
        assert!(!world.sagas.cancel("id").await.unwrap());
    }
}

#[tokio::test]
async fn an_actions_late_result_is_recorded_and_undone() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        saga.action("pay", async |_| Ok(world.sagas.cancel("id").await?))
            .undo(async |_, result| {
                world.note(result);
                Ok(())
            })
            .required()
            .await
    });
    let report = expect(report.await, Status::Compensated, "pay:undone");
    assert_eq!((report.steps[0].late, report.value), (true, None));
    assert_eq!(world.calls(), ["true"]);
}

#[tokio::test]
async fn a_commit_that_lands_after_the_signal_is_late_and_undone() {
    let (world, stop) = (World::new().await, Notify::new());
    let (held, mut holding) = tokio::sync::mpsc::unbounded_channel();
    let report = world
        .start()
        .cancel_on(stop.notified())
        .run(async |saga, ()| {
            let work = async |txn: &mut Txn| {
                held.send(world.proxy.inject(Fault::hold("commitTransaction")))
                    .unwrap();
                world.write(txn, "a").await
            };
            let undo = async |txn: &mut Txn, ()| world.write(txn, "-a").await;
            saga.transaction("a", work).undo(undo).required().await
        });
    let cancel = async {
        let commit = holding.recv().await.unwrap();
        commit.wait_for_hit().await;
        stop.notify_one();
        commit.release().await;
    };
    let report = expect(
        tokio::join!(report, cancel).0,
        Status::Compensated,
        "a:undone",
    );
    assert!(report.steps[0].late && report.cancelled);
    assert_eq!(world.trace().await, "a -a");
}

#[tokio::test]
async fn a_signal_interrupts_a_transaction() {
    let world = World::new().await;
    let report = world
        .start()
        .cancel_on(world.crash.notified())
        .run(async |saga, ()| {
            world.step(saga, "a").await?;
            let stall = async |txn: &mut Txn| {
                world.write(txn, "never").await?;
                world.crash::<anyhow::Result<()>>().await
            };
            saga.transaction("b", stall).optional().await
        });
    confirm(report.await, Status::Compensated, "a:undone b:failed");
    assert_eq!(world.trace().await, "a -a");
}

#[tokio::test]
async fn a_signal_that_has_fired_lets_no_step_start() {
    let world = World::new().await;
    let start = world.start().cancel_on(async {});
    let report = start.run(async |saga, ()| world.step(saga, "a").await);
    assert!(expect(report.await, Status::Compensated, "").cancelled);
    assert_eq!(world.trace().await, "");
}
