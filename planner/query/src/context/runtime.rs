//! What all queries share: DataFusion's rules, functions and memory pool.

use std::any::{Any, TypeId};
use std::sync::Arc;

use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionConfig;
use parking_lot::RwLock;
use stardb_functions::QueryMemory;
use stardb_storage::QueryDefinition;
use stardb_types::Result;

use super::spilling::Spilling;
use crate::PlanContext;
use crate::results::QueryResult;
use std::path::Path;
use std::sync::OnceLock;

/// Evaluates a continuous query that is not running.
pub type EvaluateQuery = fn(&Arc<QueryDefinition>, &PlanContext) -> Result<Arc<QueryResult>>;
type Extensions = foldhash::HashMap<TypeId, Arc<dyn Any + Send + Sync>>;

pub struct Runtime {
    pub serial: SessionState,
    pub parallel: SessionState,
    pub memory: Arc<QueryMemory>,
    pub task_context: Arc<TaskContext>,
    /// Like `task_context` with a batch size of 1, for an operator that must pass on its rows without buffering them.
    pub unbatched_context: Arc<TaskContext>,
    pub evaluate_query: EvaluateQuery,
    spilling: OnceLock<Spilling>,
    extensions: RwLock<Extensions>,
}

impl Runtime {
    /// `query_memory` bounds what the sorts, joins and groups of all running queries may hold.
    pub fn new(query_memory: usize, evaluate_query: EvaluateQuery) -> Result<Self> {
        let memory = QueryMemory::new(query_memory);
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(memory.clone())
            .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled))
            .build_arc()?;
        let state = |partitions: usize| {
            let mut config =
                SessionConfig::new().with_target_partitions(partitions).with_round_robin_repartition(false);
            let options = config.options_mut();

            options.execution.skip_physical_aggregate_schema_check = true;
            options.execution.sort_spill_reservation_bytes = 0;
            let builder = SessionStateBuilder::new().with_config(config).with_runtime_env(environment.clone());
            builder.with_default_features().with_physical_optimizer_rules(super::physical_rules::rules(false)).build()
        };
        let serial = state(1);
        let parallel = state(rayon::current_num_threads());
        Ok(Self {
            task_context: parallel.task_ctx(),
            unbatched_context: Arc::new(
                TaskContext::from(&parallel).with_session_config(parallel.config().clone().with_batch_size(1)),
            ),

            memory,
            serial,
            parallel,
            evaluate_query,
            spilling: OnceLock::new(),
            extensions: RwLock::default(),
        })
    }

    /// Lets queries that do not fit in memory write up to `limit` bytes of temporary files in a folder.
    pub fn allow_spilling(&self, folder: &Path, limit: u64) -> Result<()> {
        _ = self.spilling.set(Spilling::new(&self.serial, self.memory.clone(), folder, limit)?);
        Ok(())
    }

    pub(crate) fn spilling(&self) -> Option<&Spilling> {
        self.spilling.get()
    }

    /// The one value of a type that a higher layer keeps for all statements, such as its cache of plans.
    pub fn extension<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let find = |extensions: &Extensions| extensions.get(&TypeId::of::<T>())?.clone().downcast().ok();
        if let Some(known) = find(&self.extensions.read()) {
            return known;
        }
        let mut extensions = self.extensions.write();
        let value = find(&extensions).unwrap_or_default();
        extensions.insert(TypeId::of::<T>(), value.clone());
        value
    }
}
