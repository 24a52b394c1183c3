//! Spreads a query's work over the cores.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

/// Expressions are evaluated by recursion, and unused stack costs nothing.
const STACK_BYTES: usize = 64 << 20;

/// The threads that help the calling one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Helpers {
    None,
    /// Those of the pool that come free. Other work waits for them, so each item must be quick.
    Pool,
    /// Threads that are started for this work, which may then take any time.
    Own,
}

impl Helpers {
    /// Maps `items` in order.
    pub fn map<I: Sync, T: Send, E: Send>(
        self,
        items: &[I],
        work: impl Fn(&I) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        if self == Self::None || items.len() < 2 {
            return items.iter().map(work).collect();
        }
        let next = AtomicUsize::new(0);
        let done = Mutex::new(Vec::with_capacity(items.len()));
        let take_items = || {
            while let position = next.fetch_add(1, Ordering::Relaxed)
                && let Some(item) = items.get(position)
            {
                let outcome = work(item);
                if outcome.is_err() {
                    next.store(items.len(), Ordering::Relaxed);
                }
                done.lock().push((position, outcome));
            }
        };
        let threads = rayon::current_num_threads().min(items.len());
        if self == Self::Pool {
            rayon::in_place_scope(|scope| {
                // Every pool thread is woken, since any one of them may share this thread's core.
                (0..threads).for_each(|_| scope.spawn(|_| take_items()));
                take_items();
            });
        } else {
            std::thread::scope(|scope| {
                for _ in 1..threads {
                    // If no thread can be started, this one does all of the work.
                    let helper = std::thread::Builder::new().name("scan".to_owned()).stack_size(STACK_BYTES);
                    _ = helper.spawn_scoped(scope, take_items);
                }
                take_items();
            });
        }
        let mut done = done.into_inner();
        done.sort_by_key(|(position, _)| *position);
        done.into_iter().map(|(_, outcome)| outcome).collect()
    }
}
