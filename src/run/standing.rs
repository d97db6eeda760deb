//! Finds out what a closure did to its transaction.
//!
//! The driver keeps a session's transaction state private, and its public calls cannot tell one
//! transaction from the next that a closure started. Its `Debug` text can, so that is read first.
//! Should a later driver change the text, a coarser test through public calls takes over.

use futures_util::FutureExt;
use mongodb::ClientSession;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    Open,
    /// Open, and no command has been sent since the mark.
    Unused,
    /// Open, but a connection broke under one of its operations.
    Broken,
    /// The first operation was sent and dropped. The driver thinks that nothing has begun.
    FirstOperationDropped,
    Aborted,
    CommitSent,
    /// Ended, and the session has moved on.
    Untraceable,
}

/// A session's state at one moment.
pub(crate) struct Mark(String);

impl Mark {
    pub fn of(session: &ClientSession) -> Self {
        use std::fmt::Write;
        let mut text = String::with_capacity(1536);
        let _ = write!(text, "{session:?}");
        Self(text)
    }

    /// Whether a connection has broken under one of the session's commands.
    pub fn is_broken(&self) -> bool {
        self.fields().is_some_and(|now| now.dirty)
    }

    /// Whether the session has certainly sent nothing since this mark.
    pub fn nothing_sent_since(&self, session: &ClientSession) -> bool {
        let now = Self::of(session);
        let both = self.fields().zip(now.fields());
        both.is_some_and(|(then, now)| (then.id, then.last_use) == (now.id, now.last_use))
    }

    /// What became of the transaction that was open at this mark.
    pub fn standing(&self, session: &mut ClientSession) -> Standing {
        let now = Self::of(session);
        let (Some(then), Some(now)) = (self.fields(), now.fields()) else {
            return by_public_calls(session);
        };
        if (then.id, then.number) != (now.id, now.number) {
            return Standing::Untraceable;
        }
        match now.state {
            "Aborted" => Standing::Aborted,
            _ if now.commit_was_empty && then.last_use != now.last_use => {
                Standing::FirstOperationDropped
            }
            "Committed" => Standing::CommitSent,
            "None" => Standing::Untraceable,
            _ if then.last_use == now.last_use => Standing::Unused,
            "Starting" => Standing::FirstOperationDropped,
            _ if now.dirty => Standing::Broken,
            _ => Standing::Open,
        }
    }

    fn fields(&self) -> Option<Fields<'_>> {
        let (_, rest) = self.0.split_once("ServerSession { id: ")?;
        let (id, rest) = rest.split_once(", last_use: ")?;
        let (last_use, rest) = rest.split_once(", dirty: ")?;
        let (dirty, rest) = rest.split_once(", txn_number: ")?;
        let (number, rest) = rest.split_once([' ', ','])?;
        let (_, rest) = rest.split_once("Transaction { state: ")?;
        let (state, rest) = rest.split_once([' ', ','])?;
        let known = ["None", "Starting", "InProgress", "Committed", "Aborted"];
        known.contains(&state).then(|| Fields {
            id,
            last_use,
            dirty: dirty == "true",
            number,
            state,
            commit_was_empty: rest.starts_with("{ data_committed: false"),
        })
    }
}

struct Fields<'a> {
    id: &'a str,
    last_use: &'a str,
    dirty: bool,
    number: &'a str,
    state: &'a str,
    /// The driver thought that nothing had begun, and sent no commit.
    commit_was_empty: bool,
}

fn by_public_calls(session: &mut ClientSession) -> Standing {
    // This fails at once, with no round trip, while a transaction is open.
    match session.start_transaction().into_future().now_or_never() {
        Some(Err(_)) if session.operation_time().is_none() => Standing::Unused,
        Some(Err(_)) => Standing::Open,
        _ => Standing::Untraceable,
    }
}
