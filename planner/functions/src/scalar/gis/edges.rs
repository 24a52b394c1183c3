//! An index of the edges of some paths, which finds where they meet.

use geo::line_intersection::{LineIntersection, line_intersection};
use geo::{Coord, Intersects, Line};
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};
use stardb_storage::interrupt;

/// So many edges in a row share an entry.
const RUN_EDGES: usize = 8;
/// About what its caller keeps for a meeting.
const MEETING_BYTES: usize = 200;

/// Equal for equal places.
pub(super) type Key = [u64; 2];

pub(super) fn key(place: Coord) -> Key {
    [(place.x + 0.0).to_bits(), (place.y + 0.0).to_bits()]
}

#[derive(Clone, Copy)]
pub(super) struct Edge {
    pub path: usize,
    pub position: usize,
    pub line: Line,
}

/// The box of a run, with its path and its first position.
type Run = GeomWithData<Rectangle<[f64; 2]>, (usize, usize)>;

pub(super) struct Edges<'a> {
    pub paths: Vec<&'a [Coord]>,
    runs: RTree<Run>,
}

fn box_of(places: &[Coord]) -> AABB<[f64; 2]> {
    let (low, high) = places.iter().fold(([f64::MAX; 2], [f64::MIN; 2]), |(low, high), place| {
        ([low[0].min(place.x), low[1].min(place.y)], [high[0].max(place.x), high[1].max(place.y)])
    });
    AABB::from_corners(low, high)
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
        let is_same = std::ptr::eq(self, other);
        let mut count = 0;
        for (own_run, other_run) in self.runs.intersection_candidates_with_other_tree(&other.runs) {
            interrupt::tick();
            if is_same && own_run.data > other_run.data {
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
                        tell(&own, &edge, meeting);
                    }
                }
            }
        }
    }
}

/// The point of a meeting, or both ends of a shared stretch.
pub(super) fn places(meeting: LineIntersection<f64>) -> impl Iterator<Item = Coord> {
    let (first, second) = match meeting {
        LineIntersection::SinglePoint { intersection, .. } => (intersection, None),
        LineIntersection::Collinear { intersection } => (intersection.start, Some(intersection.end)),
    };
    std::iter::once(first).chain(second)
}
