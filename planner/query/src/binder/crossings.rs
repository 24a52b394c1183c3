//! `crossings(stream, key, table, name [, min_stay => interval])` in FROM.

use stardb_functions::scalar::extract;
use stardb_storage::{Micros, Relation, Type};
use stardb_syntax::ast::{self, FunctionArg, FunctionArgExpr};
use stardb_syntax::normalise;
use stardb_types::value::Value;
use stardb_types::{Code, Error, Result, bail};

use super::Binder;
use super::from::Joined;
use super::scope::Clause;
use crate::scan::StreamSource;
use crate::scan::crossings::{CrossingRule, CrossingsSource};

const PARAMETERS: [&str; 5] = ["stream", "key", "table", "name", "min_stay"];

fn wrong_arguments() -> Error {
    Code::UndefinedFunction
        .error("crossings takes the names of a stream, its key, a table and a column of that, and perhaps min_stay")
        .hint("Write crossings('pings', 'vehicle', 'zones', 'name', min_stay => interval '30 seconds').")
}

/// The arguments in the order of the parameters.
fn in_order(arguments: &[FunctionArg]) -> Option<[Option<&ast::Expr>; 5]> {
    let mut ordered = [None; 5];
    for (position, argument) in arguments.iter().enumerate() {
        let (position, value) = match argument {
            FunctionArg::Unnamed(value) => (position, value),
            FunctionArg::Named { name, arg, operator: _ }
            | FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), arg, operator: _ } => {
                (PARAMETERS.iter().position(|known| *known == normalise(name))?, arg)
            }
            FunctionArg::ExprNamed { .. } => return None,
        };
        let FunctionArgExpr::Expr(value) = value else { return None };
        ordered.get_mut(position)?.replace(value).is_none().then_some(())?;
    }
    Some(ordered)
}

impl Binder<'_> {
    pub(super) fn crossings(&mut self, arguments: &[FunctionArg]) -> Result<Joined> {
        let Some([Some(stream), Some(key), Some(table), Some(name), min_stay]) = in_order(arguments) else {
            return Err(wrong_arguments());
        };
        let [stream, key, table, name] = [stream, key, table, name].map(|argument| match argument {
            ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. }) => Ok(text),
            _ => Err(wrong_arguments()),
        });
        let (stream_name, key) = (stream?, key?);
        let context = self.context;
        self.is_reusable.set(false);
        context.staleness.clone().map_or(Ok(()), Err)?;
        let (relation, stream) = match context.eval.snapshot.relation(stream_name) {
            Some(relation @ Relation::Stream(stream)) => (relation, stream),
            Some(other) => {
                bail!(WrongObjectType, "\"{stream_name}\" is a {}, and crossings reads a stream", other.kind())
            }
            None => bail!(UndefinedTable, "stream \"{stream_name}\" does not exist"),
        };
        let definition = &stream.definition;
        let Some(key) = definition.columns.iter().position(|column| column.name == *key) else {
            bail!(UndefinedColumn, "column \"{key}\" of stream \"{stream_name}\" does not exist");
        };
        let Some(location) = definition.indexed.location else {
            bail!(WrongObjectType, "stream \"{stream_name}\" has no location column");
        };
        let (table, name) = extract::table(table?, name?, &context.eval)?;
        for column in [&definition.columns[key], &table.definition.columns[name]] {
            super::compare::check_comparable(&column.data_type, "equality")?;
        }
        self.read_whole(relation, "crossings")?;
        self.read_whole(&Relation::Table(table.clone()), "crossings")?;
        context.dependencies.note_window(definition.id, None);
        context.dependencies.note_column((definition.id, key));
        context.dependencies.note_lookup(table, name);
        let min_stay = min_stay.map_or(Ok(0), |written| self.min_stay(written))?;
        let rule = CrossingRule::new(table.clone(), name, min_stay, context.eval.snapshot.commit)?;
        let positions = StreamSource::new(stream.clone(), None, context)?;
        self.scan("crossings", CrossingsSource::new(positions, key, location, rule))
    }

    fn min_stay(&mut self, written: &ast::Expr) -> Result<Micros> {
        let value = self.within(Vec::new(), Clause::Function, |binder| binder.expr(written))?;
        match self.known_value(value, &Type::Interval, "a min_stay")? {
            Value::Null => Ok(0),
            Value::Interval(stay) if let (0, Ok(micros @ 0..)) = (stay.months, Micros::try_from(stay.span())) => {
                Ok(micros)
            }
            _ => bail!(InvalidParameterValue, "min_stay cannot be negative or in months"),
        }
    }
}
