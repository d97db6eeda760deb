//! Finds out what a closure did to its transaction.
//!
//! The driver keeps a session's transaction state private, and its public calls cannot tell one
//! transaction from the next that a closure started. Its `Debug` text can, so that is read first.
//! Should a later driver change the text, a coarser test through public calls takes over.

use std::fmt::{self, Write};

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

/// A session at one moment.
pub(crate) struct Mark(Text);

impl Mark {
    pub fn of(session: &ClientSession) -> Self {
        Self(Text::of(session, "client"))
    }

    /// Whether a connection has broken under one of the session's commands.
    pub fn is_broken(&self) -> bool {
        self.0.usage().is_some_and(|(now, _)| now.dirty)
    }

    /// Whether the session has certainly sent nothing since this mark.
    pub fn nothing_sent_since(&self, session: &ClientSession) -> bool {
        let now = Self::of(session);
        let both = self.0.usage().zip(now.0.usage());
        both.is_some_and(|((then, _), (now, _))| then == now)
    }

    /// What became of the transaction that was open at this mark.
    pub fn standing(&self, session: &mut ClientSession) -> Standing {
        let read = self.standing_in(&Text::of(session, "InProgress"));
        read.unwrap_or_else(|| by_public_calls(session))
    }

    fn standing_in(&self, text: &Text) -> Option<Standing> {
        let ((then, _), (now, rest)) = (self.0.usage()?, text.usage()?);
        let (_, state) = rest.split_once("Transaction { state: ")?;
        let used = then.last_use != now.last_use;
        Some(match state.split([' ', ',']).next()? {
            _ if (then.id, then.number) != (now.id, now.number) => Standing::Untraceable,
            "None" => Standing::Untraceable,
            "Aborted" => Standing::Aborted,
            // The driver thought that nothing had begun, and sent no commit.
            "Committed" if used && state.starts_with("Committed { data_committed: false") => {
                Standing::FirstOperationDropped
            }
            "Committed" => Standing::CommitSent,
            "Starting" | "InProgress" if !used => Standing::Unused,
            "Starting" => Standing::FirstOperationDropped,
            "InProgress" if now.dirty => Standing::Broken,
            "InProgress" => Standing::Open,
            _ => return None,
        })
    }
}

/// The start of a session's `Debug` text. Every attempt reads it twice, so the rest is not made.
struct Text {
    start: String,
    last_word: &'static str,
}

#[derive(PartialEq)]
struct Usage<'a> {
    id: &'a str,
    last_use: &'a str,
    dirty: bool,
    number: &'a str,
}

impl Text {
    fn of(session: &ClientSession, last_word: &'static str) -> Self {
        let start = String::with_capacity(1024);
        let mut text = Self { start, last_word };
        let _ = write!(text, "{session:?}");
        text
    }

    /// What the driver notes of the session's use, and the text after that.
    fn usage(&self) -> Option<(Usage<'_>, &str)> {
        let (_, rest) = self.start.split_once("ServerSession { id: ")?;
        let (id, rest) = rest.split_once(", last_use: ")?;
        let (last_use, rest) = rest.split_once(", dirty: ")?;
        let (dirty, rest) = rest.split_once(',')?;
        let (number, rest) = rest.strip_prefix(" txn_number: ")?.split_once([' ', ','])?;
        let dirty = dirty.parse().ok()?;
        Some((
            Usage {
                id,
                last_use,
                dirty,
                number,
            },
            rest,
        ))
    }
}

impl Write for Text {
    fn write_str(&mut self, word: &str) -> fmt::Result {
        self.start.push_str(word);
        if word == self.last_word {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}

fn by_public_calls(session: &mut ClientSession) -> Standing {
    // This fails at once, with no round trip, while a transaction is open.
    match session.start_transaction().into_future().now_or_never() {
        Some(Err(_)) if session.operation_time().is_none() => Standing::Unused,
        Some(Err(_)) => Standing::Open,
        _ => Standing::Untraceable,
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use mongodb::bson::doc;

    use super::*;
    use crate::testing::Cluster;

    #[tokio::test]
    async fn public_calls_take_over_from_a_text_that_cannot_be_read() {
        let client = Cluster::shared().await.client().await;
        let (start, last_word) = ("a later driver's text".to_owned(), "");
        let mark = Mark(Text { start, last_word });
        let mut session = client.start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        assert_eq!(mark.standing(&mut session), Standing::Unused);

        let rows = client.database("standing").collection("rows");
        rows.insert_one(doc! {})
            .session(&mut session)
            .await
            .unwrap();
        assert_eq!(mark.standing(&mut session), Standing::Open);
        assert!(!mark.nothing_sent_since(&session));

        session.commit_transaction().await.unwrap();
        assert_eq!(rows.count_documents(doc! {}).await.unwrap(), 1);
        assert_eq!(mark.standing(&mut session), Standing::Untraceable);
    }
}
