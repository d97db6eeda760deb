//! Frees the locks of a transaction that will not commit.
//!
//! This runs on its own task and holds the session to the end. The driver's pool is last in, first
//! out, so a session released sooner would take a kill into someone else's work.

use std::{pin::pin, time::Duration};

use futures_util::FutureExt;
use mongodb::{ClientSession, bson::doc};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use crate::{
    Phase, Warning,
    classify::{NO_SUCH_TRANSACTION, TRANSACTION_COMMITTED, classify, server_code},
};

/// How long a call waits for clean-up before leaving it to the background.
pub(super) const BRIEFLY: Duration = Duration::from_millis(250);

/// The first try at a command. A second, on another connection, still ends within a second.
pub(super) const FIRST_TRY: Duration = Duration::from_millis(400);

/// How long to keep trying to reach the server. After that its own lifetime limit frees the locks.
const ALLOWANCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Disposal {
    /// The server holds nothing for the transaction.
    Forget,
    Abort,
    /// For when an operation may still be running: an abort would wait behind it.
    Kill,
}

/// What the clean-up found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ended {
    Gone,
    /// The closure sent a commit as a plain command, of which the driver keeps no note.
    Committed,
}

/// Starts the clean-up. The receiver ends when the locks are free.
pub(super) fn start(session: Box<ClientSession>, disposal: Disposal) -> oneshot::Receiver<Ended> {
    let (freed, when_freed) = oneshot::channel();
    tokio::spawn(dispose(session, disposal, Some(freed)));
    when_freed
}

pub(super) async fn dispose(
    mut session: Box<ClientSession>,
    disposal: Disposal,
    freed: Option<oneshot::Sender<Ended>>,
) {
    let aborted = match disposal {
        Disposal::Forget => Some(Ended::Gone),
        Disposal::Abort => abort(&mut session).await,
        Disposal::Kill => None,
    };
    let (killed, aborted) = match aborted {
        Some(_) => (false, aborted),
        None => kill_or_abort(&mut session).await,
    };
    if aborted == Some(Ended::Committed) {
        tracing::warn!("{}", Warning::CommittedByClosure);
    }
    match aborted.or(killed.then_some(Ended::Gone)) {
        Some(ended) => drop(freed.map(|freed| freed.send(ended))),
        None => warn_of_locks(),
    }
    if killed {
        // A dropped operation can arrive after the kill, and open the transaction on its shard.
        sleep(BRIEFLY).await;
        kill(&session).await;
    }
    // One poll ends the transaction in the driver, which would otherwise send an abort of its own,
    // with no time limit, when the session is dropped.
    session.abort_transaction().into_future().now_or_never();
}

/// Whether a kill was acknowledged, and what an abort found if that was slow. A router passes each
/// kill to every member of every shard, so one silent member holds them all up.
async fn kill_or_abort(session: &mut ClientSession) -> (bool, Option<Ended>) {
    let mut killing = pin!(kill(session));
    match timeout(FIRST_TRY, &mut killing).await {
        Ok(true) => (true, None),
        Ok(false) => (false, abort(session).await),
        Err(_) => tokio::join!(killing, abort(session)),
    }
}

/// `None` if the transaction may still be open. The driver's own abort hides its errors, and waits
/// for a majority, which a transaction that never committed does not need.
async fn abort(session: &mut ClientSession) -> Option<Ended> {
    let admin = session.client().database("admin");
    let command = admin.run_command(doc! { "abortTransaction": 1, "writeConcern": { "w": 1 } });
    let reply = timeout(FIRST_TRY, command.session(session)).await.ok()?;
    match reply.map_err(|error| server_code(&error)) {
        Ok(_) | Err(Some(NO_SUCH_TRANSACTION)) => Some(Ended::Gone),
        Err(Some(TRANSACTION_COMMITTED)) => Some(Ended::Committed),
        Err(_) => None,
    }
}

/// Whether the server acknowledged the kill. That frees locks, but never proves an abort. The
/// caller must keep the session out of the pool until this ends.
pub(super) fn kill(session: &ClientSession) -> impl Future<Output = bool> + use<> {
    let admin = session.client().database("admin");
    let command = doc! { "killSessions": [session.id()] };
    async move {
        let (give_up, mut limit) = (Instant::now() + ALLOWANCE, FIRST_TRY);
        while Instant::now() < give_up {
            let next_try = give_up.min(Instant::now() + limit);
            match timeout_at(next_try, admin.run_command(command.clone())).await {
                Ok(Ok(_)) => return true,
                Ok(Err(error)) if classify(&error, Phase::Commit).is_none() => break,
                _ => sleep_until(next_try).await,
            }
            limit *= 2;
        }
        false
    }
}

pub(super) fn warn_of_locks() {
    tracing::warn!("could not end a transaction; the server's lifetime limit will free its locks");
}
