//! A stream, and random rows and shapes that often meet each other's borders.

use std::path::Path;
use std::sync::Arc;

use arrow::array::*;
use geo::coordinate_position::{CoordPos, coord_pos_relative_to_ring};
use geo::{Geometry, LineString, MultiPolygon, Point, Polygon};
use rand::prelude::*;
use stardb_storage::space::{CellRanges, Predicate, Region, Shape, WGS84};

use stardb_storage::*;

pub const HOUR: Micros = 3_600_000_000;
pub const WORDS: [&str; 6] = ["rain", "Sun", "wind", "fog", "été", "rare"];

#[derive(Debug, Clone)]
pub struct Row {
    pub id: i64,
    pub time: Micros,
    pub location: Option<Geometry>,
    pub text: Option<String>,
    pub topic: Option<&'static str>,
    pub fare: Option<f64>,
}

/// Half of the coordinates lie on a coarse lattice, which includes the quadtree's own cuts.
pub fn point(random: &mut StdRng) -> (f64, f64) {
    let mut coordinate = || match random.random_bool(0.5) {
        true => f64::from(random.random_range(-8..=8)) / 4.0,
        false => random.random_range(-2.0..2.0),
    };
    (coordinate(), coordinate())
}

/// Usually invalid: its rings cross themselves and each other.
pub fn polygon(random: &mut StdRng) -> Geometry {
    let part = |random: &mut StdRng| {
        let ring = |random: &mut StdRng| LineString::from_iter((0..random.random_range(3..14)).map(|_| point(random)));
        Polygon::new(ring(random), (0..random.random_range(0..2)).map(|_| ring(random)).collect())
    };
    match random.random_range(0..4) {
        0 => geo::Rect::new(point(random), point(random)).to_polygon().into(),
        1 => MultiPolygon(vec![part(random), part(random)]).into(),
        _ => part(random).into(),
    }
}

pub fn encode(geometry: &Geometry) -> Vec<u8> {
    Shape::new(geometry.clone(), WGS84).encode()
}

pub fn rows(random: &mut StdRng, first_id: usize, count: usize) -> Vec<Row> {
    let hours = *[1, 3, 2000].choose(random).unwrap();
    let mut row = |id: usize| Row {
        id: id as i64,
        time: random.random_range(-4..hours * 8) * HOUR / 8,
        location: match random.random_range(0..40) {
            0 => None,
            1 => Some(Point::new(f64::NAN, f64::NAN).into()),
            2 => Some(Point::new(200.0, 100.0).into()),
            3 => Some(Point::new(0.0, 0.0).into()),
            _ => Some(Point::from(point(random)).into()),
        },
        text: random.random_bool(0.9).then(|| {
            let known = if random.random_bool(0.02) { 6 } else { 5 };
            (0..random.random_range(0..4))
                .map(|_| *WORDS[..known].choose(random).unwrap())
                .collect::<Vec<_>>()
                .join(", ")
        }),
        topic: *[Some("a"), Some("b"), Some(""), None].choose(random).unwrap(),
        fare: random.random_bool(0.9).then(|| f64::from(random.random_range(-400..400)) / 4.0),
    };
    (first_id..first_id + count).map(&mut row).collect()
}

pub fn open(directory: Option<&Path>) -> Result<Database> {
    open_within(directory, usize::MAX)
}

pub fn open_within(directory: Option<&Path>, memory_limit: usize) -> Result<Database> {
    Database::open(Options {
        directory: directory.map(Path::to_owned),
        clock: Clock::manual(),
        memory_limit,
        snapshot_interval: Some(std::time::Duration::from_secs(3600)),
    })
}

pub fn commit(transaction: Transaction) -> CommitNumber {
    futures::executor::block_on(transaction.commit().unwrap()).unwrap()
}

pub fn set_clock(database: &Database, time: Micros) {
    let mut transaction = database.begin();
    transaction.change(Change::SetClock(time)).unwrap();
    commit(transaction);
}

pub fn create_stream(database: &Database) {
    let types = [Type::Int8, Type::Timestamptz, Type::GEOMETRY, Type::Text, Type::Text, Type::Float8];
    let columns = ["id", "time", "loc", "text", "topic", "fare"].into_iter().zip(types);
    let mut transaction = database.begin();
    let columns = columns.map(|(name, data_type)| Column::new(name, data_type)).collect();
    let indexed = IndexedColumns { time: 1, location: Some(2), keywords: Some(3) };
    let definition = StreamDefinition::new(transaction.new_id(), "s".into(), columns, indexed);
    transaction.change(Change::CreateStream(Arc::new(definition))).unwrap();
    commit(transaction);
}

pub fn stream(database: &Database) -> Arc<Stream> {
    database.snapshot().streams().next().unwrap().clone()
}

pub fn appending(database: &Database, rows: &[Row]) -> Transaction {
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.id))),
        Arc::new(TimestampMicrosecondArray::from_iter_values(rows.iter().map(|row| row.time)).with_timezone_utc()),
        Arc::new(LargeBinaryArray::from_iter(rows.iter().map(|row| row.location.as_ref().map(encode)))),
        Arc::new(StringArray::from_iter(rows.iter().map(|row| row.text.clone()))),
        Arc::new(StringArray::from_iter(rows.iter().map(|row| row.topic))),
        Arc::new(Float64Array::from_iter(rows.iter().map(|row| row.fare))),
    ];
    let definition = stream(database).definition.clone();
    let mut transaction = database.begin();
    transaction
        .append(&definition, RecordBatch::try_new(Column::schema(&definition.columns), columns).unwrap())
        .unwrap();
    transaction
}

/// The ids of the matching rows, in their order of arrival.
pub fn ids(stream: &Stream, filter: &Filter) -> Vec<i64> {
    let mut found = Vec::new();
    for segment in stream.segments_for(filter) {
        let segment = segment.open();

        let rows = segment.select(filter).unwrap();
        let ids = segment.read(0, &stream.definition.columns, &rows).unwrap();
        let ids = ids.as_primitive::<arrow::datatypes::Int64Type>().values();
        found.extend(segment.arrivals_of(&rows).unwrap().into_iter().zip(ids.iter().copied()));
    }
    found.sort();
    found.into_iter().map(|(_, id)| id).collect()
}

pub fn all_ids(database: &Database) -> Vec<i64> {
    ids(&stream(database), &Filter::new(CellRanges::all()))
}

/// A filter, and the rows that it must match.
pub fn random_filter<'a>(random: &mut StdRng, rows: &'a [Row]) -> (Filter, Vec<&'a Row>) {
    let mut filter = Filter::new(CellRanges::all());
    if random.random_bool(0.6) {
        filter.narrow_times(random.random_range(-5..12) * HOUR / 8..=random.random_range(0..200) * HOUR / 8);
    }
    let shapes: Vec<_> = (0..random.random_range(0..3)).map(|_| polygon(random)).collect();
    filter.regions =
        shapes.iter().map(|shape| Arc::new(Region::new(&encode(shape), Predicate::Covers).unwrap())).collect();
    filter.terms = (0..random.random_range(0..3)).map(|_| WORDS.choose(random).unwrap().to_lowercase()).collect();
    let matches = |row: &&Row| {
        filter.times.contains(&row.time)
            && filter.terms.iter().all(|term| row.text.as_ref().is_some_and(|text| text.to_lowercase().contains(term)))
            && shapes.iter().all(|shape| matches!(row.location, Some(Geometry::Point(point)) if covers(shape, point)))
    };
    let expected = rows.iter().filter(matches).collect();
    (filter, expected)
}

/// PostGIS's rule, a ring at a time.
pub fn covers(shape: &Geometry, point: Point) -> bool {
    let part_covers = |part: &Polygon| match coord_pos_relative_to_ring(point.0, part.exterior()) {
        CoordPos::Inside => {
            part.interiors().iter().all(|hole| coord_pos_relative_to_ring(point.0, hole) != CoordPos::Inside)
        }
        position => position == CoordPos::OnBoundary,
    };
    !point.x().is_nan()
        && match shape {
            Geometry::Polygon(part) => part_covers(part),
            Geometry::MultiPolygon(parts) => parts.iter().any(part_covers),
            other => panic!("{other:?}"),
        }
}
