//! Recognises filter-and-aggregate over one stream, which runs on storage's indexed panes.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use datafusion::logical_expr::LogicalPlan;
use foldhash::HashMap;
use parking_lot::Mutex;
use stardb_query::PlanContext;
use stardb_query::execution::kernel::{self, KernelOutput};
use stardb_query::results::QueryResult;
use stardb_query::scan::TimeWindow;
use stardb_storage::Micros;
use stardb_storage::aggregate::{Aggregation, Groups};
use stardb_types::Result;

use super::translate::Translator;
use crate::delta::Delta;
use crate::operators::{self, ChangeProperties, NowLifetime, Operator, OperatorConfig, Round};
use crate::program::{IncrementalPlan, Program};
use crate::spec::NamedRelation;

/// A window of more periods than this goes to the operators, whose refresh does not read it all.
const MAX_PANES: Micros = 4096;

pub(crate) struct PanePlan {
    pub stream: NamedRelation,
    pub aggregation: Aggregation,
    /// Identifies the aggregation: equal aggregations have equal bytes.
    pub aggregation_key: Box<[u8]>,
    pub time_window: TimeWindow,
    result_stages: Arc<ResultStages>,
}

/// From a query's groups to its result: HAVING, the select list, ORDER BY and LIMIT.
struct ResultStages {
    output: KernelOutput,
    result_plan: IncrementalPlan,
    stages: Vec<Box<dyn Operator>>,
}

/// A cache of [`ResultStages`]. Very many queries differ only in their conditions, and share these stages.
#[derive(Default)]
pub(crate) struct SharedStages(Mutex<HashMap<StagesKey, Weak<ResultStages>>>);
type StagesKey = (IncrementalPlan, Vec<u8>);

/// A hasher that keeps all the bytes that it is given, which identify a value without collisions.
#[derive(Default)]
struct Recorder(Vec<u8>);

impl Hasher for Recorder {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

fn record(value: impl Hash) -> Vec<u8> {
    let mut recorder = Recorder::default();
    value.hash(&mut recorder);
    recorder.0
}

pub(super) fn recognise(plan: &LogicalPlan, period: Micros, context: &Arc<PlanContext>) -> Result<Option<PanePlan>> {
    let mut node = plan;
    let aggregate = loop {
        node = match node {
            LogicalPlan::Aggregate(aggregate) => break aggregate,
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => {
                node.inputs()[0]
            }
            _ => return Ok(None),
        };
    };
    let Some(job) = kernel::recognise(aggregate, context) else { return Ok(None) };
    let TimeWindow { from, to } = job.time_window.intersect(TimeWindow::retained_by(&job.stream));
    let is_short = from.is_none_or(|from| (to.unwrap_or(0) - from) / period <= MAX_PANES);
    if !is_short
        || job.aggregation.zones.is_some()
        || job.aggregation.measures.iter().any(|measure| measure.counts_terms())
    {
        return Ok(None);
    }
    let Ok(result_plan) =
        (Translator { context, has_sync: true, is_in_event_time: false, has_given_groups: true }).root(plan, true)
    else {
        return Ok(None);
    };

    let key = (result_plan.clone(), record(&job.output));
    let shared = context.runtime.extension::<SharedStages>();
    let known = shared.0.lock().get(&key).and_then(Weak::upgrade);
    let result_stages = match known {
        Some(result_stages) => result_stages,
        None => {
            let properties = [ChangeProperties { only_grows: false, is_steady: false }];
            let above = result_plan.spec.parts().into_iter().rev().skip(1);
            let stages = above.map(|spec| {
                Ok(operators::build(spec, &properties, &OperatorConfig::exact(&context.runtime, NowLifetime::Step))?.0)
            });
            let result_stages = Arc::new(ResultStages {
                stages: stages.collect::<Result<_>>()?,
                output: job.output,
                result_plan: result_plan.clone(),
            });
            let mut shared = shared.0.lock();
            if shared.len() == shared.capacity() {
                shared.retain(|_, result_stages| result_stages.strong_count() > 0);
            }
            shared.insert(key, Arc::downgrade(&result_stages));
            result_stages
        }
    };
    let definition = &job.stream.definition;
    Ok(Some(PanePlan {
        stream: NamedRelation { id: definition.id, name: definition.name.clone() },
        aggregation_key: record((&job.index_conditions, &job.aggregation.keys, &job.aggregation.measures)).into(),
        aggregation: job.aggregation,
        time_window: job.time_window,
        result_stages,
    }))
}

impl PanePlan {
    /// Whether the query's result can be an error.
    pub fn can_fail(&self) -> bool {
        self.result_stages.stages.iter().any(|stage| stage.can_fail())
    }

    pub fn build_result(&self, groups: Groups, program: &Program) -> Result<Arc<QueryResult>> {
        let ResultStages { output, result_plan, stages } = &*self.result_stages;
        let (_, columns, rows) = output.batch(groups)?.into_parts();
        let mut delta = Delta::of(columns, rows, 0, 1);
        let mut round = Round::at(0, usize::MAX);
        for stage in stages {
            if !delta.is_empty() {
                delta = stage.pass(0, &delta, &mut round)?;
            }
            if let Some(row_error) = round.errors.pop() {
                return Err(row_error.error);
            }
        }
        // A limit may have gathered equal rows.
        let copies = (0..).zip(&delta.counts).flat_map(|(row, count)| std::iter::repeat_n(row, *count as usize));
        let delta =
            if delta.counts.iter().all(|count| *count == 1) { delta } else { delta.reordered(copies.collect())? };
        crate::program::check_answer_size(delta.len(), 0)?;
        result_plan.build_result(program, delta, None)
    }
}
