//! Raft's messages between nodes.

use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    self, AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteResponse,
};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::{Deserialize, Serialize};
use stardb_types::{Error, Result};

use super::{Raft, RaftTypes};
use crate::placement::NodeId;
use crate::rpc::{Caller, Handler, Request};

/// How long a message may take, without and with entries or a snapshot.
const SHORT: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_secs(120);

/// openraft's `AppendError`, which has no form of its own for the wire.
#[derive(Serialize, Deserialize)]
pub(crate) enum Rejection {
    Conflict(LogIdOf<RaftTypes>, Option<Vec<LogIdOf<RaftTypes>>>),
    HigherVote(VoteOf<RaftTypes>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AppendRequest(AppendEntriesRequest<RaftTypes>);

impl Request for AppendRequest {
    const NAME: &str = "append";
    type Reply = Result<Option<LogIdOf<RaftTypes>>, Rejection>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VoteRequest(raft::VoteRequest<RaftTypes>);

impl Request for VoteRequest {
    const NAME: &str = "vote";
    type Reply = VoteResponse<RaftTypes>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PreVoteRequest(raft::VoteRequest<RaftTypes>);

impl Request for PreVoteRequest {
    const NAME: &str = "pre-vote";
    type Reply = VoteResponse<RaftTypes>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SnapshotRequest(VoteOf<RaftTypes>, SnapshotMetaOf<RaftTypes>, #[serde(with = "serde_bytes")] Vec<u8>);

impl Request for SnapshotRequest {
    const NAME: &str = "snapshot";
    type Reply = SnapshotResponse<RaftTypes>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TransferRequest(TransferLeaderRequest<RaftTypes>);

impl Request for TransferRequest {
    const NAME: &str = "transfer";
    type Reply = TransferLeaderResponse<RaftTypes>;
}

impl Handler<AppendRequest> for Raft {
    async fn handle(self: &Arc<Self>, request: AppendRequest) -> Result<Result<Option<LogIdOf<RaftTypes>>, Rejection>> {
        let appended = self.append_entries(request.0).await.map_err(Error::unavailable)?;
        Ok(appended.map_err(|error| match error {
            AppendError::Conflict { log_id, hint } => Rejection::Conflict(log_id, hint.map(|hint| hint.log_ids)),
            AppendError::HigherVote(vote) => Rejection::HigherVote(vote),
        }))
    }
}

impl Handler<VoteRequest> for Raft {
    async fn handle(self: &Arc<Self>, request: VoteRequest) -> Result<VoteResponse<RaftTypes>> {
        self.vote(request.0).await.map_err(Error::unavailable)
    }
}

impl Handler<PreVoteRequest> for Raft {
    async fn handle(self: &Arc<Self>, request: PreVoteRequest) -> Result<VoteResponse<RaftTypes>> {
        self.pre_vote(request.0).await.map_err(Error::unavailable)
    }
}

impl Handler<SnapshotRequest> for Raft {
    async fn handle(
        self: &Arc<Self>,
        SnapshotRequest(vote, meta, snapshot): SnapshotRequest,
    ) -> Result<SnapshotResponse<RaftTypes>> {
        self.install_full_snapshot(vote, openraft::Snapshot { meta, snapshot }).await.map_err(Error::unavailable)
    }
}

impl Handler<TransferRequest> for Raft {
    async fn handle(self: &Arc<Self>, request: TransferRequest) -> Result<TransferLeaderResponse<RaftTypes>> {
        self.handle_transfer_leader(request.0).await.map_err(Error::unavailable)
    }
}

pub(crate) struct Network(pub Caller);

pub(crate) struct Connection(Caller, NodeId);

impl RaftNetworkFactory<RaftTypes> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: NodeId, node: &BasicNode) -> Connection {
        self.0.remember_address(target, &node.addr);
        Connection(self.0.clone(), target)
    }
}

impl Connection {
    async fn call<R: Request>(&self, request: R, time: Duration) -> Result<R::Reply, Unreachable<RaftTypes>> {
        self.0.call_within(time, self.1, &request).await.map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<RaftTypes> for Connection {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<AppendResult<RaftTypes>, RPCError<RaftTypes>> {
        let time = if request.entries.is_empty() { SHORT } else { LONG };
        let appended = self.call(AppendRequest(request), time).await?;
        Ok(appended.map_err(|rejection| match rejection {
            Rejection::Conflict(log_id, hint) => AppendError::Conflict { log_id, hint: hint.map(ConflictHint::new) },
            Rejection::HigherVote(vote) => AppendError::HigherVote(vote),
        }))
    }

    async fn vote(
        &mut self,
        request: raft::VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        Ok(self.call(VoteRequest(request), SHORT).await?)
    }

    async fn pre_vote(
        &mut self,
        request: raft::VoteRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<VoteResponse<RaftTypes>, RPCError<RaftTypes>> {
        Ok(self.call(PreVoteRequest(request), SHORT).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<RaftTypes>,
        snapshot: SnapshotOf<RaftTypes, Vec<u8>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<RaftTypes>, StreamingError<RaftTypes>> {
        let time = LONG + Duration::from_secs(snapshot.snapshot.len() as u64 >> 20);
        tokio::select! {
            response = self.call(SnapshotRequest(vote, snapshot.meta, snapshot.snapshot), time) => Ok(response?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<RaftTypes>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<RaftTypes>, RPCError<RaftTypes>> {
        Ok(self.call(TransferRequest(request), SHORT).await?)
    }
}
