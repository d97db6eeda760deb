//! Steps and compensations that are cut off by the attempt limit.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{future::pending, pin::pin, time::Duration};

use mongo_txn::saga::{Sagas, Status};
use mongo_txn::{Runner, testing::Fault};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{Harness, LEASE, advance_clock, assert_ends, successor, with_short_lease};
use crate::keys::bump;
use crate::support::{client_under_test, shared_cluster, until_hit};

const ATTEMPT_LIMIT: Duration = Duration::from_secs(9);

fn limited(harness: &Harness) -> Runner {
    let runner = Runner::builder(&harness.db);
    let runner = runner.profile("test", |policy| policy.attempt_limit(ATTEMPT_LIMIT));
    runner.build().unwrap()
}

#[tokio::test]
async fn a_silent_connection_is_not_blamed_on_the_step() {
    let harness = Harness::new().await;
    let silence = Fault::go_silent_after("insert").on_collection("trace");
    let silence = harness.proxy.inject(silence);
    let start = Sagas::new(&limited(&harness)).saga("test", "id", &());
    let run = start.run(async |saga, ()| harness.step(saga, "a").await);
    let expire = async {
        until_hit(&silence).await;
        advance_clock(ATTEMPT_LIMIT).await;
    };
    assert_ends(tokio::join!(run, expire).0, Status::Completed, "a:done");
    assert_eq!(harness.trace().await, "a");
}

#[tokio::test]
async fn a_step_takes_no_lock_until_a_successor_could_free_it() {
    let harness = Harness::new().await;
    // The first registration is for the saga's start.
    let silence = Fault::go_silent("update").on_collection("sagas.sessions");
    let silence = harness.proxy.inject(silence.skip(1));
    let start = with_short_lease(&limited(&harness)).saga("test", "id", &());
    let mut frozen = pin!(start.run(async |saga, ()| {
        let count = saga.transaction("count", async |txn| {
            bump(&harness.db, txn).await?;
            harness.crash::<anyhow::Result<i32>>().await
        });
        count.required().await
    }));
    let expire = async {
        until_hit(&silence).await;
        // Time for a step that does not wait to take its lock.
        sleep(Duration::from_millis(200)).await;
        advance_clock(ATTEMPT_LIMIT).await;
    };
    tokio::join!(harness.until_crash(&mut frozen), expire);

    let db = client_under_test(shared_cluster().await.uri()).await;
    let db = db.database(harness.db.name());
    let successor = successor(&db).await;
    let report = successor.resume("test", "id", async |saga, ()| {
        let count = saga.transaction("count", async |txn| bump(&db, txn).await);
        count.required().await
    });
    // Shorter than the server's lifetime limit, which would free the locks by itself.
    let report = timeout(LEASE * 40, report).await.unwrap();
    assert_ends(report, Status::Completed, "count:done");
    assert_eq!(harness.count("a").await, 1);
}

#[tokio::test]
async fn a_compensation_that_was_too_slow_once_is_run_again() {
    let harness = Harness::new().await;
    let (was_slow, is_waiting) = (AtomicBool::new(false), Notify::new());
    let start = Sagas::new(&limited(&harness)).saga("test", "id", &());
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
