//! Workers, causes, the point of no return and the operator's calls.

use std::{fmt::Debug, future::pending};

use mongo_txn::{
    Category, Reason, TxnError,
    saga::{
        ActionError, Saga, SagaError, SagaErrorKind, SagaReport, Sagas, StepFailure, Stop, Summary,
        Worker,
    },
};
use mongodb::{ClientSession, bson::Bson, error::Error as MongoError};
use serde::Serialize;

use crate::Shareable;

implements!(Worker<u8, fn()> => Send + Debug);
implements!(StepFailure => Shareable + Clone + Eq + Serialize);
implements!(SagaError => TxnError);
implements!(MongoError => From<SagaError>);

pub const MISCONFIGURED: SagaErrorKind = SagaErrorKind::Misconfigured;
pub const REASON: fn(&SagaError) -> Option<Reason> = SagaError::reason;

pub fn enqueue(
    sagas: Sagas,
    mut session: ClientSession,
) -> impl Future<Output = Result<(), SagaError>> + Send {
    async move {
        sagas.saga("name", "id", &1).enqueue().await?;
        sagas.saga("name", "id", &1).enqueue_in(&mut session).await
    }
}

async fn body(saga: &Saga, item: u8) -> Result<(), Stop> {
    let take = saga.transaction("take", async |_| Ok::<_, MongoError>(()));
    let take = take.queue_on([item]).for_item(&item).map_cause(|_| Some(1));
    take.required().await?;
    saga.point_of_no_return().await?;
    let refuse = async |_: &_| Err::<(), _>(ActionError::refused("no").with_cause(&2));
    saga.action("ship", refuse)
        .for_item("unsized")
        .required()
        .await?;
    Err(Stop::from_cause(&3))
}

pub fn work(sagas: Sagas) -> impl Future<Output = Result<(), SagaError>> + Send {
    async move {
        let worker = sagas.worker("name", async |saga: &Saga, item| body(saga, item).await);
        worker.concurrency(4_usize).run_until(pending::<u8>()).await
    }
}

pub fn operate(sagas: Sagas) -> impl Future<Output = Result<Vec<Summary>, SagaError>> + Send {
    async move {
        sagas.skip_undo("id", "step", "note").await?;
        sagas.list().with_problem().page().await
    }
}

pub fn causes(report: SagaReport) -> Result<Option<i32>, SagaError> {
    let _: &Option<Bson> = &report.cause_value;
    for failure in report.steps.iter().filter_map(|step| step.failure.clone()) {
        let _: (String, Option<i32>) = (failure.reason_code, failure.server_code);
        let _: Option<Category> = failure.category;
    }
    report.cause_as()
}
