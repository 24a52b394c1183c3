//! An R-tree over a column of shapes, which finds the shapes that cover each of many points.
//!
//! A scan delivers points in Z-order, so neighbours in a batch are neighbours on the ground. The
//! tree is asked once for a run of them, and a run is halved while it meets many shapes.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use arrow::array::{Array, LargeBinaryArray};
use geo::CoordsIter;
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};

use super::{Circle, Overlap, Predicate, Rect, Region, Shape, WGS84, on_globe, read_point};
use crate::Result;

const RUN: usize = 64;
const MAX_CANDIDATES: usize = 4;

#[derive(Debug)]
pub struct ShapeIndex {
    shapes: LargeBinaryArray,
    predicate: Predicate,
    srids: BTreeSet<i32>,
    /// Whether a region may reach round the globe to coordinates outside its own bounds.
    wraps: bool,
    tree: RTree<GeomWithData<Rectangle<[f64; 2]>, u32>>,
    /// Prepared on first use, since most shapes of a large table may meet no point.
    regions: Vec<OnceLock<Box<Region>>>,
}

#[derive(Clone, Copy)]
struct Probe {
    row: u32,
    x: f64,
    y: f64,
}

impl ShapeIndex {
    pub fn new(shapes: LargeBinaryArray, predicate: Predicate) -> Result<Self> {
        let mut entries = Vec::new();
        let mut srids = BTreeSet::new();
        let mut wraps = matches!(predicate, Predicate::WithinMetres(_));
        for (row, value) in (0..).zip(&shapes) {
            let Some(value) = value else { continue };
            let (bounds, srid) = Region::bounds_and_srid(value, predicate)?;
            srids.insert(srid);
            wraps |= Circle::from_bytes(value).is_some();
            if !bounds.is_empty() {
                entries.push(GeomWithData::new(envelope(&bounds).into(), row));
            }
        }
        Ok(Self {
            regions: (0..shapes.len()).map(|_| OnceLock::new()).collect(),
            tree: RTree::bulk_load(entries),
            shapes,
            predicate,
            srids,
            wraps,
        })
    }

    pub fn shapes(&self) -> &LargeBinaryArray {
        &self.shapes
    }

    pub fn predicate(&self) -> Predicate {
        self.predicate
    }

    /// A rectangle round all the shapes.
    pub(crate) fn bounds(&self) -> Rect {
        let corners = self.tree.iter().flat_map(|entry| [entry.geom().lower(), entry.geom().upper()]);
        Rect::around(corners.map(|[x, y]| (x, y)))
    }

    pub(crate) fn region(&self, shape: u32) -> Result<&Region> {
        let slot = &self.regions[shape as usize];
        match slot.get() {
            Some(region) => Ok(region),
            None => {
                let region = Region::new(self.shapes.value(shape as usize), self.predicate)?;
                Ok(slot.get_or_init(|| Box::new(region)))
            }
        }
    }

    /// Calls `found(location's row, shape's row)` for each pair that the predicate holds for.
    pub fn join(&self, locations: &LargeBinaryArray, mut found: impl FnMut(u32, u32)) -> Result<()> {
        let mut probes = Vec::with_capacity(locations.len());
        for (row, value) in (0..).zip(locations) {
            let Some(value) = value else { continue };
            match read_point(value) {
                Some((x, y)) if on_globe(x, y) => probes.push(Probe { row, x, y }),
                _ => {
                    for shape in self.candidates_for(value)? {
                        if self.region(shape)?.covers_value(value)? {
                            found(row, shape);
                        }
                    }
                }
            }
        }
        if !probes.is_empty() {
            self.check_srid(WGS84)?;
        }
        let mut candidates = Vec::new();
        probes.chunks(RUN).try_for_each(|run| self.join_run(run, &mut candidates, &mut found))
    }

    pub(crate) fn check_srid(&self, srid: i32) -> Result<()> {
        self.srids.iter().try_for_each(|own| Shape::check_srids(*own, srid))
    }

    /// The shapes that may match a value that is not a point on the globe.
    pub(crate) fn candidates_for(&self, value: &[u8]) -> Result<Vec<u32>> {
        let shape = Shape::decode_without_empty_parts(value)?;
        self.check_srid(shape.effective_srid())?;
        let rect = Rect::around(shape.geometry.coords_iter().map(|point| point.x_y()));
        Ok(match rect.is_empty() {
            true => Vec::new(),
            false => self.meeting(if self.wraps { &Rect::EVERYWHERE } else { &rect }).collect(),
        })
    }

    pub(crate) fn meeting(&self, rect: &Rect) -> impl Iterator<Item = u32> {
        self.tree.locate_in_envelope_intersecting(envelope(rect)).map(|entry| entry.data)
    }

    fn join_run(&self, run: &[Probe], candidates: &mut Vec<u32>, found: &mut impl FnMut(u32, u32)) -> Result<()> {
        let rect = Rect::around(run.iter().map(|probe| (probe.x, probe.y)));
        let limit = if run.len() > 1 { MAX_CANDIDATES + run.len() / 8 } else { usize::MAX - 1 };
        candidates.clear();
        candidates.extend(self.meeting(&rect).take(limit + 1));
        if candidates.len() > limit {
            let (first, second) = run.split_at(run.len() / 2);
            self.join_run(first, candidates, found)?;
            return self.join_run(second, candidates, found);
        }
        for &shape in candidates.iter() {
            crate::interrupt::tick();
            let region = self.region(shape)?;
            match region.overlap(&rect) {
                Overlap::Outside => {}
                Overlap::Inside => run.iter().for_each(|probe| found(probe.row, shape)),
                Overlap::Border => {
                    run.iter().filter(|probe| region.covers(probe.x, probe.y)).for_each(|probe| found(probe.row, shape))
                }
            }
        }
        Ok(())
    }
}

/// The rectangle for the tree, whose arithmetic needs sizes that do not overflow.
fn envelope(rect: &Rect) -> AABB<[f64; 2]> {
    let clamped = |corner: [f64; 2]| corner.map(|value| value.clamp(-1e12, 1e12));
    AABB::from_corners(clamped([rect.west, rect.south]), clamped([rect.east, rect.north]))
}
