//! Unpacks many numbers of one block at a time, with the vector instructions that the processor has.

use multiversion::multiversion;

use super::Number;

/// This many numbers fill a whole number of bytes, whatever their width.
pub(super) const GROUP: usize = 8;
/// Reading a group may go this far past its end.
const SLACK_BYTES: usize = 16;

/// Unpacks numbers of some bits each into `distances`, and returns how many. It leaves out the last ones if they fill
/// no group, or are too near the end of the bytes.
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code, reason = "the instructions are chosen at run time"))]
pub(super) fn unpack(width: u8, bytes: &[u8], distances: &mut [u64]) -> usize {
    if width == 0 {
        distances.fill(0);
        return distances.len();
    }
    let width = usize::from(width);
    let count = (bytes.len().saturating_sub(SLACK_BYTES) / width).min(distances.len() / GROUP);
    let groups = &mut distances.as_chunks_mut::<GROUP>().0[..count];
    let mask = u64::MAX >> (u64::BITS as usize - width);
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the function is safe but for needing AVX2, which the processor has.
        unsafe { unpack_with_avx2(width, mask, bytes, groups) };
        return count * GROUP;
    }
    for (number, group) in groups.iter_mut().enumerate() {
        for (bit, distance) in (number * GROUP * width..).step_by(width).zip(group) {
            *distance = bytes[bit / 8..].first_chunk().copied().map_or(0, u64::from_le_bytes) >> (bit % 8) & mask;
        }
    }
    count * GROUP
}

/// Two numbers lie within sixteen bytes, so a shuffle and a shift give four. The compiler finds only scatters for this.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn unpack_with_avx2(width: usize, mask: u64, bytes: &[u8], groups: &mut [[u64; GROUP]]) {
    use std::arch::x86_64::{
        _mm256_and_si256, _mm256_extract_epi64, _mm256_setr_epi64x, _mm256_shuffle_epi8, _mm256_srlv_epi64,
    };
    let vector = |[a, b, c, d]: [u64; 4]| _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64);
    let first_byte = |number: usize| number * width / 8;
    let plan = |first: usize| {
        let numbers = [first, first + 1, first + 2, first + 3];
        let eight_bytes = |number: usize| {
            0x0706_0504_0302_0100 + 0x0101_0101_0101_0101 * (first_byte(number) - first_byte(number & !1)) as u64
        };
        let shifts = numbers.map(|number| (number * width % 8) as u64);
        ([first_byte(first), first_byte(first + 2)], vector(numbers.map(eight_bytes)), vector(shifts))
    };
    let halves = [plan(0), plan(4)];
    let mask = vector([mask; 4]);
    for (number, group) in groups.iter_mut().enumerate() {
        let bytes = &bytes[number * width..][..width + SLACK_BYTES];
        let load = |start: usize| u128::from_le_bytes(bytes[start..start + 16].try_into().unwrap_or_default());
        for (([low, high], shuffle, shifts), out) in halves.iter().zip(group.as_chunks_mut::<4>().0) {
            let (low, high) = (load(*low), load(*high));
            let words = vector([low as u64, (low >> 64) as u64, high as u64, (high >> 64) as u64]);
            let four = _mm256_and_si256(_mm256_srlv_epi64(_mm256_shuffle_epi8(words, *shuffle), *shifts), mask);
            *out = [
                _mm256_extract_epi64::<0>(four) as u64,
                _mm256_extract_epi64::<1>(four) as u64,
                _mm256_extract_epi64::<2>(four) as u64,
                _mm256_extract_epi64::<3>(four) as u64,
            ];
        }
    }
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
