//! The four time limits. Each says that it fired.

use std::{future::pending, time::Duration};

use mongo_txn::{
    Backoff, Category, Limit, Policy, Reason, Runner,
    testing::{Cluster, Fault, Proxy},
    with_retry,
};
use mongodb::{
    Client,
    bson::{Document, doc},
    error::Error as MongoError,
    options::ClientOptions,
};

use super::rig::*;

#[tokio::test]
async fn the_connect_limit_ends_the_wait_for_a_silent_server() {
    let rig = Rig::new().await;
    let silent = Proxy::start(Cluster::shared().await).await.unwrap();
    for handshake in ["isMaster", "hello"] {
        silent.inject(Fault::go_silent(handshake).always());
    }
    let policy = telltale().connect_limit(ms(100)).max_retries(1);
    let policy = policy.build().unwrap();
    let mut options = ClientOptions::parse(silent.uri()).await.unwrap();
    policy.apply_connect_limit(&mut options);
    let client = Client::with_options(options).unwrap();
    let runner = Runner::builder(&client.database("unreached")).policy(policy);

    let (answer, _) = rig.run(runner.build().unwrap().transaction("test")).await;
    let failure = failure(answer);
    assert_eq!(failure.timeout(), Some(Limit::Connect));
    assert_eq!(failure.attempts(), 2);
    assert_says(failure, "the connect limit fired");
    rig.assert_ran_and_stored(0, 0).await;
}

#[tokio::test]
async fn a_server_that_is_away_at_first_contact_is_waited_for_and_not_called_standalone() {
    let rig = Rig::new().await;
    let away = rig.proxy.inject(Fault::lose_request("isMaster").always());
    let client = rig.proxy.client().await;
    let counters = client.database(rig.db.name());
    let counters = counters.collection::<Document>("counters");
    let call = with_retry(&client, async |txn| {
        rig.count_run();
        counters.insert_one(doc! {}).session(txn).await
    });
    let come_back = async {
        eventually("a second contact", async || away.hits() >= 2).await;
        away.clear();
    };
    away.wait_for_hit().await;
    // Time for the driver to take the failure in.
    tokio::time::sleep(ms(100)).await;
    while_also(call, come_back).await.unwrap();
    assert_eq!((rig.runs(), rig.documents_in("counters").await), (1, 2 + 1));
}

#[tokio::test]
async fn an_attempt_that_times_out_is_retried_as_network_and_frees_its_locks() {
    for retry in [true, false] {
        let rig = Rig::new().await;
        let silence = rig.proxy.inject(Fault::go_silent_after("update"));
        let policy = telltale().attempt_limit(LIMIT);
        let call = rig.call_under(policy.max_retries((!retry).then_some(0)));
        let expire = async {
            silence.wait_for_hit().await;
            skip(LIMIT);
        };
        let (answer, report) = while_also(rig.run(call), expire).await;
        assert_eq!(report.history[0].timeout, Some(Limit::Attempt));
        if retry {
            answer.unwrap();
            assert_eq!(retries(&report)[0], (Category::Network, 11));
            rig.assert_ran_and_stored(report.attempts, 1).await;
        } else {
            assert_says(failure(answer), "the attempt limit fired");
            rig.assert_ran_and_left_nothing(1).await;
        }
    }
}

#[tokio::test]
async fn the_deadline_cuts_off_a_closure_and_frees_its_locks() {
    let rig = Rig::new().await;
    let call = rig.call().deadline(LIMIT).run(async |txn| {
        rig.work(txn).await?;
        assert!(txn.remaining() < LIMIT);
        skip(LIMIT);
        pending::<Result<(), MongoError>>().await
    });
    let failure = failure(call.await);
    assert_eq!(failure.reason(), Reason::DeadlineExceeded);
    assert_eq!(failure.timeout(), Some(Limit::Deadline));
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_call_returns_by_its_deadline_though_its_clean_up_gets_no_answer() {
    let rig = Rig::new().await;
    for command in ["update", "killSessions", "abortTransaction"] {
        rig.proxy.inject(Fault::go_silent(command).always());
    }
    // Nothing will ever answer, so only timers move the clock.
    tokio::time::pause();
    let started = tokio::time::Instant::now();
    let (answer, _) = rig.run(rig.call().deadline(LIMIT)).await;
    assert!(started.elapsed() <= LIMIT, "{:?}", started.elapsed());
    tokio::time::resume();
    assert_eq!(failure(answer).reason(), Reason::DeadlineExceeded);
    assert_eq!(rig.count("a").await, 0);
}

#[tokio::test]
async fn no_commit_is_sent_with_almost_no_time_left() {
    let rig = Rig::new().await;
    let call = rig.call().deadline(LIMIT).run(async |txn| {
        rig.work(txn).await?;
        skip(txn.remaining().saturating_sub(ms(50)));
        Ok::<_, MongoError>(())
    });
    assert_eq!(failure(call.await).reason(), Reason::DeadlineExceeded);
    assert_eq!(rig.sent(COMMIT), []);
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_pause_that_would_pass_the_deadline_is_not_taken() {
    let rig = Rig::new().await;
    let for_ever = Backoff::fixed(Duration::MAX);
    let call = rig.call_under(telltale().retry(Category::WriteConflict, for_ever));
    let answer = call.run(async |txn| rig.contended_work(txn, 1).await).await;
    let failure = failure(answer);
    assert_eq!(failure.reason(), Reason::DeadlineExceeded);
    assert_eq!(failure.category(), Some(Category::WriteConflict));
    assert!(failure.report().elapsed < Duration::from_secs(30));
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_cancellation_ends_a_pause() {
    let rig = Rig::new().await;
    let long = Backoff::fixed(Duration::from_secs(50)).jitter(0.0);
    let call = rig.call_under(telltale().retry(Category::WriteConflict, long));
    let call = call.cancel_on(async {
        while rig.sent("abortTransaction").is_empty() {
            tokio::time::sleep(ms(10)).await;
        }
    });
    let answer = call.run(async |txn| rig.contended_work(txn, 1).await).await;
    let failure = failure(answer);
    assert_eq!(failure.reason(), Reason::Cancelled);
    assert!(failure.report().elapsed < Duration::from_secs(50));
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_deadline_of_nothing_fails_without_an_attempt() {
    let rig = Rig::new().await;
    for deadline in [Duration::ZERO, Duration::from_nanos(1)] {
        let failure = failure(rig.run(rig.call().deadline(deadline)).await.0);
        assert_eq!(failure.reason(), Reason::DeadlineExceeded);
    }
    rig.assert_ran_and_stored(0, 0).await;
}

#[tokio::test]
async fn the_longest_limits_work_through_retries_and_the_outcome_check() {
    let rig = Rig::new().await;
    rig.proxy.inject(Fault::lose_request("update"));
    rig.proxy.inject(Fault::lose_reply(COMMIT).times(3));
    let policy = Policy::builder().attempt_limit(Duration::MAX);
    let call = rig.call_under(policy.commit_limit(Duration::MAX));
    rig.run(call.deadline(Duration::MAX)).await.0.unwrap();
    rig.assert_ran_and_stored(2, 1).await;
}

#[tokio::test]
async fn a_calls_deadline_outlives_a_policy_that_is_set_after_it() {
    let rig = Rig::new().await;
    let call = rig.call().deadline(LIMIT).policy(Policy::patient());
    let left = call.run(async |txn| rig.work(txn).await.map(|()| txn.remaining()));
    assert!(left.await.unwrap() <= LIMIT);
}
