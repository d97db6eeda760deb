//! A short story of transfers that meet faults. What it prints comes from each call's `Report`.

mod stage;

use std::collections::BTreeMap;

use mongo_txn::{
    AttemptReport, Error, Outcome, Report, Resolution,
    testing::{Cluster, Fault},
};
use mongodb::bson::doc;
use serde_json::{Value, json};

use crate::{
    bank::{Account, Reported, Transfer},
    money::Money,
    output::{Output, milliseconds},
    problem::{Exit, Problem},
    rivals,
    settings::Settings,
};
use stage::Stage;

const OPENING_BALANCE: Money = Money::from_cents(10_000);

pub async fn run(settings: &Settings, out: Output) -> Result<Exit, Problem> {
    out.note("Starting a replica set...");
    let cluster = Cluster::replica_set(1).await?;
    let stage = Stage::new(&cluster, settings).await?;
    let (bank, proxy) = (&stage.bank, &stage.proxy);
    let mut story = Story::open(&stage, out).await?;
    let ten = transfer("ann", "bob", 10);

    story.scene("A plain transfer: ann pays bob 10.00");
    story.tell(&ten, bank.transfer(&ten).await).await?;

    story.scene("A write conflict: the same again, while bob is paying ann 5.00");
    let refund = transfer("bob", "ann", 5);
    let call = stage.against_a_writer(&refund, bank.transfer(&ten)).await?;
    story.expect(&refund);
    story.tell(&ten, call).await?;

    story.scene("A lock timeout: a schema change is waiting for the accounts");
    let call = stage.behind_a_schema_change(bank.transfer(&ten)).await?;
    story.tell(&ten, call).await?;

    story.scene("A dropped connection, between the debit and the credit");
    proxy.inject(Fault::lose_request("findAndModify").skip(1));
    story.tell(&ten, bank.transfer(&ten).await).await?;

    story.scene("A server under pressure: a failpoint makes it shed two requests");
    stage.shed_requests(2).await?;
    story.tell(&ten, bank.transfer(&ten).await).await?;

    story.scene("A replay: one request, sent twice under the key \"rent\"");
    for _ in 0..2 {
        story
            .tell(&ten, bank.transfer_once("rent", &ten).await)
            .await?;
    }

    story.scene("A mismatch: the same key, now for 20.00");
    let twenty = transfer("ann", "bob", 20);
    let call = bank.transfer_once("rent", &twenty).await;
    story.tell(&twenty, call).await?;

    // Twice, because the driver sends a commit a second time by itself.
    let lost_reply = || Fault::lose_reply("commitTransaction").times(2);
    story.scene("A commit whose reply is lost");
    proxy.inject(lost_reply());
    story.tell(&ten, bank.transfer(&ten).await).await?;

    story.scene("The same fault under a blind retry loop: cat pays dan 10.00");
    proxy.inject(lost_reply());
    story.tell_blind(&transfer("cat", "dan", 10)).await?;

    story.check_books().await
}

fn transfer(from: &str, to: &str, whole: i64) -> Transfer {
    Transfer {
        from: from.to_owned(),
        to: to.to_owned(),
        amount: Money::from_cents(whole * 100),
        number: None,
    }
}

/// Narrates the calls, and keeps its own books from their answers alone.
struct Story<'a> {
    stage: &'a Stage,
    out: Output,
    scenes: Vec<&'static str>,
    calls: Vec<Value>,
    owed: BTreeMap<String, i64>,
    payments: u64,
}

impl<'a> Story<'a> {
    async fn open(stage: &'a Stage, out: Output) -> Result<Self, Problem> {
        for name in ["ann", "bob", "cat", "dan"] {
            let (name, balance) = (name.to_owned(), OPENING_BALANCE);
            stage.bank.open(&Account { name, balance }).await?;
        }
        out.text(format_args!("Each account opens with {OPENING_BALANCE}."));
        Ok(Self {
            stage,
            out,
            scenes: Vec::new(),
            calls: Vec::new(),
            owed: BTreeMap::new(),
            payments: 0,
        })
    }

    fn scene(&mut self, title: &'static str) {
        self.scenes.push(title);
        let number = self.scenes.len();
        self.out.text(format_args!("\n{number}. {title}"));
    }

    fn expect(&mut self, paid: &Transfer) {
        let cents = paid.amount.cents();
        for (name, change) in [(&paid.from, -cents), (&paid.to, cents)] {
            let balance = self.owed.entry(name.clone());
            *balance.or_insert(OPENING_BALANCE.cents()) += change;
        }
        self.payments += 1;
    }

    async fn tell<T>(&mut self, asked: &Transfer, call: Reported<T>) -> Result<(), Problem> {
        let (answer, report) = call;
        for attempt in &report.history {
            let line = narrate(attempt, &report);
            self.out.text(format_args!("   {line}"));
        }
        match answer {
            Ok(_) if report.outcome == Outcome::Replayed => {}
            Ok(_) => self.expect(asked),
            Err(doubt @ Error::Unknown(_)) => return Err(doubt.into()),
            Err(refusal) => self.out.text(format_args!("   {refusal}")),
        }
        self.show_balances(asked, json!({ "report": report })).await
    }

    async fn tell_blind(&mut self, asked: &Transfer) -> Result<(), Problem> {
        let bank = &self.stage.bank;
        let (answer, attempts) = rivals::blind(bank, asked).await;
        answer?;
        let by_payer = doc! { "transfer.from": &asked.from };
        let paid = bank.ledger.count_documents(by_payer).await?;
        self.out.text(format_args!(
            "   {attempts} attempts and one Ok, but the ledger shows {paid} payments"
        ));
        let facts = json!({ "attempts": attempts, "payments": paid });
        self.show_balances(asked, facts).await
    }

    async fn show_balances(&mut self, asked: &Transfer, mut facts: Value) -> Result<(), Problem> {
        let mut accounts = self.stage.bank.balances().await?;
        accounts.retain(|account| [&asked.from, &asked.to].contains(&&account.name));
        let shown = accounts.iter().map(|a| format!("{} {}", a.name, a.balance));
        let shown = Vec::from_iter(shown).join(", ");
        self.out.text(format_args!("   balances: {shown}"));
        facts["scene"] = json!(self.scenes.last());
        for Account { name, balance } in accounts {
            facts["balances"][name] = json!(balance.to_string());
        }
        self.calls.push(facts);
        Ok(())
    }

    /// The blind loop's accounts are left out: they are known to be wrong.
    async fn check_books(self) -> Result<Exit, Problem> {
        let bank = &self.stage.bank;
        let accounts = bank.balances().await?.into_iter();
        let mut held = BTreeMap::from_iter(accounts.map(|a| (a.name, a.balance.cents())));
        held.retain(|name, _| self.owed.contains_key(name));
        let ours = doc! { "transfer.from": { "$in": ["ann", "bob"] } };
        let (entries, payments) = (bank.ledger.count_documents(ours).await?, self.payments);
        if (&held, entries) != (&self.owed, payments) {
            let message = format!(
                "the books are wrong: the answers come to {payments} payments and {:?} in cents, \
                 but the database has {entries} and {held:?}",
                self.owed
            );
            return Err(Problem::failed("wrong_books", message));
        }
        self.out.result(
            format_args!(
                "\nThe books of ann and bob are right: {payments} payments confirmed, \
                 {entries} in the ledger, and both balances match."
            ),
            json!({ "calls": self.calls, "payments": payments, "ledger_entries": entries }),
        );
        Ok(Exit::Success)
    }
}

fn narrate(attempt: &AttemptReport, call: &Report) -> String {
    let mut events = Vec::new();
    if let Some(category) = attempt.category {
        let code = attempt.server_code.map(|code| format!(" (code {code})"));
        let (code, phase) = (code.unwrap_or_default(), attempt.phase);
        events.push(format!("{category} error{code} in the {phase} phase"));
    }
    events.extend(attempt.outcome_check.map(|found| {
        let found = match found {
            Resolution::Committed => "proves a commit",
            Resolution::Aborted => "proves an abort",
            Resolution::Unknown => "finds no proof",
        };
        format!("the outcome check {found}")
    }));
    events.push(match attempt.pause {
        Some(pause) => format!("pause {:.0} ms", milliseconds(pause)),
        None => {
            let (outcome, elapsed) = (call.outcome.as_str(), milliseconds(call.elapsed));
            format!("{outcome} after {elapsed:.0} ms")
        }
    });
    format!("attempt {}: {}", attempt.number, events.join(", "))
}
