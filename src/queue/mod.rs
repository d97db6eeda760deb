//! Makes calls that would conflict wait their turn in the process, oldest first.
//!
//! The queue only affects speed. The server still detects every conflict.

mod keys;
mod lane;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

pub(crate) use keys::KeyTable;
pub(crate) use lane::Lane;

use crate::lock;

/// Through a conflict's pause of up to this long a call keeps its turn. The conflict was with
/// another process, which the next in line would only run into as well.
const LONGEST_HELD_PAUSE: Duration = Duration::from_millis(30);

/// A call's rank in every line: lower is older. It keeps it across its attempts.
type Age = u64;

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    /// The call runs without keeping anyone waiting.
    Free,
    Held,
}

enum Admission {
    Now(Turn),
    Later(oneshot::Receiver<Turn>),
}

/// What a call lines up for.
pub(crate) enum Line {
    None,
    Keys(Arc<Mutex<KeyTable>>, Arc<[u64]>),
    Lane(Arc<Mutex<Lane>>),
}

/// One call's place in its line. Dropping it frees the place.
pub(crate) struct Place {
    line: Line,
    age: Age,
    conflicts: u32,
    /// The line knows of this call, as a waiter or a holder.
    listed: bool,
    holding: bool,
    run: lane::Run,
    overstays_at: Option<Instant>,
}

impl Place {
    pub fn new(line: Line) -> Self {
        static NEXT_AGE: AtomicU64 = AtomicU64::new(0);
        let now = Instant::now();
        Self {
            line,
            age: NEXT_AGE.fetch_add(1, Ordering::Relaxed),
            conflicts: 0,
            listed: false,
            holding: false,
            run: lane::Run { from: now, to: now },
            overstays_at: None,
        }
    }

    /// Takes the call's turn, and says whether it had to wait for it. If this is interrupted, the
    /// call must `leave` or be dropped.
    pub async fn enter(&mut self) -> bool {
        let mut waited = false;
        if !self.holding {
            let admission = match &self.line {
                Line::None => return false,
                Line::Keys(table, keys) => lock(table).enter(self.age, keys),
                Line::Lane(lane) => lock(lane).enter(self.age, self.conflicts, Instant::now()),
            };
            self.listed = true;
            waited = matches!(admission, Admission::Later(_));
            let turn = match admission {
                Admission::Now(turn) => turn,
                Admission::Later(woken) => woken.await.unwrap_or(Turn::Free),
            };
            self.holding = turn == Turn::Held;
            self.listed = self.holding;
        }
        self.run.from = Instant::now();
        if let (Line::Lane(lane), true) = (&self.line, self.holding) {
            self.overstays_at = Some(self.run.from + lock(lane).longest_stay());
        }
        waited
    }

    /// Runs beside an attempt and never ends. A lane only guesses that its calls are related, so it
    /// must not wait for one that is unusually slow.
    pub async fn watch(&mut self) -> Infallible {
        if let (Line::Lane(lane), Some(at)) = (&self.line, self.overstays_at) {
            sleep_until(at).await;
            lock(lane).open();
            self.leave();
        }
        std::future::pending().await
    }

    pub fn work_done(&mut self) {
        self.run.to = Instant::now();
    }

    pub fn committed(&mut self) {
        if let Line::Lane(lane) = &self.line {
            lock(lane).committed(self.age, self.conflicts, self.run, Instant::now());
        }
        self.leave();
    }

    pub fn conflicted(&mut self, pause: Duration) {
        self.conflicts = self.conflicts.saturating_add(1);
        let next_would_conflict = match &self.line {
            Line::Lane(lane) => {
                let mut lane = lock(lane);
                lane.conflicted(self.age, self.conflicts, Instant::now());
                lane.is_serial()
            }
            _ => true,
        };
        if !next_would_conflict || pause > LONGEST_HELD_PAUSE {
            self.leave();
        }
    }

    pub fn leave(&mut self) {
        (self.holding, self.overstays_at) = (false, None);
        if !std::mem::take(&mut self.listed) {
            return;
        }
        match &self.line {
            Line::None => {}
            Line::Keys(table, keys) => lock(table).leave(self.age, keys),
            Line::Lane(lane) => lock(lane).leave(self.age),
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.leave();
    }
}
