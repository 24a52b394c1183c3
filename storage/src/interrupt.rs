//! Stops long work from deep inside, as PostgreSQL's `CHECK_FOR_INTERRUPTS` does.
//!
//! [`watch`] runs some work under a watcher. A loop that may be long calls [`tick`], and code that is about to make a
//! large value calls [`reserve`]. Both ask each enclosing watcher, giving it the bytes that the thread has allocated
//! since its work began. If a watcher refuses, the stack unwinds to its `watch`, which returns the error. Outside any
//! `watch` the two calls do nothing.
//!
//! Code that must not be left half done runs under [`shield`].

#![expect(unsafe_code, reason = "a thread-local can hold a borrowed watcher only as a pointer")]

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use crate::{Error, Result};

/// [`tick`] asks the watchers after this many calls, or this many new bytes.
const TICKS: u32 = 256;
const TICK_BYTES: isize = 1 << 20;

struct Scope<'a> {
    watcher: &'a dyn Fn(usize) -> Result<()>,
    allocated_at_start: isize,
    outer: *const Scope<'static>,
}

/// Unwinds to the scope at some address.
struct Interruption {
    scope: usize,
    error: Error,
}

thread_local! {
    static INNERMOST: Cell<*const Scope<'static>> = const { Cell::new(ptr::null()) };
    /// The bytes that this thread has allocated, less those that it has freed.
    static ALLOCATED: Cell<isize> = const { Cell::new(0) };
    /// The ticks left until the watchers are asked, and the value of `ALLOCATED` at which they are asked sooner.
    static NEXT_CHECK: Cell<(u32, isize)> = const { Cell::new((0, 0)) };
}

/// The process's allocator calls this for each block, with a negative size for one that is freed.
#[inline]
pub fn count_allocation(bytes: isize) {
    ALLOCATED.set(ALLOCATED.get().wrapping_add(bytes));
}

/// Puts the earlier scope back, also when the stack unwinds.
struct Restore(*const Scope<'static>);

impl Drop for Restore {
    fn drop(&mut self) {
        INNERMOST.set(self.0);
    }
}

pub fn watch<T>(watcher: &dyn Fn(usize) -> Result<()>, work: impl FnOnce() -> T) -> Result<T> {
    let scope = Scope { watcher, allocated_at_start: ALLOCATED.get(), outer: INNERMOST.get() };
    let address = ptr::from_ref(&scope);
    let _restore = Restore(INNERMOST.replace(address.cast()));
    NEXT_CHECK.set((NEXT_CHECK.get().0, scope.allocated_at_start + TICK_BYTES));
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| match payload.downcast_ref::<Interruption>() {
        Some(interruption) if interruption.scope == address.addr() => interruption.error.clone(),
        _ => resume_unwind(payload),
    })
}

/// Whether anything could interrupt the calling thread.
pub fn is_watched() -> bool {
    !INNERMOST.get().is_null()
}

/// Whether an unwinding that has been caught is an interruption, which must go on to its `watch`.
pub fn is_interruption(payload: &(dyn Any + Send)) -> bool {
    payload.is::<Interruption>()
}

/// Runs `work` so that the enclosing watchers can neither interrupt it nor count its memory.
pub fn shield<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore(INNERMOST.replace(ptr::null()));
    let allocated = ALLOCATED.get();
    let result = work();
    ALLOCATED.set(allocated);
    result
}

/// Asks the watchers whether the work may go on and allocate some more bytes.
pub fn reserve(bytes: usize) {
    let allocated = ALLOCATED.get();
    NEXT_CHECK.set((TICKS, allocated + TICK_BYTES));
    let mut next = INNERMOST.get();
    // SAFETY: a scope is in the list only while the `watch` that owns it is on this thread's stack.
    while let Some(scope) = unsafe { next.as_ref() } {
        let used = allocated.wrapping_sub(scope.allocated_at_start).max(0) as usize;
        if let Err(error) = (scope.watcher)(used.saturating_add(bytes)) {
            resume_unwind(Box::new(Interruption { scope: next.addr(), error }));
        }
        next = scope.outer;
    }
}

/// Asks the watchers whether the work may go on.
pub fn check() {
    reserve(0);
}

/// [`check`] for a loop whose steps are short.
#[inline]
pub fn tick() {
    match NEXT_CHECK.get() {
        (left @ 1.., most) if ALLOCATED.get() < most => NEXT_CHECK.set((left - 1, most)),
        _ => check(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_ends_the_work_of_the_watcher_that_has_asked_for_it() {
        let at_most = |most: usize| move |bytes| if bytes > most { Err(Error::StateLimit(most)) } else { Ok(()) };
        let nested = |outer: usize, inner: usize| {
            format!(
                "{:?}",
                watch(&at_most(outer), || {
                    count_allocation(10);
                    watch(&at_most(inner), || reserve(5))
                })
            )
        };
        assert_eq!(nested(15, 5), "Ok(Ok(()))");
        assert_eq!(nested(15, 4), "Ok(Err(StateLimit(4)))");
        assert_eq!(nested(14, 5), "Err(StateLimit(14))");
        assert!(watch(&at_most(0), || shield(|| reserve(1))).is_ok());
        assert!(watch(&|_| Err(Error::Cancelled), || (0..=TICKS).for_each(|_| tick())).is_err());
    }
}
