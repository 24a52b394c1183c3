//! What the catalog knows of users, and of who may do what with a relation. Storage keeps these, and enforces none.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::StoredSql;

/// The name that stands for all users in a grant or a policy.
pub const PUBLIC: &str = "public";

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    /// What the server checks a password against.
    pub verifier: String,
    pub read_only: bool,
    /// Whether the user has only the rights that have been granted.
    #[serde(default)]
    pub is_restricted: bool,
    /// Whether a restricted user may create relations.
    #[serde(default)]
    pub may_create: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Privilege {
    Insert,
    Select,
    Update,
    Delete,
    Truncate,
}

impl Privilege {
    pub const ALL: [Self; 5] = [Self::Insert, Self::Select, Self::Update, Self::Delete, Self::Truncate];

    pub fn name(self) -> &'static str {
        ["INSERT", "SELECT", "UPDATE", "DELETE", "TRUNCATE"][self as usize]
    }

    /// As in PostgreSQL's access lists.
    pub fn letter(self) -> char {
        ['a', 'r', 'w', 'd', 'D'][self as usize]
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    /// `None` is all commands.
    pub command: Option<Privilege>,
    /// A row must meet one of the permissive policies, and all the others.
    pub is_permissive: bool,
    pub users: BTreeSet<String>,
    /// The condition for the stored rows, and that for new ones.
    pub using: Option<StoredSql>,
    pub check: Option<StoredSql>,
}

impl Policy {
    pub fn conditions(&self) -> impl Iterator<Item = &StoredSql> {
        self.using.iter().chain(&self.check)
    }
}

/// What a relation of any kind has besides its definition.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Properties {
    /// `None` is the administrators.
    pub owner: Option<String>,
    pub grants: BTreeMap<String, BTreeSet<Privilege>>,
    pub has_row_security: bool,
    /// Whether the policies hold for the owner too.
    pub forces_row_security: bool,
    pub policies: Vec<Policy>,
    pub comment: Option<String>,
    /// By the columns' positions.
    pub column_comments: BTreeMap<usize, String>,
}

impl Properties {
    pub(crate) fn without_user(&self, name: &str) -> Self {
        let mut rest = self.clone();
        rest.owner.take_if(|owner| owner == name);
        rest.grants.remove(name);
        rest.policies.iter_mut().for_each(|policy| _ = policy.users.remove(name));
        rest
    }
}
