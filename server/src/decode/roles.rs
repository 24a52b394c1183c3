//! Finds the columns of a file that hold its rows' time, place and text.

use anyhow::{Result, bail, ensure};
use stardb_storage::{ShapeKind, ShapeType, Type};

use super::degrees::Axis;
use super::inference::Inference;
use super::names::{GEOMETRY, LATITUDES, LONGITUDES};
use super::reading::{Coordinate, Reading};
use super::survey::Column;

const PARTS: [&[&str]; 6] =
    [&["year", "yr"], &["month", "mo"], &["day", "dy"], &["hour", "hr"], &["minute", "min"], &["second", "sec"]];
/// Of several times, the device's own comes first, and one that says when a server got the row comes last.
const TIME_RANKS: [(&[&str], i32); 3] =
    [(&["fix", "gps", "tst"], -2), (&["device"], -1), (&["server", "received", "ingested", "inserted", "uploaded"], 1)];
/// A post's `coordinates` are GeoJSON, while its `geo` only looks so and has the latitude first.
const SHAPE_NAMES: [&str; 2] = ["geom", "coordinates"];
const PROJECTED: &str = "look projected, not like longitude and latitude. Convert them to WGS 84, or give --no-point";

impl Inference<'_> {
    pub fn event_time(&self, given: &[String]) -> Result<Option<Reading>> {
        let positions = given.iter().map(|name| self.position(name)).collect::<Result<Vec<_>>>()?;
        Ok(match positions[..] {
            [] => match self.by_rank_as_times().into_iter().find_map(|at| self.time(at, Column::is_mostly).transpose())
            {
                Some(reading) => Some(self.with_clock(reading?)),
                None => self.parts(),
            },
            [only] => match self.time(only, Column::is_mostly)? {
                Some(reading) => Some(self.with_clock(reading)),
                None => bail!(
                    "column {} holds neither dates nor seconds or milliseconds since 1970",
                    self.columns[only].name
                ),
            },
            [clock, date] | [date, clock] if self.columns[clock].is_mostly(self.columns[clock].clocks) => {
                Some(Reading::DateAndClock(date, self.order(date)?, clock))
            }
            _ if (3..=6).contains(&positions.len()) => Some(Reading::Parts(positions)),
            _ => bail!("--time takes one column, a date and a time of day such as 8:04, or year, month, day and so on"),
        })
    }

    fn by_rank_as_times(&self) -> Vec<usize> {
        let mut positions = Vec::from_iter(0..self.columns.len());
        // In a message a bare date is more likely a birthday or the like, unless its name says otherwise.
        let has_clocks = self.columns.iter().any(|column| column.clocks > 0);
        let is_bare_date =
            |column: &Column| self.is_one_row && !has_clocks && column.dates != [0; 2] && !column.has_clock;
        positions.retain(|at| self.columns[*at].named.is_time || !is_bare_date(&self.columns[*at]));
        positions.sort_by_key(|position| {
            let column = &self.columns[*position];
            let rank = TIME_RANKS.iter().find(|(words, _)| column.has_word(words)).map_or(0, |(_, rank)| *rank);
            (is_bare_date(column), column.is_inner(), rank, self.is_one_row && !column.named.is_time)
        });
        positions
    }

    /// Joins a column of dates with the nearest column of times of day.
    fn with_clock(&self, reading: Reading) -> Reading {
        let Reading::Time(date, order) = reading else { return reading };
        let clocks = (0..self.columns.len()).rev().filter(|at| self.columns[*at].is_mostly(self.columns[*at].clocks));
        let clocks = clocks.filter(|at| at.abs_diff(date) == 1 || self.columns[*at].named.is_time);
        match clocks.min_by_key(|clock| clock.abs_diff(date)) {
            Some(clock) if !self.columns[date].has_time_of_day => Reading::DateAndClock(date, order, clock),
            _ => reading,
        }
    }

    fn parts(&self) -> Option<Reading> {
        let find = |names: &&[&str]| self.columns.iter().position(|column| names.contains(&column.name.as_str()));
        let parts: Vec<_> = PARTS.iter().map_while(find).collect();
        (parts.len() >= 3).then_some(Reading::Parts(parts))
    }

    /// The rows' place and its type. Warnings about it go in `notes`.
    pub fn place(&self, notes: &mut Vec<String>) -> Result<Option<(Reading, Type)>> {
        let has_shapes = |column: &Column| column.is_mostly(column.shapes);
        let geometry = |declared: ShapeType| Type::Geometry(Some(declared), Some(4326));
        let point = |reading: Reading| Ok(Some((reading, geometry(ShapeType::POINT))));
        let given = self.options.shape.as_ref().map(|name| self.position(name)).transpose()?;
        let is_more_than_points =
            |column: &Column| has_shapes(column) && (column.header == GEOMETRY || column.points < column.shapes);
        let position = match (&self.options.lon, &self.options.lat, given) {
            _ if self.options.no_point => return Ok(None),
            (Some(lon), Some(lat), _) => return point(self.point(self.position(lon)?, self.position(lat)?, notes)?),
            (.., Some(position)) => position,
            _ if !self.columns.iter().any(|column| !column.is_inner() && is_more_than_points(column))
                && let Some((lon, lat)) = self.named_pair()
                && !(self.columns[lon].is_inner()
                    && self.columns.iter().any(|column| !column.is_inner() && has_shapes(column))) =>
            {
                return point(self.point(lon, lat, notes)?);
            }
            _ => {
                let is_place = |column: &Column| {
                    column.header == GEOMETRY || has_shapes(column) || column.is_mostly(column.pairs.count)
                };
                let rank = |(_, column): &(usize, &Column)| {
                    (
                        column.header != GEOMETRY,
                        column.is_inner(),
                        !has_shapes(column),
                        !SHAPE_NAMES.contains(&column.name.as_str()),
                    )
                };
                let places = self.columns.iter().enumerate().filter(|(_, column)| is_place(column));
                let Some((position, _)) = places.min_by_key(rank) else { return Ok(None) };
                position
            }
        };
        let column = &self.columns[position];
        if column.pairs.count > column.shapes {
            return point(self.pair(position, notes)?);
        }
        ensure!(
            given.is_none() || column.shapes > 0 || column.filled == 0,
            "column {} holds neither shapes nor pairs of coordinates",
            column.name
        );
        ensure!(
            self.crs.is_some_and(|crs| crs != 4326) || !column.is_mostly(column.off_globe),
            "the shapes in column {} have their axes swapped, or {PROJECTED}",
            column.name
        );
        if let Some(crs) = self.crs.filter(|crs| *crs != 4326) {
            notes.push(format!("The shapes are transformed from EPSG:{crs}."));
        } else if column.off_globe > 0 {
            notes.push(format!("{} shapes are off the globe. Are their axes swapped?", column.off_globe));
        }
        let kind = (column.points == column.shapes).then_some(ShapeKind::Point);
        let dimensions = column.dimensions.first().copied().unwrap_or_default();
        let data_type =
            if column.dimensions.len() > 1 { Type::GEOMETRY } else { geometry(ShapeType { kind, dimensions }) };
        Ok(Some((Reading::Shape(position, self.crs), data_type)))
    }

    /// People write the latitude first, and GeoJSON's arrays have it last.
    fn pair(&self, position: usize, notes: &mut Vec<String>) -> Result<Reading> {
        let Column { name, pairs, nested, .. } = &self.columns[position];
        ensure!(2 * pairs.off_globe < pairs.count, "the pairs in column {name} {PROJECTED}");
        let [lon_at, lat_at] = [name.find("lon").or(name.find("lng")), name.find("lat")];
        let is_longitude_first = match (pairs.longitudes, lon_at.zip(lat_at)) {
            ([first, second], _) if first != second => first > second,
            (_, Some((lon_at, lat_at))) => lon_at < lat_at,
            _ => {
                let first = if *nested > 0 { "longitude" } else { "latitude" };
                notes.push(format!(
                    "{name} is taken to have the {first} first. A name such as lon_lat or lat_lon would say otherwise."
                ));
                *nested > 0
            }
        };
        Ok(Reading::Pair(position, if is_longitude_first { Axis::Longitude } else { Axis::Latitude }))
    }

    /// The columns that say east or west, and north or south. One alone must be named so, since it could be a heading.
    fn hemispheres(&self, coordinates: [usize; 2]) -> [Option<usize>; 2] {
        let found = [0, 1].map(|axis| {
            let is_hemisphere = |column: &Column| column.filled > 0 && column.hemispheres[axis] == column.filled;
            let columns = (0..self.columns.len()).filter(|at| is_hemisphere(&self.columns[*at]));
            let is_unsigned = self.columns[coordinates[axis]]
                .numbers
                .iter()
                .flat_map(|seen| seen.range)
                .all(|(least, _)| least >= 0.0);
            columns.min_by_key(|at| at.abs_diff(coordinates[axis] + 1)).filter(|_| is_unsigned)
        });
        let is_named = |at: &usize| self.columns[*at].has_word(&["w", "s", "ew", "ns", "hem", "hemisphere", "ref"]);
        found.map(|own| own.filter(|own| !found.contains(&None) || is_named(own)))
    }

    /// The first two columns of numbers whose names differ only as longitude and latitude do.
    fn named_pair(&self) -> Option<(usize, usize)> {
        let named = |words: &[&str]| -> Vec<(usize, String)> {
            let numeric = self
                .columns
                .iter()
                .enumerate()
                .filter(|(_, column)| column.numbers.iter().any(|seen| column.is_mostly(seen.count)));
            let rest = |column: &Column| {
                let name = format!("_{}_", column.name);
                let word = words
                    .iter()
                    .find(|word| name.contains(&format!("_{word}_")) || word.len() > 4 && name.contains(**word))?;
                (word.len() > 1 || column.name.len() == 1)
                    .then(|| name.replacen(&format!("_{word}_"), "__", 1).replacen(words[0], "", 1))
            };
            numeric.filter_map(|(position, column)| Some((position, rest(column)?))).collect()
        };
        let lons = named(&LONGITUDES);
        let lats = named(&LATITUDES);
        let pairs =
            lons.iter().flat_map(|lon| lats.iter().filter(move |lat| lat.1 == lon.1).map(move |lat| (lon.0, lat.0)));
        pairs.min_by_key(|(lon, lat)| {
            (self.columns[*lon].is_inner(), self.columns[*lon].name == "x" || self.columns[*lat].name == "y")
        })
    }

    fn point(&self, lon: usize, lat: usize, notes: &mut Vec<String>) -> Result<Reading> {
        let (lons, lon_mark) = self.numbers(lon)?;
        let (lats, lat_mark) = self.numbers(lat)?;
        let lon_name = &self.columns[lon].name;
        let lat_name = &self.columns[lat].name;
        let scale =
            [("e7", 1e7), ("e6", 1e6), ("e5", 1e5)].into_iter().find(|(word, _)| self.columns[lon].has_word(&[word]));
        let hemispheres = self.hemispheres([lon, lat]);
        let reading = Reading::Point([(lon, lon_mark, hemispheres[0]), (lat, lat_mark, hemispheres[1])].map(
            |(position, mark, hemisphere)| Coordinate {
                position,
                mark,
                hemisphere,
                scale: scale.map_or(1.0, |(_, scale)| scale),
            },
        ));
        if scale.is_some() {
            return Ok(reading);
        }
        let swap = format!("--lon {lat_name} --lat {lon_name}");
        ensure!(
            2 * (lons.beyond[1] + lats.beyond[1]) < lons.count.max(1),
            "columns {lon_name} and {lat_name} {PROJECTED}"
        );
        if lons.beyond[0] == 0 && 10 * lats.beyond[0] > lats.count {
            bail!(
                "columns {lon_name} and {lat_name} look swapped: {} latitudes are beyond 90. Give {swap}",
                lats.beyond[0]
            );
        }
        if let Some(((west, east), (south, north))) = lons.range.zip(lats.range) {
            if lons.beyond[0] == 0 && south < -65.0 && north <= 0.0 {
                notes.push(format!("The points reach Antarctica. If the columns are swapped, give {swap}."));
            } else if west < -180.0 || east > 180.0 || lats.beyond[0] > 0 {
                notes.push(format!("Some points are off the globe: {lon_name} is from {west} to {east}, and {lat_name} from {south} to {north}."));
            }
        }
        Ok(reading)
    }

    /// Of some columns of text, the one called `text` or else the wordiest, if that has phrases.
    pub fn keywords(&self, texts: impl Iterator<Item = usize>) -> Option<usize> {
        let rank = |at: &usize| (self.columns[*at].name == "text", self.columns[*at].words);
        texts.filter(|at| rank(at).0 || 2 * rank(at).1 > 3 * self.columns[*at].filled).max_by_key(rank)
    }
}
