//! A made-up city: taxis drive along its streets, and people post about what goes on round them.

use std::f64::consts::TAU;
use std::fmt::Write;

use chrono::DateTime;
use rand::prelude::*;
use stardb_storage::Micros;

const WEST: f64 = -74.02;
const SOUTH: f64 = 40.71;
/// A block's width and height in degrees.
const BLOCK: (f64, f64) = (0.0036, 0.0024);
const BLOCKS: i32 = 24;
const VEHICLES: usize = 300;
/// Each step has one taxi's row and two posts.
const STEP: Micros = 20_000;
/// How much of a block a taxi covers between two of its rows.
const STRIDE: f64 = 0.25;
/// How long the crowd takes to go round the city.
const PARADE: Micros = 150_000_000;
/// How long a topic flares up for.
const FLARE: Micros = 45_000_000;

const DISTRICTS: [&str; 9] =
    ["Harbour", "Old Town", "Docks", "Market", "Centre", "University", "Hills", "Park", "Airport"];
const NAMES: [&str; BLOCKS as usize + 1] = [
    "Alder", "Birch", "Cedar", "Dogwood", "Elm", "Fir", "Ginkgo", "Hazel", "Ivy", "Juniper", "Kapok", "Larch", "Maple",
    "Nutmeg", "Oak", "Pine", "Quince", "Rowan", "Spruce", "Teak", "Umber", "Vine", "Willow", "Yew", "Zelkova",
];
const TOPICS: [(&str, [&str; 7]); 5] = [
    ("traffic", ["jam", "bridge", "slow", "roadworks", "detour", "accident", "bus"]),
    ("weather", ["rain", "wind", "cold", "sun", "umbrella", "storm", "fog"]),
    ("food", ["pizza", "coffee", "lunch", "queue", "bagel", "noodles", "market"]),
    ("sport", ["match", "final", "goal", "tickets", "stadium", "run", "team"]),
    ("tech", ["iphone", "battery", "launch", "store", "app", "signal", "charger"]),
];

/// In blocks from the south-west corner.
type Place = (f64, f64);

struct Vehicle {
    place: Place,
    heading: (f64, f64),
}

pub struct City {
    random: StdRng,
    vehicles: Vec<Vehicle>,
    time: Micros,
}

/// The grid is bent a little, so that streets curve.
fn lon_lat((x, y): Place) -> String {
    let (x, y) = (x + 0.7 * (y / 4.0).sin() + 0.12 * y, y + 0.8 * (x / 5.0).sin() - 0.1 * x);
    format!("{:.6} {:.6}", WEST + x * BLOCK.0, SOUTH + y * BLOCK.1)
}

fn path(places: impl Iterator<Item = Place>) -> String {
    places.map(lon_lat).collect::<Vec<_>>().join(",")
}

/// The sum of two dice, which favours the middle.
fn near(random: &mut StdRng, middle: f64, reach: f64) -> f64 {
    middle + reach * (random.random::<f64>() + random.random::<f64>() - 1.0)
}

/// All rows are in COPY's text format.
impl City {
    pub fn new(start: Micros) -> Self {
        let mut random = StdRng::seed_from_u64(7827);
        let mut corner = || near(&mut random, f64::from(BLOCKS) / 2.0, f64::from(BLOCKS) / 2.0).round();
        let vehicles = (0..VEHICLES).map(|_| Vehicle { place: (corner(), corner()), heading: (0.0, 0.0) }).collect();
        Self { random, vehicles, time: start }
    }

    pub fn districts() -> String {
        let district = |(index, name): (i32, &str)| {
            // Borders run between streets, so that a taxi is in one district.
            let edge =
                |third: i32, tenths: i32| f64::from(third * 10 + tenths) / 30.0 * (f64::from(BLOCKS) + 1.2) - 0.55;
            let ring = (0..=40)
                .map(|step| [(step, 0), (10, step - 10), (30 - step, 10), (0, 40 - step), (0, 0)][step as usize / 10]);
            format!(
                "{name}\tPOLYGON(({}))\n",
                path(ring.map(|(east, north)| (edge(index % 3, east), edge(index / 3, north))))
            )
        };
        (0..).zip(DISTRICTS).map(district).collect()
    }

    pub fn streets() -> String {
        let both = |(at, name): (i32, &str)| {
            let at = f64::from(at);
            let along = || (0..=BLOCKS).map(f64::from);
            let street = path(along().map(|x| (x, at)));
            let avenue = path(along().map(|y| (at, y)));
            format!("{name} Street\tLINESTRING({street})\n{name} Avenue\tLINESTRING({avenue})\n")
        };
        (0..).zip(NAMES).map(both).collect()
    }

    /// Each topic with each of its terms.
    pub fn vocabulary() -> String {
        TOPICS.iter().flat_map(|(topic, terms)| terms.map(|term| format!("{topic}\t{term}\n"))).collect()
    }

    /// The taxis' rows and the posts since the last call.
    pub fn rows_until(&mut self, now: Micros) -> [String; 2] {
        let mut taxis = String::new();
        let mut posts = String::new();
        let random = &mut self.random;
        let middle = f64::from(BLOCKS) / 2.0;
        while self.time + STEP <= now {
            self.time += STEP;
            let time = DateTime::from_timestamp_micros(self.time).unwrap_or_default().naive_utc();
            let id = random.random_range(0..VEHICLES);
            self.vehicles[id].drive(random);
            let fare = 3.0 - 9.0 * (1.0 - random.random::<f64>()).ln();
            _ = writeln!(taxis, "{time}\t{id}\t{fare:.2}\tPOINT({})", lon_lat(self.vehicles[id].place));

            let anywhere = (near(random, middle, middle), near(random, middle, middle));
            // Each part of town has a favourite topic.
            let favourite = (anywhere.0 / 7.0) as usize + (anywhere.1 / 7.0) as usize;
            let local = if random.random_bool(0.5) { favourite } else { random.random_range(0..TOPICS.len()) };
            let (north, east) = ((self.time % PARADE) as f64 / PARADE as f64 * TAU).sin_cos();
            let crowd = (near(random, middle + 6.0 * east, 2.5), near(random, middle + 6.0 * north, 2.5));
            for (place, topic) in [(anywhere, local), (crowd, (self.time / FLARE) as usize)] {
                let terms = TOPICS[topic % TOPICS.len()].1;
                let text = [(); 3]
                    .map(|()| terms[random.random_range(0..terms.len()).min(random.random_range(0..terms.len()))]);
                _ = writeln!(posts, "{time}\t{}\tPOINT({})", text.join(" "), lon_lat(place));
            }
        }
        [taxis, posts]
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
