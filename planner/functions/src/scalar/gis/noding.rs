//! Takes geometries apart by dimension, and cuts their lines wherever they meet.

use std::cell::{Cell, OnceCell};

use foldhash::{HashMap, HashSet};
use geo::indexed::IntervalTreeMultiPolygon;
use geo::line_intersection::LineIntersection;
use geo::{Contains, Coord, Geometry, Intersects, LineString, MultiPolygon, Polygon};
use i_overlay::core::overlay_rule::OverlayRule;
use stardb_storage::space::crossings::each_path;
use stardb_storage::space::edges::{Edge, Edges, Key, key, places};

use crate::scalar::overlay::{rings_of, twice_area, without_repeats};

/// After so many places an area gets an index.
const UNINDEXED_PLACES: usize = 16;

/// A geometry by dimension, without repeated vertices. Its polygons have their insides to the right of their rings.
#[derive(Default)]
pub(super) struct Parts {
    pub points: Vec<Coord>,
    pub lines: Vec<Vec<Coord>>,
    pub polygons: Vec<Polygon>,
    /// The numbers of the rings that were given the other way round.
    pub were_turned: HashSet<usize>,
}

impl Parts {
    pub fn of(geometry: &Geometry) -> Self {
        let mut parts = Self::default();
        parts.add(geometry, &mut 0);
        parts
    }

    fn add(&mut self, geometry: &Geometry, rings: &mut usize) {
        let polygons = match geometry {
            Geometry::GeometryCollection(parts) => return parts.iter().for_each(|part| self.add(part, rings)),
            Geometry::Polygon(one) => std::slice::from_ref(one),
            Geometry::MultiPolygon(many) => &many.0,
            _ => {
                return each_path(geometry, &mut |path| match without_repeats(path) {
                    path if path.len() < 2 => self.points.extend(path),
                    path => self.lines.push(path),
                });
            }
        };
        for polygon in polygons.iter().filter(|polygon| !polygon.exterior().0.is_empty()) {
            let mut oriented = rings_of([polygon]).enumerate().map(|(place, ring)| {
                let mut ring = without_repeats(ring);
                if (twice_area(&ring) <= 0.0) != (place == 0) {
                    ring.reverse();
                    self.were_turned.insert(*rings);
                }
                *rings += 1;
                LineString(ring)
            });
            let outline = oriented.next().unwrap_or_else(LineString::empty);
            let polygon = Polygon::new(outline, oriented.collect());
            self.polygons.push(polygon);
        }
    }

    /// The vertices of the rings, each ring's from its second on.
    pub fn after_starts(&self) -> impl Iterator<Item = &Coord> {
        rings_of(&self.polygons).flat_map(|ring| ring.iter().skip(1))
    }
}

/// Answers whether a place is on a geometry.
pub(super) struct Cover<'a> {
    pub parts: &'a Parts,
    rings: OnceCell<Edges<'a>>,
    lines: OnceCell<Edges<'a>>,
    points: HashSet<Key>,
    insides: OnceCell<IntervalTreeMultiPolygon<f64>>,
    asked: Cell<usize>,
}

impl<'a> Cover<'a> {
    pub fn new(parts: &'a Parts) -> Self {
        let points = parts.points.iter().copied().map(key).collect();
        Self {
            parts,
            points,
            rings: OnceCell::new(),
            lines: OnceCell::new(),
            insides: OnceCell::new(),
            asked: 0.into(),
        }
    }

    pub fn rings(&self) -> &Edges<'a> {
        self.rings.get_or_init(|| Edges::new(rings_of(&self.parts.polygons).collect()))
    }

    pub fn lines(&self) -> &Edges<'a> {
        self.lines.get_or_init(|| Edges::new(self.parts.lines.iter().map(Vec::as_slice).collect()))
    }

    pub fn area_has(&self, place: Coord) -> bool {
        let polygons = &self.parts.polygons;
        if polygons.is_empty() || self.asked.replace(self.asked.get() + 1) < UNINDEXED_PLACES {
            return polygons.iter().any(|polygon| polygon.intersects(&place));
        }
        self.insides.get_or_init(|| IntervalTreeMultiPolygon::new(&MultiPolygon(polygons.clone()))).contains(&place)
            || self.rings().has(place)
    }

    pub fn has(&self, place: Coord) -> bool {
        self.points.contains(&key(place)) || self.area_has(place) || self.lines().has(place)
    }
}

/// Where the edges of one index are cut: the path, the edge and the place.
pub(super) type Cuts = Vec<(usize, usize, Coord)>;

pub(super) fn cut(cuts: &mut Cuts, edge: &Edge, meeting: LineIntersection<f64>) {
    cuts.extend(places(meeting).map(|place| (edge.path, edge.position, place)));
}

/// Some paths in pieces from cut to cut.
pub(super) fn pieces(paths: &[&[Coord]], mut cuts: Cuts) -> Vec<Vec<Coord>> {
    let along = |(path, position, place): &(usize, usize, Coord)| {
        let offset = *place - paths[*path][*position];
        offset.x.abs() + offset.y.abs()
    };
    cuts.sort_by(|own, other| {
        (own.0, own.1).cmp(&(other.0, other.1)).then_with(|| along(own).total_cmp(&along(other)))
    });
    let mut cuts = cuts.into_iter().peekable();
    let mut pieces = Vec::new();
    for (number, path) in paths.iter().enumerate() {
        let mut piece = vec![path[0]];
        for (position, end) in path[1..].iter().enumerate() {
            while let Some((.., place)) = cuts.next_if(|cut| (cut.0, cut.1) == (number, position)) {
                piece.extend((piece.last() != Some(&place)).then_some(place));
                if piece.len() > 1 {
                    pieces.push(std::mem::replace(&mut piece, vec![place]));
                }
            }
            piece.extend((piece.last() != Some(end)).then_some(*end));
        }
        pieces.extend(Some(piece).filter(|piece| piece.len() > 1));
    }
    pieces
}

/// The same for an edge in either direction.
fn edge_key(from: Coord, to: Coord) -> [Key; 2] {
    [key(from).min(key(to)), key(from).max(key(to))]
}

/// The lines of two geometries in pieces that meet only at their ends, and the places where the two only touch.
pub(super) struct Network {
    /// The pieces of each geometry's lines.
    lines: [Vec<Vec<Coord>>; 2],
    /// The edges that each geometry's rings share with a line.
    on_rings: [HashSet<[Key; 2]>; 2],
    pub meetings: Vec<Coord>,
}

impl Network {
    pub fn new(covers: &[Cover; 2]) -> Self {
        let mut cuts = [Cuts::new(), Cuts::new()];
        let mut meetings = Vec::new();
        let mut shared = [Cuts::new(), Cuts::new()];
        for (own, other) in [(0, 0), (1, 1), (0, 1)] {
            covers[own].lines().meetings(covers[other].lines(), |first, second, meeting| {
                cut(&mut cuts[own], first, meeting);
                cut(&mut cuts[other], second, meeting);
                meetings.extend(places(meeting).filter(|_| own != other));
            });
        }
        for (own, other) in
            [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().filter(|(own, _)| !covers[*own].parts.lines.is_empty())
        {
            covers[own].lines().meetings(covers[other].rings(), |line, ring, meeting| {
                cut(&mut cuts[own], line, meeting);
                cut(&mut shared[other], ring, meeting);
                meetings.extend(places(meeting).filter(|_| own != other));
            });
        }
        let on_rings = [0, 1].map(|side| match std::mem::take(&mut shared[side]) {
            cuts if cuts.is_empty() => HashSet::default(),
            cuts => {
                let pieces = pieces(&covers[side].rings().paths, cuts).into_iter().filter(|piece| piece.len() == 2);
                pieces.map(|piece| edge_key(piece[0], piece[1])).collect()
            }
        });
        Self {
            lines: [0, 1].map(|side| pieces(&covers[side].lines().paths, std::mem::take(&mut cuts[side]))),
            on_rings,
            meetings,
        }
    }

    /// The pieces that a rule keeps, each once, without those that an area of the result covers.
    pub fn kept(self, covers: &[Cover; 2], rule: OverlayRule) -> Vec<Vec<Coord>> {
        let first_edge = |piece: &[Coord]| edge_key(piece[0], piece[1]);
        let edges =
            self.lines.each_ref().map(|pieces| HashSet::from_iter(pieces.iter().map(|piece| first_edge(piece))));
        let mut seen = HashSet::default();
        let is_kept = |piece: &Vec<Coord>| {
            let edge = first_edge(piece);
            let middle = if piece.len() > 2 { piece[piece.len() / 2] } else { (piece[0] + piece[1]) / 2.0 };
            let in_area = [0, 1].map(|side| self.on_rings[side].contains(&edge) || covers[side].area_has(middle));
            let on = [0, 1].map(|side| in_area[side] || edges[side].contains(&edge));
            let is_kept = match rule {
                OverlayRule::Intersect => on == [true; 2] && in_area != [true; 2],
                OverlayRule::Difference => !on[1] && !in_area[0],
                OverlayRule::Xor => on[0] != on[1] && in_area == [false; 2],
                _ => in_area == [false; 2],
            };
            is_kept && seen.insert(edge)
        };
        self.lines.into_iter().flatten().filter(is_kept).collect()
    }
}

/// Gives the rings of some polygons a vertex wherever a line of two geometries meets them.
pub(super) fn add_nodes(polygons: &mut [Polygon], covers: &[Cover; 2]) {
    if covers.iter().all(|cover| cover.parts.lines.is_empty()) {
        return;
    }
    let (rings, mut cuts) = (Edges::new(rings_of(&*polygons).collect()), HashMap::<usize, Cuts>::default());
    for cover in covers {
        // In this order a crossing is rounded as it is for the line.
        cover.lines().meetings(&rings, |_, edge, meeting| {
            cut(cuts.entry(edge.path).or_default(), &Edge { path: 0, ..*edge }, meeting);
        });
    }
    let mut number = 0;
    let mut add = |ring: &mut LineString| {
        if let Some(cuts) = cuts.remove(&number) {
            ring.0 = without_repeats(&pieces(&[&ring.0], cuts).concat());
        }
        number += 1;
    };
    for polygon in polygons {
        polygon.exterior_mut(&mut add);
        polygon.interiors_mut(|holes| holes.iter_mut().for_each(&mut add));
    }
}
