//! Finds the EPSG code of a reference system that a .prj file spells out, mostly in Esri's words and without a code.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;
use stardb_functions::scalar::reference_systems::{WEB_MERCATOR, definition};
use stardb_storage::space::WGS84;

use super::OGR;

/// Esri's names of datums that are within a metre or two of WGS 84, as letters and digits.
const NEAR_WGS84: [&str; 7] = ["wgs1984", "wgs84", "northamerican1983", "etrs1989", "gda1994", "gda2020", "sirgas2000"];
/// Esri's names of projections, each with that of the register.
const ALIASES: [(&str, &str); 3] = [
    ("gausskruger", "transversemercator"),
    ("doublestereographic", "obliquestereographic"),
    ("albers", "albersconicequalarea"),
];

/// What two texts of one system have in common.
struct Description {
    projection: Option<String>,
    datum: String,
    /// The spheroid's size and flattening, the last unit, and then the parameters that say something, by their size.
    numbers: Vec<f64>,
}

impl Description {
    fn of(text: &str) -> Self {
        static PARTS: LazyLock<Regex> = LazyLock::new(|| {
            let part = r#"(PROJECTION|DATUM|SPHEROID|PRIMEM|PARAMETER|UNIT) *\[ *"([^"]*)"(?:, *([-+.0-9eE]+))?(?:, *([-+.0-9eE]+))?"#;
            Regex::new(part).expect("the pattern is valid")
        });
        let (mut projection, mut datum, mut numbers, mut parameters, mut unit) =
            (None, String::new(), Vec::new(), Vec::new(), 1.0);
        for part in PARTS.captures_iter(text) {
            let name =
                part[2].trim_start_matches("D_").to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
            let mut given = [3, 4].into_iter().filter_map(|group| part.get(group)?.as_str().parse::<f64>().ok());
            match &part[1] {
                "PROJECTION" => {
                    let name = name.trim_end_matches("1sp").trim_end_matches("2sp");
                    projection =
                        Some(ALIASES.iter().find(|(esri, _)| *esri == name).map_or(name, |(_, own)| own).to_owned());
                }
                "DATUM" => datum = name,
                "SPHEROID" => numbers.extend(given),
                "UNIT" => unit = given.next().unwrap_or(unit),
                _ => parameters.extend(given.filter(|value| ![0.0, 1.0].contains(value))),
            }
        }
        parameters.sort_by(f64::total_cmp);
        parameters.dedup();
        Self { projection, datum, numbers: [numbers, vec![unit], parameters].concat() }
    }

    fn is_like(&self, other: &Self) -> bool {
        let is_near = |(own, other): (&f64, &f64)| (own - other).abs() <= 2e-8 * own.abs();
        self.projection == other.projection
            && self.numbers.len() == other.numbers.len()
            && self.numbers.iter().zip(&other.numbers).all(is_near)
    }
}

pub(super) fn srid_of(text: &str) -> Result<i32> {
    let own = Description::of(text);
    let is_near_wgs84 = NEAR_WGS84.iter().any(|name| own.datum.starts_with(name));
    let code = text
        .trim()
        .rsplit_once(r#"AUTHORITY["EPSG",""#)
        .and_then(|(_, rest)| rest.strip_suffix(r#""]]"#)?.parse().ok());
    match (code, own.projection.as_deref()) {
        (Some(code), _) => return Ok(code),
        (_, Some("mercatorauxiliarysphere")) => return Ok(WEB_MERCATOR),
        (_, None) if is_near_wgs84 && text.trim_start().starts_with("GEOGCS") => return Ok(WGS84),
        _ => {}
    }
    let known = (0..=u16::MAX.into()).filter_map(|code| Some((code, Description::of(definition(code)?.1))));
    let alike = Vec::from_iter(known.filter(|(_, other)| own.is_like(other)));
    let is_modern = |datum: &str| {
        ["northamericandatum1983", "europeanterrestrial", "wgs1984", "geocentricdatumofaustralia"]
            .iter()
            .any(|name| datum.starts_with(name))
    };
    let by_datum = alike.iter().find(|(_, other)| other.datum == own.datum);
    let by_datum = by_datum.or(alike.iter().find(|(_, other)| is_near_wgs84 && is_modern(&other.datum)));
    match by_datum.or(alike
        .first()
        .filter(|(_, first)| own.projection.is_some() && alike.iter().all(|(_, other)| other.datum == first.datum)))
    {
        Some((code, _)) => Ok(*code),
        None => bail!(
            "its reference system, {}, has no known EPSG code. {OGR}, with -t_srs EPSG:4326",
            text.split('"').nth(1).unwrap_or("unnamed")
        ),
    }
}
