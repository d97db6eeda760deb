//! The errors of a call, of a body and of an outside action.

use std::{error::Error as StdError, fmt, iter};

use mongodb::error::Error as MongoError;

use super::limits::clip;
use crate::{Error, TxnError, server_code};

type BoxError = Box<dyn StdError + Send + Sync>;

/// A call could not give a report. **This does not mean that the saga failed**: one that has started
/// keeps its state, and can be resumed.
///
/// Its text holds names of steps, but no ids, inputs or results.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}; {}", .kind.remedy())]
pub struct SagaError {
    kind: SagaErrorKind,
    detail: String,
}

/// The cause of a [`SagaError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SagaErrorKind {
    /// An argument or a setting is out of bounds.
    Invalid,
    /// The id belongs to a saga with another name or input.
    IdReused,
    /// No saga has the id.
    NotFound,
    /// The code does not match what the saga has stored.
    Mismatch,
    /// Another worker has taken the saga over.
    LeaseLost,
    /// The saga's status does not allow the request.
    WrongStatus,
    /// A stored document is damaged, or is in a newer format.
    Unreadable,
    /// The saga's state could not be read or written, or a write is unconfirmed.
    Unavailable,
    /// The body panicked during [`recover`](super::Sagas::recover). Other calls pass a panic on.
    Panicked,
}

impl SagaErrorKind {
    pub(super) fn because(self, detail: impl fmt::Display) -> SagaError {
        let detail = detail.to_string();
        SagaError { kind: self, detail }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Invalid => "correct it and call again",
            Self::IdReused => "use a new id for each distinct request",
            Self::NotFound => "check the id, and that the saga has not expired",
            Self::Mismatch => {
                "resume it with the code that started it, and give changed code a new saga name"
            }
            Self::LeaseLost => "run the same id again to get its report",
            Self::WrongStatus => "look at the saga first",
            Self::Unreadable => "upgrade mongo-txn in this process, or inspect the document",
            Self::Unavailable => "the same call is safe to make again",
            Self::Panicked => "correct the code, or resolve the saga",
        }
    }
}

impl SagaError {
    /// What went wrong.
    pub fn kind(&self) -> SagaErrorKind {
        self.kind
    }

    pub(super) fn lease_lost() -> Self {
        SagaErrorKind::LeaseLost.because("this worker no longer holds the saga")
    }

    pub(super) fn not_found() -> Self {
        SagaErrorKind::NotFound.because("no saga has this id")
    }

    pub(super) fn without_cancellation(self) -> Self {
        let lost = "the cancellation was not stored, so the saga may still succeed";
        self.kind.because(format_args!("{lost}: {}", self.detail))
    }

    /// The driver's text can quote documents, so only its code is kept.
    pub(super) fn driver(error: &MongoError) -> Self {
        SagaErrorKind::Unavailable.because(match server_code(error) {
            Some(code) => format!("the sagas' collections gave server error {code}"),
            None => "the driver could not use the sagas' collections".to_owned(),
        })
    }
}

/// Ends a saga's body early. Pass on the one that a step returns.
///
/// Any error or text converts into it, so `?` and `Err("sold out".into())` work in a body. The saga
/// is then compensated, with that text as its cause.
#[derive(Debug)]
pub struct Stop(pub(super) String);

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl<E: Into<BoxError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self(describe(error.into()))
    }
}

/// Why an attempt at an outside action gave no result.
///
/// `?` converts any error into [`unknown`](Self::unknown), which is the only safe guess.
#[derive(Debug)]
pub struct ActionError {
    pub(super) verdict: Verdict,
    pub(super) message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Refused,
    Unavailable,
    Unknown,
}

impl ActionError {
    /// This attempt had no effect, and trying again cannot help: a declined card.
    pub fn refused(why: impl fmt::Display) -> Self {
        Self::new(Verdict::Refused, why)
    }

    /// This attempt had no effect, and a later one may work: a refused connection.
    pub fn unavailable(why: impl fmt::Display) -> Self {
        Self::new(Verdict::Unavailable, why)
    }

    /// This attempt may have had its effect: a lost reply. It is retried under the same key.
    pub fn unknown(why: impl fmt::Display) -> Self {
        Self::new(Verdict::Unknown, why)
    }

    fn new(verdict: Verdict, why: impl fmt::Display) -> Self {
        let message = clip(why);
        Self { verdict, message }
    }
}

impl fmt::Display for ActionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: Into<BoxError>> From<E> for ActionError {
    fn from(error: E) -> Self {
        Self::unknown(describe(error.into()))
    }
}

fn describe(error: BoxError) -> String {
    let outermost: &(dyn StdError + 'static) = &*error;
    let chain = iter::successors(Some(outermost), |&error| error.source());
    clip(Vec::from_iter(chain.take(8).map(ToString::to_string)).join(": "))
}

/// Why one of a saga's transactions aborts.
pub(super) enum Abort {
    Driver(MongoError),
    Saga(SagaError),
    /// The step fails, unless the driver's error inside it calls for a retry.
    Step(String, Option<MongoError>),
}

impl Abort {
    pub fn step(error: impl TxnError + fmt::Display) -> Self {
        Self::Step(clip(&error), error.mongo_error().cloned())
    }
}

impl TxnError for Abort {
    fn mongo_error(&self) -> Option<&MongoError> {
        match self {
            Self::Driver(error) => Some(error),
            Self::Step(_, error) => error.as_ref(),
            Self::Saga(_) => None,
        }
    }
}

impl From<MongoError> for Abort {
    fn from(error: MongoError) -> Self {
        Self::Driver(error)
    }
}

impl From<SagaError> for Abort {
    fn from(error: SagaError) -> Self {
        Self::Saga(error)
    }
}

impl From<Error<Abort>> for SagaError {
    fn from(error: Error<Abort>) -> Self {
        let unavailable = SagaErrorKind::Unavailable;
        match error {
            Error::Rejected(Abort::Saga(error)) => error,
            Error::Rejected(Abort::Driver(error)) => Self::driver(&error),
            Error::Rejected(Abort::Step(..)) => unavailable.because("a step was not recorded"),
            Error::Failed(failure) => unavailable.because(failure),
            Error::Unknown(doubt) => unavailable.because(doubt),
        }
    }
}
