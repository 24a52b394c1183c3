//! SQL's aggregates. Each is one file with an [`Aggregate`], and one line in `AGGREGATES`.
//!
//! Three executors run them, and none knows any by name:
//!
//! - DataFusion runs an aggregate's [`Fold`] through [`udf`].
//! - A continuous query keeps a fold for each group, and retracts the rows that leave.
//! - The storage kernel computes the [measure](Aggregate::measure) that the aggregate asks for, from views if it can.

mod count;
mod count_min;
mod distinct;
pub mod exact_percentile;
mod exact_sum;
mod extreme;
mod float_sums;
mod fold;
mod function;
mod hyperloglog;
pub mod multiset;
pub mod percentile;
pub mod regression;
mod sum;
#[cfg(test)]
mod tests;
pub mod topk;
mod udf;
mod variance;
mod window;

use std::sync::{Arc, LazyLock};

use datafusion::logical_expr::AggregateUDF;

use self::count::Count;
use self::distinct::ApproxCountDistinct;
pub use self::exact_sum::ExactSum;
pub use self::extreme::Bookend;
use self::extreme::Extreme;
pub use self::fold::{AnyFold, Fold, GroupState};
pub use self::function::{Additive, Aggregate, Conversion, Distinct, StoredColumn, Types};
pub use self::hyperloglog::Registers;
pub use self::sum::AVERAGED_SUM;
use self::sum::Sum;
pub use self::udf::udf;
use self::variance::Variance;
pub use self::window::windowed;

/// The registry. TopK and the percentiles take constants too, so the binder makes those.
static AGGREGATES: LazyLock<Vec<Arc<dyn Aggregate>>> = LazyLock::new(|| {
    vec![
        Arc::new(ApproxCountDistinct),
        Arc::new(Count),
        Arc::new(Extreme::Max),
        Arc::new(Extreme::Min),
        Arc::new(Sum::ForAverage),
        Arc::new(Sum::Plain),
        Arc::new(Variance::STDDEV_POP),
        Arc::new(Variance::STDDEV_SAMP),
        Arc::new(Variance::VAR_POP),
        Arc::new(Variance::VAR_SAMP),
    ]
});

/// The names that users call.
pub fn names() -> impl Iterator<Item = &'static str> {
    AGGREGATES.iter().map(|aggregate| aggregate.name()).filter(|name| *name != AVERAGED_SUM)
}

pub fn named(name: &str) -> Option<Arc<dyn Aggregate>> {
    AGGREGATES.iter().find(|aggregate| aggregate.name() == name).cloned()
}

/// Our aggregate for a function in a plan, or `None` if only DataFusion implements the function.
pub fn of(function: &AggregateUDF) -> Option<Arc<dyn Aggregate>> {
    // A DataFusion function may stand in for one of our aggregates, under its own name or an alias.
    let by_name = || function.aliases().iter().map(String::as_str).chain([function.name()]).find_map(named);
    udf::aggregate_of(window::unwrapped(function)).or_else(by_name)
}
