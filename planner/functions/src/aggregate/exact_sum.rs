//! A sum of floats without rounding, so that taking a value out undoes putting it in.

use serde::{Deserialize, Serialize};

/// Values this large are scaled down and summed separately, so that no intermediate sum overflows.
const LARGE: f64 = 1e270;
/// The divisor for large values. It is a power of two, so that scaling is exact.
const SCALE: f64 = (1_u128 << 127) as f64;

/// Floats that do not overlap, smallest first, whose sum is the value (Shewchuk, 1997).
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Expansion(Vec<f64>);

/// The rounded sum, and what the rounding has lost.
fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let b_part = sum - a;
    (sum, (a - (sum - b_part)) + (b - b_part))
}

impl Expansion {
    fn add(&mut self, mut value: f64) {
        self.0.retain_mut(|part| {
            (value, *part) = two_sum(value, *part);
            *part != 0.0
        });
        if value != 0.0 {
            self.0.push(value);
        }
    }

    /// The nearest float, which depends on the value alone and not on how it is split.
    fn rounded(&self) -> f64 {
        let mut parts = self.0.iter().rev();
        let mut sum = 0.0;
        let mut lost = 0.0;
        while lost == 0.0
            && let Some(part) = parts.next()
        {
            (sum, lost) = two_sum(sum, *part);
        }
        // If the sum seems to lie halfway between two floats, the smaller parts break the tie.
        let other = sum + 2.0 * lost;
        let is_tipped = parts.next().is_some_and(|below| below.signum() == lost.signum()) && other - sum == 2.0 * lost;
        if is_tipped { other } else { sum }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ExactSum {
    small: Expansion,
    large: Expansion,
    /// How many values are minus infinity, infinity and NaN.
    non_finite: [i64; 3],
}

impl ExactSum {
    pub fn add(&mut self, value: f64, times: i64) {
        if !value.is_finite() {
            self.non_finite[if value.is_nan() { 2 } else { usize::from(value > 0.0) }] += times;
            return;
        }
        let (parts, value) =
            if value.abs() < LARGE { (&mut self.small, value) } else { (&mut self.large, value / SCALE) };
        let product = value * times as f64;
        parts.add(product);
        if times.abs() > 2 {
            parts.add(value.mul_add(times as f64, -product));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.small.0.iter().for_each(|part| self.small.add(*part));
        other.large.0.iter().for_each(|part| self.large.add(*part));
        self.non_finite.iter_mut().zip(other.non_finite).for_each(|(own, more)| *own += more);
    }

    pub fn add_product(&mut self, a: f64, b: f64, times: i64) {
        self.add(a * b, times);
        if (a * b).is_finite() {
            self.add(a.mul_add(b, -(a * b)), times);
        }
    }

    /// `None` if the values are finite and their sum is not.
    pub fn value(&self) -> Option<f64> {
        match self.non_finite.map(|count| count > 0) {
            [false, false, false] if self.large.0.is_empty() => Some(self.small.rounded()),
            [false, false, false] => {
                let mut all = self.large.clone();
                self.small.0.iter().for_each(|part| all.add(part / SCALE));
                Some(all.rounded() * SCALE).filter(|sum| sum.is_finite())
            }
            [true, false, false] => Some(f64::NEG_INFINITY),
            [false, true, false] => Some(f64::INFINITY),
            _ => Some(f64::NAN),
        }
    }

    fn parts(&self) -> impl Iterator<Item = f64> {
        self.small.0.iter().copied().chain(self.large.0.iter().map(|part| part * SCALE))
    }

    /// The sum of the squared distances from their mean of `count` values, given the sum of their squares.
    pub fn deviations(&self, squares: &Self, count: i64) -> Option<f64> {
        if self.non_finite != [0; 3] {
            return Some(f64::NAN);
        }
        let mut scaled = Self::default();
        squares.parts().for_each(|part| scaled.add(part, count));
        self.parts().for_each(|a| self.parts().for_each(|b| scaled.add_product(a, b, -1)));
        scaled.value().filter(|value| value.is_finite()).map(|value| value.max(0.0) / count as f64)
    }
}

#[cfg(test)]
mod tests {
    use bigdecimal::BigDecimal;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_sliding_sum_is_the_exact_sum_rounded_once() {
        let mut random = StdRng::seed_from_u64(9);
        let mut sum = ExactSum::default();
        let mut window = std::collections::VecDeque::new();
        for _ in 0..3000 {
            let scale = 2_f64.powi(*[0, 1, 53, 54, -53, -106, 200].choose(&mut random).unwrap());
            let value = *[1.0, -1.0, 3.0, random.random_range(-1.0..1.0)].choose(&mut random).unwrap() * scale;
            window.push_back((value, random.random_range(1..6)));
            if let Some((value, times)) = window.back() {
                sum.add(*value, *times);
            }
            if window.len() > 4
                && let Some((value, times)) = window.pop_front()
            {
                sum.add(value, -times);
            }
            let exact: BigDecimal =
                window.iter().map(|(value, times)| BigDecimal::try_from(*value).unwrap() * times).sum();
            assert_eq!(sum.value(), exact.to_plain_string().parse().ok(), "{window:?}");
        }
    }

    #[test]
    fn overflow_and_nan_leave_with_their_values() {
        let mut sum = ExactSum::default();
        for (value, times, expected) in [
            (1.0, 1, Some(1.0)),
            (1e308, 2, None),
            (f64::INFINITY, 1, Some(f64::INFINITY)),
            (f64::INFINITY, -1, None),
            (1e308, -1, Some(1e308)),
            (1e308, -1, Some(1.0)),
        ] {
            sum.add(value, times);
            assert_eq!(sum.value(), expected);
        }
    }
}
