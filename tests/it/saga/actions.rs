//! Outside actions: their keys, their retries, and what is done about doubt.

use std::{future::pending, time::Duration};

use mongo_txn::{
    Backoff,
    saga::{ActionError, Call, Saga, Status, Stop},
};

use super::{World, confirm, expect};

const QUICK: Backoff = Backoff::fixed(Duration::from_millis(1)).retries(2);

#[tokio::test]
async fn a_retry_repeats_only_its_step_under_the_same_key() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        world.step(saga, "a").await?;
        let pay = saga.action("pay", async |call| {
            world.note(format!("{} {}", call.key(), call.attempt()));
            match call.attempt() {
                1 => Err(ActionError::unavailable("busy")),
                2 => Err(std::io::Error::other("reset").into()),
                _ => Ok(7),
            }
        });
        let undo = async |call: &Call, charge| {
            world.note(format!("{} {charge}", call.key()));
            if call.attempt() == 1 {
                Err("reset".into())
            } else {
                Ok(())
            }
        };
        pay.backoff(QUICK).undo(undo).required().await?;
        world.failing_step(saga).await
    });
    let report = expect(
        report.await,
        Status::Compensated,
        "a:undone pay:undone fail:failed",
    );
    let calls = [" 1", " 2", " 3", "-undo 7", "-undo 7"];
    assert_eq!(
        world.calls(),
        calls.map(|call| report.steps[1].key.clone() + call)
    );
    assert_eq!(world.trace().await, "a -a");
}

type Finding = Result<Option<i32>, &'static str>;

/// The first attempt never answers and the second is refused, which says nothing about the first.
async fn in_doubt(world: &World, saga: &Saga, finding: Finding) -> Result<Option<i32>, Stop> {
    world.step(saga, "a").await?;
    let pay = saga.action("pay", async |call| match call.attempt() {
        1 => pending().await,
        _ => Err(ActionError::refused("duplicate")),
    });
    let pay = pay.backoff(QUICK).attempt_limit(Duration::from_millis(50));
    pay.look_up(async |_| Ok(finding?)).optional().await
}

#[tokio::test]
async fn only_the_look_up_settles_a_doubt() {
    for (finding, status, steps, value) in [
        (
            Ok(Some(7)),
            Status::Completed,
            "a:done pay:done",
            Some(Some(7)),
        ),
        (Ok(None), Status::Degraded, "a:done pay:failed", Some(None)),
        (
            Err("down"),
            Status::NeedsAttention,
            "a:done pay:unknown",
            None,
        ),
    ] {
        let world = World::new().await;
        let body = async |saga: &Saga, ()| in_doubt(&world, saga, finding).await;
        assert_eq!(
            expect(world.start().run(body).await, status, steps).value,
            value
        );
        assert_eq!(world.trace().await, "a");
    }
}

#[tokio::test]
async fn a_retried_saga_goes_on_forward() {
    let world = World::new().await;
    let blind = async |saga: &Saga, ()| in_doubt(&world, saga, Err("down")).await;
    let stuck = world.start().run(blind).await.unwrap();
    assert!(
        stuck
            .problem
            .unwrap()
            .contains("duplicate; the look-up failed: down")
    );
    world.sagas.retry("id", "it is back").await.unwrap();
    let sighted = async |saga: &Saga, ()| in_doubt(&world, saga, Ok(Some(7))).await;
    let report = world.sagas.resume("test", "id", sighted).await;
    assert_eq!(
        expect(report, Status::Completed, "a:done pay:done").problem,
        None
    );
    assert_eq!(world.trace().await, "a");
}

#[tokio::test]
async fn without_a_look_up_a_person_resolves_it() {
    let world = World::new().await;
    let body = async |saga: &Saga, ()| {
        world.step(saga, "a").await?;
        let pay = saga.action("pay", async |_| Err::<(), _>("reset".into()));
        pay.backoff(Backoff::none()).required().await
    };
    confirm(
        world.start().run(body).await,
        Status::NeedsAttention,
        "a:done pay:unknown",
    );
    world.sagas.resolve("id", "refunded by hand").await.unwrap();
    let report = expect(
        world.start().run(body).await,
        Status::Resolved,
        "a:done pay:unknown",
    );
    assert_eq!(
        report.history.last().unwrap().note.as_deref(),
        Some("refunded by hand")
    );
    assert_eq!(world.trace().await, "a");
}

#[tokio::test]
async fn certain_failures_need_no_look_up() {
    for (fail, attempts) in [
        (ActionError::refused as fn(_) -> _, 1),
        (ActionError::unavailable, 3),
    ] {
        let world = World::new().await;
        let report = world.start().run(async |saga, ()| {
            let pay = saga.action("pay", async |_| Err::<(), _>(fail("no")));
            pay.backoff(QUICK).required().await
        });
        let report = expect(report.await, Status::Compensated, "pay:failed");
        assert_eq!(report.steps[0].attempts, attempts);
    }
}

#[tokio::test]
async fn after_a_crash_a_stopped_saga_looks_up_instead_of_acting() {
    for cancel in [true, false] {
        let world = World::new().await;
        let body = async |saga: &Saga, ()| {
            saga.action("pay", async |_| world.crash().await)
                .look_up(async |_| Ok(Some(7)))
                .undo(async |_, charge| {
                    world.note(format!("refund {charge}"));
                    Ok(())
                })
                .required()
                .await?;
            world.step(saga, "b").await
        };
        let deadline = Duration::from_secs(if cancel { 60 } else { 4 });
        world
            .until_crash(world.start().deadline(deadline).run(body))
            .await;
        let steps = if cancel {
            assert!(world.sagas.cancel("id").await.unwrap());
            "pay:undone"
        } else {
            tokio::time::sleep(deadline).await;
            "pay:undone b:failed"
        };
        let report = expect(world.start().run(body).await, Status::Compensated, steps);
        assert_eq!(
            (report.steps[0].attempts, report.steps[0].late),
            (1, cancel)
        );
        assert_eq!(world.calls(), ["refund 7"]);
        assert_eq!(world.trace().await, "");
    }
}

#[tokio::test]
async fn a_compensation_that_never_answers_ends_with_its_allowance() {
    let world = World::new().await;
    let sagas = mongo_txn::saga::Sagas::builder(&world.runner);
    let sagas = sagas
        .undo_allowance(Duration::from_millis(200))
        .build()
        .unwrap();
    let report = sagas.saga("test", "id", &()).run(async |saga, ()| {
        let pay = saga.action("pay", async |_| Ok(()));
        pay.undo(async |_, ()| pending().await).required().await?;
        world.failing_step(saga).await
    });
    let report = expect(
        report.await,
        Status::NeedsAttention,
        "pay:undo_unknown fail:failed",
    );
    assert!(report.problem.unwrap().contains("no answer in time"));
}

#[tokio::test]
async fn a_refusal_does_not_deny_an_earlier_attempt_at_a_compensation() {
    for (first, state, problem) in [
        ("busy", "undo_failed", "could not be undone"),
        ("reset", "undo_unknown", "may or may not have been undone"),
        ("crash", "undo_unknown", "may or may not have been undone"),
    ] {
        let world = World::new().await;
        let body = async |saga: &Saga, ()| {
            world.step(saga, "a").await?;
            let refund = async |call: &Call, ()| match (call.attempt(), first) {
                (1, "busy") => Err(ActionError::unavailable(first)),
                (1, "reset") => Err(ActionError::unknown(first)),
                (1, _) => world.crash().await,
                (2 | 3, _) => Err(ActionError::refused("no")),
                _ => Ok(()),
            };
            let pay = saga.action("pay", async |_| Ok(())).backoff(QUICK);
            pay.undo(refund).required().await?;
            world.failing_step(saga).await
        };
        if first == "crash" {
            world.until_crash(world.start().run(body)).await;
        }
        for _ in 0..2 {
            let steps = format!("a:done pay:{state} fail:failed");
            let stuck = expect(
                world.start().run(body).await,
                Status::NeedsAttention,
                &steps,
            );
            assert!(stuck.problem.unwrap().contains(problem));
            assert_eq!(world.trace().await, "a");
            world.sagas.retry("id", "try again").await.unwrap();
        }
        let steps = "a:undone pay:undone fail:failed";
        confirm(world.start().run(body).await, Status::Compensated, steps);
        assert_eq!(world.trace().await, "a -a");
    }
}
