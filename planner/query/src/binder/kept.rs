//! The plan that a prepared query keeps from one run to the next.
//!
//! It is bound once, with placeholders for the parameters. It holds no rows and no snapshot, so that a statement which
//! is not run keeps nothing alive. Each run puts in its own values, rows and clock.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, ScalarUDF, TableSource};
use parking_lot::Mutex;
use stardb_functions::function::Call;
use stardb_storage::{AccessStamp, Relation, Snapshot, StreamDefinition, TableDefinition, Type};
use stardb_syntax::{Window, ast};
use stardb_types::value::Value;
use stardb_types::{Error, OutputColumn, Result, Rows, Settings};

use super::one_row::OneRowPlan;
use super::query::Output;
use super::{Binder, Modification, Modified, Plan, formula, from};
use crate::PlanContext;
use crate::context::Regions;
use crate::execution::nodes;
use crate::execution::subquery::Subquery;
use crate::opaque;
use crate::scan::StreamSource;

/// What a scan of a kept plan reads.
pub(super) enum Scanned {
    Stream(Arc<StreamDefinition>, Option<Window>),
    Table(Arc<TableDefinition>),
}

#[derive(Default)]
pub struct KeptPlan(Mutex<State>);

#[derive(Default)]
enum State {
    /// Many statements run only once, so the first run keeps nothing.
    #[default]
    New,
    RunOnce,
    Kept(Box<Template>),
    /// The plan depends on the parameters' values, or on more than the catalog.
    BoundAtEachRun,
}

struct Template {
    logical: LogicalPlan,
    columns: Vec<OutputColumn>,
    /// The result, if the query is a list of constants, as a pool's check of a connection is.
    constant_row: Option<RecordBatch>,
    /// The same plan for one row, if it is that plain.
    one_row: Option<OneRowPlan>,
    /// By their qualifiers in the plan.
    scans: HashMap<TableReference, Scanned>,
    regions: Regions,
    settings: Arc<Settings>,
    access: AccessStamp,
    parameters: Arc<[Type]>,
}

impl KeptPlan {
    /// Runs the query, which must be the same one each time.
    pub async fn run(&self, query: &ast::Query, context: &Arc<PlanContext>) -> Result<Rows> {
        if let State::Kept(template) = &*self.0.lock()
            && (template.constant_row.is_some() || template.one_row.is_some())
            && template.fits(context)
            && let Some(row) = template.constant_row.clone().or_else(|| template.by_key(context))
        {
            return Ok(Rows::ready(template.columns.clone(), vec![row]));
        }
        self.plan(query, context)?.run().await
    }

    /// What [`Plan::of_modification`] would give, if that is about one row of a table. The modification must be the
    /// same one each time, but for its rows.
    pub fn modified_row(&self, modification: &Modification, context: &Arc<PlanContext>) -> Option<RecordBatch> {
        let Relation::Table(table) = modification.relation else { return None };
        if context.parameters.is_describing() || !context.eval.settings.is_on("star.use_indexes") {
            return None;
        }
        let mut state = self.0.lock();
        match &*state {
            State::New => *state = State::RunOnce,
            State::Kept(template) if template.fits(context) => {}
            State::BoundAtEachRun => {}
            State::RunOnce | State::Kept(_) => {
                let template = Template::new(context, |binder| {
                    binder.whole_modification(modification.clone()).map(|(output, _)| output)
                });
                *state = template.ok()?.map_or(State::BoundAtEachRun, |template| {
                    let scans = [(TableReference::bare("target"), Scanned::Table(table.definition.clone()))].into();
                    // The plan itself holds the table's rows.
                    State::Kept(Box::new(Template { logical: nodes::one_row(), scans, ..template }))
                });
            }
        }
        let State::Kept(template) = &*state else { return None };
        let plan = template.one_row.as_ref().filter(|_| context.staleness.is_none() && modification.with.is_none())?;
        match &modification.rows {
            Modified::Any { others: [], .. } if plan.scans == 1 => plan.by_key(table, context),
            _ if plan.scans != 2 => None,
            Modified::Conflicting { existing, .. } if existing.num_rows() == 0 => plan.result(None, context),
            Modified::Conflicting { existing, excluded, .. } if existing.num_rows() == 1 => {
                let values =
                    existing.columns().iter().chain(excluded.columns()).map(|array| Value::at(array, 0).into_owned());
                plan.result(Some(&Vec::from_iter(values)), context)
            }
            _ => None,
        }
    }

    fn plan(&self, query: &ast::Query, context: &Arc<PlanContext>) -> Result<Plan> {
        let mut state = self.0.lock();
        match &*state {
            _ if context.staleness.is_some() || !context.eval.settings.is_on("star.use_indexes") => {
                return Plan::new(query, context);
            }
            State::New => *state = State::RunOnce,
            State::Kept(template) if template.fits(context) => {}
            State::BoundAtEachRun => {}
            // An error comes again from the ordinary binding.
            State::RunOnce | State::Kept(_) => {
                *state = match Template::new(context, |binder| binder.query(query)) {
                    Ok(Some(template)) => State::Kept(Box::new(template)),
                    Ok(None) => State::BoundAtEachRun,
                    Err(_) => State::RunOnce,
                }
            }
        }
        let State::Kept(template) = &*state else { return Plan::new(query, context) };
        let mut run = Run { template, context, subqueries: HashMap::new() };
        let logical = context.runtime.memory.metered_planning(|| run.plan(template.logical.clone()))?;
        Ok(Plan { logical, columns: template.columns.clone(), context: context.clone() })
    }
}

impl Scanned {
    /// The relation, if it is still defined as it was.
    fn find<'a>(&self, snapshot: &'a Snapshot) -> Option<&'a Relation> {
        match self {
            Self::Stream(definition, _) => snapshot.relation(&definition.name).filter(
                |found| matches!(found, Relation::Stream(stream) if Arc::ptr_eq(&stream.definition, definition)),
            ),
            Self::Table(definition) => snapshot
                .relation(&definition.name)
                .filter(|found| matches!(found, Relation::Table(table) if Arc::ptr_eq(&table.definition, definition))),
        }
    }

    fn source(&self, context: &Arc<PlanContext>) -> Result<Arc<dyn TableSource>> {
        let relation =
            self.find(&context.eval.snapshot).ok_or_else(|| Error::internal("a kept plan is out of date"))?;
        Ok(provider_as_source(match (relation, self) {
            (Relation::Stream(stream), Self::Stream(_, window)) => {
                Arc::new(StreamSource::new(stream.clone(), window.clone(), context)?)
            }
            _ => Arc::new(from::rows_of(relation, context)?),
        }))
    }
}

impl Template {
    fn new(context: &Arc<PlanContext>, bind: impl FnOnce(&mut Binder) -> Result<Output>) -> Result<Option<Self>> {
        context.runtime.memory.metered_planning(|| {
            let mut binder = Binder::for_reuse(context);
            let output = bind(&mut binder)?;
            let (logical, columns) = binder.finish(output)?;
            Ok(binder.is_reusable.get().then(|| Self {
                constant_row: constant_row(&logical, &columns),
                one_row: OneRowPlan::of(&logical, &columns),
                logical,
                columns,
                scans: binder.kept_scans.unwrap_or_default(),
                regions: context.dependencies.regions_used(),
                settings: context.eval.settings.clone(),
                access: context.eval.snapshot.access_stamp.clone(),
                parameters: context.parameters.types(),
            }))
        })
    }

    /// The result, if the query reads one table by a key.
    fn by_key(&self, context: &PlanContext) -> Option<RecordBatch> {
        let plan = self.one_row.as_ref().filter(|plan| plan.scans == 1 && context.staleness.is_none())?;
        let Relation::Table(table) = self.scans.values().next()?.find(&context.eval.snapshot)? else { return None };
        plan.by_key(table, context)
    }

    fn fits(&self, context: &PlanContext) -> bool {
        let snapshot = &context.eval.snapshot;
        Arc::ptr_eq(&self.settings, &context.eval.settings)
            && self.access == snapshot.access_stamp
            && context.parameters.have_types(&self.parameters)
            && self.scans.values().all(|scanned| scanned.find(snapshot).is_some())
            && self
                .regions
                .iter()
                .all(|(name, shape)| snapshot.region(name).is_some_and(|current| current[..] == shape[..]))
    }
}

fn constant_row(plan: &LogicalPlan, columns: &[OutputColumn]) -> Option<RecordBatch> {
    let LogicalPlan::Projection(list) = plan else { return None };
    let value = |expr: &Expr| Value::of_scalar(expr.clone().unalias().as_literal()?).ok();
    let row = list.expr.iter().map(value).collect::<Option<_>>().filter(|_| *list.input == nodes::one_row())?;
    OutputColumn::batch(columns, &[row]).ok()
}

/// Fills in a template for one run.
struct Run<'a> {
    template: &'a Template,
    context: &'a Arc<PlanContext>,
    /// The calls of subqueries by their names, so that the copies of one share its results.
    subqueries: HashMap<String, Arc<ScalarUDF>>,
}

impl Run<'_> {
    fn plan(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let filled = plan.transform_up(|node| match node {
            LogicalPlan::TableScan(mut scan) if let Some(scanned) = self.template.scans.get(&scan.table_name) => {
                scan.source = scanned.source(self.context)?;
                Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
            }
            other => other.map_expressions(|expr| expr.transform_up(|part| Ok(Transformed::yes(self.expr(part)?)))),
        });
        Ok(filled?.data)
    }

    fn expr(&mut self, mut expr: Expr) -> Result<Expr> {
        if let Some(index) = formula::parameter_of(&expr) {
            let data_type = &self.template.parameters[index];
            return Ok(opaque::constant(self.context.parameters.value(index).to_scalar(data_type)?));
        }
        if let Some((call, operands)) = Call::of(&expr) {
            // The binder converts a constant at once, so that the indexes see the result.
            if call.is_cast()
                && let Some(value) = opaque::constant_of(&operands[0])
                && let Ok(value) = call.evaluate(&[Value::of_scalar(value)?], &self.context.eval)
            {
                return Ok(opaque::constant(value.to_scalar(&call.returns)?));
            }
            return Ok(call.clone().on(operands.to_vec(), &self.context.eval));
        }
        let Some((subquery, arguments)) = Subquery::of(&expr) else { return Ok(expr) };
        let name = subquery.name.clone();
        if !self.subqueries.contains_key(&name)
            && let Expr::ScalarFunction(call) =
                subquery.with_plan(self.plan(subquery.plan().clone())?, arguments, self.context)?
        {
            self.subqueries.insert(name.clone(), call.func);
        }
        if let Expr::ScalarFunction(call) = &mut expr {
            call.func = self.subqueries[&name].clone();
        }
        Ok(expr)
    }
}
