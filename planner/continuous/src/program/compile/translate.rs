//! From DataFusion's optimised plan to a plan of operators, with only the columns that are used.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{self as logical, Expr, ExprSchemable, FetchType, LogicalPlan, SkipType, TableScan};
use stardb_functions::function::Call;
use stardb_functions::scalar::time::CLOCK_HOLDS;
use stardb_query::execution::expression::{self, numbered};
use stardb_query::execution::subquery::Subquery;
use stardb_query::scan::crossings::CrossingsSource;
use stardb_query::scan::{IndexCondition, LeafSource, StreamSource, TimeWindow, clock_condition};
use stardb_query::{Parameters, PlanContext};
use stardb_storage::{ObjectId, Relation, Type};
use stardb_syntax::Window;
use stardb_types::Result;
use stardb_types::value::type_of;

use super::{not_incremental, ordered};
use crate::program::{IncrementalPlan, Program, Strategy};
use crate::spec::{AggregateCall, NamedRelation, Operation, OperatorPlan, RowStore};

/// Aggregates whose result depends on the order of their rows.
const ORDERED: [&str; 4] = ["array_agg", "string_agg", "first_value", "last_value"];

/// An operator that stands for a logical plan, and the position in it of each of the plan's columns that is used.
#[derive(Clone)]
pub(super) struct Rel {
    pub spec: Arc<OperatorPlan>,
    pub columns: Vec<Option<usize>>,
}

impl Rel {
    pub fn whole(spec: Arc<OperatorPlan>) -> Self {
        Self { columns: (0..spec.types.len()).map(Some).collect(), spec }
    }

    /// An operator that gives the values of some expressions over this one's columns.
    pub fn project(&self, exprs: Vec<Expr>) -> Result<Arc<OperatorPlan>> {
        if exprs.iter().map(expression::number_of).eq((0..self.spec.types.len()).map(Some)) {
            return Ok(self.spec.clone());
        }
        let schema = expression::numbered_schema(&self.spec.types)?;
        let types = exprs.iter().map(|expr| type_of(&expr.get_type(&*schema)?)).collect::<Result<_>>()?;
        Ok(OperatorPlan::new(Operation::Project(exprs), vec![self.spec.clone()], types))
    }

    /// The columns that are used, in their order.
    pub fn used(&self) -> Vec<Expr> {
        self.columns.iter().flatten().copied().map(numbered).collect()
    }

    /// Adds columns for some expressions, and returns their positions. Unused columns may be dropped.
    pub fn with(&self, exprs: Vec<Expr>) -> Result<(Self, Vec<usize>)> {
        if let Some(places) = exprs.iter().map(expression::number_of).collect() {
            return Ok((self.clone(), places));
        }
        let used = self.used();
        let mut next = 0..;
        let columns = self.columns.iter().map(|column| column.and_then(|_| next.next())).collect();
        let places = next.take(exprs.len()).collect();
        Ok((Self { spec: self.project([used, exprs].concat())?, columns }, places))
    }

    /// Puts an operator on top that leaves the columns as they are.
    pub fn then(self, operation: Operation) -> Self {
        Self { spec: OperatorPlan::new(operation, vec![self.spec.clone()], self.spec.types.clone()), ..self }
    }

    pub fn only(mut self, used: &[bool]) -> Self {
        self.columns.iter_mut().zip(used).for_each(|(column, is_used)| *column = column.filter(|_| *is_used));
        self
    }
}

pub(super) fn mark_used<'a>(
    used: &mut [bool],
    schema: &DFSchema,
    exprs: impl IntoIterator<Item = &'a Expr>,
) -> Result<()> {
    for column in exprs.into_iter().flat_map(Expr::column_refs) {
        used[schema.index_of_column(column)?] = true;
    }
    Ok(())
}

fn all_of(plan: &LogicalPlan) -> Vec<bool> {
    vec![true; plan.schema().fields().len()]
}

pub(super) fn types_of(schema: &DFSchema) -> Result<Vec<Type>> {
    schema.fields().iter().map(|field| type_of(field.data_type())).collect()
}

pub(super) fn sort_options(key: &logical::SortExpr) -> SortOptions {
    SortOptions { descending: !key.asc, nulls_first: key.nulls_first }
}

pub(super) struct Translator<'a> {
    pub context: &'a Arc<PlanContext>,
    pub has_sync: bool,
    pub is_in_event_time: bool,
    /// Whether the plan is not optimised, and its aggregate is computed elsewhere.
    pub has_given_groups: bool,
}

impl Translator<'_> {
    pub fn root(&self, plan: &LogicalPlan, keeps_order: bool) -> Result<IncrementalPlan> {
        let (rel, mut order) = self.ordered(plan, &all_of(plan))?;
        order.retain(|_| keeps_order);
        let keys = order.iter().map(|(column, _)| numbered(*column));
        let spec = rel.project(rel.used().into_iter().chain(keys).collect())?;
        Ok(IncrementalPlan {
            spec,
            order: order.into_iter().map(|(_, options)| options).collect(),
            has_group_ids: false,
        })
    }

    /// Rewrites an expression over a logical plan's columns to use the positions of an operator's columns.
    pub fn positional(&self, expr: &Expr, schema: &DFSchema, columns: &[Option<usize>]) -> Result<Expr> {
        let expr = match expr.clone().unalias_nested().data {
            plain @ Expr::Column(_) => plain,
            other if self.has_given_groups => stardb_query::execution::simplify::simplify(other)?,
            other => other,
        };
        let renamed = expr.transform_up(|part| match &part {
            Expr::Column(column) => match columns[schema.index_of_column(column)?] {
                Some(position) => Ok(Transformed::yes(numbered(position))),
                None => Err(stardb_types::Error::internal("a column has been left out").into()),
            },
            _ if let Some((subquery, _)) = Subquery::of(&part) => {
                Ok(not_incremental(match subquery.may_give_several_values() {
                    true => "a subquery that could give several values",
                    false => "a subquery that is no join",
                })?)
            }
            _ if Call::of(&part).is_some_and(|(call, _)| call.name() == CLOCK_HOLDS) => {
                Ok(not_incremental("a condition on the clock that is not one of those joined by AND")?)
            }
            _ => Ok(Transformed::no(part)),
        });
        Ok(renamed?.data)
    }

    /// Translates a plan, and returns the columns that its result is ordered by.
    fn ordered(&self, plan: &LogicalPlan, used: &[bool]) -> Result<(Rel, Vec<(usize, SortOptions)>)> {
        Ok(match plan {
            LogicalPlan::SubqueryAlias(alias) => self.ordered(&alias.input, used)?,
            LogicalPlan::Projection(list) => {
                let schema = list.input.schema();
                let mut needed = vec![false; list.input.schema().fields().len()];
                let exprs = || list.expr.iter().zip(used).filter(|(_, is_used)| **is_used).map(|(expr, _)| expr);
                mark_used(&mut needed, schema, exprs())?;
                let (input, mut order) = self.ordered(&list.input, &needed)?;
                let mut exprs =
                    exprs().map(|expr| self.positional(expr, schema, &input.columns)).collect::<Result<Vec<_>>>()?;
                let count = exprs.len();
                exprs.extend(order.iter().map(|(column, _)| numbered(*column)));
                let (rel, places) = Rel { columns: Vec::new(), ..input }.with(exprs)?;
                order.iter_mut().zip(&places[count..]).for_each(|((column, _), place)| *column = *place);
                let mut places = places.into_iter();
                (
                    Rel {
                        columns: used.iter().map(|is_used| is_used.then(|| places.next()).flatten()).collect(),
                        ..rel
                    },
                    order,
                )
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
                let schema = sort.input.schema();
                let mut needed = used.to_vec();
                mark_used(&mut needed, schema, sort.expr.iter().map(|key| &key.expr))?;
                let input = self.rel(&sort.input, &needed)?;
                let keys = sort
                    .expr
                    .iter()
                    .map(|key| self.positional(&key.expr, schema, &input.columns))
                    .collect::<Result<_>>()?;
                let (rel, places) = input.only(used).with(keys)?;
                (rel, places.into_iter().zip(sort.expr.iter().map(sort_options)).collect())
            }
            LogicalPlan::Limit(limit) => {
                let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
                    (limit.get_skip_type()?, limit.get_fetch_type()?)
                else {
                    return not_incremental("a LIMIT that is no constant");
                };
                // All columns are kept, so that two readers of one plan choose the same rows among those that tie.
                let (input, order) = self.ordered(&limit.input, &all_of(&limit.input))?;
                let width = used.len();
                let (keys, order): (Vec<_>, Vec<_>) = order.into_iter().unzip();
                let spec = input.project(input.used().into_iter().chain(keys.into_iter().map(numbered)).collect())?;
                let rel = Rel { spec, columns: (0..width).map(Some).collect() };
                (
                    rel.then(Operation::Top { order: order.clone(), skip, fetch }).only(used),
                    (width..).zip(order).collect(),
                )
            }
            _ => (self.unordered(plan, used)?.only(used), Vec::new()),
        })
    }

    pub fn rel(&self, plan: &LogicalPlan, used: &[bool]) -> Result<Rel> {
        Ok(self.ordered(plan, used)?.0)
    }

    /// An operator with just the used columns of a plan, in their order.
    fn exactly(&self, plan: &LogicalPlan, used: &[bool]) -> Result<Arc<OperatorPlan>> {
        let rel = self.rel(plan, used)?;
        rel.project(rel.used())
    }

    fn unordered(&self, plan: &LogicalPlan, used: &[bool]) -> Result<Rel> {
        let constant =
            |rows| Ok(Rel::whole(OperatorPlan::new(Operation::Constant(rows), Vec::new(), types_of(plan.schema())?)));
        match plan {
            LogicalPlan::TableScan(scan) if let Some(source) = CrossingsSource::of(scan) => {
                Ok(ordered::crossings(source, scan))
            }
            LogicalPlan::TableScan(scan) => self.scan(scan, used),
            LogicalPlan::Filter(filter) => {
                let mut needed = used.to_vec();
                mark_used(&mut needed, plan.schema(), [&filter.predicate])?;
                self.filter(self.rel(&filter.input, &needed)?, plan.schema(), split_conjunction(&filter.predicate))
            }
            LogicalPlan::Join(join) => self.join(join, used),
            LogicalPlan::Union(union) => {
                let inputs = union.inputs.iter().map(|input| self.exactly(input, used)).collect::<Result<Vec<_>>>()?;
                Ok(union_of(inputs, used))
            }
            LogicalPlan::Aggregate(_) if self.has_given_groups => constant(Vec::new()),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Window(window) if numbers_copies(window) => {
                let input = self.exactly(&window.input, &all_of(&window.input))?;
                Ok(Rel::whole(OperatorPlan::new(Operation::Copies, vec![input], types_of(plan.schema())?)))
            }
            LogicalPlan::EmptyRelation(empty) => {
                let row = plan.schema().fields().iter().map(|field| ScalarValue::try_from(field.data_type()));
                constant(
                    empty.produce_one_row.then(|| row.collect::<Result<_, _>>()).transpose()?.into_iter().collect(),
                )
            }
            LogicalPlan::Values(values) => {
                let literals =
                    |row: &Vec<Expr>| row.iter().map(|cell| cell.clone().unalias().as_literal().cloned()).collect();
                values
                    .values
                    .iter()
                    .map(literals)
                    .collect::<Option<_>>()
                    .map_or_else(|| not_incremental("VALUES with a subquery"), constant)
            }
            LogicalPlan::Window(window) => self.window(window, used),
            LogicalPlan::Unnest(_) => {
                not_incremental("a function that returns a set, or a LATERAL subquery that runs for each row")
            }
            LogicalPlan::RecursiveQuery(_) => not_incremental("a recursive query"),
            _ => not_incremental("a subquery that is no join"),
        }
    }

    pub fn filter(&self, mut rel: Rel, schema: &DFSchema, conditions: Vec<&Expr>) -> Result<Rel> {
        let (timed, plain): (Vec<_>, Vec<_>) = conditions.into_iter().partition(|expr| clock_condition(expr).is_some());
        let mut time_windows: Vec<(&Expr, TimeWindow)> = Vec::new();
        for (time, time_window) in timed.into_iter().filter_map(clock_condition) {
            match time_windows.iter_mut().find(|(known, _)| *known == time) {
                Some((_, known)) => *known = known.intersect(time_window),
                None => time_windows.push((time, time_window)),
            }
        }
        if let Some(condition) = conjunction(plain.into_iter().cloned()) {
            let condition = self.positional(&condition, schema, &rel.columns)?;
            rel = rel.then(Operation::Filter(condition));
        }
        for (time, time_window) in time_windows {
            if self.has_given_groups {
                return not_incremental("a condition on the clock after grouping");
            }
            let time = self.positional(time, schema, &rel.columns)?;
            let mut next = 0..;
            let spec = rel.project([rel.used(), vec![time]].concat())?;
            let columns = rel.columns.iter().map(|column| column.and_then(|_| next.next())).collect();
            rel = Rel { spec, columns }.then(Operation::Temporal(time_window));
        }
        Ok(rel)
    }

    fn scan(&self, scan: &TableScan, used: &[bool]) -> Result<Rel> {
        let all = scan.projection.clone().unwrap_or_else(|| (0..used.len()).collect());
        let types = types_of(&DFSchema::try_from(scan.source.schema())?)?;
        let Some(source) = StreamSource::of(scan) else {
            let spec = match LeafSource::of(scan).and_then(|leaf| leaf.origin.as_ref()) {
                Some(Relation::Query(query)) => self.query(query, types)?,
                Some(table) => OperatorPlan::new(
                    Operation::Table(NamedRelation { id: table.id(), name: table.name().to_owned() }, types.len()),
                    Vec::new(),
                    types,
                ),
                None => return not_incremental("a built-in view or a function in FROM"),
            };
            return Ok(Rel { spec, columns: all.into_iter().map(Some).collect() });
        };
        let kept = || all.iter().zip(used).filter(|(_, is_used)| **is_used).map(|(position, _)| *position);
        let (attributes, types): (Vec<_>, Vec<_>) =
            kept().map(|position| (source.attributes[position], types[position].clone())).unzip();
        let definition = &source.stream.definition;
        let mut conditions = source.index_conditions(&scan.filters);
        let stream = NamedRelation { id: definition.id, name: definition.name.clone() };
        let time_window = IndexCondition::take_time_window(&mut conditions).intersect(source.time_window());
        let spec = match &source.window {
            Some(Window::Rows { size, .. }) => {
                let store = RowStore { stream, partition: source.partition.clone(), time_window };
                OperatorPlan::new(Operation::Rows { store, size: *size, attributes }, Vec::new(), types)
            }
            _ => OperatorPlan::new(
                Operation::Stream { stream, conditions, time_window, attributes, sampling: None },
                Vec::new(),
                types,
            ),
        };
        let mut next = 0..;
        let rel = Rel { spec, columns: used.iter().map(|is_used| is_used.then(|| next.next()).flatten()).collect() };
        Ok(if source.window == Some(Window::Now) { rel.then(Operation::Now(ObjectId(0))) } else { rel })
    }

    /// Translates a read of another continuous query. A query without SYNC is inlined, so that both queries see a
    /// change in the same step.
    fn query(&self, definition: &Arc<stardb_storage::QueryDefinition>, types: Vec<Type>) -> Result<Arc<OperatorPlan>> {
        let read =
            Program::of_stored(definition, Parameters::default(), &self.context.runtime, &self.context.eval.snapshot)?;
        match (&read.strategy, read.period) {
            _ if read.timing.is_some() => {
                not_incremental("reading a query with lateness or SLIDE, and not the stream that it fills,")
            }
            (_, Some(_)) if self.is_in_event_time => not_incremental("reading a query with SYNC in event time"),
            (Strategy::Operators(plan), None) if !read.has_now => {
                self.context.dependencies.add_lookups(&read.lookups);
                Rel::whole(plan.spec.clone()).project((0..types.len()).map(numbered).collect())
            }
            (_, None) => not_incremental("a [NOW] window in a query that it reads"),
            (Strategy::Reevaluate(_), _) if self.has_sync => not_incremental("reading a query that is re-evaluated"),
            _ => Ok(OperatorPlan::new(
                Operation::Query(NamedRelation { id: definition.id, name: definition.name.clone() }),
                Vec::new(),
                types,
            )),
        }
    }

    fn aggregate(&self, aggregate: &logical::Aggregate) -> Result<Rel> {
        if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
            return not_incremental("grouping sets");
        }
        let schema = aggregate.input.schema();
        let mut needed = vec![false; aggregate.input.schema().fields().len()];
        mark_used(&mut needed, schema, aggregate.group_expr.iter().chain(&aggregate.aggr_expr))?;
        let input = self.rel(&aggregate.input, &needed)?;
        let positional = |expr: &Expr| self.positional(expr, schema, &input.columns);
        let mut columns = aggregate.group_expr.iter().map(positional).collect::<Result<Vec<_>>>()?;
        let mut column = |expr: Expr| {
            if !columns.contains(&expr) {
                columns.push(expr.clone());
            }
            columns.iter().take_while(|known| **known != expr).count()
        };
        let mut functions = Vec::new();
        for expr in &aggregate.aggr_expr {
            let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data else {
                return not_incremental("this aggregate");
            };
            let params = &call.params;
            let is_sorted = || aggregate.input.exists(|node| Ok(matches!(node, LogicalPlan::Sort(_))));
            if ORDERED.contains(&call.func.name()) && params.order_by.is_empty() && is_sorted()? {
                return not_incremental("an aggregate that takes its order from a subquery");
            }
            let filter = params.filter.as_deref().map(positional).transpose()?;
            let mut argument = |expr: &Expr| -> Result<Expr> {
                Ok(match positional(expr)? {
                    literal @ Expr::Literal(..) => literal,
                    other => numbered(column(other)),
                })
            };
            let arguments = params.args.iter().map(&mut argument).collect::<Result<_>>()?;
            let order = params
                .order_by
                .iter()
                .map(|key| Ok((column(positional(&key.expr)?), sort_options(key))))
                .collect::<Result<_>>()?;
            let aggregate = call.func.clone();
            let is_distinct = params.distinct;
            functions.push(AggregateCall { aggregate, arguments, filter: filter.map(&mut column), is_distinct, order });
        }
        let operation = Operation::Aggregate { keys: aggregate.group_expr.len(), functions };
        Ok(Rel::whole(OperatorPlan::new(operation, vec![input.project(columns)?], types_of(&aggregate.schema)?)))
    }
}

/// The union of some operators that have just the used columns.
pub(super) fn union_of(inputs: Vec<Arc<OperatorPlan>>, used: &[bool]) -> Rel {
    let types = inputs[0].types.clone();
    let mut next = 0..;
    let columns = used.iter().map(|is_used| is_used.then(|| next.next()).flatten()).collect();
    Rel { spec: OperatorPlan::new(Operation::Union, inputs, types), columns }
}

/// Whether a window only numbers the copies of each row, as INTERSECT ALL and EXCEPT ALL do.
fn numbers_copies(window: &logical::Window) -> bool {
    let [Expr::Alias(alias)] = window.window_expr.as_slice() else { return false };
    let Expr::WindowFunction(call) = &*alias.expr else { return false };
    let keys = &call.params.partition_by;
    let columns = window.input.schema().columns();
    call.fun.name() == "row_number"
        && call.params.order_by.is_empty()
        && keys.iter().all(|key| key.try_as_col().is_some())
        && columns.into_iter().all(|column| keys.contains(&column.into()))
}
