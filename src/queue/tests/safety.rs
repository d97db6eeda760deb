//! No deadlock, no starvation, and no place kept by a call that has gone.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tokio::time::{Instant, sleep, timeout};

use super::ms;
use crate::{
    lock,
    queue::{KeyTable, Lane, Line, Place},
};

#[derive(Clone, Debug)]
struct Call {
    keys: Vec<u64>,
    arrives: u64,
    works: u64,
    /// The pause after each attempt that conflicts.
    conflicts: Vec<u64>,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Commits,
    Panics,
    DroppedAfter(u64),
}

fn calls() -> impl Strategy<Value = Vec<Call>> {
    let fate = prop_oneof![
        4 => Just(Fate::Commits),
        1 => Just(Fate::Panics),
        2 => (0..80_u64).prop_map(Fate::DroppedAfter),
    ];
    let works = prop_oneof![20 => 0..12_u64, 1 => 100..400_u64];
    let parts = (
        vec(0..5_u64, 1..5),
        0..60_u64,
        works,
        vec(0..30_u64, 0..4),
        fate,
    );
    let call = parts.prop_map(|(keys, arrives, works, conflicts, fate)| Call {
        keys,
        arrives,
        works,
        conflicts,
        fate,
    });
    vec(call, 1..60)
}

/// Runs every call to its fate, and counts the times that two worked on one key at once.
fn play(calls: Vec<Call>, line: impl Fn(&Call) -> Line) -> usize {
    let (in_use, clashes) = (
        Arc::new(Mutex::new(HashSet::new())),
        Arc::new(Mutex::new(0)),
    );
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let tasks = Vec::from_iter(calls.into_iter().map(|call| {
            let (line, in_use, clashes) = (line(&call), in_use.clone(), clashes.clone());
            let fate = call.fate;
            let life = async move {
                sleep(ms(call.arrives)).await;
                let mut place = Place::new(line);
                for pause in call.conflicts.iter().map(Some).chain([None]) {
                    place.enter().await;
                    let keys = HashSet::<u64>::from_iter(call.keys.clone());
                    *lock(&clashes) += usize::from(!lock(&in_use).is_disjoint(&keys));
                    lock(&in_use).extend(&keys);
                    let working = scopeguard::guard((), |()| {
                        lock(&in_use).retain(|key| !keys.contains(key));
                    });
                    let _ = timeout(ms(call.works), place.watch()).await;
                    if fate == Fate::Panics {
                        std::panic::resume_unwind(Box::new(()));
                    }
                    drop(working);
                    place.work_done();
                    let Some(pause) = pause else { break };
                    place.conflicted(ms(*pause));
                    sleep(ms(*pause)).await;
                }
                place.committed();
            };
            let limit = match fate {
                Fate::DroppedAfter(limit) => limit,
                _ => 3_600_000,
            };
            (fate, tokio::spawn(timeout(ms(limit), life)))
        }));
        for (fate, task) in tasks {
            match (fate, task.await) {
                (Fate::Commits, ended) => assert!(matches!(ended, Ok(Ok(()))), "never got a turn"),
                (Fate::Panics, ended) => assert!(ended.is_err(), "never got a turn"),
                (Fate::DroppedAfter(_), ended) => assert!(ended.is_ok()),
            }
        }
    });
    *lock(&clashes)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn keys_in_any_order_exclude_each_other_and_all_are_freed(calls in calls()) {
        let table = Arc::<Mutex<KeyTable>>::default();
        let clashes = play(calls, |call| Line::Keys(table.clone(), call.keys.clone().into()));
        prop_assert_eq!(clashes, 0);
        prop_assert!(lock(&table).is_empty());
    }

    #[test]
    fn a_lane_lets_every_call_through_and_ends_empty(calls in calls()) {
        let lane = Arc::<Mutex<Lane>>::default();
        play(calls, |_| Line::Lane(lane.clone()));
        prop_assert!(lock(&lane).is_empty());
    }
}

fn place(table: &Arc<Mutex<KeyTable>>, keys: &[u64]) -> Place {
    Place::new(Line::Keys(table.clone(), keys.into()))
}

#[tokio::test(start_paused = true)]
async fn a_call_that_needs_two_keys_is_not_starved_by_calls_that_need_one() {
    let table = Arc::default();
    // Both keys are always wanted, and never fall free at the same moment.
    for (key, offset) in [(1, 0), (1, 1), (2, 5), (2, 6)] {
        let table = Arc::clone(&table);
        tokio::spawn(async move {
            sleep(ms(offset)).await;
            loop {
                let mut place = place(&table, &[key]);
                place.enter().await;
                sleep(ms(10)).await;
            }
        });
    }
    sleep(ms(22)).await;
    assert_eq!(
        timeout(ms(100), place(&table, &[1, 2]).enter()).await,
        Ok(true)
    );
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_held_key_does_not_block_the_waiters_other_key() {
    let table = Arc::default();
    let mut holder = place(&table, &[1]);
    holder.enter().await;
    let mut waiter = place(&table, &[2, 1]);
    tokio::spawn(async move { waiter.enter().await });
    for _ in 0..60 {
        sleep(ms(1000)).await;
        assert_eq!(
            timeout(ms(1), place(&table, &[2, 3]).enter()).await,
            Ok(false)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn turns_go_to_the_oldest_call_and_not_to_the_first_to_ask() {
    let (table, start) = (Arc::default(), Instant::now());
    let mut holder = place(&table, &[1]);
    holder.enter().await;
    let turns = Vec::from_iter((0..5).map(|age| {
        let mut place = place(&table, &[1]);
        tokio::spawn(async move {
            sleep(ms(5 - age)).await;
            place.enter().await;
            sleep(ms(10)).await;
            start.elapsed()
        })
    }));
    sleep(ms(10)).await;
    drop(holder);
    let ended = futures_util::future::try_join_all(turns).await.unwrap();
    assert_eq!(ended, [20, 30, 40, 50, 60].map(ms));
}
