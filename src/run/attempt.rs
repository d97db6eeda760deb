//! One attempt, up to the commit: open a transaction, claim the key, run the closure.

use mongodb::{bson::Bson, error::Error as MongoError};
use scopeguard::ScopeGuard;
use tokio::{runtime::Handle, time::Instant};

use super::{
    Cancel, INSIDE_CLOSURE, Product,
    bounds::Interrupt,
    call::Call,
    cleanup::{self, Disposal},
    open,
    standing::{Mark, Standing},
};
use crate::{
    Category, CommitTime, Limit, Phase, Reason, Txn, TxnError, Warning,
    classify::{DUPLICATE_KEY, RATE_LIMITED, WRITE_CONFLICT, classify, server_code},
    decide::{Event, Fault, Strain},
    error::Refusal,
    receipt::{Claim, Encode},
};

/// How an attempt ended, short of its commit.
pub(super) struct Attempted<T, E> {
    pub event: Event,
    pub product: Product<T, E>,
    /// The transaction, and how to be rid of it if it is not to commit.
    pub txn: Option<(Txn, Disposal)>,
}

pub(super) struct Attempt<'c, 'a> {
    pub call: &'c mut Call,
    pub cancel: &'c mut Cancel<'a>,
    pub until: Instant,
}

/// Why a database step of an attempt did not finish.
enum Halt {
    Interrupted(Interrupt),
    Driver(MongoError),
}

type Ending = (Event, Disposal);

impl Attempt<'_, '_> {
    pub async fn run<T, E, F>(mut self, encode: Option<Encode<T>>, work: F) -> Attempted<T, E>
    where
        F: AsyncFnOnce(&mut Txn) -> Result<T, E>,
        E: TxnError,
    {
        let mut product = Product::Nothing;
        let opened = match self.step(open::transaction(self.call)).await {
            Ok(session) if open::is_load_balanced(&session) => {
                Err(Event::Failed(Fault::Fatal(Reason::LoadBalanced)))
            }
            opened => opened.map_err(|halt| self.halted(halt, false).0),
        };
        let session = match opened {
            Ok(session) => session,
            Err(event) => {
                let txn = None;
                return Attempted {
                    event,
                    product,
                    txn,
                };
            }
        };
        let txn = Txn::new(session, self.call.recorder.report.attempts, self.until);
        // If this future is dropped or the closure panics, the locks must still be freed.
        let runtime = Handle::current();
        let mut txn = scopeguard::guard(txn, move |txn| {
            runtime.spawn(cleanup::dispose(txn.session, Disposal::Kill, None));
        });

        let (claim, begun) = (self.call.claim.clone(), Mark::of(&txn));
        let (mut event, mut disposal) = match &claim {
            None => self.work(&mut txn, &begun, &mut product, work).await,
            Some(claim) => {
                match Box::pin(self.claim(claim, &mut txn, &begun, &mut product)).await {
                    Some(ending) => ending,
                    None => {
                        let claimed = Mark::of(&txn);
                        self.work(&mut txn, &claimed, &mut product, work).await
                    }
                }
            }
        };
        if let (Event::WorkDone, Some(claim), Some(encode), Product::Value(value)) =
            (event, &claim, encode, &product)
        {
            let result = claim.result_to_store(encode(value));
            (event, disposal) = Box::pin(self.store(claim, &mut txn, result)).await;
        }
        if event == Event::WorkDone {
            event = self.last_look();
        } else if self.never_opened(&txn, &begun, disposal) {
            disposal = Disposal::Forget;
        }
        let txn = Some((ScopeGuard::into_inner(txn), disposal));
        Attempted {
            event,
            product,
            txn,
        }
    }

    /// `None` once the key is this attempt's.
    async fn claim<T, E>(
        &mut self,
        claim: &Claim,
        txn: &mut Txn,
        begun: &Mark,
        product: &mut Product<T, E>,
    ) -> Option<Ending> {
        self.call.enter(Phase::Receipt);
        let id = self.call.recorder.attempt_id();
        let error = match self.step(claim.insert(id, txn)).await {
            Ok(()) => {
                self.call.decider.key_claimed();
                return None;
            }
            Err(Halt::Driver(error)) => error,
            Err(halt) => return Some(self.halted(halt, !begun.nothing_sent_since(txn))),
        };
        // A refused claim has ended the transaction. An abort would only make the server log a
        // write, which every majority read after it must wait for.
        let refused = Disposal::Forget;
        let conflict = classify(&error, Phase::Receipt) == Some(Category::WriteConflict);
        match server_code(&error) {
            Some(WRITE_CONFLICT) if conflict => {}
            // The receipt in the way may yet be rolled back, so a majority must confirm it.
            Some(DUPLICATE_KEY) => {
                self.call.decider.key_contested();
                let seen_at = CommitTime::of(txn);
                let confirm = claim.store.find(&claim.key, seen_at, self.until);
                match self.step(confirm).await {
                    Ok(Some(stored)) => {
                        *product = Product::Stored(stored);
                        return Some((Event::ReceiptFound, refused));
                    }
                    Ok(None) => {}
                    Err(halt) => return Some((self.halted(halt, true).0, refused)),
                }
            }
            _ => return Some(self.halted(Halt::Driver(error), true)),
        }
        let category = Some(Category::WriteConflict);
        self.call.note(category, Some(&error), None);
        self.call.trouble.note = Some("another transaction holds the key".to_owned());
        Some((Event::Failed(Fault::KeyBusy), refused))
    }

    async fn work<T, E, F>(
        &mut self,
        txn: &mut Txn,
        mark: &Mark,
        product: &mut Product<T, E>,
        work: F,
    ) -> Ending
    where
        F: AsyncFnOnce(&mut Txn) -> Result<T, E>,
        E: TxnError,
    {
        self.call.enter(Phase::Work);
        // Boxed, since every layer that awaits a future by value holds another copy of it.
        let running = Box::pin(INSIDE_CLOSURE.scope((), async { work(txn).await }));
        let ran = self.bounded(running).await;
        let standing = mark.standing(txn);

        let (fault, mut disposal) = match ran {
            Ok(Ok(value)) => {
                *product = Product::Value(value);
                (None, Disposal::Abort)
            }
            Ok(Err(error)) => {
                let driver_error = error.mongo_error();
                let fault = driver_error.map_or(Fault::Rejected, |e| self.call.driver_fault(e));
                *product = Product::Rejection(error);
                (Some(fault), disposal_after(fault))
            }
            Err(interrupt) => {
                let fault = self.interrupted(interrupt, standing != Standing::Unused);
                (Some(fault), Disposal::Kill)
            }
        };
        if !matches!(standing, Standing::Open | Standing::Unused) {
            disposal = Disposal::Kill;
        }
        (self.judge(standing, fault), disposal)
    }

    /// Weighs what the closure returned against what it did to the transaction.
    fn judge(&mut self, standing: Standing, fault: Option<Fault>) -> Event {
        Event::Failed(match (standing, fault) {
            (Standing::CommitSent, _) => {
                self.call.recorder.warn(Warning::CommittedByClosure);
                let has_value = fault.is_none();
                return Event::CommitSentElsewhere { has_value };
            }
            (Standing::Untraceable, _) => return Event::Untraceable,
            (_, Some(Fault::Rejected)) => Fault::Rejected,
            (Standing::Aborted, _) => Fault::Fatal(Reason::EndedByClosure),
            (_, Some(fault)) => fault,
            (Standing::FirstOperationDropped, None) => {
                self.call.refuse(Reason::OperationDropped.into())
            }
            // The closure ignored the error. The server would commit without that operation.
            (Standing::Broken, None) => self.call.network_fault(None, Strain::IfRepeated),
            (Standing::Unused, None) => {
                if self
                    .call
                    .claim
                    .as_ref()
                    .is_none_or(|claim| !claim.is_void())
                {
                    self.call.recorder.warn(Warning::SessionUnused);
                }
                return Event::WorkDone;
            }
            (Standing::Open, None) => return Event::WorkDone,
        })
    }

    async fn store(
        &mut self,
        claim: &Claim,
        txn: &mut Txn,
        result: Result<Option<Bson>, Refusal>,
    ) -> Ending {
        self.call.enter(Phase::Receipt);
        match result {
            Err(refusal) => (Event::Failed(self.call.refuse(refusal)), Disposal::Abort),
            Ok(None) => (Event::WorkDone, Disposal::Abort),
            Ok(Some(result)) => match self.step(claim.complete(result, txn)).await {
                Ok(()) => (Event::WorkDone, Disposal::Abort),
                Err(halt) => self.halted(halt, true),
            },
        }
    }

    /// The last moment at which the attempt can end without doubt.
    fn last_look(&mut self) -> Event {
        self.record_latency();
        if self.cancel.has_fired() {
            return Event::Failed(Fault::Fatal(Reason::Cancelled));
        }
        #[cfg(feature = "testing")]
        if self.call.recorder.report.attempts <= crate::testing::forced_retries() {
            return Event::Failed(Fault::Rehearsal);
        }
        Event::WorkDone
    }

    /// Whether the server cannot have opened the transaction, so that clean-up would only add load.
    fn never_opened(&self, txn: &Txn, begun: &Mark, disposal: Disposal) -> bool {
        let code = self
            .call
            .recorder
            .attempt
            .as_ref()
            .and_then(|a| a.server_code);
        let turned_away = code == Some(RATE_LIMITED) && txn.operation_time().is_none();
        (turned_away && disposal == Disposal::Abort) || begun.nothing_sent_since(txn)
    }

    fn record_latency(&self) {
        let took = self.call.recorder.attempt_started().elapsed();
        self.call.named.latency.record(took);
    }

    async fn bounded<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupt> {
        tokio::select! {
            biased;
            ran = self.cancel.within(self.until, work) => ran,
            never = self.call.place.watch() => match never {},
        }
    }

    fn step<T>(
        &mut self,
        work: impl Future<Output = Result<T, MongoError>>,
    ) -> impl Future<Output = Result<T, Halt>> {
        let work = Box::pin(work);
        async {
            let ran = self.bounded(work).await.map_err(Halt::Interrupted)?;
            ran.map_err(Halt::Driver)
        }
    }

    fn halted(&mut self, halt: Halt, reached_server: bool) -> Ending {
        let (fault, disposal) = match halt {
            Halt::Interrupted(why) => (self.interrupted(why, reached_server), Disposal::Kill),
            Halt::Driver(error) => {
                let fault = self.call.driver_fault(&error);
                (fault, disposal_after(fault))
            }
        };
        (Event::Failed(fault), disposal)
    }

    fn interrupted(&mut self, interrupt: Interrupt, reached_server: bool) -> Fault {
        if interrupt == Interrupt::Cancelled {
            return Fault::Fatal(Reason::Cancelled);
        }
        self.record_latency();
        let limit = match self.until < self.call.deadline() {
            true => Limit::Attempt,
            false => Limit::Deadline,
        };
        if reached_server {
            return self.call.network_fault(Some(limit), Strain::IfRepeated);
        }
        // Waiting out an election puts no load on the server.
        let fault = self.call.network_fault(Some(limit), Strain::None);
        if self.call.trouble.error.is_none() {
            self.call.trouble.note = Some("no operation reached a server".to_owned());
        }
        fault
    }
}

fn disposal_after(fault: Fault) -> Disposal {
    match fault {
        Fault::Transient {
            category: Category::Network,
            ..
        } => Disposal::Kill,
        _ => Disposal::Abort,
    }
}
