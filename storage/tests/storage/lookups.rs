//! The prepared lookups by place against scans of every shape.

use arrow::array::LargeBinaryArray;
use geo::{Geometry, LineString, Point, Polygon};
use rand::prelude::*;
use stardb_storage::extract::{Covering, Nearest};
use stardb_storage::space::{Shape, WGS84, write_point};

/// Two cities, the antimeridian, a pole and the whole globe, each as a centre and a reach in degrees.
const PLACES: [(f64, f64, f64); 5] =
    [(-74.0, 40.7, 0.01), (15.6, 78.2, 0.02), (180.0, -17.0, 0.01), (0.0, 89.99, 0.01), (0.0, 0.0, 80.0)];

fn near(random: &mut StdRng, (x, y, reach): (f64, f64, f64)) -> (f64, f64) {
    let [dx, dy] = [(); 2].map(|()| random.random_range(-reach..reach));
    ((x + dx + 180.0).rem_euclid(360.0) - 180.0, (y + dy).clamp(-90.0, 90.0))
}

fn shapes(random: &mut StdRng, place: (f64, f64, f64), kinds: usize) -> LargeBinaryArray {
    let mut values: Vec<_> = (0..60)
        .map(|_| {
            let (x, y) = near(random, place);
            let mut line = || LineString::from_iter((0..3).map(|_| near(random, (x, y, place.2 / 3.0))));
            let all: [Geometry; 3] = [Point::new(x, y).into(), line().into(), Polygon::new(line(), Vec::new()).into()];
            Some(Shape::new(all[random.random_range(0..kinds)].clone(), WGS84).encode())
        })
        .collect();
    values.extend_from_within(..5);
    values.insert(3, None);
    values.into_iter().collect()
}

#[test]
fn the_nearest_shape_is_that_of_a_scan() {
    let mut random = StdRng::seed_from_u64(1);
    let mut found = [0; 2];
    for (place, kinds) in PLACES.into_iter().flat_map(|place| [(place, 2), (place, 3)]) {
        let shapes = shapes(&mut random, place, kinds);
        let index = Nearest::new(&shapes).unwrap();
        for _ in 0..150 {
            let (x, y) = near(&mut random, (place.0, place.1, place.2 * 1.5));
            let metres = place.2 * [0.0, 3e3, 1e4, 1e7].choose(&mut random).unwrap();
            let expected = Nearest::scan(&shapes, &write_point(x, y), metres).unwrap();
            assert_eq!(index.find(&write_point(x, y), metres).unwrap(), expected, "{x} {y} {metres}");
            found[usize::from(expected.is_some())] += 1;
        }
    }
    assert!(found.iter().all(|count| *count > 200), "{found:?}");
}

#[test]
fn the_smallest_covering_shape_is_that_of_a_scan() {
    let mut random = StdRng::seed_from_u64(2);
    let mut found = 0;
    for place in PLACES {
        let shapes = shapes(&mut random, place, 3);
        let index = Covering::new(&shapes).unwrap();
        let points: Vec<_> = (0..300).map(|_| near(&mut random, place)).map(|(x, y)| write_point(x, y)).collect();
        for location in points.iter().map(|point| point.as_slice()).chain(shapes.iter().flatten()) {
            let expected = Covering::scan(&shapes, location).unwrap();
            assert_eq!(index.find(location).unwrap(), expected);
            found += usize::from(expected.is_some());
        }
    }
    assert!(found > 200, "{found}");
}
