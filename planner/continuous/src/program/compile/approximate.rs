//! Gives a plan the operators that can approximate.

use std::sync::Arc;

use datafusion::logical_expr::Expr;
use stardb_functions::aggregate::{self, Additive};
use stardb_query::execution::expression::{self, numbered};
use stardb_storage::{Micros, Type};
use stardb_types::Result;

use crate::program::IncrementalPlan;
use crate::spec::{AggregateCall, Join, JoinKind, Operation, OperatorPlan, Sampling, SetKind};

/// Rewrites the plan of a query with `max_error` whose result has `width` columns. Only whole results can be sampled.
pub(crate) fn rewrite(plan: &IncrementalPlan, width: usize, may_sample: bool) -> Result<IncrementalPlan> {
    let Some(sampled) = may_sample.then(|| estimated(&plan.spec)).transpose()?.flatten() else {
        return Ok(IncrementalPlan { spec: with_bloom_sets(&plan.spec), ..plan.clone() });
    };
    let last = sampled.types.len() - 1;
    let spec = picked(sampled, (0..width).chain([last]).chain(width..last));
    Ok(IncrementalPlan { spec, has_group_ids: true, ..plan.clone() })
}

/// A plan none of whose time windows is longer than some length.
pub(crate) fn with_window(spec: &OperatorPlan, length: Micros) -> Arc<OperatorPlan> {
    let mut operation = spec.operation.clone();
    if let Operation::Stream { time_window, .. } = &mut operation {
        time_window.from = time_window.from.max(Some(time_window.to.unwrap_or(0).min(0).saturating_sub(length)));
    }
    OperatorPlan::new(
        operation,
        spec.inputs.iter().map(|input| with_window(input, length)).collect(),
        spec.types.clone(),
    )
}

fn picked(spec: Arc<OperatorPlan>, columns: impl Iterator<Item = usize>) -> Arc<OperatorPlan> {
    let columns: Vec<_> = columns.collect();
    if columns.iter().copied().eq(0..spec.types.len()) {
        return spec;
    }
    let types = columns.iter().map(|column| spec.types[*column].clone()).collect();
    OperatorPlan::new(Operation::Project(columns.into_iter().map(numbered).collect()), vec![spec], types)
}

fn additive(function: &AggregateCall) -> Option<Additive> {
    aggregate::of(&function.aggregate)?.additive()
}

fn is_scalable(function: &AggregateCall, returns: &Type) -> bool {
    additive(function).is_some() && returns.is_number() && function.arguments.len() == 1 && !function.is_distinct
}

/// A plan whose counts and sums can come from a sample, with each row's group in a last column.
fn estimated(spec: &OperatorPlan) -> Result<Option<Arc<OperatorPlan>>> {
    let (keys, functions) = match &spec.operation {
        Operation::Aggregate { keys, functions } if !functions.is_empty() => (*keys, functions),
        Operation::Project(_) | Operation::Filter(_) | Operation::Top { .. } => {
            return estimated(&spec.inputs[0])?.map(|input| carrying(spec, 0, input)).transpose();
        }
        _ => return Ok(None),
    };
    let is_linear = functions.iter().zip(&spec.types[keys..]).all(|(function, returns)| is_scalable(function, returns));
    let Some(lineage) = spec.inputs[0].lineage().filter(|_| is_linear) else { return Ok(None) };
    let sums = functions.iter().filter(|function| additive(function) != Some(Additive::Count));
    let summed = sums.filter_map(|function| lineage.columns[expression::number_of(&function.arguments[0])?].as_ref());
    let mut values: Vec<_> =
        summed.flat_map(expression::numbers_in).filter(|column| lineage.source.types[*column].is_number()).collect();
    values.sort_unstable();
    values.dedup();
    let known: Option<Vec<Expr>> = lineage.columns[..keys].iter().cloned().collect();
    let sampling =
        Sampling { keys: known.filter(|_| keys > 0).map(|known| (known, spec.types[..keys].to_vec())), values };
    let operation = Operation::Estimate { keys, functions: functions.clone(), is_stratified: sampling.keys.is_some() };
    let input = marked(&spec.inputs[0], &lineage.path, sampling)?;
    Ok(Some(OperatorPlan::new(operation, vec![input], [spec.types.as_slice(), &[Type::Int8]].concat())))
}

/// A plan that samples the stream at the end of a path of inputs, with the sampler's mark in a last column.
fn marked(spec: &OperatorPlan, path: &[usize], given: Sampling) -> Result<Arc<OperatorPlan>> {
    let Some((input, rest)) = path.split_first() else {
        let mut operation = spec.operation.clone();
        if let Operation::Stream { sampling, .. } = &mut operation {
            *sampling = Some(given);
        }
        return Ok(OperatorPlan::new(operation, Vec::new(), [spec.types.as_slice(), &[Type::Int8]].concat()));
    };
    carrying(spec, *input, marked(&spec.inputs[*input], rest, given)?)
}

/// An operator over an input that has gained a last column, which it passes on as its own last.
fn carrying(spec: &OperatorPlan, position: usize, input: Arc<OperatorPlan>) -> Result<Arc<OperatorPlan>> {
    let last = input.types.len() - 1;
    let width = spec.types.len();
    let mut operation = spec.operation.clone();
    let mut inputs = spec.inputs.clone();
    inputs[position] = input.clone();
    let place = match &mut operation {
        Operation::Project(columns) => {
            columns.push(numbered(last));
            width
        }
        Operation::Join(join) => {
            let place = join.columns.partition_point(|column| column.0 <= position);
            join.columns.insert(place, (position, last));
            let moved = |column: usize| Some(column + usize::from(column >= place));
            join.residual =
                join.residual.take().map(|residual| expression::renumbered(residual, &moved)).transpose()?;
            place
        }
        // These operators give their last columns a meaning, so the new column goes first.
        Operation::Top { .. } | Operation::Temporal(_) => {
            inputs[position] = picked(input, [last].into_iter().chain(0..last));
            0
        }
        _ => width,
    };
    let mut types = spec.types.clone();
    types.insert(place, Type::Int8);
    Ok(picked(OperatorPlan::new(operation, inputs, types), (0..place).chain(place + 1..=width).chain([place])))
}

fn is_distinct(spec: &OperatorPlan) -> bool {
    matches!(&spec.operation, Operation::Aggregate { keys: 1.., functions } if functions.is_empty())
}

/// A plan whose DISTINCT, EXCEPT or INTERSECT can use Bloom filters. A Bloom filter may retract a row that it never
/// gave, which only additive operators tolerate.
fn with_bloom_sets(spec: &Arc<OperatorPlan>) -> Arc<OperatorPlan> {
    let adds_up = |functions: &[AggregateCall], keys: usize| {
        functions.iter().zip(&spec.types[keys..]).all(|(function, returns)| is_scalable(function, returns))
    };
    match &spec.operation {
        _ if is_distinct(spec) => {
            OperatorPlan::new(Operation::BloomSet(SetKind::Distinct), spec.inputs.clone(), spec.types.clone())
        }
        Operation::Join(_) => set_operation(spec).unwrap_or_else(|| spec.clone()),
        Operation::Aggregate { keys, functions } if !adds_up(functions, *keys) => spec.clone(),
        Operation::Aggregate { .. } | Operation::Project(_) | Operation::Filter(_) | Operation::Union => {
            OperatorPlan::new(
                spec.operation.clone(),
                spec.inputs.iter().map(with_bloom_sets).collect(),
                spec.types.clone(),
            )
        }
        _ => spec.clone(),
    }
}

/// Rewrites a join as an [`Operation::BloomSet`], if the join is an EXCEPT or an INTERSECT.
fn set_operation(spec: &OperatorPlan) -> Option<Arc<OperatorPlan>> {
    let Operation::Join(Join { kind, equalities, nulls_are_equal: true, spatial: None, residual: None, columns }) =
        &spec.operation
    else {
        return None;
    };
    let kind = match kind {
        JoinKind::Anti => SetKind::Except,
        JoinKind::Semi => SetKind::Intersect,
        _ => return None,
    };
    let left = &spec.inputs[0];
    let width = spec.inputs[0].types.len();
    let is_set = is_distinct(left) || left.operation == Operation::Copies;
    if !is_set || !equalities.iter().map(|[left, _]| left.1).eq(0..width) {
        return None;
    }
    let left = if is_distinct(left) { left.inputs[0].clone() } else { left.clone() };
    let right = picked(spec.inputs[1].clone(), equalities.iter().map(|[_, other]| other.1));
    let right = if is_distinct(&right) { right.inputs[0].clone() } else { right };
    let types = left.types.clone();
    Some(picked(
        OperatorPlan::new(Operation::BloomSet(kind), vec![left, right], types),
        columns.iter().map(|(_, column)| *column),
    ))
}
