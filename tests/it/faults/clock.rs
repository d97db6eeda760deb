//! Control of the runtime's clock, for tests whose servers run in real time.

use std::time::Duration;

use futures_util::FutureExt;

/// Moves this runtime's clock on, so that a limit fires at a chosen point on a machine of any speed.
pub fn skip(time: Duration) {
    tokio::time::pause();
    let _ = tokio::time::advance(time).now_or_never();
    tokio::time::resume();
}

/// Stops this runtime's clock until it is dropped, however slow the machine is. After 20 real
/// seconds the clock moves again, so that a test which needs it to fails instead of hanging.
pub struct FrozenClock {
    since: tokio::time::Instant,
    _thaw: std::sync::mpsc::Sender<()>,
}

impl FrozenClock {
    pub fn start() -> Self {
        // A paused clock jumps to the next timer, unless a blocking task is running.
        let (_thaw, thawed) = std::sync::mpsc::channel();
        tokio::task::spawn_blocking(move || thawed.recv_timeout(Duration::from_secs(20)));
        tokio::time::pause();
        let since = tokio::time::Instant::now();
        Self { since, _thaw }
    }

    pub fn elapsed(&self) -> Duration {
        self.since.elapsed()
    }
}

impl Drop for FrozenClock {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            tokio::time::resume();
        }
    }
}
