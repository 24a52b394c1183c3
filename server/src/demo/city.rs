//! A made-up city: vehicles drive on a grid of streets, and their riders say things.

use std::fmt::Write;

use chrono::DateTime;
use rand::prelude::*;
use stardb_storage::Micros;

const WEST: f64 = -74.02;
const SOUTH: f64 = 40.71;
/// A block's width and height in degrees.
const BLOCK: (f64, f64) = (0.0025, 0.003);
const BLOCKS: i32 = 30;
const VEHICLES: usize = 500;
const BETWEEN_ROWS: Micros = 10_000;
/// How much of a block a vehicle covers between two of its rows.
const STRIDE: f64 = 0.25;

const DISTRICTS: [&str; 9] =
    ["Harbour", "Old Town", "Docks", "Market", "Centre", "University", "Hills", "Park", "Airport"];
const TOPICS: [(&str, &[&str]); 5] = [
    ("traffic", &["jam", "bridge", "slow", "roadworks", "detour", "accident", "bus"]),
    ("weather", &["rain", "wind", "cold", "sun", "umbrella", "storm", "fog"]),
    ("food", &["pizza", "coffee", "lunch", "queue", "bagel", "noodles", "market"]),
    ("sport", &["match", "final", "goal", "tickets", "stadium", "run", "team"]),
    ("tech", &["iphone", "battery", "launch", "store", "app", "signal", "charger"]),
];

struct Vehicle {
    /// In blocks from the south-west corner.
    place: (f64, f64),
    heading: (f64, f64),
}

pub struct City {
    random: StdRng,
    vehicles: Vec<Vehicle>,
    time: Micros,
}

impl City {
    pub fn new(start: Micros) -> Self {
        let mut random = StdRng::seed_from_u64(7827);
        // The sum of two dice favours the centre.
        let mut corner = || f64::from(random.random_range(0..=BLOCKS / 2) + random.random_range(0..=BLOCKS / 2));
        let vehicles = (0..VEHICLES).map(|_| Vehicle { place: (corner(), corner()), heading: (0.0, 0.0) }).collect();
        Self { random, vehicles, time: start }
    }

    /// The districts' names and shapes, in COPY's text format.
    pub fn zones() -> String {
        let zone = |(index, name): (i32, &str)| {
            let side = f64::from(BLOCKS) / 3.0;
            // Borders run between streets, so that a row is in one zone.
            let edge = |step: i32| f64::from(step) * (side + 0.4) - 0.55;
            let corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)].map(|(east, north)| {
                let (lon, lat) = lon_lat((edge(index % 3 + east), edge(index / 3 + north)));
                format!("{lon:.5} {lat:.5}")
            });
            format!("{name}\tPOLYGON(({}))\n", corners.join(","))
        };
        (0..).zip(DISTRICTS).map(zone).collect()
    }

    /// What has happened since the last call, in COPY's text format.
    pub fn rows_until(&mut self, now: Micros) -> String {
        let mut rows = String::new();
        while self.time + BETWEEN_ROWS <= now {
            self.time += BETWEEN_ROWS;
            let id = self.random.random_range(0..VEHICLES);
            let vehicle = &mut self.vehicles[id];
            vehicle.drive(&mut self.random);
            let ((x, y), (lon, lat)) = (vehicle.place, lon_lat(vehicle.place));
            let street =
                if vehicle.heading.0 == 0.0 { format!("Avenue {}", x + 1.0) } else { format!("Street {}", y + 1.0) };
            // Each part of town has a favourite topic.
            let favourite = (x / 8.0) as usize + (y / 8.0) as usize;
            let (topic, words) = TOPICS[if self.random.random_bool(0.5) {
                favourite
            } else {
                self.random.random_range(0..TOPICS.len())
            } % TOPICS.len()];
            let text = [(); 3]
                .map(|()| words[self.random.random_range(0..words.len()).min(self.random.random_range(0..words.len()))])
                .join(" ");
            let (time, fare) = (
                DateTime::from_timestamp_micros(self.time).unwrap_or_default(),
                3.0 - 9.0 * (1.0 - self.random.random::<f64>()).ln(),
            );
            _ = writeln!(rows, "{}\t{id}\t{lon:.6}\t{lat:.6}\t{street}\t{topic}\t{fare:.2}\t{text}", time.naive_utc());
        }
        rows
    }
}

impl Vehicle {
    fn drive(&mut self, random: &mut StdRng) {
        if self.place.0.fract() == 0.0 && self.place.1.fract() == 0.0 {
            // At a corner it turns, towards the centre the more often the farther out it is.
            let mut towards =
                |position: f64| if random.random_bool(position / f64::from(BLOCKS)) { -STRIDE } else { STRIDE };
            let ways = [(towards(self.place.0), 0.0), (0.0, towards(self.place.1))];
            self.heading = ways[random.random_range(0..2)];
        }
        self.place = (self.place.0 + self.heading.0, self.place.1 + self.heading.1);
    }
}

fn lon_lat((x, y): (f64, f64)) -> (f64, f64) {
    (WEST + x * BLOCK.0, SOUTH + y * BLOCK.1)
}
