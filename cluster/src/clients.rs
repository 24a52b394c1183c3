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
    /// Delivers a transaction's notifications with no others between them. Calls come in commit order.
    fn notify(&self, notifications: Vec<Notification>);

    /// Revokes the logins of users that a commit has dropped.
    fn revoke(&self, users: &[String]);

    /// Disconnects all listeners, because the node has missed some commits and with them their notifications.
    fn cut_off_listeners(&self);

    /// Revokes the logins of users that are not in `snapshot`, to which the node has skipped ahead.
    fn revoke_all_but(&self, snapshot: &Snapshot);
}

/// The users that some changes drop.
pub(crate) fn dropped_users<'a>(changes: impl Iterator<Item = &'a Change>) -> Vec<String> {
    changes
        .filter_map(|change| if let Change::DropUser { name } = change { Some(name.clone()) } else { None })
        .collect()
}
