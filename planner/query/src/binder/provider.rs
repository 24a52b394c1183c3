//! Answers DataFusion's planner when it asks what a name or an operator means.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, DataFusionError, ScalarValue, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{
    AggregateUDF, ColumnarValue, Expr, HigherOrderUDF, LogicalPlan, Operator, ReturnFieldArgs, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, TableSource, Volatility, WindowUDF, binary_expr, lit,
};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use parking_lot::Mutex;
use stardb_functions::aggregate;
use stardb_functions::borrowed::{BORROWED, BORROWED_AGGREGATES, RETURNING_AN_ARGUMENT};
use stardb_functions::function::{Argument, unify};
use stardb_storage::{Column, Relation, RowId, Type};
use stardb_syntax::{Window, ast};
use stardb_types::value::type_of;
use stardb_types::{Code, Error, Result, bail};

use super::bind::{self, Binder};
use super::rewrite::{ARRAY_OF, MAYBE_STRING, Rewritten};
use super::series;
use crate::PlanContext;
use crate::scan::StreamSource;
use crate::scan::leaf::LeafSource;

type DataFusionResult<T> = Result<T, DataFusionError>;

/// A table's hidden column of row ids, for UPDATE and DELETE.
pub const ROW_ID: &str = "\u{3}row";

/// Rows that a name stands for in one query.
pub type Local = RecordBatch;

pub(super) struct Provider<'a> {
    pub context: &'a Arc<PlanContext>,
    pub rewritten: &'a Rewritten,
    locals: HashMap<String, Local>,
    operators: Arc<Operators>,
    planners: Vec<Arc<dyn ExprPlanner>>,
}

impl<'a> Provider<'a> {
    pub fn new(context: &'a Arc<PlanContext>, rewritten: &'a Rewritten, locals: HashMap<String, Local>) -> Self {
        let operators = Arc::new(Operators { context: context.clone(), regions: Mutex::default() });
        let ours: Arc<dyn ExprPlanner> = operators.clone();
        let planners = [ours].into_iter().chain(context.runtime.serial.expr_planners().iter().cloned()).collect();
        Self { context, rewritten, locals, operators, planners }
    }

    /// The named regions that its plans hold.
    pub fn regions(&self) -> Vec<(String, Vec<u8>)> {
        self.operators.regions.lock().clone()
    }

    fn context(&self) -> PlannerContext {
        let field = |data_type: Type| Arc::new(Field::new("", data_type.arrow(), true));
        PlannerContext::new().with_prepare_param_data_types(
            self.rewritten.slot_types(self.context).map(|known| known.map(field)).collect(),
        )
    }

    pub fn plan(&self, query: ast::Query) -> Result<LogicalPlan> {
        let statement = ast::Statement::Query(Box::new(query));
        Ok(SqlToRel::new(self).sql_statement_to_plan_with_context(statement, &mut self.context())?)
    }

    pub fn expression(&self, expr: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        Ok(SqlToRel::new(self).sql_to_expr(expr, schema, &mut self.context())?)
    }

    pub fn source(&self, name: &TableReference) -> Result<Arc<dyn TableSource>> {
        let schema = name.schema().unwrap_or("public");
        let table = name.table();
        let window = name.catalog().filter(|name| name.starts_with('[')).map(Window::parse).transpose()?;
        let context = self.context;
        context.staleness.clone().filter(|_| (schema, table) != ("star", "nodes")).map_or(Ok(()), Err)?;
        let relation =
            context.eval.snapshot.relation(table).filter(|_| schema == "public" && !self.locals.contains_key(table));
        relation.inspect(|relation| context.dependencies.note_read(relation));
        let leaf = match (relation, self.locals.get(table)) {
            (Some(Relation::Stream(stream)), _) => {
                window.iter().filter(|window| **window == Window::Now).for_each(|_| context.dependencies.note_now());
                return Ok(provider_as_source(Arc::new(StreamSource::new(
                    stream.clone(),
                    window,
                    &self.rewritten.mentioned,
                    context,
                )?)));
            }
            (Some(other), _) if window.is_some() => {
                bail!(WrongObjectType, "\"{table}\" is a {}, and only a stream can have a window", other.kind())
            }
            (Some(relation @ Relation::Table(table)), _) if self.rewritten.mentioned.contains(ROW_ID) => {
                let schema = with_id_field(&Column::schema(&table.definition.columns));
                LeafSource::of_relation(
                    relation,
                    schema,
                    table.chunks().map(|(rows, ids)| with_ids(rows, ids)).collect::<Result<_>>()?,
                )
            }
            (Some(relation @ Relation::Table(table)), _) => LeafSource::of_relation(
                relation,
                Column::schema(relation.columns()),
                table.chunks().map(|(rows, _)| rows.clone()).collect(),
            ),
            (Some(relation @ Relation::Query(query)), _) => {
                let schema = Column::schema(&query.columns);
                let is_run = !context.is_continuous && !context.parameters.is_describing();
                let result = is_run.then(|| context.result_of(query)).transpose()?;
                let batches = result.iter().flat_map(|result| &result.batches);
                let batches = batches
                    .map(|batch| stardb_types::batch_of(schema.clone(), batch.columns().to_vec(), batch.num_rows()));
                LeafSource::of_relation(relation, schema.clone(), batches.collect::<Result<_>>()?)
            }
            (None, Some(rows)) => LeafSource::of_batches(name, rows.schema(), vec![rows.clone()]),
            (None, None) => match crate::catalog::view(name.schema(), table, context)?.filter(|_| window.is_none()) {
                Some(leaf) => leaf,
                None if window.is_some() => bail!(UndefinedTable, "stream \"{table}\" does not exist"),
                None => bail!(UndefinedTable, "relation \"{name}\" does not exist"),
            },
        };
        Ok(provider_as_source(Arc::new(leaf)))
    }
}

fn with_id_field(schema: &Schema) -> SchemaRef {
    let id = Arc::new(Field::new(ROW_ID, DataType::Int64, true));
    Arc::new(Schema::new(schema.fields().iter().cloned().chain([id]).collect::<Vec<_>>()))
}

/// Some of a table's rows with their [`ROW_ID`] column.
pub fn with_ids(rows: &RecordBatch, ids: &[RowId]) -> Result<RecordBatch> {
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(ids.iter().map(|id| *id as i64)));
    Ok(RecordBatch::try_new(with_id_field(rows.schema_ref()), [rows.columns(), &[ids]].concat())?)
}

impl ContextProvider for Provider<'_> {
    fn get_table_source(&self, name: TableReference) -> DataFusionResult<Arc<dyn TableSource>> {
        Ok(self.source(&name)?)
    }

    fn get_table_function_source(&self, name: &str, arguments: Vec<Expr>) -> DataFusionResult<Arc<dyn TableSource>> {
        let leaf = series::source(name, arguments, &Binder { context: self.context, rewritten: self.rewritten })?;
        Ok(provider_as_source(Arc::new(leaf)))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> DataFusionResult<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        if BORROWED.contains(&name) {
            return self.context.runtime.serial.scalar_functions().get(name).cloned();
        }
        let is_aggregate = self.get_aggregate_meta(name).is_some() || self.get_window_meta(name).is_some();
        (!is_aggregate && name != "unnest").then(|| Unbound::function(name, self.rewritten.casts.get(name).cloned()))
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        if BORROWED_AGGREGATES.contains(&name) {
            return self.context.runtime.serial.aggregate_functions().get(name).cloned();
        }
        aggregate::named(name).map(aggregate::udf).or_else(|| self.rewritten.aggregates.get(name).cloned())
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.context.runtime.serial.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.context.runtime.serial.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Makes every operator but AND, OR and the pattern matches a call, and finds named regions.
#[derive(Debug)]
struct Operators {
    context: Arc<PlanContext>,
    regions: Mutex<Vec<(String, Vec<u8>)>>,
}

impl ExprPlanner for Operators {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> DataFusionResult<PlannerResult<RawBinaryExpr>> {
        let written = expr.op.to_string();
        let RawBinaryExpr { left, mut right, .. } = expr;
        let (name, maybe_string) =
            written.strip_suffix(MAYBE_STRING).map_or((written.as_str(), false), |name| (name, true));
        let (name, negated) = name.strip_prefix("NOT ").map_or((name, false), |name| (name, true));
        if let Expr::Column(column) = &right
            && column.relation.is_none()
            && !schema.has_column_with_unqualified_name(&column.name)
        {
            if maybe_string {
                right = lit(&column.name);
            } else if name == "INSIDE" {
                let missing =
                    || Code::UndefinedColumn.error(format_args!("there is no column or region \"{}\"", column.name));
                let value = self.context.region(&column.name).ok_or_else(missing)?;
                self.regions.lock().push((column.name.clone(), value.clone()));
                right = lit(ScalarValue::LargeBinary(Some(value)));
            }
        }
        let operator = match name {
            "AND" => Some(Operator::And),
            "OR" => Some(Operator::Or),
            "~" => Some(Operator::RegexMatch),
            "~*" => Some(Operator::RegexIMatch),
            "!~" => Some(Operator::RegexNotMatch),
            "!~*" => Some(Operator::RegexNotIMatch),
            "~~" => Some(Operator::LikeMatch),
            "~~*" => Some(Operator::ILikeMatch),
            "!~~" => Some(Operator::NotLikeMatch),
            "!~~*" => Some(Operator::NotILikeMatch),
            _ => None,
        };
        let planned = match operator {
            Some(Operator::And | Operator::Or) if let Some(operator) = operator => {
                let truth = |operand: Expr| match operand {
                    Expr::Literal(..) | Expr::Placeholder(_) => {
                        Unbound::function("::boolean", Some(Type::Bool)).call(vec![operand])
                    }
                    other => other,
                };
                binary_expr(truth(left), operator, truth(right))
            }
            Some(operator) => binary_expr(left, operator, right),
            None => Unbound::function(name, None).call(vec![left, right]),
        };
        Ok(PlannerResult::Planned(if negated { Expr::Not(Box::new(planned)) } else { planned }))
    }
}

/// A call whose overload is not chosen yet. It tells the planner its type, and is never run.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Unbound {
    pub name: String,
    /// The target, if the call is a cast.
    pub cast: Option<Type>,
    signature: Signature,
}

impl Unbound {
    fn function(name: &str, cast: Option<Type>) -> Arc<ScalarUDF> {
        let signature = Signature::user_defined(Volatility::Immutable);
        Arc::new(ScalarUDF::new_from_impl(Self { name: name.to_owned(), cast, signature }))
    }

    fn result_type(&self, arguments: &[Argument]) -> Result<Type> {
        let types = || arguments.iter().map(|argument| argument.data_type.as_ref());
        match (self.name.as_str(), &self.cast) {
            (_, Some(target)) => Ok(target.clone()),
            (ARRAY_OF, _) => Ok(Type::array_of(unify(types(), "ARRAY")?)),
            (name, _) if bind::comparison(name).is_some() => Ok(Type::Bool),
            (name, _) if RETURNING_AN_ARGUMENT.contains(&name) => unify(types(), &name.to_uppercase()),
            (name, _) => Ok(crate::catalog::function_registry().resolve(name, arguments)?.returns),
        }
    }
}

impl ScalarUDFImpl for Unbound {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> DataFusionResult<Vec<DataType>> {
        Ok(given.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> DataFusionResult<DataType> {
        Err(Error::internal("the type of a call depends on its literals").into())
    }

    fn return_field_from_args(&self, input: ReturnFieldArgs) -> DataFusionResult<FieldRef> {
        let argument = |(field, literal): (&FieldRef, &Option<&ScalarValue>)| {
            let unknown = field.data_type().is_null() || matches!(literal, Some(ScalarValue::Utf8(_)));
            Ok(Argument { data_type: (!unknown).then(|| type_of(field.data_type())).transpose()?, integer: None })
        };
        let arguments =
            input.arg_fields.iter().zip(input.scalar_arguments).map(argument).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(Field::new(&self.name, self.result_type(&arguments)?.arrow(), true)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        Err(Error::unsupported(format_args!("{} in this place", self.name)).into())
    }
}
