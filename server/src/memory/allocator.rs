//! The process's allocator: [`Blocks`] for what is large, once a server has reserved them, and mimalloc for the rest.
//! It tells [`interrupt`] of each block, by which a function's memory is measured.

#![expect(unsafe_code, reason = "an allocator has no safe form")]

use std::alloc::{GlobalAlloc, Layout};
use std::sync::OnceLock;

use mimalloc::MiMalloc;
use stardb_storage::interrupt;

use super::blocks::Blocks;

/// Above this, mimalloc would set 4 MB aside for each size and thread.
const LARGE_BYTES: usize = 80 << 10;
/// More zeroes than this are left to the system, which supplies only the pages that are used.
const ZEROED_BYTES: usize = 256 << 20;
/// No system's pages are smaller.
const BLOCK_ALIGNMENT: usize = 4096;

pub static BLOCKS: OnceLock<Blocks> = OnceLock::new();

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

struct Allocator;

fn blocks_for(layout: Layout) -> Option<&'static Blocks> {
    BLOCKS.get().filter(|_| layout.size() > LARGE_BYTES && layout.align() <= BLOCK_ALIGNMENT)
}

fn blocks_of(block: *mut u8) -> Option<&'static Blocks> {
    BLOCKS.get().filter(|blocks| blocks.holds(block))
}

// SAFETY: each block goes back to where its address shows that it came from, with the size that it has.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        interrupt::count_allocation(layout.size() as isize);
        let block = blocks_for(layout).and_then(|blocks| blocks.take(layout.size()));
        block.unwrap_or_else(|| unsafe { MiMalloc.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        interrupt::count_allocation(layout.size() as isize);
        let blocks = blocks_for(layout).filter(|_| layout.size() <= ZEROED_BYTES);
        let block = blocks.and_then(|blocks| blocks.take(layout.size()));
        let Some(block) = block else { return unsafe { MiMalloc.alloc_zeroed(layout) } };
        unsafe { block.write_bytes(0, layout.size()) };
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        interrupt::count_allocation(-(layout.size() as isize));
        match blocks_of(block) {
            Some(blocks) => _ = unsafe { blocks.resize(block, layout.size(), 0) },
            None => unsafe { MiMalloc.dealloc(block, layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let wanted = unsafe { Layout::from_size_align_unchecked(size, layout.align()) };
        let resized = match (blocks_of(block), blocks_for(wanted)) {
            (None, None) => Some(unsafe { MiMalloc.realloc(block, layout, size) }),
            (Some(blocks), Some(_)) if unsafe { blocks.resize(block, layout.size(), size) } => Some(block),
            _ => None,
        };
        if let Some(resized) = resized {
            interrupt::count_allocation(size as isize - layout.size() as isize);
            return resized;
        }
        let moved = unsafe { self.alloc(wanted) };
        if !moved.is_null() {
            unsafe {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
        }
        moved
    }
}

/// Returns the memory that has been free for a while. On its own, mimalloc does so only on a thread that calls it.
pub fn release_unused_memory() {
    BLOCKS.get().into_iter().for_each(Blocks::release_unused);
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    let collect = || unsafe { libmimalloc_sys::mi_collect(false) };
    rayon::spawn_broadcast(move |_| collect());
    collect();
}

pub fn release_free_memory() {
    BLOCKS.get().into_iter().for_each(Blocks::release_all);
    // SAFETY: it takes no pointer, and may be called from any thread at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}
