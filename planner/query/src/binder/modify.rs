//! The queries within UPDATE, DELETE and ON CONFLICT, which find rows and their new values, and within RETURNING.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field as ArrowField, Schema, SchemaRef};
use datafusion::common::JoinType;
use datafusion::logical_expr::Operator;
use stardb_storage::{Column, RowId, Table};
use stardb_syntax::ast;
use stardb_types::{Result, bail};

use super::expr::unnested;
use super::from::Joined;
use super::query::Output;
use super::scope::{Clause, Visibility};
use super::select::Targets;
use super::typed::Typed;
use super::{Binder, Plan};
use crate::PlanContext;
use crate::execution::nodes;
use crate::scan::LeafSource;

/// The rows of a table that a statement changes, and what it does to them.
pub struct Modification<'a> {
    pub table: &'a Table,
    /// The name that the statement's clauses know the table by.
    pub alias: &'a str,
    pub with: Option<&'a ast::With>,
    pub rows: Modified<'a>,
    pub condition: Option<&'a ast::Expr>,
    /// The positions of some columns, with their new value: one, or a row of as many. DEFAULT is left to the caller.
    pub assignments: Vec<(Vec<usize>, &'a ast::Expr)>,
    /// The columns that keep their values.
    pub kept: Vec<usize>,
}

pub enum Modified<'a> {
    /// Any of the table's rows, joined with these other items.
    Any(&'a [ast::TableWithJoins]),
    /// Some rows [`with_ids`], each paired by its key with one of the rows that an INSERT has tried to add.
    Conflicting { existing: RecordBatch, excluded: RecordBatch },
}

/// The name of the last column of [`with_ids`], which is longer than any column's can be.
const ROW_ID: &str = "the id that a row of a table has for as long as no statement changes it";

fn with_id_field(schema: &Schema) -> SchemaRef {
    let id = Arc::new(ArrowField::new(ROW_ID, DataType::Int64, true));
    Arc::new(Schema::new(schema.fields().iter().cloned().chain([id]).collect::<Vec<_>>()))
}

/// Some of a table's rows, with their ids as one more column.
pub fn with_ids(rows: &RecordBatch, ids: &[RowId]) -> Result<RecordBatch> {
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(ids.iter().map(|id| *id as i64)));
    Ok(RecordBatch::try_new(with_id_field(rows.schema_ref()), [rows.columns(), &[ids]].concat())?)
}

impl Plan {
    /// The plan that gives the assigned columns, then those that are kept, and then the row's id.
    pub fn of_modification(modification: Modification, context: &Arc<PlanContext>) -> Result<Self> {
        Self::bind(context, |binder| {
            binder.define_statement_ctes(modification.with)?;
            binder.within(Vec::new(), Clause::Plain("FROM"), |binder| binder.modification(modification))
        })
    }

    /// The plan of a RETURNING clause over the rows that a statement has written or deleted.
    pub fn of_returning(
        items: &[ast::SelectItem],
        alias: &str,
        columns: &[Column],
        rows: RecordBatch,
        with: Option<&ast::With>,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        Self::bind(context, |binder| {
            binder.define_statement_ctes(with)?;
            let Joined { plan, items: mut written, order } = binder.given_rows(alias, rows)?;
            for (field, _) in written[0].fields.iter_mut().zip(columns).filter(|(_, column)| column.hidden) {
                field.visibility = Visibility::Hidden;
            }
            let list = binder.within(written, Clause::Plain("RETURNING"), |binder| binder.select_list(items))?;
            binder.sorted_projection(plan, Targets::new(list), &[], order)
        })
    }
}

impl Binder<'_> {
    /// Brings the WITH queries before an INSERT, UPDATE or DELETE into scope.
    pub(super) fn define_statement_ctes(&mut self, with: Option<&ast::With>) -> Result<()> {
        with.map_or(Ok(()), |with| self.define_ctes(with, None))
    }

    fn given_rows(&mut self, name: &str, rows: RecordBatch) -> Result<Joined> {
        self.scan(name, LeafSource::of_batches(name, rows.schema(), vec![rows]))
    }

    fn modification(&mut self, modification: Modification) -> Result<Output> {
        let Modification { table, alias, with: _, rows, condition, assignments, kept } = modification;
        let columns = &table.definition.columns;
        let mut target = match &rows {
            Modified::Conflicting { existing, excluded: _ } => self.given_rows(alias, existing.clone())?,
            Modified::Any(_) => {
                self.context.staleness.clone().map_or(Ok(()), Err)?;
                let batches = table.chunks().map(|(rows, ids)| with_ids(rows, ids)).collect::<Result<_>>()?;
                let schema = with_id_field(&Column::schema(columns));
                self.scan(alias, LeafSource::of_batches(&table.definition.name, schema, batches))?
            }
        };
        let mut old = target.items[0].fields.clone();
        let id = old.split_off(columns.len());
        target.items[0].fields.truncate(columns.len());
        let plan = match rows {
            Modified::Any(others) => self.from(Some(target), others)?,
            Modified::Conflicting { existing: _, excluded } => {
                let excluded = self.given_rows("excluded", excluded)?;
                let same_keys = table.definition.primary_key.iter().map(|position| {
                    Ok(self
                        .compare(old[*position].typed(), Operator::Eq, excluded.items[0].fields[*position].typed())?
                        .expr)
                });
                let same_keys = nodes::all_of(same_keys.collect::<Result<_>>()?);
                let both = self.join(target, excluded, JoinType::Inner, &ast::JoinConstraint::None)?;
                nodes::filter(self.from(Some(both), &[])?, same_keys)?
            }
        };
        let plan = self.filtered(plan, condition)?;
        self.level().clause = Clause::Plain("UPDATE");
        let mut list = Vec::new();
        for (positions, written) in assignments {
            let values = self.new_values(written, positions.len())?;
            for (position, value) in positions.into_iter().zip(values) {
                let value = self
                    .assigned(value, &columns[position])
                    .map_err(|error| error.at(|| super::names::start(written)))?;
                list.push((columns[position].name.clone(), value));
            }
        }
        let unchanged = kept.into_iter().map(|position| &old[position]).chain(&id);
        list.extend(unchanged.map(|field| (field.name.clone(), field.typed())));
        self.sorted_projection(plan, Targets::new(list), &[], Vec::new())
    }

    fn new_values(&mut self, written: &ast::Expr, count: usize) -> Result<Vec<Typed>> {
        let values = match unnested(written) {
            _ if count == 1 => vec![self.checked(written)?],
            ast::Expr::Subquery(query) => self.single_row(query)?,
            ast::Expr::Tuple(_) => self.row_values(written)?,
            _ => bail!(
                FeatureNotSupported,
                "source for a multiple-column UPDATE item must be a sub-SELECT or ROW() expression"
            ),
        };
        if values.len() != count {
            bail!(SyntaxError, "number of columns does not match number of values");
        }
        Ok(values)
    }
}
