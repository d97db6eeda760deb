//! Compares what callers were told with what the database holds. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use mongo_txn::Resolution;
use mongodb::bson::oid::ObjectId;
use serde::Serialize;

/// What one call told its caller. The ids are those of ledger entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Committed(ObjectId),
    Replayed(ObjectId),
    Rejected,
    Failed,
    /// With what asking again found, once the faults were over at the latest.
    Unknown(Resolution),
    /// The caller went away without an answer.
    Dropped,
}

/// Everything that was said about one numbered transfer.
#[derive(Clone, Debug)]
pub struct Record {
    pub number: u32,
    pub keyed: bool,
    /// Each call's answer and how long it took. Only a keyed transfer is asked for twice.
    pub calls: Vec<(Answer, Duration)>,
    /// What settling the key found, if that was done: an entry, or `None` for a void.
    pub settled: Option<Option<ObjectId>>,
}

/// A ledger entry, in cents.
#[derive(Clone, Debug)]
pub struct Posting {
    pub id: ObjectId,
    pub number: Option<u32>,
    pub from: String,
    pub to: String,
    pub cents: i64,
}

/// What the database holds after the run.
#[derive(Clone, Debug)]
pub struct Books {
    pub opening: BTreeMap<String, i64>,
    pub closing: BTreeMap<String, i64>,
    pub ledger: Vec<Posting>,
    /// Each transaction that was seen open after its call should have ended it.
    pub left_open: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Breach {
    AppliedTwice,
    OkButAbsent,
    RefusedButPresent,
    ResolvedFalsely,
    KeyedUnresolved,
    UnkeyedUnresolved,
    WrongBalance,
    Overran,
    LeftOpen,
}

impl Breach {
    pub const ALL: [(Self, &str); 9] = [
        (Self::AppliedTwice, "applied more than once"),
        (Self::OkButAbsent, "Ok, but not in the ledger"),
        (Self::RefusedButPresent, "refused, but in the ledger"),
        (Self::ResolvedFalsely, "resolved or settled falsely"),
        (Self::KeyedUnresolved, "keyed, left unresolved"),
        (Self::UnkeyedUnresolved, "unkeyed, left unresolved"),
        (Self::WrongBalance, "balances unlike the ledger"),
        (Self::Overran, "past the deadline"),
        (Self::LeftOpen, "transactions left open"),
    ];
}

#[derive(Debug, Serialize)]
pub struct Violation {
    pub breach: Breach,
    pub evidence: String,
}

/// Every violation. No call may take longer than `longest`.
pub fn check(records: &[Record], books: &Books, longest: Duration) -> Vec<Violation> {
    let mut entries = HashMap::<_, Vec<_>>::new();
    for posting in &books.ledger {
        entries.entry(posting.number).or_default().push(posting.id);
    }
    let mut found = Vec::new();
    let mut add = |breach, evidence| found.push(Violation { breach, evidence });
    for record in records {
        let entries = entries.remove(&Some(record.number)).unwrap_or_default();
        for breach in breaches(record, &entries, longest) {
            add(breach, format!("{record:?}, with the entries {entries:?}"));
        }
    }
    for (number, entries) in entries {
        let evidence =
            format!("nobody asked for transfer {number:?}, with the entries {entries:?}");
        add(Breach::RefusedButPresent, evidence);
    }
    for evidence in wrong_balances(books) {
        add(Breach::WrongBalance, evidence);
    }
    for transaction in &books.left_open {
        add(Breach::LeftOpen, transaction.clone());
    }
    found
}

fn breaches(record: &Record, entries: &[ObjectId], longest: Duration) -> Vec<Breach> {
    use {Answer::*, Resolution as R};
    let answers = || record.calls.iter().map(|&(answer, _)| answer);
    let said = |answer| answers().any(|given| given == answer);

    let first_runs = answers().filter(|a| matches!(a, Committed(_))).count();
    let absent = |a| matches!(a, Committed(id) | Replayed(id) if !entries.contains(&id));
    // An entry needs an author: a call that neither denied committing nor credited another call.
    let may_be_author = |a| {
        matches!(
            a,
            Committed(_) | Dropped | Unknown(R::Committed | R::Unknown)
        )
    };
    let authorless = !entries.is_empty() && !answers().any(may_be_author);
    let resolved_falsely = (authorless && said(Unknown(R::Aborted)))
        || (entries.is_empty() && said(Unknown(R::Committed)))
        || record.settled.is_some_and(|s| s.as_slice() != entries);
    let unresolved = said(Unknown(R::Unknown));

    let checks = [
        (Breach::AppliedTwice, entries.len() > 1 || first_runs > 1),
        (Breach::OkButAbsent, answers().any(absent)),
        (
            Breach::RefusedButPresent,
            authorless && !said(Unknown(R::Aborted)),
        ),
        (Breach::ResolvedFalsely, resolved_falsely),
        (Breach::KeyedUnresolved, unresolved && record.keyed),
        (Breach::UnkeyedUnresolved, unresolved && !record.keyed),
        (
            Breach::Overran,
            record.calls.iter().any(|call| call.1 > longest),
        ),
    ];
    let broken = checks.into_iter().filter(|&(_, broken)| broken);
    broken.map(|(breach, _)| breach).collect()
}

/// Each entry moves money without making any, so balances that match the ledger also conserve it.
fn wrong_balances(books: &Books) -> Vec<String> {
    let mut due = books.opening.clone();
    for posting in &books.ledger {
        *due.entry(posting.from.clone()).or_default() -= posting.cents;
        *due.entry(posting.to.clone()).or_default() += posting.cents;
    }
    for name in books.closing.keys() {
        due.entry(name.clone()).or_default();
    }
    let wrong = |(name, due): (String, i64)| {
        let held = books.closing.get(&name);
        (held != Some(&due)).then(|| format!("{name} holds {held:?} cents; the ledger says {due}"))
    };
    due.into_iter().filter_map(wrong).collect()
}
