//! Steps and compensations that are cut off by the attempt limit.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{future::pending, time::Duration};

use mongo_txn::saga::{Sagas, Status};
use mongo_txn::{Runner, testing::Fault};
use tokio::sync::Notify;

use super::{Harness, advance_clock, assert_ends, expect_report};
use crate::support::until_hit;

const ATTEMPT_LIMIT: Duration = Duration::from_secs(9);

fn limited(harness: &Harness) -> Sagas {
    let runner = Runner::builder(&harness.db);
    let runner = runner.profile("test", |policy| policy.attempt_limit(ATTEMPT_LIMIT));
    Sagas::new(&runner.build().unwrap())
}

#[tokio::test]
async fn a_silent_connection_is_not_blamed_on_the_step() {
    let harness = Harness::new().await;
    let silence = Fault::go_silent_after("insert").on_collection("trace");
    let silence = harness.proxy.inject(silence);
    let start = limited(&harness).saga("test", "id", &());
    let run = start.run(async |saga, ()| harness.step(saga, "a").await);
    let expire = async {
        until_hit(&silence).await;
        advance_clock(ATTEMPT_LIMIT).await;
    };
    assert_ends(tokio::join!(run, expire).0, Status::Completed, "a:done");
    assert_eq!(harness.trace().await, "a");
}

#[tokio::test]
async fn a_step_goes_on_without_a_registration_that_gets_no_answer() {
    let harness = Harness::new().await;
    let start = limited(&harness).saga("test", "id", &());
    let run = start.run(async |saga, ()| {
        let silence = Fault::go_silent("update").on_collection("sagas.sessions");
        let silence = harness.proxy.inject(silence);
        let expire = async {
            until_hit(&silence).await;
            advance_clock(ATTEMPT_LIMIT / 4).await;
        };
        tokio::join!(harness.step(saga, "a"), expire).0
    });
    let report = expect_report(run.await, Status::Completed, "a:done");
    assert_eq!(report.steps[0].attempts, 1);
    assert_eq!(harness.trace().await, "a");
}

#[tokio::test]
async fn a_compensation_that_was_too_slow_once_is_run_again() {
    let harness = Harness::new().await;
    let (was_slow, is_waiting) = (AtomicBool::new(false), Notify::new());
    let start = limited(&harness).saga("test", "id", &());
    let run = start.run(async |saga, ()| {
        saga.transaction("a", async |txn| harness.write(txn, "a").await)
            .undo(async |txn, ()| {
                harness.write(txn, "-a").await?;
                if !was_slow.swap(true, SeqCst) {
                    is_waiting.notify_one();
                    pending::<()>().await;
                }
                anyhow::Ok(())
            })
            .required()
            .await?;
        harness.failing_step(saga).await
    });
    let expire = async {
        is_waiting.notified().await;
        advance_clock(ATTEMPT_LIMIT + Duration::from_millis(2)).await;
    };
    let (report, ()) = tokio::join!(run, expire);
    assert_ends(report, Status::Compensated, "a:undone fail:failed");
    assert_eq!(harness.trace().await, "a -a");
}
