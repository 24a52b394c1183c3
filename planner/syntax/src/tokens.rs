//! The token rewrite that lets the stock parser read STAR's syntax.
//!
//! INSIDE, CONTAINS, MATCHES, AFTER and BEFORE are operators only between two operands, and SYNC is a
//! clause only before a period, so all of them still work as names. A window becomes part of its
//! stream's name, and a stream operator is taken out and listed beside the tokens.

use std::sync::LazyLock;

use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use regex::bytes::Regex;
use stardb_types::error::SYNC_MARK;
use stardb_types::{Result, bail};

use crate::StreamOperator;
use crate::spelling::{is_one_of, respell};

/// Stands for SYNC, which the parser would otherwise take for an alias.
pub(super) const SYNC: Token = Token::Char(SYNC_MARK);

pub(super) const MAX_STATEMENT_BYTES: usize = 64 << 20;
/// Limits a chain of operators. The parser builds a chain in a loop, but every later stage recurses over it.
const MAX_CHAIN: usize = 2000;
const MAX_RELATIONS: usize = 300;

const OPERATORS: &[&str] = &["INSIDE", "CONTAINS", "MATCHES", "AFTER", "BEFORE"];
/// Words after which a name or an operand starts.
const BEFORE_OPERAND: &[&str] = &[
    "ADD",
    "ALL",
    "AND",
    "AS",
    "BETWEEN",
    "BY",
    "CASE",
    "COLUMN",
    "COPY",
    "DECLARE",
    "DISTINCT",
    "ELSE",
    "EXECUTE",
    "EXISTS",
    "FROM",
    "HAVING",
    "ILIKE",
    "INTO",
    "JOIN",
    "LIKE",
    "LIMIT",
    "NOT",
    "OFFSET",
    "ON",
    "ONLY",
    "OR",
    "PREPARE",
    "RECURSIVE",
    "RENAME",
    "RETURNING",
    "SELECT",
    "SET",
    "TABLE",
    "THEN",
    "UPDATE",
    "USING",
    "WHEN",
    "WHERE",
    "WITH",
];
/// Words that follow a name or an operand, and never start one.
const AFTER_OPERAND: &[&str] = &[
    "AND",
    "AS",
    "CROSS",
    "EXCEPT",
    "FETCH",
    "FROM",
    "FULL",
    "GROUP",
    "HAVING",
    "INNER",
    "INTERSECT",
    "JOIN",
    "LEFT",
    "LIMIT",
    "NATURAL",
    "OFFSET",
    "ON",
    "OR",
    "ORDER",
    "RETURNING",
    "RIGHT",
    "SET",
    "UNION",
    "USING",
    "WHERE",
    "WINDOW",
];

/// About how much memory a statement takes while it is parsed and planned, which is mostly for its tokens.
pub fn memory_to_run(sql: &[u8]) -> usize {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let quoted = r#"[eE]'(?:[^'\\]|\\.)*'?|'[^']*'?|"[^"]*"?|\$[a-zA-Z_]*\$.*?(?:\$[a-zA-Z_]*\$|\z)"#;
        let others = r"--[^\n]*|/\*.*?(?:\*/|\z)|[\w.\x80-\xFF]+|.";
        Regex::new(&format!("(?s-u){quoted}|{others}")).expect("the pattern is valid")
    });
    let tokens = TOKEN.find_iter(sql).map(|token| if token.as_bytes()[0].is_ascii_whitespace() { 100 } else { 500 });
    8 * sql.len() + tokens.sum::<usize>()
}

/// The position of a SELECT among the tokens, and the operator that was round its list.
type Marker = (usize, StreamOperator);

pub(super) fn tokenize(sql: &str) -> Result<(Vec<TokenWithSpan>, Vec<Marker>)> {
    if sql.len() > MAX_STATEMENT_BYTES {
        bail!(ProgramLimitExceeded, "a statement may be at most {} MB long", MAX_STATEMENT_BYTES >> 20);
    }
    let mut tokens = crate::long_texts::tokens_of(sql).map_err(ParserError::from)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    check_depth(&tokens)?;
    let mut rewritten: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    let mut tokens = tokens.into_iter();
    let mut operators = Vec::new();
    let mut closers = Vec::new();
    while let Some(mut token) = tokens.next() {
        let next = tokens.as_slice().first().map_or(&Token::EOF, |next| &next.token);
        if is_one_of(&token.token, OPERATORS) && starts_operand(next) {
            let negated = matches!(&rewritten[..], [before @ .., last] if is_one_of(&last.token, &["NOT"]) && ends_operand(before));
            if negated || ends_operand(&rewritten) {
                rewritten.truncate(rewritten.len() - usize::from(negated));
                let not = if negated { "NOT " } else { "" };
                token.token = Token::CustomBinaryOperator(format!("{not}{}", token.token).to_ascii_uppercase());
            }
        } else if let Some((length, name)) = distinct_from(&rewritten).filter(|_| is_one_of(&token.token, &["FROM"])) {
            // The parser would take all that follows, AND and OR included, for the right operand.
            rewritten.truncate(rewritten.len() - length);
            token.token = Token::CustomBinaryOperator(name.to_owned());
        } else if is_one_of(&token.token, &["SYNC"]) && starts_period(next) {
            token.token = SYNC;
        } else if token.token == Token::LBracket && starts_window(&rewritten, tokens.as_slice()) {
            let length = tokens
                .as_slice()
                .iter()
                .position(|token| token.token == Token::RBracket)
                .map_or(tokens.len(), |end| end + 1);
            add_window(&mut rewritten, &tokens.by_ref().take(length).collect::<Vec<_>>())?;
            continue;
        } else if *next == Token::LParen
            && let Some(operator) =
                StreamOperator::ALL.into_iter().find(|operator| is_one_of(&token.token, &[operator.name()]))
            && rewritten.last().is_some_and(|last| is_one_of(&last.token, &["SELECT", "DISTINCT", "ALL"]))
        {
            operators.push((rewritten.len() - 1, operator));
            closers.push(tokens_after_closing_paren(tokens.as_slice())?);
            tokens.next();
            continue;
        } else if closers.pop_if(|left| *left == tokens.len()).is_some() {
            if let Some(last) = rewritten.last_mut() {
                last.span.end = token.span.end;
            }
            continue;
        } else if respell(&token, &mut rewritten, &mut tokens) {
            continue;
        }
        rewritten.push(token);
    }
    Ok((rewritten, operators))
}

/// How many tokens follow the parenthesis that closes the opening parenthesis at the start of `tokens`.
fn tokens_after_closing_paren(tokens: &[TokenWithSpan]) -> Result<usize> {
    let mut depth = 0;
    let end = tokens.iter().position(|token| {
        depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
        depth == 0
    });
    match end.map(|end| &tokens[end + 1..]) {
        Some([]) => Ok(0),
        Some(rest @ [next, ..])
            if matches!(next.token, Token::RParen | Token::SemiColon)
                || is_one_of(&next.token, &["FROM", "WHERE", "SYNC", "UNION", "EXCEPT", "INTERSECT"]) =>
        {
            Ok(rest.len())
        }
        _ => bail!(SyntaxError, "Istream, Dstream and Rstream go round the whole select list"),
    }
}

/// Whether the `[` between `before` and `after` opens a window. Only `[now]` could be a subscript.
fn starts_window(before: &[TokenWithSpan], after: &[TokenWithSpan]) -> bool {
    let ([.., name], [first, second, ..]) = (before, after) else { return false };
    let is_relation = || {
        let is_clause = |token: &&TokenWithSpan| {
            is_one_of(&token.token, &["SELECT", "FROM", "JOIN", "WHERE", "BY", "HAVING", "SET"])
        };
        let leader = before.iter().rev().find(is_clause);
        let lead = before
            .iter()
            .rev()
            .step_by(2)
            .zip(before.iter().rev().skip(1).step_by(2))
            .find(|(_, token)| token.token != Token::Period);
        leader.is_some_and(|token| is_one_of(&token.token, &["FROM", "JOIN"]))
            && lead.is_some_and(|(_, token)| token.token == Token::Comma || is_one_of(&token.token, &["FROM", "JOIN"]))
    };
    let is_operand = matches!(second.token, Token::Word(_)) || is_literal(&second.token);
    matches!(name.token, Token::Word(_))
        && !is_one_of(&name.token, &["ARRAY"])
        && is_one_of(&first.token, &["RANGE", "ROWS", "PARTITION", "NOW"])
        && (is_operand || is_relation())
}

/// Turns `name [window]` into `"[window]".public.name`, which the parser takes for a name.
fn add_window(tokens: &mut Vec<TokenWithSpan>, window: &[TokenWithSpan]) -> Result<()> {
    let is_qualified = matches!(&tokens[..], [.., _, period, _] if period.token == Token::Period);
    let start = tokens.len() - if is_qualified { 3 } else { 1 };
    if !start.checked_sub(1).is_some_and(|lead| {
        matches!(tokens[lead].token, Token::Comma | Token::LParen) || is_one_of(&tokens[lead].token, &["FROM", "JOIN"])
    }) {
        bail!(SyntaxError, "a window goes right after the name of a stream, and an alias after the window");
    }
    let text = window.iter().map(|token| match &token.token {
        Token::Word(word) if word.quote_style.is_some() => crate::names::quoted(&word.value),
        other => other.to_string(),
    });
    let name = Token::make_word(&format!("[{}", text.collect::<Vec<_>>().join(" ")), Some('"'));
    let lead = [name, Token::Period, Token::make_word("public", None), Token::Period];
    let span = tokens[start].span;
    tokens.splice(
        start..start,
        lead.into_iter().take(if is_qualified { 2 } else { 4 }).map(|token| TokenWithSpan::new(token, span)),
    );
    if let (Some(name), Some(last)) = (tokens.last_mut(), window.last()) {
        name.span.end = last.span.end;
    }
    Ok(())
}

/// The length and the operator's name, if the tokens end with `IS [NOT] DISTINCT`.
fn distinct_from(tokens: &[TokenWithSpan]) -> Option<(usize, &'static str)> {
    let is =
        |back: usize, word: &str| tokens.iter().nth_back(back).is_some_and(|token| is_one_of(&token.token, &[word]));
    match is(0, "DISTINCT") {
        true if is(1, "IS") => Some((2, "IS DISTINCT FROM")),
        true if is(1, "NOT") && is(2, "IS") => Some((3, "IS NOT DISTINCT FROM")),
        _ => None,
    }
}

fn is_literal(token: &Token) -> bool {
    matches!(
        token,
        Token::Number(..)
            | Token::SingleQuotedString(_)
            | Token::EscapedStringLiteral(_)
            | Token::DollarQuotedString(_)
            | Token::Placeholder(_)
    )
}

fn starts_operand(token: &Token) -> bool {
    match token {
        Token::Word(_) => !is_one_of(token, AFTER_OPERAND),
        other => is_literal(other) || *other == Token::LParen,
    }
}

fn ends_operand(tokens: &[TokenWithSpan]) -> bool {
    match tokens {
        [.., verb, _] if is_one_of(&verb.token, &["CREATE", "ALTER", "DROP", "CONTINUOUS", "MATERIALIZED"]) => false,
        [.., last] if matches!(last.token, Token::Word(_)) => !is_one_of(&last.token, BEFORE_OPERAND),
        [.., last] => is_literal(&last.token) || matches!(last.token, Token::RParen | Token::RBracket),
        [] => false,
    }
}

fn starts_period(token: &Token) -> bool {
    matches!(token, Token::Number(..) | Token::SingleQuotedString(_)) || is_one_of(token, &["INTERVAL"])
}

/// Bounds the depth of the tree that the tokens can parse to.
fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    /// The operators since the last comma, and the deepest bracket among them.
    #[derive(Default)]
    struct Level {
        chain: usize,
        nested: usize,
        deepest: usize,
    }
    let mut outer = Vec::new();
    let mut level = Level::default();
    let mut relations = 0;
    for token in tokens.iter().map(|token| &token.token) {
        match token {
            Token::LParen | Token::LBracket => outer.push(std::mem::take(&mut level)),
            Token::RParen | Token::RBracket => {
                let inner = std::mem::replace(&mut level, outer.pop().unwrap_or_default());
                level.nested = level.nested.max(inner.deepest + 1);
                level.chain += usize::from(*token == Token::RBracket);
            }
            Token::Comma => {
                level.chain = 0;
                level.nested = 0;
            }
            Token::SemiColon => {
                level = Level::default();
                relations = 0;
            }
            Token::Word(_) if is_one_of(token, &["UNION", "EXCEPT", "INTERSECT", "JOIN"]) => relations += 1,
            _ if is_literal(token) => {}
            _ => level.chain += 1,
        }
        level.deepest = level.deepest.max(level.chain + level.nested);
        if level.deepest > 4 * MAX_CHAIN || relations > MAX_RELATIONS {
            bail!(
                StatementTooComplex,
                "the statement is too complex: an expression may chain about {MAX_CHAIN} conditions, \
                 and a query may have {MAX_RELATIONS} joins and set operations"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::memory_to_run;

    #[test]
    fn what_is_quoted_in_any_way_is_one_token() {
        for sql in ["'a, b'", r"E'a\', b'", "\"it's, a\"", "$$it's, a$$", "$x$a, b$x$", "/* it's, a */", "-- it's, a"] {
            let sql = format!("{sql}\n1,2");
            assert_eq!(memory_to_run(sql.as_bytes()), 8 * sql.len() + 2100, "{sql}");
        }
    }
}
