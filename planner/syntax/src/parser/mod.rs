//! The entry to parsing, and the pieces that all statements share.

mod access;
mod alter;
mod columns;
mod connector;
mod copy;
mod definition;
mod session;
mod stored;
mod type_name;
mod window;

use std::cell::Cell;
use std::collections::VecDeque;

use datafusion::sql::sqlparser::parser::{Parser as SqlParser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token};
use stardb_storage::Micros;
use stardb_types::error::{excerpt, restore_words};
use stardb_types::{Code, Error, Result, bail};

pub use self::copy::select_columns;
pub use self::stored::{names_in, with_name_replaced};
pub use self::type_name::{interval_fields, parse_type, resolve_type};
pub use self::window::Window;
use crate::dialect::StarDialect;
use crate::spelling::is_one_of;
use crate::tokens::{MAX_STATEMENT_BYTES, SYNC, tokenize};
use crate::{Command, Query, Statement, StreamOperator, ValueRows, ast, normalise, relation_name};

const MAX_NESTING: usize = 200;
const MAX_NAME_BYTES: usize = 63;
const PERIODS: std::ops::Range<Micros> = 10_000..1 << 60;
/// The first words of the PostgreSQL statements that StarDB does not support.
const UNSUPPORTED_STATEMENTS: &[&str] =
    &["CALL", "CLUSTER", "DO", "IMPORT", "LOAD", "LOCK", "MERGE", "REASSIGN", "REFRESH", "REINDEX", "SECURITY"];

pub fn parse(sql: &str) -> Result<Vec<Statement>> {
    bulk_insert(sql).map_or_else(|| parse_each_value(sql), |statement| Ok(vec![statement]))
}

fn bulk_insert(sql: &str) -> Option<Statement> {
    let (rows, shortened) = (sql.len() <= MAX_STATEMENT_BYTES).then(|| ValueRows::read(sql))??;
    let [Statement::Insert(insert, None)] = <[Statement; 1]>::try_from(parse_each_value(&shortened).ok()?).ok()? else {
        return None;
    };
    let has_row = insert.source.as_deref().and_then(plain_values).is_some_and(|values| values.rows.len() == 1);
    has_row.then(|| Statement::BulkInsert(insert, rows.into()))
}

/// The rows of a query that is a VALUES list and nothing else.
pub fn plain_values(query: &ast::Query) -> Option<&ast::Values> {
    match &*query.body {
        ast::SetExpr::Values(values)
            if query.with.is_none()
                && query.order_by.is_none()
                && query.limit_clause.is_none()
                && query.fetch.is_none() =>
        {
            Some(values)
        }
        _ => None,
    }
}

/// The same as [`parse`], but never gives a [`Statement::BulkInsert`].
pub fn parse_each_value(sql: &str) -> Result<Vec<Statement>> {
    let mut parser = Parser::new(sql)?;
    let mut statements = Vec::new();
    loop {
        while parser.accept_token(Token::SemiColon) {}
        if *parser.peek() == Token::EOF {
            return Ok(statements);
        }
        statements.push(parser.statement()?);
        if !parser.at_end() {
            return Err(parser.unexpected());
        }
        if let Some((_, operator)) = parser.operators.front().filter(|(position, _)| *position < parser.inner.index()) {
            let error = Error::unsupported(format_args!("{} here", operator.name()));
            return Err(error.hint("It goes round the select list of a query's outermost SELECT, once."));
        }
    }
}

/// Parses the stored text of a view or a continuous query.
pub fn parse_query(sql: &str) -> Result<Query> {
    Parser::new(sql)?.query()
}

pub fn parse_expression(sql: &str) -> Result<ast::Expr> {
    Ok(Parser::new(sql)?.inner.parse_expr()?)
}

pub(super) struct Parser<'a> {
    pub inner: SqlParser<'a>,
    source: &'a str,
    /// The last location that was converted to a byte offset, and that offset. The next conversion resumes from here.
    bookmark: Cell<(Location, usize)>,
    /// The stream operators that have been taken out of the tokens and that no query has claimed yet.
    operators: VecDeque<(usize, StreamOperator)>,
}

impl<'a> Parser<'a> {
    pub fn new(source: &'a str) -> Result<Self> {
        let (tokens, operators) = tokenize(source)?;
        let inner = SqlParser::new(StarDialect::for_tokens(tokens.len())).with_recursion_limit(MAX_NESTING);
        Ok(Self {
            inner: inner.with_tokens_with_locations(tokens),
            operators: operators.into(),
            source,
            bookmark: Cell::new((Location::new(1, 1), 0)),
        })
    }

    pub fn statement(&mut self) -> Result<Statement> {
        if *self.peek() == Token::LParen || self.next_is_one_of(&["SELECT", "WITH", "VALUES", "TABLE"]) {
            let query = self.query()?;
            return match &*query.body.body {
                ast::SetExpr::Insert(statement) | ast::SetExpr::Update(statement) | ast::SetExpr::Delete(statement)
                    if !query.is_continuous() =>
                {
                    self.modification(statement.clone(), query.body.with.clone())
                }
                _ => Ok(Statement::Query(query)),
            };
        }
        if self.next_is_one_of(&["INSERT", "UPDATE", "DELETE"]) {
            let statement = self.inner.parse_statement().map_err(|error| self.explained(error))?;
            return self.modification(statement, None);
        }
        if self.accept("EXPLAIN") {
            let mut analyze = self.accept("ANALYZE");
            if self.accept_token(Token::LParen) {
                analyze = self.accept("ANALYZE");
                if !self.accept_token(Token::RParen) {
                    return Err(Error::unsupported("an EXPLAIN option other than ANALYZE"));
                }
            }
            return match self.statement()? {
                Statement::Query(query) => Ok(Statement::Explain { query, analyze }),
                _ => Err(Error::unsupported("EXPLAIN of anything but a query")),
            };
        }
        if self.accept("COPY") {
            return self.copy();
        }
        if self.accept("ALTER CLUSTER") {
            return Ok(Statement::Session(match self.accept_any(&["ADD NODE", "DROP NODE"]) {
                Some("ADD NODE") => Command::AddNode(self.text()?),
                Some(_) => Command::DropNode(self.inner.parse_literal_uint()?),
                None => return Err(self.unexpected().hint("Write ADD NODE 'host:port', or DROP NODE and an id.")),
            }));
        }
        if let Some(command) = self.user_command()? {
            return Ok(Statement::Session(command));
        }
        if let Some(command) = self.connector_command()? {
            return Ok(Statement::Session(command));
        }
        if let Some(statement) = self.access_statement()? {
            return Ok(statement);
        }
        if let Some(statement) = self.definition()? {
            return Ok(statement);
        }
        if self.next_is_one_of(UNSUPPORTED_STATEMENTS) {
            return Err(self.unsupported(""));
        }
        Ok(Statement::Session(self.command()?))
    }

    fn modification(&self, statement: ast::Statement, with: Option<ast::With>) -> Result<Statement> {
        let with = with.map(Box::new);
        match statement {
            ast::Statement::Insert(insert) => Ok(Statement::Insert(Box::new(insert), with)),
            ast::Statement::Update(update) => Ok(Statement::Update(Box::new(update), with)),
            ast::Statement::Delete(delete) => Ok(Statement::Delete(Box::new(delete), with)),
            _ => Err(self.unexpected()),
        }
    }

    pub fn query(&mut self) -> Result<Query> {
        let start = self.inner.index();
        let ((body, sync), text) = self.with_text(|parser| {
            let body = parser.inner.parse_query().map_err(|error| parser.explained(error))?;
            Ok((body, parser.accept_token(SYNC).then(|| parser.period("SYNC")).transpose()?))
        })?;
        let depth = |position: usize| {
            let tokens = (start..position).map(|index| &self.inner.token_at(index).token);
            tokens.map(|token| i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen)).sum::<i32>()
        };
        let is_own = self
            .operators
            .front()
            .is_some_and(|(position, _)| (start..self.inner.index()).contains(position) && depth(*position) == 0);
        let written_operator = self.operators.pop_front_if(|_| is_own).map(|(_, operator)| operator);
        Ok(Query { body, sync, slide: self.slide_from(start, sync)?, written_operator, text })
    }

    /// The SLIDE of the windows from a token on. A query has one period, so they must agree with each other and with SYNC.
    fn slide_from(&self, start: usize, sync: Option<Micros>) -> Result<Option<Micros>> {
        let mut slide = None;
        for index in start..self.inner.index() {
            if let Token::Word(word) = &self.inner.token_at(index).token
                && word.value.starts_with('[')
                && let Ok(Window::Slide { step, .. }) = Window::parse(&word.value)
            {
                if slide.or(sync).is_some_and(|period| period != step) {
                    return Err(Error::unsupported("a query whose SLIDE and SYNC periods differ"));
                }
                slide = Some(step);
            }
        }
        Ok(slide)
    }

    /// An error of sqlparser's, or that the clause at which it has stopped is not supported.
    fn explained(&self, error: ParserError) -> Error {
        let is_subscript = *self.peek() == Token::LBracket && error.to_string().contains("Expected: =");
        let words = [self.peek(), &self.inner.get_current_token().token].map(Token::to_string);
        let clause = words.iter().find_map(|word| crate::spelling::missing_clause(word));
        clause.or(is_subscript.then_some("assignment to a subscript")).map_or_else(|| error.into(), Error::unsupported)
    }

    fn period(&mut self, clause: &str) -> Result<Micros> {
        let period = self.interval()?;
        match Micros::try_from(period.span()) {
            Ok(micros) if period.months == 0 && PERIODS.contains(&micros) => Ok(micros),
            _ => bail!(InvalidParameterValue, "the period of {clause} must be at least 10 ms, and cannot be in months"),
        }
    }

    /// Parses something, and also returns the source that it was written as.
    pub fn with_text<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, String)> {
        let start = self.offset(self.inner.peek_token_ref().span.start);
        let parsed = parse(self)?;
        let end = self.offset(self.inner.token_at(self.inner.index().saturating_sub(1)).span.end);
        Ok((parsed, self.source.get(start..end).unwrap_or_default().to_owned()))
    }

    fn offset(&self, place: Location) -> usize {
        let (mut at, mut offset) =
            Some(self.bookmark.get()).filter(|(at, _)| *at <= place).unwrap_or((Location::new(1, 1), 0));
        while at.line < place.line
            && let Some(end) = self.source[offset..].find('\n')
        {
            at = Location::new(at.line + 1, 1);
            offset += end + 1;
        }
        let rest = &self.source[offset..];
        let columns = place.column.saturating_sub(at.column) as usize;
        offset += match rest.get(..columns) {
            Some(passed) if passed.is_ascii() => columns,
            _ => rest.char_indices().nth(columns).map_or(rest.len(), |(end, _)| end),
        };
        at.column += columns as u64;
        self.bookmark.set((at, offset));
        offset
    }

    pub fn peek(&self) -> &Token {
        &self.inner.peek_token_ref().token
    }

    pub fn at_end(&self) -> bool {
        matches!(self.peek(), Token::SemiColon | Token::EOF)
    }

    /// Whether the next token is one of these words.
    pub fn next_is_one_of(&self, words: &[&str]) -> bool {
        is_one_of(self.peek(), words)
    }

    /// Consumes a phrase if it comes next, and returns whether it did.
    pub fn accept(&mut self, phrase: &str) -> bool {
        let found = phrase
            .split(' ')
            .enumerate()
            .all(|(ahead, word)| is_one_of(&self.inner.peek_nth_token_ref(ahead).token, &[word]));
        if found {
            phrase.split(' ').for_each(|_| self.inner.advance_token());
        }
        found
    }

    /// Consumes the first of `phrases` that comes next, and returns it.
    pub fn accept_any(&mut self, phrases: &[&'static str]) -> Option<&'static str> {
        phrases.iter().copied().find(|phrase| self.accept(phrase))
    }

    pub fn expect(&mut self, phrase: &str) -> Result<()> {
        if self.accept(phrase) { Ok(()) } else { Err(self.unexpected()) }
    }

    pub fn accept_token(&mut self, token: Token) -> bool {
        self.inner.consume_token(&token)
    }

    pub fn expect_token(&mut self, token: Token) -> Result<()> {
        if self.accept_token(token) { Ok(()) } else { Err(self.unexpected()) }
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.accept_token(Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn parenthesised<T>(&mut self, inside: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect_token(Token::LParen)?;
        let parsed = inside(self)?;
        self.expect_token(Token::RParen)?;
        Ok(parsed)
    }

    /// A list in parentheses, or nothing if none comes next.
    pub fn optional_list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if *self.peek() == Token::LParen { self.parenthesised(|parser| parser.list(item)) } else { Ok(Vec::new()) }
    }

    pub fn name(&mut self) -> Result<String> {
        match self.peek() {
            Token::Word(_) => checked_name(normalise(&self.inner.parse_identifier()?)),
            _ => Err(self.unexpected()),
        }
    }

    pub fn relation(&mut self) -> Result<String> {
        checked_name(relation_name(&self.inner.parse_object_name(false)?)?)
    }

    /// The names of a relation and of its column, as in `public.pings.speed`.
    pub fn column_of_relation(&mut self) -> Result<(String, String)> {
        let mut name = self.inner.parse_object_name(false)?;
        let column = name.0.pop().filter(|_| !name.0.is_empty());
        match column.as_ref().and_then(ast::ObjectNamePart::as_ident) {
            Some(column) => Ok((relation_name(&name)?, normalise(column))),
            None => bail!(SyntaxError, "column name must be qualified"),
        }
    }

    /// A word, number or string, as text.
    pub fn text(&mut self) -> Result<String> {
        let sign = if self.accept_token(Token::Minus) { "-" } else { "" };
        self.accept_token(Token::Plus);
        let text = match self.peek() {
            Token::Word(word) if word.quote_style.is_none() => word.value.to_ascii_lowercase(),
            Token::Word(word) => word.value.clone(),
            Token::Number(text, _) | Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => {
                format!("{sign}{text}")
            }
            Token::DollarQuotedString(quoted) => quoted.value.clone(),
            _ => return Err(self.unexpected()),
        };
        self.inner.advance_token();
        Ok(text)
    }

    pub fn skip_to_end(&mut self) {
        while !self.at_end() {
            self.inner.advance_token();
        }
    }

    pub fn unexpected(&self) -> Error {
        let error = match self.peek() {
            Token::EOF => Code::SyntaxError.error("syntax error at end of input"),
            token => Code::SyntaxError
                .error(format_args!("syntax error at or near \"{}\"", excerpt(&restore_words(&token.to_string())))),
        };
        error.at(|| crate::position_of(self.inner.peek_token_ref().span.start))
    }

    /// The "not supported" error for the next word. In the message the word follows `context`.
    pub fn unsupported(&self, context: &str) -> Error {
        match self.peek() {
            Token::Word(word) => {
                let name = match &*excerpt(&word.value).to_uppercase() {
                    "OR" => "OR REPLACE".to_owned(),
                    "MATERIALIZED" => "MATERIALIZED VIEW".to_owned(),
                    "CONTINUOUS" => "CONTINUOUS QUERY".to_owned(),
                    word => word.to_owned(),
                };
                Error::unsupported(format_args!("{context}{name}"))
            }
            _ => self.unexpected(),
        }
    }
}

fn checked_name(name: String) -> Result<String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        bail!(
            SyntaxError,
            "\"{}\" is not a valid name: one has 1 to {MAX_NAME_BYTES} bytes and no control character",
            excerpt(&name)
        );
    }
    Ok(name)
}
