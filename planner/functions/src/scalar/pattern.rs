//! Regular expressions in PostgreSQL's syntax.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use fancy_regex::Regex;
use regex_syntax::hir::{Hir, HirKind};
use stardb_storage::interrupt;
use stardb_types::{Code, Error, Result, bail};

use super::preferred::{self, Groups, Tree};

/// About what compiling takes for each byte of a pattern.
const COMPILING_BYTES: usize = 300;

pub(super) struct Pattern {
    regex: Regex,
    /// The options that the translated pattern starts with, and the rest of it.
    options: String,
    body: String,
    /// Built for the first match whose place is wanted. It has no tree if the first match is always the preferred one.
    tree: OnceCell<Result<Option<Tree>>>,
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
    interrupt::reserve(COMPILING_BYTES * source.len());
    let (options, body) = translate(source, flags)?;
    let regex = Regex::new(&format!("{options}{body}")).map_err(failed)?;
    let pattern = Rc::new(Pattern { regex, options, body, tree: OnceCell::new() });
    RECENT.with_borrow_mut(|recent| {
        recent.truncate(KEPT - 1);
        recent.insert(0, (source.to_owned(), flags.to_owned(), pattern.clone()));
    });
    Ok(pattern)
}

/// Fragments, one of which some term of every matching text has in it, whether or not case is ignored.
pub fn term_fragments(source: &str) -> Option<Vec<String>> {
    fn of(part: &Hir) -> Option<Vec<String>> {
        match part.kind() {
            HirKind::Literal(literal) => Some(vec![super::like::term_fragment(str::from_utf8(&literal.0).ok()?)?]),
            HirKind::Capture(group) => of(&group.sub),
            HirKind::Repetition(repeated) if repeated.min > 0 => of(&repeated.sub),
            HirKind::Concat(parts) => parts.iter().filter_map(of).max_by_key(|any| any.iter().map(String::len).min()),
            HirKind::Alternation(parts) => Some(parts.iter().map(of).collect::<Option<Vec<_>>>()?.concat()),
            _ => None,
        }
    }
    const MAX_FRAGMENTS: usize = 32;
    of(&regex_syntax::parse(&compiled(source, "").ok()?.body).ok()?).filter(|any| any.len() <= MAX_FRAGMENTS)
}

/// The same pattern in the `regex` crate's syntax: its options, and the rest.
fn translate(mut source: &str, flags: &str) -> Result<(String, String)> {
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
    let options: String = options.into_iter().filter_map(|(is_on, option)| is_on.then_some(option)).collect();
    if is_literal {
        return Ok((options, fancy_regex::escape(source).into_owned()));
    }
    let mut out = String::new();
    let mut rest = source;
    while let Some(character) = rest.chars().next() {
        interrupt::tick();
        rest = &rest[character.len_utf8()..];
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
    Ok((options, out))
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
        match (self.tree.get_or_init(|| preferred::tree_of(&self.options, &self.body)), &groups[0]) {
            (Ok(Some(tree)), Some(first)) => Ok(Some(tree.groups(text, first.start, groups.len()))),
            (Err(error), _) => Err(error.clone()),
            _ => Ok(Some(groups)),
        }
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
