//! Turns for the calls of one name that gave no hints.
//!
//! The server does not say which document a conflict was on, so the lane goes by what it sees. A
//! call that has conflicted waits for one of a limited number of slots, oldest first. First
//! attempts go straight through, since they may be unrelated, unless the evidence is that no two
//! calls can commit side by side: then the lane is *serial* and they wait too.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use tokio::{sync::oneshot, time::Instant};

use super::{Admission, Age, Turn};

/// The limit settles where `RISE / (RISE + FALL)` of the slots' attempts conflict. Aiming lower
/// would idle the server when closures are slow and conflicts cheap.
const RISE: f64 = 0.25;
const FALL: f64 = 0.375;

/// Where the limit starts after a quiet spell. Too many slots cost a few quick conflicts, while too
/// few would make unrelated retries wait for each other's whole transactions.
const SLOTS_AT_FIRST: f64 = 32.0;

/// Contested commits in a row, none beside another, after which the lane tries being serial.
const SERIAL_AFTER: u32 = 12;

/// Each trial that fails doubles the evidence needed for the next, up to this many times.
const MOST_DOUBLINGS: u32 = 6;

/// While serial, a first attempt skips the line once in this many commits, to find out if that is still right.
const SCOUT_EVERY: u32 = 16;

/// Conflicts with no retry committing that show that waiting does not help, as when another
/// process holds the document. A serial lane in which no retry has yet committed gives up sooner.
const FRUITLESS_ON_TRIAL: u32 = 4;
const FRUITLESS_AFTER: u32 = 48;

/// How many waiting first attempts go when the lane opens, and again whenever two calls commit side
/// by side. Releasing thousands on one piece of evidence would start a storm if it misled.
const RELEASED_AT_ONCE: usize = 16;

/// A call with this many conflicts says more about its own document than about the lane.
const STUCK_AFTER: u32 = 12;

/// What the lane has learnt is dropped after this long without fresh evidence.
const FORGET_AFTER: Duration = Duration::from_secs(1);

const SHORTEST_STAY: Duration = Duration::from_millis(100);

type Line = BTreeMap<Age, oneshot::Sender<Turn>>;

/// When an attempt's closure ran.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub from: Instant,
    pub to: Instant,
}

enum Mode {
    Open { lone_commits: u32 },
    Serial { proven: bool, until_scout: u32 },
}

impl Default for Mode {
    fn default() -> Self {
        Self::Open { lone_commits: 0 }
    }
}

#[derive(Default)]
pub(crate) struct Lane {
    /// The limit on slots, less the one that there always is.
    extra_slots: f64,
    holders: HashSet<Age>,
    retries: Line,
    first_attempts: Line,
    mode: Mode,
    failed_trials: u32,
    /// A holder has conflicted since the last commit.
    contested: bool,
    /// Holders' conflicts since a retry last committed.
    fruitless: u32,
    last_commit: Option<Run>,
    last_fall: Option<Instant>,
    usual_stay: Option<Duration>,
}

impl Lane {
    pub(super) fn is_serial(&self) -> bool {
        matches!(self.mode, Mode::Serial { .. })
    }

    /// How long a holder may keep its slot before the lane moves on without it.
    pub(super) fn longest_stay(&self) -> Duration {
        let usual = self.usual_stay.unwrap_or(FORGET_AFTER);
        (usual * 4).clamp(SHORTEST_STAY, FORGET_AFTER)
    }

    pub(super) fn enter(&mut self, age: Age, conflicts: u32, now: Instant) -> Admission {
        let stale = |at: Instant| now.saturating_duration_since(at) > FORGET_AFTER;
        if self.is_serial() && self.last_commit.is_some_and(|run| stale(run.to)) {
            self.open();
        }
        if conflicts > 0 && !self.is_serial() && self.last_fall.is_none_or(stale) {
            self.widen();
        }
        if conflicts == 0 && self.lets_first_attempt_pass() {
            return Admission::Now(Turn::Free);
        }
        if self.has_room() {
            self.holders.insert(age);
            return Admission::Now(Turn::Held);
        }
        let (wake, woken) = oneshot::channel();
        match conflicts {
            0 => self.first_attempts.insert(age, wake),
            _ => self.retries.insert(age, wake),
        };
        Admission::Later(woken)
    }

    pub(super) fn committed(&mut self, age: Age, conflicts: u32, run: Run, now: Instant) {
        let overlaps = |other: Run| other.from < run.to && run.from < other.to;
        let (retried, contested) = (conflicts > 0, std::mem::take(&mut self.contested));
        let side_by_side = self.last_commit.replace(run).is_some_and(overlaps);
        if retried {
            (self.failed_trials, self.fruitless) = (0, 0);
        }
        match &mut self.mode {
            _ if side_by_side => self.open(),
            Mode::Serial {
                proven,
                until_scout,
            } => {
                *until_scout = until_scout.saturating_sub(1);
                *proven |= retried;
            }
            Mode::Open { lone_commits } if retried || contested => {
                *lone_commits += 1;
                if *lone_commits >= SERIAL_AFTER << self.failed_trials {
                    (self.extra_slots, self.fruitless) = (0.0, 0);
                    self.mode = Mode::Serial {
                        proven: false,
                        until_scout: SCOUT_EVERY,
                    };
                }
            }
            Mode::Open { .. } => {}
        }
        let stay = now.saturating_duration_since(run.from);
        self.usual_stay = Some(self.usual_stay.map_or(stay, |usual| (usual * 7 + stay) / 8));
        let waited_for = !(self.retries.is_empty() && self.first_attempts.is_empty());
        if waited_for && self.holders.contains(&age) {
            self.adjust(RISE);
        }
    }

    pub(super) fn conflicted(&mut self, age: Age, conflicts: u32, now: Instant) {
        if !self.holders.contains(&age) {
            return;
        }
        self.contested = true;
        self.fruitless = self.fruitless.saturating_add(1);
        match &mut self.mode {
            // Others that were admitted before the lane turned serial explain this conflict.
            Mode::Serial { .. } if self.holders.len() > 1 => self.fruitless = 0,
            Mode::Serial { proven, .. } => {
                let patience = if *proven {
                    FRUITLESS_AFTER
                } else {
                    FRUITLESS_ON_TRIAL
                };
                if self.fruitless >= patience {
                    self.failed_trials = MOST_DOUBLINGS.min(self.failed_trials + 1);
                    self.open();
                }
            }
            // Nobody gains by waiting, and calls on other documents would lose.
            Mode::Open { .. } if self.fruitless >= FRUITLESS_AFTER => {
                self.widen();
                self.release_first_attempts();
            }
            Mode::Open { .. } if conflicts < STUCK_AFTER => {
                self.adjust(-FALL);
                self.last_fall = Some(now);
            }
            Mode::Open { .. } => {}
        }
    }

    /// Gives up a slot, or the wait for one.
    pub(super) fn leave(&mut self, age: Age) {
        if !self.holders.remove(&age) && self.retries.remove(&age).is_none() {
            self.first_attempts.remove(&age);
        }
        self.admit();
    }

    fn widen(&mut self) {
        self.extra_slots = self.extra_slots.max(SLOTS_AT_FIRST - 1.0);
        self.admit();
    }

    fn admit(&mut self) {
        while self.has_room() {
            let Some((age, wake)) = self.pop_oldest() else {
                break;
            };
            self.holders.insert(age);
            // If the waiter has just gone, its own `leave` passes the slot on.
            let _ = wake.send(Turn::Held);
        }
    }

    /// Stops holding first attempts back.
    pub(super) fn open(&mut self) {
        self.mode = Mode::default();
        self.release_first_attempts();
    }

    fn release_first_attempts(&mut self) {
        let waiting = std::iter::from_fn(|| self.first_attempts.pop_first());
        for (_, wake) in waiting.take(RELEASED_AT_ONCE) {
            let _ = wake.send(Turn::Free);
        }
    }

    fn lets_first_attempt_pass(&mut self) -> bool {
        let Mode::Serial { until_scout, .. } = &mut self.mode else {
            return true;
        };
        let scouts = *until_scout == 0;
        if scouts {
            *until_scout = SCOUT_EVERY;
        }
        scouts
    }

    fn adjust(&mut self, change: f64) {
        if !self.is_serial() {
            let stride = (self.extra_slots / 8.0).max(1.0);
            self.extra_slots = (self.extra_slots + change * stride).max(0.0);
        }
    }

    fn has_room(&self) -> bool {
        self.holders.len() <= self.extra_slots as usize
    }

    fn pop_oldest(&mut self) -> Option<(Age, oneshot::Sender<Turn>)> {
        let lines = [&mut self.retries, &mut self.first_attempts].into_iter();
        let lines = lines.filter_map(|line| line.first_entry());
        let oldest = lines.min_by_key(|first| *first.key());
        oldest.map(|first| first.remove_entry())
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.holders.is_empty() && self.retries.is_empty() && self.first_attempts.is_empty()
    }
}
