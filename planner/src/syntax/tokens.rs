//! The token rewrite that lets the stock parser read STAR's syntax.
//!
//! INSIDE, CONTAINS, AFTER and BEFORE are operators only between two operands, and SYNC is a
//! clause only before a period, so all of them still work as names.

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::{Error, Result, bail};

/// Stands for SYNC, which the parser would otherwise take for an alias.
pub(super) const SYNC: Token = Token::Char('\u{1}');

const MAX_STATEMENT_BYTES: usize = 64 << 20;
/// The parser builds a chain of operators in a loop, but everything after it recurses on one.
const MAX_CHAIN: usize = 2000;
const MAX_RELATIONS: usize = 300;

const OPERATORS: &[&str] = &["INSIDE", "CONTAINS", "AFTER", "BEFORE"];
/// Words after which a name or an operand starts.
const LEADERS: &[&str] = &[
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
const FOLLOWERS: &[&str] = &[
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

pub(super) fn is_one_of(token: &Token, words: &[&str]) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none()
        && words.iter().any(|known| known.eq_ignore_ascii_case(&word.value)))
}

/// Puts back the words that were replaced, for a message.
pub(crate) fn restore_words(message: &str) -> String {
    message.replace(&SYNC.to_string(), "SYNC")
}

pub(super) fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    if sql.len() > MAX_STATEMENT_BYTES {
        bail!(ProgramLimitExceeded, "a statement may be at most {} MB long", MAX_STATEMENT_BYTES >> 20);
    }
    let mut tokens = Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize_with_location().map_err(ParserError::from)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    check_depth(&tokens)?;
    let mut rewritten: Vec<TokenWithSpan> = Vec::with_capacity(tokens.len());
    let mut tokens = tokens.into_iter().peekable();
    while let Some(mut token) = tokens.next() {
        let next = tokens.peek().map_or(&Token::EOF, |next| &next.token);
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
        } else if token.token == Token::LBracket
            && is_one_of(next, &["RANGE", "ROWS", "PARTITION", "NOW"])
            && names_relation(&rewritten)
        {
            return Err(Error::unsupported("a CQL window").hint("Use a condition such as time AFTER '2 minutes ago'."));
        }
        rewritten.push(token);
    }
    Ok(rewritten)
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
        Token::Word(_) => !is_one_of(token, FOLLOWERS),
        other => is_literal(other) || *other == Token::LParen,
    }
}

fn ends_operand(tokens: &[TokenWithSpan]) -> bool {
    match tokens {
        [.., verb, _] if is_one_of(&verb.token, &["CREATE", "ALTER", "DROP", "CONTINUOUS", "MATERIALIZED"]) => false,
        [.., last] if matches!(last.token, Token::Word(_)) => !is_one_of(&last.token, LEADERS),
        [.., last] => is_literal(&last.token) || matches!(last.token, Token::RParen | Token::RBracket),
        [] => false,
    }
}

fn starts_period(token: &Token) -> bool {
    matches!(token, Token::Number(..) | Token::SingleQuotedString(_)) || is_one_of(token, &["INTERVAL"])
}

fn names_relation(tokens: &[TokenWithSpan]) -> bool {
    let clause =
        tokens.iter().rev().find(|token| is_one_of(&token.token, LEADERS) && !is_one_of(&token.token, &["AS"]));
    clause.is_some_and(|token| is_one_of(&token.token, &["FROM", "JOIN"]))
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
    let (mut outer, mut level, mut relations) = (Vec::new(), Level::default(), 0);
    for token in tokens.iter().map(|token| &token.token) {
        match token {
            Token::LParen | Token::LBracket => outer.push(std::mem::take(&mut level)),
            Token::RParen | Token::RBracket => {
                let inner = std::mem::replace(&mut level, outer.pop().unwrap_or_default());
                level.nested = level.nested.max(inner.deepest + 1);
                level.chain += usize::from(*token == Token::RBracket);
            }
            Token::Comma => (level.chain, level.nested) = (0, 0),
            Token::SemiColon => (level, relations) = (Level::default(), 0),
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
