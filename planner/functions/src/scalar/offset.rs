//! The curves that bound a buffer, and the rings that it is the union of. Their vertices are where PostGIS has its own, so the areas are the same.

use std::f64::consts::PI;
use std::ops::Range;

use geo::line_intersection::{LineIntersection, line_intersection};
use geo::line_measures::{Distance, Euclidean};
use geo::{Coord, Line, Vector2DOps};

/// The most edges that one ring runs along. The offsets of a winding line cross about as often as the square of this.
const STRETCH_EDGES: usize = 64;
/// A dent that is smaller than this share of the distance is passed over.
const SMALL: f64 = 0.01;
/// A corner whose offsets are closer than this share of the distance has one vertex.
const SLIGHT: f64 = 0.001;
/// How many of the vertices in a dent are tested, about.
const DENT_SAMPLES: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Left,
    Right,
}

pub(super) struct Offset {
    /// Above zero.
    pub distance: f64,
    /// The angle that one edge of an arc should span.
    pub step: f64,
    pub cap: Cap,
    pub join: Join,
}

/// What a buffer is like at the end of a line.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cap {
    Round,
    Flat,
    Square,
}

/// What a buffer is like outside a corner.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Join {
    Round,
    /// Pointed, and cut off at so many times the distance.
    Mitre(f64),
    Bevel,
}

/// The way along an edge, from the offset to its left.
fn ahead(left: Coord) -> Coord {
    Coord { x: left.y, y: -left.x }
}

/// Positive for a turn to the left.
fn turn(from: Coord, at: Coord, to: Coord) -> f64 {
    (at - from).x * (to - at).y - (at - from).y * (to - at).x
}

/// The vertices of a path that an offset to its left follows.
struct Course {
    path: Vec<Coord>,
    /// The positions of those that are not passed over.
    kept: Vec<usize>,
    is_closed: bool,
}

impl Course {
    fn edges(&self) -> usize {
        self.kept.len() - 1
    }

    fn vertex(&self, position: usize) -> Coord {
        self.path[self.kept[position]]
    }
}

impl Offset {
    pub fn around(&self, centre: Coord) -> Vec<Coord> {
        let corner = |corner: (f64, f64)| centre + Coord::from(corner) * self.distance;
        match self.cap {
            Cap::Round => self.arc(centre, 0.0, 2.0 * PI).collect(),
            Cap::Flat => Vec::new(),
            Cap::Square => [(1.0, 1.0), (1.0, -1.0), (-1.0, -1.0), (-1.0, 1.0)].map(corner).into(),
        }
    }

    fn is_slight(&self, own: Coord, next: Coord) -> bool {
        (next - own).magnitude_squared() < (SLIGHT * self.distance).powi(2)
    }

    /// Adds the vertices outside a corner, from one offset from it to another.
    fn add_join(&self, at: Coord, [own, next]: [Coord; 2], ring: &mut Vec<Coord>) {
        if self.is_slight(own, next) {
            return ring.push(at + own);
        }
        let [start, stop] = [own, next].map(|side| side.y.atan2(side.x));
        let angle = (start - stop).rem_euclid(2.0 * PI);
        match self.join {
            Join::Mitre(limit)
                if let (sine, cosine) = (angle / 2.0).sin_cos()
                    && limit > cosine =>
            {
                let reach = (limit - cosine) / sine;
                match cosine * limit >= 1.0 {
                    true => ring.push(at + own + ahead(own) * (sine / cosine)),
                    false => ring.extend([at + own + ahead(own) * reach, at + next - ahead(next) * reach]),
                }
            }
            Join::Round => {
                ring.extend([at + own].into_iter().chain(self.arc(at, start, angle).skip(1)).chain([at + next]))
            }
            Join::Mitre(_) | Join::Bevel => ring.extend([at + own, at + next]),
        }
    }

    /// Adds the vertices round the end of an edge.
    fn add_cap(&self, from: Coord, at: Coord, ring: &mut Vec<Coord>) {
        let own = self.to_the_left(from, at);
        ring.push(at + own);
        match self.cap {
            Cap::Round => {
                let start = (at - from).y.atan2((at - from).x) + PI / 2.0;
                ring.extend(self.arc(at, start, PI).skip(1).chain([at - own]));
            }
            Cap::Flat => ring.push(at - own),
            Cap::Square => ring.extend([at + own + ahead(own), at - own + ahead(own)]),
        }
    }

    /// A clockwise arc without its last vertex.
    fn arc(&self, centre: Coord, start: f64, angle: f64) -> impl Iterator<Item = Coord> + use<> {
        let edges = (angle / self.step).round().max(1.0);
        let radius = self.distance;
        let direction = move |edge: u32| start - angle / edges * f64::from(edge);
        (0..edges as u32).map(direction).map(move |angle| centre + Coord { x: angle.cos(), y: angle.sin() } * radius)
    }

    fn to_the_left(&self, from: Coord, to: Coord) -> Coord {
        let along = to - from;
        Coord { x: -along.y, y: along.x } * self.distance / (along.x * along.x + along.y * along.y).sqrt()
    }

    /// The positions of the vertices that are left when the small dents in one side of a path are passed over.
    fn without_dents(&self, path: &[Coord], side: Side) -> Vec<usize> {
        let is_dent = |first: usize, middle: usize, last: usize| {
            let samples = path[first..last].iter().step_by(((last - first) / DENT_SAMPLES).max(1));
            let is_near =
                |end: &Coord| Euclidean.distance(path[middle], &Line::new(path[first], *end)) < SMALL * self.distance;
            let turn = turn(path[first], path[middle], path[last]);
            let turns_inwards = if side == Side::Left { turn > 0.0 } else { turn < 0.0 };
            turns_inwards && samples.chain([&path[last]]).all(is_near)
        };
        let mut kept = Vec::from_iter(0..path.len());
        loop {
            stardb_storage::interrupt::check();
            let mut fewer = Vec::with_capacity(kept.len());
            let mut rest = &kept[..];
            while let [first, later @ ..] = rest {
                fewer.push(*first);
                let skips = *first > 0 && matches!(later, [middle, last, ..] if is_dent(*first, *middle, *last));
                rest = &later[usize::from(skips)..];
            }
            if fewer.len() == kept.len() {
                return kept;
            }
            kept = fewer;
        }
    }

    /// One side of a path, which has at least two vertices and no neighbours that are the same.
    fn course(&self, path: &[Coord], side: Side, is_closed: bool) -> Course {
        let (mut path, mut kept) = (path.to_vec(), self.without_dents(path, side));
        if side == Side::Right {
            path.reverse();
            kept = kept.iter().rev().map(|position| path.len() - 1 - position).collect();
        }
        Course { path, kept, is_closed }
    }

    /// Adds the corners at the ends of some edges, but not the end of an open path. `trims` says of an edge whether an inner
    /// corner at its end may be where the two offsets cross.
    fn add_corners(&self, course: &Course, edges: Range<usize>, trims: impl Fn(usize) -> bool, ring: &mut Vec<Coord>) {
        let mut trimmed_start = None;
        for edge in edges.filter(|edge| course.is_closed || edge + 1 < course.edges()) {
            let [from, at, to] =
                [edge, edge + 1, (edge + 1) % course.edges() + 1].map(|position| course.vertex(position));
            let [own, next] = [self.to_the_left(from, at), self.to_the_left(at, to)];
            let offset = Line::new(trimmed_start.take().unwrap_or(from + own), at + own);
            match turn(from, at, to) {
                turn if turn > 0.0 => {
                    match trims(edge).then(|| line_intersection(offset, Line::new(at + next, to + next))) {
                        Some(Some(LineIntersection::SinglePoint { intersection, .. })) => {
                            trimmed_start = Some(intersection);
                            ring.push(intersection);
                        }
                        _ if self.is_slight(own, next) => ring.push(at + own),
                        _ => ring.extend([at + own, at, at + next]),
                    }
                }
                turn if turn < 0.0 || own.x * next.x + own.y * next.y < 0.0 => self.add_join(at, [own, next], ring),
                _ => {}
            }
        }
    }

    /// The curve that goes round an open path.
    pub fn round_line(&self, path: &[Coord]) -> Vec<Coord> {
        let mut ring = Vec::with_capacity(2 * path.len());
        for course in [Side::Left, Side::Right].map(|side| self.course(path, side, false)) {
            self.add_corners(&course, 0..course.edges(), |_| true, &mut ring);
            self.add_cap(course.vertex(course.edges() - 1), course.vertex(course.edges()), &mut ring);
        }
        ring
    }

    /// The curve on one side of a closed path, with the path on its right hand. It starts beside the path's start.
    pub fn beside_ring(&self, path: &[Coord], side: Side) -> Vec<Coord> {
        let (course, mut ring) = (self.course(path, side, true), Vec::with_capacity(path.len()));
        self.add_corners(&course, 0..course.edges(), |_| true, &mut ring);
        let mut last = Vec::new();
        self.add_corners(&course, course.edges() - 1..course.edges(), |_| true, &mut last);
        let before_start = if side == Side::Left { last.len() } else { 1 };
        let before_start = before_start.min(ring.len());
        ring.rotate_right(before_start);
        ring
    }

    /// A clockwise ring that goes back along some edges, and forth along their offsets.
    fn strip(&self, course: &Course, edges: Range<usize>, trims: impl Fn(usize) -> bool) -> Vec<Coord> {
        let Range { start, end } = edges;
        let mut ring = Vec::from_iter(course.path[course.kept[start]..=course.kept[end]].iter().rev().copied());
        ring.push(course.vertex(start) + self.to_the_left(course.vertex(start), course.vertex(start + 1)));
        self.add_corners(course, edges, trims, &mut ring);
        let (from, at) = (course.vertex(end - 1), course.vertex(end));
        match (course.is_closed || end < course.edges(), self.cap) {
            (true, _) => ring.push(at + self.to_the_left(at, course.vertex(end % course.edges() + 1))),
            (false, Cap::Flat) => ring.push(at + self.to_the_left(from, at)),
            (false, _) => {
                self.add_cap(from, at, &mut ring);
                ring.push(at - self.to_the_left(from, at));
            }
        }
        ring
    }

    /// The curve that goes round one side of a path.
    pub fn round_side(&self, path: &[Coord], side: Side) -> Vec<Coord> {
        let course = self.course(path, side, false);
        self.strip(&course, 0..course.edges(), |_| true)
    }

    /// Clockwise rings that cover all that is within the distance on one side of a path, and round one of its ends.
    pub fn strips(&self, path: &[Coord], side: Side, is_closed: bool) -> Vec<Vec<Coord>> {
        let course = self.course(path, side, is_closed);
        let strip = |start: usize| {
            let end = course.edges().min(start + STRETCH_EDGES);
            // Without round ends, nothing covers what an offset would sweep beyond the next edge.
            self.strip(&course, start..end, |edge| self.cap != Cap::Round && edge + 1 < end)
        };
        (0..course.edges()).step_by(STRETCH_EDGES).map(strip).collect()
    }
}
