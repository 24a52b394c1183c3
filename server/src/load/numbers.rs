//! Numbers as people write them, with either decimal mark and with thousands separators.

use crate::load_formats::DecimalMark;

pub(super) struct Number {
    /// As SQL spells it.
    pub text: String,
    pub value: f64,
    /// Whether it is written with neither a fraction nor an exponent.
    pub is_integer: bool,
    /// Whether it has a leading zero or plus sign, as codes and telephone numbers do.
    pub is_padded: bool,
}

fn all_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

impl Number {
    pub fn read(written: &str, mark: DecimalMark) -> Option<Self> {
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
        let is_padded = first.len() > 1 && first.starts_with('0') || is_integer && written.starts_with('+');
        Some(Self { value: text.parse().ok().filter(|value: &f64| value.is_finite())?, text, is_integer, is_padded })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_spelling_under_each_mark() {
        for (written, expected) in [
            ("1,017,901", [Some(1_017_901.0), None]),
            ("1,234", [Some(1234.0), Some(1.234)]),
            ("0,125", [None, Some(0.125)]),
            ("\u{2212}1.234,5", [None, Some(-1234.5)]),
            ("1\u{a0}234.5e1", [Some(12345.0), None]),
            (".46", [Some(0.46), None]),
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
