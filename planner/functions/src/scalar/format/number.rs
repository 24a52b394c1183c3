//! Writes and reads a number by a template.

use bigdecimal::{BigDecimal, RoundingMode, Signed, ToPrimitive, Zero};
use stardb_types::value::numeric;
use stardb_types::{Error, Result, bail};

use super::template::{Pattern, Piece, pieces};
use super::{ordinal_suffix, roman};

const PATTERNS: &[&str] =
    &["EEEE", "FM", "MI", "PL", "PR", "RN", "SG", "TH", "0", "9", ",", ".", "B", "C", "D", "G", "L", "S", "V"];
const MAX_DIGITS: usize = 1000;
const ROMAN_WIDTH: usize = 15;

pub(super) struct Template<'a> {
    pieces: Vec<Piece<'a>>,
    /// The `9` and `0` before the point, and after it.
    whole: String,
    fraction: String,
    /// How many of `whole` follow a V, and so are powers of ten to multiply by.
    shift: usize,
}

impl<'a> Template<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        let mut template =
            Self { pieces: pieces(text, PATTERNS, false), whole: String::new(), fraction: String::new(), shift: 0 };
        let mut point = None;
        for name in template.names().collect::<Vec<_>>() {
            match (name, point) {
                ("9" | "0", Some("." | "D")) => template.fraction += name,
                ("9" | "0", _) => {
                    template.whole += name;
                    template.shift += usize::from(point.is_some());
                }
                ("." | "D" | "V", None) => point = Some(name),
                ("." | "D" | "V", Some(_)) => {
                    bail!(SyntaxError, "a number's template may have only one decimal point or \"V\"")
                }
                _ => {}
            }
        }
        let count = |names: &[&str]| template.names().filter(|name| names.contains(name)).count();
        if count(&["S", "PR"]) > 0 && count(&["S", "PR", "MI", "PL", "SG"]) > 1 {
            bail!(SyntaxError, "cannot use \"S\" or \"PR\" together with another sign");
        } else if template.has("EEEE") && count(&["EEEE", "B", "FM", "MI", "PL", "PR", "RN", "S", "SG", "V"]) > 1 {
            bail!(SyntaxError, "\"EEEE\" is incompatible with other formats");
        } else if template.pieces.len() > MAX_DIGITS {
            bail!(ProgramLimitExceeded, "a number's template may have at most {MAX_DIGITS} parts");
        }
        Ok(template)
    }

    fn names(&self) -> impl DoubleEndedIterator<Item = &'static str> {
        self.pieces
            .iter()
            .filter_map(|piece| if let Piece::Pattern(pattern) = piece { Some(pattern.name) } else { None })
    }

    fn has(&self, name: &str) -> bool {
        self.names().any(|known| known == name)
    }

    /// `reliable` is how many digits the value has if it is a float, which rounds its halves to even.
    pub fn write(&self, value: &BigDecimal, reliable: usize) -> String {
        let mode = if reliable == usize::MAX { RoundingMode::HalfUp } else { RoundingMode::HalfEven };
        if self.has("EEEE") {
            return self.scientific(value, mode);
        }
        let shifted = value * BigDecimal::new(1.into(), -(self.shift as i64));
        let whole_digits = shifted.with_scale_round(0, mode).abs().to_plain_string().len();
        let places = self.fraction.len().min(reliable.saturating_sub(whole_digits));
        let rounded = shifted.with_scale_round(places as i64, mode);
        let is_negative = if reliable == usize::MAX { rounded.is_negative() } else { value.is_negative() };
        let digits = rounded.abs().to_plain_string();
        let mut cells = self.cells(&digits, places, is_negative).into_iter();
        let is_trimmed = self.has("FM");
        let blank = if is_trimmed { "" } else { " " };
        let mut text = String::new();
        let mut follows_digit = false;
        for piece in &self.pieces {
            match *piece {
                Piece::Literal(character, _) => text.push(character),
                Piece::Pattern(Pattern { name, spelling, .. }) => match name {
                    "9" | "0" | "." | "D" if !self.has("RN") => {
                        let cell = cells.next().unwrap_or_default();
                        follows_digit = cell.contains(|character: char| character.is_ascii_digit() || character == '#');
                        text += &cell;
                    }
                    "," | "G" => text += if follows_digit { "," } else { blank },
                    "L" => text.push(' '),
                    "MI" => text += if is_negative { "-" } else { blank },
                    "PL" => text += if is_negative { blank } else { "+" },
                    "SG" => text += if is_negative { "-" } else { "+" },
                    "TH" if !is_negative && !self.has(".") && !self.has("D") && digits.len() <= self.whole.len() => {
                        text += &ordinal_suffix(&digits, spelling == "TH")
                    }
                    "RN" => {
                        let number =
                            value.with_scale_round(0, mode).to_u32().filter(|number| (1..4000).contains(number));
                        let letters =
                            format!("{:>1$}", number.map_or("#".repeat(ROMAN_WIDTH), roman), blank.len() * ROMAN_WIDTH);
                        text += &if spelling == "RN" { letters } else { letters.to_lowercase() };
                    }
                    _ => {}
                },
            }
        }
        text
    }

    /// What is written for each digit of the template and for its point, with the signs that go next to the number.
    fn cells(&self, digits: &str, places: usize, is_negative: bool) -> Vec<String> {
        let is_trimmed = self.has("FM");
        let (mut whole, mut fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let marks = ["#".repeat(self.whole.len()), "#".repeat(places)];
        if whole.len() > self.whole.len() {
            (whole, fraction) = (&marks[0], &marks[1]);
        }
        if is_trimmed {
            let forced = self.fraction.rfind('0').map_or(0, |last| last + 1);
            fraction = &fraction[..fraction.trim_end_matches('0').len().max(forced).min(fraction.len())];
        }
        if whole == "0" && places > 0 && !self.whole.contains('0') && !(is_trimmed && fraction.is_empty()) {
            whole = "";
        }
        let forced = self.whole.len() - self.whole.find('0').unwrap_or(self.whole.len());
        let whole = format!("{whole:0>forced$}");
        let blanks = self.whole.len() - whole.len();
        let point = if places > 0 || whole.starts_with('#') && (self.has(".") || self.has("D")) { "." } else { "" };
        let mut cells = vec![if is_trimmed { String::new() } else { " ".to_owned() }; blanks];
        cells.extend(whole.chars().chain(point.chars()).chain(fraction.chars()).map(String::from));
        let sign = if is_negative { "-" } else { "+" };
        let blank = if is_trimmed { "" } else { " " };
        let is_sign_last = self.names().skip_while(|name| *name != "S").all(|name| !matches!(name, "9" | "0"))
            || self.names().take_while(|name| *name != "S").any(|name| matches!(name, "." | "D"));
        let (before, after) = match (self.has("S"), self.has("PR"), is_negative) {
            (true, ..) if is_sign_last => ("", sign),
            (true, ..) => (sign, ""),
            (_, true, true) => ("<", ">"),
            (_, true, false) => (blank, blank),
            _ if self.has("MI") || self.has("SG") => ("", ""),
            (.., true) => ("-", ""),
            (.., false) => (blank, ""),
        };
        if let Some(first) = cells.get_mut(blanks) {
            first.insert_str(0, before);
        }
        if let Some(last) = cells.last_mut() {
            last.push_str(after);
        }
        cells
    }

    fn scientific(&self, value: &BigDecimal, mode: RoundingMode) -> String {
        let mut exponent = value.order_of_magnitude();
        let mantissa = |exponent: i64| {
            (value.abs() * BigDecimal::new(1.into(), exponent)).with_scale_round(self.fraction.len() as i64, mode)
        };
        // A float that rounds up to ten gets the next exponent, where a numeric does not.
        exponent += i64::from(mode == RoundingMode::HalfEven && mantissa(exponent) >= 10);
        let exponent = if value.is_zero() { 0 } else { exponent };
        format!(
            "{}{}e{exponent:+03}",
            if value.is_negative() { '-' } else { ' ' },
            mantissa(exponent).to_plain_string()
        )
    }

    /// Each pattern takes one character, after a space and a sign if it is a digit's.
    pub fn read(&self, text: &str) -> Result<Option<BigDecimal>> {
        if self.has("RN") || self.has("EEEE") {
            return Err(Error::unsupported("reading the pattern RN or EEEE"));
        }
        let mut rest = text.chars().peekable();
        let mut digits = String::new();
        let mut is_negative = false;
        let is_mark = |character: &char| !character.is_ascii_digit() && !"+-.,".contains(*character);
        for piece in &self.pieces {
            let name = if let Piece::Pattern(pattern) = piece { pattern.name } else { "" };
            match name {
                "9" | "0" | "." | "D" => {
                    rest.next_if_eq(&' ');
                    if digits.is_empty() && matches!(name, "9" | "0") {
                        is_negative |= rest
                            .next_if(|next| "+-".contains(*next) || *next == '<' && self.has("PR"))
                            .is_some_and(|sign| sign != '+');
                    }
                    let places = digits.split_once('.').map(|(_, fraction)| fraction.len());
                    match rest.next() {
                        Some(digit @ '0'..='9') if places.is_none_or(|places| places < self.fraction.len()) => {
                            digits.push(digit)
                        }
                        Some('.') if places.is_none() && (self.has(".") || self.has("D")) => digits.push('.'),
                        Some('-') => {
                            is_negative |= !digits.is_empty() && (self.has("MI") || self.has("PL") || self.has("SG"))
                        }
                        _ => {}
                    }
                    if self.has("S") && !digits.is_empty() {
                        is_negative |= rest.next_if(|next| "+-".contains(*next)) == Some('-');
                    }
                }
                "," | "G" => _ = rest.next_if_eq(&','),
                "MI" | "PL" | "SG" => {
                    is_negative |= rest.next_if(|next| "+-".contains(*next) || is_mark(next)) == Some('-')
                }
                "L" | "TH" => (0..name.len()).for_each(|_| _ = rest.next_if(is_mark)),
                "" => _ = rest.next(),
                _ => {}
            }
        }
        if self.pieces.is_empty() {
            return Ok(None);
        }
        if digits.split('.').next().unwrap_or_default().trim_start_matches('0').len() > self.whole.len() {
            bail!(NumericValueOutOfRange, "numeric field overflow");
        }
        let value = numeric::parse(&digits)? * BigDecimal::new(1.into(), self.shift as i64);
        Ok(Some(if is_negative { -value } else { value }))
    }
}
