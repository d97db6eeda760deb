//! What the place of the receipts costs on a sharded cluster, when the work is all on one shard.

mod common;

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use mongo_txn::{
    Runner, Txn,
    testing::{Backend, Cluster},
};
use mongodb::{Client, bson::doc};

use common::{Accounts, Rounds, quantile};

const TASKS: u32 = 16;
const ROUNDS: usize = 3;
const LENGTH: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> Result<()> {
    let cluster = Cluster::builder().sharded().backend(Backend::Process);
    let cluster = cluster.start().await?;
    let client = cluster.client().await;
    let same = runner_on(&client, "same", "shard0").await?;
    let other = runner_on(&client, "other", "shard1").await?;
    let hashed = runner_on(&client, "hashed", "shard0").await?;
    let shard = doc! { "shardCollection": "hashed.txn_receipts", "key": { "_id": "hashed" } };
    client.database("admin").run_command(shard).await?;
    let accounts = Accounts::of(same.database());

    let cases = [
        ("no key", &same, false),
        ("on the shard of the work", &same, true),
        ("on another shard", &other, true),
        ("sharded on hashed `_id`, two shards", &hashed, true),
    ];
    let mut figures = vec![Vec::new(); cases.len()];
    for round in 0..ROUNDS {
        for turn in 0..cases.len() {
            let index = (round + turn) % cases.len();
            let (_, runner, keyed) = cases[index];
            runner.prepare_receipts().await?;
            let (alone, _) = measure(runner, keyed, &accounts, 1).await?;
            let (_, rate) = measure(runner, keyed, &accounts, TASKS).await?;
            let mean = alone.iter().sum::<f64>() / alone.len() as f64;
            figures[index].push([mean, quantile(alone, 0.95), rate]);
        }
    }

    println!("| receipts | one task: mean ms | one task: p95 ms | {TASKS} tasks: calls/s |");
    println!("|---|--:|--:|--:|");
    for ((label, ..), rounds) in cases.iter().zip(&figures) {
        let [mean, p95, rate] = [0, 1, 2].map(|at| Rounds::of(rounds.iter().map(|row| row[at])));
        println!("| {label} | {mean:.1} | {p95:.1} | {rate} |");
    }
    Ok(())
}

async fn runner_on(client: &Client, database: &str, shard: &str) -> Result<Runner> {
    let place = doc! { "enableSharding": database, "primaryShard": shard };
    client.database("admin").run_command(place).await?;
    Ok(Runner::new(&client.database(database)))
}

/// The milliseconds that each call took, and the calls per second.
async fn measure(
    runner: &Runner,
    keyed: bool,
    accounts: &Accounts,
    tasks: u32,
) -> Result<(Vec<f64>, f64)> {
    accounts.reset(2 * tasks).await?;
    let start = Instant::now();
    let task = async |task| {
        let (pair, mut took) = ([2 * task, 2 * task + 1], Vec::new());
        let work = async |txn: &mut Txn| {
            let transfer = accounts.transfer(txn, pair, Duration::ZERO);
            transfer.await.map(|()| pair)
        };
        while start.elapsed() < LENGTH {
            let (call, began) = (runner.transaction("transfer"), Instant::now());
            if keyed {
                let key = format!("{:032x}", fastrand::u128(..));
                call.key(key, &pair).run(work).await?;
            } else {
                call.run(work).await?;
            }
            took.push(began.elapsed().as_secs_f64() * 1000.0);
        }
        anyhow::Ok(took)
    };
    let took = try_join_all((0..tasks).map(task)).await?.concat();
    let rate = took.len() as f64 / start.elapsed().as_secs_f64();
    accounts.check_books(took.len()).await?;
    Ok((took, rate))
}
