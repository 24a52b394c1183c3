//! Picks the match of a regular expression that PostgreSQL prefers, and splits it among the groups as it does.
//!
//! The `regex` crate takes the first match that a backtracking search would find. PostgreSQL takes the longest, or the
//! shortest if the pattern's first quantifier is lazy. It then gives each part, from left to right, the longest or
//! shortest share with which the rest still matches.

use std::collections::HashSet;
use std::ops::Range;

use fancy_regex::Expr;
use regex_automata::{Anchored, Input, MatchKind, meta};
use regex_syntax::ast::{self, Ast, RepetitionKind, RepetitionRange};
use stardb_storage::interrupt;
use stardb_types::{Code, Error, Result};

/// A tree has a compiled expression for about each group.
const MAX_COMPILED: usize = 1000;

/// The bytes that each group has matched, the whole match first.
pub(super) type Groups = Vec<Option<Range<usize>>>;

#[derive(Clone, Copy, PartialEq)]
enum Preference {
    Longest,
    Shortest,
}

/// What matters of a part of a pattern to the parts round it.
#[derive(Clone, Copy, Default)]
struct Traits {
    preference: Option<Preference>,
    /// Whether it has a capturing group or both preferences, and so takes its share of a match on its own.
    stands_alone: bool,
}

impl Traits {
    fn followed_by(self, next: Self) -> Self {
        let is_mixed = self.preference.zip(next.preference).is_some_and(|(own, other)| own != other);
        Self {
            preference: self.preference.or(next.preference),
            stands_alone: self.stands_alone || next.stands_alone || is_mixed,
        }
    }

    fn of(part: &Ast) -> Self {
        let preferring = |preference| Self { preference, stands_alone: false };
        match part {
            Ast::Concat(concat) => concat.asts.iter().map(Self::of).fold(Self::default(), Self::followed_by),
            Ast::Alternation(choice) => {
                choice.asts.iter().map(Self::of).fold(preferring(Some(Preference::Longest)), Self::followed_by)
            }
            Ast::Group(group) => {
                Self { preference: None, stands_alone: group.is_capturing() }.followed_by(Self::of(&group.ast))
            }
            Ast::Repetition(repetition) => preferring(asked_by(repetition)).followed_by(Self::of(&repetition.ast)),
            _ => Self::default(),
        }
    }
}

fn asked_by(repetition: &ast::Repetition) -> Option<Preference> {
    let is_exact = matches!(repetition.op.kind, RepetitionKind::Range(RepetitionRange::Exactly(_)));
    (!is_exact).then_some(if repetition.greedy { Preference::Longest } else { Preference::Shortest })
}

fn bounds_of(repetition: &ast::Repetition) -> (u32, Option<u32>) {
    match repetition.op.kind {
        RepetitionKind::ZeroOrOne => (0, Some(1)),
        RepetitionKind::ZeroOrMore => (0, None),
        RepetitionKind::OneOrMore => (1, None),
        RepetitionKind::Range(RepetitionRange::Exactly(count)) => (count, Some(count)),
        RepetitionKind::Range(RepetitionRange::AtLeast(least)) => (least, None),
        RepetitionKind::Range(RepetitionRange::Bounded(least, most)) => (least, Some(most)),
    }
}

pub(super) struct Tree {
    regex: meta::Regex,
    preference: Option<Preference>,
    parts: Parts,
}

enum Parts {
    Undivided,
    Capture(usize, Box<Tree>),
    /// Each part with all that follows it, and the last part.
    Sequence(Vec<(Tree, Tree)>, Box<Tree>),
    Choice(Vec<Tree>),
    /// Any number of pieces, up to a limit if there is one.
    Pieces(Box<Tree>, Option<u32>),
}

/// The tree of a pattern in the `regex` crate's syntax, unless the crate's first match is always the preferred one.
pub(super) fn tree_of(options: &str, body: &str) -> Result<Option<Tree>> {
    let is_plain_with = |greedy: bool| Expr::parse_tree(body).is_ok_and(|tree| is_plain(&tree.expr, greedy));
    if is_plain_with(true) || is_plain_with(false) {
        return Ok(None);
    }
    let pattern = ast::parse::Parser::new().parse(body).map_err(|_| {
        let what = "extracting the match of a pattern that has a back reference or a look-around, and also alternatives, \
                    a repeated group, or both greedy and lazy quantifiers,";
        Error::unsupported(what)
    })?;
    Builder { options, body, compiled: 0 }.tree(&pattern).map(Some)
}

/// Whether all choices in a pattern are repeats of one character, which are all greedy or all lazy. Then the first
/// match ends each part as late, or as early, as any does.
fn is_plain(part: &Expr, is_greedy: bool) -> bool {
    let is_one = |part: &Expr| {
        matches!(part, Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } | Expr::Backref { .. })
    };
    match part {
        Expr::Concat(parts) => parts.iter().all(|part| is_plain(part, is_greedy)),
        Expr::Group(inner) => is_plain(inner, is_greedy),
        Expr::Repeat { child, lo, hi, greedy } => is_one(child) && (*greedy == is_greedy || lo == hi),
        Expr::Alt(_) => false,
        _ => true,
    }
}

struct Builder<'a> {
    options: &'a str,
    body: &'a str,
    compiled: usize,
}

impl<'a> Builder<'a> {
    fn text(&self, first: &Ast, last: &Ast) -> &'a str {
        &self.body[first.span().start.offset..last.span().end.offset]
    }

    fn compile(&mut self, source: &str, preference: Option<Preference>, parts: Parts) -> Result<Tree> {
        interrupt::check();
        self.compiled += 1;
        let config = meta::Config::new().match_kind(MatchKind::All).backtrack(false).onepass(false);
        let regex = meta::Regex::builder().configure(config).build(&format!("{}{source}", self.options));
        let too_complex =
            || Code::InvalidRegularExpression.error("invalid regular expression: regular expression is too complex");
        Ok(Tree {
            regex: regex.ok().filter(|_| self.compiled <= MAX_COMPILED).ok_or_else(too_complex)?,
            preference,
            parts,
        })
    }

    fn tree(&mut self, part: &Ast) -> Result<Tree> {
        let traits = Traits::of(part);
        let parts = match part {
            _ if !traits.stands_alone => Parts::Undivided,
            Ast::Group(group) => match group.capture_index() {
                Some(index) => Parts::Capture(index as usize, self.tree(&group.ast)?.into()),
                None => return self.tree(&group.ast),
            },
            Ast::Alternation(choice) => {
                Parts::Choice(choice.asts.iter().map(|branch| self.tree(branch)).collect::<Result<_>>()?)
            }
            Ast::Concat(concat) => self.sequence(&concat.asts)?,
            Ast::Repetition(repetition) => self.repetition(repetition, traits.preference)?,
            _ => Parts::Undivided,
        };
        self.compile(self.text(part, part), traits.preference, parts)
    }

    /// Neighbours that need not stand alone take one share together.
    fn sequence(&mut self, all: &[Ast]) -> Result<Parts> {
        let mut parts = Vec::new();
        let mut rest = all;
        loop {
            let mut traits = Traits::default();
            let mut count = 0;
            while let Some(longer) =
                rest.get(count).map(|next| traits.followed_by(Traits::of(next))).filter(|longer| !longer.stands_alone)
            {
                traits = longer;
                count += 1;
            }
            let part = match count {
                0 => self.tree(&rest[0])?,
                _ => self.compile(self.text(&rest[0], &rest[count - 1]), traits.preference, Parts::Undivided)?,
            };
            rest = &rest[count.max(1)..];
            let Some((first, last)) = rest.first().zip(rest.last()) else {
                return Ok(Parts::Sequence(parts, part.into()));
            };
            parts.push((part, self.compile(self.text(first, last), None, Parts::Undivided)?));
        }
    }

    /// The groups have what the last repeat gives them.
    fn repetition(&mut self, repetition: &ast::Repetition, preference: Option<Preference>) -> Result<Parts> {
        let piece = Box::new(self.tree(&repetition.ast)?);
        Ok(match bounds_of(repetition) {
            (_, Some(0)) => Parts::Undivided,
            (0, most) => Parts::Pieces(piece, most),
            (least, most) => {
                let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
                let source = self.text(&repetition.ast, &repetition.ast);
                let earlier =
                    self.compile(&format!("(?:{source}){{{},{most}}}", least - 1), preference, Parts::Undivided)?;
                Parts::Sequence(vec![(earlier, self.compile(source, None, Parts::Undivided)?)], piece)
            }
        })
    }
}

impl Tree {
    /// The groups of the preferred match among those that start at a byte.
    pub fn groups(&self, text: &str, start: usize, count: usize) -> Groups {
        let end = self.end(text, start..text.len(), self.is_lazy()).unwrap_or(start);
        let mut groups = vec![None; count];
        groups[0] = Some(start..end);
        self.split(text, start..end, &mut groups);
        groups
    }

    fn is_lazy(&self) -> bool {
        self.preference == Some(Preference::Shortest)
    }

    /// Where the longest or the shortest match ends that starts where a span does.
    fn end(&self, text: &str, span: Range<usize>, is_shortest: bool) -> Option<usize> {
        interrupt::check();
        let input = Input::new(text).range(span).anchored(Anchored::Yes).earliest(is_shortest);
        self.regex.search_half(&input).map(|end| end.offset())
    }

    fn fills(&self, text: &str, span: Range<usize>) -> bool {
        self.end(text, span.clone(), false) == Some(span.end)
    }

    /// The places where a match from the start of a span might end, the preferred one first.
    fn ends<'a>(&self, text: &'a str, span: Range<usize>) -> impl Iterator<Item = usize> + use<'a> {
        let places = span.start..self.end(text, span.clone(), false).map_or(span.start, |longest| longest + 1);
        let mut places = places.filter(|place| text.is_char_boundary(*place));
        let is_lazy = self.is_lazy();
        std::iter::from_fn(move || if is_lazy { places.next() } else { places.next_back() })
    }

    /// Sets the groups for a span that the tree matches in full.
    fn split(&self, text: &str, mut span: Range<usize>, groups: &mut Groups) {
        match &self.parts {
            Parts::Undivided => {}
            Parts::Capture(index, inner) => {
                groups[*index] = Some(span.clone());
                inner.split(text, span, groups);
            }
            Parts::Choice(branches) => {
                if let Some(branch) = branches.iter().find(|branch| branch.fills(text, span.clone())) {
                    branch.split(text, span, groups);
                }
            }
            Parts::Sequence(parts, last) => {
                for (part, rest) in parts {
                    let fits = |end: &usize| rest.fills(text, *end..span.end) && part.fills(text, span.start..*end);
                    let end = part.ends(text, span.clone()).find(fits).unwrap_or(span.end);
                    part.split(text, span.start..end, groups);
                    span.start = end;
                }
                last.split(text, span, groups);
            }
            Parts::Pieces(piece, most) => {
                if let Some(start) = piece.start_of_last(text, span.clone(), *most) {
                    piece.split(text, start..span.end, groups);
                }
            }
        }
    }

    /// Cuts a span into at most so many matches, each as it prefers, and returns where the last one starts.
    fn start_of_last(&self, text: &str, span: Range<usize>, most: Option<u32>) -> Option<usize> {
        if span.is_empty() {
            return (!self.is_lazy() && self.fills(text, span.clone())).then_some(span.start);
        }
        let mut pieces = vec![(span.start, self.ends(text, span.clone()))];
        let mut tried = HashSet::new();
        loop {
            let count = pieces.len() as u32;
            let (start, ends) = pieces.last_mut()?;
            let is_usable = |end: &usize| {
                end > start && (*end == span.end || Some(count) != most) && self.fills(text, *start..*end)
            };
            match ends.find(is_usable) {
                Some(end) if end == span.end => return Some(*start),
                Some(end) if tried.insert((end, most.map(|_| count))) => {
                    pieces.push((end, self.ends(text, end..span.end)))
                }
                Some(_) => {}
                None => _ = pieces.pop(),
            }
        }
    }
}
