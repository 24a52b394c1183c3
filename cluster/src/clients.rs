//! What a node needs of the sessions that are connected to it.

use stardb_continuous::Listeners;
use stardb_storage::{Change, Snapshot};

#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Notification {
    /// The session that sent it, or zero for a continuous query.
    pub process_id: i32,
    pub channel: String,
    pub payload: String,
}

pub trait Clients: Listeners {
    /// Delivers a transaction's notifications so that nothing comes between them. They come in the order of the commits.
    fn notify(&self, notifications: Vec<Notification>);

    /// A commit has dropped some users.
    fn revoke(&self, users: &[String]);

    /// The node has missed some of its cluster's commits, and with them their notifications.
    fn cut_off_listeners(&self);

    /// The node has skipped to a snapshot, which may lack some users.
    fn revoke_all_but(&self, snapshot: &Snapshot);
}

/// The users that some changes drop.
pub(crate) fn dropped_users<'a>(changes: impl Iterator<Item = &'a Change>) -> Vec<String> {
    changes
        .filter_map(|change| if let Change::DropUser { name } = change { Some(name.clone()) } else { None })
        .collect()
}
