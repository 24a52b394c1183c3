//! A continuous query that has been planned, and the one-off runs of it.

mod compile;
mod reads;
pub(crate) mod sink;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use futures::TryStreamExt;
use parking_lot::Mutex;
use stardb_functions::EvalContext;
use stardb_query::binder::Plan;
use stardb_query::results::QueryResult;
use stardb_query::scan::TimeWindow;
use stardb_query::{Parameters, PlanContext, Runtime};
use stardb_storage::{
    Column, CommitNumber, Dormancy, Micros, ObjectId, QueryDefinition, QueryLimits, RelationRef, Snapshot,
};
use stardb_syntax::{Query, Statement, StreamOperator, parse};
use stardb_types::{Error, OutputColumn, Result, Settings, bail, batch_of};
use tokio_util::sync::CancellationToken;

use self::compile::{PanePlan, approximate};
use self::sink::{PendingChanges, Sink};
use crate::graph::{AttachOptions, Graph, SavedSynopses};
use crate::operators::{NowLifetime, OperatorConfig};
use crate::spec::{OperatorPlan, describe_time_window};

/// An unbounded window that has to shrink is taken to be this many times `min_window` long.
const UNBOUNDED_WINDOWS: Micros = 1024;

/// Dormant queries keep segments from being freed for one period.
const MAX_DORMANT_PERIOD: Micros = stardb_types::value::datetime::HOUR;

/// A plan of operators. Its last columns are the sort keys of its result.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct IncrementalPlan {
    pub spec: Arc<OperatorPlan>,
    pub order: Vec<SortOptions>,
    /// Whether the plan can be sampled, and so has a column of group ids between the result's columns and the sort
    /// keys.
    pub has_group_ids: bool,
}

pub(crate) enum Strategy {
    Panes(Box<PanePlan>),
    Operators(IncrementalPlan),
    /// With the reason why the query cannot be incremental.
    Reevaluate(String),
}

pub struct Program {
    pub definition: Arc<QueryDefinition>,
    pub columns: Arc<[OutputColumn]>,
    pub operator: StreamOperator,
    pub(crate) period: Option<Micros>,
    pub(crate) strategy: Strategy,
    pub(crate) has_now: bool,
    /// The length that the query's windows have been shortened to, if any.
    pub(crate) window: Option<Micros>,
    pub(crate) parameters: Parameters,
    /// The first result, which the query's creator has been given or has checked, until the engine takes it.
    pub(crate) first: Mutex<Option<Arc<QueryResult>>>,
}

fn query_of(definition: &QueryDefinition) -> Result<Query> {
    match parse(&definition.text)?.pop() {
        Some(Statement::Query(query)) => Ok(query),
        _ => Err(Error::internal("a continuous query is a query")),
    }
}

/// The context in which a stored query is planned or run.
fn context_of(
    definition: &QueryDefinition,
    runtime: &Arc<Runtime>,
    snapshot: &Arc<Snapshot>,
    instant: Micros,
    cancel: CancellationToken,
) -> Result<PlanContext> {
    let settings = Arc::new(Settings::stored(&definition.zone, definition.day_first)?);
    let eval = EvalContext::new(runtime.memory.clone(), snapshot.as_read_by(definition), settings, instant);
    let context = PlanContext::new(runtime.clone(), EvalContext { cancel, ..eval });
    Ok(PlanContext { regions: Some(definition.regions.clone()), ..context })
}

impl Program {
    /// Plans a query that has been defined before.
    pub(crate) fn of_stored(
        definition: &Arc<QueryDefinition>,
        parameters: Parameters,
        runtime: &Arc<Runtime>,
        snapshot: &Arc<Snapshot>,
    ) -> Result<Self> {
        let context = PlanContext {
            is_continuous: true,
            parameters,
            ..context_of(definition, runtime, snapshot, definition.created, CancellationToken::new())?
        };
        let query = query_of(definition)?;
        let context = Arc::new(context);
        Self::new(&query, stored_plan(definition, &query, &context)?, &context, |_, _| definition.clone())
    }

    /// Stands in for a query that can no longer be planned.
    pub(crate) fn unplanned(definition: &Arc<QueryDefinition>) -> Self {
        Self {
            columns: definition
                .columns
                .iter()
                .map(|column| OutputColumn::new(&column.name, column.data_type.clone()))
                .collect(),
            definition: definition.clone(),
            operator: query_of(definition).map_or(StreamOperator::Istream, |query| query.operator()),
            period: None,
            strategy: Strategy::Reevaluate(String::new()),
            has_now: false,
            window: None,
            parameters: Parameters::default(),
            first: Mutex::default(),
        }
    }

    fn new(
        query: &Query,
        plan: Plan,
        context: &Arc<PlanContext>,
        define: impl FnOnce(&[OutputColumn], &Strategy) -> Arc<QueryDefinition>,
    ) -> Result<Self> {
        let columns = plan.columns.clone();
        let mut strategy = compile::strategy(plan, query, context)?;
        let definition = define(&columns, &strategy);
        if let (Strategy::Operators(plan), Some(_)) = (&mut strategy, definition.limits.tolerance) {
            *plan = approximate::rewrite(
                plan,
                columns.len(),
                query.sync.is_some() && query.operator() == StreamOperator::Rstream,
            )?;
        }
        if let (Strategy::Reevaluate(reason), None) = (&strategy, query.sync) {
            return Err(Error::unsupported(format_args!("{reason} in a continuous query without SYNC"))
                .hint("End the query with a period, such as SYNC 1 second, to have it evaluated anew each time."));
        }
        Ok(Self {
            definition,
            columns: columns.into(),
            operator: query.operator(),
            period: query.sync,
            strategy,
            has_now: context.dependencies.has_now(),
            window: None,
            parameters: context.parameters.clone(),
            first: Mutex::default(),
        })
    }

    pub(crate) fn incremental_plan(&self) -> Option<&IncrementalPlan> {
        if let Strategy::Operators(plan) = &self.strategy { Some(plan) } else { None }
    }

    pub(crate) fn can_sample(&self) -> bool {
        self.incremental_plan().is_some_and(|plan| plan.has_group_ids)
    }

    /// The same query with windows half as long, if its options allow that.
    pub(crate) fn shortened(&self) -> Option<Self> {
        let plan = self.incremental_plan()?;
        let least = self.definition.limits.tolerance?.min_window?;
        let length = |(_, time_window): (_, TimeWindow)| {
            time_window
                .from
                .map_or(least.saturating_mul(UNBOUNDED_WINDOWS), |from| time_window.to.unwrap_or(0).min(0) - from)
        };
        let longest =
            self.window.or_else(|| plan.spec.streams().map(length).max()).filter(|longest| *longest > least)?;
        let window = least.max(longest / 2);
        Some(Self {
            definition: self.definition.clone(),
            columns: self.columns.clone(),
            window: Some(window),
            parameters: self.parameters.clone(),
            first: Mutex::default(),
            strategy: Strategy::Operators(IncrementalPlan {
                spec: approximate::with_window(&plan.spec, window),
                ..plan.clone()
            }),
            ..*self
        })
    }

    pub(crate) fn lifetime(&self) -> NowLifetime {
        match (self.period, self.operator) {
            (Some(period), _) => NowLifetime::Period(period),
            (None, StreamOperator::Rstream) => NowLifetime::Commit,
            (None, _) => NowLifetime::Step,
        }
    }

    /// Builds a batch of the result, dropping any columns after the result's own.
    pub(crate) fn batch(&self, mut columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
        columns.truncate(self.columns.len());
        batch_of(OutputColumn::schema(&self.columns), columns, rows)
    }

    pub(crate) fn build_result(&self, batches: Vec<RecordBatch>) -> Arc<QueryResult> {
        Arc::new(QueryResult { columns: self.columns.clone(), batches, accuracy: None })
    }

    /// Runs the snapshot query, whose `[NOW]` windows have the rows after the commit `since`.
    pub(crate) async fn evaluate(
        &self,
        context: &PlanContext,
        since: Option<CommitNumber>,
    ) -> Result<Arc<QueryResult>> {
        let context = Arc::new(PlanContext {
            parameters: self.parameters.clone(),
            results: context.results.clone(),
            since,
            ..context_of(
                &self.definition,
                &context.runtime,
                &context.eval.snapshot,
                context.eval.statement_time,
                context.eval.cancel.clone(),
            )?
        });
        let mut rows = stored_plan(&self.definition, &query_of(&self.definition)?, &context)?.run().await?;
        let mut batches = Vec::new();
        let mut count = 0;
        let mut bytes = 0;
        while let Some(batch) = rows.batches.try_next().await? {
            count += batch.num_rows();
            bytes += batch
                .columns()
                .iter()
                .map(|array| array.to_data().get_slice_memory_size())
                .sum::<Result<usize, _>>()?;
            check_answer_size(count, bytes)?;
            batches.push(batch);
        }
        if !context.eval.client.take_effects().is_empty() {
            return Err(Error::unsupported("a function with an effect in a continuous query"));
        }
        Ok(self.build_result(batches))
    }

    /// The first result of a bare query. It is computed in the same way as later results, to the last digit of a float,
    /// since later results are sent as differences from it.
    pub async fn first_result(self: &Arc<Self>, context: &PlanContext) -> Result<Arc<QueryResult>> {
        let known = self.first.lock().clone();
        let first = match (known, &self.strategy) {
            (Some(first), _) => first,
            (None, Strategy::Operators(plan)) if self.operator != StreamOperator::Rstream => {
                stardb_functions::blocking(true, || self.run_operators(plan, context))?
            }
            (None, _) => self.evaluate(context, None).await?,
        };
        Ok(self.first.lock().insert(first).clone())
    }

    fn run_operators(self: &Arc<Self>, plan: &IncrementalPlan, context: &PlanContext) -> Result<Arc<QueryResult>> {
        let mut snapshot = Snapshot::clone(&context.eval.snapshot);
        plan.spec
            .streams()
            .filter_map(|(id, _)| context.eval.snapshot.stream(id))
            .for_each(|stream| snapshot.put_stream(stardb_query::scan::remote::whole_stream(stream, context)));
        let mut graph = Graph::new(true, Arc::new(snapshot), context.eval.statement_time);
        let max_bytes = context.runtime.memory.limit;
        let result_of = |id| match context.eval.snapshot.with_id(id).and_then(|relation| relation.as_query()) {
            Some(definition) => Ok((sink::rows_of(&*context.result_of(definition)?)?, None)),
            None => Err(Error::internal("the query is missing")),
        };
        let options = AttachOptions {
            query: self.definition.id,
            config: OperatorConfig { max_bytes, ..OperatorConfig::exact(&context.runtime, self.lifetime()) },
            refreshed: context.eval.snapshot.commit,
            result_of: &result_of,
            saved: &SavedSynopses::default(),
        };
        let mut sink = Sink::new(self.clone(), plan.clone(), PendingChanges::default(), max_bytes)?;
        sink.connect(graph.attach(&plan.spec, &options)?, &graph);
        sink.adopt_failure();
        if let Some(error) = sink.failure() {
            return Err(error.clone());
        }
        sink.keep_result(&graph)?;
        sink.published()
    }
}

/// Evaluates a continuous query on the spot, for a statement that reads the query before it is running.
pub fn evaluate_once(definition: &Arc<QueryDefinition>, context: &PlanContext) -> Result<Arc<QueryResult>> {
    let program = Program::unplanned(definition);
    stardb_functions::blocking(true, || tokio::runtime::Handle::current().block_on(program.evaluate(context, None)))
}

/// Whether a stored query names a column, given by its relation and its position.
pub fn uses_column(
    definition: &QueryDefinition,
    column: (ObjectId, usize),
    parameters: &Parameters,
    runtime: &Arc<Runtime>,
    snapshot: &Arc<Snapshot>,
) -> bool {
    let bind = || -> Result<bool> {
        let context = context_of(definition, runtime, snapshot, definition.created, CancellationToken::new())?;
        let context = Arc::new(PlanContext { is_continuous: true, parameters: parameters.clone(), ..context });
        stored_plan(definition, &query_of(definition)?, &context)?;
        Ok(context.dependencies.uses_column(column))
    };
    bind().unwrap_or(false)
}

/// Whether a query keeps its messages. An Rstream has only its present result.
pub fn keeps_messages(definition: &QueryDefinition) -> bool {
    query_of(definition).is_ok_and(|query| query.operator() != StreamOperator::Rstream)
}

fn continuous_context(context: &PlanContext) -> Result<Arc<PlanContext>> {
    let settings = Settings::stored(context.eval.settings.get("TimeZone")?, context.eval.locale().day_first)?;
    let continuous = PlanContext::at(
        context.runtime.clone(),
        context.eval.snapshot.clone(),
        Arc::new(settings),
        context.eval.statement_time,
    );
    Ok(Arc::new(PlanContext { is_continuous: true, parameters: context.parameters.clone(), ..continuous }))
}

fn reads_query(context: &PlanContext) -> bool {
    let is_query =
        |read: &RelationRef| context.eval.snapshot.with_id(read.id).is_some_and(|read| read.as_query().is_some());
    context.dependencies.reads().iter().any(is_query)
}

/// A query may be dormant if it sends whole results that follow from the stored rows alone, and has no option that
/// speaks of its state.
fn dormancy(query: &Query, strategy: &Strategy, limits: QueryLimits, context: &PlanContext) -> Option<Dormancy> {
    let may_be_dormant = query.operator() == StreamOperator::Rstream
        && !matches!(strategy, Strategy::Reevaluate(_))
        && !context.dependencies.has_now()
        && !reads_query(context)
        && limits.max_state.is_none()
        && limits.tolerance.is_none();
    let period = query.sync.filter(|period| may_be_dormant && *period <= MAX_DORMANT_PERIOD)?;
    Some(Dormancy { period, runs_on_panes: matches!(strategy, Strategy::Panes(_)) })
}

fn plan_new(id: ObjectId, name: String, query: &Query, limits: QueryLimits, context: &PlanContext) -> Result<Program> {
    let continuous = continuous_context(context)?;
    let zone = context.eval.settings.get("TimeZone")?.to_owned();
    let program = Program::new(query, Plan::new(&query.body, &continuous)?, &continuous, |columns, strategy| {
        Arc::new(QueryDefinition {
            id,
            name,
            text: query.text.clone(),
            zone,
            day_first: context.eval.locale().day_first,
            regions: continuous.dependencies.regions_used(),
            reads: continuous.dependencies.reads().into(),
            models: continuous.dependencies.models(),
            columns: distinct_columns(columns)
                .into_iter()
                .map(|column| Column::new(column.name, column.data_type))
                .collect(),
            created: context.eval.statement_time,
            limits,
            dormancy: dormancy(query, strategy, limits, &continuous),
            area: strategy.area().filter(|_| !reads_query(&continuous)),
        })
    })?;
    let mut queries =
        program.definition.reads.iter().filter_map(|read| context.eval.snapshot.with_id(read.id)?.as_query());
    match queries.find(|read| read.limits.tolerance.is_some()) {
        Some(read) => Err(Error::unsupported(format_args!(
            "reading \"{}\", which has max_error, in a continuous query",
            read.name
        ))
        .hint("Its results may be approximate. Put its text in a subquery instead.")),
        None => Ok(program),
    }
}

/// Plans a new query and builds its definition. A query that is re-evaluated runs once, as a check.
pub async fn define(
    id: ObjectId,
    name: String,
    query: &Query,
    limits: QueryLimits,
    context: &PlanContext,
) -> Result<Arc<Program>> {
    let program = Arc::new(plan_new(id, name, query, limits, context)?);
    if let Strategy::Reevaluate(_) = program.strategy {
        program.first_result(context).await?;
    }
    match program.strategy {
        _ if limits.tolerance.is_none() || program.can_sample() => {}
        Strategy::Operators(_) => context.eval.client.notice(
            "this query may use sketches, but only an Rstream with SYNC of counts, sums and averages is sampled",
        )?,
        Strategy::Panes(_) => context.eval.client.notice("this query runs on panes, which are always exact")?,
        Strategy::Reevaluate(_) => {
            context.eval.client.notice("this query is evaluated anew at each refresh, which is always exact")?
        }
    }
    Ok(program)
}

/// What EXPLAIN says of how a query is kept up to date, and whether the snapshot query's plan follows.
pub fn explain(query: &Query, context: &PlanContext) -> Result<(Vec<String>, bool)> {
    let program = plan_new(ObjectId(0), String::new(), query, QueryLimits::default(), context)?;
    let when = match program.period {
        Some(period) => format!("every {}", stardb_types::value::Interval::of_micros(period)),
        None => "at each commit and as the clock moves".to_owned(),
    };
    let heading = |how: &str| format!("{} {when}: {how}", program.operator.name());
    let mut lines = Vec::new();
    match &program.strategy {
        Strategy::Panes(indexed) => {
            let PanePlan { stream, time_window, aggregation, .. } = &**indexed;
            lines.push(heading("incremental, on indexed panes"));
            let regions = aggregation.filter.regions.len();
            let terms = &aggregation.filter.terms;
            lines.push(format!(
                "  Panes: {}{}, regions={regions}, terms={terms:?}",
                stream.name,
                describe_time_window(time_window)
            ));
        }
        Strategy::Operators(plan) => {
            lines.push(heading("incremental, by operators"));
            plan.spec.describe(1, &mut lines);
        }
        Strategy::Reevaluate(reason) => lines.push(heading(&format!("re-evaluated, because of {reason}"))),
    }
    lines[0][..1].make_ascii_uppercase();
    Ok((lines, matches!(program.strategy, Strategy::Reevaluate(_))))
}

/// What EXPLAIN ANALYZE shows: the running query with the same text, or the queries that a snapshot query reads.
pub fn profiles(query: &Query, context: &PlanContext) -> Result<Vec<String>> {
    let running: Vec<_> = match query.is_continuous() {
        true => context.eval.snapshot.queries().filter(|running| running.text == query.text).take(1).collect(),
        false => context
            .dependencies
            .reads()
            .iter()
            .filter_map(|read| context.eval.snapshot.with_id(read.id)?.as_query())
            .collect(),
    };
    Ok(running.into_iter().map(|running| context.results.profile(running.id)).collect::<Result<Vec<_>>>()?.concat())
}

/// The columns, with a repeated name suffixed: `a`, `a_2`.
fn distinct_columns(columns: &[OutputColumn]) -> Vec<OutputColumn> {
    let written: HashSet<_> = columns.iter().map(|column| column.name.as_str()).collect();
    let mut taken = HashSet::new();
    let distinct = |column: &OutputColumn| {
        let suffixed = (2..).map(|number| format!("{}_{number}", column.name));
        let names = [column.name.clone()].into_iter().chain(suffixed.filter(|name| !written.contains(name.as_str())));
        OutputColumn::new(
            names.into_iter().find(|name| taken.insert(name.clone())).unwrap_or_default(),
            column.data_type.clone(),
        )
    };
    columns.iter().map(distinct).collect()
}

const MAX_ANSWER_ROWS: usize = 1_000_000;

const MAX_ANSWER_BYTES: usize = 128 << 20;

fn check_answer_size(rows: usize, bytes: usize) -> Result<()> {
    if rows > MAX_ANSWER_ROWS || bytes > MAX_ANSWER_BYTES {
        bail!(
            ProgramLimitExceeded,
            "a continuous query's result may have {MAX_ANSWER_ROWS} rows and {} MB",
            MAX_ANSWER_BYTES >> 20
        );
    }
    Ok(())
}

fn stored_plan(definition: &QueryDefinition, query: &Query, context: &Arc<PlanContext>) -> Result<Plan> {
    let types: Vec<_> = definition.columns.iter().map(|column| column.data_type.clone()).collect();
    Plan::with_types(&query.body, &types, context).map_err(Error::without_position)
}
