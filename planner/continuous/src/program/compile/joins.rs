//! Translates a join. Inner joins on equalities alone are gathered into one multiway join.

use std::sync::Arc;

use datafusion::common::{DFSchema, JoinType, NullEquality};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{self as logical, Expr, lit};
use stardb_functions::scalar::space;
use stardb_query::execution::expression::{self, numbered};
use stardb_query::scan::clock_condition;
use stardb_storage::Type;
use stardb_storage::space::Predicate;
use stardb_types::value::Value;
use stardb_types::{Error, Result};

use super::not_incremental;
use super::translate::{Rel, Translator, mark_used, types_of, union_of};
use crate::spec::{Join, JoinColumn, JoinKind, Operation, OperatorPlan};

/// Two operators and how they are joined.
#[derive(Clone)]
struct Pair {
    sides: [Rel; 2],
    /// The equality keys, each as a column of the two operators.
    keys: Vec<[usize; 2]>,
    /// The side with the location, and the column of each side.
    spatial: Option<(usize, [usize; 2], Predicate)>,
    /// Any other condition, over the columns of the two plans, one after the other.
    residual: Option<Expr>,
    nulls_are_equal: bool,
    /// Which columns of the two plans the result needs.
    used: [Vec<bool>; 2],
}

impl Pair {
    /// The join that keeps the rows of one side. Its columns are those of both plans, then the mark.
    fn build(&self, kind: JoinKind, kept: usize) -> Result<Rel> {
        let can_flatten = kind == JoinKind::Inner && self.spatial.is_none() && !self.nulls_are_equal;
        let mut inputs = Vec::new();
        let mut equalities = Vec::new();
        let mut places = [Vec::new(), Vec::new()];
        for side in [kept, 1 - kept] {
            let spec = &self.sides[side].spec;
            let first = inputs.len();
            let shifted = |(input, column): JoinColumn| (first + input, column);
            match &spec.operation {
                Operation::Join(
                    inner @ Join {
                        kind: JoinKind::Inner, nulls_are_equal: false, spatial: None, residual: None, ..
                    },
                ) if can_flatten && !inner.equalities.is_empty() && !self.keys.is_empty() => {
                    inputs.extend_from_slice(&spec.inputs);
                    equalities.extend(inner.equalities.iter().map(|pair| pair.map(shifted)));
                    places[side] = inner.columns.iter().copied().map(shifted).collect();
                }
                _ => {
                    inputs.push(spec.clone());
                    places[side] = (0..spec.types.len()).map(|column| (first, column)).collect();
                }
            }
        }
        equalities.extend(self.keys.iter().map(|columns| [kept, 1 - kept].map(|side| places[side][columns[side]])));
        let spatial = self.spatial.map(|(location, columns, predicate)| {
            ([location, 1 - location].map(|side| places[side][columns[side]]), predicate)
        });

        let place_of = |side: usize| self.sides[side].columns.iter().map(move |column| (side, *column));
        let all: Vec<Option<JoinColumn>> =
            place_of(0).chain(place_of(1)).map(|(side, column)| Some(places[side][column?])).collect();
        let has_pairs = matches!(kind, JoinKind::Inner | JoinKind::Left);
        let is_kept = |side: usize| self.used[side].iter().map(move |is_used| *is_used && (has_pairs || side == kept));
        let used: Vec<_> = is_kept(0).chain(is_kept(1)).collect();
        let tested = self.residual.iter().flat_map(expression::numbers_in);
        let wanted = (0..all.len()).filter(|position| used[*position]).chain(tested);
        let mut columns: Vec<JoinColumn> = wanted.filter_map(|position| all[position]).collect();
        columns.sort_unstable();
        columns.dedup();
        let position_of = |column: usize| columns.binary_search(&all[column]?).ok();
        let residual =
            self.residual.clone().map(|residual| expression::renumbered(residual, &position_of)).transpose()?;

        let given = columns.iter().filter(|(input, _)| has_pairs || *input == 0);
        let mut types: Vec<_> = given.map(|(input, column)| inputs[*input].types[*column].clone()).collect();
        let mut positions: Vec<_> = (0..all.len()).map(|column| position_of(column).filter(|_| used[column])).collect();
        positions.push((kind == JoinKind::Mark).then_some(types.len()));
        if kind == JoinKind::Mark {
            types.push(Type::Bool);
        }
        let join = Join { kind, equalities, nulls_are_equal: self.nulls_are_equal, spatial, columns, residual };
        Ok(Rel { spec: OperatorPlan::new(Operation::Join(join), inputs, types), columns: positions })
    }

    /// NOT IN, for which a NULL on either side counts as a match.
    fn not_in(&self) -> Result<Rel> {
        let [[value, listed]] = self.keys[..] else { return not_incremental("NOT IN of several values") };
        let left =
            Rel { columns: [self.sides[0].columns.as_slice(), &[Some(value)]].concat(), ..self.sides[0].clone() };
        let width = left.columns.len();
        let step = |left: Rel, right: Arc<OperatorPlan>, keys: Vec<[usize; 2]>, residual: Option<Expr>| {
            let used = [left.columns.iter().map(Option::is_some).collect(), Vec::new()];
            let sides = [left, Rel { spec: right, columns: Vec::new() }];
            let mut rel =
                Self { sides, keys, spatial: None, residual, nulls_are_equal: false, used }.build(JoinKind::Anti, 0)?;
            rel.columns.truncate(width);
            Ok::<_, Error>(rel)
        };
        let right = &self.sides[1];
        let nulls = right.clone().then(Operation::Filter(numbered(listed).is_null()));
        let unequal = step(left, right.spec.clone(), self.keys.clone(), None)?;
        let unless_null = step(unequal, nulls.spec, Vec::new(), None)?;
        step(unless_null, right.spec.clone(), Vec::new(), Some(numbered(width - 1).is_null()))
    }

    /// A left join, and the right side's rows that match nothing.
    fn full(&self, types: &[Type]) -> Result<Rel> {
        let used = self.used.concat();
        let left = self.build(JoinKind::Left, 0)?;
        let right = self.build(JoinKind::Anti, 1)?;
        let padded = (0..used.len()).filter(|column| used[*column]).map(|column| match right.columns[column] {
            Some(position) => Ok(numbered(position)),
            None => Ok(lit(Value::Null.to_scalar(&types[column])?)),
        });
        Ok(union_of(vec![left.project(left.used())?, right.project(padded.collect::<Result<_>>()?)?], &used))
    }
}

impl Translator<'_> {
    pub(super) fn join(&self, join: &logical::Join, used: &[bool]) -> Result<Rel> {
        let plans = [&join.left, &join.right];
        let widths = plans.map(|plan| plan.schema().fields().len());
        let both = join.left.schema().join(join.right.schema())?;
        // The kind of join, and the side whose rows it keeps.
        let (kind, kept) = match join.join_type {
            JoinType::Inner => (JoinKind::Inner, 0),
            JoinType::Left | JoinType::Full => (JoinKind::Left, 0),
            JoinType::Right => (JoinKind::Left, 1),
            JoinType::LeftSemi => (JoinKind::Semi, 0),
            JoinType::RightSemi => (JoinKind::Semi, 1),
            JoinType::LeftAnti => (JoinKind::Anti, 0),
            JoinType::RightAnti => (JoinKind::Anti, 1),
            JoinType::LeftMark => (JoinKind::Mark, 0),
            JoinType::RightMark => (JoinKind::Mark, 1),
        };
        // Which of the columns of both sides the join gives.
        let output = match kind {
            JoinKind::Inner | JoinKind::Left => 0..widths[0] + widths[1],
            _ => kept * widths[0]..kept * widths[0] + widths[kept],
        };
        let conditions = join.filter.iter().flat_map(split_conjunction);
        let (timed, mut conditions): (Vec<_>, Vec<_>) =
            conditions.partition(|expr| kind == JoinKind::Inner && clock_condition(expr).is_some());
        let mut given = vec![false; widths[0] + widths[1]];
        given[output.clone()].copy_from_slice(&used[..output.len()]);
        mark_used(&mut given, &both, timed.iter().copied())?;

        let mut operands: [Vec<&Expr>; 2] =
            [join.on.iter().map(|(left, _)| left).collect(), join.on.iter().map(|(_, right)| right).collect()];
        let spatial =
            if join.on.is_empty() { take_spatial(&mut conditions, plans.map(|plan| &**plan.schema())) } else { None };
        if let Some((location_side, [location, shape], _)) = spatial {
            operands[location_side].push(location);
            operands[1 - location_side].push(shape);
        }
        let mut tested = given.clone();
        mark_used(&mut tested, &both, conditions.iter().copied())?;
        let side = |side: usize| {
            let schema = plans[side].schema();
            let range = side * widths[0]..side * widths[0] + widths[side];
            let mut needed = tested[range.clone()].to_vec();
            mark_used(&mut needed, schema, operands[side].iter().copied())?;
            let mut rel = self.rel(plans[side], &needed)?;
            let keys =
                operands[side].iter().map(|key| self.positional(key, schema, &rel.columns)).collect::<Result<_>>()?;
            rel.columns
                .iter_mut()
                .zip(&tested[range])
                .for_each(|(column, is_used)| *column = column.filter(|_| *is_used));
            rel.with(keys)
        };
        let (left, left_keys) = side(0)?;
        let (right, right_keys) = side(1)?;
        let mut keys: Vec<_> = left_keys.into_iter().zip(right_keys).map(<[usize; 2]>::from).collect();
        let spatial = spatial.and_then(|(location_side, _, predicate)| Some((location_side, keys.pop()?, predicate)));
        if keys.iter().any(|[a, b]| left.spec.types[*a] != right.spec.types[*b]) {
            return not_incremental("a join on values of different types");
        }
        let identity: Vec<_> = (0..given.len()).map(Some).collect();
        let residual =
            conjunction(conditions.into_iter().cloned()).map(|residual| self.positional(&residual, &both, &identity));
        let pair = Pair {
            sides: [left, right],
            keys,
            spatial,
            residual: residual.transpose()?,
            nulls_are_equal: join.null_equality == NullEquality::NullEqualsNull,
            used: [given[..widths[0]].to_vec(), given[widths[0]..].to_vec()],
        };
        let mut rel = match join.join_type {
            JoinType::Full => pair.full(&types_of(&both)?)?,
            JoinType::LeftAnti if join.null_aware && pair.residual.is_none() => pair.not_in()?,
            _ if join.null_aware => return not_incremental("NOT IN with another condition"),
            _ => pair.build(kind, kept)?,
        };
        let mark = rel.columns.last().copied().filter(|_| kind == JoinKind::Mark);
        rel.columns = rel.columns[output].iter().copied().chain(mark).collect();
        self.filter(rel, &join.schema, timed)
    }
}

/// Takes out a condition that an R-tree answers. Gives the side with the location, the location and
/// the shape, and the predicate.
fn take_spatial<'a>(
    conditions: &mut Vec<&'a Expr>,
    schemas: [&DFSchema; 2],
) -> Option<(usize, [&'a Expr; 2], Predicate)> {
    let side_of = |expr: &Expr| {
        let columns = expr.column_refs();
        schemas.iter().position(|schema| !columns.is_empty() && columns.iter().all(|column| schema.has_column(column)))
    };
    let (position, found) = conditions.iter().enumerate().find_map(|(position, condition)| {
        let (location, shape, predicate) = space::predicate(condition, |first, _| side_of(first) == Some(0))?;
        let side = side_of(location).filter(|side| side_of(shape) == Some(1 - side))?;
        Some((position, (side, [location, shape], predicate)))
    })?;
    conditions.remove(position);
    Some(found)
}
