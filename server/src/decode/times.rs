//! Dates and times as files spell them. The server's own parser reads them once they are in a form that it knows.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use stardb_storage::{Micros, Type};
use stardb_types::value::{Locale, Value, Zone};

use crate::load_formats::DateOrder;

pub const DAY: Micros = 86_400_000_000;

pub fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

/// Whether a cell is a time of day.
pub fn is_clock(text: &str) -> bool {
    static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"^(?i)[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)? ?([ap]m)? ?(z|utc|[+-][0-9:]{2,5})?$")
    });
    text.bytes().take(3).any(|byte| byte == b':') && CLOCK.is_match(text)
}

/// Whether a cell is plainly meant as a date, whatever its column is called. `1.2.10` and `20230101` are not.
pub fn is_plainly_date(text: &str) -> bool {
    static DATE: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"[:/]|[a-zA-Z]{3}|[-.](19|20)[0-9]{2}|(19|20)[0-9]{2}[-.]"));
    starts_with_year(text) && matches!(&text[..2], "19" | "20") || DATE.is_match(text)
}

/// Whether a cell starts as an ISO date does, so that the order of month and day is not in question.
pub fn starts_with_year(text: &str) -> bool {
    matches!(text.as_bytes(), [b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', b'-', b'0'..=b'9', ..])
}

/// The outer numbers of a date such as `24/03/04`, either of which could be its year.
pub fn short_ends(text: &str) -> Option<[u32; 2]> {
    static SHORT: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^([0-9]{2})[-/.](?:0[1-9]|1[0-2]|[a-zA-Z]{3})[-/.]([0-9]{2})(?:$|[ T])"));
    let [first, last] = SHORT.captures(text)?.extract().1.map(|digits| digits.parse().ok());
    Some([first?, last.filter(|day| (1..=31).contains(day))?])
}

fn respelled(text: &str) -> Option<Cow<'_, str>> {
    static FRACTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"(:[0-9]{2}:[0-9]{2}),([0-9])"));
    // JavaScript's GMT+0200 is east of Greenwich, where POSIX's would be west.
    static OFFSET: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:GMT|UTC)([+-][0-9:]{1,5})(?: \(.*\))?$"));
    if text.contains(['G', 'U'])
        && let offset @ Cow::Owned(_) = OFFSET.replace(text, "$1")
    {
        return Some(offset);
    } else if starts_with_year(text) && !text.contains(',') {
        return Some(text.into());
    }
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    match digits {
        0..3 => None,
        _ if digits < text.len() && text.contains(',') => Some(FRACTION.replace(text, "$1.$2")),
        _ if digits < text.len() => Some(text.into()),
        8 | 10 | 12 | 14 if matches!(&text[..2], "19" | "20") => {
            Some(format!("{} {:0<6}", &text[..8], &text[8..]).into())
        }
        _ => None,
    }
}

/// A cell as a date, a timestamp or an instant, by the type.
pub fn read(text: &str, data_type: &Type, order: DateOrder, zone: Zone) -> Result<i64, String> {
    let text = respelled(text).ok_or("it is not a date or a time")?;
    let locale = Locale { zone, day_first: order == DateOrder::Dmy, ..Locale::default() };
    Value::parse(&text, data_type, &locale)
        .map(|value| value.int())
        .map_err(|_| "it is not a date or a time".to_owned())
}

/// The units of a count since 1970: the microseconds in each, and its name.
pub const EPOCH_UNITS: [(f64, &str); 4] =
    [(1e6, "seconds"), (1e3, "milliseconds"), (1.0, "microseconds"), (1e-3, "nanoseconds")];

/// Guesses which of those units a count has: the one that puts it between 1979 and 2103.
pub fn epoch_unit(count: f64) -> Option<usize> {
    EPOCH_UNITS.iter().position(|(micros, _)| (3e14..4.2e15).contains(&(count * micros)))
}

pub fn write(time: i64, data_type: &Type) -> String {
    Value::Int(time).to_text(data_type, &Locale::default())
}
