//! A continuous query that has been planned, and the one-off runs of it.

mod compile;
mod define;
mod reads;
pub(crate) mod sink;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use futures::TryStreamExt;
use parking_lot::Mutex;
use stardb_functions::{Client, EvalContext, Identity};
use stardb_query::binder::Plan;
use stardb_query::results::QueryResult;
use stardb_query::scan::TimeWindow;
use stardb_query::{Parameters, PlanContext, Runtime};
use stardb_storage::{CommitNumber, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_storage::{Creator, Privilege, Relation};
use stardb_syntax::{Query, StreamOperator, parse_query};
use stardb_types::{Error, OutputColumn, Result, Settings, bail, batch_of};
use tokio_util::sync::CancellationToken;

use self::compile::{PanePlan, Stamping, approximate};
pub use self::define::{NewQuery, columns_of, define, explain, profiles};
use self::sink::{PendingChanges, Sink};
use crate::graph::{AttachOptions, Graph, SavedSynopses};
use crate::operators::{NowLifetime, OperatorConfig};
use crate::spec::OperatorPlan;
use crate::timing::Timing;

/// An unbounded window that has to shrink is taken to be this many times `min_window` long.
const UNBOUNDED_WINDOWS: Micros = 1024;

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
    /// That of its SYNC, unless it is in event time.
    pub(crate) period: Option<Micros>,
    pub(crate) timing: Option<Arc<Timing>>,
    pub(crate) strategy: Strategy,
    pub(crate) stamping: Option<Arc<Stamping>>,
    /// The tables whose rows are part of the plan, which is therefore made anew when they change.
    pub(crate) lookups: Box<[ObjectId]>,
    pub(crate) has_now: bool,
    /// The length that the query's windows have been shortened to, if any.
    pub(crate) window: Option<Micros>,
    pub(crate) parameters: Parameters,
    /// The first result, which the query's creator has been given or has checked, until the engine takes it.
    pub(crate) first: Mutex<Option<Arc<QueryResult>>>,
}

fn query_of(definition: &QueryDefinition) -> Result<Query> {
    parse_query(&definition.text)
}

/// What a query is planned and evaluated in. It has the rights and the settings of its creator.
fn query_context(
    (zone, day_first): (&str, bool),
    creator: Option<&Creator>,
    runtime: &Arc<Runtime>,
    snapshot: Arc<Snapshot>,
    instant: Micros,
) -> Result<EvalContext> {
    let mut settings = Settings::stored(zone, day_first)?;
    creator.iter().flat_map(|creator| &creator.settings).try_for_each(|(name, value)| settings.set(name, value))?;
    let identity =
        Identity { user: creator.map(|creator| creator.user.clone()).unwrap_or_default(), ..Identity::default() };
    let eval = EvalContext::new(runtime.memory.clone(), snapshot, Arc::new(settings), instant);
    Ok(EvalContext { client: Client::acting_for(Arc::new(identity)), ..eval })
}

/// Checks that a query's creator may store its rows in its target. No policy can check them there.
fn check_target(target: &Relation, context: &PlanContext) -> Result<()> {
    let rights = context.eval.rights();
    rights.require(target, Privilege::Insert)?;
    if matches!(target, Relation::Table(_)) && !target.keys().is_empty() {
        rights.require(target, Privilege::Update)?;
    }
    if rights.is_filtered(target) {
        return Err(Error::unsupported(format_args!("INTO \"{}\" under a row policy", target.name())));
    }
    Ok(())
}

fn context_of(
    definition: &QueryDefinition,
    runtime: &Arc<Runtime>,
    snapshot: &Arc<Snapshot>,
    instant: Micros,
    cancel: CancellationToken,
) -> Result<PlanContext> {
    let locale = (definition.zone.as_str(), definition.day_first);
    let eval = query_context(locale, definition.creator(), runtime, snapshot.as_read_by(definition), instant)?;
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
        Self::planned(definition, parameters, false, runtime, snapshot)
    }

    /// With `is_replay`, the plan is for going through the stored rows from the query's `since`.
    pub(crate) fn planned(
        definition: &Arc<QueryDefinition>,
        parameters: Parameters,
        is_replay: bool,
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
        let timing = Timing::of(&query, definition.clauses.as_deref(), is_replay);
        Self::new(&query, stored_plan(definition, &query, &context)?, timing, &context, |_, _| definition.clone())
    }

    /// Stands in for a query that can no longer be planned.
    pub(crate) fn unplanned(definition: &Arc<QueryDefinition>) -> Self {
        let query = query_of(definition).ok();
        Self {
            columns: definition
                .columns
                .iter()
                .map(|column| OutputColumn::new(&column.name, column.data_type.clone()))
                .collect(),
            definition: definition.clone(),
            operator: query.as_ref().map_or(StreamOperator::Istream, Query::operator),
            period: None,
            timing: query.and_then(|query| Timing::of(&query, definition.clauses.as_deref(), false)).map(Arc::new),
            strategy: Strategy::Reevaluate(String::new()),
            stamping: None,
            lookups: Box::default(),
            has_now: false,
            window: None,
            parameters: Parameters::default(),
            first: Mutex::default(),
        }
    }

    fn new(
        query: &Query,
        plan: Plan,
        mut timing: Option<Timing>,
        context: &Arc<PlanContext>,
        define: impl FnOnce(&[OutputColumn], &Strategy) -> Arc<QueryDefinition>,
    ) -> Result<Self> {
        let columns = plan.columns.clone();
        let (mut strategy, stamping) = compile::strategy(plan, query, timing.as_mut(), context)?;
        if let Some(timing) = &mut timing {
            timing.windows = match &strategy {
                Strategy::Operators(plan) => plan.spec.streams().collect(),
                _ => context
                    .dependencies
                    .windows()
                    .iter()
                    .map(|(id, window)| (*id, TimeWindow::of(window.as_ref())))
                    .collect(),
            };
        }
        let definition = define(&columns, &strategy);
        if let (Strategy::Operators(plan), Some(_)) = (&mut strategy, definition.limits.tolerance) {
            *plan = approximate::rewrite(
                plan,
                stamping.as_ref().map_or(columns.len(), |stamping| stamping.plan_columns.len()),
                query.sync.is_some() && query.operator() == StreamOperator::Rstream,
            )?;
        }
        if let (Strategy::Reevaluate(reason), None) = (&strategy, query.period()) {
            return Err(Error::unsupported(format_args!("{reason} in a continuous query without SYNC"))
                .hint("End the query with a period, such as SYNC 1 second, to have it evaluated anew each time."));
        }
        Ok(Self {
            definition,
            columns: columns.into(),
            operator: query.operator(),
            period: query.sync.filter(|_| timing.is_none()),
            timing: timing.map(Arc::new),
            strategy,
            stamping: stamping.map(Arc::new),
            lookups: context.dependencies.lookups(),
            has_now: context.dependencies.has_now(),
            window: None,
            parameters: context.parameters.clone(),
            first: Mutex::default(),
        })
    }

    pub(crate) fn incremental_plan(&self) -> Option<&IncrementalPlan> {
        if let Strategy::Operators(plan) = &self.strategy { Some(plan) } else { None }
    }

    /// Whether its instants are the multiples of some period.
    pub(crate) fn is_periodic(&self) -> bool {
        self.period.is_some() || self.timing.as_ref().is_some_and(|timing| timing.period.is_some())
    }

    pub(crate) fn is_streaming(&self) -> bool {
        self.timing.as_ref().is_some_and(|timing| timing.is_streaming)
    }

    /// Whether a named query keeps its messages, and not just its latest result.
    pub(crate) fn keeps_messages(&self) -> bool {
        self.operator != StreamOperator::Rstream || self.timing.as_ref().is_some_and(|timing| !timing.is_replay())
    }

    /// The latest instant of the query when the clock shows some time, were it a query without SYNC.
    fn instant_at(&self, clock: Micros) -> Micros {
        self.timing.as_ref().map_or(clock, |timing| timing.instant_at(clock - timing.delay()))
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
            timing: None,
            stamping: self.stamping.clone(),
            lookups: self.lookups.clone(),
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

    /// Builds a batch of the result before it is [stamped](Self::stamped), dropping any columns after the result's own.
    pub(crate) fn batch(&self, mut columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
        let own = self.stamping.as_ref().map_or(&self.columns[..], |stamping| &stamping.plan_columns);
        columns.truncate(own.len());
        batch_of(OutputColumn::schema(own), columns, rows)
    }

    /// The result of the panes or the operators, with the columns that need the instant.
    pub(crate) fn stamped(&self, result: Arc<QueryResult>, instant: Micros) -> Result<Arc<QueryResult>> {
        let Some(stamping) = &self.stamping else { return Ok(result) };
        let stamped = |rows: &RecordBatch| {
            batch_of(OutputColumn::schema(&self.columns), stamping.columns_at(rows, instant)?, rows.num_rows())
        };
        let batches = result.batches.iter().map(stamped).collect::<Result<_>>()?;
        Ok(Arc::new(QueryResult { columns: self.columns.clone(), batches, accuracy: result.accuracy.clone() }))
    }

    pub(crate) fn build_result(&self, batches: Vec<RecordBatch>) -> Arc<QueryResult> {
        Arc::new(QueryResult { columns: self.columns.clone(), batches, accuracy: None })
    }

    /// Runs the snapshot query as of the latest instant that has come at the context's time.
    pub(crate) async fn evaluate_latest(&self, context: &PlanContext) -> Result<Arc<QueryResult>> {
        self.evaluate(context, self.instant_at(context.eval.statement_time), None).await
    }

    /// Runs the snapshot query, whose `[NOW]` windows have the rows after the commit `since`.
    pub(crate) async fn evaluate(
        &self,
        context: &PlanContext,
        instant: Micros,
        since: Option<CommitNumber>,
    ) -> Result<Arc<QueryResult>> {
        let context = Arc::new(PlanContext {
            parameters: self.parameters.clone(),
            results: context.results.clone(),
            since,
            latest_time: if self.timing.as_ref().is_some_and(|timing| timing.is_bounded) {
                instant
            } else {
                Micros::MAX
            },
            ..context_of(
                &self.definition,
                &context.runtime,
                &context.eval.snapshot,
                instant,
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
            (None, _) => self.evaluate_latest(context).await?,
        };
        Ok(self.first.lock().insert(first).clone())
    }

    fn run_operators(self: &Arc<Self>, plan: &IncrementalPlan, context: &PlanContext) -> Result<Arc<QueryResult>> {
        let mut snapshot = Snapshot::clone(&context.eval.snapshot);
        plan.spec
            .streams()
            .filter_map(|(id, _)| context.eval.snapshot.stream(id))
            .for_each(|stream| snapshot.put_stream(stardb_query::scan::remote::whole_stream(stream, context)));
        let mut graph = Graph::new(true, Arc::new(snapshot), self.instant_at(context.eval.statement_time));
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
        sink.published_at(graph.time)
    }
}

/// Evaluates a continuous query on the spot, for a statement that reads the query before it is running.
pub fn evaluate_once(definition: &Arc<QueryDefinition>, context: &PlanContext) -> Result<Arc<QueryResult>> {
    let program = Program::unplanned(definition);
    stardb_functions::blocking(true, || tokio::runtime::Handle::current().block_on(program.evaluate_latest(context)))
}

/// Whether a stored query names a column, given by its relation and its position.
pub fn uses_column(
    definition: &QueryDefinition,
    column: (ObjectId, usize),
    parameters: &Parameters,
    runtime: &Arc<Runtime>,
    snapshot: &Arc<Snapshot>,
) -> bool {
    let is_stored =
        definition.target().is_some_and(|target| target.id == column.0 && target.columns.contains(&column.1));
    is_stored
        || bound(definition, parameters, runtime, snapshot)
            .is_ok_and(|context| context.dependencies.uses_column(column))
}

/// A context that has recorded what a stored query depends on now.
pub fn bound(
    definition: &QueryDefinition,
    parameters: &Parameters,
    runtime: &Arc<Runtime>,
    snapshot: &Arc<Snapshot>,
) -> Result<Arc<PlanContext>> {
    let context = context_of(definition, runtime, snapshot, definition.created, CancellationToken::new())?;
    let context = Arc::new(PlanContext { is_continuous: true, parameters: parameters.clone(), ..context });
    stored_plan(definition, &query_of(definition)?, &context).map(|_| context)
}

/// Whether a query keeps its messages. An Rstream has only its present result, unless it is in event time.
pub fn keeps_messages(definition: &QueryDefinition) -> bool {
    query_of(definition).is_ok_and(|query| {
        query.operator() != StreamOperator::Rstream
            || Timing::of(&query, definition.clauses.as_deref(), false).is_some()
    })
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
    if let Some(target) =
        definition.creator().and(definition.target()).and_then(|target| context.eval.snapshot.with_id(target.id))
    {
        check_target(target, context)?;
    }
    let types: Vec<_> = definition.columns.iter().map(|column| column.data_type.clone()).collect();
    Plan::with_types(&query.body, &types, context).map_err(Error::without_position)
}
