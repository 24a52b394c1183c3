//! CQL's windows, which follow a stream's name in brackets.

use datafusion::sql::sqlparser::tokenizer::Token;
use stardb_storage::Micros;
use stardb_types::value::Interval;
use stardb_types::{Code, Result, bail};

use crate::parser::Parser;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Window {
    Unbounded,
    Range(Micros),
    /// A RANGE that moves in steps. A `range` of `None` is unbounded.
    Slide {
        range: Option<Micros>,
        step: Micros,
    },
    Rows {
        partition: Vec<String>,
        size: usize,
    },
    Now,
}

impl Window {
    /// Reads a window with its brackets.
    pub fn parse(text: &str) -> Result<Self> {
        let parse = || {
            let mut parser = Parser::new(text.trim_start_matches('['))?;
            let window = parser.window()?;
            parser.expect_token(Token::RBracket).map(|()| window)
        };
        parse().map_err(|error: stardb_types::Error| match error.code {
            Code::SyntaxError => {
                error.hint("A window is [RANGE 2 minutes], [RANGE 1 hour SLIDE 5 minutes], [ROWS 10], [PARTITION BY id ROWS 1] or [NOW].")
            }
            _ => error,
        })
    }
}

impl Parser<'_> {
    fn window(&mut self) -> Result<Window> {
        let partition = if self.accept("PARTITION BY") { self.list(Self::name)? } else { Vec::new() };
        if partition.is_empty() && self.accept("RANGE UNBOUNDED SLIDE") {
            return Ok(Window::Slide { range: None, step: self.period("SLIDE")? });
        }
        if self.accept_any(&["ROWS UNBOUNDED", "RANGE UNBOUNDED"]).is_some() {
            return Ok(Window::Unbounded);
        }
        if self.accept("ROWS") {
            let size = match self.peek() {
                Token::Number(digits, _) => digits.parse::<u32>().ok(),
                _ => return Err(self.unexpected()),
            };
            self.inner.advance_token();
            let Some(size @ 1..) = size else {
                bail!(InvalidParameterValue, "a window has a whole number of rows, from 1 to {}", u32::MAX);
            };
            return Ok(Window::Rows { partition, size: size as usize });
        }
        if partition.is_empty() && self.accept("NOW") {
            return Ok(Window::Now);
        }
        self.expect(if partition.is_empty() { "RANGE" } else { "ROWS" })?;
        let length = self.interval()?;
        match Micros::try_from(length.span()) {
            Ok(micros @ 0..0x1000_0000_0000_0000) if length.months == 0 => Ok(match self.accept("SLIDE") {
                true => Window::Slide { range: Some(micros), step: self.period("SLIDE")? },
                false => Window::Range(micros),
            }),
            _ => bail!(
                InvalidParameterValue,
                "the RANGE of a window cannot be negative, in months, or over 36,000 years"
            ),
        }
    }

    /// An interval, with or without quotes.
    pub(super) fn interval(&mut self) -> Result<Interval> {
        self.accept("INTERVAL");
        let mut text = String::new();
        while matches!(self.peek(), Token::Number(..) | Token::SingleQuotedString(_) | Token::Word(_))
            && !self.next_is_one_of(&["SLIDE"])
        {
            if self.next_is_one_of(&["LIMIT", "OFFSET", "ORDER", "GROUP", "WHERE", "HAVING"]) {
                return Err(self.unexpected().hint("SYNC and its period come last in a query."));
            }
            text.extend([self.text()?.as_str(), " "]);
        }
        if text.is_empty() { Err(self.unexpected()) } else { Interval::parse(text.trim_end()) }
    }
}
