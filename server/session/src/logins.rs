//! Tells the sessions of a user, on this node, that the user has been dropped.

use std::collections::HashMap;

use parking_lot::Mutex;
use stardb_storage::Snapshot;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(crate) struct Logins(Mutex<HashMap<String, CancellationToken>>);

impl Logins {
    /// A token that is cancelled when the user is dropped, and stays so if a new user gets the name.
    pub fn add(&self, user: &str) -> CancellationToken {
        self.0.lock().entry(user.to_owned()).or_default().child_token()
    }

    pub fn revoke(&self, users: &[String]) {
        users.iter().filter_map(|user| self.0.lock().remove(user)).for_each(|token| token.cancel());
    }

    /// Revokes the logins of users that are not in `snapshot`, for a node that has skipped some commits.
    pub fn revoke_all_but(&self, snapshot: &Snapshot) {
        self.0.lock().extract_if(|user, _| !snapshot.users().contains_key(user)).for_each(|(_, token)| token.cancel());
    }
}
