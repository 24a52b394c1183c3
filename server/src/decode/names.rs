//! The names of columns, and what they say about their cells.

use heck::ToSnakeCase;

/// The column that a feature's shape is given as.
pub const GEOMETRY: &str = "(geometry)";
/// Starts the name of a column that is a member of an object inside a row, and stands between the keys of its path.
pub const INNER: char = '.';

pub const LONGITUDES: [&str; 5] = ["longitude", "lon", "lng", "long", "x"];
pub const LATITUDES: [&str; 3] = ["latitude", "lat", "y"];
const TIME_WORDS: [&str; 13] = [
    "time",
    "timestamp",
    "ts",
    "tst",
    "date",
    "datetime",
    "epoch",
    "updated",
    "created",
    "modified",
    "at",
    "day",
    "unix",
];
const PLACE_WORDS: [&str; 16] = [
    "position",
    "pos",
    "location",
    "loc",
    "coordinates",
    "coords",
    "coord",
    "point",
    "geo",
    "gps",
    "geolocation",
    "latlon",
    "latlng",
    "latlong",
    "lonlat",
    "lnglat",
];
/// Leaves room in a name's 63 bytes for a number that tells it from equal names.
const NAME_BYTES: usize = 58;

#[derive(Default, Clone, Copy)]
pub struct NameKind {
    pub is_time: bool,
    /// Whether it may be a longitude or a latitude.
    pub is_coordinate: bool,
    /// Whether it may be both.
    pub is_place: bool,
}

impl NameKind {
    /// Of a name in snake case.
    pub fn of(name: &str) -> Self {
        let has_word = |words: &[&str]| name.split('_').any(|word| words.contains(&word));
        let are_axes =
            [has_word(&LONGITUDES) || name.contains("longitude"), has_word(&LATITUDES) || name.contains("latitude")];
        Self {
            is_time: has_word(&TIME_WORDS) || ["time", "date"].iter().any(|end| name.ends_with(end)),
            is_coordinate: are_axes.contains(&true),
            is_place: has_word(&PLACE_WORDS) || are_axes == [true; 2],
        }
    }
}

pub fn snake_case(header: &str) -> String {
    let name = header.replace('%', " percent ").to_snake_case();
    name[..name.floor_char_boundary(NAME_BYTES)].trim_end_matches('_').to_owned()
}

/// A name that is not among some others.
pub fn unique<'a>(name: &str, taken: impl Iterator<Item = &'a str> + Clone) -> String {
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    let mut names = std::iter::once(name.to_owned()).chain(numbered);
    names.find(|name| taken.clone().all(|other| other != name)).unwrap_or_default()
}
