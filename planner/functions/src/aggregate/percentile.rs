//! `approx_percentile`, by a histogram.

use std::sync::Arc;

use stardb_storage::Type;
use stardb_storage::aggregate::sketch::{self, BUCKET_BITS, Histogram};
use stardb_storage::aggregate::{Measure, Mergeable, PartialState};
use stardb_types::Result;
use stardb_types::value::{Coercion, Value};

use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, Conversion, Distinct, StoredColumn, Types, unexpected};
use super::multiset::{Multiset, Ordered, bucket_of};

pub const PERCENTILE: &str = "approx_percentile";

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ApproxPercentile {
    name: String,
    fraction_bits: u64,
}

impl ApproxPercentile {
    pub fn new(fraction: f64) -> Self {
        Self { name: format!("{PERCENTILE} {fraction}"), fraction_bits: fraction.to_bits() }
    }

    fn fraction(&self) -> f64 {
        f64::from_bits(self.fraction_bits)
    }
}

impl Aggregate for ApproxPercentile {
    fn name(&self) -> &str {
        &self.name
    }

    fn result_type(&self, _: &Type) -> Result<Type> {
        Ok(Type::Float8)
    }

    fn fold(&self, _: &Types) -> Arc<dyn AnyFold> {
        Arc::new(Buckets(self.fraction()))
    }

    fn conversion(&self, _: Option<&Type>) -> Result<Conversion> {
        Ok(Conversion::Cast(Type::Float8, Coercion::Implicit))
    }

    fn distinct(&self) -> Distinct {
        Distinct::Unsupported(PERCENTILE)
    }

    fn incremental_fold(&self, _: &Types, _: bool) -> Option<Arc<dyn AnyFold>> {
        Some(Arc::new(OrderedBuckets(self.fraction())))
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        let is_number = column.data_type.is_integer() || column.data_type.is_float();
        column.cast.is_none_or(|cast| is_number && *cast == Type::Float8).then_some(Measure::Histogram(column.position))
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, _: &Types) -> Result<Value<'static>> {
        let PartialState::Histogram(histogram) = state else { return Err(unexpected(state)) };
        Ok(histogram.percentile(self.fraction()).into())
    }
}

/// Computes the percentile at a fraction from the same histogram that views keep.
struct Buckets(f64);

impl Fold for Buckets {
    type State = Histogram;

    fn empty(&self) -> Histogram {
        Histogram::default()
    }

    fn update(&self, histogram: &mut Histogram, value: Value, times: i64) -> Result<()> {
        (0..times).for_each(|_| histogram.add(value.float()));
        Ok(())
    }

    fn merge(&self, histogram: &mut Histogram, other: Histogram) -> Result<()> {
        histogram.merge(&other);
        Ok(())
    }

    fn finish(&self, histogram: &mut Histogram) -> Result<Value<'static>> {
        Ok(histogram.percentile(self.0).into())
    }

    fn heap_bytes(&self, histogram: &Histogram) -> usize {
        histogram.bytes()
    }
}

/// Like [`Buckets`], but keeps the buckets in a tree so that values can be retracted.
struct OrderedBuckets(f64);

impl Fold for OrderedBuckets {
    type State = Multiset<Ordered>;
    const RETRACTS: bool = true;

    fn empty(&self) -> Self::State {
        Multiset::default()
    }

    fn update(&self, buckets: &mut Self::State, value: Value, times: i64) -> Result<()> {
        buckets.add(bucket_of(&value, BUCKET_BITS), size_of::<Value>(), times);
        Ok(())
    }

    fn merge(&self, buckets: &mut Self::State, other: Self::State) -> Result<()> {
        other.counts.into_iter().try_for_each(|(edge, times)| self.update(buckets, edge.0, times))
    }

    fn finish(&self, buckets: &mut Self::State) -> Result<Value<'static>> {
        let counted = buckets.counts.iter().map(|(edge, count)| (edge.0.clone(), *count as u64));
        Ok(sketch::percentile(counted, self.0).into())
    }

    fn heap_bytes(&self, buckets: &Self::State) -> usize {
        buckets.bytes
    }
}
