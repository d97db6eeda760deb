//! What the decider is told, and what it answers.

use std::time::Duration;

use crate::{Category, Reason};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Event {
    /// Pause, health check and queue are all behind the call.
    Ready,
    /// The closure returned a value and the transaction is still open.
    WorkDone,
    /// The attempt, or the wait before it, ended and no commit was sent.
    Failed(Fault),
    /// The key has another attempt's receipt, confirmed by a majority.
    ReceiptFound,
    /// A commit went out without the decider asking for it, as when the closure sends one.
    CommitSentElsewhere { has_value: bool },
    /// The closure ended the transaction in a way that the session cannot be asked about.
    Untraceable,
    /// The result of a [`Step::Ask`], with its error if it had one.
    Answer(Evidence, Option<Fault>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Transient {
        category: Category,
        /// The delay that the server asked for.
        hint: Option<Duration>,
        strain: Strain,
    },
    /// Another transaction holds the idempotency key.
    KeyBusy,
    /// A test asked for the closure to be run again.
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    Rehearsal,
    /// The closure's own error.
    Rejected,
    Fatal(Reason),
}

/// Whether a retry would add to an overload, and so draws on the retry budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Strain {
    None,
    IfRepeated,
    Overload,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Evidence {
    /// The commit was acknowledged, or a majority has this attempt's receipt.
    Committed,
    /// The server has no such transaction, and reported no write concern error.
    Denied {
        /// The question carried a majority write concern.
        majority: bool,
        /// The time since the commit was first sent.
        age: Duration,
    },
    /// A majority has another attempt's receipt, so this one can never commit.
    OtherReceipt,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Pause, then wait for the server's health and a turn in the queue.
    Wait {
        pause: Duration,
        category: Option<Category>,
    },
    Attempt {
        until: Duration,
    },
    Ask {
        ask: Ask,
        at: Duration,
        until: Duration,
    },
    Finish(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ask {
    /// Send the commit for the first time.
    Commit,
    /// Send it again, with a majority write concern.
    Again,
    /// Look for the receipt.
    Receipt,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Committed,
    /// The answer is in another attempt's receipt.
    Replay,
    Rejected,
    Failed(Reason),
    /// This call committed nothing, for this reason, but an earlier one with its key may have.
    Unclaimed(Reason),
    Unknown(Reason),
}
