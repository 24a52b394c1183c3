//! How a cluster grows and shrinks. Any member can admit an empty node, and a lone node that admits one founds a
//! cluster.
//!
//! The newcomer is added to the agreed state through Raft, and is then sent an image of the catalog and the tables. Its
//! cells follow when the monitor gives it some.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stardb_functions::blocking;
use stardb_storage::{Micros, RecordLog};
use stardb_types::{Code, Error, Result, bail};
use tokio::time::{Instant, sleep, timeout};

use super::{FIRST_NODE, Node};
use crate::member::Member;
use crate::membership::MAX_VOTERS;
use crate::placement::{Load, NodeId, Placement, partition};
use crate::raft::{CLUSTER_TIMEOUT, RETRY_DELAY, StateMachine};
use crate::rpc::{Envelope, Handler, Request};
use crate::state::{
    ClusterState, Command, Health, Lease, NodeEntry, ProposalOutcome, ReplicatedState, Shards, is_read,
};

/// How long a node keeps asking to join, and how long it is given to catch up.
const JOIN_TIME: Duration = Duration::from_secs(60);

/// Asks a node to admit the one at an address.
#[derive(Serialize, Deserialize)]
pub(crate) struct JoinRequest(String);

impl Request for JoinRequest {
    const NAME: &str = "join";
    type Reply = ();
}

/// Asks a node whether it could join a cluster. The reply is the address that the others are to dial.
#[derive(Serialize, Deserialize)]
pub(crate) struct ProbeRequest {
    instance: u64,
    /// The cluster's time, if its clock is a manual one.
    manual_clock: Option<Micros>,
}

impl Request for ProbeRequest {
    const NAME: &str = "probe";
    type Reply = String;
}

/// Gives a new member its id, and an image of the cluster's state.
#[derive(Serialize, Deserialize)]
pub(crate) struct AdoptRequest {
    id: NodeId,
    image: ByteBuf,
}

impl Request for AdoptRequest {
    const NAME: &str = "adopt";
    type Reply = ();
}

fn refused(reason: &str) -> Error {
    Code::ObjectNotInPrerequisiteState.error(format_args!("the node cannot join, because {reason}"))
}

impl Node {
    /// Asks the node at an address to admit this one, unless this one is in a cluster already.
    pub async fn join(&self, address: &str) -> Result<()> {
        if self.member().is_some() {
            return Ok(());
        }
        let advertised = self.own_address()?.to_owned();
        let deadline = Instant::now() + JOIN_TIME;
        self.check_can_join(None)?;
        self.peers.resolve(address).await?;
        loop {
            let request = JoinRequest(advertised.clone());
            let joined = timeout(2 * JOIN_TIME, self.peers.call(address, Envelope::default(), &request)).await;
            match joined.unwrap_or_else(|_| Err(Error::unavailable(format_args!("{address} does not answer")))) {
                Err(_) if self.member().is_some_and(|member| !member.consensus.has_left()) => return Ok(()),
                Err(error) if error.is_unavailable() && Instant::now() < deadline => {
                    tracing::warn!(%error, "cannot join yet");
                    sleep(20 * RETRY_DELAY).await;
                }
                outcome => return outcome,
            }
        }
    }

    fn own_address(&self) -> Result<&str> {
        self.address.as_deref().ok_or_else(|| {
            Code::ObjectNotInPrerequisiteState.error("this node has no port for peers").hint("Start it with --peer.")
        })
    }

    /// `manual_clock` is the cluster's, if that is known.
    fn check_can_join(&self, manual_clock: Option<Option<Micros>>) -> Result<()> {
        let snapshot = self.database.snapshot();
        let clock = self.database.clock();
        let is_empty = snapshot.relations().next().is_none()
            && snapshot.regions().next().is_none()
            && snapshot.users().is_empty()
            && snapshot.models().is_empty();
        match (self.member(), manual_clock) {
            (Some(member), _) if !member.consensus.has_left() => Err(refused("it is in a cluster already")),
            (None, _) if !is_empty => Err(refused("it has data of its own").hint("Start it on an empty directory.")),
            (_, Some(theirs)) if theirs.is_some() != clock.is_manual() => {
                Err(refused("its --clock is not that of the cluster"))
            }
            (_, Some(Some(theirs))) if clock.now() > theirs => {
                Err(refused("its manual clock is ahead of the cluster's"))
            }
            _ => Ok(()),
        }
    }

    /// Returns once the node at an address is a member that is up. Dropping the future cancels nothing.
    pub async fn add_node(self: &Arc<Self>, address: String) -> Result<()> {
        let node = self.clone();
        self.peers.tasks.spawn(async move { node.admit_now(&address).await }).await.map_err(Error::internal)?
    }

    async fn admit_now(&self, address: &str) -> Result<()> {
        self.own_address()?;
        self.peers.resolve(address).await?;
        self.catch_up().await?;
        let clock = self.database.clock();
        let probe =
            ProbeRequest { instance: self.peers.instance, manual_clock: clock.is_manual().then(|| clock.now()) };
        let probed = timeout(CLUSTER_TIMEOUT, self.peers.call(address, Envelope::default(), &probe)).await;
        let advertised = probed.map_err(|_| Error::unavailable(format_args!("{address} does not answer")))??;
        self.peers.resolve(&advertised).await?;
        let member = self.found_cluster().await?;
        member.consensus.barrier().await?;
        let ProposalOutcome::Admitted(id) = member.consensus.propose(Command::Admit(advertised)).await? else {
            return Err(Error::internal("a node was neither admitted nor refused"));
        };
        let adopt = async {
            let image = ByteBuf::from(blocking(true, || member.consensus.machine.image())?.snapshot);
            self.peers.call(address, Envelope::default(), &AdoptRequest { id, image }).await
        };
        if let Err(error) = adopt.await {
            _ = member.consensus.propose(Command::Leave(id)).await;
            return Err(error);
        }
        // Also waits until the new node is a voter, unless the cluster has enough voters.
        let is_settled = |replica: &ReplicatedState| {
            let voters: Vec<_> = replica.state.membership.voter_ids().collect();
            replica.state.is_up(id) && (voters.contains(&id) || voters.len() >= MAX_VOTERS)
        };
        timeout(JOIN_TIME, member.consensus.machine.until(is_settled)).await.map_err(|_| {
            Error::unavailable(format_args!("node {id} has joined, and has not caught up yet")).hint("See star.nodes.")
        })
    }

    /// Returns once a node's data has moved and it is a member no more.
    pub async fn drop_node(&self, id: NodeId) -> Result<()> {
        match self.member() {
            Some(member) => member.membership.drop_node(id).await,
            None if id == FIRST_NODE => {
                bail!(ObjectNotInPrerequisiteState, "node {id} cannot leave, because it is the only one")
            }
            None => bail!(UndefinedObject, "node {id} does not exist"),
        }
    }

    /// Makes a lone node the first member of a cluster, with all its data.
    async fn found_cluster(&self) -> Result<Arc<Member>> {
        if let Some(member) = self.member() {
            return Ok(member);
        }
        let _no_commits = self.join_lock.write().await;
        if let Some(member) = self.member() {
            return Ok(member);
        }
        let machine = blocking(true, || {
            self.clear_log()?;
            self.database.become_replica(FIRST_NODE);
            let progress = self.engines.hand_over()?;
            let snapshot = self.database.snapshot();
            let mut placements = BTreeMap::new();
            for stream in snapshot.streams() {
                let layout = partition(&Load::new(&Default::default(), Vec::new()), &[FIRST_NODE], 1);
                let mut placement = Placement::new(layout, Default::default());
                for segment in stream.segments() {
                    placement.has_rows = true;
                    placement.has_unindexed_locations =
                        placement.has_unindexed_locations || segment.open().has_unindexed_locations()?;
                }
                placements.insert(stream.definition.id, Arc::new(placement));
            }
            let mut entry = NodeEntry::new(self.own_address()?.to_owned(), Health::Up);
            self.clients.for_each_channel(&mut |channel| _ = entry.channels.insert(channel.to_owned()));
            let read = snapshot.queries().map(|query| query.id).filter(|id| is_read(*id, &snapshot));
            let state = ClusterState {
                cluster: rand::random::<u64>() | 1,
                founding_commit: snapshot.commit,
                nodes: [(FIRST_NODE, entry)].into(),
                last_node: FIRST_NODE,
                placements: Arc::new(placements),
                shards: Shards::on_one_node(Lease { node: FIRST_NODE, term: 1 }, &progress, read),
                progress,
                ..ClusterState::default()
            };
            let machine = StateMachine::new(
                ReplicatedState::new(FIRST_NODE, state, self.database.clone(), self.clients.clone()),
                self.database.clone(),
            );
            machine.checkpoint(|_| Ok(())).map(|_| machine)
        })?;
        tracing::info!("this node has founded a cluster");
        self.become_member(machine, false).await
    }

    async fn adopt(&self, id: NodeId, image: &[u8]) -> Result<()> {
        let _no_commits = self.join_lock.write().await;
        self.check_can_join(None)?;
        let machine = blocking(true, || {
            self.engines.stop(&Code::AdminShutdown.error("this node has joined a cluster"));
            self.clear_log()?;
            self.database.become_replica(id);
            let mut replica =
                ReplicatedState::new(id, ClusterState::default(), self.database.clone(), self.clients.clone());
            replica.restore(image, true)?;
            let machine = StateMachine::new(replica, self.database.clone());
            machine.checkpoint(|_| Ok(())).map(|_| machine)
        })?;
        tracing::info!(node = id, "this node has joined a cluster");
        self.become_member(machine, false).await.map(drop)
    }

    /// Removes the Raft log of a cluster that the node has left.
    fn clear_log(&self) -> Result<()> {
        Ok(self.log_folder.as_deref().map_or(Ok(()), RecordLog::remove)?)
    }
}

impl Handler<JoinRequest> for Node {
    async fn handle(self: &Arc<Self>, JoinRequest(address): JoinRequest) -> Result<()> {
        self.add_node(address).await
    }
}

impl Handler<ProbeRequest> for Node {
    async fn handle(self: &Arc<Self>, probe: ProbeRequest) -> Result<String> {
        if probe.instance == self.peers.instance {
            return Err(refused("it is this node itself"));
        }
        self.check_can_join(Some(probe.manual_clock))?;
        self.own_address().map(str::to_owned)
    }
}

impl Handler<AdoptRequest> for Node {
    async fn handle(self: &Arc<Self>, AdoptRequest { id, image }: AdoptRequest) -> Result<()> {
        let node = self.clone();
        self.peers.tasks.spawn(async move { node.adopt(id, &image).await }).await.map_err(Error::internal)?
    }
}
