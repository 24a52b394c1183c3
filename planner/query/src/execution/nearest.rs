//! `ORDER BY loc <-> point LIMIT k` through the quadtree.
//!
//! The index is searched within a growing distance until it finds `k` rows. Then the scan is restricted to that
//! distance, and the sort sees only those rows.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, Sort, TableScan, lit};
use stardb_functions::function::{Argument, Call};
use stardb_storage::Type;
use stardb_types::Result;

use crate::scan::StreamSource;
use crate::scan::conditions::{geometry_literal, recognise};

/// The first distance tried and the last, in degrees and in metres.
const DEGREES: (f64, f64) = (1e-5, 400.0);
const METRES: (f64, f64) = (1.0, 2e7);
/// A margin on the distance, because `<->` on geography measures on a sphere and the index on the spheroid.
const SPHERE_SLACK: f64 = 1.02;

pub(super) fn rewrite(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Sort(sort) = &node else { return Ok(Transformed::no(node)) };
        let Some(condition) = bound(sort)? else { return Ok(Transformed::no(node)) };
        let input = LogicalPlan::clone(&sort.input).transform_up(|below| match below {
            LogicalPlan::TableScan(mut scan) => {
                scan.filters.push(condition.clone());
                Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
            }
            other => Ok(Transformed::no(other)),
        })?;
        Ok(Transformed::yes(LogicalPlan::Sort(Sort { input: Arc::new(input.data), ..sort.clone() })))
    });
    Ok(rewritten?.data)
}

/// The scan below some aliases and projections, and an expression in terms of its columns.
fn trace(plan: &LogicalPlan, expr: Expr) -> Option<(&TableScan, Expr)> {
    let (input, sources): (_, Vec<Expr>) = match plan {
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => return Some((scan, expr.unalias_nested().data)),
        LogicalPlan::SubqueryAlias(alias) => {
            (&alias.input, alias.input.schema().columns().into_iter().map(Expr::Column).collect())
        }
        LogicalPlan::Projection(projection) => (&projection.input, projection.expr.clone()),
        _ => return None,
    };
    let substituted = expr.transform_up(|part| match &part {
        Expr::Column(column) => Ok(Transformed::yes(sources[plan.schema().index_of_column(column)?].clone())),
        _ => Ok(Transformed::no(part)),
    });
    trace(input, substituted.ok()?.data)
}

/// A condition that the first `k` rows meet.
fn bound(sort: &Sort) -> Result<Option<Expr>> {
    let key = sort.expr.first().filter(|key| key.asc && !key.nulls_first);
    let (Some(k), Some((scan, key))) = (sort.fetch, key.and_then(|key| trace(&sort.input, key.expr.clone()))) else {
        return Ok(None);
    };
    // A distance has no negative zero for its canonical form to change.
    let key = match Call::of(&key) {
        Some((call, [distance])) if call.name() == stardb_functions::scalar::order::CANONICAL => distance.clone(),
        _ => key,
    };
    let (Some(source), Some((call, [first, second]))) =
        (StreamSource::of(scan).filter(|source| source.window_is_time_filter()), Call::of(&key))
    else {
        return Ok(None);
    };
    if !matches!(call.name(), "<->" | "st_distance") || geometry_literal(first).or(geometry_literal(second)).is_none() {
        return Ok(None);
    }
    let types = [call.types[0].clone(), call.types[1].clone(), Type::Float8];
    let within = crate::catalog::function_registry()
        .resolve("st_dwithin", &types.map(|data_type| Argument { data_type: Some(data_type), integer: None }))?;
    let within =
        |distance: f64| within.clone().on(vec![first.clone(), second.clone(), lit(distance)], &source.context.eval);
    let (mut distance, last) = if call.types[0] == Type::GEOGRAPHY { METRES } else { DEGREES };
    while distance < last && recognise(&within(distance), source).is_some() {
        let filter = source.filter(&[scan.filters.as_slice(), &[within(distance)]].concat())?;
        let mut found = 0;
        for segment in source.stream.segments_for(&filter) {
            if found < k {
                found += segment.open().select(&filter)?.len();
            }
        }
        if found >= k {
            return Ok(Some(within(distance * SPHERE_SLACK)));
        }
        distance *= 2.0;
    }
    Ok(None)
}
