//! Two shards behind two routers. The cases take turns on one cluster, which is costly to start.

mod load_balanced;
mod receipts;
mod routers;

use mongo_txn::testing::Cluster;
use mongodb::{
    Client, ClientSession, Database,
    bson::{Document, doc, oid::ObjectId},
    error::Error as MongoError,
};

use crate::{keys::bump, support::heavy_slot};

/// The node that is `shard0`.
const FIRST_SHARD: usize = 2;

/// Names each case as it starts, so that a failure's output shows which one it was.
macro_rules! cases {
    ($cluster:ident: $($case:path,)*) => {$(
        println!("case {}", stringify!($case));
        Box::pin($case(&$cluster)).await;
    )*};
}

#[tokio::test]
async fn the_promises_hold_on_a_sharded_cluster() {
    let _slot = heavy_slot().await;
    let cluster = Cluster::builder().sharded().start().await.unwrap();
    cases! { cluster:
        routers::a_transaction_commits_on_both_shards_or_on_neither,
        routers::a_commit_whose_replies_are_lost_is_not_run_again,
        routers::a_dropped_operation_that_reaches_its_shard_behind_the_kill_leaves_no_locks,
        receipts::a_receipt_on_another_shard_commits_with_the_work,
        receipts::a_collection_sharded_on_hashed_id_keeps_one_effect_for_each_key,
        routers::a_router_killed_before_the_commit_leaves_no_locks,
        routers::a_router_killed_mid_commit_is_replaced_by_the_other,
        routers::a_router_gone_silent_mid_commit_is_replaced_by_the_other,
        load_balanced::the_mode_is_refused_because_the_driver_mixes_up_replies,
    }
}

/// A new database whose collections live on `shard`, with the counter `a` at 0.
async fn database_on(client: &Client, shard: &str) -> Database {
    let db = client.database(&format!("test_{}", ObjectId::new()));
    let place = doc! { "enableSharding": db.name(), "primaryShard": shard };
    client.database("admin").run_command(place).await.unwrap();
    let zero = doc! { "_id": "a", "n": 0 };
    db.collection("counters").insert_one(zero).await.unwrap();
    db
}

async fn count(db: &Database) -> i32 {
    let counters = db.collection::<Document>("counters");
    let counter = counters.find_one(doc! { "_id": "a" });
    counter.await.unwrap().unwrap().get_i32("n").unwrap()
}

/// A counter on each shard. `shard0` is written first, so it coordinates the commit.
struct Pair([Database; 2]);

impl Pair {
    async fn new(client: &Client) -> Self {
        let first = database_on(client, "shard0").await;
        Self([first, database_on(client, "shard1").await])
    }

    async fn bump(&self, session: &mut ClientSession) -> Result<[i32; 2], MongoError> {
        let first = bump(&self.0[0], session).await?;
        Ok([first, bump(&self.0[1], session).await?])
    }

    /// Reads through a router that is known to work.
    async fn counts(&self, cluster: &Cluster, router: usize) -> [i32; 2] {
        let client = cluster.direct_client(router).await.unwrap();
        let [first, second] = self.0.each_ref().map(|db| client.database(db.name()));
        [count(&first).await, count(&second).await]
    }
}
