//! The faults that the story meets.

use std::{pin::pin, sync::Arc, time::Duration};

use mongo_txn::{
    AttemptReport, Observer, Policy, Report, Runner,
    testing::{Cluster, Proxy},
};
use mongodb::{Client, ClientSession, bson::doc, error::Error as MongoError};
use tokio::{sync::Notify, time::sleep};

use crate::{
    bank::{Bank, Transfer},
    problem::Problem,
    settings::Settings,
};

const RATE_LIMITED: i32 = 462;

pub struct Stage {
    /// Reaches the server through `proxy`.
    pub bank: Bank,
    pub proxy: Proxy,
    /// Stands for everybody else who uses the server.
    others: Client,
    retries: Arc<Retries>,
}

/// Tells when a call is about to retry, which is the cue to get out of its way.
#[derive(Default)]
struct Retries(Notify);

impl Observer for Retries {
    fn attempt_ended(&self, _call: &Report, attempt: &AttemptReport) {
        if attempt.pause.is_some() {
            self.0.notify_waiters();
        }
    }
}

impl Stage {
    pub async fn new(cluster: &Cluster, settings: &Settings) -> Result<Self, Problem> {
        let proxy = Proxy::start(cluster).await?;
        let connect = settings.connect_with(proxy.uri(), Policy::default(), |_| ());
        let (unobserved, retries) = (connect.await?, Arc::<Retries>::default());
        let runner = Runner::builder_from(unobserved.database(), unobserved.config().clone())
            .observer(retries.clone());
        Ok(Self {
            bank: Bank::new(runner.build().map_err(Problem::usage)?),
            proxy,
            others: cluster.client().await,
            retries,
        })
    }

    /// Runs `call` while another transaction has made `other` and not yet committed.
    pub async fn against_a_writer<T>(
        &self,
        other: &Transfer,
        call: impl Future<Output = T>,
    ) -> Result<T, Problem> {
        let mut writer = self.open_transaction().await?;
        self.bank.post(other, &mut writer).await?;
        Ok(self.obstructed(call, writer).await?)
    }

    /// Runs `call` behind a `collMod`, which is itself waiting for an open transaction.
    pub async fn behind_a_schema_change<T>(
        &self,
        call: impl Future<Output = T>,
    ) -> Result<T, MongoError> {
        let (accounts, mut reader) = (&self.bank.accounts, self.open_transaction().await?);
        accounts.find_one(doc! {}).session(&mut reader).await?;
        let database = self.others.database(&accounts.namespace().db);
        let change = doc! { "collMod": accounts.name(), "validationLevel": "moderate" };
        let behind_it = async {
            self.until_a_lock_is_awaited().await?;
            self.obstructed(call, reader).await
        };
        let change = database.run_command(change).into_future();
        Ok(tokio::try_join!(change, behind_it)?.1)
    }

    /// Makes the server refuse writes as its rate limiter does.
    pub async fn shed_requests(&self, times: i32) -> Result<(), MongoError> {
        let failpoint = doc! {
            "configureFailPoint": "failCommand",
            "mode": { "times": times },
            "data": {
                "failCommands": ["findAndModify"],
                "errorCode": RATE_LIMITED,
                "errorLabels": ["SystemOverloadedError"],
            },
        };
        let admin = self.others.database("admin");
        admin.run_command(failpoint).await.map(drop)
    }

    async fn open_transaction(&self) -> Result<ClientSession, MongoError> {
        let mut session = self.bank.accounts.client().start_session().await?;
        session.start_transaction().await?;
        Ok(session)
    }

    /// Commits `obstacle` once `call` has run into it, or has ended.
    async fn obstructed<T>(
        &self,
        call: impl Future<Output = T>,
        mut obstacle: ClientSession,
    ) -> Result<T, MongoError> {
        let (mut call, retrying) = (pin!(call), self.retries.0.notified());
        let early = tokio::select! {
            answer = &mut call => Some(answer),
            () = retrying => None,
        };
        obstacle.commit_transaction().await?;
        Ok(match early {
            Some(answer) => answer,
            None => call.await,
        })
    }

    async fn until_a_lock_is_awaited(&self) -> Result<(), MongoError> {
        let admin = self.others.database("admin");
        let waiting = doc! { "waitingForLock": true, "command.collMod": { "$exists": true } };
        let pipeline = [doc! { "$currentOp": {} }, doc! { "$match": waiting }];
        while !admin.aggregate(pipeline.clone()).await?.advance().await? {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}
