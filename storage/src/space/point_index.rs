//! An R-tree over points, which finds the few that are nearest to each of many others.

use geo::Coord;
use rstar::RTree;
use rstar::primitives::GeomWithData;

use super::geodesy::Vector;

pub struct PointIndex {
    tree: RTree<GeomWithData<[f64; 3], u32>>,
    is_on_globe: bool,
}

fn place(x: f64, y: f64, is_on_globe: bool) -> [f64; 3] {
    if is_on_globe { Vector::of(Coord { x, y }).0 } else { [x, y, 0.0] }
}

impl PointIndex {
    /// Takes each point's row, x and y. `None` if a distance could overflow.
    pub fn new(points: impl Iterator<Item = (u32, f64, f64)>, is_on_globe: bool) -> Option<Self> {
        let entry = |(row, x, y)| Self::takes(x, y).then(|| GeomWithData::new(place(x, y, is_on_globe), row));
        Some(Self { tree: RTree::bulk_load(points.map(entry).collect::<Option<_>>()?), is_on_globe })
    }

    pub fn takes(x: f64, y: f64) -> bool {
        x.abs() < 1e100 && y.abs() < 1e100
    }

    /// Rows among which are the `count` nearest, also after rounding, and on the spheroid as on the sphere.
    pub fn candidates(&self, x: f64, y: f64, count: usize) -> impl Iterator<Item = u32> {
        let slack = if self.is_on_globe { 1.025 } else { 1.0 + 1e-9 };
        let mut reach = f64::INFINITY;
        let nearest = self.tree.nearest_neighbor_iter_with_distance_2(place(x, y, self.is_on_globe));
        nearest.zip(1..).map_while(move |((point, squared), place)| {
            if place == count {
                reach = squared * slack + 1e-24;
            }
            (squared <= reach).then_some(point.data)
        })
    }
}
