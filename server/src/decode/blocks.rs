//! Cuts a file into blocks of whole rows, which are worked on by all cores and taken up in their order.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result, ensure};

/// No less than the sample that shows a file's format, so that the first block has the header.
pub const BLOCK_BYTES: usize = 1 << 20;
/// A text of fewer bytes is not worth waking another thread for.
const SHORT_BYTES: usize = 64 << 10;
pub const MAX_ROW_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Block {
    pub text: Vec<u8>,
    /// How many lines, or items of a JSON document, come before it.
    pub before: u64,
}

pub type Emit<'a> = &'a mut dyn FnMut(Block) -> Result<()>;

pub fn too_long() -> String {
    format!("a row is over {} MB. Is a quote left open?", MAX_ROW_BYTES >> 20)
}

/// The length of the whole lines at the start of some text.
pub fn whole_lines(text: &[u8]) -> usize {
    memchr::memrchr(b'\n', text).map_or(0, |last| last + 1)
}

/// Cuts text where `whole_rows` says that the last whole row of a block ends.
pub fn cut(mut text: impl Read, before: u64, whole_rows: impl Fn(&[u8]) -> usize, emit: Emit) -> Result<()> {
    let mut block = Block { text: Vec::new(), before };
    loop {
        // A long row doubles the block, so that it is not looked through again and again.
        let wanted = BLOCK_BYTES.max(block.text.len());
        block.text.reserve(wanted);
        if text.by_ref().take(wanted as u64).read_to_end(&mut block.text)? < wanted {
            return emit(block);
        }
        let end = whole_rows(&block.text);
        ensure!(block.text.len() - end <= MAX_ROW_BYTES, too_long());
        if end > 0 {
            let rest = block.text.split_off(end);
            let before = block.before + memchr::memchr_iter(b'\n', &block.text).count() as u64;
            emit(std::mem::replace(&mut block, Block { text: rest, before }))?;
        }
    }
}

/// Runs `work` on each block that `read` gives, and `take` on the results. The error is the first in the file.
pub fn in_parallel<T: Send>(
    read: impl FnOnce(Emit) -> Result<()>,
    work: impl Fn(&Block) -> Result<T> + Sync,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let work = &work;
    let mut running = VecDeque::<Receiver<Result<T>>>::new();
    let mut take_all_but = |running: &mut VecDeque<Receiver<Result<T>>>, left: usize| {
        while running.len() > left
            && let Some(oldest) = running.pop_front()
        {
            let taken = oldest.recv().context("a thread has stopped").and_then(|outcome| take(outcome?));
            if taken.is_err() {
                running.clear();
                return taken;
            }
        }
        Ok(())
    };
    rayon::in_place_scope(|scope| {
        let outcome = read(&mut |block| {
            let (sender, receiver) = sync_channel(1);
            let is_short = running.is_empty() && block.text.len() < SHORT_BYTES;
            let left = if block.text.len() > 8 * BLOCK_BYTES { 0 } else { 2 * rayon::current_num_threads() };
            let job = move || _ = sender.send(work(&block));
            if is_short {
                job()
            } else {
                scope.spawn(move |_| job())
            }
            running.push_back(receiver);
            take_all_but(&mut running, left)
        });
        take_all_but(&mut running, 0).and(outcome)
    })
}
