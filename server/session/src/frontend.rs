//! A node together with all that its sessions share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use stardb_cluster::{Clients, FIRST_NODE, Node, Notification, PeerOptions};
use stardb_continuous::Listeners;
use stardb_query::results::Message;
use stardb_storage::{MAX_NODES, Options, Snapshot};
use stardb_types::Result;

use crate::channels::Channels;
use crate::committing::CommitGate;
use crate::logins::Logins;
use crate::registry::SessionRegistry;

/// The sessions' state that the node reaches through [`Clients`].
#[derive(Default)]
pub(crate) struct ConnectedClients {
    pub channels: Channels,
    pub logins: Logins,
}

impl Listeners for ConnectedClients {
    fn has_listeners(&self, channel: &str) -> bool {
        self.channels.has_listeners(channel)
    }

    fn for_each_channel(&self, visit: &mut dyn FnMut(&str)) {
        self.channels.for_each_channel(visit);
    }

    fn send_message(&self, channel: &str, message: &Arc<Message>) {
        self.channels.send_message(channel, message);
    }
}

impl Clients for ConnectedClients {
    fn notify(&self, notifications: Vec<Notification>) {
        self.channels.send(notifications);
    }

    fn revoke(&self, users: &[String]) {
        self.logins.revoke(users);
    }

    fn cut_off_listeners(&self) {
        self.channels.cut_off_all();
    }

    fn revoke_all_but(&self, snapshot: &Snapshot) {
        self.logins.revoke_all_but(snapshot);
    }
}

pub struct Frontend {
    pub node: Arc<Node>,
    pub sessions: Arc<SessionRegistry>,
    pub(crate) clients: Arc<ConnectedClients>,
    last_process_id: AtomicU32,
    pub(crate) commit_gate: Arc<CommitGate>,
    /// Statements that are run again after a conflict take turns, so that they do not meet each other.
    pub(crate) repeating: tokio::sync::Mutex<()>,
}

impl Frontend {
    /// Opens the node. Statements that take as long as `slow` are logged.
    pub async fn open(options: Options, peers: PeerOptions, slow: Option<Duration>) -> Result<Arc<Self>> {
        let clients = Arc::<ConnectedClients>::default();
        let node = Node::open(options, peers, clients.clone()).await?;
        let commit_gate = Arc::<CommitGate>::default();
        crate::targets::start_writer(&node, commit_gate.clone());
        Ok(Arc::new(Self {
            sessions: Arc::new(SessionRegistry::new(Arc::downgrade(&node), slow)),
            node,
            clients,
            last_process_id: 0.into(),
            commit_gate,
            repeating: Default::default(),
        }))
    }

    /// A new session's process id. Each node has its own range, since clients recognise their own notifications by the
    /// id.
    pub(crate) fn next_process_id(&self) -> i32 {
        let per_node = i32::MAX as u32 / MAX_NODES as u32;
        let first = ((self.node.id() - FIRST_NODE) % MAX_NODES) as u32 * per_node + 1;
        (first + self.last_process_id.fetch_add(1, Ordering::Relaxed) % per_node) as i32
    }
}
