//! Unions and differences of areas on a grid of 64 bits, which is finer than a float.

use std::cmp::Ordering;

use geo::{
    Coord, Geometry, GeometryCollection, HasDimensions, Intersects, LineString, MultiLineString, MultiPolygon, Polygon,
};
use i_overlay::core::fill_rule::FillRule;
use i_overlay::core::overlay::ShapeType;
use i_overlay::core::overlay_rule::OverlayRule;
use i_overlay::float::clip::FloatClip;
use i_overlay::float::overlay::{FloatOverlay, OverlayOptions};
use i_overlay::float::simplify::SimplifyShape;
use i_overlay::float::single::SingleFloatOverlay;
use i_overlay::float::slice::FloatSlice;
use i_overlay::i_float::adapter::FloatPointAdapter;
use i_overlay::string::clip::ClipRule;
use stardb_storage::interrupt;
use stardb_storage::space::crossings;
use stardb_types::{Error, Result};

/// So many polygons are united in one step.
const POLYGONS_AT_ONCE: usize = 16;

pub(super) type Ring = Vec<[f64; 2]>;

/// Polygons, each as its outline and then its holes.
#[derive(Default)]
pub(super) struct Area(Vec<Vec<Ring>>);

fn ring_of(line: &LineString) -> Ring {
    line.coords().map(|point| [point.x, point.y]).collect()
}

fn reserve<'a>(rings: impl Iterator<Item = &'a Ring>) {
    interrupt::check();
    let lines: MultiLineString = rings.cloned().map(LineString::from).collect();
    crossings::reserve_for_overlay(&[&lines.into()]);
}

fn rings_of<'a>(polygons: impl IntoIterator<Item = &'a Polygon>) -> Vec<Ring> {
    polygons
        .into_iter()
        .flat_map(|polygon| [polygon.exterior()].into_iter().chain(polygon.interiors()))
        .map(ring_of)
        .collect()
}

impl Area {
    /// An overlay that keeps each vertex of its outlines, unmoved: its grid is centred on 0.
    fn exactly(subject: &[Ring], clip: &[Ring], rule: OverlayRule, fill: FillRule) -> Self {
        reserve(subject.iter().chain(clip));
        let reach =
            subject.iter().chain(clip).flatten().flatten().fold(0.0, |reach, ordinate| ordinate.abs().max(reach));
        let mut options = OverlayOptions::default();
        (options.preserve_input_collinear, options.preserve_output_collinear, options.ogc) = (true, true, true);
        let adapter = FloatPointAdapter::<_, i64>::with_iter([[-reach; 2], [reach; 2]].iter());
        let overlay = FloatOverlay::new_custom(adapter, options, Default::default(), 0);
        let mut overlay =
            overlay.unsafe_add_source(subject, ShapeType::Subject).unsafe_add_source(clip, ShapeType::Clip);
        Self(overlay.overlay(rule, fill))
    }

    /// The rings of these and of the following have their insides on the same hand.
    pub fn of_polygons(first: &[Polygon], second: &[Polygon], rule: OverlayRule) -> Self {
        Self::exactly(&rings_of(first), &rings_of(second), rule, FillRule::NonZero)
    }

    /// Unites neighbours first, so that the edges within a heap of polygons drop out early.
    pub fn united(polygons: &mut [&Polygon]) -> Self {
        if polygons.len() <= POLYGONS_AT_ONCE {
            return Self::exactly(&rings_of(polygons.iter().copied()), &[], OverlayRule::Subject, FillRule::NonZero);
        }
        let start = |polygon: &&Polygon| polygon.exterior()[0];
        let rect = stardb_storage::space::Rect::around(polygons.iter().map(|polygon| start(polygon).x_y()));
        let along = |polygon: &&Polygon| {
            if rect.east - rect.west > rect.north - rect.south { start(polygon).x } else { start(polygon).y }
        };
        let middle = polygons.len() / 2;
        polygons.select_nth_unstable_by(middle, |own, other| along(own).total_cmp(&along(other)));
        let (first, second) = polygons.split_at_mut(middle);
        Self::exactly(
            &Self::united(first).0.concat(),
            &Self::united(second).0.concat(),
            OverlayRule::Union,
            FillRule::NonZero,
        )
    }

    /// The pieces that some lines cut polygons into.
    pub fn sliced(polygons: &[Polygon], lines: &[Vec<Coord>]) -> Self {
        let (rings, lines) = (
            rings_of(polygons),
            Vec::from_iter(lines.iter().map(|line| Ring::from_iter(line.iter().map(|place| [place.x, place.y])))),
        );
        reserve(rings.iter().chain(&lines));
        Self(rings.slice_by_as::<i64>(&lines, FillRule::NonZero))
    }

    /// All that some rings wind round.
    pub fn within(rings: &[Ring]) -> Self {
        reserve(rings.iter());
        Self(rings.simplify_shape_as::<i64>(FillRule::NonZero))
    }

    /// What is in any polygon of a geometry.
    pub fn of(geometry: &Geometry) -> Self {
        fn add(geometry: &Geometry, rings: &mut Vec<Ring>) {
            use geo::Orient;
            let oriented = match geometry {
                Geometry::Polygon(polygon) => polygon.orient(geo::orient::Direction::Default).into(),
                Geometry::MultiPolygon(polygons) => polygons.orient(geo::orient::Direction::Default).into(),
                Geometry::GeometryCollection(parts) => return parts.iter().for_each(|part| add(part, rings)),
                _ => return,
            };
            rings.extend(crossings::paths(&oriented).iter().map(ring_of));
        }
        let mut rings = Vec::new();
        add(geometry, &mut rings);
        Self::within(&rings)
    }

    pub fn overlay(&self, other: &Self, rule: OverlayRule) -> Self {
        reserve(self.0.iter().chain(&other.0).flatten());
        Self(self.0.overlay_as::<i64>(&other.0, rule, FillRule::NonZero))
    }

    /// A polygon if it is one, with its outline clockwise as PostGIS has it.
    pub fn into_geometry(self) -> Geometry {
        let polygon = |rings: Vec<Ring>| {
            let mut rings = rings.into_iter().map(|ring| LineString::from_iter(ring.into_iter().rev()));
            Polygon::new(rings.next().unwrap_or_else(LineString::empty), rings.collect())
        };
        let mut polygons = Vec::from_iter(self.0.into_iter().map(polygon));
        match polygons.len() {
            0 | 1 => polygons.pop().unwrap_or_else(Polygon::empty).into(),
            _ => MultiPolygon(polygons).into(),
        }
    }
}

/// What an odd number of a geometry's rings go round, and as lines the edges that bound none of that.
pub(super) fn made_valid(geometry: &Geometry) -> Result<Geometry> {
    let rings = Vec::from_iter(crossings::paths(geometry).iter().map(ring_of));
    let area = match (Area::exactly(&rings, &[], OverlayRule::Subject, FillRule::EvenOdd).into_geometry(), geometry) {
        (Geometry::Polygon(one), Geometry::MultiPolygon(_)) if !one.is_empty() => MultiPolygon(vec![one]).into(),
        (area, _) => area,
    };
    let clipped = |invert: bool| {
        rings.clip_by_as::<i64>(&rings, FillRule::EvenOdd, ClipRule { invert, boundary_included: invert })
    };
    let [inside, outside] = [false, true].map(clipped);
    let mut edges = Vec::from_iter(
        inside
            .iter()
            .chain(&outside)
            .flat_map(|path| path.array_windows())
            .map(|[from, to]| if from < to { [*from, *to] } else { [*to, *from] }),
    );
    edges.sort_by(|own, other| own.partial_cmp(other).unwrap_or(Ordering::Equal));
    edges.dedup();
    let outlines = crossings::paths(&area);
    if outside.iter().any(|path| closes_an_area(path, &outlines)) {
        return Err(Error::unsupported("ST_MakeValid of rings that run along each other round an area")
            .hint("Use ST_Buffer with a distance of 0."));
    }
    let mut lines = Vec::from_iter(edges.iter().map(|edge| LineString::from(edge.to_vec())));
    let lines: Geometry = match lines.len() {
        0 => return Ok(area),
        1 => lines.remove(0).into(),
        _ => MultiLineString(lines).into(),
    };
    Ok(if area.is_empty() { lines } else { Geometry::GeometryCollection(GeometryCollection(vec![area, lines])) })
}

/// Whether a path goes round something, alone or with one of some outlines.
fn closes_an_area(path: &Ring, outlines: &[LineString]) -> bool {
    let meetings = |outline: &LineString| {
        let mut met = Vec::from_iter(path.iter().filter(|vertex| outline.intersects(&Coord::from(**vertex))));
        met.dedup();
        met.len()
    };
    let is_loop = path.first() == path.last() && !Area::within(std::slice::from_ref(path)).0.is_empty();
    is_loop || outlines.iter().any(|outline| meetings(outline) > 1)
}
