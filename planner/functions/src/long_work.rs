//! How a statement stays cancellable, and lets other connections go on, while its work takes long.
//!
//! Our own loops [check](interrupt) whether to stop. Code that does not, such as a regular expression or a polygon
//! overlay on a large value, runs [`detached`], so that the statement can end without it.

use std::cell::Cell;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use parking_lot::Mutex;
use stardb_storage::{self as storage, interrupt};
use stardb_types::{Code, Error, Result};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

/// How often a waiting thread checks whether it has been interrupted.
pub const CHECK_EVERY: Duration = Duration::from_millis(10);
/// No work is detached while this many threads are still finishing for statements that have ended.
const MAX_ABANDONED: usize = 64;

/// So many threads wait for further work, since starting one takes longer than most calls do.
const MAX_IDLE: usize = 2;

type Job = Box<dyn FnOnce() + Send>;

static ABANDONED: AtomicUsize = AtomicUsize::new(0);
/// A thread ends when its sender is dropped.
static IDLE: Mutex<Vec<mpsc::Sender<Job>>> = Mutex::new(Vec::new());

thread_local! {
    static IS_DETACHED: Cell<bool> = const { Cell::new(false) };
    static IS_REPEATABLE: Cell<bool> = const { Cell::new(false) };
}

/// Runs work whose success or failure must not depend on the server's load. A continuous query evaluates a row when the
/// row enters and again when it leaves, and the two results must cancel out.
pub fn repeatably<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_REPEATABLE.set(self.0);
        }
    }

    let _restore = Restore(IS_REPEATABLE.replace(true));
    work()
}

pub fn is_repeatable() -> bool {
    IS_REPEATABLE.get()
}

/// Runs long work without holding up the other tasks of the calling thread.
pub fn blocking<T>(is_long: bool, work: impl FnOnce() -> T) -> T {
    if is_long { tokio::task::block_in_place(work) } else { work() }
}

/// Waits for a future on a thread that may block. The wait can be interrupted.
pub fn block_on<T>(tasks: &Handle, future: impl Future<Output = T>) -> T {
    let watched = async {
        let mut future = pin!(future);
        loop {
            match tokio::time::timeout(CHECK_EVERY, &mut future).await {
                Ok(outcome) => return outcome,
                Err(_) => interrupt::check(),
            }
        }
    };
    blocking(true, || tasks.block_on(watched))
}

/// Runs some work, which a cancel ends at its next check.
pub fn cancellable<T>(cancel: &CancellationToken, work: impl FnOnce() -> T) -> Result<T> {
    let watcher = |_| if cancel.is_cancelled() { Err(storage::Error::Cancelled) } else { Ok(()) };
    interrupt::watch(&watcher, work).map_err(|_| Error::cancelled())
}

/// Like [`cancellable`] for a future, which a cancel also ends while the future waits.
pub async fn until_cancelled<T>(cancel: &CancellationToken, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = pin!(work);
    let watched = std::future::poll_fn(|context| {
        cancellable(cancel, || work.as_mut().poll(context)).unwrap_or_else(|error| Poll::Ready(Err(error)))
    });
    cancel.run_until_cancelled(watched).await.ok_or_else(Error::cancelled)?
}

/// Like [`until_cancelled`], but in a task of its own, for work that may run for long between two checks.
pub async fn spawn_until_cancelled<T: Send + 'static>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let task_cancel = cancel.clone();
    let task = SpawnedTask::spawn(async move { until_cancelled(&task_cancel, work).await });
    cancel.run_until_cancelled(task).await.ok_or_else(Error::cancelled)?.map_err(|_| Error::panicked())?
}

/// Waits for another thread's message, or returns `None` if that thread ends without sending. The wait can be
/// interrupted.
pub fn receive<T>(receiver: &mpsc::Receiver<T>) -> Option<T> {
    blocking(true, || {
        loop {
            match receiver.recv_timeout(CHECK_EVERY) {
                Err(mpsc::RecvTimeoutError::Timeout) => interrupt::check(),
                received => return received.ok(),
            }
        }
    })
}

/// The state that a detached thread shares with its caller.
#[derive(Default)]
struct Detachment {
    thread_id: AtomicU32,
    is_abandoned: AtomicBool,
}

impl Drop for Detachment {
    fn drop(&mut self) {
        ABANDONED.fetch_sub(usize::from(*self.is_abandoned.get_mut()), Ordering::Relaxed);
    }
}

/// Abandons the thread if its caller is interrupted.
struct AbandonGuard(Arc<Detachment>);

impl Drop for AbandonGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            ABANDONED.fetch_add(1, Ordering::Relaxed);
            self.0.is_abandoned.store(true, Ordering::Relaxed);
            thread_priority::lower(self.0.thread_id.load(Ordering::Relaxed));
        }
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the C library is the only way to a thread's id and priority")]
mod thread_priority {
    pub fn own_id() -> u32 {
        // SAFETY: `gettid` takes no argument and cannot fail.
        unsafe { libc::gettid() as u32 }
    }

    pub fn lower(thread_id: u32) {
        // Zero would mean the calling thread.
        if thread_id != 0 {
            // SAFETY: `setpriority` takes no pointer. If the thread has ended, the call merely fails.
            unsafe { libc::setpriority(libc::PRIO_PROCESS, thread_id, 19) };
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod thread_priority {
    pub fn own_id() -> u32 {
        0
    }

    pub fn lower(_: u32) {}
}

/// Runs some work on another thread and waits for it. If the caller is interrupted meanwhile, that thread ends at its
/// own next check, and until then runs at the lowest priority.
pub fn detached<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    if IS_DETACHED.get() {
        return work();
    }
    let is_repeatable = is_repeatable();
    if !is_repeatable && ABANDONED.load(Ordering::Relaxed) >= MAX_ABANDONED {
        let message = format_args!("the work of {MAX_ABANDONED} cancelled statements is still ending");
        return Err(Code::ConfigurationLimitExceeded.error(message).hint("Try again later."));
    }
    let (sender, receiver) = mpsc::sync_channel(1);
    let guard = AbandonGuard(Arc::default());
    let detachment = guard.0.clone();
    let tasks = Handle::try_current().ok();
    let run = move || {
        IS_DETACHED.set(true);
        IS_REPEATABLE.set(is_repeatable);
        detachment.thread_id.store(thread_priority::own_id(), Ordering::Relaxed);
        let _may_start_tasks = tasks.as_ref().map(Handle::enter);
        let watcher = |_| match detachment.is_abandoned.load(Ordering::Relaxed) {
            true => Err(storage::Error::Cancelled),
            false => Ok(()),
        };
        _ = sender.send(interrupt::watch(&watcher, work));
    };
    let idle = IDLE.lock().pop();
    let jobs = idle.map_or_else(start_thread, Ok)?;
    jobs.send(Box::new(run)).map_err(|_| Error::panicked())?;
    let outcome = receive(&receiver).ok_or_else(Error::panicked)?;
    let mut idle = IDLE.lock();
    if idle.len() < MAX_IDLE {
        idle.push(jobs);
    }
    outcome?
}

fn start_thread() -> Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().name("long work".to_owned()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || jobs.into_iter().for_each(|job| job()));
    started.map_err(|error| Code::OutOfMemory.error(format_args!("a thread cannot be started: {error}")))?;
    Ok(sender)
}

/// The stack of a thread that plans. Planning recurses over a statement, whose depth the parser bounds, and
/// unused stack costs nothing.
pub const STACK_BYTES: usize = 256 << 20;
