//! Maintenance for a copy of a stream whose rows are on other nodes.

use std::sync::Arc;

use crate::Segment;
use crate::maintenance::{expiry, merges};
use crate::{Database, Micros, Result, Stream, segment};

impl Database {
    /// Gives a large segment of a copy a file, which has no name, so that nothing of it outlasts the copy.
    pub fn write_copy(&self, segment: &Arc<Segment>) -> Result<()> {
        let is_new = segment.file().is_none();
        self.write_file(segment)?;
        segment.file().filter(|_| is_new).map_or(Ok(()), |file| file.unlink())
    }

    /// Does for a copy what maintenance does for a stream: merges its head, and drops what is before a time.
    pub fn maintain_copy(&self, copy: &mut Stream, from: Micros) -> Result<()> {
        let old: Vec<_> = copy.segments().filter(|segment| *segment.span().end() < from).cloned().collect();
        copy.remove(&old);
        let now = self.clock().now();
        let lead = expiry::allowed_lead(copy, now);
        for segment in Vec::from_iter(copy.segments().cloned()) {
            if !expiry::should_split(&segment, now, lead)? {
                continue;
            }
            let pieces = expiry::split(&segment, Micros::MIN, now.saturating_add(lead / 2))?;
            pieces.iter().try_for_each(|piece| self.write_copy(piece))?;
            copy.remove(&[segment]);
            copy.add(&pieces);
        }
        for group in merges::of_head(copy, now, self.committer.memory.limit) {
            let merged = Arc::new(segment::merge(&copy.definition, &group)?);
            self.write_copy(&merged)?;
            copy.remove(&group);
            copy.add(&[merged]);
        }
        Ok(())
    }
}
