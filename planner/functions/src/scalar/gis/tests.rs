//! Compares the indexed algorithms with plain ones, on seeded random shapes.

use geo::{Coord, Distance, Euclidean, Geometry, Intersects, LineString, Point, Polygon};
use i_overlay::core::overlay_rule::OverlayRule;
use rand::prelude::*;
use stardb_storage::space::edges::Edges;

use super::figure::{Figure, Vertex};
use super::nearest::{farthest, nearest, reach};
use super::noding::{Cover, Parts};
use super::plain_overlay::{plain_overlay, plain_split};
use super::relations::{plainly_to_area, relate_by_graph};
use super::set_operations::overlay;
use crate::scalar::overlay::Area;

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
        let found = [nearest::<false>(&own, &other), farthest::<false>(&own, &other)]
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
fn lines_are_as_near_in_space_as_the_nearest_of_many_places_on_them() {
    let mut random = StdRng::seed_from_u64(5);
    for _ in 0..60 {
        let lines = [(); 2]
            .map(|()| Vec::from_iter((0..3).map(|_| Vertex::of([(); 4].map(|()| random.random_range(0..5).into())))));
        let [own, other] = lines.each_ref().map(|line| {
            let places = line
                .array_windows()
                .flat_map(|[from, to]| (0..=100).map(|step| from.towards(to, f64::from(step) / 100.0)));
            Vec::from_iter(places)
        });
        let sampled =
            own.iter().flat_map(|own| other.iter().map(|other| own.distance_in_space(other))).fold(f64::MAX, f64::min);
        let [first, second] = lines.map(Figure::Line);
        let [from, to] = nearest::<true>(&first, &second).unwrap();
        assert!((-1e-9..0.07).contains(&(sampled - from.distance_in_space(&to))), "{first:?} {second:?}");
    }
}

#[test]
fn a_plain_relation_is_that_of_the_graph() {
    let mut random = StdRng::seed_from_u64(3);
    let mut plain = 0;
    for _ in 0..3000 {
        let first = match shape(&mut random) {
            Geometry::MultiPoint(points) => points.0[0].into(),
            // The graph rounds the place where a line crosses itself, and errs if that is on the other shape's edge.
            Geometry::LineString(line) => LineString(line.0[..3].to_vec()).into(),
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

/// One or two stars, each with a hole or without.
fn stars(random: &mut StdRng) -> Geometry {
    let corner = Coord { x: random.random_range(0.0..12.0), y: random.random_range(0.0..12.0) };
    let count = random.random_range(1..3);
    let star = |number: u32| {
        let (scale, holes) = (random.random_range(0.2..1.0), random.random_range(0..2));
        let mut ring = |radii: std::ops::Range<f64>| {
            let corners = random.random_range(5..40);
            let place = |step: u32| {
                let way = Coord::from((std::f64::consts::TAU * f64::from(step) / f64::from(corners)).sin_cos());
                corner
                    + Coord { x: 21.0 * f64::from(number), y: 0.0 }
                    + way * scale * random.random_range(radii.clone())
            };
            LineString::from_iter((0..corners).map(place))
        };
        Polygon::new(ring(6.0..10.0), Vec::from_iter((0..holes).map(|_| ring(1.0..4.0))))
    };
    geo::MultiPolygon::from_iter((0..count).map(star)).into()
}

/// The same areas, each with as many holes.
fn assert_alike(plain: Vec<Polygon>, swept: Area) {
    let [plain, swept] = [plain, swept.into_polygons()].map(|polygons| {
        let mut summary =
            Vec::from_iter(polygons.iter().map(|one| (geo::Area::signed_area(one), one.interiors().len())));
        summary.sort_by(|own, other| own.0.total_cmp(&other.0));
        summary
    });
    let is_same = |(own, other): (&(f64, usize), &(f64, usize))| (own.0 - other.0).abs() < 1e-9 && own.1 == other.1;
    assert!(plain.len() == swept.len() && plain.iter().zip(&swept).all(is_same), "{plain:?} {swept:?}");
}

#[test]
fn a_plain_overlay_or_split_is_that_of_the_sweep() {
    let mut random = StdRng::seed_from_u64(4);
    let mut splits = 0;
    for _ in 0..300 {
        let parts = [stars(&mut random), stars(&mut random)].map(|stars| Parts::of(&stars));
        let areas = parts.each_ref().map(Cover::new);
        for rule in [OverlayRule::Intersect, OverlayRule::Union, OverlayRule::Difference, OverlayRule::Xor] {
            assert_alike(
                plain_overlay(&areas, rule).unwrap(),
                Area::of_polygons(&parts[0].polygons, &parts[1].polygons, rule),
            );
        }
        let line =
            Vec::from_iter((0..5).map(|step| Coord { x: 7.0 * f64::from(step), y: random.random_range(-3.0..15.0) }));
        if let Some(pieces) = plain_split(&Edges::new(vec![&line]), areas[0].rings()) {
            assert_alike(pieces, Area::sliced(&parts[0].polygons, &[line]));
            splits += 1;
        }
    }
    assert!(splits > 200);
}
