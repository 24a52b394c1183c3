//! Puts together the parts that a node has while it is in a cluster, and runs their tasks.

use std::sync::Arc;

use stardb_continuous::Engines;
use stardb_query::Runtime;
use stardb_storage::vital;

use crate::clients::Clients;
use crate::membership::{Membership, StatusRequest, follow_cluster_clock, reconcile_voters};
use crate::mending::mend_damage;
use crate::monitor::{LoadsRequest, Monitor, SamplesRequest};
use crate::moves::CellMover;
use crate::queries::{ChannelRegistry, ClusterQueries, RefreshRequest, ShardRequest};
use crate::raft::{
    AppendRequest, Checkpoints, Consensus, LogStore, PreVoteRequest, ProposeRequest, ReadIndexRequest, SnapshotRequest,
    TransferRequest, VoteRequest,
};
use crate::reads::{Reads, SummariesRequest, WorkerScan};
use crate::reports::{CountRequest, Reporter};
use crate::router::{Router, StageRequest};
use crate::rpc::{Peers, Request, Routes};
use crate::sampling::LoadSampler;
use crate::vacuum::{Vacuum, VacuumRequest};

/// The components of a cluster member. It only wires them together: it has no other state, and none refers to it.
pub(crate) struct Member {
    pub consensus: Arc<Consensus>,
    pub checkpoints: Arc<Checkpoints>,
    pub membership: Arc<Membership>,
    pub reads: Arc<Reads>,
    pub router: Arc<Router>,
    pub reporter: Arc<Reporter>,
    pub queries: Arc<ClusterQueries>,
    pub vacuum: Arc<Vacuum>,
    pub channels: ChannelRegistry,
    pub routes: Routes,
}

impl Member {
    pub fn new(
        consensus: Arc<Consensus>,
        log: LogStore,
        peers: Arc<Peers>,
        runtime: Arc<Runtime>,
        engines: Arc<Engines>,
        clients: Arc<dyn Clients>,
    ) -> Arc<Self> {
        let sampler = Arc::<LoadSampler>::default();
        let membership = Arc::new(Membership { consensus: consensus.clone() });
        let reads = Reads::new(consensus.clone(), sampler.clone(), runtime);
        let router = Router::new(consensus.clone(), sampler.clone());
        let monitor = Monitor::new(consensus.clone(), sampler, router.clone());
        let reporter = Arc::new(Reporter { consensus: consensus.clone(), monitor: monitor.clone(), peers });
        let queries = ClusterQueries::new(consensus.clone(), reads.clone(), engines);
        let checkpoints = Arc::new(Checkpoints { consensus: consensus.clone(), log });
        let mover = CellMover { consensus: consensus.clone(), reads: reads.clone(), checkpoints: checkpoints.clone() };
        let vacuum = Arc::new(Vacuum { mover: Arc::new(mover) });
        let routes = Routes::default()
            .with::<AppendRequest>(&consensus.raft)
            .with::<VoteRequest>(&consensus.raft)
            .with::<PreVoteRequest>(&consensus.raft)
            .with::<SnapshotRequest>(&consensus.raft)
            .with::<TransferRequest>(&consensus.raft)
            .with::<ProposeRequest>(&consensus)
            .with::<ReadIndexRequest>(&consensus)
            .with::<StatusRequest>(&membership)
            .with::<StageRequest>(&router)
            .with::<SummariesRequest>(&reads)
            .with::<SamplesRequest>(&monitor)
            .with::<LoadsRequest>(&monitor)
            .with::<CountRequest>(&reporter)
            .with::<ShardRequest>(&queries)
            .with::<RefreshRequest>(&queries)
            .with::<VacuumRequest>(&vacuum);
        let channels = ChannelRegistry::new(consensus.clone(), clients);
        Arc::new(Self {
            consensus,
            checkpoints,
            membership,
            reads,
            router,
            reporter,
            queries,
            vacuum,
            channels,
            routes,
        })
    }

    /// Runs the parts' tasks until the node has left its cluster, and then calls `on_leaving`.
    pub fn spawn_tasks(self: &Arc<Self>, has_restarted: bool, on_leaving: impl FnOnce() + Send + 'static) {
        let member = self.clone();
        let running = self.consensus.tasks.spawn(async move {
            let consensus = &member.consensus;
            let is_removed = consensus.machine.until(|replica| replica.state.has_left(consensus.id));
            tokio::select! {
                () = member.work(has_restarted) => {}
                () = is_removed => consensus.caller.left.cancel(),
                () = consensus.caller.left.cancelled() => {}
            }
            tracing::info!(node = consensus.id, "this node has left its cluster");
            on_leaving();
            _ = consensus.raft.shutdown().await;
        });
        self.consensus
            .tasks
            .spawn(async { running.await.map_err(|_| vital::exit("the work of a member has panicked")) });
    }

    async fn work(&self, has_restarted: bool) {
        let consensus = &self.consensus;
        let mover = &self.vacuum.mover;
        let once_caught_up = async {
            // Until the node has caught up, its state may be that of an old checkpoint.
            consensus.start_generation(has_restarted).await;
            tokio::join!(
                self.membership.watch_nodes(),
                reconcile_voters(consensus),
                self.reporter.monitor.run(),
                mover.move_cells(),
                mend_damage(mover),
                self.checkpoints.write_checkpoints(),
                consensus.report_losses(),
                self.channels.prune(),
                self.queries.supervise(),
            )
        };
        tokio::join!(
            self.checkpoints.trim_history(),
            consensus.watch_raft(),
            follow_cluster_clock(consensus),
            once_caught_up
        );
    }
}

/// Whether some bytes are any of the requests between members.
pub(crate) fn is_request(bytes: &[u8]) -> bool {
    fn is<R: Request>(bytes: &[u8]) -> bool {
        bincode::deserialize::<R>(bytes).is_ok()
    }
    is::<AppendRequest>(bytes)
        | is::<VoteRequest>(bytes)
        | is::<SnapshotRequest>(bytes)
        | is::<TransferRequest>(bytes)
        | is::<ProposeRequest>(bytes)
        | is::<StageRequest>(bytes)
        | is::<CountRequest>(bytes)
        | is::<SummariesRequest>(bytes)
        | is::<ShardRequest>(bytes)
        | bincode::deserialize::<WorkerScan>(bytes).is_ok()
}
