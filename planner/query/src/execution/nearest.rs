//! `ORDER BY loc <-> point LIMIT k` through the quadtree.
//!
//! The index is searched within a growing distance until it finds `k` rows. Then the scan is restricted to that
//! distance, and the sort sees only those rows.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, Sort, TableScan, lit};
use stardb_functions::function::{Argument, Call};
use stardb_functions::scalar::order::CANONICAL;
use stardb_functions::scalar::space;
use stardb_storage::space::Predicate;
use stardb_storage::{Filter, Stream, Type};
use stardb_types::Result;

use crate::scan::conditions::{geometry_literal, recognise};
use crate::scan::{IndexCondition, StreamSource};

/// The first distance tried and the last, in degrees and in metres.
const DEGREES: (f64, f64) = (1e-5, 400.0);
const METRES: (f64, f64) = (1.0, 2e7);
/// A margin on the distance, because `<->` on geography measures on a sphere and the index on the spheroid.
const SPHERE_SLACK: f64 = 1.02;

/// A search for the rows that are nearest to a shape.
pub(super) struct Nearest {
    /// A row's distance.
    pub key: Expr,
    pub count: usize,
    shape: Vec<u8>,
    is_geography: bool,
}

/// The condition that the two operands of a distance are within some distance.
fn within(key: &Expr, distance: f64, source: &StreamSource) -> Option<Expr> {
    let (call, [first, second]) = Call::of(key)? else { return None };
    if !matches!(call.name(), "<->" | "st_distance") || geometry_literal(first).or(geometry_literal(second)).is_none() {
        return None;
    }
    let types = [call.types[0].clone(), call.types[1].clone(), Type::Float8];
    let arguments = types.map(|data_type| Argument { data_type: Some(data_type), integer: None });
    let within = crate::catalog::function_registry().resolve("st_dwithin", &arguments).ok()?;
    Some(within.on(vec![first.clone(), second.clone(), lit(distance)], &source.context.eval))
}

impl Nearest {
    pub fn of(key: Expr, count: usize, source: &StreamSource) -> Option<Self> {
        // A distance has no negative zero for its canonical form to change.
        let key = match Call::of(&key) {
            Some((call, [distance])) if call.name() == CANONICAL => distance.clone(),
            _ => key,
        };
        let condition = recognise(&within(&key, 1.0, source)?, source).filter(|_| source.window_is_time_filter())?;
        condition.index_condition.narrow(&mut source.filter(&[]).ok()?).ok()?;
        let IndexCondition::Region(shape, predicate) = condition.index_condition else { return None };
        Some(Self { key, count, shape, is_geography: matches!(predicate, Predicate::WithinMetres(_)) })
    }

    /// Narrows a filter to some rows among which are all whose key is at most a distance.
    pub fn filter(&self, filter: &Filter, distance: f64) -> Result<Filter> {
        let reach = distance * SPHERE_SLACK;
        let predicate = if self.is_geography { Predicate::WithinMetres(reach) } else { Predicate::Within(reach) };
        let mut filter = filter.clone();
        filter.regions.push(space::prepared(&self.shape, predicate)?);
        Ok(filter)
    }

    /// The distances to try. The first is one within which the largest segment has its share of the rows.
    pub fn distances(&self, stream: &Stream, filter: &Filter) -> Result<impl Iterator<Item = f64> + use<>> {
        let (mut first, last) = if self.is_geography { METRES } else { DEGREES };
        let segments = stream.segments_for(filter);
        if let Some(largest) = segments.iter().max_by_key(|segment| segment.rows()) {
            let all: usize = segments.iter().map(|segment| segment.rows()).sum();
            let share = (self.count * largest.rows()).div_ceil(all) + usize::from(segments.len() > 1);
            let largest = largest.open();
            while first < last && largest.select(&self.filter(filter, first)?)?.len() < share {
                first *= 2.0;
            }
        }
        // The other segments may have all the rows that are near.
        let first = if first < last {
            first
        } else if self.is_geography {
            METRES.0
        } else {
            DEGREES.0
        };
        Ok(std::iter::successors(Some(first), |distance| Some(distance * 2.0))
            .take_while(move |distance| *distance < last))
    }
}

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
    let Some((source, nearest)) =
        StreamSource::of(scan).and_then(|source| Some((source, Nearest::of(key, k, source)?)))
    else {
        return Ok(None);
    };
    let filter = source.filter(&scan.filters)?;
    for distance in nearest.distances(&source.stream, &filter)? {
        let filter = nearest.filter(&filter, distance)?;
        let mut found = 0;
        for segment in source.stream.segments_for(&filter) {
            if found < k {
                found += segment.open().select(&filter)?.len();
            }
        }
        if found >= k {
            return Ok(within(&nearest.key, distance * SPHERE_SLACK * SPHERE_SLACK, source));
        }
    }
    Ok(None)
}
