//! A subquery that gives the points of a table that are nearest to an outer row's, run for many outer rows at once.
//!
//! An R-tree gives each outer row a few candidates, and the subquery's own sort key decides among those.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::Float64Type;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, SkipType, Sort};
use stardb_functions::function::Call;
use stardb_functions::memory::ReservedMemory;
use stardb_functions::scalar::order::CANONICAL;
use stardb_storage::Type;
use stardb_storage::space::{PointIndex, coordinates_of};
use stardb_types::{Result, width};

use super::flatten::{Flat, is_over, substitute};
use super::table_side::TableSide;
use crate::PlanContext;
use crate::execution::evaluate::{Evaluator, is_portable};
use crate::execution::expression::{number_of, numbered};
use crate::execution::nodes;

const MAX_COUNT: usize = 64;
const MAX_ROWS: usize = 1 << 22;
/// Values are copied for each candidate.
const MAX_VALUE_BYTES: usize = 512;
const MAX_CANDIDATES: usize = 1 << 21;

/// Its expressions have the outer values as numbered columns.
pub struct NearestRows {
    /// How many rows each outer row gets.
    pub count: usize,
    index: PointIndex,
    point: Expr,
    key: Expr,
    outputs: Vec<Expr>,
    columns: HashMap<Column, ArrayRef>,
    _memory: ReservedMemory,
}

/// A plan without its limit and the sort below that, and those two.
fn without_order(plan: &LogicalPlan, count: Option<usize>) -> Option<(LogicalPlan, &Sort, usize)> {
    match (plan, count) {
        (LogicalPlan::Projection(list), _) => {
            let (input, sort, count) = without_order(&list.input, count)?;
            Some((nodes::project(input, list.expr.clone()).ok()?, sort, count))
        }
        (LogicalPlan::Limit(limit), None) => match (limit.get_skip_type().ok()?, limit.get_fetch_type().ok()?) {
            (SkipType::Literal(0), FetchType::Literal(Some(count @ 1..=MAX_COUNT))) => {
                without_order(&limit.input, Some(count))
            }
            _ => None,
        },
        (LogicalPlan::Sort(sort), Some(count)) => Some((LogicalPlan::clone(&sort.input), sort, count)),
        _ => None,
    }
}

fn is_narrow(values: &ArrayRef) -> bool {
    !width::has_value_of_size(&values.clone().into(), MAX_VALUE_BYTES)
}

impl NearestRows {
    pub fn of(plan: &LogicalPlan, outer: &[Column], context: &PlanContext) -> Option<Self> {
        let (unordered, sort, count) = without_order(plan, None)?;
        let [order] = &sort.expr[..] else { return None };
        let with_outer = |expr: Expr| {
            let position = |part: &Expr| match part {
                Expr::OuterReferenceColumn(_, column) => outer.iter().position(|known| known == column),
                _ => None,
            };
            let numbered =
                |part: Expr| Ok(position(&part).map_or(Transformed::no(part), |at| Transformed::yes(numbered(at))));
            Some(expr.transform_up(numbered).ok()?.data).filter(is_portable)
        };
        let mut flat = Flat::default();
        let key = with_outer(substitute(&order.expr, sort.input.schema(), &flat.add(&sort.input, context)?, context)?)?;
        let outputs =
            Flat::default().add(&unordered, context)?.into_iter().map(with_outer).collect::<Option<Vec<_>>>()?;
        let distance = Call::of(&key).filter(|(call, _)| call.name() == CANONICAL).map_or(&key, |(_, inner)| &inner[0]);
        let (call, [first, second]) =
            Call::of(distance).filter(|(call, _)| matches!(call.name(), "<->" | "st_distance"))?
        else {
            return None;
        };
        let (shape, point) = if is_over(first, 0) { (first, second) } else { (second, first) };
        let is_outer = point.column_refs().iter().all(|column| column.relation.is_none());
        let ([scan], true) = (&flat.scans[..], order.asc && !order.nulls_first && is_outer && is_over(shape, 0)) else {
            return None;
        };
        let table = TableSide::read(scan, &flat.conditions, MAX_ROWS, context)?;
        let read = outputs.iter().chain([&key]).flat_map(Expr::column_refs).filter(|column| column.relation.is_some());
        let column =
            |column: &Column| Some((column.clone(), table.evaluate(&column.clone().into()).filter(is_narrow)?));
        let columns: HashMap<_, _> = read.map(column).collect::<Option<_>>()?;
        let bytes = 128 * table.rows() + width::columns_bytes(&Vec::from_iter(columns.values().cloned()));
        let _memory = context.runtime.memory.reserve(bytes).ok()?;
        let shapes = table.evaluate(shape).filter(|shapes| shapes.len() - shapes.null_count() >= count)?;
        let [x, y] = coordinates_of(&shapes)?;
        let points = (0..shapes.len()).filter(|row| shapes.is_valid(*row)).map(|row| (row as u32, x[row], y[row]));
        let index = PointIndex::new(points, matches!(call.types[0], Type::Geography(_)))?;
        Some(Self { count, index, point: point.clone(), key: key.clone(), outputs, columns, _memory })
    }

    /// Some expressions for pairs of an outer row and a row of the table.
    fn of_pairs(
        &self,
        exprs: &[Expr],
        outer: &[ArrayRef],
        pairs: &[[u32; 2]],
        context: &PlanContext,
    ) -> Result<Vec<ArrayRef>> {
        let [outer_rows, rows] = [0, 1].map(|side| UInt32Array::from_iter_values(pairs.iter().map(|pair| pair[side])));
        let column = |column: &Column| match self.columns.get(column) {
            Some(values) => Ok(take(values, &rows, None)?),
            None => Ok(take(&outer[number_of(&column.clone().into()).unwrap_or(0)], &outer_rows, None)?),
        };
        exprs.iter().map(|expr| Evaluator { column: &column, rows: pairs.len(), context }.array(expr)).collect()
    }

    /// The subquery's columns, with its rows for each outer row in turn. `None` if it must run for each by itself.
    pub fn run(&self, outer: &[ArrayRef], context: &PlanContext) -> Option<Vec<ArrayRef>> {
        let rows = outer.first().filter(|_| outer.iter().all(is_narrow))?.len() as u32;
        let own = Vec::from_iter((0..rows).map(|row| [row, 0]));
        let points: Arc<dyn Array> =
            self.of_pairs(std::slice::from_ref(&self.point), outer, &own, context).ok()?.pop()?;
        let [x, y] = coordinates_of(&points)?;
        let mut pairs = Vec::new();
        for (row, (x, y)) in (0..).zip(x.into_iter().zip(y)) {
            (PointIndex::takes(x, y) && pairs.len() < MAX_CANDIDATES).then_some(())?;
            match points.is_valid(row as usize) {
                true => pairs.extend(self.index.candidates(x, y, self.count).map(|found| [row, found])),
                // All distances are NULL, so the rows keep their order.
                false => pairs.extend((0..self.count as u32).map(|found| [row, found])),
            }
        }
        let keys = self.of_pairs(std::slice::from_ref(&self.key), outer, &pairs, context).ok()?.pop()?;
        let keys = keys.as_primitive_opt::<Float64Type>()?.iter().map(Option::unwrap_or_default);
        let mut candidates = Vec::from_iter(keys.zip(pairs));
        let mut chosen = Vec::with_capacity(rows as usize * self.count);
        for own in candidates.chunk_by_mut(|one, next| one.1[0] == next.1[0]) {
            own.sort_unstable_by(|one, next| one.0.total_cmp(&next.0).then(one.1.cmp(&next.1)));
            chosen.extend(own[..self.count].iter().map(|(_, pair)| *pair));
        }
        self.of_pairs(&self.outputs, outer, &chosen, context).ok()
    }
}
