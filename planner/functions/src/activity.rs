//! What a statement can see of its node and the other sessions there, and do to them.

use std::net::SocketAddr;
use std::sync::Arc;

use stardb_storage::{Micros, ObjectId};
use stardb_types::Result;

use crate::locks::Locks;

/// What one session is doing.
#[derive(Debug, Clone, Default)]
pub struct Activity {
    pub identity: Arc<Identity>,
    pub client: Option<SocketAddr>,
    pub application: String,
    pub connected: Micros,
    pub transaction_start: Option<Micros>,
    /// The first part of the running statement's text, or of the previous statement's.
    pub statement: String,
    pub statement_start: Option<Micros>,
    /// In PostgreSQL's words, such as `idle in transaction`.
    pub state: &'static str,
    pub state_change: Micros,
}

pub trait Sessions: Send + Sync {
    fn activities(&self) -> Vec<Activity>;

    fn identity(&self, process_id: i32) -> Option<Arc<Identity>>;

    fn cancel(&self, process_id: i32);

    fn terminate(&self, process_id: i32);

    fn locks(&self) -> &Locks;

    /// Whether the node is in no cluster.
    fn is_alone(&self) -> bool;

    /// A number from zero that a sequence has not given before.
    fn draw(&self, sequence: ObjectId) -> Result<u64>;
}

/// Who runs a statement. The default, which has no name, is the server itself.
#[derive(Debug, Clone, Default)]
pub struct Identity {
    pub user: String,
    pub database: String,
    pub process_id: i32,
    /// Every user that was not made by CREATE USER is an administrator.
    pub is_administrator: bool,
}

impl Identity {
    /// The user's name, if grants and policies are about it.
    pub fn limited_user(&self) -> Option<&str> {
        (!self.is_administrator && !self.user.is_empty()).then_some(&self.user)
    }

    /// Whether this user may read another session's statements, and end them.
    pub fn may_manage(&self, other: &Self) -> bool {
        self.is_administrator || !other.is_administrator && self.user == other.user
    }
}
