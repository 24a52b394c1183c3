//! What a query runs with when it has not fitted in memory: one thread, and operators that write to temporary files.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::session_state::{SessionState, SessionStateBuilder};
use stardb_functions::memory::QueryMemory;

/// A merge of sorted files reads at most this many at once.
const MERGED_FILES: usize = 64;
const BATCH_ROWS: usize = 2048;

pub struct Spilling {
    pub state: SessionState,
    files: Arc<DiskManager>,
    memory: Arc<QueryMemory>,
}

impl Spilling {
    /// The files of all queries together may take `limit` bytes in `folder`.
    pub(super) fn new(serial: &SessionState, memory: Arc<QueryMemory>, folder: &Path, limit: u64) -> Result<Self> {
        let files = DiskManager::builder()
            .with_mode(DiskManagerMode::Directories(vec![folder.to_owned()]))
            .with_max_temp_directory_size(limit)
            .with_max_spill_merge_fan_in(MERGED_FILES);
        let mut config = serial.config().clone().with_batch_size(BATCH_ROWS);
        config.options_mut().execution.sort_spill_reservation_bytes = (memory.limit / 64).min(10 << 20);
        let rules = super::physical_rules::rules(true);
        let state = SessionStateBuilder::new_from_existing(serial.clone()).with_config(config);
        Ok(Self { state: state.with_physical_optimizer_rules(rules).build(), files: Arc::new(files.build()?), memory })
    }

    /// The context for one query. It may take half of the memory for queries, which its operators share evenly.
    pub fn task_context(&self) -> Arc<TaskContext> {
        let memory_pool =
            Arc::new(QueryShare { own: FairSpillPool::new(self.memory.limit / 2), all: self.memory.clone() });
        let environment =
            RuntimeEnv { memory_pool, disk_manager: self.files.clone(), ..RuntimeEnv::clone(self.state.runtime_env()) };
        Arc::new(TaskContext::from(&self.state).with_runtime(Arc::new(environment)))
    }
}

/// Charges both one query's pool and that of all queries.
#[derive(Debug)]
struct QueryShare {
    own: FairSpillPool,
    all: Arc<QueryMemory>,
}

impl fmt::Display for QueryShare {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.own.fmt(out)
    }
}

impl MemoryPool for QueryShare {
    fn name(&self) -> &str {
        "one query"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.own.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.own.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.own.grow(reservation, more);
        self.all.grow(reservation, more);
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.own.shrink(reservation, less);
        self.all.shrink(reservation, less);
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> Result<()> {
        self.own.try_grow(reservation, more)?;
        self.all.try_grow_pool(reservation, more).inspect_err(|_| self.own.shrink(reservation, more))
    }

    fn reserved(&self) -> usize {
        self.own.reserved()
    }
}
