//! Reads the rows of a long INSERT without making a syntax tree for each value.
//!
//! A cell is its constants and its template: the text round them, with `$1`, `$2` and so on in their places. Thousands
//! of cells share a few templates. Whatever is unusual is left to the parser.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// With fewer rows, the parser is as quick.
const MIN_ROWS: usize = 4;
const MAX_TEMPLATES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConstantKind {
    /// Digits, perhaps after a minus sign.
    Integer,
    /// A number with a point or an exponent.
    Decimal,
    Text,
    Parameter,
}

#[derive(Debug, Clone)]
pub struct Constant {
    pub kind: ConstantKind,
    /// Where it is in the statement. The quotes of a text are not part of it.
    span: Range<u32>,
}

#[derive(Debug)]
pub struct ValueRows {
    /// The whole statement.
    pub source: String,
    /// The first is [`Self::BARE`].
    pub templates: Vec<String>,
    pub width: usize,
    /// For each cell, row by row: its template's position, and where its constants end.
    cells: Vec<(u32, u32)>,
    constants: Vec<Constant>,
}

impl ValueRows {
    /// The template of a cell that is just a constant.
    pub const BARE: usize = 0;

    /// The rows of an INSERT, and the statement with only the first of them.
    pub(crate) fn read(sql: &str) -> Option<(Self, String)> {
        static HEAD: LazyLock<Regex> = LazyLock::new(|| {
            let names = r#"(?:[\w\s.,]|"[^"]*")"#;
            let pattern = format!(r"^(?i-u:\s*insert\s+into\s){names}*?(?:\({names}*\)\s*|\s)(?i-u:values)\s*\(");
            Regex::new(&pattern).expect("the pattern is valid")
        });
        let is_insert = sql.trim_start().get(..6).is_some_and(|word| word.eq_ignore_ascii_case("insert"));
        let head = is_insert.then(|| HEAD.find(sql))??;
        let rows = Self {
            source: String::new(),
            templates: vec!["$1".to_owned()],
            width: 0,
            cells: Vec::new(),
            constants: Vec::new(),
        };
        let mut lexer = Lexer { sql, at: head.end(), rows, template: String::new(), known: HashMap::new() };
        lexer.rows.width = lexer.row()?;
        let first_end = lexer.at;
        while lexer.accept(b',') {
            if !lexer.accept(b'(') || lexer.row()? != lexer.rows.width {
                return None;
            }
        }
        let shortened = [&sql[..first_end], " ", &sql[lexer.at..]].concat();
        (lexer.rows.count() >= MIN_ROWS).then(|| (Self { source: sql.to_owned(), ..lexer.rows }, shortened))
    }

    pub fn count(&self) -> usize {
        self.cells.len() / self.width
    }

    pub fn may_have_subquery(&self) -> bool {
        let has_query = |template: String| ["select", "table"].iter().any(|word| template.contains(word));
        self.templates.iter().map(|template| template.to_ascii_lowercase()).any(has_query)
    }

    /// The position of a cell's template, and its constants.
    #[inline]
    pub fn cell(&self, row: usize, column: usize) -> (usize, &[Constant]) {
        let position = row * self.width + column;
        let (template, end) = self.cells[position];
        let start = position.checked_sub(1).map_or(0, |before| self.cells[before].1);
        (template as usize, &self.constants[start as usize..end as usize])
    }

    /// A text's value, or anything else as it is written.
    #[inline]
    pub fn text(&self, constant: &Constant) -> Cow<'_, str> {
        let written = &self.source[constant.span.start as usize..constant.span.end as usize];
        if written.contains('\'') { written.replace("''", "'").into() } else { written.into() }
    }
}

struct Lexer<'a> {
    sql: &'a str,
    at: usize,
    rows: ValueRows,
    template: String,
    known: HashMap<String, u32>,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

impl Lexer<'_> {
    fn peek(&self, ahead: usize) -> u8 {
        self.sql.as_bytes().get(self.at + ahead).copied().unwrap_or(0)
    }

    /// Passes over the bytes that meet a test, and returns how many there were.
    fn skip(&mut self, test: impl Fn(u8) -> bool) -> usize {
        let length = self.sql.as_bytes()[self.at..].iter().take_while(|byte| test(**byte)).count();
        self.at += length;
        length
    }

    fn accept(&mut self, byte: u8) -> bool {
        self.skip(|byte| byte.is_ascii_whitespace());
        let is_next = self.peek(0) == byte;
        self.at += usize::from(is_next);
        is_next
    }

    /// Reads the cells after an opening parenthesis, and returns how many there are.
    fn row(&mut self) -> Option<usize> {
        for width in 1.. {
            self.cell()?;
            if !self.accept(b',') {
                return self.accept(b')').then_some(width);
            }
        }
        None
    }

    fn cell(&mut self) -> Option<()> {
        let first = self.rows.constants.len();
        let mut depth = 0_usize;
        self.template.clear();
        loop {
            let is_spaced = self.skip(|byte| byte.is_ascii_whitespace()) > 0;
            let start = self.at;
            let starts_operand = self.template.is_empty() || self.template.ends_with(['(', ',']);
            let constant = match (self.peek(0), self.peek(1)) {
                (b',' | b')', _) if depth == 0 => break,
                (b'\'', _) => Some(self.text()?),
                (b'0'..=b'9', _) | (b'.', b'0'..=b'9') => Some(self.number()?),
                (b'$', b'0'..=b'9') => {
                    self.at += 1;
                    self.skip(|byte| byte.is_ascii_digit());
                    Some(Constant { kind: ConstantKind::Parameter, span: start as u32..self.at as u32 })
                }
                (b'-', b'0'..=b'9' | b'.') if starts_operand => {
                    self.at += 1;
                    let number = self.number()?;
                    // A cast binds more tightly than a sign.
                    if self.sql[self.at..].trim_ascii_start().starts_with(':') {
                        self.template.push('-');
                        Some(number)
                    } else {
                        Some(Constant { span: start as u32..number.span.end, ..number })
                    }
                }
                (b'-', b'-') | (b'/', b'*') => return None,
                (b'(' | b')' | b',' | b':' | b'+' | b'-' | b'*' | b'/', _) => {
                    depth = depth + usize::from(self.peek(0) == b'(') - usize::from(self.peek(0) == b')');
                    self.at += 1;
                    None
                }
                // A letter before a quote makes another kind of text.
                _ if self.skip(is_in_word) == 0 || matches!(self.peek(0), b'\'' | b'$') => return None,
                _ => None,
            };
            if is_spaced && !starts_operand {
                self.template.push(' ');
            }
            match constant {
                Some(_) if is_in_word(self.peek(0)) || matches!(self.peek(0), b'.' | b'\'' | b'$') => return None,
                Some(constant) => {
                    self.rows.constants.push(constant);
                    match self.rows.constants.len() - first {
                        1 => self.template.push_str("$1"),
                        number => write!(self.template, "${number}").ok()?,
                    }
                }
                None => self.template.push_str(&self.sql[start..self.at]),
            }
        }
        let template = self.template_position()?;
        self.rows.cells.push((template, self.rows.constants.len() as u32));
        Some(())
    }

    fn template_position(&mut self) -> Option<u32> {
        let templates = &mut self.rows.templates;
        if self.template == templates[ValueRows::BARE] {
            return Some(ValueRows::BARE as u32);
        }
        if !self.known.contains_key(&self.template) {
            if self.template.is_empty() || templates.len() == MAX_TEMPLATES {
                return None;
            }
            self.known.insert(self.template.clone(), templates.len() as u32);
            templates.push(self.template.clone());
        }
        self.known.get(&self.template).copied()
    }

    fn text(&mut self) -> Option<Constant> {
        let start = self.at + 1;
        while self.peek(0) == b'\'' {
            self.at += self.sql[self.at + 1..].find('\'')? + 2;
        }
        Some(Constant { kind: ConstantKind::Text, span: start as u32..self.at as u32 - 1 })
    }

    fn number(&mut self) -> Option<Constant> {
        let is_digit = |byte: u8| byte.is_ascii_digit();
        let start = self.at;
        let whole = self.skip(is_digit);
        if self.peek(0) == b'.' {
            self.at += 1;
            (whole + self.skip(is_digit) > 0).then_some(())?;
        }
        if matches!(self.peek(0), b'e' | b'E') {
            self.at += 1 + usize::from(matches!(self.peek(1), b'+' | b'-'));
            (self.skip(is_digit) > 0).then_some(())?;
        }
        let kind = if self.at == start + whole { ConstantKind::Integer } else { ConstantKind::Decimal };
        Some(Constant { kind, span: start as u32..self.at as u32 })
    }
}
