//! The rings that a buffer is the union of. Their vertices are where PostGIS has its own, so the areas are the same.

use std::f64::consts::PI;

use geo::line_intersection::{LineIntersection, line_intersection};
use geo::line_measures::{Distance, Euclidean};
use geo::{Coord, Line};

use super::overlay::Ring;

/// The most edges that one ring runs along. The offsets of a winding line cross about as often as the square of this.
const STRETCH_EDGES: usize = 64;
/// A dent that is smaller than this share of the distance is passed over.
const SMALL: f64 = 0.01;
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

/// Positive for a turn to the left.
fn turn(from: Coord, at: Coord, to: Coord) -> f64 {
    (at - from).x * (to - at).y - (at - from).y * (to - at).x
}

impl Offset {
    pub fn around(&self, centre: Coord) -> Ring {
        let corner = |corner: (f64, f64)| (centre + Coord::from(corner) * self.distance).into();
        match self.cap {
            Cap::Round => self.arc(centre, 0.0, 2.0 * PI).map(Into::into).collect(),
            Cap::Flat => Vec::new(),
            Cap::Square => [(1.0, 1.0), (1.0, -1.0), (-1.0, -1.0), (-1.0, 1.0)].map(corner).into(),
        }
    }

    /// Adds the vertices outside a corner or an end, which lie between two offsets from it.
    fn go_round(&self, at: Coord, [own, next]: [Coord; 2], is_end: bool, ring: &mut Vec<Coord>) {
        let [start, stop] = [own, next].map(|side| side.y.atan2(side.x));
        let angle = (start - stop).rem_euclid(2.0 * PI);
        let ahead = |side: Coord| Coord { x: side.y, y: -side.x };
        let mut cut_off = |reach: f64| ring.extend([at + own + ahead(own) * reach, at + next - ahead(next) * reach]);
        let (sine, cosine) = (angle / 2.0).sin_cos();
        match (is_end, self.cap, self.join) {
            (true, Cap::Flat, _) => return,
            (true, Cap::Square, _) => cut_off(1.0),
            (true, Cap::Round, _) | (false, _, Join::Round) => ring.extend(self.arc(at, start, angle).skip(1)),
            (false, _, Join::Mitre(limit)) if cosine * limit >= 1.0 => {
                ring.push(at + own + ahead(own) * (sine / cosine))
            }
            (false, _, Join::Mitre(limit)) if limit > cosine => cut_off((limit - cosine) / sine),
            (false, _, Join::Mitre(_) | Join::Bevel) => {}
        }
        ring.push(at + next);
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
        Coord { x: -along.y, y: along.x } * self.distance / along.x.hypot(along.y)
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

    /// Clockwise rings that cover all that is within the distance on one side of a path, and round one of its ends. The
    /// path has at least two vertices, and no neighbours that are the same.
    pub fn beside(&self, path: &[Coord], side: Side, is_closed: bool) -> Vec<Ring> {
        let kept = self.without_dents(path, side);
        if side == Side::Left {
            return self.left_of(path, &kept, is_closed);
        }
        let backwards = Vec::from_iter(path.iter().rev().copied());
        self.left_of(
            &backwards,
            &Vec::from_iter(kept.iter().rev().map(|position| path.len() - 1 - position)),
            is_closed,
        )
    }

    fn left_of(&self, path: &[Coord], kept: &[usize], is_closed: bool) -> Vec<Ring> {
        let last = kept.len() - 1;
        let vertex = |position: usize| path[kept[position]];
        let ring = |first: usize| {
            let end = last.min(first + STRETCH_EDGES);
            let (mut ring, mut is_trimmed) = (Vec::new(), false);
            for edge in first..end {
                let [from, at] = [vertex(edge), vertex(edge + 1)];
                // The end of an open path is a turn back.
                let to = if edge + 1 < last {
                    vertex(edge + 2)
                } else if is_closed {
                    vertex(1)
                } else {
                    from
                };
                let [own, next] = [self.to_the_left(from, at), self.to_the_left(at, to)];
                ring.extend((!is_trimmed).then_some(from + own));
                let turn = turn(from, at, to);
                // Without round ends, nothing covers what an offset would sweep beyond the next edge.
                let trims = turn > 0.0 && self.cap != Cap::Round && edge + 1 < end;
                let meeting =
                    trims.then(|| line_intersection(Line::new(from + own, at + own), Line::new(at + next, to + next)));
                is_trimmed = false;
                if let Some(Some(LineIntersection::SinglePoint { intersection, .. })) = meeting {
                    ring.push(intersection);
                    is_trimmed = true;
                    continue;
                }
                ring.push(at + own);
                if turn > 0.0 {
                    ring.push(at);
                } else if turn < 0.0 || own.x * next.x + own.y * next.y < 0.0 {
                    self.go_round(at, [own, next], edge + 1 == last && !is_closed, &mut ring);
                }
            }
            ring.into_iter().chain(path[kept[first]..=kept[end]].iter().rev().copied()).map(Into::into).collect()
        };
        (0..last).step_by(STRETCH_EDGES).map(ring).collect()
    }
}
