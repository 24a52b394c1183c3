//! The [`PlanContext`] of one statement, and the [`Runtime`] that all statements share.

mod dependencies;
mod parameters;
mod physical_rules;
mod runtime;
mod spilling;

use std::fmt;
use std::sync::Arc;

use stardb_functions::EvalContext;
use stardb_storage::{CommitNumber, Micros, QueryDefinition, Snapshot};
use stardb_types::{Error, Result, Settings};

use self::dependencies::Dependencies;
pub use self::dependencies::Regions;
pub use self::parameters::Parameters;
pub use self::runtime::Runtime;
use crate::results::{NoQueries, QueryResult, RunningQueries};

/// What the binder and the scans need of one run of a statement.
pub struct PlanContext {
    /// The part of the context that the plan's expressions keep for their evaluation.
    pub eval: Arc<EvalContext>,
    pub runtime: Arc<Runtime>,
    pub parameters: Parameters,
    /// The settings that the statement was prepared under.
    pub prepared_under: Option<Arc<Settings>>,
    pub results: Arc<dyn RunningQueries>,
    pub dependencies: Dependencies,
    /// Why the snapshot may be out of date, in which case only `star.nodes` can be read.
    pub staleness: Option<Error>,
    /// Shapes to use for named regions in place of the catalog's.
    pub regions: Option<Regions>,
    /// Whether the plan is for a continuous query, and so must not embed any rows or the current time.
    pub is_continuous: bool,
    /// A `[NOW]` window has the rows that were committed after this commit. With `None` the window is empty.
    pub since: Option<CommitNumber>,
    /// The streams' rows with later event times are left out.
    pub latest_time: Micros,
    /// The rows of the WITH queries before an INSERT, UPDATE or DELETE, which all of its plans share, by name.
    pub shared_rows: parking_lot::Mutex<std::collections::HashMap<String, Arc<SharedRows>>>,
}

/// The rows of a query that runs when it is first read, and their memory.
pub type SharedRows = tokio::sync::OnceCell<
    Result<(Vec<arrow::array::RecordBatch>, datafusion::execution::memory_pool::MemoryReservation)>,
>;

impl fmt::Debug for PlanContext {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.eval.fmt(out)
    }
}

impl PlanContext {
    pub fn new(runtime: Arc<Runtime>, eval: EvalContext) -> Self {
        Self {
            eval: Arc::new(eval),
            runtime,
            parameters: Parameters::default(),
            prepared_under: None,
            results: Arc::new(NoQueries),
            dependencies: Dependencies::default(),
            staleness: None,
            regions: None,
            is_continuous: false,
            since: None,
            latest_time: Micros::MAX,
            shared_rows: Default::default(),
        }
    }

    /// A context at one instant, outside any session.
    pub fn at(runtime: Arc<Runtime>, snapshot: Arc<Snapshot>, settings: Arc<Settings>, instant: Micros) -> Self {
        let eval = EvalContext::new(runtime.memory.clone(), snapshot, settings, instant);
        Self::new(runtime, eval)
    }

    /// A context for more work of the same statement, on another snapshot.
    pub fn at_snapshot(&self, snapshot: Arc<Snapshot>) -> Self {
        let own = &self.eval;
        let eval = EvalContext::new(own.memory.clone(), snapshot, own.settings.clone(), own.statement_time);
        let eval = EvalContext {
            cancel: own.cancel.clone(),
            transaction_time: own.transaction_time,
            client: own.client.fork(),
            ..eval
        };
        Self::new(self.runtime.clone(), eval)
    }

    /// The context that a prepared statement's literals are read in, if the settings have changed since it was prepared.
    pub fn as_prepared(&self) -> Option<Self> {
        let settings = self.prepared_under.as_ref().filter(|settings| !Arc::ptr_eq(settings, &self.eval.settings))?;
        Some(Self::at(self.runtime.clone(), self.eval.snapshot.clone(), settings.clone(), self.eval.transaction_time))
    }

    /// A copy with an empty snapshot, for expressions that outlive the statement.
    pub(crate) fn detached(&self, time: Micros) -> Self {
        Self {
            parameters: self.parameters.clone(),
            prepared_under: self.prepared_under.clone(),
            is_continuous: true,
            ..Self::at(self.runtime.clone(), Arc::default(), self.eval.settings.clone(), time)
        }
    }

    /// A named region's geometry value.
    pub(crate) fn region(&self, name: &str) -> Option<Vec<u8>> {
        let shape = match &self.regions {
            Some(regions) => regions.get(name)?.clone(),
            None => self.eval.snapshot.region(name)?.to_vec(),
        };
        self.dependencies.note_region(name, &shape);
        Some(shape)
    }

    /// A continuous query's result. A query that the statement's own transaction has created is not running yet, so it
    /// is evaluated here.
    pub fn result_of(&self, query: &Arc<QueryDefinition>) -> Result<Arc<QueryResult>> {
        let result = self.results.latest_result(query.id).unwrap_or_else(|| (self.runtime.evaluate_query)(query, self));
        let result = result.map_err(|error| error.context(format_args!("continuous query \"{}\"", query.name)))?;
        if let Some(accuracy) = &result.accuracy {
            self.eval.client.notice(format_args!("the result of \"{}\" is approximate, by {accuracy}", query.name))?;
        }
        Ok(result)
    }
}
