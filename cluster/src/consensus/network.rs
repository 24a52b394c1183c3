//! Raft's messages between nodes.

use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, VoteOf};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stardb_types::Result;

use super::{Raft, Types};
use crate::peer::{Caller, Request, encode, unavailable};
use crate::placement::NodeId;

/// How long a message may take, without and with entries or a snapshot.
const SHORT: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, #[serde(with = "serde_bytes")] Vec<u8>),
    Transfer(TransferLeaderRequest<Types>),
}

/// openraft's `AppendError`, which has no form of its own for the wire.
#[derive(Serialize, Deserialize)]
enum Rejection {
    Conflict(LogIdOf<Types>, Option<Vec<LogIdOf<Types>>>),
    HigherVote(VoteOf<Types>),
}

impl Call {
    pub async fn answer(self, raft: &Raft) -> Result<Vec<u8>> {
        match self {
            Self::Append(request) => {
                encode(&raft.append_entries(request).await.map_err(unavailable)?.map_err(|error| match error {
                    AppendError::Conflict { log_id, hint } => {
                        Rejection::Conflict(log_id, hint.map(|hint| hint.log_ids))
                    }
                    AppendError::HigherVote(vote) => Rejection::HigherVote(vote),
                }))
            }
            Self::Vote(request) => encode(&raft.vote(request).await.map_err(unavailable)?),
            Self::PreVote(request) => encode(&raft.pre_vote(request).await.map_err(unavailable)?),
            Self::Snapshot(vote, meta, snapshot) => encode(
                &raft.install_full_snapshot(vote, openraft::Snapshot { meta, snapshot }).await.map_err(unavailable)?,
            ),
            Self::Transfer(request) => encode(&raft.handle_transfer_leader(request).await.map_err(unavailable)?),
        }
    }
}

pub(crate) struct Network(pub Caller);

pub(crate) struct Connection(Caller, NodeId);

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: NodeId, node: &BasicNode) -> Connection {
        self.0.learn(target, &node.addr);
        Connection(self.0.clone(), target)
    }
}

impl Connection {
    async fn call<T: DeserializeOwned>(&self, call: Call, time: Duration) -> Result<T, Unreachable<Types>> {
        self.0.call_within(time, self.1, &Request::Raft(call)).await.map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let time = if request.entries.is_empty() { SHORT } else { LONG };
        let appended: Result<_, Rejection> = self.call(Call::Append(request), time).await?;
        Ok(appended.map_err(|rejection| match rejection {
            Rejection::Conflict(log_id, hint) => AppendError::Conflict { log_id, hint: hint.map(ConflictHint::new) },
            Rejection::HigherVote(vote) => AppendError::HigherVote(vote),
        }))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::Vote(request), SHORT).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::PreVote(request), SHORT).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Vec<u8>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let time = LONG + Duration::from_secs(snapshot.snapshot.len() as u64 >> 20);
        tokio::select! {
            response = self.call(Call::Snapshot(vote, snapshot.meta, snapshot.snapshot), time) => Ok(response?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::Transfer(request), SHORT).await?)
    }
}
