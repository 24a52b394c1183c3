//! A join index: what a segment has in each zone that it has been joined with.
//!
//! The same zones are asked about again and again with other time bounds, and most of a small
//! zone's rows lie on its border. So a zone's matches of all times are found once, and then only cut.

use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::{Filter, Found, OpenSegment};
use crate::Result;
use crate::space::{CellRanges, Region};
use crate::view::CellView;

/// A segment's lists start afresh when they have this many bytes for each of its rows.
const BYTES_A_ROW: usize = 16;

/// The addresses of the zone and of the view, and the least rows of a view's cell.
type Name = (usize, usize, usize);

#[derive(Debug)]
struct List {
    found: Found,
    /// They keep the addresses in its name from being used again.
    _owners: (Weak<Region>, Option<Weak<CellView>>),
}

#[derive(Debug, Default)]
pub(super) struct ZoneLists {
    lists: HashMap<Name, List>,
    pub bytes: usize,
}

impl OpenSegment {
    /// The same as [`Self::find`] among all rows.
    pub(crate) fn find_in_zone(
        &self,
        filter: &Filter,
        zone: &Arc<Region>,
        view: Option<&Arc<CellView>>,
        cell_rows: usize,
    ) -> Result<Found> {
        let find = |filter: &Filter| self.find(filter, 0..u32::MAX, Some(zone), view.map(Arc::as_ref), cell_rows);
        let has_only_times = filter.regions.is_empty() && filter.terms.is_empty() && filter.cells == CellRanges::all();
        if !has_only_times || self.is_small() || !self.is_in_memory() || self.has_unindexed_locations()? {
            return find(filter);
        }
        let name = (Arc::as_ptr(zone).addr(), view.map_or(0, |view| Arc::as_ptr(view).addr()), cell_rows);
        let known = self.zone_lists.read().lists.get(&name).map(|list| list.found.clone());
        let mut found = match known {
            Some(found) => found,
            None => {
                let found = find(&Filter::new(CellRanges::all()))?;
                let bytes =
                    size_of::<(Name, List, Region)>() + size_of_val(&found.rows[..]) + size_of_val(&found.cells[..]);
                let mut kept = self.zone_lists.write();
                if kept.bytes + bytes > BYTES_A_ROW * self.rows() {
                    *kept = ZoneLists::default();
                }
                let _owners = (Arc::downgrade(zone), view.map(Arc::downgrade));
                kept.lists.insert(name, List { found: Found { border_rows: 0, ..found.clone() }, _owners });
                kept.bytes += bytes;
                found
            }
        };
        self.keep_in_times(&mut found.rows, filter)?;
        Ok(found)
    }
}
