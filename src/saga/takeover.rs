//! Finds sagas whose worker has gone quiet, and takes them from it.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use mongodb::{
    bson::{Bson, Document, doc},
    error::Error as MongoError,
    options::{ReadConcern, ReadPreference},
};
use tokio::time::{Instant, sleep};

use super::{
    SagaError,
    lease::Lease,
    record::{abandoned, from_now, history_with},
    store::{Opened, Store},
};

const MOST_PER_SWEEP: i64 = 1000;

/// A transaction that has been open this long on a silent worker's session is taken to be stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);

impl Store {
    /// The ids of the longest-abandoned sagas of this name.
    pub async fn find_abandoned(&self, name: &str) -> Result<Vec<String>, SagaError> {
        self.prepare().await?;
        let search = async {
            let find = self.heads.find(abandoned(doc! { "name": name }));
            let find = find.sort(doc! { "lease_until": 1 }).limit(MOST_PER_SWEEP);
            find.projection(doc! { "_id": 1 })
                .await?
                .try_collect()
                .await
        };
        let heads: Vec<Document> = self.bounded(search).await?;
        let ids = heads.iter().filter_map(|head| head.get_str("_id").ok());
        Ok(ids.map(str::to_owned).collect())
    }

    /// `None` unless the saga has this name and its lease has run out.
    pub async fn take_over(
        self: &Arc<Self>,
        name: &str,
        id: &str,
    ) -> Result<Option<Opened>, SagaError> {
        self.free_locks(id).await;
        self.transact(id, async |txn| {
            let fields = doc! {
                "epoch": { "$add": ["$epoch", 1] },
                "lease_until": from_now(self.settings.lease),
                "history": history_with("resumed", None),
            };
            let (asked, filter) = (Instant::now(), abandoned(doc! { "_id": id, "name": name }));
            let Some(head) = self.set_head(txn, filter, fields, false).await? else {
                return Ok(None);
            };
            self.fence(txn, &head).await?;
            let lease = Lease::new(self, &head, asked, None);
            let record = self.with_steps(txn, head).await?;
            Ok(Some(Opened::Held(Box::new(lease), record)))
        })
        .await
    }

    /// Ends the transactions that an abandoned saga's worker left open. This only saves waiting
    /// for the server's lifetime limit: safety rests on the epoch.
    pub async fn free_locks(&self, id: &str) {
        if let Err(error) = self.bounded(Box::pin(self.kill_stuck_sessions(id))).await {
            tracing::warn!(%error, "could not end a silent saga worker's transactions");
        }
    }

    async fn kill_stuck_sessions(&self, id: &str) -> Result<(), MongoError> {
        let find = self.heads.find_one(abandoned(doc! { "_id": id }));
        // A session is announced without waiting for a majority.
        let find = find.read_concern(ReadConcern::local());
        let head = find.projection(doc! { "sessions": 1 }).await?;
        let Some(Bson::Array(sessions)) = head.and_then(|mut head| head.remove("sessions")) else {
            return Ok(());
        };
        let ids = Vec::from_iter(sessions.iter().filter_map(|s| s.as_document()?.get("id")));
        // Sessions are pooled, so a young transaction may be unrelated work. Such a one will end.
        let stuck_after = STUCK_AFTER.min(self.settings.lease / 4);
        let open = self.open_transactions(&ids, Duration::ZERO).await?;
        if open.is_empty() {
            return Ok(());
        }
        sleep(stuck_after).await;
        let stuck = self.open_transactions(&ids, stuck_after).await?;
        if !stuck.is_empty() {
            let admin = self.heads.client().database("admin");
            admin.run_command(doc! { "killSessions": stuck }).await?;
        }
        Ok(())
    }

    /// Those of the sessions whose transaction has been open for at least `age`.
    async fn open_transactions(
        &self,
        ids: &[&Bson],
        age: Duration,
    ) -> Result<Vec<Document>, MongoError> {
        let pipeline = [
            doc! { "$currentOp": { "idleSessions": true } },
            doc! { "$match": {
                "lsid.id": { "$in": ids },
                "transaction.timeOpenMicros": { "$gte": age.as_micros() as i64 },
            } },
            doc! { "$project": { "id": "$lsid.id" } },
        ];
        let admin = self.heads.client().database("admin");
        let search = admin.aggregate(pipeline).read_concern(ReadConcern::local());
        let search = search.selection_criteria(ReadPreference::Primary.into());
        search.await?.try_collect().await
    }
}
