//! How long to pause before each retry in one category.

use std::time::Duration;

use super::ConfigError;

/// The pauses and the retry limit for one [`Category`](crate::Category).
///
/// The values are checked when the [`Policy`](crate::Policy) is built.
///
/// # Example
///
/// ```
/// use std::time::Duration;
/// use mongo_txn::Backoff;
///
/// let backoff = Backoff::exponential(Duration::from_secs(1), Duration::from_secs(30)).retries(4);
/// assert_eq!(backoff.longest_pause(3), Some(Duration::from_secs(4)));
/// assert_eq!(backoff.longest_pause(5), None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Backoff {
    pub(crate) delay: Duration,
    pub(crate) max_delay: Duration,
    pub(crate) factor: f64,
    pub(crate) jitter: f64,
    pub(crate) retries: Option<u32>,
}

impl Backoff {
    /// Pauses that start at `delay` and double up to `max_delay`, until the deadline.
    pub const fn exponential(delay: Duration, max_delay: Duration) -> Self {
        Self {
            delay,
            max_delay,
            factor: 2.0,
            jitter: 0.5,
            retries: None,
        }
    }

    /// The same pause every time, until the deadline.
    pub const fn fixed(delay: Duration) -> Self {
        Self::exponential(delay, delay).factor(1.0)
    }

    /// No retry.
    pub const fn none() -> Self {
        Self::fixed(Duration::ZERO).retries(0)
    }

    /// Stops after this many retries, which is one fewer than the attempts.
    pub const fn retries(mut self, retries: u32) -> Self {
        self.retries = Some(retries);
        self
    }

    /// Multiplies each pause by `factor`, which must be at least 1.
    pub const fn factor(mut self, factor: f64) -> Self {
        self.factor = factor;
        self
    }

    /// Shortens each pause by a random share of up to `jitter`, from 0 to 1. The default is 0.5.
    pub const fn jitter(mut self, jitter: f64) -> Self {
        self.jitter = jitter;
        self
    }

    /// The pause before retry number `retry`, counted from 1, before jitter shortens it. `None` if
    /// that retry is not allowed.
    pub fn longest_pause(&self, retry: u32) -> Option<Duration> {
        if self.retries.is_some_and(|limit| retry > limit) {
            return None;
        }
        let growth = self.factor.powf(f64::from(retry.saturating_sub(1)));
        Some(scale(self.delay, growth).min(self.max_delay))
    }

    /// `chance` is uniform in `0.0..1.0`.
    pub(crate) fn pause(&self, retry: u32, chance: f64) -> Option<Duration> {
        let longest = self.longest_pause(retry)?;
        Some(scale(longest, 1.0 - self.jitter * chance).min(longest))
    }

    pub(crate) fn validate(&self, place: &str) -> Result<(), ConfigError> {
        let refuse = |field, problem| Err(ConfigError::new(format!("{place}.{field}"), problem));
        if !(0.0..=1.0).contains(&self.jitter) {
            return refuse("jitter", "must be from 0 to 1, such as 0.5");
        }
        if !(self.factor.is_finite() && self.factor >= 1.0) {
            return refuse("factor", "must be a number of at least 1, such as 2");
        }
        if self.max_delay < self.delay {
            return refuse("max_delay", "must not be shorter than `delay`");
        }
        if self.delay.is_zero() && self.retries.is_none() {
            return refuse(
                "delay",
                "is zero with unlimited retries, which would spin: set a delay or a retry limit",
            );
        }
        Ok(())
    }
}

/// `duration * factor`, saturating.
pub(crate) fn scale(duration: Duration, factor: f64) -> Duration {
    if duration.is_zero() || factor == 1.0 {
        return duration;
    }
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}
