//! PostgreSQL's spellings that sqlparser does not read, as tokens that it does and that mean the same.

use std::vec::IntoIter;

use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

/// The name of the call that stands for `ROWS FROM (...)`. No name of a function is this long.
pub const ROWS_FROM: &str = "the rows of several functions side by side, as ROWS FROM gives them";

/// The name of the field that stands for the `*` of `(record).*`.
pub const ALL_FIELDS: &str = "all the fields of a record side by side, as the star after it gives them";

pub(super) fn is_one_of(token: &Token, words: &[&str]) -> bool {
    matches!(token, Token::Word(word) if word.quote_style.is_none()
        && words.iter().any(|known| known.eq_ignore_ascii_case(&word.value)))
}

/// Looks at a token between those `before` and `after` it, and returns whether it has put others in its place.
pub(crate) fn respell(
    token: &TokenWithSpan,
    before: &mut Vec<TokenWithSpan>,
    after: &mut IntoIter<TokenWithSpan>,
) -> bool {
    if token.token == Token::Mul
        && matches!(&before[..], [.., record, period] if period.token == Token::Period && record.token == Token::RParen)
    {
        before.push(TokenWithSpan::new(Token::make_word(ALL_FIELDS, Some('"')), token.span));
        return true;
    }
    if let Some(parts) = without_signs(&token.token) {
        before.extend(parts.into_iter().map(|part| TokenWithSpan::new(part, token.span)));
        return true;
    }
    if let Token::SingleQuotedString(text) = &token.token {
        // The parser takes a plain string that starts a frame's bound for an interval, and for the whole offset.
        let is_offset = after.as_slice().first().is_some_and(|next| {
            next.token == Token::DoubleColon || is_one_of(&next.token, &["PRECEDING", "FOLLOWING"])
        }) && before
            .last()
            .is_some_and(|last| is_one_of(&last.token, &["BETWEEN", "AND", "RANGE", "ROWS", "GROUPS"]));
        before.extend(is_offset.then(|| TokenWithSpan::new(Token::EscapedStringLiteral(text.clone()), token.span)));
        return is_offset;
    }
    if !is_one_of(&token.token, &["ALL", "AS", "EXCLUDE", "ISNULL", "ONLY", "ROWS", "SIMILAR", "TABLE", "USING"]) {
        return false;
    }
    let span = token.span;
    let word = |word: &str| TokenWithSpan::new(Token::make_keyword(word), span);
    let ahead = |count: usize| after.as_slice().get(count).map_or(&Token::EOF, |token| &token.token);
    let back = |count: usize| before.iter().nth_back(count).map_or(&Token::EOF, |token| &token.token);
    let is = |word: &str| is_one_of(&token.token, &[word]);
    let is_name = |token: &Token| matches!(token, Token::Word(_));
    let starts_item = is_one_of(back(0), &["FROM", "JOIN", "LATERAL", "UPDATE"]);
    let starts_query = matches!(back(0), Token::EOF | Token::SemiColon | Token::LParen)
        || is_one_of(back(0), &["UNION", "INTERSECT", "EXCEPT", "ALL", "EXPLAIN", "FOR"]);
    // After AS it is an alias, unless the statement has come to no select list yet.
    let starts_body = || {
        let mut statement = before.iter().rev().take_while(|token| token.token != Token::SemiColon);
        is_one_of(back(0), &["AS"]) && !statement.any(|token| is_one_of(&token.token, &["SELECT", "RETURNING"]))
    };
    if is("TABLE") && (starts_query || starts_body()) && is_name(ahead(0)) {
        before.extend([word("SELECT"), TokenWithSpan::new(Token::Mul, span), word("FROM")]);
    } else if is("ONLY") && starts_item && is_name(ahead(0)) {
        // No table inherits from another.
    } else if is("ROWS")
        && (starts_item || *back(0) == Token::Comma)
        && is_one_of(ahead(0), &["FROM"])
        && *ahead(1) == Token::LParen
        && *ahead(3) == Token::LParen
        && is_name(ahead(2))
        && !is_one_of(ahead(2), &["SELECT", "VALUES"])
    {
        before.push(TokenWithSpan::new(Token::make_word(ROWS_FROM, Some('"')), span));
        after.next();
    } else if is("ISNULL")
        && !is_one_of(back(0), &["AS", "SELECT"])
        && !matches!(back(0), Token::Comma | Token::LParen | Token::Period)
    {
        before.extend([word("IS"), word("NULL")]);
    } else if is("USING") && matches!(ahead(0), Token::Lt | Token::Gt) {
        before.push(word(if *ahead(0) == Token::Lt { "ASC" } else { "DESC" }));
        after.next();
    } else if is("EXCLUDE") && is_one_of(ahead(0), &["NO"]) && is_one_of(ahead(1), &["OTHERS"]) {
        after.nth(1);
    } else if is("SIMILAR") && !is_one_of(ahead(0), &["TO"]) && is_one_of(ahead(1), &["ESCAPE"]) {
        before.extend([word("FROM")].into_iter().chain(after.next()).chain([word("FOR")]));
        after.next();
    } else if is("ALL") && is_one_of(back(0), &["BY"]) && is_one_of(back(1), &["GROUP"]) {
        // That is the default.
    } else if is("AS")
        && *back(0) == Token::RParen
        && *ahead(0) == Token::LParen
        && !is_one_of(ahead(1), &["SELECT", "WITH", "VALUES"])
        && is_after_record_function(before)
    {
        before.extend([token.clone(), word("record")]);
    } else {
        return false;
    }
    true
}

/// The tokens of an operator that has the signs of its operand at its end, as in `x>=-1`.
fn without_signs(token: &Token) -> Option<Vec<Token>> {
    let Token::CustomBinaryOperator(name) = token else { return None };
    let start = name.trim_end_matches(['+', '-']);
    if start.len() == name.len() || name.contains(|mark: char| "~!@#%^&|`?".contains(mark)) {
        return None;
    }
    let spaced = format!("{start} {}", name[start.len()..].replace('+', "+ ").replace('-', "- "));
    let mut parts = Tokenizer::new(&PostgreSqlDialect {}, &spaced).tokenize().ok()?;
    parts.retain(|part| !matches!(part, Token::Whitespace(_)));
    Some(parts)
}

/// The clause of PostgreSQL's that starts with a word which the parser did not expect, if StarDB lacks that clause.
pub(crate) fn missing_clause(word: &str) -> Option<&'static str> {
    Some(match word.to_ascii_uppercase().as_str() {
        "EXCLUDE" => "EXCLUDE in a window's frame",
        "OVERRIDING" => "OVERRIDING in an INSERT",
        "SEARCH" | "CYCLE" => "SEARCH or CYCLE in a recursive query",
        _ => return None,
    })
}

/// Whether some tokens end with the call of a function whose columns have to be defined.
fn is_after_record_function(tokens: &[TokenWithSpan]) -> bool {
    let mut depth = 0;
    let mut outside = tokens.iter().rev().skip_while(|token| {
        depth += i32::from(token.token == Token::RParen) - i32::from(token.token == Token::LParen);
        depth > 0
    });
    matches!(outside.nth(1).map(|name| &name.token), Some(Token::Word(name)) if name.value.to_ascii_lowercase().contains("_record"))
}
