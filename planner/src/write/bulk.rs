//! The columns of a long INSERT, from its constants and a formula for each template.
//!
//! Any error or unusual expression gives `None`, and the statement then takes the usual path, which reports errors.

use std::sync::Arc;

use arrow::array::ArrayRef;
use stardb_query::binder::{Formula, scalar};
use stardb_query::{Parameters, PlanContext};
use stardb_storage::{Type, interrupt};
use stardb_syntax::{Constant, ConstantKind, ValueRows, parse_expression};
use stardb_types::value::{ColumnBuilder, Locale, Value};

use super::{Target, is_default};

/// A column with more combinations of templates and types is not worth compiling.
const MAX_FORMULAS: usize = 64;

/// The type of a written decimal. No parameter has it, so the two never share a formula.
const DECIMAL: Type = Type::Numeric(Some((38, 18)));

enum Compiled {
    Default,
    /// Its columns are the cell's constants.
    Formula(Formula),
    /// While the statement is described: the types that the constants take.
    Types(Arc<[Type]>),
}

struct BulkColumn<'a> {
    rows: &'a ValueRows,
    target: &'a Target,
    position: usize,
    data_type: &'a Type,
    context: &'a Arc<PlanContext>,
    locale: Locale,
    /// Each with its template and the types of its constants.
    compiled: Vec<(usize, Vec<Option<Type>>, Compiled)>,
    types: Vec<Option<Type>>,
    values: Vec<Value<'static>>,
}

pub(super) fn columns_of(
    rows: &ValueRows,
    positions: &[usize],
    target: &Target,
    context: &Arc<PlanContext>,
) -> Option<Vec<ArrayRef>> {
    if context.as_prepared().is_some() || !context.eval.settings.is_on("star.use_indexes") {
        return None;
    }
    let column = |(index, position): (usize, &usize)| {
        let data_type = &target.columns()[*position].data_type;
        let mut builder = ColumnBuilder::new(data_type, rows.count());
        let mut column = BulkColumn {
            rows,
            target,
            position: *position,
            data_type,
            context,
            locale: context.eval.locale(),
            compiled: Vec::new(),
            types: Vec::new(),
            values: Vec::new(),
        };
        target.refuse_generated(*position).ok()?;
        for row in 0..rows.count() {
            interrupt::tick();
            let (template, constants) = rows.cell(row, index);
            column.add(template, constants, &mut builder)?;
        }
        Some(builder.finish())
    };
    positions.iter().enumerate().map(column).collect()
}

/// A formula over a cell's constants, in which decimals arrive as floats. `None` if it computes with a `numeric`, whose
/// scale would follow from how a constant is written.
fn over_constants(formula: Formula, constants: &[Constant]) -> Option<Formula> {
    let is_decimal = |index: usize| constants[index].kind == ConstantKind::Decimal;
    match formula {
        Formula::Parameter(index) => (!is_decimal(index)).then_some(Formula::Column(index)),
        Formula::Call(call, operands) => match operands[..] {
            [Formula::Parameter(index)] if is_decimal(index) => {
                (call.is_cast() && call.returns == Type::Float8).then_some(Formula::Column(index))
            }
            _ if !call.is_cast() && matches!(call.returns, Type::Numeric(_)) => None,
            _ => {
                let operands = operands.into_iter().map(|operand| over_constants(operand, constants));
                Some(Formula::Call(call, operands.collect::<Option<_>>()?))
            }
        },
        other => Some(other),
    }
}

impl BulkColumn<'_> {
    fn add(&mut self, template: usize, constants: &[Constant], builder: &mut ColumnBuilder) -> Option<()> {
        if let (ValueRows::BARE, [constant]) = (template, constants) {
            let text = self.rows.text(constant);
            let is_read_as_text = match (constant.kind, self.data_type) {
                (ConstantKind::Text, _) => true,
                (ConstantKind::Parameter, _) => match self.context.parameters.bound_as(&text, self.data_type) {
                    Some(value) => return builder.push(value).ok(),
                    None => false,
                },
                // As a number it has no sign, which as a float it would.
                _ if text.starts_with('-') && !text.contains(|digit| ('1'..='9').contains(&digit)) => return None,
                (ConstantKind::Integer, integer) if integer.is_integer() => true,
                (_, other) => other.is_float() || matches!(other, Type::Numeric(_)),
            };
            if is_read_as_text {
                return builder.push_text(&text, &self.locale).ok();
            }
        }
        self.types.clear();
        self.values.clear();
        for constant in constants {
            let (value, data_type) = self.typed(constant)?;
            self.values.push(value);
            self.types.push(data_type);
        }
        let known = self.compiled.iter().position(|(own, types, _)| *own == template && *types == self.types);
        if known.is_none() {
            let compiled = self.compile(template, constants).filter(|_| self.compiled.len() < MAX_FORMULAS)?;
            self.compiled.push((template, self.types.clone(), compiled));
        }
        let value = match &self.compiled[known.unwrap_or(self.compiled.len() - 1)].2 {
            Compiled::Default => self.target.default_value(self.position).ok()?,
            Compiled::Formula(formula) => formula.evaluate(&self.values, self.context).ok()?,
            Compiled::Types(types) => {
                let parameters = &self.context.parameters;
                for (constant, data_type) in
                    constants.iter().zip(types.iter()).filter(|(own, _)| own.kind == ConstantKind::Parameter)
                {
                    parameters.infer(parameters.index(&self.rows.text(constant)).ok()?, data_type);
                }
                Value::Null
            }
        };
        builder.push(&value).ok()
    }

    /// A text is like a parameter that is declared as text: it takes the type that its place needs.
    fn typed(&self, constant: &Constant) -> Option<(Value<'static>, Option<Type>)> {
        let text = self.rows.text(constant);
        Some(match constant.kind {
            ConstantKind::Parameter => self.context.parameters.get(self.context.parameters.index(&text).ok()?),
            ConstantKind::Text => (text.into_owned().into(), Some(Type::Text)),
            ConstantKind::Integer => {
                let integer: i64 = text.parse().ok()?;
                (integer.into(), Some(if i32::try_from(integer).is_ok() { Type::Int4 } else { Type::Int8 }))
            }
            ConstantKind::Decimal => {
                let is_zero = !text.contains(|digit| ('1'..='9').contains(&digit));
                let float = text.parse::<f64>().ok().filter(|float| is_zero || float.is_normal())?;
                ((float + 0.0).into(), Some(DECIMAL))
            }
        })
    }

    fn compile(&self, template: usize, constants: &[Constant]) -> Option<Compiled> {
        // The parentheses make sure that all of it is one expression.
        let written = parse_expression(&format!("({})", self.rows.templates[template])).ok()?;
        let stardb_syntax::ast::Expr::Nested(expr) = written else { return None };
        if is_default(&expr) {
            return Some(Compiled::Default);
        }
        let with = |parameters: Parameters| {
            Arc::new(PlanContext { parameters, ..self.context.at_snapshot(self.context.eval.snapshot.clone()) })
        };
        if self.context.parameters.is_describing() {
            let context = with(Parameters::declared(self.types.clone()));
            (!scalar::has_subquery(&*expr))
                .then(|| scalar::evaluate_without_subquery(&expr, self.data_type, &context).ok())??;
            return Some(Compiled::Types(context.parameters.types()));
        }
        let types = Vec::from_iter(self.types.iter().flatten().cloned());
        let context = with(Parameters::Bound(types.as_slice().into(), vec![Value::Null; types.len()]));
        over_constants(Formula::of_written(&expr, self.data_type, &context).ok()??, constants).map(Compiled::Formula)
    }
}
