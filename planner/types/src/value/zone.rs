//! Time zones: between instants and what a wall clock shows.

use serde::{Deserialize, Serialize};
use stardb_storage::Micros;

use super::datetime::{DAY, SECOND};
use super::zone_rules::NamedZone;

const MAX_OFFSET: i32 = 16 * 3600;
/// From March 2011 to October 2014, in seconds since 1970.
const MOSCOW_AHEAD: std::ops::Range<i64> = 1_301_180_400..1_414_274_400;

/// Abbreviations, with their minutes east of UTC, as PostgreSQL's default set has them.
const ABBREVIATIONS: &[(&str, i32)] = &[
    ("z", 0),
    ("zulu", 0),
    ("ut", 0),
    ("utc", 0),
    ("gmt", 0),
    ("wet", 0),
    ("bst", 60),
    ("cet", 60),
    ("cest", 120),
    ("met", 60),
    ("mest", 120),
    ("mez", 60),
    ("mesz", 120),
    ("eet", 120),
    ("eest", 180),
    ("sast", 120),
    ("ist", 120),
    ("hkt", 480),
    ("awst", 480),
    ("jst", 540),
    ("kst", 540),
    ("acst", 570),
    ("aest", 600),
    ("aedt", 660),
    ("nzst", 720),
    ("nzdt", 780),
    ("nst", -210),
    ("ndt", -150),
    ("ast", -240),
    ("adt", -180),
    ("est", -300),
    ("edt", -240),
    ("cst", -360),
    ("cdt", -300),
    ("mst", -420),
    ("mdt", -360),
    ("pst", -480),
    ("pdt", -420),
    ("akst", -540),
    ("akdt", -480),
    ("hst", -600),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Zone {
    /// Seconds east of UTC.
    Fixed(i32),
    Named(NamedZone),
    /// The abbreviation MSK, which has meant two offsets.
    MoscowTime,
}

impl Default for Zone {
    fn default() -> Self {
        Self::Fixed(0)
    }
}

impl Zone {
    /// Reads a zone's name, or a POSIX offset such as `GMT-05:30`, whose sign counts westward. `GMT+0200` is
    /// neither: JavaScript writes it, and means eastward.
    pub fn parse(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case("utc") {
            return Some(Self::default());
        }
        if let Some(zone) = NamedZone::find(name) {
            return Some(Self::Named(zone));
        }
        let offset = match name.strip_prefix('<') {
            Some(quoted) => quoted.split_once('>')?.1,
            None => name.trim_start_matches(|letter: char| letter.is_ascii_alphabetic()),
        };
        let hours = offset.trim_start_matches(['+', '-']).split(':').next()?;
        Self::parse_offset(offset).filter(|_| hours.len() <= 2).map(|west| Self::Fixed(-west))
    }

    /// Reads a zone where an abbreviation may stand for one.
    pub fn parse_in_value(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case("msk") {
            return Some(Self::MoscowTime);
        } else if name.eq_ignore_ascii_case("sgt") {
            return Self::parse("Asia/Singapore");
        }
        let known = ABBREVIATIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        known.map(|(_, minutes)| Self::Fixed(minutes * 60)).or_else(|| Self::parse(name))
    }

    /// Reads `+5`, `-0530`, `+05:30` or `+05:30:15` as seconds.
    pub fn parse_offset(text: &str) -> Option<i32> {
        let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
        if !digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b':') {
            return None;
        }
        let parts = digits.split(':').map(str::parse).collect::<Result<Vec<u16>, _>>().ok()?;
        let [hours, minutes, seconds] = match parts[..] {
            [packed] if digits.len() > 2 => [packed / 100, packed % 100, 0],
            [hours] => [hours, 0, 0],
            [hours, minutes] => [hours, minutes, 0],
            [hours, minutes, seconds] => [hours, minutes, seconds],
            _ => return None,
        }
        .map(i32::from);
        let total = hours * 3600 + minutes * 60 + seconds;
        (minutes < 60 && seconds < 60 && total < MAX_OFFSET).then_some(if text.starts_with('-') {
            -total
        } else {
            total
        })
    }

    /// Seconds east of UTC at an instant.
    #[inline]
    pub fn offset_at(&self, instant: Micros) -> i32 {
        match self {
            Self::Fixed(seconds) => *seconds,
            Self::Named(zone) => zone.offset_at(instant),
            Self::MoscowTime => 3600 * if MOSCOW_AHEAD.contains(&(instant / SECOND)) { 4 } else { 3 },
        }
    }

    /// The zone's abbreviation at an instant, such as `EST`.
    pub fn abbreviation_at(&self, instant: Micros) -> String {
        match self {
            Self::Fixed(0) => "UTC".to_owned(),
            Self::Fixed(seconds) => super::datetime::offset_text(*seconds),
            Self::Named(zone) => zone.abbreviation_at(instant),
            Self::MoscowTime => "MSK".to_owned(),
        }
    }

    /// The wall-clock time of an instant. Infinities stay as they are.
    #[inline]
    pub fn to_local(&self, instant: Micros) -> Micros {
        match instant {
            Micros::MIN | Micros::MAX => instant,
            _ => instant.saturating_add(Micros::from(self.offset_at(instant)) * SECOND),
        }
    }

    /// The instant of a wall-clock time. As in PostgreSQL, a time that is skipped takes the offset
    /// from before the change, and one that occurs twice the offset from after it.
    #[inline]
    pub fn to_instant(&self, local: Micros) -> Micros {
        if matches!(local, Micros::MIN | Micros::MAX) {
            return local;
        }
        let at = |offset: i32| local.saturating_sub(Micros::from(offset) * SECOND);
        if *self == Self::MoscowTime {
            return at(self.offset_at(at(3 * 3600)));
        }
        let after = self.offset_at(local.saturating_add(DAY));
        if self.offset_at(at(after)) == after { at(after) } else { at(self.offset_at(local.saturating_sub(DAY))) }
    }
}
