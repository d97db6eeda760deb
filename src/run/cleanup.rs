//! Frees the locks of a transaction that will not commit.
//!
//! This runs on its own task and holds the session to the end. The driver's pool is last in, first
//! out, so a session released sooner would take a kill into someone else's work.

use std::time::Duration;

use futures_util::FutureExt;
use mongodb::{ClientSession, bson::doc};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::standing::Mark;
use crate::{
    Phase,
    classify::{NO_SUCH_TRANSACTION, classify, server_code},
};

/// How long a call waits for clean-up before leaving it to the background.
pub(super) const BRIEFLY: Duration = Duration::from_millis(250);

/// The first try at a command. A second, on another connection, still ends within a second.
const FIRST_TRY: Duration = Duration::from_millis(400);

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

/// Starts the clean-up. The receiver ends when the locks are free.
pub(super) fn start(session: ClientSession, disposal: Disposal) -> oneshot::Receiver<()> {
    let (freed, when_freed) = oneshot::channel();
    tokio::spawn(dispose(session, disposal, Some(freed)));
    when_freed
}

pub(super) async fn dispose(
    mut session: ClientSession,
    disposal: Disposal,
    freed: Option<oneshot::Sender<()>>,
) {
    let ended = match disposal {
        Disposal::Forget => true,
        Disposal::Abort => abort(&mut session).await,
        Disposal::Kill => false,
    };
    if !ended {
        if !kill(&session).await {
            abort(&mut session).await;
        } else if Mark::of(&session).may_be_starting() {
            drop(freed);
            // A dropped first operation can reach the server after the kill, and take locks.
            sleep(BRIEFLY).await;
            kill(&session).await;
        }
    }
    // One poll ends the transaction in the driver, which would otherwise send an abort of its own,
    // with no time limit, when the session is dropped.
    session.abort_transaction().into_future().now_or_never();
}

/// Whether the transaction is gone. The driver's own abort hides its errors, and waits for a
/// majority, which a transaction that never committed does not need.
async fn abort(session: &mut ClientSession) -> bool {
    let admin = session.client().database("admin");
    let command = admin.run_command(doc! { "abortTransaction": 1, "writeConcern": { "w": 1 } });
    match timeout(FIRST_TRY, command.session(session)).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => server_code(&error) == Some(NO_SUCH_TRANSACTION),
        Err(_) => false,
    }
}

/// Whether the server acknowledged the kill. That frees locks, but never proves an abort.
pub(super) async fn kill(session: &ClientSession) -> bool {
    let admin = session.client().database("admin");
    let (give_up, mut limit) = (Instant::now() + ALLOWANCE, FIRST_TRY);
    while Instant::now() < give_up {
        let next_try = give_up.min(Instant::now() + limit);
        let command = admin.run_command(doc! { "killSessions": [session.id()] });
        match tokio::time::timeout_at(next_try, command).await {
            Ok(Ok(_)) => return true,
            Ok(Err(error)) if classify(&error, Phase::Commit).is_none() => break,
            _ => sleep_until(next_try).await,
        }
        limit *= 2;
    }
    tracing::warn!("could not end a transaction; the server's lifetime limit will free its locks");
    false
}
