//! Rewrites a call of `approx_percentile` to one of an aggregate that knows its fraction.

use std::sync::Arc;

use stardb_functions::aggregate;
use stardb_functions::aggregate::percentile::{ApproxPercentile, PERCENTILE};
use stardb_storage::Type;
use stardb_syntax::ast::{self, Expr};
use stardb_types::value::{Coercion, Value};
use stardb_types::{Result, bail};

use super::forms::{argument_list, arguments, quoted};
use super::rewrite::{Rewritten, Slot};
use crate::PlanContext;

pub(super) fn call(function: ast::Function, rewritten: &mut Rewritten, context: &PlanContext) -> Result<Expr> {
    let [value, fraction] = arguments(&function)?[..] else {
        bail!(UndefinedFunction, "{PERCENTILE} takes a number and a fraction, as in {PERCENTILE}(fare, 0.95)");
    };
    let Some(fraction) = constant(fraction, rewritten, context)?.filter(|fraction| (0.0..=1.0).contains(fraction))
    else {
        bail!(InvalidParameterValue, "the fraction of {PERCENTILE} must be a constant from 0 to 1");
    };
    let aggregate = aggregate::udf(Arc::new(ApproxPercentile::new(fraction)));
    let name = quoted(aggregate.name()).into();
    let args = argument_list(vec![value.clone()]);
    rewritten.aggregates.insert(aggregate.name().to_owned(), aggregate);
    Ok(Expr::Function(ast::Function { name, args, ..function }))
}

fn constant(expr: &Expr, rewritten: &Rewritten, context: &PlanContext) -> Result<Option<f64>> {
    let Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), .. }) = expr else { return Ok(None) };
    let Some(slot) = rewritten.slot(name) else { return Ok(None) };
    if let Slot::Parameter(index) = slot {
        context.parameters.infer(*index, &Type::Float8);
        if context.parameters.is_describing() {
            return Ok(Some(0.0));
        }
    }
    let (value, Some(given)) = Rewritten::read(slot, context) else { return Ok(None) };
    Ok(match value.cast(&given, &Type::Float8, Coercion::Explicit, &context.eval.locale())? {
        Value::Float(fraction) => Some(fraction),
        _ => None,
    })
}
