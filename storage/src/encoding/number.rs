//! Turns a block of numbers into small integers, exactly.

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, Float64Type, Int64Type, TimestampMicrosecondType, UInt32Type, UInt64Type,
};

/// Each of these is exact as a float too.
const POWERS_OF_TEN: [i64; 16] = {
    let mut powers = [1; 16];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = 10 * powers[exponent - 1];
        exponent += 1;
    }
    powers
};
/// The scale of floats that are not decimals, whose integers are their bits.
const BITS: u8 = u8::MAX;

#[inline]
fn power_of_ten(scale: u8) -> i64 {
    POWERS_OF_TEN[usize::from(scale) % POWERS_OF_TEN.len()]
}

pub(crate) trait Number: ArrowNativeType {
    type Arrow: ArrowPrimitiveType<Native = Self>;

    /// Appends an integer for each number, and returns the scale that [`Self::from_integer`] needs.
    fn to_integers(numbers: &[Self], out: &mut Vec<i64>) -> u8;

    fn from_integer(integer: i64, scale: u8) -> Self;

    /// The values of an array, if they are of this type.
    fn values_of(array: &ArrayRef) -> Option<&[Self]> {
        array.as_primitive_opt::<Self::Arrow>().map(|array| &array.values()[..])
    }

    fn to_array(numbers: Vec<Self>) -> impl Array + 'static {
        PrimitiveArray::<Self::Arrow>::new(numbers.into(), None)
    }
}

macro_rules! unscaled {
    ($number:ty, $arrow:ty) => {
        impl Number for $number {
            type Arrow = $arrow;

            fn to_integers(numbers: &[Self], out: &mut Vec<i64>) -> u8 {
                out.extend(numbers.iter().map(|number| *number as i64));
                0
            }

            #[inline]
            fn from_integer(integer: i64, _: u8) -> Self {
                integer as Self
            }
        }
    };
}

unscaled!(u32, UInt32Type);
unscaled!(u64, UInt64Type);

/// The scale is how many zeros all numbers end in, as times in whole seconds do.
impl Number for i64 {
    type Arrow = Int64Type;

    fn to_integers(numbers: &[Self], out: &mut Vec<i64>) -> u8 {
        let mut scale = POWERS_OF_TEN.len() as u8 - 1;
        for number in numbers {
            while number % power_of_ten(scale) != 0 {
                scale -= 1;
            }
            if scale == 0 {
                out.extend_from_slice(numbers);
                return 0;
            }
        }
        out.extend(numbers.iter().map(|number| number / power_of_ten(scale)));
        scale
    }

    #[inline]
    fn from_integer(integer: i64, scale: u8) -> Self {
        integer.wrapping_mul(power_of_ten(scale))
    }

    fn values_of(array: &ArrayRef) -> Option<&[Self]> {
        array.as_primitive_opt::<TimestampMicrosecondType>().map(|times| &times.values()[..])
    }
}

/// The scale is the number of decimal places, since most floats were once written as decimals.
impl Number for f64 {
    type Arrow = Float64Type;

    fn to_integers(numbers: &[Self], out: &mut Vec<i64>) -> u8 {
        let digits = |number: f64, scale: u8| (number * power_of_ten(scale) as f64 + 0.5_f64.copysign(number)) as i64;
        let is_exact =
            |number: f64, digits: i64, scale| Self::from_integer(digits, scale).to_bits() == number.to_bits();
        let start = out.len();
        let mut scales = 0..POWERS_OF_TEN.len() as u8;
        let mut inexact = numbers[0];
        while let Some(scale) = scales.find(|scale| is_exact(inexact, digits(inexact, *scale), *scale)) {
            out.extend(numbers.iter().map(|number| digits(*number, scale)));
            match numbers.iter().zip(&out[start..]).find(|(number, digits)| !is_exact(**number, **digits, scale)) {
                Some((number, _)) => inexact = *number,
                None => return scale,
            }
            out.truncate(start);
        }
        out.extend(numbers.iter().map(|number| number.to_bits() as i64));
        BITS
    }

    #[inline]
    fn from_integer(integer: i64, scale: u8) -> Self {
        if scale == BITS { Self::from_bits(integer as u64) } else { integer as f64 / power_of_ten(scale) as f64 }
    }
}
