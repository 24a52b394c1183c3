//! Clusters of geometries.
//!
//! ST_ClusterDBSCAN and ST_ClusterKMeans number the cluster of each row of a window's partition. The others collect them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int32Type};
use datafusion::common::Result as DataFusionResult;
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{PartitionEvaluator, Signature, Volatility, WindowUDF, WindowUDFImpl};
use geo::{Centroid, Distance, Euclidean, Geometry};
use indexmap::IndexMap;
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};
use stardb_storage::space::{Rect, Shape};
use stardb_storage::{ShapeKind, Type, interrupt};
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::figure::{Figure, Vertex};
use super::values::{check_finite, decode};
use crate::function::{Args, FunctionRegistry};
use crate::scalar::postgis::bounds;

const MAX_ROUNDS: usize = 1000;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("st_clusterintersecting", "geometry[] -> geometry[]", collections);
    functions.add("st_clusterwithin", "geometry[], float8 -> geometry[]", collections);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Clustering {
    Dbscan,
    KMeans,
}

impl Clustering {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Dbscan, Self::KMeans].into_iter().find(|clustering| clustering.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Dbscan => "st_clusterdbscan",
            Self::KMeans => "st_clusterkmeans",
        }
    }

    pub fn parameters(self) -> &'static [(&'static str, Type)] {
        match self {
            Self::Dbscan => &[("geom", Type::GEOMETRY), ("eps", Type::Float8), ("minpoints", Type::Int4)],
            Self::KMeans => &[("geom", Type::GEOMETRY), ("k", Type::Int4)],
        }
    }

    pub fn function(self) -> Arc<WindowUDF> {
        Arc::new(WindowUDF::new_from_impl(Function(self, Signature::variadic_any(Volatility::Immutable))))
    }

    /// The settings are those of the partition's first row.
    fn clusters(self, columns: &[ArrayRef]) -> Result<Vec<Option<i32>>> {
        let shapes = columns[0].as_binary::<i64>();
        let count = columns[columns.len() - 1].as_primitive::<Int32Type>().iter().next().flatten();
        let members = members(shapes.iter())?;
        let mut clusters = vec![None; shapes.len()];
        match self {
            Self::Dbscan => match (columns[1].as_primitive::<Float64Type>().iter().next().flatten(), count) {
                (Some(reach @ 0.0..), Some(least @ 0..)) => dbscan(&members, reach, least as usize, &mut clusters),
                _ => bail!(InvalidParameterValue, "eps and minpoints must not be null or negative"),
            },
            Self::KMeans => match count {
                Some(count @ 1..) if count as usize > shapes.len() => {
                    bail!(InvalidParameterValue, "{count} clusters need at least as many rows")
                }
                Some(count @ 1..) => k_means(&members, count as usize, &mut clusters)?,
                _ => {}
            },
        }
        Ok(clusters)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function(Clustering, Signature);

impl WindowUDFImpl for Function {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn partition_evaluator(&self, _: PartitionEvaluatorArgs) -> DataFusionResult<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(self.0))
    }

    fn field(&self, arguments: WindowUDFFieldArgs) -> DataFusionResult<FieldRef> {
        Ok(Field::new(arguments.name(), DataType::Int32, true).into())
    }
}

impl PartitionEvaluator for Clustering {
    fn evaluate_all(&mut self, columns: &[ArrayRef], rows: usize) -> DataFusionResult<ArrayRef> {
        Ok(Arc::new(Int32Array::from(if rows == 0 { Vec::new() } else { self.clusters(columns)? })))
    }
}

/// A row whose geometry is not empty.
struct Member {
    row: usize,
    shape: Shape,
    rect: Rect,
}

fn members<'a>(shapes: impl Iterator<Item = Option<&'a [u8]>>) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    for (row, shape) in shapes.enumerate() {
        let Some(shape) = shape.map(Shape::decode).transpose()? else { continue };
        if let Some(rect) = bounds(&shape.geometry) {
            check_finite(&shape.geometry)?;
            members.push(Member { row, shape, rect });
        }
    }
    Ok(members)
}

/// A collection for each set of geometries that a chain of near ones joins. An empty geometry is alone.
fn collections(args: &Args) -> Result<Value<'static>> {
    let shapes = Vec::from_iter(args[0].elements().iter().filter(|shape| !shape.is_null()).map(Value::bytes));
    let reach @ 0.0.. = args.get(1).map_or(0.0, Value::float) else {
        bail!(InvalidParameterValue, "the distance must not be negative");
    };
    let Some(first) = shapes.first() else { return Ok(Value::Null) };
    let frame = decode(first)?.1;
    let mut clusters = vec![None; shapes.len()];
    dbscan(&members(shapes.iter().copied().map(Some))?, reach, 0, &mut clusters);
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for (row, (shape, cluster)) in shapes.iter().zip(clusters).enumerate() {
        let (figure, own) = decode(shape)?;
        Shape::check_srids(frame.effective_srid(), own.effective_srid())?;
        if own.dimensions != frame.dimensions {
            bail!(InvalidParameterValue, "the geometries of a cluster must have the same dimensions");
        }
        groups.entry(cluster.ok_or(row)).or_default().push(figure);
    }
    Ok(groups.into_values().map(|parts| frame.value(&Figure::Many(ShapeKind::GeometryCollection, parts))).collect())
}

/// A member with enough others within reach is a core. Cores within reach share a cluster, and any other member joins
/// the first cluster that reaches it.
fn dbscan(members: &[Member], reach: f64, least: usize, clusters: &mut [Option<i32>]) {
    let envelope =
        |rect: &Rect, by: f64| AABB::from_corners([rect.west - by, rect.south - by], [rect.east + by, rect.north + by]);
    let entries = members.iter().enumerate();
    let entries = entries
        .map(|(position, member)| GeomWithData::new(Rectangle::from_aabb(envelope(&member.rect, 0.0)), position));
    let all = RTree::bulk_load(entries.collect());
    let mut unclustered = all.clone();
    let is_near = |own: &Member, other: &Member| match (&own.shape.geometry, &other.shape.geometry) {
        (Geometry::Point(own), Geometry::Point(other)) => Vertex::from(own.0).distance(&other.0.into()) <= reach,
        (own, other) => Euclidean.distance(own, other) <= reach,
    };
    let is_core = |own: &Member| {
        interrupt::tick();
        let near = all.locate_in_envelope_intersecting(envelope(&own.rect, reach));
        near.filter(|other| is_near(own, &members[other.data])).take(least).count() == least
    };
    let mut count = 0;
    for seed in members {
        if clusters[seed.row].is_some() || !is_core(seed) {
            continue;
        }
        let mut cores = vec![seed];
        while let Some(core) = cores.pop() {
            let near = unclustered.locate_in_envelope_intersecting(envelope(&core.rect, reach));
            for entry in Vec::from_iter(near.filter(|other| is_near(core, &members[other.data])).copied()) {
                unclustered.remove(&entry);
                let member = &members[entry.data];
                clusters[member.row] = Some(count);
                cores.extend(is_core(member).then_some(member));
            }
        }
        count += 1;
    }
}

/// A point with its M as its weight, or else the centroid.
fn weighted_place(member: &Member) -> Result<Vertex> {
    let centre = member.shape.geometry.centroid().map(|centre| Vertex::from(centre.0)).unwrap_or_default();
    Ok(match decode(&member.shape.encode())? {
        (Figure::Point(Some(point)), frame) if frame.dimensions.has_m => point,
        (figure, _) => {
            Vertex { z: figure.extent().map_or(0.0, |[low, high]| low.z.midpoint(high.z)), m: 1.0, ..centre }
        }
    })
}

fn squared(own: &Vertex, other: &Vertex) -> f64 {
    own.distance_squared(other) + (own.z - other.z).powi(2)
}

/// As in PostGIS: two places that are far apart, and then each time the place that is farthest from all chosen.
fn first_centres(places: &[Vertex], count: usize) -> Vec<Vertex> {
    let (mut pair, mut farthest) = ([places[0]; 2], -1.0);
    for place in places.iter().skip(1).filter(|_| count > 1) {
        let distances = pair.map(|own| squared(place, &own));
        if distances[0].max(distances[1]) > farthest {
            farthest = distances[0].max(distances[1]);
            pair[usize::from(distances[0] > distances[1])] = *place;
        }
    }
    let mut centres = pair[..count.min(2)].to_vec();
    let mut distances = Vec::from_iter(places.iter().map(|place| squared(place, &centres[0])));
    while centres.len() < count {
        interrupt::check();
        let mut best = (f64::MIN, places[0]);
        for (distance, place) in distances.iter_mut().zip(places) {
            *distance = distance.min(squared(place, &centres[centres.len() - 1]));
            best = if *distance > best.0 { (*distance, *place) } else { best };
        }
        centres.push(best.1);
    }
    centres
}

/// Lloyd's method. An empty geometry is in cluster -1.
fn k_means(members: &[Member], count: usize, clusters: &mut [Option<i32>]) -> Result<()> {
    clusters.fill(Some(-1));
    let places = members.iter().map(weighted_place).collect::<Result<Vec<_>>>()?;
    if places.is_empty() {
        return Ok(());
    }
    let mut centres = first_centres(&places, count.min(places.len()));
    for _ in 0..MAX_ROUNDS {
        let mut sums = vec![[0.0; 4]; centres.len()];
        let mut has_moved = false;
        for (Member { row, .. }, place) in members.iter().zip(&places) {
            interrupt::tick();
            let distances = centres.iter().map(|centre| squared(place, centre)).enumerate();
            let nearest = distances.fold((0, f64::INFINITY), |best, next| if next.1 < best.1 { next } else { best }).0;
            has_moved |= clusters[*row].replace(nearest as i32) != Some(nearest as i32);
            sums[nearest]
                .iter_mut()
                .zip([place.x, place.y, place.z, 1.0])
                .for_each(|(sum, part)| *sum += part * place.m);
        }
        if !has_moved {
            break;
        }
        for (centre, sum) in centres.iter_mut().zip(sums).filter(|(_, sum)| sum[3] != 0.0) {
            *centre = Vertex::of(sum.map(|part| part / sum[3]));
        }
    }
    Ok(())
}
