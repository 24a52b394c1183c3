//! Compares the indexed algorithms with plain ones, on seeded random shapes.

use geo::{Coord, Distance, Euclidean, Geometry, Intersects, LineString, Point, Polygon};
use i_overlay::core::overlay_rule::OverlayRule;
use rand::prelude::*;

use super::figure::Figure;
use super::nearest::{farthest, nearest, reach};
use super::relations::{plainly_to_area, relate_by_graph};
use super::set_operations::overlay;

/// On whole numbers, so that shapes often touch and run along each other.
fn shape(random: &mut StdRng) -> Geometry {
    let mut place = || Coord { x: random.random_range(0..6).into(), y: random.random_range(0..6).into() };
    let [a, b, c, d] = [place(), place(), place(), place()];
    match random.random_range(0..4) {
        0 => geo::MultiPoint::from(vec![a, b, c]).into(),
        1 if a.x != b.x && a.y != b.y => geo::Rect::new(a, b).to_polygon().into(),
        2 if (b - a).x * (c - a).y != (b - a).y * (c - a).x => Polygon::new(vec![a, b, c].into(), Vec::new()).into(),
        _ => LineString(vec![a, b, c, d]).into(),
    }
}

#[test]
fn an_overlay_has_the_places_that_its_rule_gives() {
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..400 {
        let pair = [shape(&mut random), shape(&mut random)];
        let [shared, united, left] = [OverlayRule::Intersect, OverlayRule::Union, OverlayRule::Difference]
            .map(|rule| overlay(&pair[0], &pair[1], rule));
        let has = |figure: &Figure, place: Point| {
            !figure.is_empty() && Euclidean.distance(&figure.geometry(), &Geometry::from(place)) < 1e-9
        };
        for place in (0..121).map(|step| Point::new(f64::from(step / 11) / 2.0, f64::from(step % 11) / 2.0)) {
            let [first, second] = pair.each_ref().map(|shape| shape.intersects(&place));
            assert_eq!(
                [has(&shared, place), has(&united, place)],
                [first && second, first || second],
                "{pair:?} {place:?}"
            );
            // A difference keeps its own boundary, which may be on the second shape.
            assert!(first && second || has(&left, place) == first, "{pair:?} {place:?}");
        }
    }
}

#[test]
fn distances_by_stretches_are_those_of_all_pairs() {
    let mut random = StdRng::seed_from_u64(2);
    for round in 0..40 {
        let mut walk = |mut at: Coord| {
            let count = random.random_range(2..150);
            let step = |_| {
                at = at + Coord { x: random.random_range(-1.0..1.0), y: random.random_range(-1.0..1.0) };
                at
            };
            LineString((0..count).map(step).collect())
        };
        let (first, second) = (walk(Coord::zero()), walk(Coord { x: round.into(), y: 0.0 }));
        let [own, other] = [&first, &second].map(|line| Figure::of(&line.clone().into()));
        let found = [nearest(&own, &other), farthest(&own, &other)]
            .map(|pair| pair.unwrap())
            .map(|[from, to]| from.distance(&to));
        let expected = [
            first
                .lines()
                .flat_map(|own| second.lines().map(move |other| Euclidean.distance(&own, &other)))
                .fold(f64::MAX, f64::min),
            own.vertices().flat_map(|own| other.vertices().map(|other| own.distance(other))).fold(0.0, f64::max),
            first.points().map(|point| Euclidean.distance(&point, &second)).fold(0.0, f64::max),
        ];
        for (found, expected) in found.into_iter().chain([reach(&own, &other)]).zip(expected) {
            assert!((found - expected).abs() < 1e-9, "{round}: {found} {expected}");
        }
    }
}

#[test]
fn a_plain_relation_is_that_of_the_graph() {
    let mut random = StdRng::seed_from_u64(3);
    let mut plain = 0;
    for _ in 0..3000 {
        let first = match shape(&mut random) {
            Geometry::MultiPoint(points) => points.0[0].into(),
            other => other,
        };
        let pair = [first, shape(&mut random)];
        if let Some(matrix) = plainly_to_area(&pair[0], &pair[1]) {
            assert_eq!(matrix, relate_by_graph(&pair), "{pair:?}");
            plain += 1;
        }
    }
    assert!(plain > 200);
}
