//! Unpacks many numbers of one block at a time, with the vector instructions that the processor has.

use multiversion::multiversion;

use super::Number;

/// This many numbers fill a whole number of bytes, whatever their width.
pub(super) const GROUP: usize = 8;
const WORD_BYTES: usize = size_of::<u64>();

#[inline(always)]
fn unpack_groups(width: usize, bytes: &[u8], groups: &mut [[u64; GROUP]]) {
    let mask = u64::MAX >> (u64::BITS as usize - width);
    for (number, group) in groups.iter_mut().enumerate() {
        let bytes = &bytes[number * width..][..width + WORD_BYTES];
        for (position, distance) in group.iter_mut().enumerate() {
            let bit = position * width;
            let word = bytes[bit / 8..].first_chunk().copied().map_or(0, u64::from_le_bytes);
            *distance = word >> (bit % 8) & mask;
        }
    }
}

/// Unpacks numbers of some bits each into `distances`, and returns how many. It leaves out the last ones if they fill
/// no group, or are too near the end of the bytes.
#[multiversion(targets = "simd")]
pub(super) fn unpack(width: u8, bytes: &[u8], distances: &mut [u64]) -> usize {
    if width == 0 {
        distances.fill(0);
        return distances.len();
    }
    let count = (bytes.len().saturating_sub(WORD_BYTES) / usize::from(width)).min(distances.len() / GROUP);
    let groups = &mut distances.as_chunks_mut().0[..count];
    // With a constant width, the compiler turns a group into a few shuffles and shifts.
    macro_rules! by_width {
        ($($constant:literal)*) => {
            match width {
                $($constant => unpack_groups($constant, bytes, groups),)*
                _ => unpack_groups(width.into(), bytes, groups),
            }
        };
    }
    by_width!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
    count * GROUP
}

/// Appends the numbers that lie at some distances from a block's base.
#[multiversion(targets = "simd")]
pub(super) fn append_numbers<T: Number>(distances: &[u64], base: i64, scale: u8, out: &mut Vec<T>) {
    let start = out.len();
    out.resize(start + distances.len(), T::default());
    for (number, distance) in out[start..].iter_mut().zip(distances) {
        *number = T::from_integer(base.wrapping_add_unsigned(*distance), scale);
    }
}

/// Whether each position is one more than the one before.
#[multiversion(targets = "simd")]
pub(super) fn are_consecutive(positions: &[u32]) -> bool {
    let mut differences = 0;
    for (position, next) in positions.iter().zip(&positions[1..]) {
        differences |= next.wrapping_sub(*position) ^ 1;
    }
    differences == 0
}

/// How many of the first positions lie in one block of `2^shift`.
#[multiversion(targets = "simd")]
pub(super) fn run_in_block(positions: &[u32], shift: u8) -> usize {
    let first = positions[0];
    let mut length = 0;
    for chunk in positions.as_chunks::<16>().0 {
        if chunk.iter().fold(0, |differences, position| differences | position ^ first) >> shift != 0 {
            break;
        }
        length += chunk.len();
    }
    length + positions[length..].iter().take_while(|position| (*position ^ first) >> shift == 0).count()
}
