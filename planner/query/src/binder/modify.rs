//! The queries within UPDATE, DELETE and ON CONFLICT, which find rows and their new values, and within RETURNING.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field as ArrowField, Schema, SchemaRef};
use datafusion::common::JoinType;
use datafusion::logical_expr::Operator;
use stardb_storage::{Column, Privilege, RowId, Type};
use stardb_syntax::ast;
use stardb_types::{Result, bail};

use super::expr::unnested;
use super::from::Joined;
use super::query::Output;
use super::row_ids::{ROW_ID, names_ctid};
use super::scope::{Clause, Field, Item, Visibility};
use super::select::Targets;
use super::stored::PolicyRows;
use super::typed::Typed;
use super::{Binder, Plan};
use crate::PlanContext;
use crate::execution::nodes;
use crate::scan::LeafSource;
use crate::scan::StreamSource;
use crate::scan::table::TableRows;
use stardb_storage::Relation;

/// The rows of a stream or a table that a statement changes, and what it does to them.
#[derive(Clone)]
pub struct Modification<'a> {
    pub relation: &'a Relation,
    /// The name that the statement's clauses know the table by.
    pub alias: &'a str,
    pub with: Option<&'a ast::With>,
    pub rows: Modified<'a>,
    pub condition: Option<&'a ast::Expr>,
    /// The positions of some columns, with their new value: one, or a row of as many. DEFAULT is left to the caller.
    pub assignments: Vec<(Vec<usize>, &'a ast::Expr)>,
    /// The columns that keep their values.
    pub kept: Vec<usize>,
    /// The commands whose policies a row must meet to be found.
    pub commands: &'a [(Privilege, PolicyRows)],
}

/// The items of FROM or USING, and the columns that a plan gives for them after the row's id.
#[derive(Default)]
pub struct OtherItems {
    items: Vec<Item>,
    columns: Vec<Typed>,
}

impl OtherItems {
    fn new(items: &[Item]) -> Self {
        let mut columns: Vec<Typed> = Vec::new();
        for item in items {
            let presence = item.presence.clone().map(|column| Typed::column(column, Type::Bool));
            for value in item.fields.iter().map(Field::typed).chain(presence) {
                if columns.iter().all(|known| known.expr != value.expr) {
                    columns.push(value);
                }
            }
        }
        Self { items: items.to_vec(), columns }
    }

    /// Some rows of a table with the other items' values after their own. If there are no rows, `values` may be empty.
    fn beside(&self, rows: &RecordBatch, values: &[ArrayRef]) -> Result<RecordBatch> {
        let mut fields = rows.schema().fields().to_vec();
        let mut columns = rows.columns().to_vec();
        for (position, column) in self.columns.iter().enumerate() {
            let data_type = column.settled_type().arrow();
            columns.push(values.get(position).cloned().unwrap_or_else(|| arrow::array::new_empty_array(&data_type)));
            fields.push(Arc::new(ArrowField::new(format!("{ROW_ID}, and {position}"), data_type, true)));
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
    }

    /// The items, with other fields in place of their columns.
    fn over(mut self, fields: &[Field]) -> Vec<Item> {
        let moved: HashMap<_, _> = self.columns.iter().filter_map(|old| old.expr.try_as_col()).zip(fields).collect();
        for item in &mut self.items {
            for column in item.fields.iter_mut().map(|field| &mut field.column).chain(&mut item.presence) {
                *column = moved[column].column.clone();
            }
        }
        self.items
    }
}

/// What a RETURNING clause reads.
pub struct Returned {
    /// The rows that a statement has written or deleted.
    pub rows: RecordBatch,
    pub others: OtherItems,
    pub other_values: Vec<ArrayRef>,
}

#[derive(Clone)]
pub enum Modified<'a> {
    /// Any of the table's rows, joined with other items, whose columns are kept if RETURNING may need them.
    Any { others: &'a [ast::TableWithJoins], keeps_others: bool },
    /// Some rows [`with_ids`], each paired by the columns at `key` with one of the rows that an INSERT has tried to add.
    Conflicting { existing: RecordBatch, excluded: RecordBatch, key: Vec<usize> },
}

pub(super) fn with_id_field(schema: &Schema) -> SchemaRef {
    let id = Arc::new(ArrowField::new(ROW_ID, DataType::Int64, true));
    Arc::new(Schema::new(schema.fields().iter().cloned().chain([id]).collect::<Vec<_>>()))
}

/// Some of a table's rows, with their ids as one more column.
pub fn with_ids(rows: &RecordBatch, ids: &[RowId]) -> Result<RecordBatch> {
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(ids.iter().map(|id| *id as i64)));
    Ok(RecordBatch::try_new(with_id_field(rows.schema_ref()), [rows.columns(), &[ids]].concat())?)
}

impl Plan {
    /// The plan that gives the assigned columns, then those that are kept, and then what names the row: its id in a
    /// table, and its commit, ordinal and time in a stream.
    pub fn of_modification(modification: Modification, context: &Arc<PlanContext>) -> Result<(Self, OtherItems)> {
        let mut others = OtherItems::default();
        let plan = Self::bind(context, |binder| {
            let output;
            (output, others) = binder.whole_modification(modification)?;
            Ok(output)
        })?;
        Ok((plan, others))
    }

    /// The plan of a RETURNING clause over the rows that a statement has written or deleted.
    pub fn of_returning(
        items: &[ast::SelectItem],
        alias: &str,
        columns: &[Column],
        Returned { rows, others, other_values }: Returned,
        with: Option<&ast::With>,
        context: &Arc<PlanContext>,
    ) -> Result<Self> {
        Self::bind(context, |binder| {
            binder.define_statement_ctes(with)?;
            let Joined { plan, items: mut written, order } =
                binder.given_rows(alias, others.beside(&rows, &other_values)?)?;
            let other_fields = written[0].fields.split_off(columns.len());
            written.extend(others.over(&other_fields));
            for (field, _) in written[0].fields.iter_mut().zip(columns).filter(|(_, column)| column.hidden) {
                field.visibility = Visibility::Hidden;
            }
            written[0].hide_dropped(columns);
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

    pub(super) fn whole_modification(&mut self, modification: Modification) -> Result<(Output, OtherItems)> {
        let mut others = OtherItems::default();
        self.define_statement_ctes(modification.with)?;
        let output =
            self.within(Vec::new(), Clause::Plain("FROM"), |binder| binder.modification(modification, &mut others))?;
        Ok((output, others))
    }

    pub(super) fn given_rows(&mut self, name: &str, rows: RecordBatch) -> Result<Joined> {
        self.scan(name, LeafSource::of_batches(name, rows.schema(), vec![rows]))
    }

    fn modification(&mut self, modification: Modification, others: &mut OtherItems) -> Result<Output> {
        let Modification { relation, alias, with: _, rows, condition, assignments, kept, commands } = modification;
        self.has_row_ids |=
            condition.iter().chain(assignments.iter().map(|(_, value)| value)).any(|expr| names_ctid(*expr));
        let keeps_others = matches!(rows, Modified::Any { keeps_others: true, .. });
        let columns = relation.columns();
        self.context.staleness.clone().map_or(Ok(()), Err)?;
        let (mut target, id_width) = match (&rows, relation) {
            (Modified::Conflicting { existing, .. }, _) => (self.given_rows(alias, existing.clone())?, 1),
            (_, Relation::Stream(stream)) => {
                (self.stream_item(alias, StreamSource::new(stream.clone(), None, self.context)?.with_arrivals())?, 2)
            }
            (_, Relation::Table(table)) => {
                let rows = TableRows { table: table.clone(), schema: with_id_field(&Column::schema(columns)) };
                (self.scan(alias, rows.lazy_leaf())?, 1)
            }
            (_, other) => bail!(WrongObjectType, "cannot change a {}", other.kind()),
        };
        let own = &mut target.items[0];
        let mut id = own.fields.split_off(own.fields.len() - id_width);
        let old = own.fields.clone();
        let time = own.stream.as_ref().map(|stream| old[stream.indexed.time].clone());
        let allowed = self.policy_condition(relation, own, commands)?;
        own.hide_dropped(columns);
        target.plan = nodes::filter(target.plan, allowed)?;
        if self.has_row_ids {
            self.add_ctid(&mut target, &id)?;
        }
        id.extend(time);
        let plan = match rows {
            Modified::Any { others, keeps_others: _ } => self.from(Some(target), others)?,
            Modified::Conflicting { existing: _, excluded, key } => {
                let mut excluded = self.given_rows("excluded", excluded)?;
                let same_keys = key.iter().map(|position| {
                    Ok(self
                        .compare(old[*position].typed(), Operator::Eq, excluded.items[0].fields[*position].typed())?
                        .expr)
                });
                let same_keys = nodes::all_of(same_keys.collect::<Result<_>>()?);
                excluded.items[0].hide_dropped(columns);
                let both = self.join(target, excluded, JoinType::Inner, &ast::JoinConstraint::None)?;
                nodes::filter(self.from(Some(both), &[])?, same_keys)?
            }
        };
        let mut plan = self.filtered(plan, condition)?;
        self.level().clause = Clause::Plain("UPDATE");
        let mut list = Vec::new();
        for (positions, written) in assignments {
            let values = self.new_values(written, positions.len(), &mut plan)?;
            for (position, value) in positions.into_iter().zip(values) {
                let value = self
                    .assigned(value, &columns[position])
                    .map_err(|error| error.at(|| super::names::start(written)))?;
                list.push((columns[position].name.clone(), value));
            }
        }
        let unchanged = kept.into_iter().map(|position| &old[position]).chain(&id);
        list.extend(unchanged.map(|field| (field.name.clone(), field.typed())));
        if keeps_others {
            *others = OtherItems::new(&self.level().items[1..]);
            list.extend(others.columns.iter().map(|value| ("other".to_owned(), value.clone())));
        }
        self.sorted_projection(plan, Targets::new(list), &[], Vec::new())
    }

    /// The row of a subquery becomes a column of `plan`, so that it is computed once for all its fields.
    fn new_values(
        &mut self,
        written: &ast::Expr,
        count: usize,
        plan: &mut datafusion::logical_expr::LogicalPlan,
    ) -> Result<Vec<Typed>> {
        let values = match unnested(written) {
            _ if count == 1 => vec![self.checked(written)?],
            ast::Expr::Subquery(query) => {
                let row = self.single_row(query)?;
                let column = self.fresh_column("row");
                *plan = nodes::extend(plan.clone(), [nodes::named(row.expr.clone(), &column)])?;
                self.fields_of(&Typed::column(column, row.settled_type()))?
                    .into_iter()
                    .map(|(_, value)| value)
                    .collect()
            }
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
