//! A small bank that shows `mongo-txn` at work. `docs/cli.md` lists its commands.
//!
//! To learn the crate, start with `bank.rs`, which holds the transactions, and `teller.rs`, which
//! acts on their answers.

mod args;
mod bank;
mod calibrate;
mod chaos;
mod checkout;
mod demo;
mod load;
mod money;
mod output;
mod plan;
mod problem;
mod rivals;
mod sagas;
mod settings;
mod soak;
mod teller;
mod up;

use std::process::ExitCode;

use args::{Args, Command};
use output::Output;
use problem::{Exit, Problem};

#[tokio::main]
async fn main() -> ExitCode {
    let exit = match Args::read() {
        Ok(args) => {
            let out = Output::new(args.json, args.verbose);
            let ended = run(args, out).await;
            ended.unwrap_or_else(|problem| out.problem(&problem))
        }
        Err(problem) => Output::new(Args::mention_json(), 0).problem(&problem),
    };
    ExitCode::from(exit as u8)
}

async fn run(args: Args, out: Output) -> Result<Exit, Problem> {
    let settings = &args.settings;
    match args.command {
        Command::Demo => demo::run(settings, out).await,
        Command::Plan(options) => plan::run(&options, settings, out),
        Command::Calibrate(options) => calibrate::run(&options, settings, out).await,
        Command::Chaos(options) => chaos::run(&options, settings, out).await,
        Command::Soak(options) => soak::run(&options, settings, out).await,
        Command::Up(options) => up::run(options, out).await,
        Command::Checkout(options) => checkout::run(options, settings, out).await,
        Command::Sagas(request) => sagas::run(request, settings, out).await,
        Command::Teller(request) => teller::run(request, settings, out).await,
    }
}
