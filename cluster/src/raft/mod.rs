//! Raft: openraft on StarDB's log, state machine and network, and the [`Consensus`] that the other parts use.

mod checkpoints;
mod consensus;
mod log;
mod machine;
mod network;

use std::sync::Arc;

use openraft::{Config, SnapshotPolicy};
use stardb_types::{Error, Result};

pub(crate) use self::checkpoints::Checkpoints;
pub(crate) use self::consensus::{
    CLUSTER_TIMEOUT, Consensus, ProposeRequest, RETRY_DELAY, ReadIndexRequest, in_doubt, left_cluster_error,
};
pub(crate) use self::log::LogStore;
pub(crate) use self::machine::StateMachine;
pub(crate) use self::network::{AppendRequest, PreVoteRequest, SnapshotRequest, TransferRequest, VoteRequest};
use crate::state::RaftTypes;

pub(crate) type Raft = openraft::Raft<RaftTypes, StateMachine>;

fn config() -> Result<Arc<Config>> {
    let config = Config {
        cluster_name: "stardb".to_owned(),
        heartbeat_interval: 150,
        election_timeout_min: 500,
        election_timeout_max: 1000,
        install_snapshot_timeout: 600_000,
        // The log may only be purged as far as a checkpoint goes, so snapshots and purges are triggered after a
        // checkpoint.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        enable_pre_vote: Some(true),
        // A node may start from an old copy of its directory.
        allow_log_reversion: Some(true),
        backoff: Some("50ms 100ms 200ms".to_owned()),
        ..Config::default()
    };
    Ok(Arc::new(config.validate().map_err(Error::internal)?))
}
