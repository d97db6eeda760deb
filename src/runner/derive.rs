//! A runner whose receipts are kept apart from its user's.

use std::{sync::Arc, time::Duration};

use super::{Runner, Shared};
use crate::receipt::Store;

impl Runner {
    /// This runner, with receipts that go to `collection` and stay until their expiry is changed.
    pub(crate) fn with_lasting_receipts(&self, collection: &str) -> Self {
        let shared = &self.0;
        let mut config = shared.config.clone();
        config.receipts.collection = collection.to_owned();
        config.receipts.retention = Duration::MAX;
        Self(Arc::new(Shared {
            store: Arc::new(Store::new(&shared.database, &config.receipts)),
            database: shared.database.clone(),
            config,
            services: shared.services.clone(),
            names: Default::default(),
            keys: shared.keys.clone(),
            hasher: shared.hasher.clone(),
        }))
    }
}
