//! Literals, parameters, casts, and the constructors of arrays and rows.

use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::Placeholder;
use stardb_functions::function::Call;
use stardb_storage::Type;
use stardb_syntax::{ast, function_name, position_of, resolve_type};
use stardb_types::value::{Coercion, Interval, IntervalFields, Value, element_type, numeric};
use stardb_types::{Code, Error, Result, bail};

use super::Binder;
use super::typed::Typed;

const MICROSECOND_DIGITS: u64 = 6;

pub(super) fn integer(value: i32) -> Typed {
    Typed::new(datafusion::logical_expr::lit(value), Type::Int4)
}

/// The first and last field of an interval type, and its digits after the point.
fn restriction(written: &ast::DataType) -> (IntervalFields, Option<u64>) {
    match written {
        ast::DataType::Interval { fields, precision } => {
            (fields.map(|fields| IntervalFields::named(&fields.to_string())).unwrap_or_default(), *precision)
        }
        ast::DataType::Timestamp(precision, _) | ast::DataType::Time(precision, _) => {
            (IntervalFields::default(), *precision)
        }
        _ => (IntervalFields::default(), None),
    }
}

impl Binder<'_> {
    /// The function that turns a value into a name, if an expression gives a `regclass` or the like, which is an oid.
    pub(super) fn shown_by(&self, expr: &Expr) -> Option<&'static str> {
        match expr {
            Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => self.shown_columns.get(column).copied(),
            Expr::Case(case) => self.shown_by(&case.when_then_expr.first()?.1),
            other => crate::catalog::shown_by(Call::of(other)?.0.name().trim_start_matches("to_")),
        }
    }

    pub(super) fn number(&self, digits: &str) -> Result<Typed> {
        if let Ok(integer) = digits.parse::<i64>() {
            return Typed::constant(
                &integer.into(),
                if i32::try_from(integer).is_ok() { Type::Int4 } else { Type::Int8 },
            );
        }
        let value = numeric::parse(digits)?;
        match numeric::type_for(&value) {
            Some(data_type) => Typed::constant(&value.into(), data_type),
            // No numeric holds it, so this cast fails unless a conversion to a float or to a declared scale replaces it.
            None => {
                let cast = Call::cast(Type::Text, Type::NUMERIC, Coercion::Explicit);
                Ok(Typed::new(
                    cast.on(vec![datafusion::logical_expr::lit(digits)], &self.run_context.eval),
                    Type::NUMERIC,
                ))
            }
        }
    }

    pub(super) fn literal(&mut self, literal: &ast::ValueWithSpan) -> Result<Typed> {
        let value = match &literal.value {
            ast::Value::Number(digits, _) => self.number(digits)?,
            ast::Value::Boolean(value) => Typed::boolean(datafusion::logical_expr::lit(*value)),
            ast::Value::Null => Typed::unknown(None),
            ast::Value::Placeholder(name) => return self.parameter(name),
            ast::Value::SingleQuotedString(text)
            | ast::Value::DollarQuotedString(ast::DollarQuotedString { value: text, tag: _ }) => {
                Typed::unknown(Some(text.clone()))
            }
            ast::Value::EscapedStringLiteral(text)
            | ast::Value::UnicodeStringLiteral(text)
            | ast::Value::NationalStringLiteral(text) => Typed::unknown(Some(Value::utf8(text.as_bytes())?.to_owned())),
            ast::Value::HexStringLiteral(_) | ast::Value::SingleQuotedByteStringLiteral(_) => {
                return Err(Error::unsupported("a bit string"));
            }
            other => {
                bail!(SyntaxError, "syntax error at or near \"{}\"", stardb_types::error::excerpt(&other.to_string()))
            }
        };
        Ok(Typed { position: position_of(literal.span.start), ..value })
    }

    /// A parameter that is declared as text takes the type that its place needs, as one without a type does.
    pub(super) fn parameter(&self, name: &str) -> Result<Typed> {
        let (value, data_type) = self.context.parameters.get(self.context.parameters.index(name)?);
        let held_as = data_type.clone().unwrap_or(Type::Text);
        let parameter = match self.keeps_parameters {
            true => {
                let field = Arc::new(Field::new(name, held_as.arrow(), true));
                Typed::new(Expr::Placeholder(Placeholder::new_with_field(name.to_owned(), Some(field))), held_as)
            }
            false => Typed::constant(&value, held_as)?,
        };
        Ok(Typed { data_type: parameter.data_type.filter(|data_type| !data_type.is_text()), ..parameter })
    }

    pub(super) fn cast(&mut self, operand: &ast::Expr, to: &ast::DataType) -> Result<Typed> {
        let target = crate::catalog::reference_type(to).is_none().then(|| resolve_type(to)).transpose()?;
        let value = match (super::expr::unnested(operand), &target) {
            (ast::Expr::Array(array), Some(target @ Type::Array(_))) => {
                self.array(array, Some(element_type(target)))?
            }
            _ => self.expr(operand)?,
        };
        self.cast_value(value, to)
    }

    pub(super) fn cast_value(&mut self, mut value: Typed, to: &ast::DataType) -> Result<Typed> {
        if let Some(name) = crate::catalog::reference_type(to) {
            return self.resolved(name, vec![value]);
        }
        let target = resolve_type(to)?;
        let (fields, precision) = restriction(to);
        if let Some(name) = self.shown_by(&value.expr) {
            value = self.resolved(if element_type(&target).is_text() { name } else { "plain value" }, vec![value])?;
        } else if let (None, Some(Some(text))) =
            (&value.data_type, value.expr.as_literal().and_then(|text| text.try_as_str()))
            && fields != IntervalFields::default()
        {
            // The fields also say what a bare number means.
            value = Typed::constant(&Interval::parse_fields(text, fields)?.into(), Type::Interval)?;
        }
        value = self.convert(value, &target, Coercion::Explicit)?;
        if let Some(last) = fields.last().filter(|last| *last != "second") {
            value = self.resolved("date_trunc", vec![Typed::text(last), value])?;
        }
        if let Some(digits) = precision.filter(|digits| *digits < MICROSECOND_DIGITS) {
            value = self.resolved("round seconds", vec![value, integer(digits as i32)])?;
        }
        if matches!(to, ast::DataType::Custom(name, _) if function_name(name) == "name") {
            value = self.resolved("name", vec![value])?;
        }
        Ok(value)
    }

    pub(super) fn interval(&mut self, interval: &ast::Interval) -> Result<Typed> {
        let ast::Interval { value, leading_field, leading_precision, last_field, fractional_seconds_precision } =
            interval;
        let ast::Expr::Value(literal) = &**value else {
            return Err(Error::unsupported("INTERVAL with anything but a string"));
        };
        let text = literal.value.clone().into_string().unwrap_or_else(|| literal.to_string());
        let names = leading_field.iter().chain(last_field).map(ToString::to_string).collect::<Vec<_>>().join(" TO ");
        let (text, fields) = match stardb_syntax::interval_fields(&names) {
            _ if names.is_empty() => (text, None),
            Some(fields) => (text, Some(fields)),
            // A unit that the standard lacks, as in INTERVAL '2' WEEK.
            None => (format!("{text} {names}"), None),
        };
        let to = ast::DataType::Interval { fields, precision: fractional_seconds_precision.or(*leading_precision) };
        self.cast_value(Typed { position: position_of(literal.span.start), ..Typed::unknown(Some(text)) }, &to)
    }

    /// `ARRAY[...]`, whose elements a cast round it gives its own type.
    pub(super) fn array(&mut self, array: &ast::Array, wanted: Option<&Type>) -> Result<Typed> {
        let ast::Array { elem, named: _ } = array;
        let mut elements = self.exprs(elem)?;
        if elements.iter().any(|element| matches!(element.data_type, Some(Type::Array(_)))) {
            return Err(Error::unsupported("an array of more than one dimension"));
        }
        let data_type = match wanted {
            Some(wanted) => {
                let cast = |element| self.convert(element, wanted, Coercion::Explicit);
                elements = elements.into_iter().map(cast).collect::<Result<_>>()?;
                wanted.clone()
            }
            None if elements.is_empty() => Type::Text,
            None => super::typed::common_type_of(&elements, "ARRAY")?,
        };
        if elements.is_empty() {
            let empty = Typed::constant(&Value::Array(Vec::new()), Type::array_of(data_type))?;
            return Ok(if wanted.is_some() { empty } else { Typed::unknown(Some("{}".to_owned())) });
        }
        let elements = elements.into_iter().map(|element| self.convert(element, &data_type, Coercion::Implicit));
        self.resolved("array", elements.collect::<Result<_>>()?)
    }

    /// A row of some named values.
    pub(super) fn record(&self, fields: Vec<(String, Typed)>) -> Result<Typed> {
        if fields.is_empty() {
            return Err(Error::unsupported("a row of no columns"));
        }
        let returns = Type::Record(fields.iter().map(|(name, value)| (name.clone(), value.settled_type())).collect());
        let values: Vec<_> = fields.into_iter().map(|(_, value)| value).collect();
        let arguments: Vec<_> = values.iter().map(Typed::argument).collect();
        self.called(Call { returns, ..crate::catalog::function_registry().resolve("row of", &arguments)? }, values)
    }

    /// The fields of a record, each as a value of its own.
    pub(super) fn fields_of(&self, record: &Typed) -> Result<Vec<(String, Typed)>> {
        let Some(Type::Record(fields)) = &record.data_type else {
            let error =
                Code::WrongObjectType.error(format_args!("type {} is not composite", record.settled_type().base()));
            return Err(error);
        };
        let field = |(position, (name, data_type)): (usize, &(String, Type))| {
            let value = crate::execution::nodes::field_of(record.expr.clone(), fields, position);
            (name.clone(), Typed::new(value, data_type.clone()))
        };
        Ok(fields.iter().enumerate().map(field).collect())
    }
}
