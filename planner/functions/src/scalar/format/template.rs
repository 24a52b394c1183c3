//! Cuts a template into its patterns and the characters between them.

use stardb_storage::interrupt;

/// Longest first, so that a pattern is not taken for a shorter one that it starts with.
pub(super) const TIME_PATTERNS: &[&str] = &[
    "MONTH", "Y,YYY", "SSSSS", "HH24", "HH12", "YYYY", "IYYY", "IDDD", "SSSS", "A.M.", "P.M.", "A.D.", "B.C.", "MON",
    "DAY", "DDD", "YYY", "IYY", "TZH", "TZM", "FF1", "FF2", "FF3", "FF4", "FF5", "FF6", "FX", "HH", "MI", "SS", "MS",
    "US", "AM", "PM", "AD", "BC", "CC", "DY", "DD", "ID", "IW", "IY", "MM", "OF", "RM", "TZ", "WW", "YY", "D", "I",
    "J", "Q", "W", "Y",
];

#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    /// A character that stands for itself, and whether it is within double quotes.
    Literal(char, bool),
    Pattern(Pattern<'a>),
}

#[derive(Clone, Copy)]
pub(super) struct Pattern<'a> {
    pub name: &'static str,
    pub spelling: &'a str,
    /// Whether FM before it removes its padding.
    pub is_trimmed: bool,
    /// The TH or th after it.
    pub ordinal: Option<&'a str>,
}

fn take<'a>(rest: &mut &'a str, spellings: &[&str]) -> Option<&'a str> {
    let taken;
    (taken, *rest) = rest.split_at(spellings.iter().find(|spelling| rest.starts_with(**spelling))?.len());
    Some(taken)
}

/// Whether a template starts with a pattern in capitals or in small letters, or with a name that has one capital.
fn starts_with(template: &str, name: &str) -> bool {
    let initial = template.bytes().next().map(|initial| initial.to_ascii_uppercase());
    initial == name.bytes().next()
        && template.get(..name.len()).is_some_and(|start| {
            let lower = if matches!(name, "MONTH" | "MON" | "DAY" | "DY") {
                &start[start.ceil_char_boundary(1)..]
            } else {
                start
            };
            start == name || start.eq_ignore_ascii_case(name) && !lower.contains(char::is_uppercase)
        })
}

/// Only the patterns of a time have prefixes and suffixes.
pub(super) fn pieces<'a>(mut rest: &'a str, patterns: &[&'static str], has_affixes: bool) -> Vec<Piece<'a>> {
    let mut pieces = Vec::new();
    let mut is_quoted = false;
    loop {
        interrupt::tick();
        let prefix = if has_affixes && !is_quoted { take(&mut rest, &["FM", "fm", "TM", "tm"]) } else { None };
        if let Some(name) = patterns.iter().find(|name| !is_quoted && starts_with(rest, name)) {
            let spelling;
            (spelling, rest) = rest.split_at(name.len());
            let is_name = name.starts_with("MON") || matches!(*name, "DAY" | "DY");
            let is_trimmed = prefix.is_some_and(|prefix| is_name || prefix.eq_ignore_ascii_case("FM"));
            let ordinal = if has_affixes { take(&mut rest, &["TH", "th"]) } else { None };
            pieces.push(Piece::Pattern(Pattern { name, spelling, is_trimmed, ordinal }));
            continue;
        }
        let mut characters = rest.chars();
        match characters.next() {
            None => return pieces,
            Some('"') => is_quoted = !is_quoted,
            Some('\\') if is_quoted || rest.starts_with("\\\"") => {
                pieces.push(Piece::Literal(characters.next().unwrap_or('\\'), is_quoted))
            }
            Some(character) => pieces.push(Piece::Literal(character, is_quoted)),
        }
        rest = characters.as_str();
    }
}
