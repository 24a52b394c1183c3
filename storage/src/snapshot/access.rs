//! The users, and the owners, grants and policies of the relations.

use std::sync::{Arc, LazyLock};

use super::Snapshot;
use crate::{Error, ObjectId, Properties, Result, User};

/// Two snapshots with equal stamps have the same users, grants, policies and views.
#[derive(Debug, Default, Clone)]
pub struct AccessStamp(Arc<()>);

impl PartialEq for AccessStamp {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Snapshot {
    pub fn properties(&self, id: ObjectId) -> &Properties {
        static DEFAULT: LazyLock<Properties> = LazyLock::new(Properties::default);
        self.properties.get(&id).map_or(&DEFAULT, |properties| properties)
    }

    /// Conflicts unless the relation's properties are still `from`, or if they name a user who has been dropped.
    pub(super) fn set_properties(&mut self, id: ObjectId, from: &Properties, to: &Arc<Properties>) -> Result<()> {
        let name = self.with_id(id).map(|relation| relation.name());
        let in_policies = to.policies.iter().flat_map(|policy| &policy.users);
        let mut users = to.owner.iter().chain(to.grants.keys()).chain(in_policies);
        let is_known = |user: &String| user == crate::PUBLIC || self.users.contains_key(user);
        if name.is_none() || self.properties(id) != from || !users.all(is_known) {
            return Err(Error::Conflict(name.unwrap_or("a relation").to_owned()));
        }
        self.properties.insert_mut(id, to.clone());
        self.access_stamp = AccessStamp::default();
        Ok(())
    }

    /// Returns the user that had the name before.
    pub(super) fn put_user(&mut self, user: &User) -> Option<User> {
        self.access_stamp = AccessStamp::default();
        Arc::make_mut(&mut self.users).insert(user.name.clone(), user.clone())
    }

    /// A later user of the same name inherits nothing.
    pub(super) fn drop_user(&mut self, name: &str) {
        for (id, properties) in &self.properties.clone() {
            let rest = properties.without_user(name);
            if rest != **properties {
                self.properties.insert_mut(*id, Arc::new(rest));
            }
        }
        Arc::make_mut(&mut self.users).remove(name);
        self.access_stamp = AccessStamp::default();
    }
}
