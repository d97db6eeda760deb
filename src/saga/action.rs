//! Steps that act outside the database.

use std::{fmt, future::Ready, marker::PhantomData, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    ActionError, Call, Saga, Stop,
    attempts::Attempts,
    body::endings,
    progress::Task,
    record::{Kind, Shape},
    visit::Visit,
};
use crate::Backoff;

const USUAL_RETRIES: Backoff =
    Backoff::exponential(Duration::from_millis(100), Duration::from_secs(5)).retries(5);
const USUAL_ATTEMPT_LIMIT: Duration = Duration::from_secs(30);

type NoLookUp<T> = fn(&Call) -> Ready<Result<Option<T>, ActionError>>;
type NoUndo<T> = fn(&Call, T) -> Ready<Result<(), ActionError>>;

/// A step that may run more than once, under one idempotency key. Made by [`Saga::action`].
#[must_use = "nothing happens until `.required()` or `.optional()` is awaited"]
pub struct ActionStep<'s, T, F, L = NoLookUp<T>, U = NoUndo<T>> {
    attempts: Attempts<'s>,
    name: String,
    work: F,
    look_up: Option<L>,
    undo: Option<U>,
    output: PhantomData<fn() -> T>,
}

impl Saga {
    /// A step that runs `work`, which must have one effect however often it is given the same
    /// [`Call::key`]. `name` must be unique in the saga.
    pub fn action<T, F>(&self, name: &str, work: F) -> ActionStep<'_, T, F>
    where
        F: AsyncFnOnce(&Call) -> Result<T, ActionError> + Clone,
    {
        ActionStep {
            attempts: Attempts {
                saga: self,
                backoff: USUAL_RETRIES,
                limit: USUAL_ATTEMPT_LIMIT,
            },
            name: name.to_owned(),
            work,
            look_up: None,
            undo: None,
            output: PhantomData,
        }
    }
}

impl<'s, T, F, L, U> ActionStep<'s, T, F, L, U> {
    /// The pauses and the retry limit of the action, and of its look-up and compensation. The
    /// default is 5 retries, after pauses that double from 100 ms. A resumed saga counts afresh.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.attempts.backoff = backoff;
        self
    }

    /// The time after which an attempt is dropped and counts as unknown. The default is 30 s.
    pub fn attempt_limit(mut self, limit: Duration) -> Self {
        self.attempts.limit = limit;
        self
    }

    /// Finds out what became of the action, when an attempt may have taken effect and no other
    /// will be made. Without it, or if it returns an error, the saga then needs attention.
    ///
    /// `Some` is the action's result. `None` promises that it has not taken effect **and never
    /// will**. A request may still be on its way, so void the key at the other end before saying so.
    pub fn look_up<M>(self, look_up: M) -> ActionStep<'s, T, F, M, U>
    where
        M: AsyncFnOnce(&Call) -> Result<Option<T>, ActionError> + Clone,
    {
        ActionStep {
            attempts: self.attempts,
            name: self.name,
            work: self.work,
            look_up: Some(look_up),
            undo: self.undo,
            output: PhantomData,
        }
    }

    /// The outside action that undoes this one, given its result. It has a stable key of its own,
    /// and may run more than once. If it refuses or never succeeds, the saga needs attention.
    pub fn undo<V>(self, undo: V) -> ActionStep<'s, T, F, L, V>
    where
        V: AsyncFnOnce(&Call, T) -> Result<(), ActionError> + Clone,
    {
        ActionStep {
            attempts: self.attempts,
            name: self.name,
            work: self.work,
            look_up: self.look_up,
            undo: Some(undo),
            output: PhantomData,
        }
    }
}

impl<T, F, L, U> ActionStep<'_, T, F, L, U>
where
    T: Serialize + DeserializeOwned,
    F: AsyncFnOnce(&Call) -> Result<T, ActionError> + Clone,
    L: AsyncFnOnce(&Call) -> Result<Option<T>, ActionError> + Clone,
    U: AsyncFnOnce(&Call, T) -> Result<(), ActionError> + Clone,
{
    endings!();

    async fn run(self, required: bool) -> Result<Option<T>, Stop> {
        let (attempts, work, look_up, undo) = (self.attempts, self.work, self.look_up, self.undo);
        let shape = Shape {
            name: self.name,
            kind: Kind::Action,
            required,
            undoable: undo.is_some(),
        };
        let (visit, entry) = Visit::begin(attempts.saga, shape, attempts.flaw()).await?;
        let acted = match (visit.task, undo) {
            (Some(Task::Undo), Some(undo)) => Box::pin(attempts.backward(entry, undo)).await,
            (Some(task), _) => Box::pin(attempts.forward(entry, task, work, look_up)).await,
            (None, _) => Ok(entry),
        };
        visit.end(acted).await
    }
}

impl<T, F, L, U> fmt::Debug for ActionStep<'_, T, F, L, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ActionStep");
        fields.field("name", &self.name).finish_non_exhaustive()
    }
}
