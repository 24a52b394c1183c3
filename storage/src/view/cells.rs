//! One view of one segment: for each large quadtree node, an entry for each group that is in it.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::UInt32Array;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::ViewDefinition;
use crate::aggregate::{Grouped, Key, Measure, States, TimeCut, group};
use crate::{Column, Micros, OpenSegment, Result};

/// A node gets entries only if each stands for this many rows, on average.
const ROWS_PER_ENTRY: usize = 6;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CellView {
    pub definition: Arc<ViewDefinition>,
    /// A row of each group. Its values are the group's keys, for this grouping and any coarser one.
    pub representatives: Vec<u32>,
    /// The group of each entry.
    pub groups: Vec<u32>,
    /// For each measure, the state of each entry.
    states: Vec<States>,
    entries: HashMap<u32, Range<u32>>,
    bytes: usize,
}

#[derive(Debug)]
struct Grain(Micros);

impl TimeCut for Grain {
    fn cut(&self, time: Micros) -> (i64, Micros) {
        let start = time - time.rem_euclid(self.0);
        (start, start + self.0)
    }
}

impl CellView {
    pub fn build(definition: Arc<ViewDefinition>, segment: &OpenSegment, columns: &[Column]) -> Result<Self> {
        let rows = match segment.postings(definition.keyword.as_slice())?.as_deref() {
            Some([]) => UInt32Array::from_iter_values(0..segment.rows() as u32),
            Some([postings, ..]) => postings.to_vec().into(),
            None => Vec::<u32>::new().into(),
        };
        let grain = definition.grain.map(|grain| Key::Time(Arc::new(Grain(grain))));
        let keys: Vec<_> = definition.columns.iter().copied().map(Key::Column).chain(grain).collect();
        let grouping = group(segment, &rows, &keys, columns)?;
        let fold = |rows: &Grouped| {
            definition.measures.iter().map(|measure| States::of(*measure, segment, rows)).collect::<Result<Vec<_>>>()
        };
        let mut states = fold(&Grouped { rows: &[], groups: &[], sizes: &[] })?;
        let (mut entries, mut entry_groups) = (HashMap::default(), Vec::new());
        let (nodes, rows) = (&segment.quadtree()?.nodes, rows.values());
        let mut entry_of = vec![u32::MAX; grouping.sizes.len()];
        let mut pending: Vec<_> = (0..nodes.len().min(1)).collect();
        while let Some(node) = pending.pop() {
            let [start, end] = [nodes[node].rows().start, nodes[node].rows().end]
                .map(|bound| rows.partition_point(|row| *row < bound));
            if end - start < definition.cell_rows() {
                continue;
            }
            let (mut present, mut sizes) = (Vec::new(), Vec::new());
            let renumber = |group: &u32| {
                let entry = &mut entry_of[*group as usize];
                if *entry == u32::MAX {
                    *entry = present.len() as u32;
                    present.push(*group);
                    sizes.push(0);
                }
                sizes[*entry as usize] += 1;
                *entry
            };
            let groups: Vec<_> = grouping.groups[start..end].iter().map(renumber).collect();
            present.iter().for_each(|group| entry_of[*group as usize] = u32::MAX);
            if present.len() * ROWS_PER_ENTRY > end - start {
                continue;
            }
            let folded = fold(&Grouped { rows: &rows[start..end], groups: &groups, sizes: &sizes })?;
            if folded.iter().all(|states| states.terms() <= end - start) {
                states.iter_mut().zip(folded).for_each(|(all, more)| all.append(more));
                entries.insert(node as u32, entry_groups.len() as u32..(entry_groups.len() + present.len()) as u32);
                entry_groups.extend(present);
                pending.extend(nodes[node].children());
            }
        }
        let representatives = if entries.is_empty() { Vec::new() } else { grouping.first_rows };
        states.iter_mut().for_each(States::shrink);
        entry_groups.shrink_to_fit();
        let bytes = size_of::<Self>()
            + 4 * (representatives.len() + entry_groups.len())
            + 16 * entries.capacity()
            + states.iter().map(States::bytes).sum::<usize>();
        Ok(Self { definition, representatives, groups: entry_groups, states, entries, bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn entries_of(&self, node: usize) -> Option<Range<u32>> {
        self.entries.get(&(node as u32)).cloned()
    }

    pub fn states(&self, measure: Measure) -> Option<&States> {
        Some(&self.states[self.definition.measures.iter().position(|kept| *kept == measure)?])
    }
}
