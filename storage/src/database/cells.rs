//! Takes in the rows of cells that move to this node, and lets go of those that have moved away.
//!
//! Rows in cells that a node does not hold are in no answer, since every scan names its cells. So they can
//! stay until it is worth rewriting their segment, or until their cells come back.

use std::collections::HashSet;
use std::sync::Arc;

use crate::maintenance::build_views;
use crate::space::CellRanges;
use crate::{CommitNumber, Database, Result, Segment, Stream};

/// A segment is rewritten when this part of it, or more, has moved away.
const WASTED_PART: usize = 4;

/// A segment, and what is left of it.
type Remainder = (Arc<Segment>, Option<Arc<Segment>>);

impl Database {
    /// Makes `rows` the only ones that a stream has in some cells up to a commit. They must have been
    /// [taken in](Self::take_in). It does nothing if the stream has been emptied since, and says whether it has not.
    pub fn replace_cells(
        &self,
        stream: &Stream,
        cells: &CellRanges,
        up_to: CommitNumber,
        rows: &[Arc<Segment>],
    ) -> Result<bool> {
        let _no_merges = self.maintenance.slow.pause();
        let cut_all = |segments: &mut dyn Iterator<Item = &Arc<Segment>>| -> Result<Vec<Remainder>> {
            segments.filter_map(|segment| self.cut(stream, segment, cells, up_to, |_| true).transpose()).collect()
        };
        let sealed = self.snapshot().stream(stream.definition.id).map_or(Vec::new(), |now| now.sealed().to_vec());
        let mut cuts = cut_all(&mut sealed.iter())?;
        let _no_merges_of_the_head = self.maintenance.quick.pause();
        let (seen, snapshot): (HashSet<_>, _) = (sealed.iter().map(Arc::as_ptr).collect(), self.snapshot());
        let segments = snapshot.stream(stream.definition.id).into_iter().flat_map(|now| now.segments());
        cuts.extend(cut_all(&mut segments.filter(|segment| !seen.contains(&Arc::as_ptr(segment))))?);
        self.swap(stream, cuts, rows)
    }

    /// Rewrites those of a stream's segments that have many rows in cells which this node has given up.
    pub fn forget_cells(&self, stream: &Stream, cells: &CellRanges) -> Result<()> {
        for segment in stream.segments() {
            let is_worthwhile = |rows: usize| rows * WASTED_PART >= segment.rows();
            if let Some(cut) = self.cut(stream, segment, cells, CommitNumber(u64::MAX), is_worthwhile)? {
                self.swap(stream, vec![cut], &[])?;
            }
        }
        Ok(())
    }

    fn cut(
        &self,
        stream: &Stream,
        segment: &Arc<Segment>,
        cells: &CellRanges,
        up_to: CommitNumber,
        is_worthwhile: impl Fn(usize) -> bool,
    ) -> Result<Option<Remainder>> {
        let open = segment.open();
        let mut doomed: Vec<_> = open.rows_in(cells)?.into_iter().flatten().collect();
        open.keep_committed(&mut doomed, CommitNumber(0), up_to)?;
        if doomed.is_empty() || !is_worthwhile(doomed.len()) {
            return Ok(None);
        }
        let mut doomed = doomed.into_iter().peekable();
        let rest: Vec<_> = (0..segment.rows() as u32).filter(|row| doomed.next_if_eq(row).is_none()).collect();
        let rest = open.subset(&rest)?;
        if let Some(rest) = rest.as_ref().filter(|rest| !rest.is_small()) {
            build_views(stream, rest)?;
            self.index_and_write(rest)?;
        }
        Ok(Some((segment.clone(), rest)))
    }

    fn swap(&self, stream: &Stream, cuts: Vec<Remainder>, more: &[Arc<Segment>]) -> Result<bool> {
        self.committer.rewrite_stream(stream, |latest| {
            // A stream gets a new advisor when it is emptied.
            if !Arc::ptr_eq(&latest.advisor, &stream.advisor) {
                return Ok(false);
            }
            for (old, rest) in cuts {
                if latest.remove(&[old]) {
                    latest.add(rest.as_slice());
                }
            }
            latest.add(more);
            latest.repeat_cutoffs().map(|()| true)
        })
    }
}
