//! Calls against real servers that misbehave.
//!
//! A test checks the answer, what the database holds and how often the closure ran.

mod categories;
mod cleanup;
mod clock;
mod closures;
mod commits;
mod deployments;
mod failover;
mod hooks;
mod limits;
mod logs;
mod overload;
mod proofs;
mod reports;
mod rig;
mod user_errors;
mod wire;
