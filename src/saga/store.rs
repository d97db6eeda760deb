//! The collections, and the reads and writes that need no lease.
//!
//! A saga has a head, and a document for each step. Step documents are made blank, in batches, and
//! carry the lease's epoch. So one conditional write both records a step and proves the lease, and
//! it conflicts with a takeover but never with a heartbeat or another step.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use mongodb::{
    Collection, IndexModel,
    bson::{Bson, Document, doc, oid::ObjectId},
    error::Error as MongoError,
    options::{
        CollectionOptions, IndexOptions, ReadConcern, ReadPreference, ReturnDocument, WriteConcern,
    },
};
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};

use super::{
    SagaError, SagaErrorKind, Status,
    error::Abort,
    lease::Lease,
    limits::{LONGEST_TIME, millis},
    record::{Entry, FORMAT, Head, Record, from_now, history_with, of_run, step_key},
    settings::Settings,
};
use crate::{Limit, Runner, Txn};

/// The name of the transactions that keep a saga's books.
const BOOKKEEPING: &str = "mongo_txn_saga";
const FIRST_SLOTS: u32 = 12;

/// Steps and receipts outlive their head by this much, so that no report lacks its steps.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60 * 60);

pub(super) struct Store {
    pub runner: Runner,
    pub settings: Settings,
    pub heads: Collection<Document>,
    pub steps: Collection<Document>,
    receipts: Collection<Document>,
    prepared: OnceCell<()>,
}

/// A saga that a caller wants started.
pub(super) struct Request {
    pub name: String,
    pub id: String,
    pub fingerprint: String,
    pub input: Bson,
    pub deadline: Duration,
}

pub(super) enum Opened {
    Held(Box<Lease>, Record),
    Found(Record),
}

impl Store {
    pub fn new(runner: &Runner, settings: Settings) -> Self {
        let options = CollectionOptions::builder()
            .selection_criteria(Some(ReadPreference::Primary.into()))
            .read_concern(ReadConcern::majority())
            .write_concern(WriteConcern::majority())
            .build();
        let [heads, steps, receipts] = ["", ".steps", ".receipts"].map(|suffix| {
            let name = format!("{}{suffix}", settings.collection);
            let database = runner.database();
            database.collection_with_options(&name, options.clone())
        });
        Self {
            runner: runner.with_lasting_receipts(receipts.name()),
            settings,
            heads,
            steps,
            receipts,
            prepared: OnceCell::new(),
        }
    }

    /// Makes the collections and their indexes, once. A transaction cannot do that.
    pub async fn prepare(&self) -> Result<(), SagaError> {
        let create = || async {
            self.bounded(self.create_indexes()).await?;
            let receipts = self.runner.prepare_receipts().await;
            receipts.map_err(|error| SagaErrorKind::Unavailable.because(error))
        };
        let once = Box::pin(self.prepared.get_or_try_init(create));
        once.await.map(drop)
    }

    async fn create_indexes(&self) -> Result<(), MongoError> {
        let index = |keys, options| IndexModel::builder().keys(keys).options(options).build();
        let expiring = IndexOptions::builder().expire_after(Duration::ZERO);
        let expiry = index(doc! { "expires_at": 1 }, expiring.sparse(true).build());
        let leased = doc! { "lease_until": { "$exists": true } };
        let leased = IndexOptions::builder().partial_filter_expression(leased);
        let indexes = [
            index(doc! { "name": 1, "lease_until": 1 }, leased.build()),
            index(doc! { "status": 1, "_id": 1 }, IndexOptions::default()),
            expiry.clone(),
        ];
        self.heads.create_indexes(indexes).await?;
        self.steps.create_index(expiry).await.map(drop)
    }

    /// Runs what cannot be a transaction under the deadline of one.
    pub async fn bounded<T>(
        &self,
        work: impl Future<Output = Result<T, MongoError>>,
    ) -> Result<T, SagaError> {
        match timeout(self.time_for(BOOKKEEPING), work).await {
            Ok(done) => done.map_err(|error| SagaError::driver(&error)),
            Err(_) => Err(SagaErrorKind::Unavailable.because("the server did not answer in time")),
        }
    }

    pub fn time_for(&self, transaction: &str) -> Duration {
        let policy = self.runner.config().policy_for(transaction);
        policy.limit(Limit::Deadline).min(LONGEST_TIME)
    }

    pub async fn transact<T>(
        &self,
        id: &str,
        work: impl AsyncFnOnce(&mut Txn) -> Result<T, Abort> + Clone,
    ) -> Result<T, SagaError> {
        let call = self.runner.transaction(BOOKKEEPING);
        Ok(Box::pin(call.queue_on([(BOOKKEEPING, id)]).run(work)).await?)
    }

    /// Fails unless the saga exists. A router that has not heard of another's write would give a
    /// transaction an older snapshot. This read goes to the shard, and brings its time back.
    pub async fn catch_up(&self, id: &str) -> Result<(), SagaError> {
        let find = self.heads.find_one(doc! { "_id": id });
        let find = find.projection(doc! { "_id": 1 }).into_future();
        let head = self.bounded(find).await?;
        head.map(drop).ok_or_else(SagaError::not_found)
    }

    pub async fn load(&self, id: &str) -> Result<Record, SagaError> {
        self.catch_up(id).await?;
        self.transact(id, async |txn| {
            let head = self.head(txn, id).await?;
            self.with_steps(txn, head.ok_or_else(SagaError::not_found)?)
                .await
        })
        .await
    }

    /// Starts the saga, or finds the one that this same request started.
    pub async fn open(self: &Arc<Self>, request: &Request) -> Result<Opened, SagaError> {
        self.prepare().await?;
        self.transact(&request.id, async |txn| {
            match self.head(txn, &request.id).await? {
                None => self.create(txn, request).await,
                Some(head) if head.fingerprint == request.fingerprint => {
                    Ok(Opened::Found(self.with_steps(txn, head).await?))
                }
                Some(_) => {
                    let reused = "the id belongs to a saga with another name or input";
                    Err(SagaErrorKind::IdReused.because(reused).into())
                }
            }
        })
        .await
    }

    async fn create(self: &Arc<Self>, txn: &mut Txn, request: &Request) -> Result<Opened, Abort> {
        let fields = doc! {
            "v": FORMAT,
            "name": { "$literal": &request.name },
            "run": ObjectId::new().to_hex(),
            "fingerprint": &request.fingerprint,
            "input": { "$literal": &request.input },
            "status": Status::Running.code(),
            "epoch": 1_i64,
            "slots": FIRST_SLOTS,
            "cancelled": false,
            "started_at": "$$NOW",
            "deadline_at": from_now(request.deadline),
            "retention_ms": millis(self.settings.retention),
            "lease_until": from_now(self.settings.lease),
            "sessions": { "$literal": [txn.id()] },
            "history": history_with("started", None),
        };
        let (asked, id) = (Instant::now(), doc! { "_id": &request.id });
        let head = self.set_head(txn, id, fields, true).await?;
        let head = head.ok_or_else(SagaError::not_found)?;
        self.add_slots(txn, &head, 0..FIRST_SLOTS).await?;
        let (lease, entries) = (
            Lease::new(self, &head, asked, Some(txn.id())),
            BTreeMap::new(),
        );
        Ok(Opened::Held(Box::new(lease), Record { head, entries }))
    }

    pub async fn head(&self, txn: &mut Txn, id: &str) -> Result<Option<Head>, Abort> {
        let found = self.heads.find_one(doc! { "_id": id }).session(txn).await?;
        Ok(found.map(Head::read).transpose()?)
    }

    /// Sets `fields`, which are expressions, and returns the new head if `filter` matched.
    pub async fn set_head(
        &self,
        txn: &mut Txn,
        filter: Document,
        fields: Document,
        upsert: bool,
    ) -> Result<Option<Head>, Abort> {
        let pipeline = vec![doc! { "$set": fields }];
        let update = self.heads.find_one_and_update(filter, pipeline);
        let update = update.upsert(upsert).return_document(ReturnDocument::After);
        Ok(update.session(txn).await?.map(Head::read).transpose()?)
    }

    pub async fn with_steps(&self, txn: &mut Txn, head: Head) -> Result<Record, Abort> {
        let mut filter = of_run(&head.run);
        filter.insert("step", doc! { "$exists": true });
        let mut slots = self.steps.find(filter).session(&mut *txn).await?;
        let mut entries = BTreeMap::new();
        while let Some(slot) = slots.next(txn).await {
            entries.extend(Entry::read(slot?)?.map(|entry| (entry.position, entry)));
        }
        Ok(Record { head, entries })
    }

    pub async fn add_slots(
        &self,
        txn: &mut Txn,
        head: &Head,
        positions: Range<u32>,
    ) -> Result<(), Abort> {
        let blanks = Vec::from_iter(positions.map(|position| {
            let key = step_key(&head.run, position);
            doc! { "_id": key, "epoch": head.epoch, "cancelled": head.cancelled }
        }));
        self.steps.insert_many(blanks).session(txn).await?;
        Ok(())
    }

    /// Copies the head's epoch and cancellation to its steps, where each write checks them.
    pub async fn fence(&self, txn: &mut Txn, head: &Head) -> Result<(), Abort> {
        let set = doc! { "$set": { "epoch": head.epoch, "cancelled": head.cancelled } };
        let update = self.steps.update_many(of_run(&head.run), set);
        update.session(txn).await?;
        Ok(())
    }

    /// Moves the saga that `filter` matches to a status that wants no worker. Unless it needs
    /// attention, it and its receipts start to expire.
    pub async fn close(
        &self,
        txn: &mut Txn,
        filter: Document,
        status: Status,
        note: Option<&str>,
        mut fields: Document,
    ) -> Result<Option<Head>, Abort> {
        let finished = status != Status::NeedsAttention;
        fields.extend(doc! {
            "status": status.code(),
            "epoch": { "$add": ["$epoch", 1] },
            "lease_until": "$$REMOVE",
            "sessions": "$$REMOVE",
            "history": history_with(status.code(), note),
        });
        if finished {
            fields.insert("expires_at", doc! { "$add": ["$$NOW", "$retention_ms"] });
        }
        let Some(head) = self.set_head(txn, filter, fields, false).await? else {
            return Ok(None);
        };
        if !finished {
            self.fence(txn, &head).await?;
            return Ok(Some(head));
        }
        let mut blank = of_run(&head.run);
        blank.insert("step", doc! { "$exists": false });
        self.steps.delete_many(blank).session(&mut *txn).await?;
        let retention = Duration::from_millis(head.retention_ms);
        let expiry = doc! { "$set": { "expires_at": from_now(retention + EXPIRY_MARGIN) } };
        let fenced = vec![expiry.clone(), doc! { "$set": { "epoch": head.epoch } }];
        let steps = self.steps.update_many(of_run(&head.run), fenced);
        steps.session(&mut *txn).await?;
        let receipts = self.receipts.update_many(of_run(&head.run), vec![expiry]);
        receipts.session(txn).await?;
        Ok(Some(head))
    }
}
