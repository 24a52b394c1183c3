//! The rings that a buffer is the union of. Their vertices are where PostGIS has its own, so the areas are the same.

use std::f64::consts::PI;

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
}

/// Positive for a turn to the left.
fn turn(from: Coord, at: Coord, to: Coord) -> f64 {
    (at - from).x * (to - at).y - (at - from).y * (to - at).x
}

impl Offset {
    pub fn circle(&self, centre: Coord) -> Ring {
        self.arc(centre, 0.0, 2.0 * PI).map(Into::into).collect()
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
            let mut ring = Vec::new();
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
                let [start, stop] = [own, next].map(|side| side.y.atan2(side.x));
                ring.push(from + own);
                ring.push(at + own);
                let turn = turn(from, at, to);
                if turn > 0.0 {
                    ring.push(at);
                } else if turn < 0.0 || own.x * next.x + own.y * next.y < 0.0 {
                    ring.extend(self.arc(at, start, (start - stop).rem_euclid(2.0 * PI)).skip(1));
                    ring.push(at + next);
                }
            }
            ring.into_iter().chain(path[kept[first]..=kept[end]].iter().rev().copied()).map(Into::into).collect()
        };
        (0..last).step_by(STRETCH_EDGES).map(ring).collect()
    }
}
