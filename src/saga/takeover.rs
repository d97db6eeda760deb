//! Finds sagas whose worker has gone quiet, and takes them from it.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use mongodb::{
    bson::{Bson, DateTime, Document, doc},
    error::Error as MongoError,
    options::{ReadConcern, ReadPreference},
};
use tokio::time::{Instant, sleep};

use super::{
    SagaError,
    lease::Lease,
    record::{FORMAT, abandoned, from_now, history_with},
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
            let find = self
                .heads
                .find(abandoned(doc! { "name": name, "v": FORMAT }));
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

    /// `None` unless the saga has this name, and this run if one is given, and its lease has run out.
    pub async fn take_over(
        self: &Arc<Self>,
        name: &str,
        id: &str,
        run: Option<&str>,
    ) -> Result<Option<Opened>, SagaError> {
        // A takeover forgets the old sessions, so it must not come before their locks are freed.
        if !self.free_locks(id).await {
            return Ok(None);
        }
        let mut filter = abandoned(doc! { "_id": id, "name": name });
        if let Some(run) = run {
            filter.insert("run", run);
        }
        self.transact(id, async |txn| {
            let repeated = doc! { "$eq": [{ "$arrayElemAt": ["$history.what", -1] }, "resumed"] };
            let fields = doc! {
                "epoch": { "$add": ["$epoch", 1] },
                "lease_until": from_now(self.settings.lease),
                "sessions": "$$REMOVE",
                "problem": "$$REMOVE",
                "history": { "$cond": [repeated, "$history", history_with("resumed", None)] },
            };
            let (asked, filter) = (Instant::now(), filter.clone());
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

    /// Ends the transactions that an abandoned saga's worker left open, whose locks would fail
    /// its successor's steps. Safety rests on the epoch. False if the saga is seen not to be abandoned.
    pub async fn free_locks(&self, id: &str) -> bool {
        let freed = self.bounded(Box::pin(self.free_if_abandoned(id))).await;
        freed.unwrap_or_else(|error| {
            tracing::warn!(%error, "could not end a silent saga worker's transactions");
            true
        })
    }

    async fn free_if_abandoned(&self, id: &str) -> Result<bool, MongoError> {
        let find = self.heads.find_one(abandoned(doc! { "_id": id }));
        // A session is announced without waiting for a majority.
        let find = find.read_concern(ReadConcern::local());
        let head = find
            .projection(doc! { "sessions": 1, "lease_until": 1 })
            .await?;
        if let Some(head) = &head
            && let Ok(sessions) = head.get_array("sessions")
            && let Ok(lease_until) = head.get_datetime("lease_until")
        {
            self.kill_stuck(sessions, *lease_until).await?;
        }
        Ok(head.is_some())
    }

    /// Sessions are pooled, so a transaction that is young, or began after the lease, may be
    /// unrelated work of a process that lives on.
    async fn kill_stuck(&self, sessions: &[Bson], lease_until: DateTime) -> Result<(), MongoError> {
        let ids = Vec::from_iter(sessions.iter().filter_map(|s| s.as_document()?.get("id")));
        let stuck_after = STUCK_AFTER.min(self.settings.lease / 4);
        let open = self
            .open_transactions(&ids, lease_until, Duration::ZERO)
            .await?;
        if open.is_empty() {
            return Ok(());
        }
        sleep(stuck_after).await;
        let stuck = self
            .open_transactions(&ids, lease_until, stuck_after)
            .await?;
        if !stuck.is_empty() {
            let admin = self.heads.client().database("admin");
            admin.run_command(doc! { "killSessions": stuck }).await?;
        }
        Ok(())
    }

    /// Those of the sessions whose transaction began by `begun_by`, and is at least `age` old.
    async fn open_transactions(
        &self,
        ids: &[&Bson],
        begun_by: DateTime,
        age: Duration,
    ) -> Result<Vec<Document>, MongoError> {
        let open_millis = doc! { "$divide": ["$transaction.timeOpenMicros", 1000] };
        let pipeline = [
            doc! { "$currentOp": { "idleSessions": true } },
            doc! { "$match": {
                "lsid.id": { "$in": ids },
                "transaction.timeOpenMicros": { "$gte": age.as_micros() as i64 },
                "$expr": { "$lte": [{ "$subtract": ["$$NOW", open_millis] }, begun_by] },
            } },
            doc! { "$project": { "id": "$lsid.id" } },
        ];
        let admin = self.heads.client().database("admin");
        let search = admin.aggregate(pipeline).read_concern(ReadConcern::local());
        let search = search.selection_criteria(ReadPreference::Primary.into());
        search.await?.try_collect().await
    }
}
