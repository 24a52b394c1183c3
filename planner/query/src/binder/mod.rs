//! From a statement's syntax tree to a [`Plan`], whose names and types are settled by PostgreSQL's rules.
//!
//! It is one pass. [`query`], [`select`] and [`from`] make the plan's nodes, and [`expr`] and [`call`] its expressions,
//! each of which is [`Typed`](typed::Typed). A [`scope`] says what the names mean. Each column that a node adds gets a
//! name that is unique in the statement, so DataFusion never has a name to resolve.
//!
//! Every node of the syntax tree is taken apart without `..`, so that a clause which is not handled is refused.

mod aggregate;
mod call;
mod compare;
mod crossings;
mod cte;
mod expr;
mod formula;
mod from;
mod from_function;
mod group;
mod join;
mod kept;
mod literal;
mod modify;
mod names;
mod one_row;
mod policies;
mod query;
mod relation;
mod row_ids;
pub mod scalar;
mod scope;
mod select;
mod set_operation;
mod sets;
mod stored;
mod subquery;
mod typed;
mod window;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Column;
use datafusion::logical_expr::LogicalPlan;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use stardb_storage::{StreamDefinition, Type};
use stardb_syntax::ast;
use stardb_types::value::Coercion;
use stardb_types::{Code, Error, OutputColumn, Result, Rows, bail};

use self::cte::Cte;
pub use self::formula::Formula;
pub use self::kept::KeptPlan;
pub use self::modify::{Modification, Modified, OtherItems, Returned, with_ids};
pub use self::policies::{check_policy, uses_column};
use self::query::Output;
use self::scope::Level;
pub use self::stored::PolicyRows;
use crate::PlanContext;
use crate::context::SharedRows;
use crate::execution::{self, nodes};

/// Each use of a WITH query or a grouping set counts all the relations in it again.
const MAX_RELATIONS: usize = 2000;
const MAX_COLUMNS: usize = 1664;

/// A query whose names and types are settled.
pub struct Plan {
    logical: LogicalPlan,
    pub columns: Vec<OutputColumn>,
    pub context: Arc<PlanContext>,
}

impl Plan {
    pub fn new(query: &ast::Query, context: &Arc<PlanContext>) -> Result<Self> {
        Self::bind(context, |binder| binder.query(query))
    }

    /// The plan of a query whose result is to be stored. `columns_for` gives the columns for so many values.
    pub fn stored<'a>(
        query: &ast::Query,
        with: Option<&ast::With>,
        columns_for: impl FnOnce(usize) -> Result<Vec<&'a stardb_storage::Column>>,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        Self::bind(context, |binder| {
            binder.define_statement_ctes(with)?;
            let output = binder.query(query)?;
            let output = binder.shown(output)?;
            let pairs = output.fields.iter().zip(columns_for(output.fields.len())?);
            let values = pairs.map(|(field, column)| Ok((field.name.clone(), binder.assigned(field.value(), column)?)));
            let values = values.collect::<Result<_>>()?;
            binder.reproject(output, values)
        })
    }

    /// The plan of a stored query, with the types that its columns had when it was created.
    pub fn with_types(query: &ast::Query, types: &[Type], context: &Arc<PlanContext>) -> Result<Self> {
        Self::bind(context, |binder| {
            let output = binder.query(query)?;
            let output = binder.shown(output)?;
            if output.fields.iter().map(|field| &field.data_type).eq(types) || output.fields.len() != types.len() {
                return Ok(output);
            }
            let values = output.fields.iter().zip(types).map(|(field, data_type)| {
                Ok((field.name.clone(), binder.convert(field.value(), data_type, Coercion::Explicit)?))
            });
            let values = values.collect::<Result<_>>()?;
            binder.reproject(output, values)
        })
    }

    fn bind(context: &Arc<PlanContext>, bind: impl FnOnce(&mut Binder) -> Result<Output>) -> Result<Self> {
        context.runtime.memory.metered_planning(|| {
            let mut binder = Binder::new(context);
            let output = bind(&mut binder)?;
            let (logical, columns) = binder.finish(output)?;
            Ok(Self { logical, columns, context: binder.run_context })
        })
    }

    pub fn logical(&self) -> &LogicalPlan {
        &self.logical
    }

    /// The bound plan, and what its expressions are evaluated in.
    pub fn into_parts(self) -> (LogicalPlan, Arc<PlanContext>) {
        (self.logical, self.context)
    }

    pub fn run(self) -> BoxFuture<'static, Result<Rows>> {
        execution::run(self.logical, self.columns, self.context)
    }

    /// Runs the query, and gives its whole result as one batch.
    pub async fn whole_result(self) -> Result<RecordBatch> {
        execution::whole_result(self.logical, self.columns, self.context).await
    }

    /// The operators that the query runs as, a line each, and if asked the outcome of running them.
    pub async fn explain(self, analyze: bool) -> Result<Vec<String>> {
        let start = std::time::Instant::now();
        let mut lines = execution::explain(self.logical.clone(), &self.context).await?;
        if analyze {
            let count = |rows: usize, batch: RecordBatch| async move { Ok(rows + batch.num_rows()) };
            let rows = self.run().await?.batches.try_fold(0, count).await?;
            lines.push(format!("Rows: {rows}"));
            lines.push(format!("Execution Time: {:.3} ms", start.elapsed().as_secs_f64() * 1e3));
        }
        Ok(lines)
    }
}

/// The state of binding one statement.
struct Binder<'a> {
    context: &'a Arc<PlanContext>,
    /// What the plan's expressions keep. That of a continuous query has no snapshot.
    run_context: Arc<PlanContext>,
    /// The queries that are being bound, outermost first.
    levels: Vec<Level>,
    /// The WITH queries that are in scope, innermost last.
    ctes: Vec<Cte>,
    /// The views and policies that are being bound, innermost last.
    frames: Vec<stored::Frame>,
    /// Whether scans give their rows' ids, for `ctid` or for locks.
    has_row_ids: bool,
    /// The columns that are such as a `regclass`, each with the function that gives the name for a value.
    shown_columns: HashMap<Column, &'static str>,
    /// For each column that an inner query refers to, the level that has it.
    owners: HashMap<Column, usize>,
    /// The relation and the position that each scanned column has.
    origins: HashMap<Column, (stardb_storage::ObjectId, usize)>,
    /// The qualifiers that scans have taken.
    qualifiers: HashSet<String>,
    /// The first stream that the statement reads, which TopK falls back on.
    first_stream: Option<Arc<StreamDefinition>>,
    /// Whether parameters stay in the plan as placeholders, rather than as their values.
    keeps_parameters: bool,
    /// Whether the plan would be the same at a later run with the same catalog and settings.
    is_reusable: Cell<bool>,
    /// For a plan that is to be kept, what each scan reads. The scans themselves then have no rows.
    kept_scans: Option<HashMap<datafusion::common::TableReference, kept::Scanned>>,
    names: usize,
    relations: usize,
}

impl<'a> Binder<'a> {
    fn new(context: &'a Arc<PlanContext>) -> Self {
        let run_context = match context.is_continuous {
            true => Arc::new(context.detached(context.eval.statement_time)),
            false => context.clone(),
        };
        Self {
            context,
            run_context,
            levels: Vec::new(),
            ctes: Vec::new(),
            frames: Vec::new(),
            has_row_ids: false,
            shown_columns: HashMap::new(),
            owners: HashMap::new(),
            origins: HashMap::new(),
            qualifiers: HashSet::new(),
            first_stream: None,
            keeps_parameters: context.parameters.is_describing(),
            is_reusable: Cell::new(true),
            kept_scans: None,
            names: 0,
            relations: 0,
        }
    }

    /// A binder whose plan has placeholders for the parameters, and no snapshot.
    fn for_reuse(context: &'a Arc<PlanContext>) -> Self {
        let run_context = Arc::new(context.detached(context.eval.transaction_time));
        Self { keeps_parameters: true, kept_scans: Some(HashMap::new()), run_context, ..Self::new(context) }
    }

    /// The plan and the columns of a statement's result.
    fn finish(&mut self, output: Output) -> Result<(LogicalPlan, Vec<OutputColumn>)> {
        let output = self.shown(output)?;
        if output.fields.len() > MAX_COLUMNS {
            bail!(TooManyColumns, "target lists can have at most {MAX_COLUMNS} entries");
        }
        let columns =
            output.fields.iter().map(|field| OutputColumn::new(&field.name, field.data_type.clone())).collect();
        Ok((output.into_plan()?, columns))
    }

    /// A name that nothing else in the statement has. EXPLAIN shows it.
    fn fresh_name(&mut self, name: &str) -> String {
        self.names += 1;
        format!("{name}#{}", self.names)
    }

    fn fresh_column(&mut self, name: &str) -> Column {
        Column::new_unqualified(self.fresh_name(name))
    }

    fn count_relations(&mut self, more: usize) -> Result<()> {
        self.relations += more;
        if self.relations > MAX_RELATIONS {
            bail!(StatementTooComplex, "the query reads more than {MAX_RELATIONS} relations through its WITH queries");
        }
        Ok(())
    }

    /// A plan that gives the same rows to each of several readers.
    fn shareable(&mut self, plan: LogicalPlan, name: &str, rows: Arc<SharedRows>) -> Result<LogicalPlan> {
        // The operators of a continuous query share equal plans by themselves.
        if self.context.is_continuous || !execution::shared::may_vary(&plan) {
            return Ok(plan);
        }
        if nodes::outer_references(&plan).is_empty() && !cte::reads_work_table(&plan) {
            self.is_reusable.set(false);
            return execution::shared::evaluated_once(plan, self.fresh_name(name), rows, &self.run_context);
        }
        if nodes::is_volatile(&plan) {
            return Err(Error::unsupported("a volatile function in a correlated query that is read more than once"));
        }
        Ok(plan)
    }
}

/// Refuses a clause of another dialect, which the parser has let through.
fn refuse(is_present: bool, clause: &str) -> Result<()> {
    match is_present {
        true => Err(Code::SyntaxError.error(format_args!("syntax error at or near \"{clause}\""))),
        false => Ok(()),
    }
}
