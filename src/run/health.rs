//! Holds retries back while the server is unwell.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use mongodb::{Client, bson::doc};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until, timeout},
};

/// How long a verdict stands, and so the time between checks.
const INTERVAL: Duration = Duration::from_millis(500);

/// A check that takes longer than this has failed.
const CHECK_LIMIT: Duration = Duration::from_secs(5);

/// A recovery action may page someone, so it is not repeated with every check.
const RECOVERY_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) type Action<T> = Box<dyn Fn(Client) -> BoxFuture<'static, T> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Health {
    pub check: Option<Action<bool>>,
    pub recovery: Option<Action<()>>,
    /// Held through a check and a recovery, so that one call runs them on behalf of all.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    verdict: Option<(bool, Instant)>,
    recovered_at: Option<Instant>,
}

impl Health {
    pub(super) async fn wait_until_well(&self, client: &Client) {
        let mut state = self.state.lock().await;
        loop {
            match state.verdict {
                Some((true, at)) if at.elapsed() < INTERVAL => return,
                Some((false, at)) => {
                    self.recover(client, &mut state).await;
                    sleep_until(at + INTERVAL).await;
                }
                _ => {}
            }
            let well = self.is_well(client).await;
            state.verdict = Some((well, Instant::now()));
            if well {
                state.recovered_at = None;
            }
        }
    }

    async fn is_well(&self, client: &Client) -> bool {
        let check = async {
            match &self.check {
                Some(check) => check(client.clone()).await,
                None => {
                    let admin = client.database("admin");
                    admin.run_command(doc! { "ping": 1 }).await.is_ok()
                }
            }
        };
        let verdict = timeout(CHECK_LIMIT, AssertUnwindSafe(check).catch_unwind()).await;
        matches!(verdict, Ok(Ok(true)))
    }

    async fn recover(&self, client: &Client, state: &mut State) {
        let (Some((_, checked_at)), Some(recovery)) = (state.verdict, &self.recovery) else {
            return;
        };
        let recent = |at: Instant| at.elapsed() < RECOVERY_INTERVAL;
        // An old verdict is from an earlier spell of trouble, and needs checking first.
        if checked_at.elapsed() >= INTERVAL || state.recovered_at.is_some_and(recent) {
            return;
        }
        let recovery = AssertUnwindSafe(async { recovery(client.clone()).await });
        if recovery.catch_unwind().await.is_err() {
            tracing::error!("the recovery action panicked");
        }
        state.recovered_at = Some(Instant::now());
    }
}
