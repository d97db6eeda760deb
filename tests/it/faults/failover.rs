//! Commits on three nodes that lose their majority or their primary.

use std::time::Duration;

use futures_util::future::join_all;
use mongo_txn::{
    Category, InDoubt, Phase, Resolution, Runner,
    testing::{Cluster, Fault},
};
use mongodb::{
    Client,
    bson::{Document, doc},
    error::Error as MongoError,
    options::{Acknowledgment, TransactionOptions, WriteConcern},
};
use tokio::sync::{Barrier, watch};

use super::{
    commits::{assert_proved_committed, writing},
    rig::*,
};
use crate::support::heavy_slot;

/// A set that holds an election only when told to.
struct Set {
    cluster: Cluster,
    nodes: Vec<Client>,
}

impl Set {
    async fn start() -> Self {
        let builder = Cluster::builder().replica_set(3);
        let builder = builder.election_timeout(Duration::from_secs(600));
        let (cluster, mut nodes) = (builder.start().await.unwrap(), Vec::new());
        for node in 0..3 {
            nodes.push(cluster.direct_client(node).await.unwrap());
        }
        Self { cluster, nodes }
    }

    async fn admin(&self, node: usize, command: Document) -> Result<Document, MongoError> {
        let admin = self.nodes[node].database("admin");
        admin.run_command(command).await
    }

    async fn replicate(&self, nodes: &[usize], on: bool) {
        let mode = if on { "off" } else { "alwaysOn" };
        for &node in nodes {
            let stop = doc! { "configureFailPoint": "stopReplProducer", "mode": mode };
            self.admin(node, stop).await.unwrap();
        }
    }

    async fn elect(&self, node: usize) {
        let elected = async || {
            let hello = self.admin(node, doc! { "hello": 1 }).await;
            let hello = hello.unwrap_or_default();
            if hello.get_bool("secondary").unwrap_or(false) && hello.get("electionId").is_none() {
                let _ = self.admin(node, doc! { "replSetStepUp": 1 }).await;
            }
            hello.get_bool("isWritablePrimary").unwrap_or(false)
        };
        eventually("the election", elected).await;
    }

    /// A rig whose data is on all three nodes.
    async fn rig(&self) -> Rig {
        let rig = Rig::on(&self.cluster).await;
        let marks = rig.stored("marks");
        let everywhere = marks.insert_one(doc! {});
        let concern = WriteConcern::builder()
            .w(Acknowledgment::Nodes(3))
            .w_timeout(ms(60_000));
        everywhere.write_concern(concern.build()).await.unwrap();
        rig
    }
}

fn impatient(mut concern: WriteConcern) -> TransactionOptions {
    concern.w_timeout = Some(ms(50));
    writing(concern)
}

/// Waits until the primary has applied the commit, replicated or not.
async fn until_applied(rig: &Rig) {
    eventually("the commit", async || rig.count("a").await == 1).await;
}

async fn settled(doubt: &InDoubt) -> Resolution {
    let known = async || doubt.resolve().await != Resolution::Unknown;
    eventually("an answer", known).await;
    doubt.resolve().await
}

#[tokio::test]
async fn three_nodes_in_trouble() {
    let _slot = heavy_slot().await;
    let set = Set::start().await;
    Box::pin(a_commit_waits_for_its_majority(&set)).await;
    Box::pin(a_denial_without_a_majority_is_no_proof(&set)).await;
    Box::pin(a_failover_mid_closure_spends_no_budget(&set)).await;
    Box::pin(a_failover_after_the_commit_replicated(&set)).await;
    Box::pin(a_failover_that_rolls_the_commit_back(&set)).await;
    Box::pin(a_denied_commit_that_comes_back(&set)).await;
}

/// Node 0 is the primary.
async fn a_commit_waits_for_its_majority(set: &Set) {
    let rig = set.rig().await;
    set.replicate(&[1, 2], false).await;
    let call = rig.call().options(impatient(WriteConcern::majority()));
    let catch_up = async {
        rig.until_sent(COMMIT, 3).await;
        set.replicate(&[1, 2], true).await;
    };
    let (answer, ()) = tokio::join!(rig.run(call), catch_up);
    assert_eq!(answer.1.history[0].server_code, Some(64));
    assert_proved_committed(&rig, answer).await;
}

/// Node 0 is the primary.
async fn a_denial_without_a_majority_is_no_proof(set: &Set) {
    let rigs = [set.rig().await, set.rig().await];
    set.replicate(&[1, 2], false).await;
    let (concerns, mut doubts) = ([WriteConcern::majority(), WriteConcern::nodes(1)], vec![]);
    for (rig, concern) in rigs.iter().zip(concerns) {
        let call = rig.call().options(impatient(concern)).deadline(LIMIT);
        let call = call.run(async |txn| {
            rig.work(txn).await?;
            rig.kill_session(txn).await;
            Ok::<_, MongoError>(())
        });
        doubts.push(doubt(rig.out_of_time(call).await));
    }
    set.replicate(&[1, 2], true).await;
    for (rig, doubt) in rigs.iter().zip(doubts) {
        assert_eq!(doubt.report().history[0].server_code, Some(251));
        assert_eq!(settled(&doubt).await, Resolution::Aborted);
        rig.assert_ran_and_stored(1, 0).await;
    }
}

/// Node 1 takes over from node 0.
async fn a_failover_mid_closure_spends_no_budget(set: &Set) {
    const CALLS: usize = 20;
    let rig = set.rig().await;
    let runner = Runner::builder(&rig.db).retry_budget(0).build().unwrap();
    let (open, elected) = (Barrier::new(CALLS + 1), watch::Sender::new(false));
    let insert = async |id: usize| {
        let call = runner.transaction("test").queue_on([id]);
        call.run_with_report(async |txn| {
            rig.counters.insert_one(doc! {}).session(&mut *txn).await?;
            if txn.attempt() == 1 {
                open.wait().await;
                let _ = elected.subscribe().wait_for(|elected| *elected).await;
            }
            rig.counters.insert_one(doc! {}).session(txn).await
        })
        .await
    };
    let fail_over = async {
        open.wait().await;
        set.elect(1).await;
        elected.send_replace(true);
    };
    let (answers, ()) = tokio::join!(join_all((0..CALLS).map(insert)), fail_over);
    for (answer, report) in answers {
        answer.unwrap();
        let (category, _) = retries(&report)[0];
        assert!(matches!(category, Category::Network | Category::Aborted));
    }
    assert_eq!(rig.documents_in("counters").await, 2 + 2 * CALLS as u64);
}

/// Node 2 takes over from node 1. A transaction that only read leaves no record, and runs again.
async fn a_failover_after_the_commit_replicated(set: &Set) {
    let (writer, reader) = (set.rig().await, set.rig().await);
    writer.commit_then_cut_off();
    reader.commit_then_cut_off();
    let read = reader.call().run(async |txn| {
        reader.count_run();
        let a = reader.counters.find_one(doc! { "_id": "a" });
        a.session(txn).await
    });
    let fail_over = async {
        writer.until_sent(COMMIT, 2).await;
        reader.until_sent(COMMIT, 2).await;
        set.elect(2).await;
        // Or the old primary could still answer for the reader.
        set.rig().await;
        writer.proxy.clear();
        reader.proxy.clear();
    };
    let (written, read, ()) = tokio::join!(writer.run(writer.call()), read, fail_over);
    assert_proved_committed(&writer, written).await;
    assert_eq!(read.unwrap(), Some(doc! { "_id": "a", "n": 0 }));
    reader.assert_ran_and_stored(2, 0).await;
}

/// Node 2 dies, node 0 takes over, and node 2 comes back.
async fn a_failover_that_rolls_the_commit_back(set: &Set) {
    let rig = set.rig().await;
    set.replicate(&[0, 1], false).await;
    let fail_over = async {
        until_applied(&rig).await;
        set.cluster.kill(2).await.unwrap();
        set.replicate(&[0, 1], true).await;
        set.elect(0).await;
    };
    let ((answer, report), ()) = tokio::join!(rig.run(rig.call()), fail_over);
    answer.unwrap();
    assert_eq!(report.history[0].phase, Phase::Commit);
    rig.assert_ran_and_stored(2, 1).await;
    set.cluster.restart(2).await.unwrap();
}

/// Node 0 alone has the commit, and dies. Node 1 takes over with no majority, denies the commit and
/// dies too. Node 0 comes back, and the commit stands.
async fn a_denied_commit_that_comes_back(set: &Set) {
    let rig = set.rig().await;
    set.replicate(&[1, 2], false).await;
    let call = rig.call().options(impatient(WriteConcern::majority()));
    let there_and_back = async {
        until_applied(&rig).await;
        let cut_off = rig.proxy.inject(Fault::lose_request(COMMIT).always());
        set.cluster.kill(0).await.unwrap();
        set.replicate(&[1], true).await;
        set.elect(1).await;
        assert_eq!(rig.count("a").await, 0);
        cut_off.clear();
        rig.until_sent(COMMIT, rig.sent(COMMIT).len() + 2).await;
        set.cluster.kill(1).await.unwrap();
        set.cluster.restart(0).await.unwrap();
        set.elect(0).await;
        set.replicate(&[2], true).await;
    };
    let (answer, ()) = tokio::join!(rig.run(call.deadline(ms(180_000))), there_and_back);
    assert_proved_committed(&rig, answer).await;
}
