//! A segment's text as term ids: each row's terms, and each term's rows.

use super::Dictionary;
use super::interner::Interner;

const SHORT_LIST: usize = 16;

/// Lists of numbers, one after another.
#[derive(Debug, Clone, PartialEq)]
pub struct IdLists {
    /// Where each list starts, and where the last one ends.
    pub(crate) offsets: Vec<u32>,
    pub(crate) ids: Vec<u32>,
}

impl Default for IdLists {
    fn default() -> Self {
        Self { offsets: vec![0], ids: Vec::new() }
    }
}

impl IdLists {
    #[inline]
    pub fn get(&self, list: usize) -> &[u32] {
        &self.ids[self.offsets[list] as usize..self.offsets[list + 1] as usize]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u32]> {
        self.offsets.windows(2).map(|ends| &self.ids[ends[0] as usize..ends[1] as usize])
    }

    /// Adds some lists, with each id replaced by the one at that position of `new_ids`.
    pub(crate) fn extend(&mut self, more: &Self, new_ids: &[u32]) {
        let start = self.ids.len() as u32;
        self.offsets.extend(more.offsets[1..].iter().map(|offset| start + offset));
        self.ids.extend(more.ids.iter().map(|id| new_ids[*id as usize]));
    }

    /// The lists in another order, which has each of them at most once.
    pub(crate) fn reordered(&self, order: &[u32]) -> Self {
        let mut offsets = Vec::with_capacity(order.len() + 1);
        let mut ids = vec![0; self.ids.len()];
        let mut end = 0;
        offsets.push(0);
        for list in order {
            let from = self.offsets[*list as usize] as usize;
            let length = self.offsets[*list as usize + 1] as usize - from;
            // A short list is copied with what follows it, which takes no branch on its length.
            match self.ids[from..].first_chunk::<SHORT_LIST>().zip(ids[end..].first_chunk_mut()) {
                Some((list, place)) if length <= SHORT_LIST => *place = *list,
                _ => ids[end..end + length].copy_from_slice(&self.ids[from..from + length]),
            }
            end += length;
            offsets.push(end as u32);
        }
        ids.truncate(end);
        Self { offsets, ids }
    }

    /// For each of `distinct` ids, the lists that have it, each given as its distance from the one before.
    pub(crate) fn inverted_as_gaps(&self, distinct: usize) -> Self {
        let mut offsets = vec![0; distinct + 1];
        self.ids.iter().for_each(|id| offsets[*id as usize + 1] += 1);
        for id in 0..distinct {
            offsets[id + 1] += offsets[id];
        }
        let mut cursors: Vec<(u32, u32)> = offsets.iter().map(|start| (*start, 0)).collect();
        let mut gaps = vec![0; self.ids.len()];
        for (list, ids) in (0..).zip(self.iter()) {
            for id in ids {
                let (next, last_list) = &mut cursors[*id as usize];
                gaps[*next as usize] = list - std::mem::replace(last_list, list);
                *next += 1;
            }
        }
        Self { offsets, ids: gaps }
    }
}

/// The distinct terms of some rows, in the order of their first appearance in each.
pub(crate) struct TermLists {
    pub dictionary: Dictionary,
    pub lists: IdLists,
}

impl TermLists {
    /// Puts the lists of several dictionaries one after another, with only the terms that they use.
    pub fn concatenated(parts: &[(&Dictionary, IdLists)]) -> Self {
        let distinct = parts.iter().map(|(dictionary, lists)| dictionary.len().min(lists.ids.len()));
        let mut interner = Interner::with_capacity(distinct.max().unwrap_or(0));
        let mut all = IdLists::default();
        all.ids.reserve(parts.iter().map(|(_, lists)| lists.ids.len()).sum());
        for (dictionary, lists) in parts {
            let mut new_ids = vec![u32::MAX; dictionary.len()];
            for id in &lists.ids {
                let new_id = &mut new_ids[*id as usize];
                if *new_id == u32::MAX {
                    *new_id = interner.intern(dictionary.get(*id));
                }
            }
            all.extend(lists, &new_ids);
        }
        Self { dictionary: interner.into_dictionary(), lists: all }
    }
}
