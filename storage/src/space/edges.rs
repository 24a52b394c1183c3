//! An index of the edges of some paths, which finds where they meet.

use geo::line_intersection::{LineIntersection, line_intersection};
use geo::{Coord, Intersects, Line};
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};

use super::Rect;
use crate::interrupt;

/// So many edges in a row share an entry.
const RUN_EDGES: usize = 12;
/// About what an overlay keeps for a meeting.
pub(super) const MEETING_BYTES: usize = 400;

/// Equal for equal places.
pub type Key = [u64; 2];

pub fn key(place: Coord) -> Key {
    [(place.x + 0.0).to_bits(), (place.y + 0.0).to_bits()]
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub path: usize,
    pub position: usize,
    pub line: Line,
}

/// The box of a run, with its path and its first position.
type Run = GeomWithData<Rectangle<[f64; 2]>, (usize, usize)>;

pub struct Edges<'a> {
    pub paths: Vec<&'a [Coord]>,
    runs: RTree<Run>,
}

fn box_of(places: &[Coord]) -> AABB<[f64; 2]> {
    let Rect { west, south, east, north } = Rect::around(places.iter().map(Coord::x_y));
    AABB::from_corners([west, south], [east, north])
}

fn are_apart(own: &Line, other: &Line) -> bool {
    let apart =
        |a: f64, b: f64, c: f64, d: f64| (a < c && a < d && b < c && b < d) || (a > c && a > d && b > c && b > d);
    apart(own.start.x, own.end.x, other.start.x, other.end.x)
        || apart(own.start.y, own.end.y, other.start.y, other.end.y)
}

impl<'a> Edges<'a> {
    /// The coordinates must be finite.
    pub fn new(paths: Vec<&'a [Coord]>) -> Self {
        let mut runs = Vec::new();
        for (number, path) in paths.iter().enumerate() {
            for first in (0..path.len().saturating_sub(1)).step_by(RUN_EDGES) {
                let places = &path[first..path.len().min(first + RUN_EDGES + 1)];
                runs.push(Run::new(Rectangle::from_aabb(box_of(places)), (number, first)));
            }
        }
        Self { paths, runs: RTree::bulk_load(runs) }
    }

    fn edges_of(&self, run: &Run) -> impl Iterator<Item = Edge> + use<'a> {
        let (path, first) = run.data;
        let lines = self.paths[path][first..].array_windows().take(RUN_EDGES);
        lines.zip(first..).map(move |([from, to], position)| Edge { path, position, line: Line::new(*from, *to) })
    }

    /// At least the edges that reach into the box round some places.
    pub fn near(&self, places: &[Coord]) -> impl Iterator<Item = Edge> {
        self.runs.locate_in_envelope_intersecting(box_of(places)).flat_map(|run| self.edges_of(run))
    }

    pub fn has(&self, place: Coord) -> bool {
        self.runs
            .locate_all_at_point([place.x, place.y])
            .flat_map(|run| self.edges_of(run))
            .any(|edge| edge.line.intersects(&place))
    }

    /// Tells of each pair of edges that meet. Among the edges of one index it tells of a pair once, and not of
    /// neighbours that only share their vertex.
    pub fn meetings(&self, other: &Self, mut tell: impl FnMut(&Edge, &Edge, LineIntersection<f64>)) {
        self.all_meetings(other, |own, other, meeting| {
            tell(own, other, meeting);
            true
        });
    }

    /// Whether all [meetings](Self::meetings) pass a test. It stops at the first that fails.
    pub fn all_meetings(
        &self,
        other: &Self,
        mut holds: impl FnMut(&Edge, &Edge, LineIntersection<f64>) -> bool,
    ) -> bool {
        let is_same = std::ptr::eq(self, other);
        let mut count = 0;
        for (own_run, other_run) in self.runs.intersection_candidates_with_other_tree(&other.runs) {
            interrupt::tick();
            if is_same && (own_run.data > other_run.data || self.only_advances(own_run, other_run)) {
                continue;
            }
            let reach = Line::new(other_run.geom().lower(), other_run.geom().upper());
            for own in self.edges_of(own_run).filter(|own| !are_apart(&own.line, &reach)) {
                for edge in other.edges_of(other_run).filter(|edge| !are_apart(&own.line, &edge.line)) {
                    if is_same && own.path == edge.path {
                        let (a, b) = (own.line.delta(), edge.line.delta());
                        let turns_back = a.x * b.y == a.y * b.x && a.x * b.x + a.y * b.y < 0.0;
                        if edge.position <= own.position || edge.position == own.position + 1 && !turns_back {
                            continue;
                        }
                    }
                    if let Some(meeting) = line_intersection(own.line, edge.line) {
                        count += 1;
                        if count % 4096 == 0 {
                            interrupt::reserve(count * MEETING_BYTES);
                        }
                        if !holds(&own, &edge, meeting) {
                            return false;
                        }
                    }
                }
            }
        }
        true
    }

    /// Whether a run, and another that is itself or the next, go one way along an axis, so that their edges cannot meet.
    fn only_advances(&self, own: &Run, other: &Run) -> bool {
        let ((path, first), (other_path, later)) = (own.data, other.data);
        if path != other_path || later > first + RUN_EDGES {
            return false;
        }
        let places = &self.paths[path][first..self.paths[path].len().min(later + RUN_EDGES + 1)];
        let ways = |[from, to]: &[Coord; 2]| {
            u8::from(from.x < to.x)
                | u8::from(from.x > to.x) << 1
                | u8::from(from.y < to.y) << 2
                | u8::from(from.y > to.y) << 3
        };
        places.array_windows().fold(u8::MAX, |shared, edge| shared & ways(edge)) != 0
    }

    /// Whether the paths are rings that meet neither themselves nor each other.
    pub fn are_separate_rings(&self) -> bool {
        let closes = |own: &Edge, other: &Edge, meeting| {
            (own.path, own.position, other.position + 2) == (other.path, 0, self.paths[own.path].len())
                && matches!(meeting, LineIntersection::SinglePoint { .. })
        };
        self.paths.iter().all(|ring| ring.len() > 3) && self.all_meetings(self, closes)
    }
}

/// The point of a meeting, or both ends of a shared stretch.
pub fn places(meeting: LineIntersection<f64>) -> impl Iterator<Item = Coord> {
    let (first, second) = match meeting {
        LineIntersection::SinglePoint { intersection, .. } => (intersection, None),
        LineIntersection::Collinear { intersection } => (intersection.start, Some(intersection.end)),
    };
    std::iter::once(first).chain(second)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_index_finds_the_meetings_that_all_pairs_of_edges_have() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..200 {
            let (back, count) = (random.random_range(-3..2), random.random_range(2..80));
            let mut at = Coord::zero();
            let path = Vec::from_iter((0..count).map(|_| {
                at = at + Coord { x: random.random_range(back..3).into(), y: random.random_range(-2..3).into() };
                at
            }));
            let lines = Vec::from_iter(path.array_windows().map(|[from, to]| Line::new(*from, *to)));
            let pairs = (0..lines.len()).flat_map(|own| (own + 2..lines.len()).map(move |other| (own, other)));
            let expected =
                Vec::from_iter(pairs.filter(|(own, other)| line_intersection(lines[*own], lines[*other]).is_some()));
            let (edges, mut found) = (Edges::new(vec![&path]), Vec::new());
            edges.meetings(&edges, |own, other, _| found.push((own.position, other.position)));
            found.retain(|(own, other)| own + 1 < *other);
            found.sort_unstable();
            assert_eq!(found, expected, "{path:?}");
        }
    }
}
