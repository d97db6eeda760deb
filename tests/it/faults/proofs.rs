//! What the outcome check believes, and what it must not.

use mongo_txn::{Reason, Resolution, Runner, Txn, testing::Fault};
use mongodb::{
    ClientSession,
    bson::{Document, doc},
    error::Error as MongoError,
    options::WriteConcern,
};

use super::{commits::writing, rig::*};

const MINUTE: std::time::Duration = ms(60_000);

/// What a server says of a transaction that it has forgotten, even one that committed.
fn denial() -> Document {
    doc! { "errorCode": 251, "errorLabels": ["TransientTransactionError"] }
}

#[tokio::test]
async fn a_denial_without_a_majority_proves_nothing() {
    let rig = Rig::new().await;
    let _failing = rig.fail(COMMIT, times(1), denial()).await;
    let call = rig.call().options(writing(WriteConcern::nodes(1)));
    rig.run(call).await.0.unwrap();
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn a_late_denial_does_not_resolve_a_doubt() {
    let rig = Rig::new().await;
    rig.commit_then_cut_off();
    let doubt = rig.run_into_doubt(rig.call()).await;
    rig.proxy.clear();
    skip(11 * MINUTE);
    let _failing = rig.fail(COMMIT, times(2), denial()).await;
    assert_eq!(doubt.resolve().await, Resolution::Committed);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn a_closures_own_commit_is_as_old_as_its_attempt() {
    let rig = Rig::new().await;
    let failing = rig.fail(COMMIT, doc! { "skip": 1 }, denial()).await;
    let patient = telltale().attempt_limit(15 * MINUTE).deadline(20 * MINUTE);
    let call = rig.call_under(patient).run(async |txn| {
        rig.work(txn).await?;
        ClientSession::commit_transaction(txn).await?;
        skip(11 * MINUTE);
        Ok::<_, MongoError>(())
    });
    let relent = async {
        rig.until_sent(COMMIT, 5).await;
        rig.stop_failing(failing).await;
    };
    while_also(call, relent).await.unwrap();
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn questions_wait_for_their_pauses_and_hold_up_no_queue() {
    let rig = Rig::new().await;
    let failing = rig.fail(COMMIT, "alwaysOn", code(225)).await;
    let frozen = FrozenClock::start();
    let call = || rig.call().queue_on(["a"]);
    let next_in_line = async {
        for _ in 0..20 {
            let refuse = async |txn: &mut Txn| -> anyhow::Result<()> {
                rig.increment("b", txn).await?;
                anyhow::bail!("no")
            };
            rejection(call().run(refuse).await);
        }
        assert!(rig.sent(COMMIT).len() <= 2, "the commit and one question");
        assert_eq!(frozen.elapsed(), ms(0));
        rig.stop_failing(failing).await;
        drop(frozen);
    };
    let ((answer, _), ()) = tokio::join!(rig.run(call()), next_in_line);
    answer.unwrap();
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn a_receipt_is_read_no_earlier_than_the_claim_and_dates_the_commit() {
    let rig = Rig::new().await;
    rig.commit_then_cut_off();
    let work = async |txn: &mut Txn| rig.work(txn).await.map(|()| txn.operation_time());
    let call = || rig.call().key("key", &()).run_with_report(work);
    let (proved, report) = call().await;
    let before_commit = proved.unwrap().value.unwrap();
    assert!(report.commit_time.unwrap().operation_time() > before_commit);
    assert!(call().await.0.unwrap().replayed);

    let reads = rig.sent("find");
    assert!(reads.len() >= 2);
    for read in reads {
        let concern = read.get_document("readConcern").unwrap();
        assert_eq!(concern.get_str("level").unwrap(), "majority");
        assert!(concern.get_timestamp("afterClusterTime").unwrap() >= before_commit);
    }
    rig.assert_ran_and_stored(1, 1).await;
}

/// Commits the request of `rig.call().key("key", &())` past the proxy.
async fn commit_as_another_caller(rig: &Rig) {
    let call = Runner::new(&rig.direct).transaction("test").key("key", &());
    let call = call.allow_nested();
    let receipt = call.run(async |txn| crate::keys::bump(&rig.direct, txn).await.map(drop));
    assert!(!receipt.await.unwrap().replayed);
}

#[tokio::test]
async fn an_aborted_attempt_resolves_as_committed_once_another_caller_has_committed() {
    let rig = Rig::new().await;
    let lost = rig.proxy.inject(Fault::lose_request(COMMIT).always());
    let call = rig.call().key("key", &()).deadline(LIMIT);
    let call = call.run(async |txn| rig.work(txn).await);
    let doubt = doubt(rig.out_of_time(call).await);
    commit_as_another_caller(&rig).await;
    lost.clear();
    assert_eq!(doubt.resolve().await, Resolution::Committed);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn a_key_that_was_free_is_in_doubt_again_once_it_is_seen_taken() {
    let rig = Rig::new().await;
    let confirmation = rig.proxy.inject(Fault::go_silent("find").always());
    let call = rig.call().key("key", &()).deadline(LIMIT).run(async |txn| {
        rig.count_run();
        rig.kill_session(txn).await;
        commit_as_another_caller(&rig).await;
        rig.increment("a", txn).await
    });
    let expire = async {
        confirmation.wait_for_hit().await;
        skip(LIMIT);
    };
    let doubt = doubt(while_also(call, expire).await);
    assert_eq!(doubt.reason(), Reason::KeyUnclaimed);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn a_free_key_proves_nothing_once_a_receipt_could_have_expired() {
    let rig = Rig::new().await;
    let runner = rig.builder(telltale()).receipts_retention(2 * MINUTE);
    let runner = runner.build().unwrap();
    let unclaimed = async || {
        let call = runner.transaction("test").key("key", &());
        let call = call.cancel_on(async {});
        doubt(call.run(async |txn| rig.work(txn).await).await)
    };
    let (early, late) = (unclaimed().await, unclaimed().await);
    assert_eq!(early.resolve().await, Resolution::Aborted);
    skip(MINUTE);
    assert_eq!(late.resolve().await, Resolution::Unknown);
    assert!(rig.sent("delete").len() >= 2, "the key was probed");
    rig.assert_ran_and_stored(0, 0).await;
}
