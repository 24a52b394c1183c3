//! Cancels a session's running statement: from another connection, after its timeout, or when its user is dropped.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use stardb_storage::Micros;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
struct State {
    /// Each statement has its own token, so a cursor is not ended with a statement that does not read it.
    token: CancellationToken,
    /// The token of the cursor that the statement reads.
    cursor: Option<CancellationToken>,
    is_running: bool,
    deadline: Option<Instant>,
    timer: Option<AbortHandle>,
    timed_out: bool,
}

pub struct Canceller {
    /// Cancelled when the session's user is dropped, and with it every statement and cursor.
    pub(crate) login: CancellationToken,
    /// Runs the timers. A timer task on the statement's own thread could not fire while the statement computes.
    timers: Handle,
    state: Mutex<State>,
}

impl Canceller {
    pub(crate) fn new(login: CancellationToken, timers: Handle) -> Arc<Self> {
        Arc::new(Self { login, timers, state: Mutex::default() })
    }

    /// Does nothing while the session is idle.
    pub fn cancel(&self) {
        let state = self.state.lock();
        if state.is_running {
            state.cursor.iter().chain([&state.token]).for_each(CancellationToken::cancel);
        }
    }

    pub fn token(&self) -> CancellationToken {
        self.state.lock().token.clone()
    }

    /// Starts a statement, and says whether none was running.
    pub(crate) fn start(self: &Arc<Self>, timeout: Option<Micros>) -> bool {
        let mut state = self.state.lock();
        let is_new = !state.is_running;
        if is_new {
            state.deadline =
                timeout.and_then(|micros| Instant::now().checked_add(Duration::from_micros(micros as u64)));
            self.arm(&mut state);
        }
        is_new
    }

    /// Starts a statement with the token of the last, and says whether it could: that must not have had a timeout.
    pub(crate) fn restart(&self, token: &CancellationToken) -> bool {
        let mut state = self.state.lock();
        let is_possible = state.deadline.is_none() && state.token == *token && !token.is_cancelled();
        state.is_running |= is_possible;
        is_possible
    }

    /// Resumes the last statement with what is left of its timeout, because its commit has to wait.
    pub(crate) fn resume(self: &Arc<Self>) -> CancellationToken {
        let mut state = self.state.lock();
        if !state.is_running {
            self.arm(&mut state);
        }
        state.token.clone()
    }

    fn arm(self: &Arc<Self>, state: &mut State) {
        state.token = self.login.child_token();
        state.is_running = true;
        state.timed_out = false;
        state.timer = state.deadline.map(|deadline| {
            let canceller = self.clone();
            let timer = async move {
                tokio::time::sleep_until(deadline).await;
                canceller.state.lock().timed_out = true;
                canceller.cancel();
            };
            self.timers.spawn(timer).abort_handle()
        });
    }

    /// Has a cancel of the running statement also reach a cursor's work.
    pub(crate) fn attach(&self, cursor: &CancellationToken) {
        self.state.lock().cursor = Some(cursor.clone());
    }

    /// Ends the statement, and says whether it had run out of time.
    pub(crate) fn stop(&self) -> bool {
        let mut state = self.state.lock();
        state.is_running = false;
        state.cursor = None;
        if let Some(timer) = state.timer.take() {
            timer.abort();
        }
        std::mem::take(&mut state.timed_out)
    }
}
