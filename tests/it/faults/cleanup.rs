//! However a call ends, its locks are freed.

use std::{future::pending, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use mongo_txn::{Outcome, Reason, Resolution, Txn, testing::Fault};
use mongodb::error::Error as MongoError;
use tokio::{sync::Notify, time};

use super::{reports::Witness, rig::*};

async fn write_then_stall(rig: &Rig, txn: &mut Txn, stalled: &Notify) -> Result<(), MongoError> {
    rig.work(txn).await?;
    stalled.notify_one();
    pending().await
}

/// Drops `call` when `signal` completes.
async fn abandon(call: impl Future<Output: std::fmt::Debug>, signal: impl Future) {
    tokio::select! {
        answer = call => panic!("the call ended: {answer:?}"),
        _ = signal => {}
    }
}

#[tokio::test]
async fn after_a_dropped_future() {
    let (rig, stalled) = (Rig::new().await, Notify::new());
    let (witness, runner) = Witness::of(&rig);
    let call = runner.transaction("test");
    let call = call.run(async |txn| write_then_stall(&rig, txn, &stalled).await);
    abandon(call, stalled.notified()).await;
    rig.assert_ran_and_left_nothing(1).await;
    assert_eq!(witness.calls()[0].outcome, Outcome::Unfinished);
}

#[tokio::test]
async fn after_a_future_dropped_in_its_first_operation() {
    let rig = Rig::new().await;
    let silence = rig.proxy.inject(Fault::go_silent_after("update"));
    abandon(rig.run(rig.call()), silence.wait_for_hit()).await;
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn after_a_dropped_first_operation_that_reaches_the_server_behind_the_kill() {
    let rig = Rig::new().await;
    let delayed = rig.proxy.inject(Fault::hold("update"));
    let second_kill = rig.proxy.inject(Fault::hold("killSessions").skip(1));
    abandon(rig.run(rig.call()), delayed.wait_for_hit()).await;
    eventually("a second kill", async || second_kill.hits() > 0).await;
    delayed.release().await;
    second_kill.release().await;
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn after_a_panic_which_reaches_the_caller() {
    let rig = Rig::new().await;
    let call = rig.call().run(async |txn| -> Result<(), MongoError> {
        rig.work(txn).await?;
        panic!("a bug in the closure")
    });
    let panic = AssertUnwindSafe(call).catch_unwind().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"a bug in the closure"));
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn after_a_rejection_whose_abort_goes_astray() {
    let abort = "abortTransaction";
    for fault in [Fault::go_silent(abort), Fault::lose_request(abort)] {
        let rig = Rig::new().await;
        rig.proxy.inject(fault.always());
        let call = rig.call().run(async |txn| -> anyhow::Result<()> {
            rig.work(txn).await?;
            anyhow::bail!("sold out")
        });
        assert_eq!(rejection(call.await).to_string(), "sold out");
        rig.assert_ran_and_left_nothing(1).await;
    }
}

#[tokio::test]
async fn within_a_second_of_a_cancellation_even_if_kills_or_aborts_go_unanswered() {
    let (kill, abort) = ("killSessions", "abortTransaction");
    for always_silent in [kill, abort] {
        let (rig, stalled) = (Rig::new().await, Notify::new());
        let first_kill = rig.proxy.inject(Fault::go_silent(kill));
        rig.proxy.inject(Fault::go_silent(always_silent).always());
        let call = rig.call().cancel_on(pending::<()>());
        let call = call.cancel_on(stalled.notified());
        let call = call.run(async |txn| write_then_stall(&rig, txn, &stalled).await);

        let frozen = FrozenClock::start();
        let most_of_a_second = async {
            first_kill.wait_for_hit().await;
            time::advance(ms(900)).await;
        };
        let (answer, ()) = tokio::join!(call, most_of_a_second);
        assert_eq!(failure(answer).reason(), Reason::Cancelled);
        rig.assert_ran_and_left_nothing(1).await;
        assert_eq!(frozen.elapsed(), ms(900));
    }
}

#[tokio::test]
async fn a_call_cancelled_beforehand_sends_nothing() {
    let rig = Rig::new().await;
    let (answer, _) = rig.run(rig.call().cancel_on(async {})).await;
    assert_eq!(failure(answer).reason(), Reason::Cancelled);
    assert_eq!(rig.take_commands(), []);
    rig.assert_ran_and_stored(0, 0).await;
}

#[tokio::test]
async fn a_cancellation_as_the_closure_ends_stops_the_commit() {
    let (rig, stop) = (Rig::new().await, Notify::new());
    let call = rig.call().cancel_on(stop.notified()).run(async |txn| {
        rig.work(txn).await?;
        stop.notify_one();
        Ok::<_, MongoError>(())
    });
    assert_eq!(failure(call.await).reason(), Reason::Cancelled);
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_cancellation_after_the_commit_is_sent_is_too_late() {
    let rig = Rig::new().await;
    let lost = rig.proxy.inject(Fault::lose_reply(COMMIT).times(3));
    let (answer, _) = rig.run(rig.call().cancel_on(lost.wait_for_hit())).await;
    answer.unwrap();
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn a_late_kill_does_not_strike_the_next_call() {
    let (rig, stalled) = (Rig::new().await, Notify::new());
    let kill = rig.proxy.inject(Fault::hold("killSessions").always());
    let call = rig.call();
    let call = call.run(async |txn| write_then_stall(&rig, txn, &stalled).await);
    abandon(call, stalled.notified()).await;
    kill.wait_for_hit().await;

    let next = rig.call().run_with_report(async |txn| {
        rig.increment("b", txn).await?;
        kill.release().await;
        rig.increment("b", txn).await
    });
    let (answer, report) = next.await;
    answer.unwrap();
    assert_eq!((report.attempts, rig.count("b").await), (1, 2));
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn after_a_rejection_whose_abort_is_refused() {
    let rig = Rig::new().await;
    let _failing = rig.fail("abortTransaction", "alwaysOn", code(462)).await;
    let call = rig.call().run(async |txn| -> anyhow::Result<()> {
        rig.work(txn).await?;
        anyhow::bail!("sold out")
    });
    rejection(call.await);
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_closure_that_sent_nothing_needs_no_clean_up() {
    let (rig, stalled) = (Rig::new().await, Notify::new());
    let call = rig.call().cancel_on(stalled.notified()).run(async |_| {
        stalled.notify_one();
        pending::<Result<(), MongoError>>().await
    });
    assert_eq!(failure(call.await).reason(), Reason::Cancelled);
    assert_eq!(rig.take_commands(), []);
}

#[tokio::test]
async fn a_kill_that_goes_unanswered_delays_no_resolution_and_keeps_its_session() {
    let rig = Rig::new().await;
    rig.proxy.inject(Fault::go_silent("killSessions").always());
    let failing = rig.fail(COMMIT, "alwaysOn", code(225)).await;
    let doubt = rig.run_into_doubt(rig.call()).await;
    rig.stop_failing(failing).await;
    assert_eq!(doubt.resolve().await, Resolution::Committed);
    rig.assert_ran_and_stored(1, 1).await;

    let doomed = rig.sent(COMMIT).remove(0);
    let mut pooled = Vec::new();
    for _ in 0..10 {
        pooled.push(rig.client.start_session().await.unwrap());
    }
    let doomed = doomed.get_document("lsid").unwrap();
    assert!(pooled.iter().all(|session| session.id() != doomed));
}

#[tokio::test]
async fn after_a_cancellation_whose_kill_is_forbidden() {
    let (rig, stalled) = (Rig::new().await, Notify::new());
    let _failing = rig.fail("killSessions", "alwaysOn", code(13)).await;
    let call = rig.call().cancel_on(stalled.notified());
    let call = call.run(async |txn| write_then_stall(&rig, txn, &stalled).await);
    assert_eq!(failure(call.await).reason(), Reason::Cancelled);
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn an_operation_that_may_still_be_running_is_killed_with_no_abort_first() {
    for closure_drops_it in [false, true] {
        let rig = Rig::new().await;
        let silence = rig.proxy.inject(Fault::go_silent_after("update"));
        let _frozen = FrozenClock::start();
        let call = rig.call_under(telltale().max_retries(0)).run(async |txn| {
            if closure_drops_it {
                abandon(rig.work(txn), silence.wait_for_hit()).await;
                return Ok(());
            }
            silence.clear();
            rig.work(txn).await?;
            Err(MongoError::from(std::io::ErrorKind::ConnectionReset))
        });
        failure(call.await);
        rig.assert_ran_and_left_nothing(1).await;
        assert_eq!(rig.sent("abortTransaction"), []);
    }
}
