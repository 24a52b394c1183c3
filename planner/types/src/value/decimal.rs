//! Numerics whose digits fit 128 bits, which is nearly all. They need no allocation.
//!
//! Each operation gives `None` for what does not fit or is an error, and [`numeric`](super::numeric) then takes over.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float64Type, Int16Type, Int32Type, Int64Type, i256,
};
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};
use stardb_storage::{FREE_NUMERIC, Type};

const FREE_SCALE: u32 = FREE_NUMERIC.1 as u32;
/// The significant digits that PostgreSQL keeps of a double.
const FLOAT_DIGITS: u32 = 15;

const fn powers<const N: usize>(base: i128) -> [i128; N] {
    let mut powers = [1_i128; N];
    let mut exponent = 1;
    while exponent < N {
        powers[exponent] = powers[exponent - 1].wrapping_mul(base);
        exponent += 1;
    }
    powers
}

static POWERS_OF_TEN: [i128; 39] = powers(10);
/// Multiplying by one of these, with wrapping, divides a multiple of that power of five.
static INVERSES_OF_FIVE: [i128; 37] = powers((u128::MAX / 5 * 4 + 1) as i128);

#[inline]
fn ten_to(exponent: u32) -> Option<i128> {
    POWERS_OF_TEN.get(exponent as usize).copied()
}

/// The divisor must be positive.
#[inline]
fn quotient(dividend: i128, divisor: i128, mode: RoundingMode) -> i128 {
    let whole = match (i64::try_from(dividend), i64::try_from(divisor)) {
        (Ok(dividend), Ok(divisor)) => (dividend / divisor).into(),
        _ => dividend / divisor,
    };
    let rest = dividend - whole * divisor;
    match mode {
        RoundingMode::Floor => whole - i128::from(rest < 0),
        RoundingMode::Ceiling => whole + i128::from(rest > 0),
        RoundingMode::Down => whole,
        _ => whole + rest.signum() * i128::from(rest.abs() >= divisor - rest.abs()),
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Decimal {
    pub digits: i128,
    pub scale: u32,
}

impl From<Decimal> for BigDecimal {
    fn from(value: Decimal) -> Self {
        Self::new(value.digits.into(), value.scale.into())
    }
}

impl Decimal {
    #[inline]
    pub fn whole(digits: impl Into<i128>) -> Self {
        Self { digits: digits.into(), scale: 0 }
    }

    pub fn of_big(value: &BigDecimal) -> Option<Self> {
        let (digits, scale) = value.as_bigint_and_scale();
        Some(Self { digits: digits.to_i128()?, scale: scale.try_into().ok()? })
    }

    /// A free numeric, without trailing zeros. It has no more of those in decimal than in binary.
    #[inline]
    pub fn of_free(value: i256) -> Option<Self> {
        (0..=value.to_parts().0.trailing_zeros().min(FREE_SCALE)).rev().find_map(|zeros| {
            let digits = (value >> zeros as u8).as_i128().wrapping_mul(INVERSES_OF_FIVE[zeros as usize]);
            let decimal = Self { digits, scale: FREE_SCALE - zeros };
            (decimal.to_free()? == value).then_some(decimal)
        })
    }

    #[inline]
    pub fn to_free(self) -> Option<i256> {
        Some(i256::from_i128(self.digits).wrapping_mul(i256::from_i128(ten_to(FREE_SCALE.checked_sub(self.scale)?)?)))
    }

    /// A double's exact value, rounded to [`FLOAT_DIGITS`].
    #[inline]
    fn of_float(value: f64) -> Option<Self> {
        if !(1e-7..1e15).contains(&value.abs()) {
            return (value == 0.0).then_some(Self::whole(0));
        }
        let mantissa = u128::from(value.to_bits() & ((1 << 52) - 1) | 1 << 52);
        let shift = 1075 - (value.abs().to_bits() >> 52) as u32;
        let scaled = |scale: u32| mantissa * POWERS_OF_TEN[scale as usize] as u128;
        // The logarithm of two gives the scale, or one more than it.
        let mut scale = (FLOAT_DIGITS as i32 - 1 - (((52 - shift as i32) * 1233) >> 12)) as u32;
        scale -= u32::from(scaled(scale) >> shift >= POWERS_OF_TEN[FLOAT_DIGITS as usize] as u128);
        let (whole, rest, half) = (scaled(scale) >> shift, scaled(scale) & ((1 << shift) - 1), 1 << (shift - 1));
        let digits = (whole + u128::from(rest > half || rest == half && whole % 2 == 1)) as i128;
        Some(Self { digits: if value < 0.0 { -digits } else { digits }, scale })
    }

    /// The nearest float.
    #[inline]
    pub fn to_float(self) -> Option<f64> {
        match self.digits.unsigned_abs() < 1 << f64::MANTISSA_DIGITS && self.scale <= 18 {
            true => Some(self.digits as i64 as f64 / ten_to(self.scale)? as i64 as f64),
            false => fast_float2::parse(format!("{}e-{}", self.digits, self.scale)).ok(),
        }
    }

    #[inline]
    pub fn round(self, scale: u32, mode: RoundingMode) -> Option<Self> {
        let digits = match scale.checked_sub(self.scale) {
            Some(0) => self.digits,
            Some(more) => self.digits.checked_mul(ten_to(more)?)?,
            None => quotient(self.digits, ten_to(self.scale - scale)?, mode),
        };
        Some(Self { digits, scale })
    }

    /// Its digits at a declared precision and scale.
    #[inline]
    pub fn to_fixed(self, precision: u8, scale: i8) -> Option<i128> {
        let digits = self.round(scale.try_into().ok()?, RoundingMode::HalfUp)?.digits;
        (digits.checked_abs()? < ten_to(precision.into())?).then_some(digits)
    }

    /// An operation on the digits of two numbers at their greater scale.
    #[inline]
    pub fn aligned(self, other: Self, operation: impl Fn(i128, i128) -> Option<i128>) -> Option<Self> {
        let scale = self.scale.max(other.scale);
        let digits = |value: Self| value.round(scale, RoundingMode::Down).map(|value| value.digits);
        Some(Self { digits: operation(digits(self)?, digits(other)?)?, scale })
    }

    #[inline]
    pub fn times(self, other: Self) -> Option<Self> {
        Some(Self { digits: self.digits.checked_mul(other.digits)?, scale: self.scale + other.scale })
    }

    /// As [`numeric::leading_group`](super::numeric::leading_group).
    #[inline]
    fn leading_group(self) -> Option<(i64, i64)> {
        let size = self.digits.checked_abs()?;
        let Some(place) = size.checked_ilog10() else { return Some((0, 0)) };
        let weight = (i64::from(place) - i64::from(self.scale)).div_euclid(4);
        let group = match i64::from(self.scale) + 4 * weight {
            dropped @ 0.. => quotient(size, ten_to(dropped as u32)?, RoundingMode::Down),
            added => size * ten_to(-added as u32)?,
        };
        Some((weight, group as i64))
    }

    /// As [`numeric::divide`](super::numeric::divide).
    #[inline]
    pub fn over(self, divisor: Self) -> Option<Self> {
        let places = self.scale.max(divisor.scale).into();
        let scale = super::numeric::quotient_scale(self.leading_group()?, divisor.leading_group()?, places) as u32;
        let dividend = self.round(scale + divisor.scale, RoundingMode::Down)?.digits;
        let size = divisor.digits.checked_abs().filter(|size| *size > 0)?;
        Some(Self {
            digits: quotient(dividend.checked_mul(divisor.digits.signum())?, size, RoundingMode::HalfUp),
            scale,
        })
    }

    /// The values of a column of numbers, with one for a NULL.
    pub fn of_column(array: &dyn Array) -> Option<Vec<Self>> {
        fn read<T: ArrowPrimitiveType>(
            array: &dyn Array,
            decimal: impl Fn(T::Native) -> Option<Decimal>,
        ) -> Option<Vec<Decimal>> {
            let mut decimals = Vec::with_capacity(array.len());
            for value in array.as_primitive::<T>() {
                decimals.push(value.map_or(Some(Decimal::whole(1)), &decimal)?);
            }
            Some(decimals)
        }
        match *array.data_type() {
            DataType::Int16 => read::<Int16Type>(array, |value| Some(Self::whole(value))),
            DataType::Int32 => read::<Int32Type>(array, |value| Some(Self::whole(value))),
            DataType::Int64 => read::<Int64Type>(array, |value| Some(Self::whole(value))),
            DataType::Float64 => read::<Float64Type>(array, Self::of_float),
            DataType::Decimal128(_, scale @ 0..) => {
                read::<Decimal128Type>(array, |digits| Some(Self { digits, scale: scale as u32 }))
            }
            DataType::Decimal256(_, scale) if scale == FREE_NUMERIC.1 => read::<Decimal256Type>(array, Self::of_free),
            _ => None,
        }
    }

    /// A column of a number type.
    pub fn column(
        values: impl ExactSizeIterator<Item = Option<Self>>,
        nulls: Option<NullBuffer>,
        to: &Type,
    ) -> Option<ArrayRef> {
        macro_rules! column {
            ($arrow:ty, $convert:expr) => {{
                let mut natives = Vec::with_capacity(values.len());
                for value in values {
                    natives.push(value.and_then($convert)?);
                }
                Some(Arc::new(PrimitiveArray::<$arrow>::new(natives.into(), nulls).with_data_type(to.arrow())))
            }};
        }
        let whole = |value: Self| value.round(0, RoundingMode::HalfUp).map(|value| value.digits);
        match *to {
            Type::Int2 => column!(Int16Type, |value| whole(value)?.try_into().ok()),
            Type::Int4 => column!(Int32Type, |value| whole(value)?.try_into().ok()),
            Type::Int8 => column!(Int64Type, |value| whole(value)?.try_into().ok()),
            Type::Float8 => column!(Float64Type, Self::to_float),
            Type::Numeric(Some((precision, scale))) => {
                column!(Decimal128Type, |value| value.to_fixed(precision, scale))
            }
            Type::Numeric(None) => column!(Decimal256Type, Self::to_free),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use bigdecimal::num_bigint::BigInt;
    use rand::prelude::*;

    use super::super::numeric;
    use super::*;

    #[test]
    fn conversions_are_those_of_numerics_of_any_size() {
        let mut random = StdRng::seed_from_u64(21);
        for _ in 0..20_000 {
            let digits =
                (random.random::<i128>() >> random.random_range(12..128)) * 10_i128.pow(random.random_range(0..4));
            let small = Decimal { digits, scale: random.random_range(0..=FREE_SCALE) };
            let (big, free) = (BigDecimal::from(small), small.to_free().unwrap());
            assert_eq!(BigDecimal::new(BigInt::from_signed_bytes_le(&free.to_le_bytes()), FREE_SCALE.into()), big);
            let read = Decimal::of_free(free).unwrap();
            assert!(BigDecimal::from(read) == big && (read.scale == 0 || read.digits % 10 != 0), "{big}");
            assert_eq!(small.to_float(), big.to_string().parse().ok());
            let scale = random.random_range(0..12);
            if let Some(digits) = small.to_fixed(30, scale) {
                assert_eq!(BigDecimal::new(digits.into(), scale.into()), numeric::round(&big, scale.into()));
            }
            let power = 10_f64.powi(random.random_range(-6..15));
            let tie = random.random_range(1..1_i64 << 49) as f64 / 8.0;
            for float in [power, power.next_down(), -power * random.random_range(0.11..9.9), tie] {
                assert_eq!(
                    Decimal::of_float(float).map(BigDecimal::from),
                    numeric::from_float(float, 15).ok(),
                    "{float}"
                );
            }
        }
    }
}
