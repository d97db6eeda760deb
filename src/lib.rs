//! MongoDB transactions that retry where it is safe and say truthfully what happened.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod classify;
mod codec;
mod decide;
mod error;
mod observe;
mod policy;
mod queue;
mod receipt;
mod run;
mod runner;
#[cfg(feature = "testing")]
pub mod testing;
mod txn;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use classify::{Category, Phase, classify, server_code};
pub use error::{Error, Failure, InDoubt, Reason, ReceiptError, Resolution, TxnError};
pub use observe::{
    AttemptReport, CommitTime, Latency, Observer, Outcome, Report, TooFewSamples, Warning,
};
pub use policy::{
    Backoff, Config, ConfigError, Ledger, LedgerEntry, LedgerItem, Limit, Policy, PolicyBuilder,
};
pub use receipt::{KeyStatus, Receipt, Settlement};
pub use runner::{KeyedTransaction, Runner, RunnerBuilder, Transaction, with_retry};
pub use txn::Txn;

/// No user code runs under this crate's mutexes, so a poisoned one still holds sound data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
