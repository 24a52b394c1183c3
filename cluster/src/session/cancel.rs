//! Cancels a session's running statement, from another connection or after its timeout.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use stardb_storage::Micros;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
struct State {
    /// Replaced only once it has been used, so that it also reaches cursors opened earlier.
    token: CancellationToken,
    is_running: bool,
    timer: Option<AbortHandle>,
    timed_out: bool,
}

#[derive(Default)]
pub struct Canceller(Mutex<State>);

impl Canceller {
    /// Does nothing while the session is idle.
    pub fn cancel(&self) {
        let state = self.0.lock();
        if state.is_running {
            state.token.cancel();
        }
    }

    pub fn token(&self) -> CancellationToken {
        self.0.lock().token.clone()
    }

    pub(super) fn start(self: &Arc<Self>, timeout: Option<Micros>) {
        let mut state = self.0.lock();
        if state.is_running {
            return;
        }
        if state.token.is_cancelled() {
            state.token = CancellationToken::new();
        }
        (state.is_running, state.timed_out) = (true, false);
        state.timer = timeout.map(|micros| {
            let canceller = self.clone();
            let timer = async move {
                tokio::time::sleep(Duration::from_micros(micros as u64)).await;
                canceller.0.lock().timed_out = true;
                canceller.cancel();
            };
            tokio::spawn(timer).abort_handle()
        });
    }

    /// Ends the statement, and says whether it had run out of time.
    pub(super) fn stop(&self) -> bool {
        let mut state = self.0.lock();
        state.is_running = false;
        state.timer.take().inspect(AbortHandle::abort);
        std::mem::take(&mut state.timed_out)
    }
}
