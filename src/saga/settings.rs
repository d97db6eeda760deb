//! Builds a [`Sagas`].

use std::{sync::Arc, time::Duration};

use super::{Sagas, limits::LONGEST_TIME, store::Store};
use crate::{ConfigError, Runner};

const SHORTEST_TIME: Duration = Duration::from_millis(100);
const LONGEST_COLLECTION: usize = 100;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub collection: String,
    pub lease: Duration,
    pub undo_allowance: Duration,
    pub retention: Duration,
}

/// The settings of a [`Sagas`]. Each time must be from 100 ms to 30 years.
#[derive(Debug)]
#[must_use]
pub struct SagasBuilder {
    runner: Runner,
    settings: Settings,
}

impl SagasBuilder {
    pub(super) fn new(runner: &Runner) -> Self {
        let settings = Settings {
            collection: "sagas".to_owned(),
            lease: Duration::from_secs(30),
            undo_allowance: Duration::from_secs(60),
            retention: Duration::from_secs(7 * 24 * 60 * 60),
        };
        let runner = runner.clone();
        Self { runner, settings }
    }

    /// The collection of sagas. Their steps and receipts go to `<name>.steps` and
    /// `<name>.receipts`. The default is `sagas`.
    pub fn collection(mut self, name: &str) -> Self {
        self.settings.collection = name.to_owned();
        self
    }

    /// How long after a worker's last heartbeat another may take over. The default is 30 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// The time for each compensation and each look-up, retries included, whatever is left of the
    /// saga's deadline. The default is 60 s.
    pub fn undo_allowance(mut self, allowance: Duration) -> Self {
        self.settings.undo_allowance = allowance;
        self
    }

    /// How long a saga is kept once it has finished. The default is 7 days. It is stored when
    /// the saga starts, so the settings of whoever finishes or resolves it do not change it.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.settings.retention = retention;
        self
    }

    /// Checks the settings. It does no I/O.
    ///
    /// # Errors
    ///
    /// If a time is out of bounds, or the collection's name cannot be used.
    pub fn build(self) -> Result<Sagas, ConfigError> {
        let settings = &self.settings;
        for (field, time) in [
            ("lease", settings.lease),
            ("undo_allowance", settings.undo_allowance),
            ("retention", settings.retention),
        ] {
            if !(SHORTEST_TIME..=LONGEST_TIME).contains(&time) {
                return Err(ConfigError::new(field, "must be from 100 ms to 30 years"));
            }
        }
        let name = &settings.collection;
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        if !(1..=LONGEST_COLLECTION).contains(&name.len()) || !name.chars().all(plain) {
            let problem = "must be 1 to 100 ASCII letters, digits, `_` or `-`";
            return Err(ConfigError::new("collection", problem));
        }
        if name == "system" || *name == self.runner.config().receipts.collection {
            return Err(ConfigError::new("collection", "is taken: pick another"));
        }
        Ok(self.assemble())
    }

    pub(super) fn assemble(self) -> Sagas {
        Sagas(Arc::new(Store::new(&self.runner, self.settings)))
    }
}
