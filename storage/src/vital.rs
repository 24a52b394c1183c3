//! Work that the server cannot do without. A panic in it ends the process, whose restart recovers from the disk.
//! Going on would leave clients waiting for ever, or serve a state that nobody can vouch for.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// `EX_SOFTWARE` of `sysexits.h`.
const EXIT_CODE: i32 = 70;

pub fn run<T>(name: &str, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| exit(format_args!("the {name} has panicked")))
}

pub fn exit(reason: impl std::fmt::Display) -> ! {
    tracing::error!("the server stops, because {reason}");
    std::process::exit(EXIT_CODE)
}

/// The name of the background work that tests have asked to panic, or nothing.
#[cfg(debug_assertions)]
pub static DOOMED: parking_lot::Mutex<String> = parking_lot::Mutex::new(String::new());

/// Each round of background work starts with this, which in a debug build is where a test can make it panic.
#[inline]
pub fn begin_round(name: &str) {
    #[cfg(debug_assertions)]
    assert!(*DOOMED.lock() != name, "a test has asked the {name} to panic");
    _ = name;
}
