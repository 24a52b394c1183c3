//! An index over the conditions of the many queries that read one operator, so that a row goes only to those that may
//! want it.
//!
//! A condition's [`Route`] is its equalities, and then one region or one range. Routes that read the same operands of a
//! row form a group, which finds them by their keys first and by their extents next.

mod extents;
mod route;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::ArrayRef;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use stardb_query::Runtime;
use stardb_storage::rank::ranks;
use stardb_storage::space::{Region, on_globe, read_point};
use stardb_storage::{Type, canonical_values};
use stardb_types::value::Value;
use stardb_types::{Error, Result};

use self::extents::{RangeIndex, RegionIndex};
use self::route::{Extent, Measured, Probe};
pub(crate) use self::route::{Route, plain_type};
use crate::delta::{Delta, RowCodec};
use crate::operators::Expressions;

/// So many routes with one key are tested one by one.
const LISTED_ROUTES: usize = 8;

/// Whom a route leads to: a node of the graph, and a query within it if the node is a shared plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Subscriber {
    pub node: u32,
    pub member: u32,
}

impl Subscriber {
    const FIRST: Self = Self { node: 0, member: 0 };
}

/// A row that is on a subscriber's route.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Match {
    pub subscriber: Subscriber,
    pub row: u32,
}

#[derive(Default)]
pub(crate) struct Matches {
    /// In ascending order.
    pub all: Vec<Match>,
    /// Those among them whose regions could not be tested.
    pub failed: HashMap<Match, Error>,
}

/// The routes of a group that have one key.
#[derive(Default)]
struct Bucket {
    listed: Vec<(Extent, Subscriber)>,
    indexed: Option<Box<(RegionIndex, RangeIndex)>>,
    count: usize,
}

impl Bucket {
    fn insert(&mut self, extent: &Extent, subscriber: Subscriber) {
        self.count += 1;
        match extent {
            _ if self.listed.len() < LISTED_ROUTES => self.listed.push((extent.clone(), subscriber)),
            Extent::Region(region) => self.indexed.get_or_insert_default().0.insert(region, subscriber),
            Extent::Ranks(range) => self.indexed.get_or_insert_default().1.insert(range, subscriber),
        }
    }

    fn remove(&mut self, extent: &Extent, subscriber: Subscriber) {
        self.count -= 1;
        self.listed.retain(|(_, own)| *own != subscriber);
        match (extent, self.indexed.as_deref_mut()) {
            (Extent::Region(_), Some((regions, _))) => regions.remove(subscriber),
            (Extent::Ranks(range), Some((_, ranges))) => ranges.remove(range, subscriber),
            (_, None) => {}
        }
    }

    fn match_rank(&self, rank: i64, row: u32, matches: &mut Matches) {
        let mut found = |subscriber| matches.all.push(Match { subscriber, row });
        for (extent, subscriber) in &self.listed {
            if matches!(extent, Extent::Ranks(range) if range.contains(&rank)) {
                found(*subscriber);
            }
        }
        self.indexed.iter().for_each(|indexed| indexed.1.find(rank, &mut found));
    }

    fn match_location(&self, location: &[u8], row: u32, matches: &mut Matches) {
        let test = |region: &Region, subscriber: Subscriber, matches: &mut Matches| {
            let covers = region.covers_value(location).unwrap_or_else(|error| {
                matches.failed.insert(Match { subscriber, row }, error.into());
                true
            });
            matches.all.extend(covers.then_some(Match { subscriber, row }));
        };
        for (extent, subscriber) in &self.listed {
            if let Extent::Region(region) = extent {
                test(region, *subscriber, matches);
            }
        }
        let Some((regions, _)) = self.indexed.as_deref() else { return };
        match read_point(location).filter(|(x, y)| on_globe(*x, *y)) {
            Some((x, y)) => regions.find(x, y, &mut |subscriber| matches.all.push(Match { subscriber, row })),
            None => regions.all.iter().for_each(|(subscriber, region)| test(region, *subscriber, matches)),
        }
    }
}

type Buckets = HashMap<Box<[u8]>, Bucket>;

fn add_route(buckets: &mut Buckets, route: &Route, subscriber: Subscriber) {
    route.keys.iter().for_each(|key| buckets.entry(key.clone()).or_default().insert(&route.extent, subscriber));
}

struct Group {
    /// The operands of the key, and then the one whose rank is measured.
    operands: Expressions,
    codec: RowCodec,
    buckets: Buckets,
    /// Whether the input's measured locations are known to be points, on which no region's test fails.
    has_only_points: AtomicBool,
}

impl Group {
    fn route(&self, probe: &Probe, buckets: &Buckets, rows: &Delta, matches: &mut Matches) -> Result<()> {
        let operands: Vec<ArrayRef> = self.operands.evaluate_all(rows)?.iter().map(canonical_values).collect();
        let (keys, measured) = operands.split_at(probe.keys.len());
        let keys = self.codec.encode(keys)?;
        let ranks = measured.first().and_then(|values| Some((values, ranks(values)?)));
        if let (Some(Measured::Location(column)), true) = (&probe.measured, self.has_only_points.load(Relaxed)) {
            let is_shape = |row| matches!(Value::at(&rows.columns[*column], row), Value::Bytes(location) if read_point(&location).is_none());
            self.has_only_points.store(!(0..rows.len()).any(is_shape), Relaxed);
        }
        for row in 0..rows.len() {
            let Some(bucket) = buckets.get(keys.get(row)) else { continue };
            match (&probe.measured, &ranks) {
                (Some(Measured::Location(column)), _) => {
                    if let Value::Bytes(location) = Value::at(&rows.columns[*column], row) {
                        bucket.match_location(&location, row as u32, matches);
                    }
                }
                (_, Some((values, _))) if values.is_null(row) => {}
                (_, Some((_, ranks))) => bucket.match_rank(ranks[row], row as u32, matches),
                (Some(Measured::Rank(_)), None) => return Err(Error::internal("a route's operand has no ranks")),
                (None, None) => bucket.match_rank(0, row as u32, matches),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Router(IndexMap<Probe, Group, RandomState>);

impl Router {
    /// Adds a route for rows that have columns of some types.
    pub fn insert(&mut self, route: &Route, subscriber: Subscriber, input: &[Type], runtime: &Runtime) -> Result<()> {
        let probe = &route.probe;
        if !self.0.contains_key(probe) {
            let mut operands: Vec<_> = probe.keys.iter().map(|(operand, _)| operand.clone()).collect();
            if let Some(Measured::Rank(operand)) = &probe.measured {
                operands.push(operand.clone());
            }
            let operands = Expressions::new(&operands, input, runtime)?;
            let (buckets, has_only_points) = Default::default();
            self.0.insert(probe.clone(), Group { operands, codec: probe.codec()?, buckets, has_only_points });
        }
        add_route(&mut self.0[probe].buckets, route, subscriber);
        Ok(())
    }

    pub fn remove(&mut self, Route { probe, keys, extent }: &Route, subscriber: Subscriber) {
        let Some(Group { buckets, .. }) = self.0.get_mut(probe) else { return };
        for key in keys {
            let Some(bucket) = buckets.get_mut(key) else { continue };
            bucket.remove(extent, subscriber);
            if bucket.count == 0 {
                buckets.remove(key);
            }
        }
        if buckets.is_empty() {
            self.0.swap_remove(probe);
        }
    }

    /// Calls `follow_all`, which is to [follow](Self::follow) a route over all of the input's rows to find those that
    /// fail. That is spared if an earlier call has seen only points, and nothing else has come since.
    pub fn find_failures(&self, route: &Route, follow_all: impl FnOnce() -> Result<()>) -> Result<()> {
        let group = self.0.get(&route.probe).ok_or_else(|| Error::internal("a route is unknown"))?;
        if group.has_only_points.swap(true, Relaxed) {
            return Ok(());
        }
        follow_all().inspect_err(|_| group.has_only_points.store(false, Relaxed))
    }

    /// The matches of just one of the routes that have been added.
    pub fn follow(&self, route: &Route, subscriber: Subscriber, rows: &Delta) -> Result<Matches> {
        let group = self.0.get(&route.probe).ok_or_else(|| Error::internal("a route is unknown"))?;
        let mut buckets = Buckets::default();
        add_route(&mut buckets, route, subscriber);
        let mut matches = Matches::default();
        group.route(&route.probe, &buckets, rows, &mut matches)?;
        Ok(matches)
    }

    pub fn route(&self, rows: &Delta) -> Result<Matches> {
        let mut matches = Matches::default();
        if !rows.is_empty() {
            self.0.iter().try_for_each(|(probe, group)| group.route(probe, &group.buckets, rows, &mut matches))?;
        }
        matches.all.sort_unstable();
        Ok(matches)
    }
}
