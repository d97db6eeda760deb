//! A server in trouble: the health check, the recovery action and the retry budget.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use futures_util::future::join_all;
use mongo_txn::{
    Backoff, Category, Error, Limit, Reason, Runner,
    testing::{Cluster, Fault},
};
use mongodb::bson::doc;

use super::rig::*;
use crate::support::heavy_slot;

/// Makes calls that do not conflict, all at once.
async fn inserts(rig: &Rig, runner: &Runner, calls: usize) -> Vec<Answer> {
    let insert = async |_| {
        let call = runner.transaction("insert");
        call.run_with_report(async |txn| {
            rig.count_run();
            let insert = rig.counters.insert_one(doc! {});
            insert.session(txn).await.map(drop)
        })
        .await
    };
    join_all((0..calls).map(insert)).await
}

#[tokio::test]
async fn waiting_calls_share_one_recovery_and_retry_once_it_has_worked() {
    let rig = Rig::new().await;
    let failing = rig.fail("insert", "alwaysOn", code(14031)).await;
    let (recoveries, disk) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
    let (recovered, freed) = (recoveries.clone(), disk.clone());
    let builder = rig.builder(telltale());
    let builder = builder.health_check(move |_| std::future::ready(freed.load(SeqCst) > 0));
    let runner = builder.recovery(move |_| {
        recovered.fetch_add(1, SeqCst);
        async {}
    });
    let runner = runner.build().unwrap();
    let free_the_disk = async {
        rig.until_sent("abortTransaction", 10).await;
        eventually("a recovery", async || recoveries.load(SeqCst) > 0).await;
        rig.stop_failing(failing).await;
        assert_eq!(rig.runs(), 10);
        disk.store(1, SeqCst);
    };
    let (answers, ()) = tokio::join!(inserts(&rig, &runner, 10), free_the_disk);
    assert!(answers.iter().all(|(answer, _)| answer.is_ok()));
    assert_eq!((rig.runs(), recoveries.load(SeqCst)), (20, 1));
    assert_eq!(rig.documents_in("counters").await, 2 + 10);
}

#[tokio::test]
async fn a_server_that_stays_unwell_is_left_alone_until_the_deadline() {
    let rig = Rig::new().await;
    let _failing = rig.fail("update", times(1), code(14031)).await;
    let pings = rig.proxy.inject(Fault::lose_request("ping").always());
    let expire = async {
        pings.wait_for_hit().await;
        skip(LIMIT);
    };
    let (answer, _) = while_also(rig.run(rig.call().deadline(LIMIT)), expire).await;
    let failure = failure(answer);
    assert_eq!(failure.reason(), Reason::ServerUnhealthy);
    assert_eq!(failure.timeout(), Some(Limit::Deadline));
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn conflicts_and_outcome_checks_need_no_budget() {
    let rig = Rig::new().await;
    let runner = rig.builder(telltale()).retry_budget(0).build().unwrap();
    rig.proxy.inject(Fault::lose_reply(COMMIT).times(5));
    let call = runner.transaction("test");
    let answer = call.run(async |txn| rig.contended_work(txn, 5).await).await;
    answer.unwrap();
    rig.assert_ran_and_stored(6, 1).await;

    let _failing = rig.fail("update", times(1), code(16500)).await;
    let (answer, _) = rig.run(runner.transaction("test")).await;
    assert_eq!(failure(answer).reason(), Reason::RetryBudgetEmpty);
    rig.assert_ran_and_stored(7, 1).await;
}

#[tokio::test]
async fn an_empty_budget_keeps_retries_from_multiplying_a_real_overload() {
    const CALLS: usize = 100;
    let _slot = heavy_slot().await;
    let cluster = Cluster::replica_set(1).await.unwrap();
    // The limiter also refuses handshakes and heartbeats, which command monitoring does not show.
    let rig = Rig::with_uri_options(&cluster, "&maxPoolSize=1&heartbeatFrequencyMS=120000").await;
    let runner = |retries, budget: Option<u32>| {
        let backoff = Backoff::fixed(ms(20)).retries(retries);
        let builder = rig.builder(telltale().retry(Category::ServerResource, backoff));
        // The default check would hold retries back too, and hide what the budget does.
        let builder = builder.health_check(|_| async { true });
        builder.retry_budget(budget).build().unwrap()
    };
    let (committed, unknown) = (AtomicU32::new(0), AtomicU32::new(0));
    let commands_per_call = async |runner: &Runner| {
        rig.take_commands();
        let answers = inserts(&rig, runner, CALLS).await;
        let refused = |(_, report): &&Answer| report.history[0].server_code == Some(462);
        assert!(answers.iter().filter(refused).count() > CALLS / 2);
        for (answer, _) in &answers {
            committed.fetch_add(answer.is_ok().into(), SeqCst);
            unknown.fetch_add(matches!(answer, Err(Error::Unknown(_))).into(), SeqCst);
        }
        // The odd call that is let in sends its commit until that is let in too, budget or not.
        let commits = rig.sent(COMMIT).len();
        (rig.take_commands().len() - commits) as f64 / CALLS as f64
    };

    let one_a_second = doc! {
        "setParameter": 1,
        "ingressRequestAdmissionRatePerSec": 1,
        "ingressRequestAdmissionBurstCapacitySecs": 1,
    };
    let mut refusing = None;
    if let Err(error) = rig.admin(one_a_second).await {
        // MongoDB 7.0 has no limiter, so a failpoint gives its reply.
        assert_says(error, "unrecognized parameter");
        let labels = [
            "SystemOverloadedError",
            "RetryableError",
            "NoWritesPerformed",
        ];
        let refusal = doc! { "errorCode": 462, "errorLabels": &labels[..] };
        refusing = Some(rig.fail("insert", "alwaysOn", refusal).await);
    }
    let budgeted = runner(5, Some(10));
    let without_retries = commands_per_call(&runner(0, None)).await;
    let without_budget = commands_per_call(&runner(5, None)).await;
    commands_per_call(&budgeted).await;
    let with_empty_budget = commands_per_call(&budgeted).await;
    println!("commands per call: {without_retries}, {with_empty_budget}, {without_budget}");
    // The driver's three sends, and no clean-up of a transaction that the limiter never let open.
    // A failpoint's refusal is followed by one abort.
    let aborts = f64::from(refusing.is_some());
    assert!(without_retries < 4.0 + aborts);
    assert!(with_empty_budget <= 1.2 * without_retries);
    assert!(without_budget > 3.0 * without_retries);

    // A command to lift the limit would itself have to get past it.
    cluster.restart(0).await.unwrap();
    drop(refusing);
    let reconnected = async || rig.counters.find_one(doc! {}).await.is_ok();
    eventually("the server is back", reconnected).await;
    let stored = rig.documents_in("counters").await;
    let (committed, unknown) = (committed.load(SeqCst), unknown.load(SeqCst));
    assert!((committed..=committed + unknown).contains(&(stored as u32 - 2)));
    skip(ms(5000));
    let _failing = rig.fail("update", times(5), code(16500)).await;
    let (answer, report) = rig.run(budgeted.transaction("test")).await;
    answer.unwrap();
    assert_eq!((report.attempts, rig.count("a").await), (6, 1));
}
