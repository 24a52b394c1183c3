//! Numbers as people write them, with either decimal mark and with thousands separators.

use std::borrow::Cow;

use crate::load_formats::DecimalMark;

#[derive(Debug, Clone, PartialEq)]
pub struct Number<'a> {
    /// As SQL spells it.
    pub text: Cow<'a, str>,
    pub value: f64,
    /// Whether it is written with neither a fraction nor an exponent.
    pub is_integer: bool,
    /// Whether it has a leading zero or plus sign, as codes and telephone numbers do, or looks like `400e14`.
    pub is_padded: bool,
}

fn all_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

impl<'a> Number<'a> {
    /// Most numbers are spelt as in SQL already, and most text is plainly none.
    #[inline(always)]
    pub fn read(written: &'a str, mark: DecimalMark) -> Option<Self> {
        let unsigned = written.strip_prefix('-').unwrap_or(written);
        let whole = unsigned.bytes().take_while(u8::is_ascii_digit).count();
        let is_integer = match (&unsigned.as_bytes()[whole..], mark) {
            ([b'a'..=b'z' | b'A'..=b'Z', ..], _) if whole == 0 => return None,
            ([b'-' | b'/' | b':', ..], _) if whole > 0 => return None,
            _ if whole == 0 => return Self::respelled(written, mark),
            ([], _) => true,
            ([b'.', ..], DecimalMark::Point) if all_digits(&unsigned[whole + 1..]) => false,
            ([b'.', rest @ ..], DecimalMark::Comma)
                if rest.len() < 3 || rest.get(3).is_some_and(u8::is_ascii_digit) =>
            {
                return None;
            }
            _ => return Self::respelled(written, mark),
        };
        let value = fast_float2::parse(written).ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { text: written.into(), value, is_integer, is_padded: whole > 1 && unsigned.starts_with('0') })
    }

    fn respelled(written: &str, mark: DecimalMark) -> Option<Self> {
        // As accounts write negative amounts. Whole numbers so written are more often notes or codes.
        let amount = written.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).or(written.strip_suffix('-'));
        if let Some(amount) = amount.filter(|amount| amount.ends_with(|last: char| last.is_ascii_digit())) {
            return Self::respelled(&format!("-{amount}"), mark).filter(|number| !number.is_integer);
        }
        let (decimal, thousands) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
        let unsigned = written.strip_prefix(['-', '\u{2212}', '+']).unwrap_or(written);
        if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == decimal) {
            return None;
        }
        let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
        let (whole, fraction) = mantissa.split_once(decimal).unwrap_or((mantissa, ""));
        let mut text = String::with_capacity(written.len() + 1);
        text.extend(written.starts_with(['-', '\u{2212}']).then_some('-'));
        let mut groups = whole.split([thousands, '\'', '\u{2019}', ' ', '\u{a0}', '\u{202f}']);
        let first = groups.next().filter(|first| all_digits(first) && all_digits(fraction))?;
        text.push_str(first);
        for group in groups {
            let is_thousands = group.len() == 3 && all_digits(group) && first.len() <= 3 && !first.starts_with('0');
            if !is_thousands {
                return None;
            }
            text.push_str(group);
        }
        if whole.len() < mantissa.len() {
            text.extend([".", fraction]);
        }
        text.push_str(exponent);
        let is_integer = whole.len() == unsigned.len();
        // Programs write an exponent with a sign or after a fraction, and people write short ones such as 1e6.
        let is_hexadecimal =
            exponent.len() > 1 && all_digits(&exponent[1..]) && all_digits(mantissa) && written.len() > 3;
        let is_padded =
            first.len() > 1 && first.starts_with('0') || is_integer && written.starts_with('+') || is_hexadecimal;
        let value = text.parse().ok().filter(|value: &f64| value.is_finite())?;
        Some(Self { value, text: text.into(), is_integer, is_padded })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_short_way_reads_what_the_long_way_does() {
        let mut random = StdRng::seed_from_u64(21);
        let pieces = ["0", "1", "25", "007", "345", ".", ".", ",", "-", "+", "e", " ", ":", "/", "x", "\u{2212}"];
        for _ in 0..100_000 {
            let text: String = (0..random.random_range(0..6)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
            for mark in DecimalMark::ALL {
                assert_eq!(Number::read(&text, mark), Number::respelled(&text, mark), "{text}");
            }
        }
    }

    #[test]
    fn reads_each_spelling_under_each_mark() {
        for (written, expected) in [
            ("1,017,901", [Some(1_017_901.0), None]),
            ("1,234", [Some(1234.0), Some(1.234)]),
            ("0,125", [None, Some(0.125)]),
            ("\u{2212}1.234,5", [None, Some(-1234.5)]),
            ("1\u{a0}234.5e1", [Some(12345.0), None]),
            (".46", [Some(0.46), None]),
            ("(73.98)", [Some(-73.98), None]),
            ("1.073,5-", [None, Some(-1073.5)]),
            ("(15)", [None, None]),
            ("-1.5-", [None, None]),
            ("1.2.3", [None, None]),
            (".", [None, None]),
            ("1e999", [None, None]),
        ] {
            assert_eq!(
                DecimalMark::ALL.map(|mark| Number::read(written, mark).map(|number| number.value)),
                expected,
                "{written}"
            );
        }
    }
}
