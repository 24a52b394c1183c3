//! Functions in FROM. Each gives its rows as an array, and may use the columns of the items before it.

use datafusion::logical_expr::{Expr, lit};
use stardb_functions::function::Call;
use stardb_storage::Type;
use stardb_syntax::{ROWS_FROM, ast, function_name, normalise, resolve_type};
use stardb_types::value::{Coercion, Value, element_type};
use stardb_types::{Result, bail};

use super::from::Joined;
use super::scope::{Clause, Field, Item};
use super::typed::Typed;
use super::{Binder, names, refuse};
use crate::execution::nodes;

/// What one function gives: its name, and an array of its rows or else its one value.
struct Source {
    name: String,
    value: Typed,
    is_set: bool,
}

impl Binder<'_> {
    pub(super) fn function_item(
        &mut self,
        name: &ast::ObjectName,
        arguments: &[ast::FunctionArg],
        with_ordinality: bool,
        alias: Option<&ast::TableAlias>,
    ) -> Result<Joined> {
        if function_name(name) == "crossings" {
            refuse(with_ordinality, "ORDINALITY")?;
            return self.crossings(arguments).map_err(|error| error.at(|| names::start(name)))?.aliased(alias);
        }
        let definitions = alias.map_or(&[][..], |alias| &alias.columns);
        let sources = self.within(Vec::new(), Clause::Function, |binder| {
            binder.sources(&function_name(name), arguments, definitions)
        });
        let sources = sources.map_err(|error| error.at(|| names::start(name)))?;
        let has_definitions = sources.first().is_some_and(|first| first.name.contains("_populate_record"))
            && definitions.iter().all(|column| column.data_type.is_some());
        let alias = alias.map(|alias| ast::TableAlias {
            columns: if has_definitions { Vec::new() } else { alias.columns.clone() },
            ..alias.clone()
        });
        self.item_of_sources(sources, with_ordinality, alias.as_ref())
    }

    pub(super) fn unnest_item(
        &mut self,
        arrays: &[ast::Expr],
        with_ordinality: bool,
        alias: Option<&ast::TableAlias>,
    ) -> Result<Joined> {
        let sources = self.within(Vec::new(), Clause::Function, |binder| {
            let arrays = binder.exprs(arrays)?;
            binder.unnested(arrays)
        })?;
        self.item_of_sources(sources, with_ordinality, alias)
    }

    fn unnested(&mut self, arrays: Vec<Typed>) -> Result<Vec<Source>> {
        arrays.into_iter().map(|array| self.source("unnest", vec![array])).collect()
    }

    fn sources(
        &mut self,
        name: &str,
        arguments: &[ast::FunctionArg],
        definitions: &[ast::TableAliasColumnDef],
    ) -> Result<Vec<Source>> {
        if name == ROWS_FROM {
            let mut sources = Vec::new();
            for argument in arguments {
                let ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(ast::Expr::Function(function))) = argument
                else {
                    bail!(SyntaxError, "ROWS FROM takes calls of functions");
                };
                let ast::FunctionArguments::List(list) = &function.args else {
                    bail!(SyntaxError, "ROWS FROM takes calls of functions")
                };
                sources.extend(self.sources(&function_name(&function.name), &list.args, &[])?);
            }
            return Ok(sources);
        }
        let mut operands = self.arguments(name, arguments)?;
        let name = match name {
            "unnest" => return self.unnested(operands),
            "json_to_record" | "jsonb_to_record" | "json_to_recordset" | "jsonb_to_recordset" => {
                let field = |column: &ast::TableAliasColumnDef| match &column.data_type {
                    Some(data_type) => Ok((normalise(&column.name), super::typed::in_plan(resolve_type(data_type)?))),
                    None => {
                        bail!(SyntaxError, "a column definition list is required for functions returning \"record\"")
                    }
                };
                if definitions.is_empty() {
                    bail!(SyntaxError, "a column definition list is required for functions returning \"record\"");
                }
                // These are the functions that fill in a given record, with a NULL of the defined type.
                let record = Type::Record(definitions.iter().map(field).collect::<Result<_>>()?);
                operands.insert(0, Typed::constant(&Value::Null, record)?);
                &name.replace("_to_", "_populate_")
            }
            other => other,
        };
        Ok(vec![self.source(name, operands)?])
    }

    fn source(&mut self, name: &str, operands: Vec<Typed>) -> Result<Source> {
        if super::aggregate::names().any(|known| known == name) {
            bail!(GroupingError, "aggregate functions are not allowed in functions in FROM");
        }
        let value = self.scalar_or_array(name, operands)?;
        let is_set = Call::of(&value.expr).is_some_and(|(call, _)| call.returns_set());
        Ok(Source { name: name.to_owned(), value, is_set })
    }

    /// The array that counts from 1 to the length of the longest of some arrays.
    pub(super) fn ordinals(&self, arrays: Vec<Typed>) -> Result<Expr> {
        let lengths =
            arrays.into_iter().map(|array| self.resolved("cardinality", vec![array])).collect::<Result<_>>()?;
        let longest = self.convert(self.resolved("greatest", lengths)?, &Type::Int8, Coercion::Implicit)?;
        Ok(self.resolved("generate_series", vec![Typed::new(lit(1_i64), Type::Int8), longest])?.expr)
    }

    fn item_of_sources(
        &mut self,
        mut sources: Vec<Source>,
        with_ordinality: bool,
        alias: Option<&ast::TableAlias>,
    ) -> Result<Joined> {
        self.count_relations(1)?;
        let is_alone = sources.len() == 1;
        let Some(name) = alias.map(|alias| normalise(&alias.name)).or(sources.first().map(|first| first.name.clone()))
        else {
            bail!(UndefinedFunction, "function unnest() does not exist");
        };
        for source in sources.iter_mut().filter(|source| !source.is_set && (!is_alone || with_ordinality)) {
            let wrapped = self.record(vec![(String::new(), source.value.clone())])?;
            source.value = self.resolved("array", vec![wrapped])?;
            source.is_set = true;
        }
        let mut columns: Vec<_> = sources.iter().map(|source| self.fresh_column(&source.name)).collect();
        let values =
            sources.iter().zip(&columns).map(|(source, column)| nodes::named(source.value.expr.clone(), column));
        let mut plan = nodes::project(nodes::one_row(), values.collect())?;
        let ordinality = with_ordinality.then(|| self.fresh_column("ordinality"));
        if let Some(ordinality) = &ordinality {
            let arrays = sources
                .iter()
                .zip(&columns)
                .map(|(source, column)| Typed::column(column.clone(), source.value.settled_type()));
            plan = nodes::extend(plan, [nodes::named(self.ordinals(arrays.collect())?, ordinality)])?;
            columns.push(ordinality.clone());
        }
        if sources[0].is_set {
            plan = nodes::unnest(plan, columns.clone(), false)?;
        }

        let mut fields = Vec::new();
        let mut list: Vec<Expr> = Vec::new();
        let mut is_scalar = is_alone && !with_ordinality;
        for (source, column) in sources.into_iter().zip(columns) {
            let data_type = source.value.settled_type();
            let row = Typed::column(column, if source.is_set { element_type(&data_type).clone() } else { data_type });
            let row = self.without_wrapper(row)?;
            let values = match &row.data_type {
                Some(Type::Record(_)) => {
                    is_scalar = false;
                    self.fields_of(&row)?
                }
                _ if source.name.contains("_array_elements") => vec![("value".to_owned(), row)],
                _ => vec![(if is_alone { name.clone() } else { source.name }, row)],
            };
            for (name, value) in values {
                let column = value.expr.try_as_col().cloned().unwrap_or_else(|| self.fresh_column(&name));
                list.push(nodes::named(value.expr.clone(), &column));
                fields.push(Field::new(name, column, value.settled_type()));
            }
        }
        list.extend(ordinality.clone().map(Expr::from));
        fields.extend(ordinality.map(|column| Field::new("ordinality", column, Type::Int8)));
        let item = Item { name: Some(name), fields, is_scalar, ..Item::default() };
        Joined::of(nodes::project(plan, list)?, item).aliased(alias)
    }
}
