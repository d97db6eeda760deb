//! The chaos checker, shown each lie that it exists to catch.

use std::{collections::BTreeMap, time::Duration};

use mongo_txn::Resolution;
use mongodb::bson::oid::ObjectId;

#[path = "../../../examples/bank/chaos/checker.rs"]
mod checker;

use checker::{Answer::*, Books, Breach, Breach::*, Posting, Record};

const LONGEST: Duration = Duration::from_secs(2);
const FIRST: ObjectId = ObjectId::from_bytes([1; 12]);
const SECOND: ObjectId = ObjectId::from_bytes([2; 12]);

fn record(answers: &[checker::Answer]) -> Record {
    Record {
        number: 7,
        keyed: answers.len() > 1,
        calls: answers.iter().map(|&answer| (answer, LONGEST)).collect(),
        settled: None,
    }
}

/// Books that agree with themselves, in which transfer 7 has these entries.
fn books(entries: &[ObjectId]) -> Books {
    let balances = |moved| BTreeMap::from([("a".into(), 100 - moved), ("b".into(), moved)]);
    let posting = |&id| Posting {
        id,
        number: Some(7),
        from: "a".into(),
        to: "b".into(),
        cents: 5,
    };
    Books {
        opening: balances(0),
        closing: balances(5 * entries.len() as i64),
        ledger: entries.iter().map(posting).collect(),
        left_open: Vec::new(),
    }
}

fn breaches(record: Record, books: &Books) -> Vec<Breach> {
    let found = checker::check(&[record], books, LONGEST);
    found.iter().map(|violation| violation.breach).collect()
}

#[test]
fn answers_are_held_to_the_ledger() {
    let [committed, aborted, open] = [
        Resolution::Committed,
        Resolution::Aborted,
        Resolution::Unknown,
    ]
    .map(Unknown);
    let cases: &[(&[_], &[_], &[_])] = &[
        (&[Committed(FIRST)], &[FIRST], &[]),
        (&[Committed(FIRST)], &[], &[OkButAbsent]),
        (&[Committed(FIRST)], &[SECOND], &[OkButAbsent]),
        (&[Committed(FIRST)], &[FIRST, SECOND], &[AppliedTwice]),
        (
            &[Committed(FIRST), Committed(FIRST)],
            &[FIRST],
            &[AppliedTwice],
        ),
        (&[Committed(FIRST), Replayed(FIRST)], &[FIRST], &[]),
        (&[Failed, Committed(FIRST)], &[FIRST], &[]),
        (&[Failed, Replayed(FIRST)], &[FIRST], &[RefusedButPresent]),
        (&[Failed], &[], &[]),
        (&[Failed], &[FIRST], &[RefusedButPresent]),
        (&[Rejected], &[FIRST], &[RefusedButPresent]),
        (&[Dropped], &[], &[]),
        (&[Dropped], &[FIRST], &[]),
        (&[Dropped], &[FIRST, SECOND], &[AppliedTwice]),
        (&[committed], &[FIRST], &[]),
        (&[committed], &[], &[ResolvedFalsely]),
        (&[aborted], &[], &[]),
        (&[aborted], &[FIRST], &[ResolvedFalsely]),
        (&[open], &[], &[UnkeyedUnresolved]),
        (&[open, Dropped], &[FIRST], &[KeyedUnresolved]),
    ];
    for &(answers, entries, expected) in cases {
        let found = breaches(record(answers), &books(entries));
        assert_eq!(found, expected, "{answers:?} with {entries:?}");
    }
}

#[test]
fn every_other_promise_is_checked() {
    type Tamper = fn(&mut Record, &mut Books);
    let cases: [(Tamper, Breach); 7] = [
        (|record, _| record.settled = Some(None), ResolvedFalsely),
        (
            |record, _| record.settled = Some(Some(SECOND)),
            ResolvedFalsely,
        ),
        (|record, _| record.number = 8, RefusedButPresent),
        (
            |record, _| record.calls[0].1 += Duration::from_nanos(1),
            Overran,
        ),
        (
            |_, books| _ = books.closing.insert("b".into(), 6),
            WrongBalance,
        ),
        (
            |_, books| _ = books.closing.insert("c".into(), 1),
            WrongBalance,
        ),
        (|_, books| books.left_open.push("one".into()), LeftOpen),
    ];
    for (tamper, expected) in cases {
        let (mut record, mut books) = (record(&[Dropped]), books(&[FIRST]));
        tamper(&mut record, &mut books);
        assert_eq!(breaches(record, &books), [expected]);
        assert!(Breach::ALL.iter().any(|&(shown, _)| shown == expected));
    }
}
