//! Adds the rows of cells that move to this node, and removes the rows of cells that have moved away.
//!
//! Rows in cells that a node does not hold are in no answer, since every scan names its cells. So they can
//! stay until it is worth rewriting their segment, or until their cells come back.

use std::collections::HashSet;
use std::sync::Arc;

use crate::maintenance::build_views;
use crate::space::CellRanges;
use crate::{CommitNumber, Database, Result, Segment, Stream};

/// A segment is rewritten when at least one in this many of its rows has moved away.
const WASTE_DIVISOR: usize = 4;

/// A segment, and what is left of it.
type Remainder = (Arc<Segment>, Option<Arc<Segment>>);

impl Database {
    /// Replaces a stream's rows in `cells`, as far as commit `up_to`, with `rows`, which must have been through
    /// [`Self::write_file`]. Does nothing and returns `false` if the stream has been emptied since, or a
    /// deletion has come in between.
    pub fn replace_cells(
        &self,
        stream: &Stream,
        cells: &CellRanges,
        up_to: CommitNumber,
        rows: &[Arc<Segment>],
    ) -> Result<bool> {
        let _no_merges = self.maintenance.slow.pause();
        let remainders_of = |segments: &mut dyn Iterator<Item = &Arc<Segment>>| -> Result<Vec<Remainder>> {
            segments.filter_map(|segment| self.remainder(stream, segment, cells, up_to, |_| true).transpose()).collect()
        };
        let sealed = self.snapshot().stream(stream.definition.id).map_or(Vec::new(), |now| now.sealed().to_vec());
        let mut remainders = remainders_of(&mut sealed.iter())?;
        let _no_merges_of_the_head = self.maintenance.quick.pause();
        let seen: HashSet<_> = sealed.iter().map(Arc::as_ptr).collect();
        let snapshot = self.snapshot();
        let segments = snapshot.stream(stream.definition.id).into_iter().flat_map(|now| now.segments());
        remainders.extend(remainders_of(&mut segments.filter(|segment| !seen.contains(&Arc::as_ptr(segment))))?);
        self.swap_segments(stream, remainders, rows)
    }

    /// Rewrites those of a stream's segments that have many rows, or with `is_thorough` any, in cells which this node has
    /// given up.
    pub fn forget_cells(&self, stream: &Stream, cells: &CellRanges, is_thorough: bool) -> Result<()> {
        for segment in stream.segments().filter(|segment| !segment.is_damaged()) {
            let is_worthwhile = |rows: usize| is_thorough || rows * WASTE_DIVISOR >= segment.rows();
            if let Some(remainder) = self.remainder(stream, segment, cells, CommitNumber(u64::MAX), is_worthwhile)? {
                self.swap_segments(stream, vec![remainder], &[])?;
            }
        }
        Ok(())
    }

    fn remainder(
        &self,
        stream: &Stream,
        segment: &Arc<Segment>,
        cells: &CellRanges,
        up_to: CommitNumber,
        is_worthwhile: impl Fn(usize) -> bool,
    ) -> Result<Option<Remainder>> {
        let open = segment.open();
        let mut removed: Vec<_> = open.rows_in(cells)?.into_iter().flatten().collect();
        open.keep_committed(&mut removed, CommitNumber(0), up_to)?;
        if removed.is_empty() || !is_worthwhile(removed.len()) {
            return Ok(None);
        }
        let mut removed = removed.into_iter().peekable();
        let rest: Vec<_> = (0..segment.rows() as u32).filter(|row| removed.next_if_eq(row).is_none()).collect();
        let rest = open.subset(&rest)?;
        if let Some(rest) = rest.as_ref().filter(|rest| !rest.is_small()) {
            build_views(stream, rest)?;
            self.write_file(rest)?;
        }
        Ok(Some((segment.clone(), rest)))
    }

    /// `more` are rows as of the same commit as `stream`.
    pub(super) fn swap_segments(
        &self,
        stream: &Stream,
        remainders: Vec<Remainder>,
        more: &[Arc<Segment>],
    ) -> Result<bool> {
        self.committer.rewrite_stream(stream, |latest| {
            // A stream gets a new advisor when it is emptied.
            let seen = stream.deletions.last_commit();
            if !Arc::ptr_eq(&latest.advisor, &stream.advisor) || latest.deletions.unknown_through > seen {
                return Ok(false);
            }
            for (old, rest) in remainders {
                if !latest.remove(&[old]) {
                    return Ok(false);
                }
                latest.add(rest.as_slice());
            }
            let mut added = Stream { deletions: latest.deletions.clone(), ..latest.with_rows(more) };
            added.reapply_deletions(seen)?;
            latest.add(&Vec::from_iter(added.segments().cloned()));
            latest.reapply_cutoffs().map(|()| true)
        })
    }
}
