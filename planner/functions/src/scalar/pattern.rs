//! Regular expressions, SIMILAR TO and LIKE, in PostgreSQL's syntax and with its preference for the longest match.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use fancy_regex::Regex;
use regex_automata::{Anchored, Input, MatchKind, meta};
use stardb_storage::interrupt;
use stardb_types::{Code, Error, Result, bail};

/// The bytes that each group has matched, the whole match first.
pub(super) type Groups = Vec<Option<Range<usize>>>;

pub(super) struct Pattern {
    regex: Regex,
    /// Finds where the matches from some place end, and the groups of a match that ends where the text does. A pattern
    /// without a choice to make, or that needs backtracking, has none.
    ends: Option<(meta::Regex, meta::Regex)>,
    /// Whether it takes the shortest match, and not the longest.
    is_lazy: bool,
}

fn invalid(reason: impl std::fmt::Display) -> Error {
    Code::InvalidRegularExpression.error(format_args!("invalid regular expression: {reason}"))
}

fn failed(error: fancy_regex::Error) -> Error {
    match error {
        fancy_regex::Error::ParseError(_, reason) => invalid(reason.to_string().to_lowercase()),
        fancy_regex::Error::RuntimeError(_) => invalid("regular expression is too complex"),
        _ => invalid("it cannot be compiled, or is too large"),
    }
}

/// A pattern with the options of a `flags` argument but `g`. The last few are kept, since most are constants.
pub(super) fn compiled(source: &str, flags: &str) -> Result<Rc<Pattern>> {
    const KEPT: usize = 8;
    thread_local!(static RECENT: RefCell<Vec<(String, String, Rc<Pattern>)>> = const { RefCell::new(Vec::new()) });
    let known = RECENT.with_borrow(|recent| {
        recent.iter().find(|known| known.0 == source && known.1 == flags).map(|known| known.2.clone())
    });
    if let Some(pattern) = known {
        return Ok(pattern);
    }
    let (translated, preference) = translate(source, flags)?;
    let ends = || {
        let all = meta::Regex::builder()
            .configure(meta::Config::new().match_kind(MatchKind::All).backtrack(false).onepass(false))
            .build(&translated)
            .ok()?;
        Some((all, meta::Regex::new(&format!(r"(?:{translated})\z")).ok()?))
    };
    let pattern = Rc::new(Pattern {
        regex: Regex::new(&translated).map_err(failed)?,
        ends: preference.and_then(|_| ends()),
        is_lazy: preference == Some(Preference::Shortest),
    });
    RECENT.with_borrow_mut(|recent| {
        recent.truncate(KEPT - 1);
        recent.insert(0, (source.to_owned(), flags.to_owned(), pattern.clone()));
    });
    Ok(pattern)
}

#[derive(Clone, Copy, PartialEq)]
enum Preference {
    Longest,
    Shortest,
}

/// A pattern's first quantifier decides which match it takes, and an alternation takes the longest.
#[derive(Default)]
struct Preferences {
    /// That of the innermost open group, once it has one.
    own: Option<Preference>,
    /// That of the group which has just ended, unless a quantifier follows, and whether the group captures.
    ended: Option<(Option<Preference>, bool)>,
    outer: Vec<(Option<Preference>, bool)>,
}

impl Preferences {
    /// Takes in the start of an atom, a bracket, a bar or a quantifier. `rest` is what follows its first character.
    fn note(&mut self, character: char, rest: &str) -> Result<()> {
        let ended = self.ended.take();
        let inner = ended.and_then(|(inner, _)| inner);
        let bounds =
            rest.split_once('}').filter(|_| character == '{' && rest.starts_with(|digit: char| digit.is_ascii_digit()));
        let after = bounds.map_or(rest, |(_, after)| after);
        let is_quantifier = "*+?".contains(character) || bounds.is_some_and(|(bounds, _)| bounds.contains(','));
        let asked =
            is_quantifier.then_some(if after.starts_with('?') { Preference::Shortest } else { Preference::Longest });
        if asked.zip(inner).is_some_and(|(asked, inner)| asked != inner)
            && ended.is_some_and(|(_, captures)| captures)
            && bounds.is_some()
        {
            return Err(Error::unsupported("a bound that is greedy where its capturing group is not, or the reverse,"));
        }
        self.own = self.own.or(asked).or(inner);
        match character {
            '|' => self.own = Some(Preference::Longest),
            '(' => self.outer.push((self.own.take(), !rest.starts_with('?'))),
            ')' => {
                let (outer, captures) = self.outer.pop().unwrap_or_default();
                self.ended = Some((std::mem::replace(&mut self.own, outer), captures));
            }
            _ => {}
        }
        Ok(())
    }
}

/// The same pattern in the `regex` crate's syntax, and the match that it prefers if that may not be the crate's first.
fn translate(mut source: &str, flags: &str) -> Result<(String, Option<Preference>)> {
    let mut flags = flags.to_owned();
    if let Some(rest) = source.strip_prefix("***=") {
        flags.push('q');
        source = rest;
    } else if let Some((options, rest)) = source.strip_prefix("(?").and_then(|rest| rest.split_once(')'))
        && options.chars().all(|option| option.is_ascii_alphabetic())
        && !flags.contains('q')
    {
        flags += options;
        source = rest;
    }
    let [mut ignores_case, mut stops_at_lines, mut anchors_at_lines, mut is_expanded, mut is_literal] = [false; 5];
    for flag in flags.chars() {
        match flag {
            'i' | 'c' => ignores_case = flag == 'i',
            'm' | 'n' | 'p' | 'w' | 's' => {
                stops_at_lines = matches!(flag, 'm' | 'n' | 'p');
                anchors_at_lines = matches!(flag, 'm' | 'n' | 'w');
            }
            'x' | 't' => is_expanded = flag == 'x',
            'q' => is_literal = true,
            'g' => {}
            'b' | 'e' => return Err(Error::unsupported("a basic or extended regular expression")),
            _ => bail!(InvalidParameterValue, "invalid regular expression option: \"{flag}\""),
        }
    }
    let options = [(ignores_case, "(?i)"), (!stops_at_lines, "(?s)"), (anchors_at_lines, "(?m)")];
    let mut out: String = options.into_iter().filter_map(|(is_on, option)| is_on.then_some(option)).collect();
    if is_literal {
        return Ok((out + &fancy_regex::escape(source), None));
    }
    let mut preferences = Preferences::default();
    let mut rest = source;
    while let Some(character) = rest.chars().next() {
        interrupt::tick();
        rest = &rest[character.len_utf8()..];
        if character != '?' || !out.ends_with('(') || out.ends_with(r"\(") {
            preferences.note(character, rest)?;
        }
        match character {
            '\\' => out += &escape(&mut rest, false)?,
            '[' if rest.starts_with("[:<:]]") || rest.starts_with("[:>:]]") => {
                out += if rest.starts_with("[:<") { r"\<" } else { r"\>" };
                rest = &rest["[:<:]]".len()..];
            }
            '[' => out += &bracket(&mut rest, stops_at_lines)?,
            '{' if !rest.starts_with(|digit: char| digit.is_ascii_digit()) => out += r"\{",
            '#' if is_expanded => rest = rest.split_once('\n').map_or("", |(_, after)| after),
            _ if is_expanded && character.is_whitespace() => {}
            _ => out.push(character),
        }
    }
    preferences.note('$', "")?;
    let out = if is_expanded { out } else { with_longest_words_first(&out) };
    Ok((out, preferences.own.filter(|_| source.contains(['|', '(', '?']))))
}

/// Sorts each group that is a choice of plain words, since it takes the longest, and the crate the first that fits.
fn with_longest_words_first(pattern: &str) -> String {
    static WORDS: std::sync::LazyLock<meta::Regex> =
        std::sync::LazyLock::new(|| meta::Regex::new(r"\([\w ]*(\|[\w ]*)+\)").expect("the pattern is valid"));
    let mut sorted = pattern.to_owned();
    for group in WORDS.find_iter(pattern) {
        let inside = group.start() + 1..group.end() - 1;
        let mut words: Vec<_> = pattern[inside.clone()].split('|').collect();
        words.sort_by_key(|word| std::cmp::Reverse(word.chars().count()));
        sorted.replace_range(inside, &words.join("|"));
    }
    sorted
}

/// What follows a backslash.
fn escape(rest: &mut &str, is_in_bracket: bool) -> Result<String> {
    let character = rest.chars().next().ok_or_else(|| invalid("invalid escape \\ sequence"))?;
    *rest = &rest[character.len_utf8()..];
    let mut code = |radix: u32, most: usize| {
        let length = rest.chars().take(most).take_while(|digit| digit.is_digit(radix)).count();
        let digits = take(rest, length);
        let code = u32::from_str_radix(if radix == 8 && digits.is_empty() { "0" } else { digits }, radix)
            .ok()
            .and_then(char::from_u32);
        code.map(|code| format!(r"\x{{{:x}}}", u32::from(code))).ok_or_else(|| invalid("invalid escape \\ sequence"))
    };
    Ok(match character {
        'x' => code(16, 255)?,
        'u' => code(16, 4)?,
        'U' => code(16, 8)?,
        '0' => code(8, 2)?,
        'b' => r"\x08".to_owned(),
        'B' => r"\\".to_owned(),
        'e' => r"\x1b".to_owned(),
        'd' => if is_in_bracket { "0-9" } else { "[0-9]" }.to_owned(),
        'a' | 'f' | 'n' | 'r' | 't' | 'v' | 'D' | 's' | 'S' | 'w' | 'W' => format!(r"\{character}"),
        'A' | '1'..='9' if !is_in_bracket => format!(r"\{character}"),
        'm' | 'M' | 'y' | 'Y' | 'Z' if !is_in_bracket => {
            [r"\<", r"\>", r"\b", r"\B", r"\z"]["mMyYZ".find(character).unwrap_or_default()].to_owned()
        }
        _ if character.is_alphanumeric() => return Err(invalid("invalid escape \\ sequence")),
        _ => format!(r"\x{{{:x}}}", u32::from(character)),
    })
}

/// What follows the `[` of a set of characters.
fn bracket(rest: &mut &str, stops_at_lines: bool) -> Result<String> {
    let mut out = "[".to_owned();
    let is_negated = rest.starts_with('^');
    out += take(rest, usize::from(is_negated));
    if is_negated && stops_at_lines {
        out += r"\n";
    }
    let empty = out.len();
    loop {
        let character = rest.chars().next().ok_or_else(|| invalid("brackets [] not balanced"))?;
        *rest = &rest[character.len_utf8()..];
        match character {
            ']' if out.len() > empty => return Ok(out + "]"),
            '\\' => out += &escape(rest, true)?,
            '[' if let Some((class, after)) = rest.strip_prefix(':').and_then(|rest| rest.split_once(":]")) => {
                out += &match class {
                    "alpha" => r"\p{Alphabetic}".to_owned(),
                    "alnum" => r"\p{Alphabetic}0-9".to_owned(),
                    "lower" => r"\p{Lowercase}".to_owned(),
                    "upper" => r"\p{Uppercase}".to_owned(),
                    "ascii" | "blank" | "cntrl" | "digit" | "graph" | "print" | "punct" | "space" | "word"
                    | "xdigit" => format!("[:{class}:]"),
                    _ => return Err(invalid("invalid character class")),
                };
                *rest = after;
            }
            '[' if rest.starts_with(['.', '=']) => {
                return Err(Error::unsupported("a collating element in a regular expression"));
            }
            '-' if out.len() > empty && !rest.starts_with(']') => out.push('-'),
            '[' | ']' | '&' | '~' | '^' | '-' => out.extend(['\\', character]),
            _ => out.push(character),
        }
    }
}

fn take<'a>(rest: &mut &'a str, bytes: usize) -> &'a str {
    let (taken, after) = rest.split_at(bytes);
    *rest = after;
    taken
}

impl Pattern {
    pub fn is_match(&self, text: &str) -> Result<bool> {
        self.regex.is_match(text).map_err(failed)
    }

    fn find(&self, text: &str, from: usize) -> Result<Option<Groups>> {
        let Some(found) = self.regex.captures_from_pos(text, from).map_err(failed)? else { return Ok(None) };
        let groups: Groups = found.iter().map(|group| group.map(|group| group.range())).collect();
        let (Some((all, to_end)), Some(first)) = (&self.ends, &groups[0]) else { return Ok(Some(groups)) };
        let input = |text| Input::new(text).range(first.start..).anchored(Anchored::Yes);
        let Some(end) = all
            .search_half(&input(text).earliest(self.is_lazy))
            .map(|end| end.offset())
            .filter(|end| *end != first.end)
        else {
            return Ok(Some(groups));
        };
        let mut preferred = to_end.create_captures();
        to_end.search_captures(&input(&text[..end]), &mut preferred);
        Ok(Some(if preferred.is_match() {
            preferred.iter().map(|group| group.map(|span| span.range())).collect()
        } else {
            groups
        }))
    }

    /// The matches from some byte on. After an empty one the search goes on at the next character.
    pub fn matches<'a>(
        &'a self,
        text: &'a str,
        from: usize,
    ) -> impl Iterator<Item = Result<(Range<usize>, Groups)>> + 'a {
        let mut from = Some(from).filter(|from| *from <= text.len());
        std::iter::from_fn(move || {
            interrupt::tick();
            let groups = match self.find(text, from.take()?) {
                Ok(groups) => groups?,
                Err(error) => return Some(Err(error)),
            };
            let whole = groups[0].clone()?;
            from = if whole.is_empty() {
                text[whole.end..].chars().next().map(|next| whole.end + next.len_utf8())
            } else {
                Some(whole.end)
            };
            Some(Ok((whole, groups)))
        })
    }
}

fn escape_character(escape: &str) -> Result<Option<char>> {
    if escape.chars().count() > 1 {
        return Err(Code::InvalidEscapeSequence
            .error("invalid escape string")
            .hint("Escape string must be empty or one character."));
    }
    Ok(escape.chars().next())
}

/// A LIKE pattern with some escape character as one with the backslash.
pub(super) fn with_backslashes(pattern: &str, escape: &str) -> Result<String> {
    let escape = escape_character(escape)?;
    let mut out = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if Some(character) == escape => out.extend(['\\'].into_iter().chain(characters.next())),
            '\\' => out += r"\\",
            _ => out.push(character),
        }
    }
    Ok(out)
}

/// Whether a text is LIKE a pattern. After a mismatch only the last `%` need take another character.
pub(super) fn is_like(text: &str, pattern: &str) -> Result<bool> {
    let (mut text, mut pattern) = (text.chars(), pattern.chars());
    let mut retry = None;
    loop {
        interrupt::tick();
        let is_match = match pattern.next() {
            Some('%') => {
                retry = Some((text.clone(), pattern.clone()));
                continue;
            }
            wanted if text.as_str().is_empty() => return Ok(wanted.is_none()),
            Some('_') => text.next().is_some(),
            Some('\\') if pattern.as_str().is_empty() => {
                bail!(InvalidEscapeSequence, "LIKE pattern must not end with escape character")
            }
            Some('\\') => text.next() == pattern.next(),
            wanted => text.next() == wanted,
        };
        match &mut retry {
            _ if is_match => {}
            None => return Ok(false),
            Some((start, rest)) => {
                start.next();
                (text, pattern) = (start.clone(), rest.clone());
            }
        }
    }
}

/// A SIMILAR TO pattern as a regular expression. What is between two escaped double quotes is its one group.
pub(super) fn of_similar(pattern: &str, escape: &str) -> Result<String> {
    let escape = escape_character(escape)?;
    let mut out = "^(?:".to_owned();
    let mut separators = [")(", ")(?:"].into_iter();
    let mut is_in_bracket = false;
    let has_group = escape.is_some_and(|escape| pattern.contains(&format!("{escape}\"")));
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let is_before_group = has_group && separators.len() == 2;
        match character {
            _ if Some(character) == escape => match characters.next() {
                Some('"') if !is_in_bracket => {
                    let too_many =
                        "SQL regular expression may not contain more than two escape-double-quote separators";
                    out += separators.next().ok_or_else(|| Code::InvalidEscapeSequence.error(too_many))?;
                }
                next => out.extend(next.into_iter().flat_map(|next| ['\\', next])),
            },
            '\\' => out += r"\\",
            '[' if is_in_bracket
                && let Some((class, rest)) =
                    characters.as_str().strip_prefix(':').and_then(|rest| rest.split_once(":]")) =>
            {
                out.extend(["[:", class, ":]"]);
                characters = rest.chars();
            }
            '[' | ']' => {
                is_in_bracket = character == '[' || is_in_bracket && (out.ends_with('[') || out.ends_with("[^"));
                out.push(character);
            }
            _ if is_in_bracket => out.push(character),
            // Before the group, as little as possible is passed over.
            '%' if is_before_group => out += ".*?",
            '*' | '+' | '?' | '}' if is_before_group => out.extend([character, '?']),
            '%' => out += ".*",
            '_' => out.push('.'),
            '(' => out += "(?:",
            '.' | '^' | '$' => out.extend(['\\', character]),
            _ => out.push(character),
        }
    }
    Ok(out + ")$")
}
