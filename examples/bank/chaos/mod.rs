//! Transfers on three nodes under a seeded schedule of faults, with every answer checked.
//!
//! The contenders run at the same time on the same replica set, so they meet the very same faults.

mod checker;
mod contender;
mod referee;
mod schedule;
mod verdict;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use clap::value_parser;
use mongo_txn::testing::{self, Backend, Cluster};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    args,
    output::Output,
    problem::{Exit, Problem},
    settings::Settings,
};
use contender::{Contender, Using};
use referee::Referee;
use verdict::{Column, Verdict};

/// The time within which the crate promises to free a finished call's locks.
const CLEAN_UP: Duration = Duration::from_secs(1);
/// The time without faults after each one. It is over `CLEAN_UP`, so that promise can be checked.
const CALM: Duration = Duration::from_millis(1100);
const LONGEST_CALM: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    /// Run for at least this long [default: 60, unless a count is given]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    seconds: Option<u32>,
    /// Run until the first contender has made at least this many transfers
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    transactions: Option<u32>,
    /// Run until at least this many faults have struck
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    faults: Option<u32>,
    /// Picks the transfers and the order and length of the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The contenders, separated by commas
    #[arg(long, value_delimiter = ',', num_args = 1.., ignore_case = true)]
    #[arg(default_value = "mongo-txn,driver,blind")]
    using: Vec<Using>,
    /// Callers per contender [default: 8; with --transactions, 32 for the first and 2 for the rest]
    #[arg(long, value_parser = value_parser!(u16).range(1..=100))]
    callers: Option<u16>,
    /// How late the machine's scheduling may make a call or its clean-up
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = args::duration)]
    allowance: Duration,
}

impl Options {
    /// With a count to reach, most of the machine goes to the contender that is counted.
    fn callers(&self, place: usize) -> u16 {
        self.callers.unwrap_or(match (self.transactions, place) {
            (None, _) => 8,
            (Some(_), 0) => 32,
            (Some(_), _) => 2,
        })
    }

    /// How many transfers should precede the next fault, to spread the faults over the whole run.
    fn transfers_due(&self, struck: u32) -> u64 {
        let (transfers, faults) = (self.transactions.unwrap_or(0), self.faults);
        let due = |faults| u64::from(transfers) * u64::from(struck) / u64::from(faults);
        faults.map_or(0, due).min(transfers.into())
    }

    /// The share of the furthest goal that has been reached.
    fn progress(&self, elapsed: Duration, transfers: u32, faults: u32) -> f64 {
        let counted = self.transactions.or(self.faults).is_some();
        let goals = [
            (
                elapsed.as_secs_f64(),
                self.seconds.or((!counted).then_some(60)),
            ),
            (transfers.into(), self.transactions),
            (faults.into(), self.faults),
        ];
        let share = |(done, goal): (f64, Option<u32>)| Some(done / f64::from(goal?));
        goals.into_iter().filter_map(share).fold(1.0, f64::min)
    }
}

struct Arena<'a> {
    options: &'a Options,
    cluster: Cluster,
    contenders: Vec<Arc<Contender>>,
    /// How many faults of each kind have struck.
    faults: RefCell<BTreeMap<&'static str, u32>>,
    /// How often work did not get going again between two faults.
    starved: Cell<u32>,
    started: Instant,
    out: Output,
}

pub async fn run(options: &Options, settings: &Settings, out: Output) -> Result<Exit, Problem> {
    out.note("Starting three nodes...");
    let cluster = start_cluster().await?;
    let mut referee = Referee::new(&cluster).await;
    let (over, mut contenders) = (watch::Sender::new(false), Vec::new());
    for &using in BTreeSet::from_iter(&options.using) {
        let contender = Contender::new(using, &cluster, settings, options.seed, over.subscribe());
        contenders.push(Arc::new(contender.await?));
    }
    let callers = Vec::from_iter(contenders.iter().enumerate().map(|(place, contender)| {
        JoinSet::from_iter((0..options.callers(place)).map(|_| contender.clone().keep_calling()))
    }));
    let arena = Arena {
        options,
        cluster,
        contenders,
        faults: RefCell::default(),
        starved: Cell::new(0),
        started: Instant::now(),
        out,
    };
    let mut worst_stall = Duration::ZERO;
    tokio::select! {
        struck = arena.strike(&mut referee) => struck?,
        never = arena.show_progress(&mut worst_stall) => match never {},
    }
    over.send_replace(true);
    let elapsed = arena.started.elapsed();

    out.note("Resolving doubts and checking the books...");
    let mut records = Vec::new();
    for callers in callers {
        records.push((callers.len(), callers.join_all().await.concat()));
    }
    sleep(CLEAN_UP.saturating_add(options.allowance)).await;
    referee.look_for_open(Duration::ZERO, "at the end").await?;
    referee.wait_for_service().await?;
    let mut columns = Vec::new();
    for (contender, (callers, records)) in arena.contenders.iter().zip(records) {
        let books = referee.books(contender.using).await?;
        columns.push(Column::new(
            contender,
            callers,
            &records,
            &books,
            options.allowance,
        ));
    }
    let verdict = Verdict {
        seed: options.seed,
        elapsed,
        faults: arena.faults.borrow().clone(),
        partitions: arena.has_partitions(),
        deadline: arena.contenders[0].deadline,
        allowance: options.allowance,
        worst_stall,
        starved: arena.starved.get(),
        columns,
    };
    Ok(verdict.announce(out))
}

/// Under this load the servers would otherwise log nearly every transaction as slow.
async fn start_cluster() -> Result<Cluster, testing::Error> {
    Cluster::builder()
        .replica_set(3)
        .partitionable()
        .arg("--quiet")
        .arg("--slowms=60000")
        .start()
        .await
}

impl Arena<'_> {
    /// Follows the schedule until every goal is reached, and leaves the set whole.
    async fn strike(&self, referee: &mut Referee) -> Result<(), Problem> {
        let proxies = Vec::from_iter(self.contenders.iter().map(|contender| &contender.proxy));
        let overdue = self.contenders[0].deadline + CLEAN_UP;
        let overdue = overdue.saturating_add(self.options.allowance);
        self.calm().await;
        for strike in schedule::strikes(self.options.seed, self.has_partitions()) {
            let at = self.started.elapsed();
            if strike.run(&self.cluster, &proxies).await? {
                let name = strike.kind.name();
                *self.faults.borrow_mut().entry(name).or_default() += 1;
            }
            referee.wait_for_service().await?;
            let (mended, transfers) = (self.started.elapsed() - at, self.contenders[0].orders());
            tracing::info!(
                transfers,
                "at {at:.1?}: {strike}, mended after {mended:.1?}"
            );
            self.calm().await;
            // Now, because the next failover would sweep the evidence away.
            let when = format!("after {strike} at {at:.1?}");
            referee.look_for_open(overdue, &when).await?;
            if self.progress().0 >= 1.0 {
                break;
            }
        }
        Ok(())
    }

    /// Lasts until work is flowing again, since a fault that finds nothing in flight tests nothing.
    async fn calm(&self) {
        let (first, since) = (&self.contenders[0], Instant::now());
        let enough = first.commits() + 2 * u32::from(self.options.callers(0));
        let due = self.options.transfers_due(self.progress().2);
        let is_ready = || first.commits() >= enough && u64::from(first.orders()) >= due;
        sleep(CALM).await;
        while !is_ready() && since.elapsed() < LONGEST_CALM {
            sleep(TICK).await;
        }
        let starved = first.commits() < enough;
        self.starved.set(self.starved.get() + u32::from(starved));
    }

    /// Also measures how late this process's timers fire, which explains a small overrun.
    async fn show_progress(&self, worst_stall: &mut Duration) -> Infallible {
        let bar = self.out.progress(1000);
        loop {
            let due = Instant::now() + TICK;
            sleep(TICK).await;
            *worst_stall = due.elapsed().max(*worst_stall);
            let (share, transfers, faults) = self.progress();
            bar.set_position((share * 1000.0) as u64);
            bar.set_message(format!("{transfers} transfers, {faults} faults"));
        }
    }

    fn progress(&self) -> (f64, u32, u32) {
        let (transfers, faults) = (
            self.contenders[0].orders(),
            self.faults.borrow().values().sum(),
        );
        let share = self
            .options
            .progress(self.started.elapsed(), transfers, faults);
        (share, transfers, faults)
    }

    fn has_partitions(&self) -> bool {
        self.cluster.backend() == Backend::Docker
    }
}
