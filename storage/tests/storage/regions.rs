//! Prepared regions and the R-tree join against geo's own tests of each point.

use arrow::array::LargeBinaryArray;
use geo::{Distance, Geodesic, Point};
use rand::prelude::*;
use stardb_storage::space::{Circle, Overlap, Predicate, Rect, Region, ShapeIndex};

use crate::fixture::{covers, encode, point, polygon};

fn check(region: &Region, points: &[(f64, f64)], naive: impl Fn(Point) -> bool) {
    let overlap = region.overlap(&Rect::around(points.iter().copied()));
    for &(x, y) in points {
        let expected = naive(Point::new(x, y));
        assert_eq!(region.covers(x, y), expected, "({x} {y}) in {region:?}");
        assert_ne!(overlap, if expected { Overlap::Outside } else { Overlap::Inside }, "({x} {y}) in {region:?}");
        assert!(!expected || region.bounds().covers(x, y));
    }
}

#[test]
fn polygons_cover_what_their_rings_wind_round() {
    let mut random = StdRng::seed_from_u64(10);
    for _ in 0..400 {
        let shape = polygon(&mut random);
        let region = Region::new(&encode(&shape), Predicate::Covers).unwrap();
        for _ in 0..100 {
            let (x, y) = point(&mut random);
            let size = *[1e-15, 0.01, 0.25].choose(&mut random).unwrap();
            check(&region, &[(x, y), (x + size, y), (x, y - size), (x + size / 2.0, y - size / 2.0)], |point| {
                covers(&shape, point)
            });
        }
    }
}

#[test]
fn circles_cover_what_is_near_on_the_spheroid() {
    let mut random = StdRng::seed_from_u64(11);
    for _ in 0..400 {
        let lon = *[180.0, -179.99, random.random_range(-180.0..180.0)].choose(&mut random).unwrap();
        let lat = *[90.0, -89.9, 0.0, random.random_range(-90.0..90.0)].choose(&mut random).unwrap();
        let metres = 10_f64.powf(random.random_range(0.0..7.4));
        let region = Region::new(&Circle::new(lon, lat, metres).unwrap().to_bytes(), Predicate::Covers).unwrap();
        for _ in 0..30 {
            let spread = *[0.01, 0.9].choose(&mut random).unwrap();
            let bearing = random.random_range(0.0..360.0);
            let reach = metres * (1.0 + random.random_range(-spread..spread));
            let points = [0.0, 2.0, 5.0].map(|turn| {
                geo::Destination::destination(&Geodesic, Point::new(lon, lat), bearing + turn, reach).x_y()
            });
            check(&region, &points, |point| Geodesic.distance(Point::new(lon, lat), point) <= metres);
        }
    }
}

#[test]
fn the_join_finds_every_pair_once() {
    let mut random = StdRng::seed_from_u64(12);
    let predicates = [
        Predicate::Covers,
        Predicate::Contains,
        Predicate::Intersects,
        Predicate::Within(0.25),
        Predicate::WithinMetres(30_000.0),
    ];
    for predicate in predicates.repeat(2) {
        let shapes: Vec<_> = (0..25).map(|_| random.random_bool(0.9).then(|| encode(&polygon(&mut random)))).collect();
        let mut points: Vec<_> =
            (0..200).map(|_| point(&mut random)).chain([(200.0, 100.0), (360.5, 0.5), (f64::NAN, f64::NAN)]).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let locations: Vec<_> =
            points.iter().map(|point| Some(encode(&Point::from(*point).into()))).chain([None]).collect();
        let mut expected = Vec::new();
        for (shape, value) in (0..).zip(&shapes) {
            let Some(region) = value.as_ref().map(|value| Region::new(value, predicate).unwrap()) else { continue };
            let matches = (0..)
                .zip(&locations)
                .filter(|(_, value)| value.as_ref().is_some_and(|value| region.covers_value(value).unwrap()));
            expected.extend(matches.map(|(location, _)| (shape, location)));
        }
        let mut found = Vec::new();
        let index = ShapeIndex::new(LargeBinaryArray::from_iter(shapes), predicate).unwrap();
        index.join(&LargeBinaryArray::from_iter(locations), |location, shape| found.push((shape, location))).unwrap();
        found.sort();
        assert!(expected.len() > 100);
        assert_eq!(found, expected, "{predicate:?}");
    }
}
