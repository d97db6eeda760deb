//! Sorts a driver error into a category. The whole mapping is the table in this file.

use std::{error::Error as _, fmt, iter};

use mongodb::error::{
    Error as MongoError, ErrorKind, SYSTEM_OVERLOADED_ERROR, TRANSIENT_TRANSACTION_ERROR,
    WriteFailure,
};
use serde::Serialize;

use crate::error::Reason;

pub(crate) const WRITE_CONFLICT: i32 = 112;
pub(crate) const NO_SUCH_TRANSACTION: i32 = 251;
pub(crate) const TRANSACTION_COMMITTED: i32 = 256;
pub(crate) const LIFETIME_EXCEEDED: i32 = 290;
pub(crate) const RATE_LIMITED: i32 = 462;
pub(crate) const DUPLICATE_KEY: i32 = 11000;

/// A kind of error that another attempt may get past. Each has its own
/// [`Backoff`](crate::Backoff) and its own count of retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Category {
    /// A broken connection, a failover, no reachable server, or an attempt that timed out.
    Network,
    /// A lock timeout, a prepared transaction in the way, or a catalog, snapshot or routing change.
    Lock,
    /// Another transaction wrote the same document or unique key.
    WriteConflict,
    /// The server is overloaded, or short of memory, cache or disk.
    ServerResource,
    /// The server ended the transaction and gave no more specific cause.
    Aborted,
}

impl Category {
    pub(crate) const ALL: [Self; 5] = [
        Self::Network,
        Self::Lock,
        Self::WriteConflict,
        Self::ServerResource,
        Self::Aborted,
    ];

    /// The name used in config files, logs and metrics, such as `write_conflict`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Network => "network",
            Self::Lock => "lock",
            Self::WriteConflict => "write_conflict",
            Self::ServerResource => "server_resource",
            Self::Aborted => "aborted",
        }
    }
}

impl fmt::Display for Category {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// How far an attempt had come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Finding a server and opening the transaction.
    Start,
    /// Claiming the idempotency key, or reading or writing its receipt.
    Receipt,
    /// Running the closure.
    Work,
    /// Committing, or finding out what became of the commit.
    Commit,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Start => "start",
            Self::Receipt => "receipt",
            Self::Work => "work",
            Self::Commit => "commit",
        })
    }
}

const CODES: [(Category, &[i32]); 5] = [
    (
        Category::Network,
        &[
            6, 7, 89, 91, 133, 134, 189, 202, 262, 384, 9001, 10058, 10107, 11600, 11602, 13435,
            13436,
        ],
    ),
    (
        Category::Lock,
        &[24, 46, 63, 150, 239, 246, 249, 250, 267, 272, 13388],
    ),
    (Category::WriteConflict, &[WRITE_CONFLICT]),
    (
        Category::ServerResource,
        &[146, 261, 365, 433, RATE_LIMITED, 14031, 16500],
    ),
    (
        Category::Aborted,
        &[NO_SUCH_TRANSACTION, LIFETIME_EXCEEDED, 11601],
    ),
];

/// Outside the closure, these mean that one of this crate's own commands was cut short. Inside it,
/// a time limit is the user's own and is meant to end the work.
const CUT_SHORT: [i32; 3] = [50, 64, 11601];

/// The server reports cache pressure as a write conflict; only the text differs.
const CACHE_PRESSURE: [&str; 2] = ["oldest pinned transaction ID", "cache overflow"];

/// The category of `error`, or `None` if another attempt would fail the same way.
///
/// For [`Phase::Commit`] the category says how to retry *once the commit is known to have failed*.
/// It does not say that the commit failed: most commit errors also occur when it succeeded.
///
/// # Example
///
/// ```
/// use mongo_txn::{Category, Phase, classify};
///
/// let reset = mongodb::error::Error::from(std::io::ErrorKind::ConnectionReset);
/// assert_eq!(classify(&reset, Phase::Work), Some(Category::Network));
/// ```
pub fn classify(error: &MongoError, phase: Phase) -> Option<Category> {
    // The driver also labels a refused connection as overload, so these come before labels.
    if chain(error).any(is_connectivity) {
        return Some(Category::Network);
    }
    if error.contains_label(SYSTEM_OVERLOADED_ERROR) {
        return Some(Category::ServerResource);
    }
    server_errors(error)
        .find_map(|reply| category_of(&reply, phase))
        .or_else(|| {
            let transient = error.contains_label(TRANSIENT_TRANSACTION_ERROR);
            transient.then_some(Category::Aborted)
        })
}

/// The server's numeric code in `error`, whichever of the driver's error shapes carries it.
pub fn server_code(error: &MongoError) -> Option<i32> {
    server_errors(error).next().map(|reply| reply.code)
}

fn category_of(reply: &ServerError<'_>, phase: Phase) -> Option<Category> {
    if reply.code == WRITE_CONFLICT && CACHE_PRESSURE.iter().any(|text| reply.text.contains(text)) {
        return Some(Category::ServerResource);
    }
    if phase != Phase::Work && CUT_SHORT.contains(&reply.code) {
        return Some(Category::Network);
    }
    let row = CODES.iter().find(|(_, codes)| codes.contains(&reply.code));
    row.map(|(category, _)| *category)
}

/// The reason, if `error` is about the deployment and not about the request.
pub(crate) fn deployment_fault(error: &MongoError) -> Option<Reason> {
    let by_kind = chain(error).find_map(|error| match &*error.kind {
        ErrorKind::Authentication { .. } => Some(Reason::Unauthorized),
        ErrorKind::SessionsNotSupported => Some(Reason::NotReplicaSet),
        ErrorKind::IncompatibleServer { .. }
        | ErrorKind::InvalidTlsConfig { .. }
        | ErrorKind::Shutdown => Some(Reason::PermanentError),
        _ => None,
    });
    by_kind.or_else(|| {
        server_errors(error).find_map(|reply| match reply.code {
            13 | 18 => Some(Reason::Unauthorized),
            257 | 388 => Some(Reason::TooLarge),
            // The first text is the server's; the driver replaces it with the second.
            20 if ["Transaction numbers", "retryable writes"]
                .iter()
                .any(|text| reply.text.contains(text)) =>
            {
                Some(Reason::NotReplicaSet)
            }
            _ => None,
        })
    })
}

/// Whether the server said that it has no such transaction, with no write concern error attached.
pub(crate) fn denies_transaction(error: &MongoError) -> bool {
    // The driver drops a write concern error that comes with a command error; the raw reply has it.
    let replicated = error
        .server_response()
        .is_some_and(|reply| matches!(reply.get("writeConcernError"), Ok(None)));
    matches!(&*error.kind, ErrorKind::Command(reply) if reply.code == NO_SUCH_TRANSACTION)
        && error.labels().contains(TRANSIENT_TRANSACTION_ERROR)
        && replicated
}

/// Whether `error` is the driver giving up on reaching a server in time.
pub(crate) fn is_connect_timeout(error: &MongoError) -> bool {
    match &*error.kind {
        ErrorKind::ServerSelection { .. } => true,
        ErrorKind::Io(io) => io.kind() == std::io::ErrorKind::TimedOut,
        _ => false,
    }
}

fn is_connectivity(error: &MongoError) -> bool {
    matches!(
        *error.kind,
        ErrorKind::Io(_)
            | ErrorKind::ConnectionPoolCleared { .. }
            | ErrorKind::ServerSelection { .. }
            | ErrorKind::DnsResolve { .. }
    ) || is_unreached(error)
}

/// The driver says that a deployment has no transactions when its first contact with it has failed.
/// A standalone server gets past that test, and answers with code 20.
pub(crate) fn is_unreached(error: &MongoError) -> bool {
    let ErrorKind::Transaction { message, .. } = &*error.kind else {
        return false;
    };
    message.contains("by this deployment")
}

pub(crate) struct ServerError<'a> {
    pub code: i32,
    pub name: &'a str,
    /// May quote document values: never log it.
    text: &'a str,
}

pub(crate) fn server_errors(error: &MongoError) -> impl Iterator<Item = ServerError<'_>> {
    macro_rules! view {
        ($error:ident) => {
            view!($error, &$error.code_name)
        };
        ($error:ident, $name:expr) => {
            ServerError {
                code: $error.code,
                name: $name,
                text: &$error.message,
            }
        };
    }
    chain(error).flat_map(|error| match &*error.kind {
        ErrorKind::Command(e) => vec![view!(e)],
        ErrorKind::Write(WriteFailure::WriteConcernError(e)) => vec![view!(e)],
        ErrorKind::Write(WriteFailure::WriteError(e)) => vec![view!(e, name(&e.code_name))],
        ErrorKind::InsertMany(many) => {
            let writes = many.write_errors.iter().flatten();
            let concerns = many.write_concern_error.iter().map(|e| view!(e));
            let writes = writes.map(|e| view!(e, name(&e.code_name)));
            writes.chain(concerns).collect()
        }
        ErrorKind::BulkWrite(bulk) => {
            let mut writes: Vec<_> = bulk.write_errors.iter().collect();
            writes.sort_by_key(|(index, _)| **index);
            let concerns = bulk.write_concern_errors.iter().map(|e| view!(e));
            let writes = writes.into_iter();
            let writes = writes.map(|(_, e)| view!(e, name(&e.code_name)));
            writes.chain(concerns).collect()
        }
        _ => Vec::new(),
    })
}

fn name(code_name: &Option<String>) -> &str {
    code_name.as_deref().unwrap_or_default()
}

/// `error` and the driver errors that it wraps.
fn chain(error: &MongoError) -> impl Iterator<Item = &MongoError> {
    iter::successors(Some(error), |&error| as_mongo_error(error.source()?))
}

pub(crate) fn as_mongo_error<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a MongoError> {
    let boxed = || error.downcast_ref::<Box<MongoError>>().map(Box::as_ref);
    error.downcast_ref().or_else(boxed)
}

#[cfg(test)]
mod tests;
