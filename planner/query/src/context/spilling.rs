//! What a query runs with when it has not fitted in memory: one thread, and operators that write to temporary files.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::session_state::{SessionState, SessionStateBuilder};
use parking_lot::Mutex;
use stardb_functions::memory::QueryMemory;

/// How many sorted files a merge reads at once. It holds four batches for each.
const MERGED_FILES: RangeInclusive<usize> = 8..=64;
/// The rows in a batch that an operator makes.
const BATCH_ROWS: RangeInclusive<usize> = 4..=2048;
/// Fewer files are merged at once rather than have smaller batches than this.
const WORTHWHILE_BYTES: usize = 64 << 10;

pub struct Spilling {
    pub state: SessionState,
    /// The size of a batch that an operator is given, and of one that it makes.
    pub input_bytes: usize,
    output_bytes: usize,
}

impl Spilling {
    /// The files of all queries together may take `limit` bytes in `folder`.
    pub(super) fn new(serial: &SessionState, memory: Arc<QueryMemory>, folder: &Path, limit: u64) -> Result<Self> {
        // A merge gets an eighth of the memory, which leaves room for the operators above and beside it.
        let merged_bytes = memory.limit / 8 / 4;
        let merged_files = (merged_bytes / WORTHWHILE_BYTES).clamp(*MERGED_FILES.start(), *MERGED_FILES.end());
        let files = DiskManager::builder()
            .with_mode(DiskManagerMode::Directories(vec![folder.to_owned()]))
            .with_max_temp_directory_size(limit)
            .with_max_spill_merge_fan_in(merged_files);
        let input_bytes = memory.limit / 64;
        let environment = RuntimeEnv {
            memory_pool: Arc::new(SharedPool { memory, held: Mutex::default() }),
            disk_manager: Arc::new(files.build()?),
            ..RuntimeEnv::clone(serial.runtime_env())
        };
        let mut config = serial.config().clone();
        // A sort would join small batches of views, and then be charged for all their values with each cut of them.
        config.options_mut().execution.sort_in_place_threshold_bytes = 0;
        let state = SessionStateBuilder::new_from_existing(serial.clone())
            .with_config(config)
            .with_runtime_env(Arc::new(environment))
            .with_physical_optimizer_rules(super::physical_rules::rules(true));
        Ok(Self { state: state.build(), input_bytes, output_bytes: merged_bytes / merged_files })
    }

    /// The context for one query, whose widest rows have about some size above zero.
    pub fn task_context(&self, row_bytes: usize) -> Arc<TaskContext> {
        let rows = (self.output_bytes / row_bytes).clamp(*BATCH_ROWS.start(), *BATCH_ROWS.end());
        let config = self.state.config().clone().with_batch_size(rows);
        Arc::new(TaskContext::from(&self.state).with_session_config(config))
    }
}

/// Gives the operators that can spill equal shares of half the memory for queries. The other half is left for the
/// merges of what they have spilled, and for the queries that fit.
///
/// DataFusion's own fair pool limits each reservation, and so lets a sort, which has several, starve its own merge.
#[derive(Debug)]
struct SharedPool {
    memory: Arc<QueryMemory>,
    /// The bytes of each operator that can spill, by its id.
    held: Mutex<foldhash::HashMap<usize, usize>>,
}

impl fmt::Display for SharedPool {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.memory.fmt(out)
    }
}

impl MemoryPool for SharedPool {
    fn name(&self) -> &str {
        "queries that spill"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        if consumer.can_spill() {
            self.held.lock().insert(consumer.id(), 0);
        }
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.held.lock().remove(&consumer.id());
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        self.held.lock().entry(reservation.consumer().id()).and_modify(|bytes| *bytes += more);
        self.memory.grow(reservation, more);
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        self.held.lock().entry(reservation.consumer().id()).and_modify(|bytes| *bytes -= less);
        self.memory.shrink(reservation, less);
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> Result<()> {
        let mut held = self.held.lock();
        let eighth = self.memory.limit / 8;
        let share = 4 * eighth / held.len().max(1);
        let own = held.get_mut(&reservation.consumer().id());
        let in_use = self.memory.in_use() + more;
        // Each operator takes what it is given. So those that can spill stop first, then the merges, which can read
        // fewer files at once, and the rest is kept for the little that each needs to go on at all.
        let fits = match &own {
            _ if reservation.size() + more <= eighth / 2 => true,
            Some(bytes) => **bytes + more <= share && in_use <= 5 * eighth,
            None => in_use <= 7 * eighth,
        };
        if !fits {
            return Err(DataFusionError::ResourcesExhausted("an operator has used its share".to_owned()));
        }
        self.memory.try_grow_pool(reservation, more)?;
        if let Some(bytes) = own {
            *bytes += more;
        }
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.memory.reserved()
    }
}
