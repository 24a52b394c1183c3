//! What all queries share: DataFusion's rules, functions and memory pool, and compiled expressions.

use std::sync::{Arc, OnceLock, Weak};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;

use super::scan::StreamSource;
use super::templates::Templates;
use super::{apply, bounded, kernel, nearest, short_circuit, spatial_join};
use crate::continuous::Finishes;
use crate::remote::Cluster;
use crate::write::GeneratedColumns;
use crate::{Code, Env, QueryMemory, Result};

/// A scan of fewer rows than this is not worth spreading over threads.
const PARALLEL_ROWS: usize = 32_768;

/// Rules that would hide a condition on the clock, or make plans that incremental operators run worse.
const NOT_FOR_STANDING: [&str; 5] = [
    "common_sub_expression_eliminate",
    "extract_leaf_expressions",
    "push_down_leaf_projections",
    "push_down_limit",
    "single_distinct_aggregation_to_group_by",
];

pub struct Runtime {
    pub(super) serial: SessionState,
    parallel: SessionState,
    /// Optimises the plans that are kept up to date.
    pub(crate) standing: SessionState,
    pub(crate) finishes: Finishes,
    pub memory: Arc<QueryMemory>,
    pub(super) context: Arc<TaskContext>,
    /// The same for an operator that is to pass on its rows as they come.
    pub(super) unbatched_context: Arc<TaskContext>,
    pub(crate) generated: GeneratedColumns,
    pub(super) templates: Templates,
    cluster: OnceLock<Weak<dyn Cluster>>,
}

impl Runtime {
    /// `query_memory` bounds what the sorts, joins and groups of all running queries may hold.
    pub fn new(query_memory: usize) -> Result<Self> {
        let memory = QueryMemory::new(query_memory);
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(memory.clone())
            .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled))
            .build_arc()?;
        let state = |partitions: usize| {
            let mut config =
                SessionConfig::new().with_target_partitions(partitions).with_round_robin_repartition(false);
            let options = config.options_mut();
            options.sql_parser.map_string_types_to_utf8view = false;
            options.execution.skip_physical_aggregate_schema_check = true;
            options.execution.sort_spill_reservation_bytes = 0;
            let mut rules = PhysicalOptimizer::new().rules;
            // It computes a select list before the filter, and so fails on rows that WHERE excludes.
            rules.retain(|rule| rule.name() != "ProjectionPushdown");
            let builder = SessionStateBuilder::new().with_config(config).with_runtime_env(environment.clone());
            builder.with_default_features().with_physical_optimizer_rules(rules).build()
        };
        let (serial, parallel) = (state(1), state(rayon::current_num_threads()));
        let mut rules = serial.optimizers().to_vec();
        rules.retain(|rule| !NOT_FOR_STANDING.contains(&rule.name()));
        let mut standing = SessionStateBuilder::new_from_existing(serial.clone()).with_optimizer_rules(rules).build();
        standing.config_mut().options_mut().optimizer.enable_physical_uncorrelated_scalar_subquery = false;
        Ok(Self {
            context: parallel.task_ctx(),
            unbatched_context: Arc::new(
                TaskContext::from(&parallel).with_session_config(parallel.config().clone().with_batch_size(1)),
            ),
            standing,
            finishes: Finishes::default(),
            memory,
            serial,
            parallel,
            generated: GeneratedColumns::default(),
            templates: Templates::default(),
            cluster: OnceLock::new(),
        })
    }

    /// Says where the rows of streams are. Until then all of them are in a statement's snapshot.
    pub fn set_cluster(&self, cluster: Weak<dyn Cluster>) {
        _ = self.cluster.set(cluster);
    }

    pub(crate) fn cluster(&self) -> Option<Arc<dyn Cluster>> {
        self.cluster.get()?.upgrade()
    }

    /// From a bound plan to its operators.
    pub(super) async fn compile(&self, plan: LogicalPlan, env: &Arc<Env>) -> Result<Arc<dyn ExecutionPlan>> {
        if !apply::has_subqueries(&plan)? {
            return self.compile_as_it_is(plan, env).await;
        }
        // DataFusion can turn only some subqueries into joins, and tells which by failing.
        match self.compile_as_it_is(plan.clone(), env).await {
            Ok(physical) => Ok(physical),
            Err(error) if matches!(error.code, Code::QueryCanceled | Code::OutOfMemory) => Err(error),
            Err(_) => self.compile_as_it_is(apply::row_by_row(plan, env)?, env).await,
        }
    }

    fn optimise(&self, plan: LogicalPlan, env: &Arc<Env>) -> Result<LogicalPlan> {
        let mut plan = self.serial.optimize(&plan)?;
        if env.settings.is_on("star.use_indexes") {
            plan = spatial_join::rewrite(nearest::rewrite(kernel::rewrite(plan, env)?)?)?;
        }
        bounded::share_across_joins(short_circuit::rewrite(plan)?, self)
    }

    async fn compile_as_it_is(&self, plan: LogicalPlan, env: &Arc<Env>) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = self.memory.metered_planning(|| self.optimise(plan, env))?;
        let mut rows = 0;
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                rows += StreamSource::of(scan).map_or(0, |source| source.most_rows(&scan.filters));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let state = if rows < PARALLEL_ROWS { &self.serial } else { &self.parallel };
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(spatial_join::Planner)]);
        Ok(planner.create_physical_plan(&plan, state).await?)
    }
}
