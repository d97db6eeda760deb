//! Closures that break the rules never make an answer false.

use mongo_txn::{Reason, Resolution, Warning, testing::Fault, with_retry};
use mongodb::{ClientSession, bson::doc, error::Error as MongoError};

use super::{logs::Logs, rig::*};

#[derive(Clone, Copy, Debug)]
enum Returns {
    Value,
    OwnError,
    /// An error that would otherwise be retried.
    NetworkError,
}

const RETURNS: [Returns; 3] = [Returns::Value, Returns::OwnError, Returns::NetworkError];

/// Writes, lets `meddle` have the session, and returns as told.
async fn meddling(
    rig: &Rig,
    returns: Returns,
    meddle: impl AsyncFn(&mut ClientSession) -> Result<(), MongoError>,
) -> Answer {
    let call = rig.call().run_with_report(async |txn| {
        rig.work(txn).await?;
        meddle(txn).await?;
        match returns {
            Returns::Value => Ok(()),
            Returns::OwnError => Err(MongoError::custom("sold out")),
            Returns::NetworkError => Err(std::io::ErrorKind::ConnectionReset.into()),
        }
    });
    call.await
}

#[tokio::test]
async fn one_that_commits_is_never_rejected_failed_or_run_again() {
    for returns in RETURNS {
        let rig = Rig::new().await;
        let commit = async |session: &mut ClientSession| session.commit_transaction().await;
        let (answer, report) = meddling(&rig, returns, commit).await;
        assert_eq!(report.warnings, [Warning::CommittedByClosure]);
        if let Returns::Value = returns {
            answer.unwrap();
        } else {
            let doubt = doubt(answer);
            assert_eq!(doubt.reason(), Reason::EndedByClosure);
            assert_eq!(doubt.resolve().await, Resolution::Committed);
        }
        rig.assert_ran_and_stored(1, 1).await;
    }
}

#[tokio::test]
async fn one_that_ignores_the_failure_of_its_own_commit_is_not_ok() {
    let rig = Rig::new().await;
    let (answer, _) = meddling(&rig, Returns::Value, async |session| {
        rig.admin(doc! { "killSessions": [session.id()] }).await?;
        session.commit_transaction().await.unwrap_err();
        Ok(())
    })
    .await;
    assert_eq!(failure(answer).reason(), Reason::EndedByClosure);
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn one_that_returns_the_lost_reply_of_its_own_commit_is_not_run_again() {
    let rig = Rig::new().await;
    rig.proxy.inject(Fault::lose_reply(COMMIT).times(2));
    let commit = async |session: &mut ClientSession| session.commit_transaction().await;
    let (answer, _) = meddling(&rig, Returns::Value, commit).await;
    assert_eq!(doubt(answer).resolve().await, Resolution::Committed);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn one_that_aborts_is_never_ok_or_run_again() {
    for returns in RETURNS {
        let rig = Rig::new().await;
        let abort = async |session: &mut ClientSession| session.abort_transaction().await;
        let (answer, _) = meddling(&rig, returns, abort).await;
        match returns {
            Returns::OwnError => drop(rejection(answer)),
            _ => assert_eq!(failure(answer).reason(), Reason::EndedByClosure),
        }
        rig.assert_ran_and_left_nothing(1).await;
    }
}

#[tokio::test]
async fn one_that_ends_the_transaction_and_goes_on_is_unknown() {
    for returns in RETURNS {
        for (commits, restarts) in [(true, true), (true, false), (false, true), (false, false)] {
            let rig = Rig::new().await;
            let (answer, _) = meddling(&rig, returns, async |session| {
                match commits {
                    true => session.commit_transaction().await?,
                    false => session.abort_transaction().await?,
                }
                if restarts {
                    session.start_transaction().await?;
                }
                rig.increment("b", session).await
            })
            .await;
            let doubt = doubt(answer);
            assert_eq!(doubt.reason(), Reason::EndedByClosure);
            assert_eq!(doubt.resolve().await, Resolution::Unknown);
            rig.assert_ran_and_stored(1, commits.into()).await;
            // The closure's second transaction is neither committed nor left open.
            rig.increment_directly("b").await;
            assert_eq!(rig.count("b").await, 1 + i32::from(!restarts));
        }
    }
}

#[tokio::test]
async fn one_that_commits_and_then_times_out_is_not_run_again() {
    let rig = Rig::new().await;
    let (answer, _) = meddling(&rig, Returns::Value, async |session| {
        session.commit_transaction().await?;
        skip(ms(31_000));
        std::future::pending().await
    })
    .await;
    assert_eq!(doubt(answer).resolve().await, Resolution::Committed);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn one_that_drops_its_first_operation_is_not_ok() {
    for then_commits in [false, true] {
        let rig = Rig::new().await;
        let silence = rig.proxy.inject(Fault::go_silent_after("update"));
        let call = rig.call().run(async |txn| {
            tokio::select! {
                done = rig.work(txn) => done,
                () = silence.wait_for_hit() => match then_commits {
                    true => ClientSession::commit_transaction(txn).await,
                    false => Ok(()),
                },
            }
        });
        assert_eq!(failure(call.await).reason(), Reason::OperationDropped);
        rig.assert_ran_and_left_nothing(1).await;
    }
}

#[tokio::test]
async fn one_that_commits_by_a_plain_command_is_not_rejected() {
    let rig = Rig::new().await;
    // The abort must answer within the call's brief wait, on a machine of any speed.
    let _frozen = FrozenClock::start();
    let admin = rig.client.database("admin");
    let commit = async |session: &mut ClientSession| {
        let command = admin.run_command(doc! { COMMIT: 1 });
        command.session(session).await.map(drop)
    };
    let (answer, report) = meddling(&rig, Returns::OwnError, commit).await;
    assert_eq!(doubt(answer).reason(), Reason::EndedByClosure);
    assert_eq!(report.outcome, mongo_txn::Outcome::Unknown);
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn one_that_is_always_busy_still_meets_its_deadline() {
    let rig = Rig::new().await;
    let call = rig
        .call()
        .deadline(LIMIT)
        .run(async |txn| -> Result<(), MongoError> {
            rig.work(txn).await?;
            skip(LIMIT);
            for _ in 0..10_000_000 {
                tokio::task::coop::consume_budget().await;
            }
            panic!("the deadline did not end the attempt")
        });
    assert_eq!(failure(call.await).reason(), Reason::DeadlineExceeded);
    rig.assert_ran_and_left_nothing(1).await;
}

#[tokio::test]
async fn one_that_ignores_a_network_error_does_not_commit_half_of_its_work() {
    for passing in [0, 1] {
        let rig = Rig::new().await;
        let lost = Fault::lose_request("update").skip(passing);
        rig.proxy.inject(lost);
        let call = rig.call().run(async |txn| {
            let _ = rig.work(txn).await;
            let _ = rig.increment("b", txn).await;
            Ok::<_, MongoError>(())
        });
        call.await.unwrap();
        assert!(rig.runs() >= 2);
        assert_eq!((rig.count("a").await, rig.count("b").await), (1, 1));
    }
}

#[tokio::test]
async fn one_that_ignores_a_duplicate_key_is_told_so() {
    let rig = Rig::new().await;
    let call = rig.call().run(async |txn| {
        rig.duplicate_work(txn).await.unwrap_err();
        Ok::<_, MongoError>(())
    });
    let failure = failure(call.await);
    assert_eq!(failure.reason(), Reason::KeptAborting);
    let pauses = retries(failure.report()).into_iter().map(|(_, ms)| ms);
    assert!(pauses.sum::<u128>() < 500);
    let advice = match failure.report().history[4].duration < ms(1000) {
        true => "the likely cause is that the closure ignored an error",
        false => "check that the closure returns every driver error",
    };
    assert_says(failure, advice);
    rig.assert_ran_and_left_nothing(5).await;
}

#[tokio::test]
async fn one_that_forgets_the_session_draws_a_warning() {
    let (rig, logs) = (Rig::new().await, Logs::capture());
    let call = rig.call().run_with_report(async |_txn| {
        rig.count_run();
        rig.increment_directly("a").await;
        Ok::<_, MongoError>(())
    });
    let (answer, report) = call.await;
    answer.unwrap();
    assert_eq!(report.warnings, [Warning::SessionUnused]);
    assert_says(logs.text(), "add `.session(&mut *txn)`");
    rig.assert_ran_and_stored(1, 1).await;
}

#[tokio::test]
async fn each_attempt_gets_what_the_closure_owns_afresh() {
    let rig = &Rig::new().await;
    let mut items = vec![doc! { "_id": 1 }, doc! { "_id": 2 }, doc! { "_id": 3 }];
    let call = with_retry(&rig.client, async move |txn| {
        while let Some(item) = items.pop() {
            rig.counters.insert_one(item).session(&mut *txn).await?;
        }
        rig.contended_work(txn, 1).await
    });
    call.await.unwrap();
    assert_eq!(rig.documents_in("counters").await, 2 + 3);
    rig.assert_ran_and_stored(2, 1).await;
}

#[tokio::test]
async fn a_nested_call_is_refused_unless_it_is_allowed() {
    let rig = Rig::new().await;
    let outer = with_retry(&rig.client, async |txn| {
        rig.work(txn).await?;
        let inner = with_retry(&rig.client, async |txn| rig.work(txn).await);
        let refusal = failure(inner.await);
        assert_eq!(
            (refusal.reason(), refusal.attempts()),
            (Reason::NestedCall, 0)
        );
        assert_says(refusal, "allow_nested()");

        let allowed = rig.call().allow_nested();
        allowed
            .run(async |txn| rig.increment("b", txn).await)
            .await?;
        anyhow::Ok(())
    });
    outer.await.unwrap();
    rig.assert_ran_and_stored(1, 1).await;
    assert_eq!(rig.count("b").await, 1);
}
