//! TopK as a DataFusion aggregate, for queries that the storage kernel cannot answer alone.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, Signature, Volatility};
use stardb_storage::Type;
use stardb_storage::text::{StopWords, TermCounts, TermPieces, distinct_terms};
use stardb_types::value::{Value, json};

pub const DEFAULT_K: usize = 10;

/// The most terms that `approx_topk` gives, which is well below how many it keeps.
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

/// `TopK`, `topk_counts` or `approx_topk` with its `k` and stop words, over one text argument.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TopK {
    name: String,
    pub k: usize,
    pub form: Form,
    pub stop_words: StopWords,
    signature: Signature,
}

impl TopK {
    /// `name` must differ between aggregates that differ.
    pub fn new(name: String, k: usize, form: Form, stop_words: StopWords) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self { name, k, form, stop_words, signature }
    }

    pub fn data_type(&self) -> Type {
        if self.form == Form::Counts { Type::Json } else { Type::array_of(Type::Text) }
    }

    pub fn finish_pieces(&self, pieces: &TermPieces) -> Value<'static> {
        self.finish(&pieces.leaders(self.k, &self.stop_words))
    }

    fn finish(&self, counts: &TermCounts) -> Value<'static> {
        self.finish_ranked(counts.top(self.k, &self.stop_words).into_iter())
    }

    /// The result, given the terms with their counts from the most frequent on.
    pub fn finish_ranked<'a>(&self, ranked: impl Iterator<Item = (&'a str, u64)>) -> Value<'static> {
        let top = ranked.filter(|(term, _)| !self.stop_words.contains(term)).take(self.k);
        if self.form != Form::Counts {
            return top.map(|(term, _)| term.to_owned()).collect();
        }
        let entries = top.map(|(term, count)| format!("{{\"term\": {}, \"count\": {count}}}", json::quote(term)));
        format!("[{}]", entries.collect::<Vec<_>>().join(", ")).into()
    }
}

impl AggregateUDFImpl for TopK {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        match given {
            [text] if Type::of(text) == Some(Type::Text) => Ok(vec![DataType::Utf8]),
            _ => Err(DataFusionError::Plan("TopK takes a column of text".into())),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.data_type().arrow())
    }

    fn default_value(&self, _: &DataType) -> Result<ScalarValue, DataFusionError> {
        Ok(self.finish(&TermCounts::default()).to_scalar(&self.data_type())?)
    }

    fn state_fields(&self, input: StateFieldsArgs) -> Result<Vec<FieldRef>, DataFusionError> {
        let field = |part: &str, element: Type| {
            Arc::new(Field::new(format!("{}[{part}]", input.name), Type::array_of(element).arrow(), true))
        };
        Ok(vec![field("terms", Type::Text), field("rows", Type::Int8)])
    }

    fn accumulator(&self, input: AccumulatorArgs) -> Result<Box<dyn Accumulator>, DataFusionError> {
        if input.is_distinct {
            return Err(stardb_types::Error::unsupported("TopK(DISTINCT ...)").into());
        }
        Ok(Box::new(Counter { aggregate: self.clone(), counts: TermCounts::default() }))
    }
}

#[derive(Debug)]
struct Counter {
    aggregate: TopK,
    counts: TermCounts,
}

impl Counter {
    fn thin(&mut self) {
        if self.aggregate.form == Form::Approximate {
            self.counts.thin();
        }
    }
}

impl Accumulator for Counter {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<(), DataFusionError> {
        let terms = columns[0].as_string::<i32>().iter().flatten().flat_map(distinct_terms);
        terms.for_each(|term| self.counts.add(&term, 1));
        self.thin();
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>, DataFusionError> {
        let terms: Value = self.counts.iter().map(|(term, _)| term).collect();
        let rows: Value = self.counts.iter().map(|(_, rows)| rows as i64).collect();
        Ok(vec![terms.to_scalar(&Type::array_of(Type::Text))?, rows.to_scalar(&Type::array_of(Type::Int8))?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<(), DataFusionError> {
        for row in 0..states[0].len() {
            if let (Value::Array(terms), Value::Array(rows)) = (Value::at(&states[0], row), Value::at(&states[1], row))
            {
                terms.iter().zip(rows).for_each(|(term, rows)| self.counts.add(term.text(), rows.int() as u64));
            }
        }
        self.thin();
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue, DataFusionError> {
        Ok(self.aggregate.finish(&self.counts).to_scalar(&self.aggregate.data_type())?)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.counts.bytes()
    }
}
