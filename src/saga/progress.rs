//! What a worker knows of its saga, and whose turn it is. No I/O.
//!
//! A *pass* is one run of the body. Recorded steps must be reached in the order in which they first
//! began, and new ones only after them. A stored result is held back while the next recorded step
//! is one that began without it. So concurrent branches replay as they ran, and code that no longer
//! fits the record stalls before it can run anything new.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};

use super::{
    SagaError, SagaErrorKind, StepState,
    limits::{LONGEST_NAME, MOST_STEPS, clip},
    record::{Entry, Record, Shape},
};

pub(super) const CANCELLED: &str = "the saga was cancelled";
pub(super) const DROPPED: &str = "the body dropped a step before it had finished";

#[derive(Default)]
pub(super) struct Progress {
    pub entries: BTreeMap<u32, Entry>,
    next_position: u32,
    pub cancelled: bool,
    /// Why the saga must be undone.
    pub cause: Option<String>,
    /// Why it must wait for a person.
    pub problem: Option<String>,
    /// Why this worker must leave it as it is.
    pub fatal: Option<SagaError>,
    /// A step was dropped while it ran, so `entries` may be behind the database.
    pub dropped: bool,
    pub pass: Pass,
}

#[derive(Default)]
pub(super) struct Pass {
    /// The step to settle or undo. `None` goes forward.
    pub target: Option<u32>,
    /// The recorded steps that the body has yet to reach.
    pub ahead: VecDeque<u32>,
    names: HashSet<String>,
    /// The steps that the body has reached, and whose results it has yet to get.
    pub awaited: BTreeSet<u32>,
    pub running: usize,
    pub refusals: u32,
    pub target_done: bool,
}

/// What a step is to do.
pub(super) enum Turn {
    Replay(Entry),
    Act(Task, Entry),
    Refuse,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Task {
    /// Go forward for the first time.
    Begin,
    /// Go forward again, or only settle it if the saga is stopping. It may have taken effect.
    Reopen,
    Undo,
}

impl Progress {
    pub fn new(record: Record) -> Self {
        let mut progress = Self {
            next_position: record.entries.keys().last().map_or(0, |last| last + 1),
            cause: record.head.cause,
            ..Self::default()
        };
        if record.head.cancelled {
            progress.cancel();
        }
        for entry in record.entries.into_values() {
            progress.remember(entry);
        }
        // An earlier worker's problem gets another try.
        progress.problem = None;
        progress
    }

    pub fn stop(&mut self, cause: impl std::fmt::Display) {
        self.cause.get_or_insert_with(|| clip(cause));
    }

    pub fn cancel(&mut self) {
        self.cancelled = true;
        self.stop(CANCELLED);
    }

    pub fn is_halted(&self) -> bool {
        self.cause.is_some() || self.problem.is_some() || self.fatal.is_some() || self.dropped
    }

    pub fn end_pass(&mut self) {
        // A step that the body leaked is as unfinished as one that it dropped.
        self.dropped |= self.pass.running > 0;
        if !self.pass.ahead.is_empty() && !self.dropped {
            self.mismatch("ends before it");
        }
    }

    /// Takes in an entry that is stored, and what follows from it.
    pub fn remember(&mut self, entry: Entry) {
        let name = &entry.shape.name;
        let error = entry.error.as_deref().unwrap_or_default();
        let undo_error = entry.undo_error.as_deref().unwrap_or_default();
        let problem = match entry.state {
            StepState::Failed if entry.shape.required => {
                self.stop(format_args!("step {name:?} failed: {error}"));
                None
            }
            StepState::Unknown => Some(format!("the outcome of step {name:?} is unknown: {error}")),
            StepState::UndoFailed => {
                Some(format!("step {name:?} could not be undone: {undo_error}"))
            }
            StepState::UndoUnknown => Some(format!(
                "step {name:?} may or may not have been undone: {undo_error}"
            )),
            _ => None,
        };
        self.problem = self.problem.take().or(problem.map(clip));
        self.entries.insert(entry.position, entry);
    }

    /// The next step to deal with on the way back: doubts first, then effects from last to first.
    pub fn next_target(&self) -> Option<u32> {
        let open = self.entries.values().find(|entry| entry.is_open());
        let effect = || self.entries.values().rfind(|entry| entry.awaits_undo());
        open.or_else(effect).map(|entry| entry.position)
    }

    pub fn start_pass(&mut self, target: Option<u32>) {
        let recorded = self.entries.range(..=target.unwrap_or(u32::MAX));
        self.pass = Pass {
            target,
            ahead: recorded.map(|(position, _)| *position).collect(),
            ..Pass::default()
        };
    }

    fn expected(&self) -> Option<&Entry> {
        self.entries.get(self.pass.ahead.front()?)
    }

    pub fn is_turn_of(&self, name: &str) -> bool {
        let expected = self.expected();
        expected.is_none_or(|entry| entry.shape.name == name)
    }

    /// Whether the next recorded step began before the body had this one's result.
    pub fn holds_back(&self, position: u32) -> bool {
        let expected = self.expected();
        expected.is_some_and(|entry| entry.beside.binary_search(&position).is_ok())
    }

    /// Gives up on code that did `instead` where the record has a step.
    pub fn mismatch(&mut self, instead: impl std::fmt::Display) {
        let expected = self.expected().map_or("", |entry| &entry.shape.name);
        let detail = format!("the saga's next stored step is {expected:?}, but the code {instead}");
        let error = SagaErrorKind::Mismatch.because(detail);
        self.fatal.get_or_insert(error);
    }

    /// Call this once [`is_turn_of`](Self::is_turn_of) holds. `flaw` is a fault in the step's options.
    pub fn take_turn(&mut self, shape: Shape, flaw: Option<String>) -> Turn {
        let repeated = !self.pass.names.insert(shape.name.clone());
        let turn = match self.expected().cloned() {
            _ if self.fatal.is_some() => Turn::Refuse,
            Some(entry) if entry.shape != shape => {
                self.mismatch(format_args!("has {shape:?} for {:?}", entry.shape));
                Turn::Refuse
            }
            Some(entry) => self.revisit(entry),
            None if self.is_halted() => Turn::Refuse,
            None => match self.objection(&shape.name, repeated).or(flaw) {
                Some(objection) => {
                    self.stop(format_args!("a step was refused: {objection}"));
                    Turn::Refuse
                }
                None => {
                    let beside = self.pass.awaited.iter().copied().collect();
                    let entry = Entry::new(self.next_position, shape, beside);
                    self.next_position += 1;
                    Turn::Act(Task::Begin, entry)
                }
            },
        };
        if let Turn::Act(_, entry) | Turn::Replay(entry) = &turn {
            self.pass.awaited.insert(entry.position);
        }
        if let Turn::Act(..) = turn {
            self.pass.running += 1;
        }
        turn
    }

    fn revisit(&mut self, entry: Entry) -> Turn {
        self.pass.ahead.pop_front();
        let is_target = self.pass.target == Some(entry.position);
        match entry.is_open() {
            true if is_target || self.pass.target.is_none() => Turn::Act(Task::Reopen, entry),
            false if is_target => Turn::Act(Task::Undo, entry),
            _ => Turn::Replay(entry),
        }
    }

    fn objection(&self, name: &str, repeated: bool) -> Option<String> {
        if !(1..=LONGEST_NAME).contains(&name.len()) {
            Some(format!("its name must have 1 to {LONGEST_NAME} bytes"))
        } else if repeated {
            Some(format!(
                "the name {name:?} is used twice: number such steps"
            ))
        } else if self.pass.names.len() > MOST_STEPS as usize {
            Some(format!("a saga has at most {MOST_STEPS} steps: split it"))
        } else {
            None
        }
    }
}
