//! Light encodings that can be read at any row, so that the same bytes serve on disk and in memory.

mod arrays;
mod number;
mod packed;
mod unpack;

pub(crate) use self::arrays::{Numbers, array_of_floats, array_of_integers};
pub(crate) use self::number::Number;
pub(crate) use self::packed::{Packed, PackedShape};
