//! Whom a session acts for, and what that user may do and hear.

use std::sync::Arc;

use stardb_cluster::Notification;
use stardb_functions::{Clearance, Identity, Rights};
use stardb_storage::{Privilege, QueryDefinition, Relation, Snapshot};
use stardb_types::{Code, Result, Settings, bail};

use super::Session;
use crate::Access;

/// What a bare query could read when it was planned.
pub(super) struct PlannedAccess(Arc<QueryDefinition>, Clearance);

impl PlannedAccess {
    pub fn new(query: &Arc<QueryDefinition>, snapshot: &Snapshot) -> Self {
        Self(query.clone(), Clearance::of(query, snapshot))
    }

    /// Fails if the query may now be showing what it should not.
    pub fn check(&self, snapshot: &Snapshot) -> Result<()> {
        if Clearance::of(&self.0, snapshot).differs_from(&self.1) {
            let error = Code::InsufficientPrivilege
                .error("a grant, a policy or a view that the continuous query depends on has changed");
            return Err(error.hint("Run the query again."));
        }
        Ok(())
    }
}

impl Session {
    /// The user who has logged in, or the one that an administrator has become by SET ROLE.
    pub(super) fn acting_identity(&self) -> Arc<Identity> {
        match self.settings().role().filter(|role| self.identity.is_administrator && *role != self.identity.user) {
            Some(role) => {
                Arc::new(Identity { user: role.to_owned(), is_administrator: false, ..Identity::clone(&self.identity) })
            }
            None => self.identity.clone(),
        }
    }

    /// Calls `ask` with the user's rights as of the latest commit.
    pub fn with_rights<T>(&self, ask: impl FnOnce(Rights, &Snapshot) -> T) -> T {
        let snapshot = self.frontend.node.database.snapshot();
        ask(Rights::new(&snapshot, self.acting_identity().limited_user()), &snapshot)
    }

    pub(super) fn check_role(&self, settings: &Settings) -> Result<()> {
        match settings.role().filter(|role| *role != self.identity.user) {
            Some(role) if !self.identity.is_administrator => {
                bail!(InsufficientPrivilege, "permission denied to set role \"{role}\"")
            }
            Some(role) if !self.frontend.node.database.snapshot().users().contains_key(role) => {
                bail!(InvalidParameterValue, "user \"{role}\" does not exist")
            }
            _ => Ok(()),
        }
    }

    /// What the user may do now. A change to the user takes effect at once.
    pub(super) fn access(&self) -> Result<Access> {
        let identity = self.acting_identity();
        let is_dropped = self.entry.canceller.login.is_cancelled();
        match self.frontend.node.database.snapshot().users().get(&identity.user).filter(|_| !is_dropped) {
            _ if identity.is_administrator => Ok(Access::Administrator),
            Some(user) if user.read_only => Ok(Access::ReadOnly),
            Some(user) if user.is_restricted => Ok(Access::Restricted),
            Some(_) => Ok(Access::ReadWrite),
            None => bail!(InvalidAuthorization, "user \"{}\" has been dropped", identity.user),
        }
    }

    pub(super) fn require(&self, access: Access) -> Result<()> {
        match self.access()? {
            granted if granted >= access => Ok(()),
            Access::ReadOnly => {
                bail!(InsufficientPrivilege, "permission denied: user \"{}\" is read-only", self.acting_identity().user)
            }
            Access::Restricted => bail!(
                InsufficientPrivilege,
                "permission denied: user \"{}\" is restricted",
                self.acting_identity().user
            ),
            _ => bail!(
                InsufficientPrivilege,
                "permission denied: only an administrator can manage users, nodes, backups, sources and sinks"
            ),
        }
    }

    pub(super) fn check_may_listen(&mut self, channel: &str) -> Result<()> {
        let identity = self.acting_identity();
        let catalog = self.open_transaction()?.storage.catalog()?;
        let rights = Rights::new(&catalog, identity.limited_user());
        match catalog.relation(channel) {
            Some(query @ Relation::Query(_)) => rights.require(query, Privilege::Select),
            _ if self.queries.contains_key(channel) => Ok(()),
            _ => rights.require_unrestricted("listen to anything but a continuous query"),
        }
    }

    /// The oldest waiting notification that the user may hear, or the error that must end the session.
    pub fn next_notification(&self) -> Result<Option<Arc<Notification>>> {
        while let Some(notification) = self.mailbox.pop()? {
            if self.may_hear(&notification)? {
                return Ok(Some(notification));
            }
        }
        Ok(None)
    }

    /// Rights may have changed since LISTEN, and the channel may have become another query's.
    fn may_hear(&self, Notification { process_id, channel, payload }: &Notification) -> Result<bool> {
        if let Some((_, planned)) = self.queries.get(channel) {
            planned.check(&self.frontend.node.database.snapshot())?;
            return Ok(true);
        } else if self.acting_identity().is_administrator {
            return Ok(true);
        }
        Ok(self.with_rights(|rights, snapshot| match snapshot.relation(channel) {
            Some(query @ Relation::Query(_)) => rights.has(query, Privilege::Select),
            _ if *process_id != 0 => !rights.is_restricted(),
            _ => stardb_continuous::is_notice_of_drop(payload) || rights.sees_everything(),
        }))
    }
}
