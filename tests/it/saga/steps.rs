//! Transactional steps, their compensations, and the reports that come of them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use mongo_txn::{
    Runner, Txn,
    saga::{Saga, SagaErrorKind, Status},
    testing::{Fault, force_retries},
};
use tokio::time::{Duration, sleep};

use super::{World, confirm, expect, short_leased};

#[tokio::test]
async fn an_id_runs_once_and_only_for_its_own_request() {
    let world = World::new().await;
    let body = async |saga: &Saga, n: u64| {
        world.step(saga, "a").await?;
        let double = async |txn: &mut Txn| world.write(txn, "b").await.map(|()| n * 2);
        saga.transaction("b", double).required().await
    };
    let start = |name, n: u64| world.sagas.saga(name, "$id", &n).run(body);
    let first = expect(start("$name", 21).await, Status::Completed, "a:done b:done");
    assert_eq!(first.value, Some(42));
    assert_eq!(start("$name", 21).await.unwrap(), first);
    for (name, n) in [("$name", 22), ("other", 21)] {
        assert_eq!(
            start(name, n).await.unwrap_err().kind(),
            SagaErrorKind::IdReused
        );
    }
    assert_eq!(world.trace().await, "a b");
}

#[tokio::test]
async fn a_failure_undoes_in_reverse_with_each_steps_result() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        world.step(saga, "a").await?;
        saga.transaction("b", async |txn| world.write(txn, "b").await.map(|()| 7))
            .undo(async |txn, result| world.write(txn, &format!("-b{result}")).await)
            .optional()
            .await?;
        world.failing_step(saga).await
    });
    let report = force_retries(1, report).await;
    let report = expect(report, Status::Compensated, "a:undone b:undone fail:failed");
    assert_eq!(report.cause.unwrap(), "step \"fail\" failed: sold out");
    assert!(report.steps[0].attempts >= 2);
    assert_eq!(world.trace().await, "a b -b7 -a");
}

#[tokio::test]
async fn an_error_in_the_body_compensates() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        world.step(saga, "a").await?;
        Ok("x".parse::<i32>()?)
    });
    let report = expect(report.await, Status::Compensated, "a:undone");
    assert!(report.cause.unwrap().contains("invalid digit"));
    assert_eq!(world.trace().await, "a -a");
}

#[tokio::test]
async fn a_body_cannot_hide_a_failed_step() {
    for loops in [false, true] {
        let world = World::new().await;
        let report = world.start().run(async |saga, ()| {
            world.step(saga, "a").await?;
            let _ = world.failing_step(saga).await;
            while world.step(saga, "b").await.is_err() && loops {}
            Ok("fine".to_owned())
        });
        let report = expect(report.await, Status::Compensated, "a:undone fail:failed");
        assert_eq!((report.value, &*world.trace().await), (None, "a -a"));
    }
}

#[tokio::test]
async fn an_optional_failure_degrades_and_stays_failed_on_resume() {
    let world = World::new().await;
    let body = async |saga: &Saga, first: bool| {
        let gift = saga.transaction("gift", async |txn| {
            anyhow::ensure!(!first, "no paper");
            world.write(txn, "gift").await
        });
        let wrapped = gift.optional().await?.is_some();
        if first {
            world.crash::<()>().await;
        }
        world.step(saga, "a").await.map(|()| wrapped)
    };
    let first = world.start().run(async |saga, ()| body(saga, true).await);
    world.until_crash(first).await;
    let second = world.start().run(async |saga, ()| body(saga, false).await);
    let report = expect(second.await, Status::Degraded, "gift:failed a:done");
    let missing = Vec::from_iter(report.missing().map(|step| step.error.as_deref()));
    assert_eq!(
        (report.value, missing),
        (Some(false), vec![Some("no paper")])
    );
    assert_eq!(world.trace().await, "a");
}

#[tokio::test]
async fn a_refused_compensation_waits_for_a_person() {
    let world = World::new().await;
    let changed = AtomicBool::new(true);
    let body = async |saga: &Saga, ()| {
        world.step(saga, "a").await?;
        saga.transaction("b", async |txn| world.write(txn, "b").await)
            .undo(async |txn, ()| {
                anyhow::ensure!(!changed.load(SeqCst), "someone changed it");
                world.write(txn, "-b").await
            })
            .required()
            .await?;
        world.failing_step(saga).await
    };
    let (sagas, stuck) = (&world.sagas, "a:done b:undo_failed fail:failed");
    confirm(world.start().run(body).await, Status::NeedsAttention, stuck);
    let listed = sagas
        .list()
        .status(Status::NeedsAttention)
        .page()
        .await
        .unwrap();
    assert!(
        listed[0]
            .problem
            .as_ref()
            .unwrap()
            .contains("someone changed it")
    );
    assert_eq!(sagas.list().after("id").page().await.unwrap(), []);
    assert_eq!(
        sagas.list().status(Status::Running).page().await.unwrap(),
        []
    );

    sagas.retry("id", "too soon").await.unwrap();
    confirm(world.start().run(body).await, Status::NeedsAttention, stuck);
    changed.store(false, SeqCst);
    confirm(world.start().run(body).await, Status::NeedsAttention, stuck);
    assert_eq!(world.trace().await, "a b");

    sagas.retry("id", "$put back").await.unwrap();
    let report = sagas.recover("test", body).await.unwrap().remove(0).result;
    let report = expect(report, Status::Compensated, "a:undone b:undone fail:failed");
    assert!(
        report
            .history
            .iter()
            .any(|event| event.note.as_deref() == Some("$put back"))
    );
    assert_eq!(world.trace().await, "a b -b -a");
    for refused in [sagas.retry("id", "x").await, sagas.resolve("id", "x").await] {
        assert_eq!(refused.unwrap_err().kind(), SagaErrorKind::WrongStatus);
    }
}

#[tokio::test]
async fn a_commit_in_doubt_is_settled_through_its_key() {
    let cases = [
        (
            Fault::go_silent_after("commitTransaction"),
            Status::Completed,
            "a:done b:done",
            "a b",
        ),
        (
            Fault::go_silent("commitTransaction"),
            Status::Compensated,
            "a:undone b:failed",
            "a -a",
        ),
    ];
    for (fault, status, steps, trace) in cases {
        let world = World::new().await;
        // The step's own outcome check is blinded too, until the step has given up.
        let blind = async |txn: &mut Txn| {
            world.write(txn, "b").await?;
            world.proxy.inject(fault.clone().always());
            world.proxy.inject(Fault::go_silent("find").always());
            anyhow::Ok(())
        };
        let (unknown, mut seen) = tokio::sync::mpsc::unbounded_channel();
        let runner = Runner::builder(&world.db)
            .profile("test", |policy| policy.deadline(Duration::from_secs(4)))
            .observer(OnUnknown(unknown));
        let sagas = short_leased(&runner.build().unwrap());
        let report = sagas.saga("test", "id", &()).run(async |saga, ()| {
            world.step(saga, "a").await?;
            saga.transaction("b", blind).required().await
        });
        let heal = async {
            seen.recv().await;
            world.proxy.clear();
        };
        confirm(tokio::join!(report, heal).0, status, steps);
        assert_eq!(world.trace().await, trace);
    }
}

struct OnUnknown(tokio::sync::mpsc::UnboundedSender<()>);

impl mongo_txn::Observer for OnUnknown {
    fn call_ended(&self, report: &mongo_txn::Report) {
        if report.outcome == mongo_txn::Outcome::Unknown {
            let _ = self.0.send(());
        }
    }
}

#[tokio::test]
async fn a_step_ends_at_the_deadline_and_compensation_has_its_own_time() {
    let world = World::new().await;
    let start = world.start().deadline(Duration::from_secs(4));
    let report = start.run(async |saga, ()| {
        world.step(saga, "a").await?;
        let slow = async |txn: &mut Txn| {
            assert!(txn.remaining() <= Duration::from_secs(4));
            sleep(Duration::from_secs(20)).await;
            world.write(txn, "slow").await
        };
        saga.transaction("slow", slow).required().await
    });
    let report = expect(report.await, Status::Compensated, "a:undone slow:failed");
    assert!(report.cause.unwrap().contains("deadline"));
    assert_eq!(world.trace().await, "a -a");
}

#[tokio::test]
async fn a_closure_that_commits_and_then_fails_needs_attention() {
    let world = World::new().await;
    let report = world.start().run(async |saga, ()| {
        world.step(saga, "a").await?;
        let rogue = saga.transaction("rogue", async |txn| {
            world.write(txn, "rogue").await?;
            mongodb::ClientSession::commit_transaction(txn).await?;
            anyhow::bail!("too late")
        });
        rogue.required().await as Result<(), _>
    });
    confirm(report.await, Status::NeedsAttention, "a:done rogue:unknown");
    assert_eq!(world.trace().await, "a rogue");
}
