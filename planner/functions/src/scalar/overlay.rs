//! Unions and differences of areas on a grid of 64 bits, which is finer than a float.

use std::cmp::Ordering;

use foldhash::{HashMap, HashMapExt};
use geo::{
    Coord, Geometry, GeometryCollection, HasDimensions, Intersects, Line, LineString, MultiLineString, MultiPolygon,
    Polygon,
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
use stardb_storage::space::edges::key;
use stardb_types::{Error, Result};

pub(super) type Ring = Vec<[f64; 2]>;

/// Polygons, each as its outline and then its holes.
#[derive(Default)]
pub(super) struct Area(Vec<Vec<Ring>>);

pub(super) fn ring_of(path: &[Coord]) -> Ring {
    path.iter().map(|point| [point.x, point.y]).collect()
}

fn reserve<'a>(rings: impl Iterator<Item = &'a Ring>) {
    interrupt::check();
    let lines = Vec::from_iter(rings.map(|ring| Vec::from_iter(ring.iter().copied().map(Coord::from))));
    crossings::reserve_for_overlay(&Vec::from_iter(lines.iter().map(Vec::as_slice)));
}

pub(super) fn rings_of<'a>(polygons: impl IntoIterator<Item = &'a Polygon>) -> impl Iterator<Item = &'a [Coord]> {
    let rings = polygons.into_iter().flat_map(|polygon| [polygon.exterior()].into_iter().chain(polygon.interiors()));
    rings.map(|ring| &ring.0[..])
}

pub(super) fn without_repeats(path: &[Coord]) -> Vec<Coord> {
    let mut path = path.to_vec();
    path.dedup();
    path
}

/// Twice the area of a ring, which is positive if it runs counterclockwise.
pub(super) fn twice_area(ring: &[Coord]) -> f64 {
    ring.array_windows().map(|[from, to]| Line::new(*from - ring[0], *to - ring[0]).determinant()).sum()
}

/// As in PostGIS, starts each ring at its vertex that is first among some given ones, and sorts the polygons by that.
pub(super) fn in_order<'a>(mut polygons: Vec<Polygon>, given: impl Iterator<Item = &'a Coord>) -> Vec<Polygon> {
    let mut ranks = HashMap::with_capacity(rings_of(&polygons).map(<[Coord]>::len).sum::<usize>() * 2);
    for (rank, vertex) in given.enumerate() {
        ranks.entry(key(*vertex)).or_insert(rank);
    }
    let rank = |vertex: &Coord| ranks.get(&key(*vertex)).copied().unwrap_or(usize::MAX);
    // A polygon closes its rings again.
    let turn = |ring: &mut LineString| {
        ring.0.pop();
        let first = (0..ring.0.len()).min_by_key(|position| rank(&ring[*position]));
        ring.0.rotate_left(first.unwrap_or(0));
    };
    for polygon in &mut polygons {
        polygon.exterior_mut(turn);
        polygon.interiors_mut(|holes| holes.iter_mut().for_each(turn));
    }
    polygons.sort_by_cached_key(|polygon| rank(&polygon.exterior()[0]));
    polygons
}

/// A polygon if there is one or none.
pub(super) fn geometry_of(mut polygons: Vec<Polygon>) -> Geometry {
    match polygons.len() {
        0 | 1 => polygons.pop().unwrap_or_else(Polygon::empty).into(),
        _ => MultiPolygon(polygons).into(),
    }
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
        let [first, second] = [first, second].map(|polygons| Vec::from_iter(rings_of(polygons).map(ring_of)));
        Self::exactly(&first, &second, rule, FillRule::NonZero)
    }

    /// The pieces that some lines cut polygons into.
    pub fn sliced(polygons: &[Polygon], lines: &[Vec<Coord>]) -> Self {
        let rings = Vec::from_iter(rings_of(polygons).map(ring_of));
        let lines = Vec::from_iter(lines.iter().map(|line| ring_of(line)));
        reserve(rings.iter().chain(&lines));
        Self(rings.slice_by_as::<i64>(&lines, FillRule::NonZero))
    }

    /// What some rings wind round more often clockwise than the other way.
    pub fn right_of(rings: &[Vec<Coord>]) -> Self {
        let rings = Vec::from_iter(rings.iter().map(|ring| ring_of(ring)));
        Self::exactly(&rings, &[], OverlayRule::Subject, FillRule::Negative)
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
            rings.extend(crossings::paths(&oriented).into_iter().map(ring_of));
        }
        let mut rings = Vec::new();
        add(geometry, &mut rings);
        Self::within(&rings)
    }

    pub fn overlay(&self, other: &Self, rule: OverlayRule) -> Self {
        reserve(self.0.iter().chain(&other.0).flatten());
        Self(self.0.overlay_as::<i64>(&other.0, rule, FillRule::NonZero))
    }

    /// Their outlines run clockwise, as PostGIS has them.
    pub fn into_polygons(self) -> Vec<Polygon> {
        let polygon = |rings: Vec<Ring>| {
            let mut rings = rings.into_iter().map(|ring| LineString::from_iter(ring.into_iter().rev()));
            Some(Polygon::new(rings.next()?, rings.collect()))
        };
        self.0.into_iter().filter_map(polygon).collect()
    }

    pub fn into_geometry(self) -> Geometry {
        geometry_of(self.into_polygons())
    }
}

/// What an odd number of a geometry's rings go round, and as lines the edges that bound none of that.
pub(super) fn made_valid(geometry: &Geometry) -> Result<Geometry> {
    let rings = Vec::from_iter(crossings::paths(geometry).into_iter().map(ring_of));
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
    let outlines = Vec::from_iter(crossings::paths(&area).into_iter().map(|ring| LineString(ring.to_vec())));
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
