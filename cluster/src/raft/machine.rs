//! The state machine as openraft drives it. It is durable only as far as the node's last checkpoint.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, SnapshotMeta, StoredMembership};
use parking_lot::{Mutex, MutexGuard};
use stardb_functions::blocking;
use stardb_storage::{CommitNumber, Database, vital};
use stardb_types::Result;
use tokio::sync::watch;

use super::RaftTypes;
use crate::state::{ClusterState, ReplicatedState};

/// A command larger than this is applied without holding up its thread's other tasks.
const LARGE_BYTES: usize = 256 << 10;

struct MachineState {
    replica: Mutex<ReplicatedState>,
    database: Arc<Database>,
    /// Tells the tasks that something has been applied.
    applied: watch::Sender<()>,

    has_snapshot: AtomicBool,
}

#[derive(Clone)]
pub(crate) struct StateMachine(Arc<MachineState>);

impl StateMachine {
    pub fn new(replica: ReplicatedState, database: Arc<Database>) -> Self {
        let has_snapshot = AtomicBool::new(replica.state.applied.is_some());
        let replica = Mutex::new(replica);
        let applied = watch::Sender::new(());
        Self(Arc::new(MachineState { replica, database, applied, has_snapshot }))
    }

    pub fn lock(&self) -> MutexGuard<'_, ReplicatedState> {
        self.0.replica.lock()
    }

    /// Waits until a condition on the state is true.
    pub async fn until(&self, holds: impl Fn(&ReplicatedState) -> bool) {
        let mut applied = self.0.applied.subscribe();
        while !holds(&self.lock()) {
            _ = applied.changed().await;
        }
    }

    fn announce(&self) {
        self.0.applied.send_replace(());
    }

    /// Writes a checkpoint once `wait` has returned for its commit, and returns that commit and its Raft index.
    pub fn checkpoint(&self, wait: impl FnOnce(CommitNumber) -> Result<()>) -> Result<(CommitNumber, Option<u64>)> {
        let mut point = Default::default();
        let freeze = || {
            let mut replica = self.lock();
            let frozen = (replica.last_commit(), replica.state.applied, replica.for_checkpoint());
            (replica, frozen)
        };
        self.0.database.checkpoint_replica(freeze, |(commit, applied, state)| {
            point = (commit, applied.map(|applied| applied.index));
            wait(commit).and_then(|()| Ok(bincode::serialize(&state)?))
        })?;
        Ok(point)
    }

    /// Encodes the whole state except the rows of streams. This takes a while if the tables are large.
    pub fn image(&self) -> Result<SnapshotOf<RaftTypes, Vec<u8>>> {
        let replica = self.lock();
        let state = replica.state.clone();
        let snapshot = self.0.database.snapshot();
        drop(replica);
        let image = ReplicatedState::image(&state, &self.0.database.image(&snapshot)?)?;
        Ok(openraft::Snapshot { meta: meta_of(&state), snapshot: image })
    }
}

fn meta_of(state: &ClusterState) -> SnapshotMetaOf<RaftTypes> {
    SnapshotMeta { last_log_id: state.applied, last_membership: state.membership.clone() }
}

impl RaftSnapshotBuilder<RaftTypes> for StateMachine {
    type SnapshotData = Vec<u8>;

    /// Returns no data, since openraft keeps only the metadata. A snapshot for another node is encoded when it is sent,
    /// from the state at that time.
    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<RaftTypes, Vec<u8>>> {
        self.0.has_snapshot.store(true, Ordering::Relaxed);
        Ok(openraft::Snapshot { meta: meta_of(&self.lock().state), snapshot: Vec::new() })
    }
}

impl RaftStateMachine<RaftTypes> for StateMachine {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<RaftTypes>>, StoredMembershipOf<RaftTypes>)> {
        let state = &self.lock().state;
        Ok((state.applied, state.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<RaftTypes>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let is_large =
                matches!(&entry.payload, EntryPayload::Normal(proposal) if proposal.command.bytes() > LARGE_BYTES);
            blocking(is_large, || {
                let mut replica = self.lock();
                match entry.payload {
                    EntryPayload::Blank => {}
                    EntryPayload::Normal(proposal) => {
                        vital::run("state machine", || replica.apply(&proposal)).map_err(io::Error::other)?
                    }
                    EntryPayload::Membership(nodes) => {
                        replica.state.membership = StoredMembership::new(Some(entry.log_id), nodes)
                    }
                }
                replica.state.applied = Some(entry.log_id);
                io::Result::Ok(())
            })?;
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        self.announce();
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<RaftTypes>, image: Vec<u8>) -> io::Result<()> {
        let machine = self.clone();
        let install = move || {
            machine.lock().restore(&image, false)?;
            machine.0.has_snapshot.store(true, Ordering::Relaxed);
            machine.announce();
            machine.checkpoint(|_| Ok(())).map(drop)
        };
        tokio::task::spawn_blocking(install).await?.map_err(io::Error::other)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<RaftTypes, Vec<u8>>>> {
        let machine = self.clone();
        let image = move || machine.0.has_snapshot.load(Ordering::Relaxed).then(|| machine.image()).transpose();
        tokio::task::spawn_blocking(image).await?.map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use stardb_continuous::Listeners;
    use stardb_query::results::Message;
    use stardb_storage::{Clock, Options, Snapshot};
    use tempfile::TempDir;

    use super::*;
    use crate::raft::LogStore;
    use crate::{Clients, Notification};

    struct NoClients;

    impl Listeners for NoClients {
        fn has_listeners(&self, _: &str) -> bool {
            false
        }
        fn for_each_channel(&self, _: &mut dyn FnMut(&str)) {}
        fn send_message(&self, _: &str, _: &Arc<Message>) {}
    }

    impl Clients for NoClients {
        fn notify(&self, _: Vec<Notification>) {}
        fn revoke(&self, _: &[String]) {}
        fn cut_off_listeners(&self) {}
        fn revoke_all_but(&self, _: &Snapshot) {}
    }

    struct OnDisk;

    impl StoreBuilder<RaftTypes, LogStore, StateMachine, TempDir> for OnDisk {
        async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<RaftTypes>> {
            let folder = tempfile::tempdir().unwrap();
            let directory = Some(folder.path().to_owned());
            let options = Options { directory, clock: Clock::manual(), memory_limit: 1 << 30, snapshot_interval: None };
            let database = Arc::new(Database::open(options).unwrap());
            database.become_replica(1);

            let replica = ReplicatedState::new(1, Default::default(), database.clone(), Arc::new(NoClients));
            let log = LogStore::open(&folder.path().join("raft")).unwrap();
            Ok((folder, log, StateMachine::new(replica, database)))
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_storage_suite_of_openraft_passes() {
        Suite::test_all(OnDisk).await.unwrap();
    }
}
