//! The rows of one stream, perhaps with a row of each of some tables joined to each, as storage is to find and read them.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{BinaryExpr, Expr, JoinType, Operator, TableScan};
use stardb_functions::function::Call;
use stardb_storage::{Filter, Type};
use stardb_types::value::type_of;
use stardb_types::width;

use super::derived::{Body, Derived, Input, Join};
use super::flatten::{is_over, scans_of};
use super::labels::Labels;
use super::lookup::{KeyLookup, Lookup, RangeLookup};
use super::table_side::TableSide;
use crate::execution::evaluate::is_portable;
use crate::execution::expression::numbered;
use crate::execution::simplify::simplify;
use crate::opaque;
use crate::scan::{Attribute, StreamSource, combined, comparisons};

/// A larger table is joined by the general plan, which can use temporary files.
const MAX_JOINED_ROWS: usize = 1 << 20;
/// A joined value is copied for each of a batch's rows.
const MAX_JOINED_BYTES: usize = 1024;

pub(super) struct StreamInput<'a> {
    pub source: &'a StreamSource,
    /// The stream's position among the scans.
    pub side: usize,
    pub filter: Filter,
    /// The tables, by their positions among the scans.
    joined: BTreeMap<usize, (TableSide<'a>, Arc<Join>)>,
}

impl<'a> StreamInput<'a> {
    pub fn new(source: &'a StreamSource, side: usize) -> Option<Self> {
        let filter = source.filter(&[]).ok().filter(|_| source.window_is_time_filter())?;
        Some(Self { source, side, filter, joined: BTreeMap::new() })
    }

    /// Narrows the filter by some conditions, and gives those that storage cannot settle without an expression.
    pub fn narrow(&mut self, conditions: Vec<Expr>) -> Option<Vec<Expr>> {
        let mut rest = Vec::new();
        for condition in conditions {
            let is_settled = |filter: &mut Filter, part: &Expr| {
                Some(is_over(part, self.side) && self.source.narrow(filter, part).ok()?)
            };
            let is_plain = Call::of(&condition).is_some() || is_comparison(&condition);
            for part in if is_plain { vec![condition] } else { split_conjunction_owned(simplify(condition).ok()?) } {
                if part.as_literal() != Some(&true.into()) && !is_settled(&mut self.filter, &part)? {
                    rest.push(part);
                }
            }
        }
        Some(rest)
    }

    /// Adds some conditions to the filter as expressions.
    pub fn require(&mut self, conditions: &[Expr]) -> Option<()> {
        for condition in conditions {
            let test = self.derived(condition).filter(|test| test.data_type == Type::Bool)?;
            self.filter.expressions.push(Arc::new(test));
        }
        Some(())
    }

    /// Joins the table at a position among the scans, if some conditions find at most one of its rows for each of the
    /// stream's: by a key, or by ranges that are apart. Gives the conditions that are left.
    pub fn join(&mut self, other: usize, scan: &TableScan, conditions: &[Expr], kind: JoinType) -> Option<Vec<Expr>> {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq};
        let (own, across): (Vec<_>, Vec<_>) = conditions.iter().cloned().partition(|expr| is_over(expr, other));
        let is_known = |expr: &Expr| {
            scans_of(expr).all(|scan| scan.is_some_and(|scan| scan == self.side || self.joined.contains_key(&scan)))
        };
        let comparisons = Vec::from_iter(across.iter().filter_map(|expr| {
            let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Eq | Gt | GtEq | Lt | LtEq), right }) = expr else {
                return None;
            };
            let sides = [(&**left, *op, &**right), (right, op.swap()?, left)];
            Some((expr, sides.into_iter().find(|(ours, _, theirs)| is_known(ours) && is_over(theirs, other))?))
        }));
        let table = TableSide::read(scan, comparisons.first().map(|_| &own)?, MAX_JOINED_ROWS, &self.source.context)?;
        let is_only_tested = matches!(kind, JoinType::LeftSemi | JoinType::LeftAnti) && across.len() == 1;
        let (used, key, lookup) = comparisons.iter().find_map(|(expr, (ours, operator, theirs))| match operator {
            Eq => Some((vec![*expr], *ours, Lookup::Key(KeyLookup::new(&table, theirs, is_only_tested)?))),
            Gt | GtEq => {
                let (other, (_, end_operator, end)) = comparisons
                    .iter()
                    .find(|(_, (same, operator, _))| same == ours && matches!(operator, Lt | LtEq))?;
                let ranges = RangeLookup::new(&table, [(theirs, *operator == GtEq), (end, *end_operator == LtEq)])?;
                Some((vec![*expr, *other], *ours, Lookup::Ranges(ranges)))
            }
            _ => None,
        })?;
        let rest = Vec::from_iter(across.iter().filter(|expr| !used.contains(expr)).cloned());
        let join = Arc::new(Join { key: self.derived(key)?, lookup });
        match kind {
            JoinType::Left | JoinType::LeftAnti if !rest.is_empty() => return None,
            JoinType::Left => {}
            _ => {
                let is_time = join.key.stored() == Some(self.source.stream.definition.indexed.time);
                if let (Lookup::Ranges(ranges), true) = (&join.lookup, is_time && kind != JoinType::LeftAnti) {
                    self.filter.narrow_times(ranges.extent());
                }
                let test = Input::IsJoined(join.clone(), kind != JoinType::LeftAnti);
                self.filter.expressions.push(Arc::new(self.of_input(test, Type::Bool)));
            }
        }
        self.joined.insert(other, (table, join));
        Some(rest)
    }

    fn of_input(&self, input: Input, data_type: Type) -> Derived {
        Derived {
            data_type,
            inputs: vec![input],
            body: None,
            filter: None,
            labels: None,
            definition: self.source.stream.definition.clone(),
            context: self.source.context.clone(),
        }
    }

    /// What stands for a part of an expression, if that is read rather than computed.
    fn input_for(&self, part: &Expr, is_general: bool) -> Option<(Input, Type)> {
        let definition = &self.source.stream.definition;
        if !is_over(part, self.side) {
            let (table, join) = self.joined.get(&scans_of(part).next().filter(|_| part.try_as_col().is_some())??)?;
            let values = table.evaluate(part)?;
            let data_type = type_of(values.data_type()).ok()?;
            let is_narrow = !width::has_value_of_size(&values.clone().into(), MAX_JOINED_BYTES);
            return is_narrow.then(|| (Input::Joined(join.clone(), values), data_type));
        }
        let Some((call, operands)) = Call::of(part) else {
            let attribute = self.source.attribute(part)?;
            return Some((Input::Attribute(attribute), type_of(&attribute.data_type(definition)).ok()?));
        };
        let axes = [["st_x", "st_xmin", "st_xmax"], ["st_y", "st_ymin", "st_ymax"]];
        if let (Some(axis), [location]) = (axes.iter().position(|names| names.contains(&call.name())), operands) {
            let is_location = self.source.attribute(location)? == Attribute::Stored(definition.indexed.location?);
            let general = (is_location && !is_general).then(|| self.compile(part, true))??;
            return Some((Input::Coordinate(axis, Box::new(general)), Type::Float8));
        }
        self.test_for(part)
    }

    /// A condition as an input that storage tests, with the indexes and on the encoded columns.
    fn test_for(&self, part: &Expr) -> Option<(Input, Type)> {
        let test = |holds| combined::recognise(part, holds, self.source).filter(|test| test.is_exact);
        Some((Input::Test(test(true)?.condition, Some(test(false)?.condition)), Type::Bool))
    }

    pub fn derived(&self, expr: &Expr) -> Option<Derived> {
        (is_portable(expr) && !self.source.context.is_continuous).then(|| self.compile(expr, false))?
    }

    /// A condition of which it only matters whether it is true.
    pub fn derived_truth(&self, condition: &Expr) -> Option<Derived> {
        match combined::recognise(condition, true, self.source)
            .filter(|test| test.is_exact && is_over(condition, self.side))
        {
            Some(test) => Some(self.of_input(Input::Test(test.condition, None), Type::Bool)),
            None => self.derived(condition).filter(|test| test.data_type == Type::Bool),
        }
    }

    fn compile(&self, expr: &Expr, is_general: bool) -> Option<Derived> {
        let mut parts: Vec<Expr> = Vec::new();
        let mut inputs = Vec::new();
        let mut types = Vec::new();
        let mut is_complete = true;
        // An expression of one column of repetitive text is computed once for each value, which is quicker yet.
        let has_several_columns = expr.column_refs().len() > 1;
        let input_for = |part: &Expr| match has_several_columns && is_over(part, self.side) && compares_text(part) {
            true => self.test_for(part),
            false => self.input_for(part, is_general),
        };
        let body = expr.clone().transform_down(|part| {
            if let Expr::Literal(value, _) = part {
                return Ok(Transformed::new(opaque::constant(value), true, TreeNodeRecursion::Jump));
            }
            let mut position = parts.iter().position(|known| *known == part);
            if position.is_none()
                && let Some((input, data_type)) = input_for(&part)
            {
                position = Some(parts.len());
                parts.push(part.clone());
                inputs.push(input);
                types.push(data_type);
            }
            is_complete &= position.is_some() || part.try_as_col().is_none();
            Ok(position.map_or(Transformed::no(part), |position| {
                Transformed::new(numbered(position), true, TreeNodeRecursion::Jump)
            }))
        });
        let body = body.ok().filter(|_| is_complete)?.data;
        let labels = is_over(expr, self.side).then(|| Labels::of(expr, self.source)).flatten();
        if body.try_as_col().is_some() {
            return Some(Derived { labels, ..self.of_input(inputs.pop()?, types.pop()?) });
        }
        let body = Body::new(body, types, &self.source.context.runtime).ok()?;
        Some(Derived {
            data_type: body.data_type().ok()?,
            inputs,
            body: Some(body),
            filter: None,
            labels,
            definition: self.source.stream.definition.clone(),
            context: self.source.context.clone(),
        })
    }
}

/// Whether simplifying would not help to recognise a condition.
fn is_comparison(expr: &Expr) -> bool {
    matches!(expr, Expr::BinaryExpr(both) if both.left.try_as_col().is_some() && both.right.as_literal().is_some_and(|value| !value.is_null()))
}

fn compares_text(expr: &Expr) -> bool {
    let constant = match expr {
        Expr::InList(list) => list.list.first().and_then(Expr::as_literal),
        _ => comparisons::with_constant(expr).map(|(.., constant)| constant),
    };
    constant.is_some_and(|constant| constant.try_as_str().is_some())
}
