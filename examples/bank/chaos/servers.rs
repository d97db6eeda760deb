//! Starts the servers, and connects a strategy to them.

use std::{sync::Arc, time::Duration};

use mongo_txn::{
    Policy, Runner,
    testing::{self, Cluster, Proxy},
};
use mongodb::{
    Database,
    bson::doc,
    error::Error as MongoError,
    options::{ServerApi, ServerApiVersion},
};

use super::{Options, alarms::Alarms, books::index, calls::Strategy};
use crate::{error::CliError, settings::Settings};

pub async fn start(options: &Options) -> Result<Cluster, testing::Error> {
    let cluster = match options.sharded {
        true => Cluster::builder().sharded(),
        // A killed node replays all that came after its last checkpoint. With the defaults, that
        // can take minutes in a long run.
        false => Cluster::builder()
            .replica_set(3)
            .partitionable()
            .set_parameter("syncdelay", 10)
            .set_parameter("minSnapshotHistoryWindowInSeconds", 10),
    };
    // Under this load the servers would otherwise log nearly every transaction as slow.
    cluster.arg("--quiet").arg("--slowms=60000").start().await
}

/// Makes the collections that the checker reads.
pub async fn prepare(database: &Database, sharded: bool) -> Result<(), MongoError> {
    // So that most transfers commit on both shards.
    for collection in ["accounts", "ledger"].iter().filter(|_| sharded) {
        let name = format!("{}.{collection}", database.name());
        let shard = doc! { "shardCollection": name, "key": { "_id": "hashed" } };
        database
            .client()
            .database("admin")
            .run_command(shard)
            .await?;
    }
    for (collection, field) in [
        ("deliveries", "number"),
        ("deliveries", "arrival"),
        ("parcels", "number"),
    ] {
        index(&database.collection::<()>(collection), field).await?;
    }
    Ok(())
}

pub async fn connect(
    strategy: Strategy,
    proxy: &Proxy,
    alarms: Arc<Alarms>,
    settings: &Settings,
    options: &Options,
) -> Result<Runner, CliError> {
    // Short enough that some faults outlast it, which is when answers are hardest to give.
    let policy = Policy::interactive().to_builder();
    let policy = policy.deadline(Duration::from_secs(2));
    let policy = policy.attempt_limit(Duration::from_secs(1)).build();
    let runner = settings.connect_with(proxy.uri(), policy.map_err(CliError::usage)?, |client| {
        client.app_name = Some(strategy.name().to_owned());
        client.default_database = Some(strategy.name().to_owned());
        // The driver's default of 10 would hold callers up outside any transaction.
        client.max_pool_size = Some(200);
        if options.strict_api {
            let api = ServerApi::builder().version(ServerApiVersion::V1);
            client.server_api = Some(api.strict(true).build());
        }
        if options.monitor {
            mongo_txn::monitor(client);
        }
    });
    let runner = runner.await?;
    let mut builder = Runner::builder_from(runner.database(), runner.config().clone());
    if options.strict_api && options.sharded {
        // Only `killSessions` can free the locks of a transaction whose router is dead.
        builder = builder.cleanup_client(proxy.client().await);
    }
    builder.observer(alarms).build().map_err(CliError::usage)
}
