//! How far a scaled sum of a sample can be from the true sum, and the inverse of that.
//!
//! A row with the value y is taken with probability 1/w and then counts as wy. Hoeffding's inequality, in its form
//! with the variance (1963, theorem 3), bounds the sum's error by the variance, which is the sum of (w - 1)y², and by
//! the largest wy. The bound here also allows for that variance being known only from the sample.

use stardb_functions::accuracy::UNBOUNDED;

/// The bound on an estimate's error, relative to the estimate or to the true sum, whichever is smaller.
pub(crate) fn bound(estimate: f64, variance: f64, largest: f64, exponent: f64) -> f64 {
    let error = exponent * largest + (exponent * largest).hypot((2.0 * exponent * variance).sqrt());
    if estimate.abs() > error { (error / (estimate.abs() - error)).min(UNBOUNDED) } else { UNBOUNDED }
}

/// The values in a window, as the profiler knows them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Population {
    pub size: f64,
    pub mean: f64,
    pub deviation: f64,
}

impl Population {
    /// The largest w whose [`bound`] is within a relative error.
    pub fn weight(&self, error: f64, exponent: f64) -> f64 {
        let allowed = (self.size * self.mean).abs() * error / (1.0 + error);
        let squares = self.size * (self.mean.powi(2) + self.deviation.powi(2));
        let largest = self.mean.abs() + 4.0 * self.deviation;
        ((allowed.powi(2) / (2.0 * exponent) + squares) / (largest * allowed + squares)).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use stardb_functions::accuracy::tail_exponent;

    use super::*;

    #[test]
    fn the_weight_for_an_error_has_that_bound() {
        let population = Population { size: 1e6, mean: 12.0, deviation: 5.0 };
        let exponent = tail_exponent(0.95, 1);
        let weight = population.weight(0.02, exponent);
        let error = bound(12e6, (weight - 1.0) * 169e6, weight * 32.0, exponent);
        assert!(weight > 30.0 && (error - 0.02).abs() < 1e-9, "{weight} gives {error}");
        assert_eq!(Population { size: 50.0, ..population }.weight(0.02, exponent), 1.0);
    }
}
