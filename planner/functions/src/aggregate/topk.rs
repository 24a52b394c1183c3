//! `TopK`, `topk_counts` and `approx_topk`: the terms that most rows have.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::ArrayRef;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use stardb_storage::aggregate::{Measure, PartialState};
use stardb_storage::text::{FREQUENT_TERMS, StopWords, TermCounts, distinct_terms};
use stardb_storage::{Tolerance, Type};
use stardb_types::value::{Value, canonical, json};
use stardb_types::{Result, bail};

use super::count_min::FrequentTerms;
use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, Distinct, StoredColumn, Types, unexpected};
use crate::accuracy::Method;
use crate::memory::ENTRY_BYTES;

pub const DEFAULT_K: usize = 10;

/// The most terms that `approx_topk` returns, which is well below the number of terms that it tracks.
pub const MAX_APPROXIMATE_K: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Terms,
    Counts,
    Approximate,
}

impl Form {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "topk" => Some(Self::Terms),
            "topk_counts" => Some(Self::Counts),
            "approx_topk" => Some(Self::Approximate),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TopK {
    /// Calls with different constants must have different names.
    pub name: String,
    pub k: usize,
    pub form: Form,
    pub stop_words: StopWords,
}

impl TopK {
    /// The result, given the terms with their counts from the most frequent on.
    fn of_ranked<'a>(&self, ranked: impl IntoIterator<Item = (&'a str, u64)>) -> Value<'static> {
        let top = ranked.into_iter().filter(|(term, _)| !self.stop_words.contains(term)).take(self.k);
        if self.form != Form::Counts {
            return top.map(|(term, _)| term.to_owned()).collect();
        }
        let entries = top.map(|(term, count)| format!("{{\"term\": {}, \"count\": {count}}}", json::quote(term)));
        format!("[{}]", entries.collect::<Vec<_>>().join(", ")).into()
    }

    fn of_counts(&self, counts: &TermCounts) -> Value<'static> {
        self.of_ranked(counts.top(self.k, &self.stop_words))
    }
}

impl Aggregate for TopK {
    fn name(&self) -> &str {
        &self.name
    }

    fn result_type(&self, given: &Type) -> Result<Type> {
        if *given != Type::Text {
            bail!(UndefinedFunction, "TopK takes a column of text");
        }
        Ok(if self.form == Form::Counts { Type::Json } else { Type::array_of(Type::Text) })
    }

    fn fold(&self, _: &Types) -> Arc<dyn AnyFold> {
        Arc::new(self.clone())
    }

    fn empty_result(&self) -> Value<'static> {
        self.of_ranked([])
    }

    fn distinct(&self) -> Distinct {
        Distinct::Unsupported("TopK")
    }

    fn incremental_fold(&self, _: &Types, _: bool) -> Option<Arc<dyn AnyFold>> {
        Some(Arc::new(Incremental(self.clone())))
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        let measure = if self.form == Form::Approximate { Measure::FrequentTerms } else { Measure::Terms };
        (column.cast.is_none() && column.is_keywords).then_some(measure)
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, _: &Types) -> Result<Value<'static>> {
        let PartialState::Terms(pieces) = state else { return Err(unexpected(state)) };
        Ok(self.of_counts(&pieces.top_candidates(self.k, &self.stop_words)))
    }
}

impl Fold for TopK {
    type State = TermCounts;

    fn empty(&self) -> TermCounts {
        TermCounts::default()
    }

    fn update(&self, counts: &mut TermCounts, text: Value, times: i64) -> Result<()> {
        distinct_terms(text.text()).iter().for_each(|term| counts.add(term, times as u64));
        Ok(())
    }

    fn merge(&self, counts: &mut TermCounts, other: TermCounts) -> Result<()> {
        counts.merge(&other);
        self.end_batch(counts);
        Ok(())
    }

    fn finish(&self, counts: &mut TermCounts) -> Result<Value<'static>> {
        Ok(self.of_counts(counts))
    }

    fn heap_bytes(&self, counts: &TermCounts) -> usize {
        counts.bytes()
    }

    fn prepare(&self, column: &ArrayRef) -> Result<ArrayRef> {
        Ok(canonical(column)?.0)
    }

    fn end_batch(&self, counts: &mut TermCounts) {
        if self.form == Form::Approximate {
            counts.thin();
        }
    }
}

/// How many rows have each term, ordered by that count. Changes wait in `unranked` until the order is read.
#[derive(Default, Serialize, Deserialize)]
struct Ranking {
    counts: HashMap<Arc<str>, i64>,
    unranked: HashMap<String, i64>,
    order: BTreeSet<(Reverse<i64>, Arc<str>)>,
}

impl Ranking {
    fn ranked(&mut self) -> impl Iterator<Item = (&str, u64)> {
        for (term, change) in std::mem::take(&mut self.unranked) {
            let (term, before) = self.counts.remove_entry(term.as_str()).unwrap_or_else(|| (term.into(), 0));
            self.order.remove(&(Reverse(before), term.clone()));
            if before + change != 0 {
                self.order.insert((Reverse(before + change), term.clone()));
                self.counts.insert(term, before + change);
            }
        }
        self.order.iter().map(|(Reverse(rows), term)| (&**term, *rows as u64))
    }
}

#[derive(Serialize, Deserialize)]
enum Terms {
    Exact(Ranking),
    Sketch(FrequentTerms),
}

/// Keeps the terms ranked as rows come and go.
struct Incremental(TopK);

impl Incremental {
    fn add(&self, terms: &mut Terms, term: String, times: i64) {
        match terms {
            Terms::Exact(ranking) => *ranking.unranked.entry(term).or_default() += times,
            Terms::Sketch(_) if self.0.stop_words.contains(&term) => {}
            Terms::Sketch(sketch) => sketch.add(&term, times),
        }
    }

    fn add_all(&self, terms: &mut Terms, mut more: Ranking) {
        more.ranked().for_each(|(term, rows)| self.add(terms, term.to_owned(), rows as i64));
    }

    fn sketch_if_large(&self, terms: &mut Terms) {
        if let Terms::Exact(ranking) = terms
            && self.0.k <= MAX_APPROXIMATE_K
            && ranking.counts.len() + ranking.unranked.len() > FREQUENT_TERMS
        {
            let ranking = std::mem::take(ranking);
            *terms = Terms::Sketch(FrequentTerms::new(self.0.k));
            self.add_all(terms, ranking);
        }
    }
}

impl Fold for Incremental {
    type State = Terms;
    const RETRACTS: bool = true;

    fn empty(&self) -> Terms {
        Terms::Exact(Ranking::default())
    }

    fn update(&self, terms: &mut Terms, text: Value, times: i64) -> Result<()> {
        distinct_terms(text.text()).into_iter().for_each(|term| self.add(terms, term, times));
        Ok(())
    }

    fn merge(&self, terms: &mut Terms, other: Terms) -> Result<()> {
        match (&mut *terms, other) {
            (_, Terms::Exact(more)) => self.add_all(terms, more),
            (Terms::Sketch(sketch), Terms::Sketch(more)) => sketch.merge(more),
            (Terms::Exact(ranking), sketch) => {
                let ranking = std::mem::take(ranking);
                *terms = sketch;
                self.add_all(terms, ranking);
            }
        }
        Ok(())
    }

    fn finish(&self, terms: &mut Terms) -> Result<Value<'static>> {
        if self.0.form == Form::Approximate {
            self.sketch_if_large(terms);
        }
        Ok(match terms {
            Terms::Exact(ranking) => self.0.of_ranked(ranking.ranked()),
            Terms::Sketch(sketch) => {
                sketch.prune();
                self.0.of_ranked(sketch.ranked())
            }
        })
    }

    fn heap_bytes(&self, terms: &Terms) -> usize {
        match terms {
            Terms::Exact(ranking) => ENTRY_BYTES * (2 * ranking.counts.len() + ranking.unranked.len()),
            Terms::Sketch(sketch) => sketch.bytes(),
        }
    }

    fn shrink(&self, terms: &mut Terms, _: &Tolerance) {
        self.sketch_if_large(terms);
    }

    fn error(&self, terms: &Terms, confidence: f64) -> Option<(Method, f64)> {
        match terms {
            // `approx_topk` is approximate by request, so its sketch is not reported as a loss of accuracy.
            Terms::Sketch(sketch) if self.0.form != Form::Approximate => {
                Some((Method::CountMin, sketch.error(confidence)))
            }
            _ => None,
        }
    }
}
