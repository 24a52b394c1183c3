//! What can be aggregated, and its mergeable state.

use arrow::datatypes::i256;
use serde::{Deserialize, Serialize};

use super::sketch::{Histogram, Registers};
use super::{AllValues, Columns, DistinctValues};
use crate::Type;
use crate::rank::float_of_rank;
use crate::text::TermPieces;

/// An aggregate over a column, given by its position. NULLs are passed over.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Measure {
    Rows,
    /// The rows where a column other than the location is not NULL.
    Count(usize),
    /// The sum and the count, which also give the average.
    Sum(usize),
    Min(usize),
    Max(usize),
    /// The state from which the variance and the standard deviation are computed.
    Spread(usize),
    /// The terms of the keywords column.
    Terms,
    /// Only the most frequent terms, with counts that may be too low.
    FrequentTerms,
    /// About how many distinct values there are.
    Distinct(usize),
    /// A histogram of numbers.
    Histogram(usize),
    /// Every value of a type that has ranks.
    Values(usize),
    /// Each value once. Unless the type has ranks, the states mean nothing to another node.
    DistinctValues(usize),
    /// How the two doubles of a record vary together, where neither is NULL.
    Covariance(usize),
}

impl Measure {
    pub fn counts_terms(self) -> bool {
        matches!(self, Self::Terms | Self::FrequentTerms)
    }

    /// The column that the measure reads, unless it counts rows or terms.
    pub fn column(self) -> Option<usize> {
        match self {
            Self::Rows | Self::Terms | Self::FrequentTerms => None,
            Self::Count(column)
            | Self::Sum(column)
            | Self::Min(column)
            | Self::Max(column)
            | Self::Spread(column)
            | Self::Covariance(column)
            | Self::Distinct(column)
            | Self::Histogram(column)
            | Self::Values(column)
            | Self::DistinctValues(column) => Some(column),
        }
    }

    /// Whether the state has the values themselves, so that no view could be smaller than the rows.
    pub fn keeps_values(self) -> bool {
        matches!(self, Self::Values(_) | Self::DistinctValues(_))
    }

    /// Whether the measure's state grows with the number of rows, at least for a while.
    pub(crate) fn is_bulky(self) -> bool {
        self.counts_terms() || matches!(self, Self::Distinct(_) | Self::Histogram(_))
    }

    /// Whether the numeric measures accept a type: as a float, or as the integer that holds it.
    pub fn accepts(data_type: &Type) -> bool {
        match data_type {
            // Ten billion values of 28 digits cannot overflow a sum.
            Type::Numeric(Some((precision, _))) => *precision <= 28,
            other => other.is_integer() || other.is_float() || other.is_instant(),
        }
    }
}

pub trait Mergeable: Clone + Default {
    /// Adds the state of other rows.
    fn merge(&mut self, other: &Self);

    /// The same, for a state that is not needed again.
    #[inline]
    fn take_in(&mut self, other: Self) {
        self.merge(&other);
    }
}

impl Mergeable for u64 {
    #[inline]
    fn merge(&mut self, other: &Self) {
        *self += other;
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[repr(Rust, packed(8))]
pub struct Sum<T: Copy> {
    pub sum: T,
    pub count: u64,
}

impl<T: Copy + Default + std::ops::Add<Output = T>> Mergeable for Sum<T> {
    #[inline]
    fn merge(&mut self, other: &Self) {
        *self = Self { sum: self.sum + other.sum, count: self.count + other.count };
    }
}

/// The greatest of some ranks. A float's rank follows PostgreSQL's order, in which NaN is the
/// greatest, and a minimum is the maximum of the complements.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[repr(Rust, packed(8))]
pub struct Extreme(pub(super) i128);

impl Default for Extreme {
    fn default() -> Self {
        Self(i128::MIN)
    }
}

impl Mergeable for Extreme {
    #[inline]
    fn merge(&mut self, other: &Self) {
        self.0 = self.0.max(other.0);
    }
}

impl Extreme {
    /// The value, if this is the state of `measure` over an exact column.
    pub fn exact(self, measure: Measure) -> Option<i128> {
        (self.0 != i128::MIN).then_some(if matches!(measure, Measure::Min(_)) { !self.0 } else { self.0 })
    }

    pub fn float(self, measure: Measure) -> Option<f64> {
        self.exact(measure).map(|rank| float_of_rank(rank as i64))
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ExactSpread {
    pub sum: Sum<i128>,
    squares: (u128, i128),
}

impl ExactSpread {
    pub(super) fn of(value: i128) -> Self {
        Self {
            sum: Sum { sum: value, count: 1 },
            squares: (i256::from_i128(value) * i256::from_i128(value)).to_parts(),
        }
    }

    /// The sum of the squares.
    pub fn squares(&self) -> i256 {
        i256::from_parts(self.squares.0, self.squares.1)
    }
}

impl Mergeable for ExactSpread {
    fn merge(&mut self, other: &Self) {
        self.sum.merge(&other.sum);
        self.squares = (self.squares() + other.squares()).to_parts();
    }
}

/// Merged by the formula of Chan, Golub and LeVeque, which does not cancel large sums.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct FloatSpread {
    pub count: u64,
    mean: f64,
    /// The sum of the squared distances from the mean.
    pub deviations: f64,
}

impl FloatSpread {
    pub(super) fn of(value: f64) -> Self {
        Self { count: 1, mean: value, deviations: if value.is_finite() { 0.0 } else { f64::NAN } }
    }
}

impl Mergeable for FloatSpread {
    fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let gap = other.mean - self.mean;
            let weight = other.count as f64 / (self.count + other.count) as f64;
            self.deviations += other.deviations + gap * gap * weight * self.count as f64;
            self.mean += gap * weight;
            self.count += other.count;
        }
    }
}

/// [`FloatSpread`] for two variables.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Covariance {
    pub count: u64,
    pub means: [f64; 2],
    /// The sums of the squares, and of the products, of the distances from the means.
    pub squares: [f64; 2],
    pub products: f64,
}

impl Covariance {
    #[inline]
    pub fn of(pair: [f64; 2]) -> Self {
        let squares = pair.map(|value| if value.is_finite() { 0.0 } else { f64::NAN });
        Self { count: 1, means: pair, squares, products: squares[0] + squares[1] }
    }
}

/// Sums of the distances from a first pair, which take no division. They lose few digits, since that pair is typical.
#[derive(Clone, Copy, Default)]
pub(super) struct ShiftedSums {
    count: u64,
    first: [f64; 2],
    sums: [f64; 2],
    squares: [f64; 2],
    products: f64,
}

impl ShiftedSums {
    #[inline]
    pub fn add(&mut self, pair: [f64; 2]) {
        if self.count == 0 {
            self.first = pair;
        }
        let gaps = [pair[0] - self.first[0], pair[1] - self.first[1]];
        self.count += 1;
        self.sums = [self.sums[0] + gaps[0], self.sums[1] + gaps[1]];
        self.squares = [self.squares[0] + gaps[0] * gaps[0], self.squares[1] + gaps[1] * gaps[1]];
        self.products += gaps[0] * gaps[1];
    }

    /// `None` if a value is not finite.
    pub fn covariance(&self) -> Option<Covariance> {
        let shifts = self.sums.map(|sum| sum / self.count.max(1) as f64);
        self.sums.iter().all(|sum| sum.is_finite()).then(|| Covariance {
            count: self.count,
            means: [0, 1].map(|axis| self.first[axis] + shifts[axis]),
            squares: [0, 1].map(|axis| self.squares[axis] - self.sums[axis] * shifts[axis]),
            products: self.products - self.sums[0] * shifts[1],
        })
    }
}

impl Mergeable for Covariance {
    #[inline]
    fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let gaps = [other.means[0] - self.means[0], other.means[1] - self.means[1]];
            let share = other.count as f64 / (self.count + other.count) as f64;
            let weight = share * self.count as f64;
            self.products += other.products + gaps[0] * gaps[1] * weight;
            for (axis, gap) in gaps.into_iter().enumerate() {
                self.squares[axis] += other.squares[axis] + gap * gap * weight;
                self.means[axis] += if gap.is_finite() { gap * share } else { other.means[axis] };
            }
            self.count += other.count;
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PartialState {
    Count(u64),
    ExactSum(Sum<i128>),
    FloatSum(Sum<f64>),
    Extreme(Extreme),
    ExactSpread(Box<ExactSpread>),
    FloatSpread(FloatSpread),
    Terms(Box<TermPieces>),
    Registers(Box<Registers>),
    Histogram(Box<Histogram>),
    Values(Box<AllValues>),
    DistinctValues(DistinctValues),
    Covariance(Box<Covariance>),
}

impl PartialState {
    pub(crate) fn empty(measure: Measure, columns: Columns) -> Self {
        let is_float = |column: usize| columns.data_type(column).is_float();
        match measure {
            Measure::Rows | Measure::Count(_) => Self::Count(0),
            Measure::Sum(column) if is_float(column) => Self::FloatSum(Sum::default()),
            Measure::Sum(_) => Self::ExactSum(Sum::default()),
            Measure::Min(_) | Measure::Max(_) => Self::Extreme(Extreme::default()),
            Measure::Spread(column) if is_float(column) => Self::FloatSpread(FloatSpread::default()),
            Measure::Spread(_) => Self::ExactSpread(Box::default()),
            Measure::Terms => Self::Terms(Box::default()),
            Measure::FrequentTerms => Self::Terms(Box::new(TermPieces::of_frequent())),
            Measure::Distinct(_) => Self::Registers(Box::default()),
            Measure::Histogram(_) => Self::Histogram(Box::default()),
            Measure::Values(_) => Self::Values(Box::default()),
            Measure::DistinctValues(_) => Self::DistinctValues(DistinctValues::default()),
            Measure::Covariance(_) => Self::Covariance(Box::default()),
        }
    }

    /// Adds the state of the same measure over other rows.
    pub fn merge(&mut self, other: Self) {
        match (self, other) {
            (Self::Terms(state), Self::Terms(more)) => state.merge(*more),
            (Self::Values(state), Self::Values(more)) => state.append(*more),
            (state, other) => state.add(&other),
        }
    }

    /// [`Self::merge`] for any measure but the terms.
    #[inline]
    pub fn add(&mut self, other: &Self) {
        match (self, other) {
            (Self::Count(state), Self::Count(more)) => state.merge(more),
            (Self::ExactSum(state), Self::ExactSum(more)) => state.merge(more),
            (Self::FloatSum(state), Self::FloatSum(more)) => state.merge(more),
            (Self::Extreme(state), Self::Extreme(more)) => state.merge(more),
            (Self::ExactSpread(state), Self::ExactSpread(more)) => state.merge(more),
            (Self::FloatSpread(state), Self::FloatSpread(more)) => state.merge(more),
            (Self::Registers(state), Self::Registers(more)) => state.merge(more),
            (Self::Histogram(state), Self::Histogram(more)) => state.merge(more),
            (Self::Values(state), Self::Values(more)) => state.merge(more),
            (Self::DistinctValues(state), Self::DistinctValues(more)) => state.merge(more),
            (Self::Covariance(state), Self::Covariance(more)) => state.merge(more),
            (state, other) => unreachable!("{state:?} and {other:?} are of different measures"),
        }
    }

    /// Whether a sum of floats is infinite or NaN.
    pub fn is_non_finite(&self) -> bool {
        match self {
            Self::FloatSum(state) => !state.sum.is_finite(),
            Self::FloatSpread(state) => !state.deviations.is_finite(),
            _ => false,
        }
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::ExactSpread(_) => size_of::<ExactSpread>(),
                Self::Covariance(_) => size_of::<Covariance>(),
                Self::Terms(pieces) => pieces.bytes(),
                Self::Registers(state) => state.bytes(),
                Self::Histogram(state) => state.bytes(),
                Self::Values(state) => state.bytes(),
                Self::DistinctValues(state) => state.bytes(),
                _ => 0,
            }
    }
}
