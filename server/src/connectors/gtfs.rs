//! The vehicle positions of a GTFS-realtime feed. The numbers of the fields are those of its specification, version 2.

use std::collections::HashSet;

use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};
use stardb_types::{Code, Result, bail};

#[derive(Message)]
struct Feed {
    #[prost(message, optional, tag = 1)]
    header: Option<Header>,
    #[prost(message, repeated, tag = 2)]
    entities: Vec<Entity>,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, optional, tag = 3)]
    timestamp: Option<u64>,
}

#[derive(Message)]
struct Entity {
    #[prost(string, tag = 1)]
    id: String,
    #[prost(bool, tag = 2)]
    is_deleted: bool,
    #[prost(message, optional, tag = 4)]
    vehicle: Option<Report>,
}

#[derive(Message)]
struct Report {
    #[prost(message, optional, tag = 1)]
    trip: Option<Trip>,
    #[prost(message, optional, tag = 2)]
    position: Option<Position>,
    #[prost(uint32, optional, tag = 3)]
    current_stop_sequence: Option<u32>,
    #[prost(uint64, optional, tag = 5)]
    timestamp: Option<u64>,
    #[prost(string, optional, tag = 7)]
    stop_id: Option<String>,
    #[prost(message, optional, tag = 8)]
    vehicle: Option<Vehicle>,
    #[prost(uint32, optional, tag = 10)]
    occupancy_percentage: Option<u32>,
}

#[derive(Message)]
struct Trip {
    #[prost(string, optional, tag = 1)]
    trip_id: Option<String>,
    #[prost(string, optional, tag = 5)]
    route_id: Option<String>,
    #[prost(uint32, optional, tag = 6)]
    direction_id: Option<u32>,
}

#[derive(Message)]
struct Position {
    #[prost(float, optional, tag = 1)]
    latitude: Option<f32>,
    #[prost(float, optional, tag = 2)]
    longitude: Option<f32>,
    #[prost(float, optional, tag = 3)]
    bearing: Option<f32>,
    #[prost(double, optional, tag = 4)]
    odometer: Option<f64>,
    #[prost(float, optional, tag = 5)]
    speed: Option<f32>,
}

#[derive(Message)]
struct Vehicle {
    #[prost(string, optional, tag = 1)]
    id: Option<String>,
    #[prost(string, optional, tag = 2)]
    label: Option<String>,
    #[prost(string, optional, tag = 3)]
    license_plate: Option<String>,
}

/// Each vehicle as a JSON object.
pub(super) fn vehicles(bytes: &[u8]) -> Result<Vec<String>> {
    let feed = Feed::decode(bytes)
        .map_err(|error| Code::BadCopyFileFormat.error(format_args!("it is no GTFS-realtime feed: {error}")))?;
    let Some(header) = feed.header else { bail!(BadCopyFileFormat, "it is no GTFS-realtime feed: it has no header") };
    let row = |entity: Entity| {
        let report = entity.vehicle.filter(|_| !entity.is_deleted)?;
        let (trip, position, vehicle) =
            (report.trip.unwrap_or_default(), report.position.unwrap_or_default(), report.vehicle.unwrap_or_default());
        // As a double, 40.1 in 32 bits would be 40.099998.
        let short = |number: Option<f32>| number.and_then(|number| number.to_string().parse::<f64>().ok());
        let mut row = json!({
            "time": report.timestamp.filter(|time| *time > 0).or(header.timestamp),
            "vehicle_id": vehicle.id.unwrap_or(entity.id), "label": vehicle.label, "license_plate": vehicle.license_plate,
            "trip_id": trip.trip_id, "route_id": trip.route_id, "direction_id": trip.direction_id,
            "stop_id": report.stop_id, "current_stop_sequence": report.current_stop_sequence, "occupancy_percentage": report.occupancy_percentage,
            "longitude": short(position.longitude), "latitude": short(position.latitude),
            "bearing": short(position.bearing), "speed": short(position.speed), "odometer": position.odometer,
        });
        if let Value::Object(members) = &mut row {
            members.retain(|key, value| key != "time" || !value.is_null());
        }
        Some(row.to_string())
    };
    Ok(feed.entities.into_iter().filter_map(row).collect())
}

/// The reports of the latest feed. A feed repeats a vehicle's report until there is a new one.
#[derive(Default)]
pub(super) struct Seen(HashSet<Vec<u8>>);

impl Seen {
    /// A feed without the reports that the one before had. Anything else is given back as it is.
    pub fn news_of(&mut self, bytes: Bytes) -> Bytes {
        let Ok(mut feed) = Feed::decode(&bytes[..]) else { return bytes };
        let identity = |entity: &Entity| {
            let report = entity.vehicle.as_ref().filter(|report| report.timestamp > Some(0))?;
            let vehicle = report.vehicle.as_ref().and_then(|vehicle| vehicle.id.as_ref()).unwrap_or(&entity.id);
            Some([&report.timestamp?.to_le_bytes(), vehicle.as_bytes()].concat())
        };
        let before = std::mem::replace(&mut self.0, feed.entities.iter().filter_map(identity).collect());
        feed.entities.retain(|entity| identity(entity).is_none_or(|own| !before.contains(&own)));
        feed.encode_to_vec().into()
    }
}
