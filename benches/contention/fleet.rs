//! Runs a workload in several real processes, each a copy of this program.

use std::{env, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use mongodb::Client;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
};

use crate::{
    DATABASE,
    load::{self, Contender, Tally},
    workload::WORKLOADS,
};

const ORDERS: &str = "CONTENTION_FLEET_ORDERS";

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub uri: String,
    pub workload: String,
    pub contender: Contender,
    pub length: Duration,
}

pub async fn run(orders: &Orders, processes: u32) -> Result<Vec<Tally>> {
    let mut members = Vec::new();
    for _ in 0..processes {
        let mut member = Command::new(env::current_exe()?)
            .env(ORDERS, serde_json::to_string(orders)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(member.stdout.take().context("no pipe")?).lines();
        lines.next_line().await?.context("a member did not start")?;
        members.push((member, lines));
    }
    // Closing their input is the starting signal.
    for (member, _) in &mut members {
        member.stdin.take();
    }
    let mut total = Tally::default();
    for (mut member, mut lines) in members {
        let line = lines.next_line().await?.context("a member failed")?;
        for tally in serde_json::from_str::<Vec<Tally>>(&line)? {
            total.add(tally);
        }
        member.wait().await?;
    }
    Ok(vec![total])
}

/// Does a member's work and returns true, if this process is one.
pub async fn serve_if_member() -> Result<bool> {
    let Ok(orders) = env::var(ORDERS) else {
        return Ok(false);
    };
    let orders: Orders = serde_json::from_str(&orders)?;
    let workload = WORKLOADS.iter().find(|w| w.name == orders.workload);
    let workload = workload.context("unknown workload")?;
    let db = Client::with_uri_str(&orders.uri).await?.database(DATABASE);
    crate::open_connections(&db).await?;
    println!("ready");
    tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
    let tallies = load::run(&db, workload, orders.contender, orders.length, 0).await?;
    println!("{}", serde_json::to_string(&tallies)?);
    db.client().clone().shutdown().await;
    Ok(true)
}
