//! What the names in an expression mean: the items of each enclosing query's FROM clause, and their columns.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field as ArrowField};
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, SortExpr, when};
use stardb_storage::{StreamDefinition, Type};
use stardb_syntax::ast;
use stardb_types::error::nearest_name;
use stardb_types::{Code, Error, Position, Result, bail};

use super::Binder;
use super::typed::{Typed, in_plan, null_of};
use crate::execution::nodes;

/// A column of a FROM item or of a query's result.
#[derive(Debug, Clone)]
pub(super) struct Field {
    pub name: String,
    pub column: Column,
    pub data_type: Type,
    pub visibility: Visibility,
    /// The literal or parameter without a type that a select list has here, which a UNION or an INSERT may still give one.
    pub untyped: Option<Typed>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Visibility {
    Listed,
    /// `*` leaves it out.
    Hidden,
    /// A stream's `date`, `hour` or `minute`, which is also the last meaning that a name is given.
    TimeCut,
}

impl Field {
    pub fn new(name: impl Into<String>, column: Column, data_type: Type) -> Self {
        let data_type = in_plan(data_type);
        Self { name: name.into(), column, data_type, visibility: Visibility::Listed, untyped: None }
    }

    pub fn typed(&self) -> Typed {
        Typed::column(self.column.clone(), self.data_type.clone())
    }

    /// Its value for a reader that may have a type in mind.
    pub fn value(&self) -> Typed {
        self.untyped.clone().unwrap_or_else(|| self.typed())
    }
}

/// A table, subquery, function or join in FROM.
#[derive(Debug, Clone, Default)]
pub(super) struct Item {
    /// A join without an alias has none.
    pub name: Option<String>,
    pub fields: Vec<Field>,
    /// Whether its columns need its name, since a join with USING stands for them.
    pub is_merged: bool,
    /// Whether its name stands for its one column, as that of a function that gives no record does.
    pub is_scalar: bool,
    pub stream: Option<Arc<StreamDefinition>>,
    pub primary_key: Vec<Column>,
    /// A column that is true, but NULL where an outer join has no row of this item.
    pub presence: Option<Column>,
}

impl Item {
    /// Takes out the fields of a relation's dropped columns.
    pub fn hide_dropped(&mut self, columns: &[stardb_storage::Column]) {
        let mut columns = columns.iter();
        self.fields.retain(|_| columns.next().is_none_or(|column| !column.is_dropped));
    }

    pub fn listed(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(|field| field.visibility == Visibility::Listed)
    }
}

/// The fields that a name without a qualifier can mean.
pub(super) fn unqualified(items: &[Item]) -> impl Iterator<Item = &Field> {
    items.iter().filter(|item| !item.is_merged).flat_map(|item| &item.fields)
}

/// The part of a query that is being bound, which decides what kinds of call it may have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Clause {
    /// The select list, ORDER BY, DISTINCT ON or GROUP BY.
    List,
    Having,
    /// A part that takes no aggregate, window or set-returning function, by its name in errors.
    Plain(&'static str),
    /// A function in FROM, whose arguments may be given by set-returning functions no more than by aggregates.
    Function,
}

/// A call that a node of its own computes, and the column that has its result.
pub(super) type Computed = (Expr, Column);

/// One query among those that enclose an expression.
pub(super) struct Level {
    pub items: Vec<Item>,
    pub clause: Clause,
    /// The order that its rows have from a sorted subquery.
    pub order: Vec<SortExpr>,
    pub aggregates: Vec<Computed>,
    /// The operands of each call of GROUPING.
    pub groupings: Vec<(Vec<Expr>, Column)>,
    pub windows: Vec<Computed>,
    /// The array of each set-returning function.
    pub sets: Vec<Computed>,
    /// The types of the columns that those calls give.
    pub types: Vec<(Column, DataType)>,
    /// Whether its select list has been bound, so that a call which is written again means the listed one.
    pub is_listed: bool,
    pub named_windows: Vec<(String, ast::WindowSpec)>,
    /// Its subqueries, so that GROUP BY recognises one that is written twice.
    pub subqueries: Vec<(ast::Expr, Typed)>,
    /// Where each of its columns is first named.
    pub positions: Vec<(Column, Option<Position>)>,
}

impl Level {
    pub fn new(items: Vec<Item>, clause: Clause) -> Self {
        Self {
            items,
            clause,
            order: Vec::new(),
            aggregates: Vec::new(),
            groupings: Vec::new(),
            windows: Vec::new(),
            sets: Vec::new(),
            types: Vec::new(),
            is_listed: false,
            named_windows: Vec::new(),
            subqueries: Vec::new(),
            positions: Vec::new(),
        }
    }

    /// The column of an earlier call among some, if one that is written the same gives the same value.
    pub fn earlier(&self, calls: &[Computed], call: &Expr) -> Option<Column> {
        let is_shared =
            self.is_listed && self.clause == Clause::List || !nodes::any_part(call, nodes::is_volatile_call);
        calls.iter().find(|(known, _)| is_shared && known == call).map(|(_, column)| column.clone())
    }

    /// The type of a column of its input, or of one of its calls.
    pub fn type_of(&self, column: &Column) -> Option<DataType> {
        let field = self.items.iter().flat_map(|item| &item.fields).find(|field| field.column == *column);
        let call = || self.types.iter().find(|(known, _)| known == column).map(|(_, data_type)| data_type.clone());
        let presence =
            || self.items.iter().any(|item| item.presence.as_ref() == Some(column)).then_some(DataType::Boolean);
        field.map(|field| field.data_type.arrow()).or_else(call).or_else(presence)
    }

    pub fn is_aggregated(&self, column: &Column) -> bool {
        has(&self.aggregates, column) || self.groupings.iter().any(|(_, known)| known == column)
    }
}

pub(super) fn has(calls: &[Computed], column: &Column) -> bool {
    calls.iter().any(|(_, known)| known == column)
}

/// The one field of a name.
fn only<'a>(mut found: impl Iterator<Item = &'a Field>, name: &str) -> Result<Option<&'a Field>> {
    match (found.next(), found.next()) {
        (_, Some(_)) => bail!(AmbiguousColumn, "column reference \"{name}\" is ambiguous"),
        (first, None) => Ok(first),
    }
}

impl Binder<'_> {
    pub(super) fn level(&mut self) -> &mut Level {
        let innermost = self.levels.len() - 1;
        &mut self.levels[innermost]
    }

    /// Binds something in a level of its own.
    pub(super) fn within<T>(
        &mut self,
        items: Vec<Item>,
        clause: Clause,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.levels.push(Level::new(items, clause));
        let bound = bind(self);
        self.levels.pop();
        bound
    }

    /// A column of some level, as the innermost one refers to it.
    pub(super) fn reference(&mut self, depth: usize, column: Column, data_type: Type) -> Typed {
        Typed::new(self.reference_to(depth, column, data_type.arrow()), data_type)
    }

    pub(super) fn reference_to(&mut self, depth: usize, column: Column, data_type: DataType) -> Expr {
        self.note_use(&column);
        if depth + 1 == self.levels.len() {
            return Expr::Column(column);
        }
        self.owners.insert(column.clone(), depth);
        Expr::OuterReferenceColumn(Arc::new(ArrowField::new(&column.name, data_type, true)), column)
    }

    fn named_at(&mut self, depth: usize, field: Field, position: Option<Position>) -> Typed {
        let level = &mut self.levels[depth];
        if !matches!(level.clause, Clause::Plain(_)) && level.positions.iter().all(|(known, _)| *known != field.column)
        {
            level.positions.push((field.column.clone(), position));
        }
        self.reference(depth, field.column, field.data_type)
    }

    /// What a name without a qualifier means, if anything.
    pub(super) fn find_name(&mut self, name: &str, position: Option<Position>) -> Result<Option<Typed>> {
        for is_time_cut in [false, true] {
            for depth in (0..self.levels.len()).rev() {
                let is_meant =
                    |field: &&Field| field.name == name && (field.visibility == Visibility::TimeCut) == is_time_cut;
                if let Some(field) = only(unqualified(&self.levels[depth].items).filter(is_meant), name)? {
                    return Ok(Some(self.named_at(depth, field.clone(), position)));
                }
            }
        }
        Ok(None)
    }

    pub(super) fn name(&mut self, name: &str, position: Option<Position>) -> Result<Typed> {
        if let Some(column) = self.find_name(name, position)? {
            return Ok(column);
        }
        if self.find_item(name).is_some() {
            return self.whole_row(name);
        }
        let fields = self.levels.iter().flat_map(|level| unqualified(&level.items));
        Err(with_suggestion(
            Code::UndefinedColumn.error(format_args!("column \"{name}\" does not exist")),
            name,
            fields,
        ))
    }

    pub(super) fn qualified_name(&mut self, qualifier: &str, name: &str, position: Option<Position>) -> Result<Typed> {
        let (depth, item) = self.item(qualifier)?;
        match only(item.fields.iter().filter(|field| field.name == name), name)? {
            Some(field) => Ok(self.named_at(depth, field.clone(), position)),
            None => {
                let error = Code::UndefinedColumn.error(format_args!("column {qualifier}.{name} does not exist"));
                Err(with_suggestion(error, name, item.fields.iter()))
            }
        }
    }

    pub(super) fn find_item(&self, name: &str) -> Option<(usize, &Item)> {
        self.levels.iter().enumerate().rev().find_map(|(depth, level)| {
            Some((depth, level.items.iter().find(|item| item.name.as_deref() == Some(name))?))
        })
    }

    pub(super) fn item(&self, name: &str) -> Result<(usize, &Item)> {
        let missing = || Code::UndefinedTable.error(format_args!("missing FROM-clause entry for table \"{name}\""));
        self.find_item(name).ok_or_else(missing)
    }

    /// The columns of `name.*`.
    pub(super) fn all_of_item(&mut self, name: &str) -> Result<Vec<(String, Typed)>> {
        let (depth, item) = self.item(name)?;
        let fields: Vec<_> = item.listed().cloned().collect();
        Ok(fields.into_iter().map(|field| (field.name, self.reference(depth, field.column, field.data_type))).collect())
    }

    /// An item's row as one value.
    pub(super) fn whole_row(&mut self, name: &str) -> Result<Typed> {
        let mut fields = self.all_of_item(name)?;
        let (depth, item) = self.item(name)?;
        if let Some((_, value)) = fields.pop_if(|_| item.is_scalar) {
            return Ok(value);
        }
        let presence = item.presence.clone();
        let row = self.record(fields)?;
        let Some(presence) = presence else { return Ok(row) };
        let is_present = self.reference(depth, presence, Type::Bool).expr;
        let data_type = row.settled_type();
        Ok(Typed::new(when(is_present, row.expr).otherwise(null_of(&data_type)?)?, data_type))
    }
}

fn with_suggestion<'a>(error: Error, name: &str, fields: impl Iterator<Item = &'a Field>) -> Error {
    match nearest_name(name, fields.map(|field| field.name.as_str())) {
        Some(near) => error.hint(format_args!("Perhaps you meant to reference the column \"{near}\".")),
        None => error,
    }
}
