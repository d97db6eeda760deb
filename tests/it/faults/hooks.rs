//! After-commit hooks, and a commit that outlives its caller.

use std::sync::{Arc, Mutex};

use mongo_txn::{Outcome, Resolution, Txn, testing::Fault};
use mongodb::error::Error as MongoError;

use super::{logs::Logs, reports::Witness, rig::*};

/// The attempts whose hooks have run, in order.
#[derive(Clone, Default)]
struct Fired(Arc<Mutex<Vec<u32>>>);

impl Fired {
    fn hook(&self, txn: &mut Txn) {
        let (fired, attempt) = (self.clone(), txn.attempt());
        txn.after_commit(async move {
            tokio::time::sleep(ms(20)).await;
            fired.0.lock().unwrap().push(attempt);
        });
    }

    async fn work(&self, rig: &Rig, txn: &mut Txn) -> Result<(), MongoError> {
        self.hook(txn);
        rig.work(txn).await
    }

    fn attempts(&self) -> Vec<u32> {
        self.0.lock().unwrap().clone()
    }
}

#[tokio::test]
async fn only_the_hooks_of_the_attempt_that_committed_run_and_they_see_its_writes() {
    let (rig, fired) = (Arc::new(Rig::new().await), Fired::default());
    let seen = Arc::new(Mutex::new(Vec::new()));
    rig.proxy.inject(Fault::lose_reply(COMMIT).times(3));
    let call = rig.call().run(async |txn| {
        fired.hook(txn);
        let (reader, seen) = (rig.clone(), seen.clone());
        txn.after_commit(async move {
            let a = reader.count("a").await;
            seen.lock().unwrap().push(a);
        });
        rig.contended_work(txn, 2).await
    });
    call.await.unwrap();
    assert_eq!(fired.attempts(), [3]);
    assert_eq!(*seen.lock().unwrap(), [1]);
    rig.assert_ran_and_stored(3, 1).await;
}

#[tokio::test]
async fn a_rejection_runs_no_hook() {
    let (rig, fired) = (Rig::new().await, Fired::default());
    let call = rig.call().run(async |txn| {
        fired.hook(txn);
        rig.duplicate_work(txn).await
    });
    rejection(call.await);
    rig.client.clone().shutdown().await;
    assert!(fired.attempts().is_empty());
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn a_hook_that_panics_or_hangs_changes_neither_the_answer_nor_earlier_hooks() {
    let (rig, fired) = (Rig::new().await, Fired::default());
    let call = rig.call().deadline(LIMIT).run(async |txn| {
        txn.after_commit(async { panic!("the mail server is down") });
        fired.hook(txn);
        txn.after_commit(async {
            skip(LIMIT);
            std::future::pending().await
        });
        rig.work(txn).await
    });
    call.await.unwrap();
    assert_eq!(fired.attempts(), [1]);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn hooks_wait_for_resolve_and_run_once_if_it_proves_a_commit() {
    for (committed, resolution, hooks) in [
        (true, Resolution::Committed, &[1][..]),
        (false, Resolution::Aborted, &[]),
    ] {
        let (rig, fired) = (Rig::new().await, Fired::default());
        let reaching = usize::from(committed);
        rig.proxy.inject(Fault::lose_reply(COMMIT).times(reaching));
        rig.proxy.inject(Fault::lose_request(COMMIT).always());
        let call = rig.call().deadline(LIMIT);
        let call = call.run(async |txn| fired.work(&rig, txn).await);
        let doubt = doubt(rig.out_of_time(call).await);
        rig.increment_directly("a").await;
        assert!(fired.attempts().is_empty());

        rig.proxy.clear();
        let twice = tokio::join!(doubt.resolve(), doubt.resolve());
        assert_eq!(twice, (resolution, resolution));
        assert_eq!(fired.attempts(), hooks);
        rig.assert_ran_and_stored(1, 1 + i32::from(committed)).await;
    }
}

#[tokio::test]
async fn a_commit_outlives_its_caller_and_shutdown_waits_for_it_and_its_hooks() {
    let (rig, fired, logs) = (Rig::new().await, Fired::default(), Logs::capture());
    let (witness, runner) = Witness::of(&rig);
    let lost = rig.proxy.inject(Fault::lose_reply(COMMIT).times(3));
    let call = runner.transaction("test");
    tokio::select! {
        answer = call.run(async |txn| fired.work(&rig, txn).await) => panic!("{answer:?}"),
        () = lost.wait_for_hit() => {}
    }
    rig.client.clone().shutdown().await;

    assert_eq!(fired.attempts(), [1]);
    let calls = witness.calls();
    let ends = Vec::from_iter(calls.iter().map(|call| (call.outcome, call.late)));
    assert_eq!(ends, [(Outcome::Committed, true)]);
    let late = logs.named("late result: the caller had gone");
    assert_eq!(late[0].fields["outcome"], "committed");
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn hooks_run_for_a_closure_that_committed_and_then_failed() {
    let (rig, fired) = (Rig::new().await, Fired::default());
    let call = rig.call().run(async |txn| {
        fired.work(&rig, txn).await?;
        mongodb::ClientSession::commit_transaction(txn).await?;
        Err::<(), _>(MongoError::custom("too late"))
    });
    doubt(call.await);
    eventually("the hook runs", async || fired.attempts() == [1]).await;
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn hooks_run_when_only_the_key_resolves_the_doubt() {
    let (rig, fired) = (Rig::new().await, Fired::default());
    rig.commit_then_cut_off();
    let no_receipt = rig.proxy.inject(Fault::lose_request("find").always());
    let call = rig.call_under(telltale().commit_limit(ms(4000)));
    let call = call.key("key", &()).deadline(LIMIT);
    let call = call.run(async |txn| fired.work(&rig, txn).await);
    let doubt = doubt(rig.out_of_time(call).await);
    no_receipt.clear();
    let committed = async || doubt.resolve().await == Resolution::Committed;
    eventually("the key resolves it", committed).await;
    eventually("the hook runs", async || fired.attempts() == [1]).await;
    rig.assert_ran_and_stored(1, 1).await;
}
