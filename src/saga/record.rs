//! A saga's documents, in format version 1. `docs/sagas.md` defines it.

use std::{collections::BTreeMap, time::Duration};

use mongodb::bson::{self, Bson, DateTime, Document, doc};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Event, SagaError, SagaErrorKind, SagaReport, Status, StepReport, StepState,
    limits::{decode, millis},
};

pub(super) const FORMAT: i32 = 1;
const MOST_EVENTS: i32 = 100;

/// The document of the saga as a whole.
#[derive(Clone, Deserialize)]
pub(super) struct Head {
    #[serde(rename = "_id")]
    pub id: String,
    pub name: String,
    /// New each time an id is started, so that a reused id meets none of its old steps.
    pub run: String,
    pub fingerprint: String,
    pub status: Status,
    pub epoch: i64,
    /// How many step documents there are, blank ones included.
    pub slots: u32,
    pub cancelled: bool,
    pub deadline_at: DateTime,
    pub retention_ms: u64,
    /// Present while the saga wants a worker.
    pub lease_until: Option<DateTime>,
    pub cause: Option<String>,
    pub problem: Option<String>,
    history: Vec<StoredEvent>,
    #[serde(skip)]
    pub input: Bson,
    #[serde(skip)]
    pub result: Bson,
}

#[derive(Clone, Deserialize)]
struct StoredEvent {
    at: DateTime,
    what: String,
    note: Option<String>,
}

impl Head {
    pub fn read(mut document: Document) -> Result<Self, SagaError> {
        let version: i64 = parse(document.remove("v").unwrap_or_default())?;
        if version != i64::from(FORMAT) {
            return Err(SagaErrorKind::Unreadable.because(format!(
                "the saga is stored in format {version}, and this release reads {FORMAT}"
            )));
        }
        let [input, result] = ["input", "result"].map(|field| document.remove(field));
        Ok(Self {
            input: input.unwrap_or_default(),
            result: result.unwrap_or_default(),
            ..parse(document)?
        })
    }

    pub fn is_finished(&self) -> bool {
        self.lease_until.is_none() && self.status != Status::NeedsAttention
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Transaction,
    Action,
}

/// What the code says about a step. It must agree with what is stored.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Shape {
    pub name: String,
    pub kind: Kind,
    pub required: bool,
    pub undoable: bool,
}

/// What is recorded about one step.
#[derive(Clone, Deserialize)]
pub(super) struct Entry {
    pub position: u32,
    #[serde(flatten)]
    pub shape: Shape,
    /// The earlier steps whose results the body had yet to get when this one began, in order.
    pub beside: Vec<u32>,
    pub state: StepState,
    pub late: bool,
    pub attempts: u32,
    pub error: Option<String>,
    pub undo_attempts: u32,
    pub undo_error: Option<String>,
    #[serde(skip)]
    pub result: Bson,
}

impl Entry {
    pub fn new(position: u32, shape: Shape, beside: Vec<u32>) -> Self {
        Self {
            position,
            shape,
            beside,
            state: StepState::Started,
            late: false,
            attempts: 0,
            error: None,
            undo_attempts: 0,
            undo_error: None,
            result: Bson::Null,
        }
    }

    /// `None` for a blank step document.
    pub fn read(mut slot: Document) -> Result<Option<Self>, SagaError> {
        let Some(Bson::Document(mut step)) = slot.remove("step") else {
            return Ok(None);
        };
        let result = step.remove("result").unwrap_or_default();
        parse(step).map(|entry| Some(Self { result, ..entry }))
    }

    pub fn write(&self) -> Document {
        doc! {
            "position": self.position,
            "name": &self.shape.name,
            "kind": match self.shape.kind {
                Kind::Transaction => "transaction",
                Kind::Action => "action",
            },
            "required": self.shape.required,
            "undoable": self.shape.undoable,
            "beside": &self.beside,
            "state": self.state.code(),
            "late": self.late,
            "attempts": i64::from(self.attempts),
            "result": &self.result,
            "error": &self.error,
            "undo_attempts": i64::from(self.undo_attempts),
            "undo_error": &self.undo_error,
        }
    }

    pub fn done(mut self, result: Bson) -> Self {
        (self.state, self.result, self.error) = (StepState::Done, result, None);
        self
    }

    pub fn ended(mut self, state: StepState, error: String) -> Self {
        match state {
            StepState::UndoFailed | StepState::UndoUnknown => self.undo_error = Some(error),
            _ => self.error = Some(error),
        }
        Self { state, ..self }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, StepState::Started | StepState::Unknown)
    }

    pub fn awaits_undo(&self) -> bool {
        use StepState::{Done, UndoFailed, UndoUnknown, Undoing};
        self.shape.undoable && matches!(self.state, Done | Undoing | UndoFailed | UndoUnknown)
    }

    pub fn value<T: DeserializeOwned>(&self) -> Result<T, SagaError> {
        let name = &self.shape.name;
        decode(format_args!("the result of step {name:?}"), &self.result)
    }
}

/// A saga with its steps, by position.
pub(super) struct Record {
    pub head: Head,
    pub entries: BTreeMap<u32, Entry>,
}

impl Record {
    pub fn typed_report<T: DeserializeOwned>(self) -> Result<SagaReport<T>, SagaError> {
        self.report(|result| decode("the saga's result", &result))
    }

    pub fn report<T>(
        self,
        read: impl FnOnce(Bson) -> Result<T, SagaError>,
    ) -> Result<SagaReport<T>, SagaError> {
        let Self { head, entries } = self;
        let succeeded = matches!(head.status, Status::Completed | Status::Degraded);
        let steps = entries.into_values().map(|entry| StepReport {
            name: entry.shape.name,
            key: step_key(&head.run, entry.position),
            required: entry.shape.required,
            state: entry.state,
            late: entry.late,
            attempts: entry.attempts,
            result: entry.result,
            error: entry.error,
            undo_error: entry.undo_error,
        });
        let history = head.history.into_iter();
        let history = history.map(|StoredEvent { at, what, note }| Event { at, what, note });
        Ok(SagaReport {
            steps: steps.collect(),
            value: succeeded.then(|| read(head.result)).transpose()?,
            id: head.id,
            name: head.name,
            status: head.status,
            cause: head.cause,
            problem: head.problem,
            cancelled: head.cancelled,
            input: head.input,
            history: history.collect(),
        })
    }
}

pub(super) fn parse<T: DeserializeOwned>(stored: impl Into<Bson>) -> Result<T, SagaError> {
    T::deserialize(bson::Deserializer::new(stored.into()))
        .map_err(|_| SagaErrorKind::Unreadable.because("a saga's document is not valid"))
}

/// It holds none of the user's text, so no name or id can make two keys collide.
pub(super) fn step_key(run: &str, position: u32) -> String {
    format!("{run}-{position:04}")
}

/// Selects a run's step documents, or its receipts: `.` is the character after `-`.
pub(super) fn of_run(run: &str) -> Document {
    doc! { "_id": { "$gt": format!("{run}-"), "$lt": format!("{run}.") } }
}

/// An expression for a time that lies ahead by the server's clock.
pub(super) fn from_now(time: Duration) -> Document {
    doc! { "$add": ["$$NOW", millis(time)] }
}

/// An expression for the history with one more event.
pub(super) fn history_with(what: &str, note: Option<&str>) -> Document {
    let event = doc! { "at": "$$NOW", "what": what, "note": { "$literal": note } };
    let all = doc! { "$concatArrays": [{ "$ifNull": ["$history", []] }, [event]] };
    doc! { "$slice": [all, -MOST_EVENTS] }
}

/// Selects sagas whose lease has run out by the server's clock.
pub(super) fn abandoned(mut filter: Document) -> Document {
    filter.insert("lease_until", doc! { "$exists": true });
    filter.insert("$expr", doc! { "$lte": ["$lease_until", "$$NOW"] });
    filter
}
