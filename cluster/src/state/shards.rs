//! Which node runs each named query, and how far each has come.
//!
//! A node's queries are its shard. A query over a region belongs to the territory that has the region's centre, and all
//! others to one node, the owner. Positions are kept for territories and not for queries, so a territory moves in one
//! small step, however many queries it has. A move renews the leases of both nodes. That fences off their engines, and
//! the new ones go on with each query from its position.

#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use stardb_continuous::{Assignment, Position, ProgressRecord};
use stardb_storage::space::{CellKey, CellRanges, point_key};
use stardb_storage::{CommitNumber, ObjectId, QueryArea, QueryDefinition};

use crate::placement::{Keys, NodeId};

/// A node's right to run its shard. Each new start of the shard is a term, and fences off the ones before.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub node: NodeId,
    pub term: u64,
}

/// A query, with the stream and the cell of its region's centre.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Anchored {
    pub id: ObjectId,
    pub anchor: Option<(ObjectId, CellKey)>,
}

pub(crate) fn centre_of(area: &QueryArea) -> CellKey {
    let bounds = area.bounds.on_globe();
    point_key(bounds.west.midpoint(bounds.east), bounds.south.midpoint(bounds.north))
}

impl From<&QueryDefinition> for Anchored {
    fn from(query: &QueryDefinition) -> Self {
        Self { id: query.id, anchor: query.home().map(|area| (area.stream, centre_of(&area))) }
    }
}

/// The node that runs some queries, and how far they have come.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Cursor {
    node: NodeId,
    position: Position,
}

/// A query that is not at its territory's position.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Straggler {
    query: Anchored,
    position: Position,
    /// Whether it needs a lost cell. No node runs it then.
    is_waiting: bool,
}

/// Ranges that cover all keys, in their order, each with the node that is to run its queries.
pub(crate) type Territories = Vec<(Keys, NodeId)>;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Shards {
    /// The owner, and the position of the queries that are in no territory.
    rest: Cursor,
    /// The territories of a stream cover all keys. A stream whose queries are all with the rest has none.
    territories: BTreeMap<ObjectId, Vec<(Keys, Cursor)>>,
    stragglers: BTreeMap<ObjectId, Straggler>,
    /// The queries that stay with the rest because others read them.
    pinned: BTreeSet<ObjectId>,
    /// What has been dropped since the oldest position, each with the commit.
    dropped: BTreeMap<ObjectId, CommitNumber>,
    /// The dropped queries that are never to start again.
    abandoned: BTreeSet<ObjectId>,
    /// The lost cells that the waiting queries wait for.
    awaited: BTreeMap<ObjectId, CellRanges>,
    terms: BTreeMap<NodeId, u64>,
    last_term: u64,
}

impl Shards {
    /// One shard with all queries, at the positions of a record. `read` has those that other queries read.
    pub fn on_one_node(lease: Lease, progress: &ProgressRecord, read: impl IntoIterator<Item = ObjectId>) -> Self {
        let behind = progress.positions.iter().flat_map(|positions| &positions.behind);
        let mut shards = Self {
            rest: Cursor { node: lease.node, position: progress.furthest() },
            pinned: read.into_iter().collect(),
            terms: [(lease.node, lease.term)].into(),
            last_term: lease.term,
            ..Self::default()
        };
        for (id, position) in behind {
            shards.set_position(Anchored { id: *id, anchor: None }, *position, false);
        }
        shards
    }

    pub fn owner(&self) -> NodeId {
        self.rest.node
    }

    pub fn lease_of(&self, node: NodeId) -> Option<Lease> {
        self.terms.get(&node).map(|term| Lease { node, term: *term })
    }

    pub fn is_current(&self, lease: Lease) -> bool {
        self.lease_of(lease.node) == Some(lease)
    }

    pub fn leases(&self) -> impl Iterator<Item = Lease> {
        self.terms.iter().map(|(node, term)| Lease { node: *node, term: *term })
    }

    pub fn last_term(&self) -> u64 {
        self.last_term
    }

    /// The streams that have territories.
    pub fn spread_streams(&self) -> impl Iterator<Item = ObjectId> {
        self.territories.keys().copied()
    }

    /// The node whose territory has a cell.
    pub fn node_at(&self, stream: ObjectId, key: CellKey) -> NodeId {
        self.cursor_at(stream, key).node
    }

    fn cursor_at(&self, stream: ObjectId, key: CellKey) -> Cursor {
        let of =
            |territories: &Vec<(Keys, Cursor)>| territories[territories.partition_point(|(keys, _)| keys.end <= key)].1;
        self.territories.get(&stream).map_or(self.rest, of)
    }

    fn cursor_of(&self, query: Anchored) -> Cursor {
        let anchor = query.anchor.filter(|_| !self.pinned.contains(&query.id));
        let cursor = anchor.map_or(self.rest, |(stream, key)| self.cursor_at(stream, key));
        self.stragglers.get(&query.id).map_or(cursor, |straggler| Cursor { position: straggler.position, ..cursor })
    }

    /// The node that runs a query, unless the query waits.
    pub fn node_of(&self, query: Anchored) -> Option<NodeId> {
        let is_waiting = self.stragglers.get(&query.id).is_some_and(|straggler| straggler.is_waiting);
        (!is_waiting && !self.abandoned.contains(&query.id)).then(|| self.cursor_of(query).node)
    }

    pub fn position_of(&self, query: Anchored) -> Position {
        self.cursor_of(query).position
    }

    /// The queries that wait for a lost cell, and how far they have come.
    pub fn waiting(&self) -> impl Iterator<Item = (ObjectId, Position)> {
        let waiting = self.stragglers.values().filter(|straggler| straggler.is_waiting);
        waiting.map(|straggler| (straggler.query.id, straggler.position))
    }

    pub fn awaited(&self) -> &BTreeMap<ObjectId, CellRanges> {
        &self.awaited
    }

    fn cursors(&self) -> impl Iterator<Item = Cursor> {
        self.territories.values().flatten().map(|(_, cursor)| *cursor).chain([self.rest])
    }

    fn cursors_mut(&mut self) -> impl Iterator<Item = &mut Cursor> {
        self.territories.values_mut().flatten().map(|(_, cursor)| cursor).chain([&mut self.rest])
    }

    /// The positions of all queries, those that wait too. Some come more than once.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        let stragglers = self.stragglers.values().map(|straggler| straggler.position);
        self.cursors().map(|cursor| cursor.position).chain(stragglers)
    }

    /// The positions of a shard's queries. Some come more than once.
    pub fn positions_on(&self, node: NodeId) -> impl Iterator<Item = Position> {
        let running = self.stragglers.values().filter(|straggler| !straggler.is_waiting);
        let cursors = self.cursors().chain(running.map(|straggler| self.cursor_of(straggler.query)));
        cursors.filter(move |cursor| cursor.node == node).map(|cursor| cursor.position)
    }

    /// Every query has come this far.
    pub fn oldest(&self) -> Position {
        self.positions().fold(self.rest.position, Position::min)
    }

    /// Every query of a shard has come this far.
    pub fn oldest_on(&self, node: NodeId) -> Option<Position> {
        self.positions_on(node).min()
    }

    pub fn furthest(&self) -> Position {
        self.positions().fold(self.rest.position, Position::max)
    }

    fn set_position(&mut self, query: Anchored, position: Position, is_waiting: bool) {
        self.stragglers.insert(query.id, Straggler { query, position, is_waiting });
    }

    /// Moves a shard on to the positions of a record from its present lease. `find` looks a query up in the commit
    /// `latest`. Returns false if the shard is ahead of the record, because all its queries have been dropped.
    pub fn advance(
        &mut self,
        node: NodeId,
        record: &ProgressRecord,
        latest: CommitNumber,
        find: impl Fn(ObjectId) -> Option<Anchored>,
    ) -> bool {
        if self.oldest_on(node).is_none_or(|oldest| record.furthest().commit < oldest.commit) {
            return false;
        }
        let own = self.stragglers.values().filter(|straggler| self.node_of(straggler.query) == Some(node));
        for id in Vec::from_iter(own.map(|straggler| straggler.query.id)) {
            self.stragglers.remove(&id);
        }
        self.cursors_mut().filter(|cursor| cursor.node == node).for_each(|cursor| cursor.position = record.furthest());
        for (id, position) in record.positions.iter().flat_map(|positions| &positions.behind) {
            match find(*id) {
                Some(query) => self.set_position(query, *position, false),
                None if self.abandoned.contains(id) => {}
                None => {
                    self.dropped.entry(*id).or_insert(latest);
                    self.abandon_dropped();
                }
            }
        }
        self.tidy();
        true
    }

    /// Moves all shards on to a commit at which there is no query.
    pub fn skip_to(&mut self, position: Position) {
        self.cursors_mut().for_each(|cursor| cursor.position = position);
        self.stragglers.clear();
        self.awaited.clear();
        self.tidy();
    }

    /// Joins the territories that are alike, and forgets the dropped queries that no shard can come across any more.
    fn tidy(&mut self) {
        self.territories.retain(|_, territories| {
            territories.dedup_by(|(later, next), (keys, cursor)| {
                if next == cursor {
                    keys.end = later.end;
                }
                next == cursor
            });
            territories.iter().any(|(_, cursor)| *cursor != self.rest)
        });
        let oldest = self.oldest().commit;
        for (id, _) in self.dropped.extract_if(.., |_, dropped| *dropped <= oldest) {
            self.pinned.remove(&id);
            self.abandoned.remove(&id);
        }
    }

    /// Has some nodes start their shards anew. A node that has nothing left to run loses its lease.
    pub fn renew(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        for node in BTreeSet::from_iter(nodes) {
            if self.cursors().any(|cursor| cursor.node == node) {
                self.last_term += 1;
                self.terms.insert(node, self.last_term);
            } else {
                self.terms.remove(&node);
            }
        }
    }

    /// Adds one node's shard to another's.
    pub fn hand_over(&mut self, from: NodeId, to: NodeId) {
        self.cursors_mut().filter(|cursor| cursor.node == from).for_each(|cursor| cursor.node = to);
        self.tidy();
        self.renew([from, to]);
    }

    /// Gives a stream other territories. Each cell keeps its position.
    pub fn set_territories(&mut self, stream: ObjectId, wanted: &[(Keys, NodeId)]) {
        let before = self.territories.remove(&stream).unwrap_or_else(|| vec![(0..CellRanges::END, self.rest)]);
        let mut territories = Vec::new();
        let mut changed = BTreeSet::new();
        for (keys, node) in wanted {
            for (old_keys, cursor) in before.iter().filter(|(old, _)| old.start < keys.end && keys.start < old.end) {
                let common = keys.start.max(old_keys.start)..keys.end.min(old_keys.end);
                territories.push((common, Cursor { node: *node, ..*cursor }));
                if *node != cursor.node {
                    changed.extend([*node, cursor.node]);
                }
            }
        }
        self.territories.insert(stream, territories);
        self.tidy();
        self.renew(changed);
    }

    /// Brings a query that a new one reads to the owner, where that one will run.
    pub fn pin(&mut self, query: Anchored) {
        if self.node_of(query).is_none() {
            self.end_waiting();
        }
        let cursor = self.cursor_of(query);
        self.pinned.insert(query.id);
        if cursor.position != self.rest.position {
            self.set_position(query, cursor.position, false);
        }
        if cursor.node != self.owner() {
            self.renew([cursor.node, self.owner()]);
        }
    }

    pub fn is_pinned(&self, id: ObjectId) -> bool {
        self.pinned.contains(&id)
    }

    pub fn note_dropped(&mut self, id: ObjectId, commit: CommitNumber) {
        self.dropped.insert(id, commit);
        if self.stragglers.get(&id).is_some_and(|straggler| straggler.is_waiting) {
            self.abandon(id);
        }
    }

    /// Gives up all dropped queries, so that none is left that reads one which is given up.
    fn abandon_dropped(&mut self) {
        Vec::from_iter(self.dropped.keys().copied()).into_iter().for_each(|id| self.abandon(id));
    }

    fn abandon(&mut self, id: ObjectId) {
        self.stragglers.remove(&id);
        self.abandoned.insert(id);
    }

    /// Starts a shard anew without those of its queries that are to wait for some lost cells. Dropped queries may need
    /// those cells too, and are given up.
    pub fn restart(&mut self, node: NodeId, waiting: &[Anchored], lost: BTreeMap<ObjectId, CellRanges>) {
        for query in waiting {
            self.set_position(*query, self.position_of(*query), true);
        }
        if !lost.is_empty() {
            self.abandon_dropped();
        }
        if !waiting.is_empty() {
            self.awaited.extend(lost);
        }
        self.renew([node]);
    }

    /// Gives the waiting queries back to their shards.
    pub fn end_waiting(&mut self) {
        let waiting = self.stragglers.values_mut().filter(|straggler| straggler.is_waiting);
        let queries = Vec::from_iter(waiting.map(|straggler| {
            straggler.is_waiting = false;
            straggler.query
        }));
        self.awaited.clear();
        self.renew(Vec::from_iter(queries.into_iter().map(|query| self.cursor_of(query).node)));
    }
}

/// One node's shard, as it was when its lease began. The same queries are in it for as long as the lease lasts.
pub(crate) struct Shard {
    pub node: NodeId,
    pub shards: Shards,
}

impl Shard {
    fn start_of(&self, query: Anchored) -> Option<Position> {
        (self.shards.node_of(query) == Some(self.node)).then(|| self.shards.position_of(query))
    }
}

impl Assignment for Shard {
    fn position_of(&self, query: &QueryDefinition) -> Option<Position> {
        self.start_of(query.into())
    }

    fn positions(&self) -> BTreeSet<Position> {
        self.shards.positions_on(self.node).collect()
    }
}
