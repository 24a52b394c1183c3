//! The address space for large blocks, which are mostly columns and indexes.
//!
//! A page that the system has to supply costs more than the rows that fill it, above all in a
//! virtual machine. So blocks are packed to the page, and free neighbours join: what many small
//! segments leave behind holds the large one that the next merge makes.

#![expect(unsafe_code, reason = "it maps and touches memory for the allocator")]

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use super::extents::Extents;

const HUGE_PAGE: usize = 2 << 20;
/// Unused gaps between blocks keep their pages up to the blocks' bytes divided by this.
const GAP_DIVISOR: usize = 32;

/// The addresses that no block has. These trees have small nodes, which are not blocks.
#[derive(Default)]
struct Free {
    /// With pages behind them, and without.
    warm: Extents,
    cold: Extents,
    /// The fewest warm bytes since the last release.
    unused: usize,
}

impl Free {
    /// Takes the start of a cold range, up to the end of a huge page, since a touch brings in all of that.
    fn take_cold(&mut self, from: Range<usize>, length: usize) -> Option<Range<usize>> {
        let range = from.start..(from.start + length).next_multiple_of(HUGE_PAGE).min(from.end);
        self.cold.take(range.clone()).then_some(range)
    }

    fn take_warm(&mut self, range: Range<usize>) -> bool {
        let is_taken = self.warm.take(range);
        self.unused = self.unused.min(self.warm.bytes());
        is_taken
    }
}

pub struct Blocks {
    space: Range<usize>,
    page: usize,
    /// The standard library's lock, because it does not allocate.
    free: Mutex<Free>,
}

impl Blocks {
    /// Reserves addresses for as long as the process runs. They take no memory until they are used.
    pub fn reserve(bytes: usize) -> io::Result<Self> {
        let length = bytes.next_multiple_of(HUGE_PAGE);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping overlaps nothing, and `sysconf` only returns a number.
        let (start, page) =
            unsafe { (libc::mmap(ptr::null_mut(), length, access, kind, -1, 0), libc::sysconf(libc::_SC_PAGESIZE)) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the advice changes no content. Without huge pages it fails, and small ones serve.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start, length, libc::MADV_HUGEPAGE)
        };
        let space = start.expose_provenance()..start.addr() + length;
        let mut free = Free::default();
        free.cold.add(space.clone());
        Ok(Self { space, page: page as usize, free: Mutex::new(free) })
    }

    fn free(&self) -> MutexGuard<'_, Free> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn holds(&self, block: *mut u8) -> bool {
        self.space.contains(&block.addr())
    }

    pub fn used_bytes(&self) -> usize {
        let free = self.free();
        self.space.len() - free.warm.bytes() - free.cold.bytes()
    }

    /// A block that starts on a page, unless the addresses have run out.
    pub fn take(&self, bytes: usize) -> Option<*mut u8> {
        let length = bytes.next_multiple_of(self.page);
        let mut free = self.free();
        if free.warm.longest().len() < length {
            let cold = free.cold.best_fit(length).and_then(|fit| free.take_cold(fit, length))?;
            free.warm.add(cold);
        }
        let start = free.warm.best_fit(length)?.start;
        free.take_warm(start..start + length).then(|| ptr::with_exposed_provenance_mut(start))
    }

    /// Changes a block's size where it is, and says whether there was room. A size of zero frees it.
    ///
    /// # Safety
    ///
    /// The block must be one of these and have `old` bytes, and what it loses must not be used again.
    pub unsafe fn resize(&self, block: *mut u8, old: usize, new: usize) -> bool {
        let [old_end, new_end] = [old, new].map(|bytes| block.addr() + bytes.next_multiple_of(self.page));
        if new_end < old_end {
            self.free().warm.add(new_end..old_end);
        }
        new_end <= old_end || self.free().take_warm(old_end..new_end)
    }

    /// Has the system supply a huge page more, unless so many bytes are free in one piece. Says whether it did.
    pub fn warm_up(&self, wanted: usize) -> bool {
        let mut free = self.free();
        let cold = Some(free.cold.longest()).filter(|_| free.warm.longest().len() < wanted);
        let Some(range) = cold.and_then(|cold| free.take_cold(cold, 1)) else { return false };
        drop(free);
        for address in range.clone().step_by(self.page) {
            // SAFETY: the range is mapped, and is neither free nor in a block.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write_volatile(0) };
        }
        self.free().warm.add(range);
        true
    }

    /// Returns as much as has been free since the last call. Returning a short gap breaks up a huge page, which slows
    /// scans, so some of those stay.
    pub fn release_unused(&self) {
        let unused = self.free().unused;
        let in_gaps = self.release(unused, 2 * HUGE_PAGE);
        self.release(in_gaps.saturating_sub(self.used_bytes() / GAP_DIVISOR) / self.page * self.page, 1);
        let mut free = self.free();
        free.unused = free.warm.bytes();
        // The system fills gaps up again, to make huge pages.
        // SAFETY: they are free, and stay so under the lock.
        free.cold.iter().for_each(|range| unsafe { discard(range) });
    }

    pub fn release_all(&self) {
        let bytes = self.free().warm.bytes();
        self.release(bytes, 1);
    }

    /// Returns the pages of some free bytes to the system, from the longest ranges down to some length. The result is
    /// how many of the bytes are left.
    fn release(&self, mut bytes: usize, shortest: usize) -> usize {
        while bytes >= shortest {
            let mut free = self.free();
            let longest = free.warm.longest();
            let range = longest.end - bytes.min(longest.len())..longest.end;
            if range.len() < shortest || !free.take_warm(range.clone()) {
                break;
            }
            drop(free);
            // SAFETY: it is neither free nor in a block.
            unsafe { discard(range.clone()) };
            bytes -= range.len();
            self.free().cold.add(range);
        }
        bytes
    }
}

/// Returns pages to the system.
///
/// # Safety
///
/// They must be whole pages of the space that nothing uses.
unsafe fn discard(range: Range<usize>) {
    unsafe { libc::madvise(ptr::with_exposed_provenance_mut(range.start), range.len(), libc::MADV_DONTNEED) };
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn blocks_keep_their_bytes_whatever_happens_around_them() {
        let blocks = Blocks::reserve(1 << 30).unwrap();
        let work = |seed: u64| {
            let mut random = StdRng::seed_from_u64(seed);
            let mut held = Vec::<(*mut u8, Vec<u8>)>::new();
            for _ in 0..3000 {
                let bytes = random.random_range(1..300_000);
                match random.random_range(0..20) {
                    0 => blocks.release_all(),
                    1 => blocks.release_unused(),
                    2 => _ = blocks.warm_up(8 << 20),
                    _ => {}
                }
                let (block, mut twin) = match held.len() < random.random_range(1..60) {
                    true => (blocks.take(bytes).unwrap(), Vec::new()),
                    false => held.swap_remove(random.random_range(0..held.len())),
                };
                assert!(unsafe { std::slice::from_raw_parts(block, twin.len()) } == twin);
                if !twin.is_empty() && (random.random() || !unsafe { blocks.resize(block, twin.len(), bytes) }) {
                    assert!(unsafe { blocks.resize(block, twin.len(), 0) });
                    continue;
                }
                twin = vec![random.random_range(1..=255); bytes];
                unsafe { block.copy_from(twin.as_ptr(), bytes) };
                held.push((block, twin));
            }
            held.iter().for_each(|(block, twin)| assert!(unsafe { blocks.resize(*block, twin.len(), 0) }));
        };
        std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || work(seed))));
        assert_eq!(blocks.used_bytes(), 0);
        blocks.release_all();
        assert!(blocks.take((1 << 30) + 1).is_none());
        assert!(blocks.take(1 << 30).is_some());
    }

    #[test]
    fn short_gaps_that_nothing_uses_keep_few_pages() {
        let blocks = Blocks::reserve(1 << 30).unwrap();
        let all: Vec<_> = (0..256).map(|_| blocks.take(1 << 18).unwrap()).collect();
        all.iter().step_by(2).for_each(|block| assert!(unsafe { blocks.resize(*block, 1 << 18, 0) }));
        blocks.release_unused();
        assert!(blocks.free().warm.bytes() >= 32 << 20);
        blocks.release_unused();
        assert_eq!(blocks.free().warm.bytes(), 1 << 20);
    }

    #[test]
    fn a_large_block_takes_the_place_of_small_ones() {
        let blocks = Blocks::reserve(1 << 30).unwrap();
        let small: Vec<_> = (0..100).map(|_| blocks.take(1 << 18).unwrap()).collect();
        small[..99].iter().for_each(|block| assert!(unsafe { blocks.resize(*block, 1 << 18, 0) }));
        assert_eq!(blocks.take(99 << 18), Some(small[0]));
    }
}
