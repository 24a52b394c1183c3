//! Numbers in blocks. A block has a base, and each number's distance from it in as few bits as the largest needs.
//!
//! The bytes are a directory with an entry for each block, and then the blocks' bits.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tantivy_bitpacker::{BitUnpacker, compute_num_bits};

use super::Number;
use super::unpack::{GROUP, append_numbers, are_consecutive, run_in_block, unpack};
use crate::rank::extent;
use crate::{Error, Result};

const ENTRY_BYTES: usize = 16;
/// Lets the last number be read with one load of eight bytes, like the others.
const PADDING: [u8; 8] = [0; 8];
/// An excerpt reads through gaps of up to this many bytes, which is cheaper than another call.
const GAP_BYTES: usize = 8192;
/// Fewer numbers of a block than this are read one by one.
const LONG_RUN: usize = 48;

/// How many numbers there are, and how many of them a block has.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct PackedShape {
    pub len: usize,
    /// A block has `2^shift` numbers.
    pub shift: u8,
}

impl PackedShape {
    fn blocks(self) -> usize {
        self.len.div_ceil(1 << self.shift)
    }

    fn len_of(self, block: usize) -> usize {
        (self.len - (block << self.shift)).min(1 << self.shift)
    }

    /// The blocks that some ranges of positions lie in, ascending.
    pub fn blocks_of(self, ranges: impl Iterator<Item = Range<usize>>) -> Vec<usize> {
        let mut is_wanted = vec![false; self.blocks()];
        for range in ranges.filter(|range| !range.is_empty()) {
            is_wanted[range.start >> self.shift..=(range.end - 1) >> self.shift].fill(true);
        }
        (0..self.blocks()).filter(|block| is_wanted[*block]).collect()
    }

    /// About how many of `bytes` some blocks have.
    pub fn share_of(self, bytes: usize, blocks: usize) -> usize {
        bytes * blocks / self.blocks().max(1)
    }
}

#[derive(Clone, Copy, Default)]
struct Block {
    base: i64,
    /// Where its bits are in the bytes.
    start: u32,
    width: u8,
    /// What [`Number::to_integers`] has chosen for it.
    scale: u8,
}

impl Block {
    #[inline]
    fn read(entry: &[u8; ENTRY_BYTES]) -> Self {
        let entry = u128::from_le_bytes(*entry);
        Self {
            base: entry as i64,
            start: (entry >> 64) as u32,
            width: (entry >> 96) as u8,
            scale: (entry >> 104) as u8,
        }
    }

    fn write(self, bytes: &mut [u8], position: usize) {
        let entry = u128::from(self.base as u64)
            | u128::from(self.start) << 64
            | u128::from(self.width) << 96
            | u128::from(self.scale) << 104;
        bytes.as_chunks_mut::<ENTRY_BYTES>().0[position] = entry.to_le_bytes();
    }

    fn extent(self, len: usize) -> Range<usize> {
        self.start as usize..self.start as usize + (len * usize::from(self.width)).div_ceil(8)
    }

    fn check(self, len: usize, bytes: usize) -> Result<()> {
        let is_valid = matches!(self.width, 0..=56 | 64) && self.extent(len).end <= bytes;
        is_valid.then_some(()).ok_or(Error::Malformed("a block of numbers"))
    }

    #[inline]
    fn number<T: Number>(self, distance: u64) -> T {
        T::from_integer(self.base.wrapping_add_unsigned(distance), self.scale)
    }
}

/// Appends each integer's distance from a base, as [`BitUnpacker`] reads it. The loop has no branch on the bits.
fn pack(integers: &[i64], base: i64, width: u8, bytes: &mut Vec<u8>) {
    let distances = integers.iter().map(|integer| integer.wrapping_sub(base) as u64);
    if u32::from(width) == u64::BITS {
        return distances.for_each(|distance| bytes.extend_from_slice(&distance.to_le_bytes()));
    }
    let mut place = bytes.len();
    let end = place + (integers.len() * usize::from(width)).div_ceil(8);
    bytes.resize(end + PADDING.len(), 0);
    let out = bytes.as_mut_slice();
    let mut pending = 0;
    let mut pending_bits = 0;
    for distance in distances {
        pending |= distance << pending_bits;
        pending_bits += usize::from(width);
        out[place..place + 8].copy_from_slice(&u64::to_le_bytes(pending));
        place += pending_bits / 8;
        pending >>= pending_bits / 8 * 8;
        pending_bits %= 8;
    }
    bytes.truncate(end);
}

#[derive(Debug)]
pub(crate) struct Packed {
    shape: PackedShape,
    /// The block of the directory's first entry, which is zero but in an excerpt.
    first_block: usize,
    bytes: Vec<u8>,
}

impl Packed {
    pub fn new<T: Number>(numbers: &[T], shift: u8) -> Self {
        let shape = PackedShape { len: numbers.len(), shift };
        let mut bytes = Vec::with_capacity(shape.blocks() * ENTRY_BYTES + 3 * numbers.len());
        bytes.resize(shape.blocks() * ENTRY_BYTES, 0);
        let mut integers = Vec::new();
        for (position, numbers) in numbers.chunks(1 << shift).enumerate() {
            integers.clear();
            let scale = T::to_integers(numbers, &mut integers);
            let (base, greatest) = extent(&integers);
            let width = compute_num_bits(greatest.abs_diff(base));
            Block { base, start: bytes.len() as u32, width, scale }.write(&mut bytes, position);
            pack(&integers, base, width, &mut bytes);
        }
        bytes.extend(PADDING);
        Self { shape, first_block: 0, bytes: bytes.as_slice().to_vec() }
    }

    pub fn decode(shape: PackedShape, bytes: Vec<u8>) -> Result<Self> {
        let directory = bytes.as_chunks().0.get(..shape.blocks()).ok_or(Error::Malformed("a directory of blocks"))?;
        for (block, entry) in directory.iter().enumerate() {
            Block::read(entry).check(shape.len_of(block), bytes.len())?;
        }
        Ok(Self { shape, first_block: 0, bytes })
    }

    /// Reads only some blocks, which must ascend, of the `size` bytes that `read` appends ranges of.
    pub fn excerpt(
        shape: PackedShape,
        blocks: &[usize],
        size: usize,
        read: impl Fn(Range<usize>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<Self> {
        let first_block = blocks.first().copied().unwrap_or(0);
        let mut bytes = Vec::new();
        read(first_block * ENTRY_BYTES..blocks.last().map_or(0, |last| last + 1) * ENTRY_BYTES, &mut bytes)?;
        let mut entries = Vec::with_capacity(blocks.len());
        for block in blocks.iter().copied() {
            let entry = Block::read(&bytes.as_chunks().0[block - first_block]);
            entry.check(shape.len_of(block), size)?;
            entries.push((block - first_block, entry, entry.extent(shape.len_of(block))));
        }
        for run in entries.chunk_by(|(.., own), (.., next)| (own.end..=own.end + GAP_BYTES).contains(&next.start)) {
            let extent = run[0].2.start..run[run.len() - 1].2.end;
            for (position, entry, own) in run {
                let start = (bytes.len() + own.start - extent.start) as u32;
                Block { start, ..*entry }.write(&mut bytes, *position);
            }
            read(extent, &mut bytes)?;
        }
        bytes.extend(PADDING);
        Ok(Self { shape, first_block, bytes })
    }

    pub fn shape(&self) -> PackedShape {
        self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The block of a position, and the position within it.
    #[inline]
    fn locate(&self, position: usize) -> (Block, u32) {
        let entry = &self.bytes.as_chunks().0[(position >> self.shape.shift) - self.first_block];
        (Block::read(entry), (position & ((1 << self.shape.shift) - 1)) as u32)
    }

    #[inline]
    pub fn get<T: Number>(&self, position: usize) -> T {
        let (block, offset) = self.locate(position);
        block.number(BitUnpacker::new(block.width).get(offset, &self.bytes[block.start as usize..]))
    }

    /// Unpacks a range of one block into `distances`, and returns that part of it.
    fn distances<'a>(&self, block: Block, offsets: Range<usize>, distances: &'a mut Vec<u64>) -> &'a [u64] {
        let start = offsets.start / GROUP * GROUP;
        let bits = &self.bytes[block.start as usize + start / GROUP * usize::from(block.width)..];
        distances.resize(distances.len().max(offsets.end - start), 0);
        let distances = &mut distances[..offsets.end - start];
        let unpacker = BitUnpacker::new(block.width);
        for offset in unpack(block.width, bits, distances)..distances.len() {
            distances[offset] = unpacker.get(offset as u32, bits);
        }
        &distances[offsets.start - start..]
    }

    pub fn gather<T: Number>(&self, mut positions: &[u32]) -> Vec<T> {
        let shift = self.shape.shift;
        let offset_of = |position: u32| (position & ((1 << shift) - 1)) as usize;
        let mut numbers = Vec::with_capacity(positions.len());
        let mut unpacked = Vec::new();
        let mut picked = Vec::new();
        while let Some(first) = positions.first().copied() {
            let (block, _) = self.locate(first as usize);
            let unpacker = BitUnpacker::new(block.width);
            let bits = &self.bytes[block.start as usize..];
            let distance = |position: &u32| unpacker.get(offset_of(*position) as u32, bits);
            let is_in_block = |position: &&u32| (*position ^ first) >> shift == 0;
            let length = match positions.get(LONG_RUN).filter(is_in_block) {
                Some(_) => run_in_block(positions, shift),
                None => positions.iter().take_while(is_in_block).count(),
            };
            let run;
            (run, positions) = positions.split_at(length);
            if length < LONG_RUN {
                numbers.extend(run.iter().map(|position| block.number::<T>(distance(position))));
                continue;
            }
            let distances = if are_consecutive(run) {
                self.distances(block, offset_of(first)..offset_of(first) + length, &mut unpacked)
            } else {
                picked.clear();
                if length << 2 >= 1 << shift {
                    let all = self.distances(block, 0..self.shape.len_of(first as usize >> shift), &mut unpacked);
                    picked.extend(run.iter().map(|position| all[offset_of(*position)]));
                } else {
                    picked.extend(run.iter().map(distance));
                }
                &picked
            };
            append_numbers(distances, block.base, block.scale, &mut numbers);
        }
        numbers
    }

    #[inline]
    pub fn append_range<T: Number>(&self, mut positions: Range<usize>, out: &mut Vec<T>) {
        let mut unpacked = Vec::new();
        while !positions.is_empty() {
            let (block, first) = self.locate(positions.start);
            let count = positions.len().min((1 << self.shape.shift) - first as usize);
            if count < LONG_RUN {
                let unpacker = BitUnpacker::new(block.width);
                let bits = &self.bytes[block.start as usize..];
                out.extend((first..first + count as u32).map(|offset| block.number::<T>(unpacker.get(offset, bits))));
            } else {
                let distances = self.distances(block, first as usize..first as usize + count, &mut unpacked);
                append_numbers(distances, block.base, block.scale, out);
            }
            positions.start += count;
        }
    }

    /// About the bytes that hold some positions, for fetching them into the processor's cache.
    #[inline]
    pub fn bytes_of(&self, positions: Range<u32>) -> &[u8] {
        let (block, offset) = self.locate(positions.start as usize);
        let byte_of = |offset: usize| block.start as usize + offset * usize::from(block.width) / 8;
        let bytes = byte_of(offset as usize)..byte_of(offset as usize + positions.len()) + 1;
        self.bytes.get(bytes).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn check<T: Number>(numbers: &[T], bits: fn(T) -> u64, random: &mut StdRng) -> usize {
        let written = Packed::new(numbers, random.random_range(3..11));
        let shape = written.shape;
        let whole = Packed::decode(shape, written.bytes.clone()).unwrap();
        let mut rows: Vec<_> = (0..random.random_range(0..30)).map(|_| random.random_range(0..numbers.len())).collect();
        let share = *[0.0, 0.1, 0.6, 1.0].choose(random).unwrap();
        rows.extend((random.random_range(0..numbers.len())..numbers.len()).filter(|_| random.random_bool(share)));
        let range = rows.first().map_or(0..0, |first| *first..numbers.len().min(first + 700));
        let blocks = shape.blocks_of(rows.iter().map(|row| *row..row + 1).chain([range.clone()]));
        let read = |range: Range<usize>, out: &mut Vec<u8>| {
            out.extend(&written.bytes[range]);
            Ok(())
        };
        for packed in [whole, Packed::excerpt(shape, &blocks, written.bytes.len(), read).unwrap()] {
            let mut found = packed.gather(&Vec::from_iter(rows.iter().map(|row| *row as u32)));
            packed.append_range(range.clone(), &mut found);
            let expected = rows.iter().copied().chain(range.clone()).map(|row| bits(numbers[row]));
            assert!(found.into_iter().map(bits).eq(expected));
        }
        written.bytes.len()
    }

    #[test]
    fn packed_numbers_are_read_back_bit_for_bit_whole_and_in_excerpts() {
        let mut random = StdRng::seed_from_u64(20);
        let odd_floats = [-0.0, f64::NAN, f64::INFINITY, f64::MIN_POSITIVE, 1e300, 0.1 + 0.2, 9007199254740993.0];
        for round in 0..300 {
            let count = random.random_range(1..9000);
            let unused_bits = random.random_range(0..64);
            let unit = 10_i64.pow(random.random_range(0..12));
            let integer = |_| (random.random::<i64>() >> unused_bits).wrapping_mul(unit);
            let integers = Vec::from_iter((0..count).map(integer));
            check(&integers, |number| number as u64, &mut random);
            check(&Vec::from_iter(integers.iter().map(|number| *number as u32)), u64::from, &mut random);
            let mut floats = Vec::from_iter(integers.iter().map(|number| *number as f64 / 10_f64.powi(round % 20)));
            floats[random.random_range(0..count)] = *odd_floats.choose(&mut random).unwrap();
            check(&floats, f64::to_bits, &mut random);
        }
    }

    #[test]
    fn decimals_and_whole_seconds_take_the_bits_of_their_digits() {
        let prices = Vec::from_iter((0..10_000).map(|cents| f64::from(cents * 37 % 4000) / 100.0));
        assert!(Packed::new(&prices, 10).bytes.len() < 10_000 * 13 / 8);
        let times = Vec::from_iter((0..10_000_i64).map(|row| (1_700_000_000 + row * 37 % 3600) * 1_000_000));
        assert!(Packed::new(&times, 10).bytes.len() < 10_000 * 13 / 8);
    }
}
