//! Plans a query that a statement has written, and explains it.

use std::collections::HashSet;
use std::sync::Arc;

use stardb_query::PlanContext;
use stardb_query::binder::Plan;
use stardb_query::scan::TimeWindow;
use stardb_storage::{
    Column, Creator, Dormancy, Micros, ObjectId, QueryClauses, QueryDefinition, QueryLimits, RelationRef,
};
use stardb_syntax::{Query, StreamOperator, Window};
use stardb_types::value::Interval;
use stardb_types::{Code, Error, OutputColumn, Result};

use super::compile::{self, PanePlan};
use super::{Program, Strategy, check_target, query_context};
use crate::spec::describe_time_window;
use crate::timing::Timing;

/// Dormant queries keep segments from being freed for one period.
const MAX_DORMANT_PERIOD: Micros = stardb_types::value::datetime::HOUR;

/// A query's definition, as far as that does not follow from its text.
pub struct NewQuery {
    pub id: ObjectId,
    pub name: String,
    pub limits: QueryLimits,
    pub clauses: QueryClauses,
}

impl NewQuery {
    /// One with no clause and the default limits.
    pub fn plain(id: ObjectId, name: String) -> Self {
        Self { id, name, limits: QueryLimits::default(), clauses: QueryClauses::default() }
    }
}

fn creator_of(context: &PlanContext) -> Option<Creator> {
    let user = context.eval.client.identity.limited_user()?.to_owned();
    Some(Creator {
        user,
        settings: context.eval.settings.custom().map(|(name, value)| (name.clone(), value.clone())).collect(),
    })
}

fn continuous_context(context: &PlanContext) -> Result<Arc<PlanContext>> {
    let PlanContext { eval, runtime, .. } = context;
    let locale = (eval.settings.get("TimeZone")?, eval.locale().day_first);
    let eval =
        query_context(locale, creator_of(context).as_ref(), runtime, eval.snapshot.clone(), eval.statement_time)?;
    let continuous = PlanContext::new(runtime.clone(), eval);
    Ok(Arc::new(PlanContext { is_continuous: true, parameters: context.parameters.clone(), ..continuous }))
}

fn reads_query(context: &PlanContext) -> bool {
    let is_query =
        |read: &RelationRef| context.eval.snapshot.with_id(read.id).is_some_and(|read| read.as_query().is_some());
    context.dependencies.reads().iter().any(is_query)
}

/// Whether a query may have to wait for another's target, or another for its own. Those all run on one engine.
fn is_on_owner(query: &Query, clauses: &QueryClauses) -> bool {
    query.slide.is_some() || clauses.lateness.is_some() || clauses.since.is_some() || clauses.target.is_some()
}

/// A query may be dormant if it sends whole results that follow from the stored rows alone, and has no option that
/// speaks of its state.
fn dormancy(query: &Query, strategy: &Strategy, new: &NewQuery, context: &PlanContext) -> Option<Dormancy> {
    let NewQuery { limits, clauses, .. } = new;
    let may_be_dormant = query.operator() == StreamOperator::Rstream
        && !matches!(strategy, Strategy::Reevaluate(_))
        && !context.dependencies.has_now()
        && !reads_query(context)
        && !is_on_owner(query, clauses)
        && limits.max_state.is_none()
        && limits.tolerance.is_none();
    let period = query.sync.filter(|period| may_be_dormant && *period <= MAX_DORMANT_PERIOD)?;
    Some(Dormancy { period, runs_on_panes: matches!(strategy, Strategy::Panes(_)) })
}

/// Refuses what has no meaning in event time.
fn check_event_time(query: &Query, new: &NewQuery, context: &PlanContext) -> Result<()> {
    if Timing::of(query, Some(&new.clauses), new.clauses.since.is_some()).is_none() {
        return Ok(());
    } else if context.dependencies.has_now() {
        return Err(Error::unsupported("a [NOW] window with lateness, since or SLIDE")
            .hint("It goes by commits. For each row once, in the order of their times, leave the window out."));
    } else if new.limits.tolerance.is_some() {
        return Err(Error::unsupported("max_error with lateness, since or SLIDE"));
    }
    for stream in context.dependencies.windows().iter().filter_map(|(id, _)| context.eval.snapshot.stream(*id)) {
        if stream.definition.retention.is_some_and(|retention| Some(retention) <= new.clauses.lateness) {
            let name = &stream.definition.name;
            return Err(Code::InvalidParameterValue
                .error(format_args!("the lateness must be shorter than the retention of \"{name}\"")));
        }
    }
    Ok(())
}

/// What the creator of a query should know of its streams' retention and of their writers.
fn advice(program: &Program, groups_all_rows: bool, context: &PlanContext) -> Vec<String> {
    let snapshot = &context.eval.snapshot;
    let lateness = program.definition.lateness().unwrap_or(0);
    let mut advice = Vec::new();
    for (id, window) in context.dependencies.windows() {
        let Some(stream) = snapshot.stream(id).map(|stream| &stream.definition) else { continue };
        let name = &stream.name;
        let range = TimeWindow::of(window.as_ref()).from.map(|from| -from);
        let outlasts_rows =
            stream.retention.is_some_and(|retention| range.is_none_or(|range| range + lateness > retention));
        match window {
            _ if !outlasts_rows => {}
            Some(Window::Slide { range: Some(_), .. }) => advice.push(format!(
                "the retention of \"{name}\" is shorter than the RANGE and the lateness together, so windows will lack their oldest rows"
            )),
            Some(Window::Rows { .. } | Window::Now) => {}
            _ if groups_all_rows => advice.push(format!(
                "the groups will shrink as the retention of \"{name}\" takes their rows; to keep them, give the window a SLIDE and the query an INTO"
            )),
            _ if program.incremental_plan().is_some_and(|plan| compile::keeps_rows_in_order(&plan.spec)) => advice.push(format!(
                "the query keeps all rows of \"{name}\", and its results change as retention takes the oldest; an Istream with a lateness and no grouping does neither"
            )),
            _ => {}
        }
        let first_needed = program.definition.since().map(|since| since - range.unwrap_or(0));
        let horizon = stream.retention.map(|retention| context.eval.statement_time - retention);
        if first_needed.zip(horizon).is_some_and(|(needed, horizon)| needed < horizon) {
            advice.push(format!(
                "since reaches further back than the retention of \"{name}\", so the first results may lack rows"
            ));
        }
        if stream.max_size.is_some() && lateness > 0 {
            advice.push(format!(
                "rows that the max_size of \"{name}\" deletes within the lateness will not reach this query"
            ));
        }
        let is_later = |writer: &&Arc<QueryDefinition>| {
            writer.target().is_some_and(|target| target.id == id) && writer.lateness().unwrap_or(0) > lateness
        };
        if let Some(writer) = program.timing.as_ref().and_then(|_| snapshot.readers_of(id).find(is_later)) {
            advice.push(format!(
                "\"{}\" fills \"{name}\" with a lateness of {}, so rows may come too late for a query with less",
                writer.name,
                Interval::of_micros(writer.lateness().unwrap_or(0))
            ));
        }
    }
    advice.dedup();
    advice
}

/// The columns of a query's result, as its definition will have them.
pub fn columns_of(query: &Query, context: &PlanContext) -> Result<Vec<OutputColumn>> {
    Ok(distinct_columns(&Plan::new(&query.body, &continuous_context(context)?)?.columns))
}

/// Refuses a target whose rows would come back to the query.
fn check_no_circle(target: ObjectId, reads: Vec<RelationRef>, context: &PlanContext) -> Result<()> {
    let snapshot = &context.eval.snapshot;
    let mut unvisited = Vec::from_iter(reads.iter().map(|read| read.id));
    let mut visited = HashSet::new();
    while let Some(id) = unvisited.pop() {
        if id == target {
            return Err(Code::InvalidObjectDefinition
                .error("a continuous query cannot store its rows where it reads them, directly or through others"));
        } else if visited.insert(id) {
            let writers = snapshot.readers_of(id).filter(|query| query.target().is_some_and(|own| own.id == id));
            for query in writers.chain(snapshot.with_id(id).and_then(|relation| relation.as_query())) {
                unvisited.extend(
                    query.reads.iter().map(|read| read.id).filter(|id| query.target().is_none_or(|own| own.id != *id)),
                );
            }
        }
    }
    Ok(())
}

fn plan_new(mut new: NewQuery, query: &Query, context: &PlanContext) -> Result<(Program, Vec<String>)> {
    new.clauses.creator = creator_of(context);
    let continuous = continuous_context(context)?;
    let zone = context.eval.settings.get("TimeZone")?.to_owned();
    let plan = Plan::new(&query.body, &continuous)?;
    check_event_time(query, &new, &continuous)?;
    if let Some(target) = new.clauses.target.as_ref().and_then(|target| context.eval.snapshot.with_id(target.id)) {
        check_target(target, context)?;
        check_no_circle(target.id(), continuous.dependencies.reads(), context)?;
        continuous.dependencies.note_read(target);
    }
    let groups_all_rows = compile::groups_all_rows(plan.logical())?;
    let timing = Timing::of(query, Some(&new.clauses), false);
    let program = Program::new(query, plan, timing, &continuous, |columns, strategy| {
        Arc::new(QueryDefinition {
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
            limits: new.limits,
            dormancy: dormancy(query, strategy, &new, &continuous),
            area: strategy.area().filter(|_| !reads_query(&continuous) && !is_on_owner(query, &new.clauses)),
            id: new.id,
            name: new.name,
            clauses: (new.clauses != QueryClauses::default()).then(|| Box::new(new.clauses)),
        })
    })?;
    if program.definition.since().is_some() {
        Program::planned(
            &program.definition,
            program.parameters.clone(),
            true,
            &context.runtime,
            &context.eval.snapshot,
        )?;
    }
    let advice = advice(&program, groups_all_rows, &continuous);
    let mut queries =
        program.definition.reads.iter().filter_map(|read| context.eval.snapshot.with_id(read.id)?.as_query());
    match queries.find(|read| read.limits.tolerance.is_some()) {
        Some(read) => Err(Error::unsupported(format_args!(
            "reading \"{}\", which has max_error, in a continuous query",
            read.name
        ))
        .hint("Its results may be approximate. Put its text in a subquery instead.")),
        None => Ok((program, advice)),
    }
}

/// Plans a new query and builds its definition. A query that is re-evaluated runs once, as a check.
pub async fn define(new: NewQuery, query: &Query, context: &PlanContext) -> Result<Arc<Program>> {
    let limits = new.limits;
    let (program, advice) = plan_new(new, query, context)?;
    let program = Arc::new(program);
    advice.into_iter().try_for_each(|advice| context.eval.client.notice(advice))?;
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
    let (program, _) = plan_new(NewQuery::plain(ObjectId(0), String::new()), query, context)?;
    let when = match query.period() {
        Some(period) => format!("every {}", Interval::of_micros(period)),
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
    let may_see = |query: &&Arc<QueryDefinition>| {
        context.eval.rights().require_control(&stardb_storage::Relation::Query(Arc::clone(query))).is_ok()
    };
    Ok(running
        .into_iter()
        .filter(may_see)
        .map(|running| context.results.profile(running.id))
        .collect::<Result<Vec<_>>>()?
        .concat())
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
