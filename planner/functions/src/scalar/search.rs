//! MATCHES: the syntax of a web search, over the terms of a text.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::interrupt;
use stardb_storage::text::for_each_term;
use stardb_types::Result;

use crate::function::FunctionRegistry;

pub const MATCHES: &str = "MATCHES";

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions
        .add(MATCHES, "text, text -> bool", |args| {
            Ok(Search::parse(args[1].text()).matches(args[0].text(), &mut Terms::default()).into())
        })
        .kernel(with_constant_search);
}

fn with_constant_search(columns: &[ColumnarValue], _: usize) -> Result<Option<ArrayRef>> {
    let [ColumnarValue::Array(texts), ColumnarValue::Scalar(ScalarValue::Utf8(Some(search)))] = columns else {
        return Ok(None);
    };
    let search = Search::parse(search);
    let mut terms = Terms::default();
    let texts = texts.as_string_opt::<i32>();
    Ok(texts.map(|texts| Arc::new(BooleanArray::from_unary(texts, |text| search.matches(text, &mut terms))) as _))
}

/// One or more terms that must follow each other in a text.
pub struct Phrase {
    pub terms: Vec<String>,
    /// Whether the last term may be the start of a longer one.
    pub is_prefix: bool,
    pub is_negated: bool,
}

/// A text matches if it has all the phrases of any one alternative.
pub struct Search {
    pub alternatives: Vec<Vec<Phrase>>,
}

/// The terms of one text, in a buffer that the next text can use again.
#[derive(Default)]
struct Terms {
    text: String,
    ranges: Vec<std::ops::Range<usize>>,
}

impl Search {
    /// Any text is a search. What has no term in it is passed over.
    pub fn parse(search: &str) -> Self {
        let mut alternatives = Vec::new();
        let mut phrases = Vec::new();
        let mut rest = search.trim_start();
        while !rest.is_empty() {
            let is_negated = rest.starts_with('-');
            let (written, after) = first_item(rest.trim_start_matches('-'));
            rest = after.trim_start();
            if !is_negated && written.eq_ignore_ascii_case("or") && !phrases.is_empty() && !rest.is_empty() {
                alternatives.push(std::mem::take(&mut phrases));
                continue;
            }
            let mut terms = Vec::new();
            for_each_term(written, |term| terms.push(term.to_owned()));
            if !terms.is_empty() {
                phrases.push(Phrase { terms, is_prefix: written.trim_end_matches('"').ends_with('*'), is_negated });
            }
        }
        alternatives.extend((!phrases.is_empty()).then_some(phrases));
        Self { alternatives }
    }

    fn matches(&self, text: &str, terms: &mut Terms) -> bool {
        terms.text.clear();
        terms.ranges.clear();
        for_each_term(text, |term| {
            terms.ranges.push(terms.text.len()..terms.text.len() + term.len());
            terms.text.push_str(term);
        });
        let holds = |phrase: &Phrase| phrase.is_in(terms) != phrase.is_negated;
        self.alternatives.iter().any(|phrases| phrases.iter().all(holds))
    }
}

/// Splits off a word, or a phrase with its quotes and any star after them.
fn first_item(search: &str) -> (&str, &str) {
    let length = match search.strip_prefix('"') {
        Some(quoted) => quoted.find('"').map(|end| end + 2 + usize::from(quoted[end + 1..].starts_with('*'))),
        None => search.find(|character: char| character.is_whitespace() || character == '"'),
    };
    search.split_at(length.unwrap_or(search.len()))
}

impl Phrase {
    fn is_in(&self, text: &Terms) -> bool {
        let last = self.terms.len() - 1;
        text.ranges.windows(self.terms.len()).any(|run| {
            interrupt::tick();
            self.terms.iter().zip(run).enumerate().all(|(position, (wanted, range))| {
                let term = &text.text[range.clone()];
                if self.is_prefix && position == last { term.starts_with(wanted.as_str()) } else { term == wanted }
            })
        })
    }

    /// The terms that a text with the phrase has in full.
    pub fn whole_terms(&self) -> &[String] {
        &self.terms[..self.terms.len() - usize::from(self.is_prefix)]
    }
}
