//! The memory of running statements: one pool that all of them reserve from.
//!
//! Sorts, joins and groups reserve what they hold. A function does not, so it is [metered](QueryMemory::metered) by
//! what it allocates. Memory that escapes both shows in the size of the process, and while the process is over its
//! limit, no large reservation is granted.

use std::cell::OnceCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::common::DataFusionError;
use datafusion::execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use stardb_storage::{self as storage, interrupt};
use stardb_types::{Result, bail};

use crate::long_work;

/// Less than this is granted even when the process is over its limit.
pub const SMALL_BYTES: usize = 1 << 20;
/// One step of a query may make values of this size under any memory limit.
const USUAL_VALUE_BYTES: usize = 32 << 20;
/// A function may allocate this much without asking the pool.
const UNMETERED_BYTES: usize = 8 << 20;

/// About what an entry of a map or a tree takes besides its bytes.
pub const ENTRY_BYTES: usize = 64;

#[derive(Debug)]
pub struct QueryMemory {
    pool: GreedyMemoryPool,
    pub limit: usize,
    is_over_limit: AtomicBool,
}

/// A reservation of query memory for something other than an operator. Dropping it releases the memory.
pub struct ReservedMemory(MemoryReservation);

impl ReservedMemory {
    pub fn resize(&self, bytes: usize) -> Result<()> {
        Ok(self.0.try_resize(bytes)?)
    }
}

impl QueryMemory {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { pool: GreedyMemoryPool::new(limit), limit, is_over_limit: AtomicBool::new(false) })
    }

    /// Records whether the whole process is over the memory limit.
    pub fn set_over_limit(&self, is_over_limit: bool) {
        self.is_over_limit.store(is_over_limit, Ordering::Relaxed);
    }

    /// Refuses anything large while the process is over its limit.
    pub fn check_process_limit(&self, bytes: usize) -> storage::Result<()> {
        match bytes > SMALL_BYTES && self.is_over_limit.load(Ordering::Relaxed) {
            true => Err(storage::Error::QueryOutOfMemory),
            false => Ok(()),
        }
    }

    /// A reservation that starts empty.
    pub fn reservation(self: &Arc<Self>, name: &str) -> MemoryReservation {
        MemoryConsumer::new(name).register(&(self.clone() as Arc<dyn MemoryPool>))
    }

    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<ReservedMemory> {
        let reserved = ReservedMemory(self.reservation("Input"));
        reserved.resize(bytes)?;
        Ok(reserved)
    }

    /// Grows a reservation whatever the size of the process, for a query that keeps to a share of the pool.
    pub fn try_grow_pool(&self, reservation: &MemoryReservation, more: usize) -> Result<(), DataFusionError> {
        self.pool.try_grow(reservation, more)
    }

    pub fn in_use(&self) -> usize {
        self.pool.reserved()
    }

    /// Refuses values of a size that one step of a query could not make and copy within the queries' memory.
    pub fn check_room_for(&self, bytes: usize) -> Result<()> {
        if bytes > USUAL_VALUE_BYTES.max(self.limit / 2) {
            bail!(OutOfMemory, "a function's values need more memory than the limit allows");
        }
        Ok(())
    }

    /// Runs some work, which is ended at its next [check](interrupt) when the pool cannot cover what it has allocated
    /// beyond an allowance. [Repeatable](long_work::repeatably) work reserves nothing from the pool, and may allocate
    /// up to the pool's limit beyond the allowance.
    pub fn metered<T>(self: &Arc<Self>, allowance: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let allowance = allowance + UNMETERED_BYTES.max((2 * USUAL_VALUE_BYTES).saturating_sub(self.limit));
        let reservation = OnceCell::new();
        let watcher = |bytes: usize| {
            if long_work::is_repeatable() {
                return if bytes > allowance + self.limit { Err(storage::Error::QueryOutOfMemory) } else { Ok(()) };
            }
            self.check_process_limit(bytes)?;
            if bytes > allowance {
                let reservation = reservation.get_or_init(|| self.reservation("Function"));
                reservation.try_resize(bytes - allowance).map_err(|_| storage::Error::QueryOutOfMemory)?;
            }
            Ok(())
        };
        interrupt::watch(&watcher, work)?
    }

    /// [`Self::metered`] for planning, which copies the operands of some expressions, and so can double their size at
    /// each level of nesting. The memory that a long statement needs has already been reserved with its text.
    pub fn metered_planning<T>(self: &Arc<Self>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.metered(self.limit / 2, work)
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(out)
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "queries"
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.pool.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.pool.shrink(reservation, less);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<(), DataFusionError> {
        if additional > 0 {
            let refused = |error: storage::Error| DataFusionError::ResourcesExhausted(error.to_string());
            self.check_process_limit(reservation.size().saturating_add(additional)).map_err(refused)?;
        }
        self.pool.try_grow(reservation, additional)
    }

    fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.pool.memory_limit()
    }
}
