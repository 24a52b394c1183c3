//! Saves the synopses that sum up a stream's whole past, so that a restart reads only the rows that
//! have come since. Any other synopsis is loaded from its window or from the nodes below it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use stardb_storage::{CommitNumber, Micros, Stream};

use super::{Graph, NodeBody};
use crate::delta::RowErrors;

/// A point in a stream's history.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct StreamPosition {
    pub commit: CommitNumber,
    pub time: Micros,
}

#[derive(Serialize, Deserialize)]
enum Synopsis {
    Operator(RowErrors, Vec<u8>),
    Store { columns: Vec<usize>, largest: usize, rows: Vec<u8> },
}

pub(super) struct SavedStore<'a> {
    pub since: StreamPosition,
    pub columns: &'a [usize],
    pub largest: usize,
    pub rows: &'a [u8],
}

/// Synopses by the names of their nodes.
#[derive(Default)]
pub(crate) struct SavedSynopses(HashMap<u64, (StreamPosition, Synopsis)>);

impl SavedSynopses {
    /// Leaves out synopses that cannot be decoded, or that are newer than the point that the queries start from.
    pub fn new(saved: HashMap<u128, Vec<u8>>, commit: CommitNumber, time: Micros) -> Self {
        let read =
            saved.into_iter().filter_map(|(name, bytes)| Some((name as u64, bincode::deserialize(&bytes).ok()?)));
        Self(
            read.filter(|(_, (since, _)): &(_, (StreamPosition, _))| since.commit <= commit && since.time <= time)
                .collect(),
        )
    }

    fn get(&self, name: u64, stream: &Stream) -> Option<&(StreamPosition, Synopsis)> {
        self.0.get(&name).filter(|(since, _)| stream.rewritten <= since.commit)
    }

    pub(super) fn operator(&self, name: u64, stream: &Stream) -> Option<(StreamPosition, RowErrors, &[u8])> {
        let (since, Synopsis::Operator(errors, state)) = self.get(name, stream)? else { return None };
        Some((*since, errors.clone(), state))
    }

    pub(super) fn store(&self, name: u64, stream: &Stream) -> Option<SavedStore<'_>> {
        let (since, Synopsis::Store { columns, largest, rows }) = self.get(name, stream)? else { return None };
        Some(SavedStore { since: *since, columns, largest: *largest, rows })
    }
}

impl Graph {
    pub fn save(&self) -> impl Iterator<Item = (u128, Vec<u8>)> {
        let since = StreamPosition { commit: self.snapshot.commit, time: self.time };
        self.nodes.values().filter(|node| !node.has_failed).filter_map(move |node| {
            let synopsis = match &node.body {
                NodeBody::Store(store) => {
                    let definition = &self.stream(store.source.stream).ok()?.definition;
                    let columns =
                        store.source.attributes.iter().map(|attribute| attribute.column(definition)).collect();
                    Synopsis::Store { columns, largest: store.window.largest(), rows: store.window.save()? }
                }
                NodeBody::Operator(operator)
                    if node.append_only_stream.is_some()
                        && (operator.can_fail() || !operator.stored_inputs().is_empty()) =>
                {
                    Synopsis::Operator(node.errors.clone(), operator.save()?)
                }
                _ => return None,
            };
            Some((node.saved_name.into(), bincode::serialize(&(since, synopsis)).ok()?))
        })
    }
}
