//! What a person can do about a saga, without its code.

use mongodb::bson::{Document, doc};

use super::{
    SagaError, SagaErrorKind, SagaReport, Sagas, Status,
    error::Abort,
    limits::{LONGEST_TEXT, check_text},
    record::{Head, abandoned, history_with},
};
use crate::Txn;

impl Sagas {
    /// Reads everything that is stored about a saga.
    ///
    /// # Errors
    ///
    /// If no saga has this id, or it cannot be read.
    pub async fn show(&self, id: &str) -> Result<SagaReport, SagaError> {
        self.0.load(id).await?.report(Ok)
    }

    /// Cancels a saga from any process, and returns false if it had already finished.
    ///
    /// After `true`, no new step takes effect and the saga cannot succeed. Whichever worker holds
    /// or resumes it waits for the actions under way, and compensates.
    ///
    /// # Errors
    ///
    /// If no saga has this id, or the database cannot be used.
    pub async fn cancel(&self, id: &str) -> Result<bool, SagaError> {
        self.0.free_locks(id).await;
        let cancel = async |txn: &mut Txn| {
            let head = self.existing(txn, id).await?;
            if !head.is_finished() && !head.cancelled {
                let fields = doc! { "cancelled": true, "history": history_with("cancelled", None) };
                let filter = doc! { "_id": id };
                if let Some(head) = self.0.set_head(txn, filter, fields, false).await? {
                    self.0.fence(txn, &head).await?;
                }
            }
            Ok(!head.is_finished())
        };
        self.0.transact(id, cancel).await
    }

    /// Hands a saga that needs attention back to the workers. The next [`recover`](Self::recover),
    /// [`resume`](Self::resume) or start of its id tries the step that was stuck again.
    ///
    /// # Errors
    ///
    /// If the note is empty or too long, no saga has this id, it does not need attention, or the
    /// database cannot be used.
    pub async fn retry(&self, id: &str, note: &str) -> Result<(), SagaError> {
        check_text("the note", note, LONGEST_TEXT)?;
        self.0.catch_up(id).await?;
        let retry = async |txn: &mut Txn| {
            let head = self.existing(txn, id).await?;
            let status = match head.cause {
                Some(_) => Status::Compensating,
                None => Status::Running,
            };
            let fields = doc! {
                "status": status.code(),
                "problem": "$$REMOVE",
                "lease_until": "$$NOW",
                "history": history_with("retried", Some(note)),
            };
            let retried = self.0.set_head(txn, stuck(id), fields, false).await?;
            allowed(
                retried,
                &head,
                "only one that needs attention can be retried",
            )
        };
        self.0.transact(id, retry).await
    }

    /// Closes a saga that a person has put right. Nothing more is run or undone, and it expires.
    ///
    /// The saga must need attention, or be abandoned, as it is when no code matches it any more.
    ///
    /// # Errors
    ///
    /// If the note is empty or too long, no saga has this id, it has finished or a worker holds it,
    /// or the database cannot be used.
    pub async fn resolve(&self, id: &str, note: &str) -> Result<(), SagaError> {
        check_text("the note", note, LONGEST_TEXT)?;
        self.0.free_locks(id).await;
        let resolve = async |txn: &mut Txn| {
            let head = self.existing(txn, id).await?;
            let filter = match head.lease_until {
                Some(_) => abandoned(doc! { "_id": id }),
                None => stuck(id),
            };
            let close = self
                .0
                .close(txn, filter, Status::Resolved, Some(note), doc! {});
            let rule = "only one that needs attention or is abandoned can be resolved";
            allowed(close.await?, &head, rule)
        };
        self.0.transact(id, resolve).await
    }

    async fn existing(&self, txn: &mut Txn, id: &str) -> Result<Head, Abort> {
        let head = self.0.head(txn, id).await?;
        Ok(head.ok_or_else(SagaError::not_found)?)
    }
}

fn stuck(id: &str) -> Document {
    doc! { "_id": id, "status": Status::NeedsAttention.code() }
}

fn allowed(changed: Option<Head>, before: &Head, rule: &str) -> Result<(), Abort> {
    let detail = format_args!("the saga's status is {}, and {rule}", before.status);
    match changed {
        Some(_) => Ok(()),
        None => Err(SagaErrorKind::WrongStatus.because(detail).into()),
    }
}
