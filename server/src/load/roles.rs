//! Finds the columns of a file that hold its rows' time, place and text.

use anyhow::{Result, bail, ensure};
use stardb_storage::{ShapeKind, ShapeType, Type};

use super::inference::Inference;
use super::json::GEOMETRY;
use super::reading::Reading;
use super::survey::Column;

const PARTS: [&[&str]; 6] =
    [&["year", "yr"], &["month", "mo"], &["day", "dy"], &["hour", "hr"], &["minute", "min"], &["second", "sec"]];
const LONGITUDES: [&str; 5] = ["longitude", "lon", "lng", "long", "x"];
const LATITUDES: [&str; 3] = ["latitude", "lat", "y"];
const PROJECTED: &str = "look projected, not like longitude and latitude. Convert them to WGS 84, or give --no-point";

impl Inference<'_> {
    pub fn event_time(&self, given: &[String]) -> Result<Option<Reading>> {
        let positions = given.iter().map(|name| self.position(name)).collect::<Result<Vec<_>>>()?;
        Ok(match positions[..] {
            [] => match (0..self.columns.len()).find_map(|at| self.time(at, Column::is_mostly).transpose()) {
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

    /// Joins a column of dates with the nearest column of times of day.
    fn with_clock(&self, reading: Reading) -> Reading {
        let Reading::Time(date, order) = reading else { return reading };
        let clocks = (0..self.columns.len()).rev().filter(|at| self.columns[*at].is_mostly(self.columns[*at].clocks));
        let clocks = clocks.filter(|at| at.abs_diff(date) == 1 || self.columns[*at].is_named_time);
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
        let shapes = |column: &Column| column.is_mostly(column.shapes);
        let pair = match (&self.options.lon, &self.options.lat) {
            _ if self.options.no_point => return Ok(None),
            (Some(lon), Some(lat)) => Some((self.position(lon)?, self.position(lat)?)),
            _ if self
                .columns
                .iter()
                .any(|column| shapes(column) && (column.header == GEOMETRY || column.points < column.shapes)) =>
            {
                None
            }
            _ => self.named_pair(),
        };
        let geometry = |declared: ShapeType| Type::Geometry(Some(declared), Some(4326));
        if let Some((lon, lat)) = pair {
            return Ok(Some((self.point(lon, lat, notes)?, geometry(ShapeType::POINT))));
        }
        let feature = self.columns.iter().position(|column| column.header == GEOMETRY);
        let Some(position) = feature.or_else(|| self.columns.iter().position(shapes)) else { return Ok(None) };
        let column = &self.columns[position];
        ensure!(
            !column.is_mostly(column.off_globe),
            "the shapes in column {} have their axes swapped, or {PROJECTED}",
            column.name
        );
        if column.off_globe > 0 {
            notes.push(format!("{} shapes are off the globe. Are their axes swapped?", column.off_globe));
        }
        let kind = (column.points == column.shapes).then_some(ShapeKind::Point);
        let dimensions = column.dimensions.first().copied().unwrap_or_default();
        let data_type =
            if column.dimensions.len() > 1 { Type::GEOMETRY } else { geometry(ShapeType { kind, dimensions }) };
        Ok(Some((Reading::Literal(position), data_type)))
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
        pairs.min_by_key(|(lon, lat)| self.columns[*lon].name == "x" || self.columns[*lat].name == "y")
    }

    fn point(&self, lon: usize, lat: usize, notes: &mut Vec<String>) -> Result<Reading> {
        let (lons, lon_mark) = self.numbers(lon)?;
        let (lats, lat_mark) = self.numbers(lat)?;
        let lon_name = &self.columns[lon].name;
        let lat_name = &self.columns[lat].name;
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
        Ok(Reading::Point([(lon, lon_mark), (lat, lat_mark)]))
    }

    /// Of some columns of text, the one called `text` or else the wordiest, if that has phrases.
    pub fn keywords(&self, texts: impl Iterator<Item = usize>) -> Option<usize> {
        let rank = |at: &usize| (self.columns[*at].name == "text", self.columns[*at].words);
        texts.filter(|at| rank(at).0 || 2 * rank(at).1 > 3 * self.columns[*at].filled).max_by_key(rank)
    }
}
