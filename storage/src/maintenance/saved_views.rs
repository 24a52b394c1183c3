//! Snapshots of the views, so that a restart does not have to build them again. A segment's views are
//! saved under the identity of its file.

use std::path::Path;
use std::sync::Arc;

use crate::disk::blobs;
use crate::view::CellView;
use crate::{Result, Segment, Snapshot};

/// A file's deleted rows only ever grow, so their number tells its states apart.
fn identity(segment: &Segment) -> Option<u128> {
    Some(segment.file()?.identity() ^ (segment.deleted_count() as u128) << 96)
}

fn with_files(snapshot: &Snapshot) -> impl Iterator<Item = (u128, &Arc<Segment>)> {
    snapshot.streams().flat_map(|stream| stream.sealed()).filter_map(|segment| Some((identity(segment)?, segment)))
}

/// Something that differs whenever the views do.
pub(crate) fn fingerprint(snapshot: &Snapshot) -> Vec<(u128, usize)> {
    with_files(snapshot).map(|(id, segment)| (id, segment.view_bytes())).filter(|(_, bytes)| *bytes > 0).collect()
}

pub(crate) fn save(path: &Path, snapshot: &Snapshot) -> Result<()> {
    let with_views = with_files(snapshot).filter(|(_, segment)| segment.view_bytes() > 0);
    blobs::save(path, with_views.map(|(id, segment)| Ok((id, bincode::serialize(&CellView::all_of(segment))?))))
}

/// Gives the segments the views that were saved for them.
pub(crate) fn restore(path: &Path, snapshot: &Snapshot) -> Result<()> {
    let mut saved = blobs::load(path)?;
    for stream in snapshot.streams() {
        for segment in stream.sealed() {
            let Some(bytes) = identity(segment).and_then(|identity| saved.remove(&identity)) else { continue };
            let views: Vec<Arc<CellView>> = bincode::deserialize(&bytes)?;
            views.iter().for_each(|view| stream.advisor.restore(view.definition.clone()));
            *segment.views().write() = views.into_iter().map(|view| view as _).collect();
        }
    }
    Ok(())
}
