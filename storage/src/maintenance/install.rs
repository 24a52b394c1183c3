//! Puts new segments in the place of old ones.

use std::sync::Arc;

use crate::commit::Committer;
use crate::view::CellView;
use crate::{Result, Segment, Stream, segment};

/// Merges a group of segments, and replaces them with the result.
pub(super) fn merge(committer: &Committer, stream: &Stream, group: &[Arc<Segment>]) -> Result<()> {
    install(committer, stream, group, &[Arc::new(segment::merge(&stream.definition, group)?)]).map(drop)
}

/// Replaces `old` with `new`. The new segments get their files and views before a query sees them.
pub(super) fn install(
    committer: &Committer,
    stream: &Stream,
    old: &[Arc<Segment>],
    new: &[Arc<Segment>],
) -> Result<bool> {
    for segment in new.iter().filter(|segment| !segment.is_small()) {
        build_views(stream, segment)?;
        committer.store.write_file(segment)?;
    }
    replace(committer, stream, old, new)
}

/// Builds the chosen views that a segment lacks, and says whether there were any.
pub(crate) fn build_views(stream: &Stream, segment: &Arc<Segment>) -> Result<bool> {
    let mut missing = stream.advisor.chosen();
    missing.retain(|definition| definition.is_for(segment) && !segment.is_damaged());
    let present = CellView::all_of(segment);
    missing.retain(|definition| present.iter().all(|view| view.definition != *definition));
    let open = segment.open();
    for definition in &missing {
        let view = CellView::build(definition.clone(), &open, &stream.definition.columns)?;
        segment.views().write().push(Arc::new(view));
    }
    Ok(!missing.is_empty())
}

/// Swaps segments, unless something else has removed any of them meanwhile. Returns whether it did.
pub(super) fn replace(
    committer: &Committer,
    stream: &Stream,
    old: &[Arc<Segment>],
    new: &[Arc<Segment>],
) -> Result<bool> {
    let swap = |latest: &mut Stream| {
        let has_all = latest.remove(old);
        if has_all {
            latest.add(new);
        }
        Ok(has_all)
    };
    committer.rewrite_stream(stream, swap)
}
