//! Code that no longer fits a stored saga is refused before it runs anything.

use futures_util::future::join_all;
use mongo_txn::saga::{Saga, SagaErrorKind, Sagas, Status, Stop};

use super::{World, confirm};

async fn run(world: &World, saga: &Saga, script: &str) -> Result<(), Stop> {
    for word in script.split(' ') {
        let nothing = async |_: &mut _| anyhow::Ok(());
        match word {
            "crash" => world.crash().await,
            "a/no-undo" => saga.transaction("a", nothing).required().await?,
            "a/action" => {
                saga.action("a", async |_| Ok(()))
                    .undo(async |_, ()| Ok(()))
                    .required()
                    .await?
            }
            "a/optional" => {
                let step = saga.transaction("a", nothing).undo(async |_, ()| Ok(()));
                step.optional().await?;
            }
            "a/number" => {
                let step = saga.transaction("a", async |_| anyhow::Ok(1));
                step.undo(async |_, _| Ok(())).required().await?;
            }
            name => world.step(saga, name).await?,
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_kind_of_change_is_a_mismatch_and_the_old_code_still_finishes() {
    let changes = [
        (
            "a renamed c",
            "stored step is \"b\", but the code runs \"renamed\"",
        ),
        ("b a c", "stored step is \"a\", but the code runs \"b\""),
        (
            "a new b c",
            "stored step is \"b\", but the code runs \"new\"",
        ),
        ("a", "stored step is \"b\", but the code ends before it"),
        ("a/no-undo b c", "undoable: false"),
        ("a/action b c", "kind: Action"),
        ("a/optional b c", "required: false"),
        (
            "a/number b c",
            "the type of the result of step \"a\" has changed",
        ),
    ];
    join_all(changes.map(async |(changed, message)| {
        let world = &World::new().await;
        let script = |script| {
            world
                .start()
                .run(async move |saga, ()| run(world, saga, script).await)
        };
        world.until_crash(script("a b crash")).await;
        let error = script(changed).await.unwrap_err();
        assert_eq!(error.kind(), SagaErrorKind::Mismatch);
        assert!(error.to_string().contains(message), "{error}");
        assert_eq!(world.trace().await, "a b");
        confirm(
            script("a b c").await,
            Status::Completed,
            "a:done b:done c:done",
        );
        assert_eq!(world.trace().await, "a b c");
    }))
    .await;
}

#[tokio::test]
async fn a_saga_whose_code_is_gone_can_be_resolved() {
    let world = World::new().await;
    let lasting = Sagas::new(&world.runner).saga("other", "held", &());
    let held = lasting.run(async |saga, ()| run(&world, saga, "crash").await);
    world.until_crash(held).await;
    let refused = world.sagas.resolve("held", "no").await.unwrap_err();
    assert_eq!(refused.kind(), SagaErrorKind::WrongStatus);

    let first = world
        .start()
        .run(async |saga, ()| run(&world, saga, "a crash").await);
    world.until_crash(first).await;
    world.lease_expiry().await;
    let other_input = world.sagas.recover("test", async |_, n: i32| Ok(n)).await;
    let refused = other_input.unwrap().remove(0).result;
    assert_eq!(refused.unwrap_err().kind(), SagaErrorKind::Mismatch);
    world.lease_expiry().await;
    world.sagas.resolve("id", "checked").await.unwrap();
    confirm(world.sagas.show("id").await, Status::Resolved, "a:done");
}
