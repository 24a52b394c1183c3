//! Applies commands to one node's copy of the state and to its database.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_bytes::Bytes;
use stardb_continuous::ProgressRecord;
use stardb_storage::space::CellRanges;
use stardb_storage::{Change, Commit, CommitNumber, Database, EncodedSteps, MAX_NODES, Micros, ObjectId, PieceId};
use stardb_types::{Cause, Code, Error, Result};
use tokio::sync::oneshot;

use super::history::PlacementHistory;
use super::{
    ClusterState, Command, Health, LastCommits, Lease, NodeEntry, Proposal, ProposalId, ProposalOutcome, Shards, Write,
    is_read,
};
use crate::clients::{Clients, dropped_users};
use crate::placement::{LeafAssignment, Load, NodeId, Placement, partition};
use stardb_storage::KeySummary;

/// The merged progress record is compacted when this much has been added to it.
const COMPACT_BYTES: usize = 4 << 20;

/// One node's state machine.
pub(crate) struct ReplicatedState {
    pub id: NodeId,
    pub state: ClusterState,
    pub history: PlacementHistory,
    /// Who waits for each of this node's pending proposals, by its number. All are of the present generation.
    pub waiters: HashMap<u64, oneshot::Sender<ProposalOutcome>>,
    /// How much has been added to the merged progress record since it was compacted.
    pub uncompacted_bytes: usize,
    /// The commit of this node's last checkpoint.
    saved: CommitNumber,
    /// Whether this node lacks rows that the cluster expects it to have, as when it has started from an old copy of its
    /// directory.
    pub lacks_rows: bool,
    /// The commit of the latest [`Command::Barrier`].
    pub barrier: Option<CommitNumber>,
    database: Arc<Database>,
    clients: Arc<dyn Clients>,
}

impl ReplicatedState {
    pub fn new(id: NodeId, state: ClusterState, database: Arc<Database>, clients: Arc<dyn Clients>) -> Self {
        let history = PlacementHistory::starting(&database, state.placements.clone());
        let saved = history.latest.number;
        let waiters = HashMap::new();
        Self {
            id,
            state,
            history,
            waiters,
            uncompacted_bytes: 0,
            saved,
            lacks_rows: false,
            barrier: None,
            database,
            clients,
        }
    }

    /// Decodes the serialized result of [`Self::for_checkpoint`].
    pub fn decode(mut bytes: &[u8], database: Arc<Database>, clients: Arc<dyn Clients>) -> Result<Self> {
        let (id, mut state): (NodeId, ClusterState) = bincode::deserialize_from(&mut bytes)?;
        let lease: Lease;
        (lease, state.progress) = bincode::deserialize_from(&mut bytes)?;
        let mut lacks_rows = false;
        if bytes.is_empty() {
            let snapshot = database.snapshot();
            let read = snapshot.queries().map(|query| query.id).filter(|id| is_read(*id, &snapshot));
            state.shards = Shards::on_one_node(lease, &state.progress, read);
        } else {
            (state.shards, state.last_commits, lacks_rows) = bincode::deserialize(bytes)?;
        }
        Ok(Self { lacks_rows, ..Self::new(id, state, database, clients) })
    }

    /// What a checkpoint of the present commit is to hold.
    pub fn for_checkpoint(&mut self) -> impl serde::Serialize + use<> {
        self.compact();
        self.saved = self.last_commit();
        let mut state = self.state.clone();
        let lease = state.shards.lease_of(state.shards.owner()).unwrap_or_default();
        let progress = std::mem::take(&mut state.progress);
        let later_fields =
            (std::mem::take(&mut state.shards), std::mem::take(&mut state.last_commits), self.lacks_rows);
        (self.id, state, lease, progress, later_fields)
    }

    /// Encodes a state and the image of its catalog and tables, for [`Self::restore`].
    pub fn image(state: &ClusterState, catalog: &[u8]) -> Result<Vec<u8>> {
        Ok(bincode::serialize(&(state, &state.progress, &state.shards, &state.last_commits, Bytes::new(catalog)))?)
    }

    /// Notes that this node lacks rows, if it has had a later checkpoint than it has now or misses some pieces.
    fn check_rows<'a>(&mut self, mut pieces: impl Iterator<Item = &'a PieceId>) {
        let had_more =
            self.state.last_commits.checkpointed.get(&self.id).is_some_and(|reported| *reported > self.saved);
        if !self.lacks_rows && (had_more || pieces.any(|piece| !self.database.has_staged(piece))) {
            tracing::warn!(
                "this node lacks rows that it had, so its directory is an old copy; it will fetch its cells anew"
            );
            self.lacks_rows = true;
        }
    }

    pub fn last_commit(&self) -> CommitNumber {
        self.history.latest.number
    }

    pub fn generation(&self) -> u64 {
        self.state.nodes.get(&self.id).map_or(u64::MAX, |entry| entry.generation)
    }

    /// Skips ahead to an image of the state, the catalog and the tables. The node keeps the rows that it has, unless it
    /// is new to the cluster.
    pub fn restore(&mut self, image: &[u8], is_new: bool) -> Result<()> {
        let (mut state, progress, shards, last_commits, catalog): (
            ClusterState,
            ProgressRecord,
            Shards,
            LastCommits,
            &[u8],
        ) = bincode::deserialize(image)?;
        state.progress = progress;
        state.shards = shards;
        state.last_commits = last_commits.clone();
        self.state.last_commits = last_commits;
        let unsaved = state.nodes.get(&self.id).map_or(&[][..], |entry| &entry.unsaved_pieces);
        let before = self.last_commit();
        self.check_rows(unsaved.iter().filter(|(commit, _)| *commit > before).map(|(_, piece)| piece));
        let still_has =
            |stream, commit| !is_new && state.placements.get(&stream).is_some_and(|map| map.emptied_at <= commit);
        self.database.restore(catalog, unsaved, still_has)?;
        self.history = PlacementHistory::starting(&self.database, state.placements.clone());
        self.state = state;
        self.waiters.clear();
        self.clients.cut_off_listeners();
        self.clients.revoke_all_but(&self.database.snapshot());
        self.database.discard(|piece| is_new || self.is_void(piece));
        Ok(())
    }

    pub fn is_void(&self, piece: &PieceId) -> bool {
        let entry = self.state.nodes.get(&piece.node);
        entry.map_or(self.state.has_left(piece.node), |entry| piece.generation < entry.generation)
    }

    /// Applies a committed proposal. An error is a local failure, not the proposal's outcome, and stops this node.
    pub fn apply(&mut self, Proposal { id: proposal_id, time, command }: &Proposal) -> Result<()> {
        let generation = self.generation();
        let is_current =
            self.state.nodes.get(&proposal_id.node).is_some_and(|entry| entry.generation == proposal_id.generation);
        let outcome = if is_current {
            self.run(*proposal_id, self.database.clock().after(self.state.shards.furthest().time, *time), command)?
        } else {
            ProposalOutcome::Void
        };
        if proposal_id.node == self.id
            && is_current
            && let Some(waiter) = self.waiters.remove(&proposal_id.number)
        {
            _ = waiter.send(outcome);
        }
        if self.generation() != generation {
            self.waiters.drain().for_each(|(_, waiter)| _ = waiter.send(ProposalOutcome::Void));
        }
        Ok(())
    }

    fn run(&mut self, proposal_id: ProposalId, time: Micros, command: &Command) -> Result<ProposalOutcome> {
        let state = &mut self.state;
        match command {
            Command::Commit(write) => return self.write(proposal_id, time, write),
            Command::CommitKeyed(write, keys) => return self.write_keyed(proposal_id, time, write, keys),
            Command::Tick => self.tick(time, false)?,
            Command::Fence { has_restarted } => {
                if *has_restarted {
                    state.nodes.entry(proposal_id.node).and_modify(|entry| entry.channels.clear());
                    state.shards.renew([proposal_id.node]);
                }
                self.fence(proposal_id.node);
            }
            Command::Publish { lease, .. } | Command::Restart(lease) | Command::HandOver(lease, _)
                if !state.shards.is_current(*lease) =>
            {
                return Ok(ProposalOutcome::Stale);
            }
            Command::Publish { lease, progress, messages } => {
                state.add_progress(lease.node, progress, &self.database.snapshot());
                self.uncompacted_bytes +=
                    command.bytes() + progress.entries.values().map(|entry| entry.state_bytes()).sum::<usize>();
                if self.uncompacted_bytes > COMPACT_BYTES {
                    self.compact();
                }
                messages.iter().for_each(|(channel, message)| self.clients.send_message(channel, message));
            }
            Command::Restart(lease) => state.restart_shard(lease.node, &self.database.snapshot()),
            Command::SetOwner(node) | Command::HandOver(_, node) if !state.nodes.contains_key(node) => {
                return Ok(ProposalOutcome::Stale);
            }
            Command::SetOwner(node) => state.shards.hand_over(state.shards.owner(), *node),
            Command::HandOver(lease, node) => state.shards.hand_over(lease.node, *node),
            Command::SetTerritories(streams) => {
                for (stream, territories) in streams {
                    if territories.iter().all(|(_, node)| state.nodes.contains_key(node)) {
                        state.shards.set_territories(*stream, territories);
                    }
                }
            }
            Command::Barrier => {
                self.tick(time, false)?;
                self.barrier = Some(self.last_commit());
            }
            Command::SetChannels { added, removed } => {
                if let Some(entry) = state.nodes.get_mut(&proposal_id.node) {
                    entry.channels.extend(added.iter().cloned());
                    for channel in removed {
                        entry.channels.remove(channel);
                    }
                }
            }
            Command::SetLayout(stream, layout) => return self.set_layouts(&[(*stream, layout.clone())], time),
            Command::SetLayouts(layouts) => return self.set_layouts(layouts, time),
            Command::Copied(stream, cells, since) => {
                self.finish_copies(proposal_id.node, &[(*stream, cells.clone(), *since)], time)?
            }
            Command::CopiedAll(copies) => self.finish_copies(proposal_id.node, copies, time)?,
            Command::Checkpointed(commit) => {
                state
                    .nodes
                    .entry(proposal_id.node)
                    .and_modify(|entry| entry.unsaved_pieces.retain(|(committed, _)| committed > commit));
                state.last_commits.checkpointed.insert(proposal_id.node, *commit);
                self.check_rows(std::iter::empty());
            }
            Command::SetHealth(nodes) => {
                for (node, is_up) in nodes {
                    let health = if *is_up { Health::Up } else { Health::Down };
                    self.state.nodes.entry(*node).and_modify(|entry| entry.health = health);
                    if !is_up {
                        self.fence(*node);
                    }
                }
                self.tick(time, true)?;
            }
            Command::Admit(address) => return Ok(self.admit(address)),
            Command::Leave(node) => {
                return Ok(self.leave(*node).map_or_else(ProposalOutcome::Refused, |()| ProposalOutcome::Done));
            }
            Command::Remove(node) if state.has_cells(*node) || state.shards.lease_of(*node).is_some() => {
                return Ok(ProposalOutcome::Stale);
            }
            Command::Remove(node) => {
                state.nodes.remove(node);
                state.last_commits.checkpointed.remove(node);
            }
            Command::RowsLost => return self.take_cells_from(proposal_id.node, time),
        }
        Ok(ProposalOutcome::Done)
    }

    /// Takes those of some layouts that still fit their streams and the members.
    fn set_layouts(&mut self, layouts: &[(ObjectId, LeafAssignment)], time: Micros) -> Result<ProposalOutcome> {
        let mut is_reshaped = false;
        for (stream, layout) in layouts {
            let are_members =
                layout.iter().flat_map(|(_, nodes)| nodes).all(|node| self.state.nodes.contains_key(node));
            is_reshaped |=
                are_members && self.placement(*stream).is_some_and(|placement| placement.reshape(layout.clone()));
        }
        if is_reshaped { self.tick(time, true).map(|()| ProposalOutcome::Done) } else { Ok(ProposalOutcome::Stale) }
    }

    fn finish_copies(
        &mut self,
        node: NodeId,
        copies: &[(ObjectId, CellRanges, CommitNumber)],
        time: Micros,
    ) -> Result<()> {
        for (stream, cells, since) in copies {
            if let Some(placement) = self.placement(*stream) {
                placement.finish_copy(node, cells, *since);
            }
        }
        self.tick(time, true)
    }

    /// Takes a node's cells from it, unless it has the only copy of some.
    fn take_cells_from(&mut self, node: NodeId, time: Micros) -> Result<ProposalOutcome> {
        let mut placements = self.state.placements.iter();
        let sole = placements.find(|(_, map)| map.has_rows && map.leaves.iter().any(|leaf| leaf.holders == [node]));
        if let Some(stream) = sole.and_then(|(id, _)| self.database.snapshot().stream(*id).cloned()) {
            return Ok(ProposalOutcome::Refused(
                Code::DataCorrupted
                    .error(format_args!(
                        "its directory is older than it was, and no other node has some rows of stream \"{}\". \
                 Start it on its newest directory, or truncate or drop the stream first",
                        stream.definition.name
                    ))
                    .caused_by(Cause::RowsLost),
            ));
        }
        for placement in Arc::make_mut(&mut self.state.placements).values_mut() {
            Arc::make_mut(placement).remove_copies_on(node);
        }
        self.state.last_commits.checkpointed.remove(&node);
        self.tick(time, true)?;
        if node == self.id {
            // The maps of the earlier commits say that this node has rows which it lacks.
            self.history = PlacementHistory::starting(&self.database, self.state.placements.clone());
            self.lacks_rows = false;
        }
        Ok(ProposalOutcome::Done)
    }

    /// The most bytes that are kept of all queries' messages, and again of the commits that they have yet to take in.
    pub fn backlog_limit(&self) -> usize {
        self.database.memory_limit() / 8
    }

    pub fn compact(&mut self) {
        // A query has progress only if it exists at its own position.
        let first = self.history.first().number;
        let commits: BTreeSet<_> = self.state.shards.positions().map(|position| position.commit.max(first)).collect();
        let snapshot_at = |commit| self.history.snapshot(commit).unwrap_or_else(|| self.database.snapshot());
        let snapshots: Vec<_> = commits.into_iter().rev().map(snapshot_at).collect();
        self.state.progress.compact(&snapshots, self.backlog_limit());
        self.uncompacted_bytes = 0;
    }

    fn fence(&mut self, node: NodeId) {
        self.state.nodes.entry(node).and_modify(|entry| entry.generation += 1);
        self.database.discard(|piece| self.is_void(piece));
    }

    fn placement(&mut self, stream: ObjectId) -> Option<&mut Placement> {
        Arc::make_mut(&mut self.state.placements).get_mut(&stream).map(Arc::make_mut)
    }

    /// Every change of a partition map is a commit, so that a snapshot's number says which cells are whole in it.
    fn tick(&mut self, time: Micros, moves_cells: bool) -> Result<()> {
        let commit = self.database.apply(time, &EncodedSteps::default(), &[])??;
        self.record(commit, None, moves_cells);
        Ok(())
    }

    fn record(&mut self, commit: Commit, write: Option<&Write>, moves_cells: bool) {
        let ClusterState { placements, nodes, .. } = &mut self.state;
        let is_up = |node| nodes.get(&node).is_some_and(|entry| entry.health == Health::Up);
        if moves_cells {
            // The history shares the maps that stay as they are.
            let all = Arc::make_mut(placements).values_mut().filter(|placement| placement.can_advance(&is_up));
            all.for_each(|placement| Arc::make_mut(placement).advance_moves(commit.snapshot.commit, &is_up));
        }
        self.history.push(commit.snapshot.commit, placements.clone(), write);
        self.state.follow_queries(&commit);
    }

    fn write_keyed(
        &mut self,
        id: ProposalId,
        time: Micros,
        write: &Write,
        keys: &[KeySummary],
    ) -> Result<ProposalOutcome> {
        let may_repeat = |keys: &&KeySummary| match self.state.last_commits.keys.get(&keys.stream) {
            Some(recent) => recent.may_repeat(keys, self.state.founding_commit),
            None => keys.checked < self.state.founding_commit,
        };
        let snapshot = self.database.snapshot();
        if let Some(stream) = keys.iter().filter(may_repeat).find_map(|keys| snapshot.stream(keys.stream)) {
            self.database.discard(|piece| *piece == id.piece(piece.round));
            return Ok(ProposalOutcome::Refused(
                stardb_storage::Error::Overtaken(stream.definition.name.clone()).into(),
            ));
        }
        let outcome = self.write(id, time, write)?;
        let commit = self.last_commit();
        for keys in keys.iter().filter(|_| matches!(outcome, ProposalOutcome::Done)) {
            self.state.last_commits.keys.entry(keys.stream).or_default().add(commit, time, keys.clone());
        }
        Ok(outcome)
    }

    fn write(&mut self, proposal_id: ProposalId, time: Micros, write: &Write) -> Result<ProposalOutcome> {
        let Some(changed) = self.check_routes(write) else { return Ok(ProposalOutcome::Stale) };
        let local_pieces =
            write.pieces.iter().filter(|(node, _)| *node == self.id).map(|(_, round)| proposal_id.piece(*round));
        let local_pieces: Vec<_> = local_pieces.collect();
        self.check_rows(local_pieces.iter());
        let applied = self.database.apply(time, &write.steps, &local_pieces)?;
        self.database.discard(|piece| *piece == proposal_id.piece(piece.round));
        let commit = match applied {
            Ok(commit) => commit,
            Err(conflict) => return Ok(ProposalOutcome::Refused(conflict.into())),
        };
        let number = commit.snapshot.commit;
        let mut moves_cells = !changed.is_empty();
        for (stream, placement) in changed {
            Arc::make_mut(&mut self.state.placements).insert(stream, Arc::new(placement));
        }
        for change in commit.changes() {
            let stream = match change {
                Change::CreateStream(definition) => definition.id,
                Change::Truncate { id, .. } | Change::Drop { id, .. } => *id,
                // If nobody has written beside the TRUNCATE, the stream needs none of its cells any more.
                Change::CutOff { id, rows, .. }
                    if rows.is_of_all_rows()
                        && self.state.last_commits.written.get(id).is_none_or(|last| *last <= rows.through.0) =>
                {
                    *id
                }
                _ => continue,
            };
            moves_cells |= self.reset_placement(stream, &commit, write);
        }
        self.state.last_commits.written.extend(write.routes.keys().map(|stream| (*stream, number)));
        for (node, round) in &write.pieces {
            self.state
                .nodes
                .entry(*node)
                .and_modify(|entry| entry.unsaved_pieces.push((number, proposal_id.piece(*round))));
        }
        self.clients.revoke(&dropped_users(commit.changes()));
        self.record(commit, Some(write), moves_cells);
        self.clients.notify(write.notifications.clone());
        Ok(ProposalOutcome::Done)
    }

    /// The partition maps that a transaction's rows change. `None` if the rows were not sent to the nodes that now need
    /// them.
    fn check_routes(&self, write: &Write) -> Option<Vec<(ObjectId, Placement)>> {
        let state = &self.state;
        let mut changed = Vec::new();
        for (stream, route) in &write.routes {
            let known = state.placements.get(stream);
            let first = route.layout.clone().filter(|_| known.is_none_or(|known| !known.has_rows));
            let first =
                first.map(|layout| Placement::new(layout, known.map_or(self.last_commit(), |known| known.emptied_at)));
            if first
                .iter()
                .flat_map(|first| &first.leaves)
                .flat_map(|leaf| &leaf.holders)
                .any(|node| state.has_left(*node))
            {
                return None;
            }
            // A stream that has been dropped fails the transaction's own steps.
            let Some(placement) = first.as_ref().or(known.map(Arc::as_ref)) else { continue };
            let left_out = placement.left_out(&route.touched, &route.sent, &|node| state.is_up(node))?;
            if !placement.has_rows
                || route.has_unindexed_locations && !placement.has_unindexed_locations
                || !left_out.is_empty()
            {
                let mut placement = placement.clone();
                placement.has_rows = true;
                placement.has_unindexed_locations = placement.has_unindexed_locations || route.has_unindexed_locations;
                left_out
                    .into_iter()
                    .for_each(|(leaf, node)| placement.leaves[leaf].holders.retain(|held| *held != node));
                changed.push((*stream, placement));
            }
        }
        Some(changed)
    }

    /// Creates, resets or removes the partition map of a stream that a commit has created, emptied or dropped. Returns
    /// whether `id` is or was a stream.
    fn reset_placement(&mut self, id: ObjectId, commit: &Commit, write: &Write) -> bool {
        let Some(stream) = commit.snapshot.stream(id) else {
            self.state.last_commits.written.remove(&id);
            self.state.last_commits.keys.remove(&id);
            return self.state.placements.contains_key(&id)
                && Arc::make_mut(&mut self.state.placements).remove(&id).is_some();
        };
        let workers = self.state.workers(id);
        let route = write.routes.get(&id);
        let placement = Arc::make_mut(Arc::make_mut(&mut self.state.placements).entry(id).or_insert_with(|| {
            let layout = partition(&Load::new(&Default::default(), Vec::new()), &workers, stream.definition.replicas);
            Arc::new(Placement::new(layout, commit.snapshot.commit))
        }));
        placement.emptied_at = commit.snapshot.commit;
        placement.has_rows = route.is_some();
        placement.has_unindexed_locations = route.is_some_and(|route| route.has_unindexed_locations);
        true
    }

    fn admit(&mut self, address: &str) -> ProposalOutcome {
        let nodes = &mut self.state.nodes;
        if nodes.len() as u64 >= MAX_NODES {
            return ProposalOutcome::Refused(
                Code::ProgramLimitExceeded.error(format_args!("a cluster may have {MAX_NODES} nodes")),
            );
        }
        let mut node = self.state.last_node + 1;
        while nodes.keys().any(|other| other % MAX_NODES == node % MAX_NODES) {
            node += 1;
        }
        nodes.insert(node, NodeEntry::new(address.to_owned(), Health::Joining));
        self.state.last_node = node;
        ProposalOutcome::Admitted(node)
    }

    fn leave(&mut self, node: NodeId) -> Result<()> {
        self.check_leave(node)?;
        self.state.nodes.entry(node).and_modify(|entry| entry.is_leaving = true);
        Ok(())
    }

    /// Fails if a node's leaving would lose data.
    pub fn check_leave(&self, node: NodeId) -> Result<(), Error> {
        let state = &self.state;
        let snapshot = self.database.snapshot();
        if !state.nodes.contains_key(&node) {
            return Err(Code::UndefinedObject
                .error(format_args!("node {node} does not exist"))
                .hint("See star.nodes."));
        }
        if state.nodes.iter().all(|(other, entry)| *other == node || entry.is_leaving || entry.health != Health::Up) {
            let error = Code::ObjectNotInPrerequisiteState.error(format_args!("node {node} cannot leave"));
            return Err(error.detail("No other node is up to take its data."));
        }
        match state.stranded_on(node).and_then(|stream| snapshot.stream(stream)) {
            None => Ok(()),
            Some(stream) => Err(Code::ObjectNotInPrerequisiteState
                .error(format_args!("node {node} cannot leave, because data would be lost"))
                .detail(format_args!(
                    "It is down, and no node that is up has some rows of stream \"{}\".",
                    stream.definition.name
                ))
                .hint("Start the node again, or truncate or drop the stream.")),
        }
    }
}
