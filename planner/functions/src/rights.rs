//! What a user may do with a relation, and which policies limit the rows that the user reaches.

use std::collections::HashSet;

use stardb_storage::{PUBLIC, Policy, Privilege, Relation, Snapshot, User};
use stardb_types::{Code, Error, Result, bail};

#[derive(Clone, Copy)]
pub struct Rights<'a> {
    snapshot: &'a Snapshot,
    /// `None` for an administrator, and for the server's own work.
    user: Option<&'a str>,
}

fn denied(relation: &Relation) -> Error {
    Code::InsufficientPrivilege.error(format_args!("permission denied for {} {}", relation.kind(), relation.name()))
}

impl<'a> Rights<'a> {
    pub fn new(snapshot: &'a Snapshot, user: Option<&'a str>) -> Self {
        Self { snapshot, user }
    }

    pub fn user(self) -> Option<&'a str> {
        self.user
    }

    fn account(self) -> Option<&'a User> {
        self.snapshot.users().get(self.user?)
    }

    pub fn is_restricted(self) -> bool {
        self.account().is_some_and(|account| account.is_restricted)
    }

    pub fn may_create(self) -> bool {
        self.account().is_none_or(|account| !account.read_only && (account.may_create || !account.is_restricted))
    }

    /// An administrator owns everything.
    pub fn owns(self, relation: &Relation) -> bool {
        self.user.is_none()
            || relation.is_temporary()
            || self.snapshot.properties(relation.id()).owner.as_deref() == self.user
    }

    pub fn has(self, relation: &Relation, privilege: Privilege) -> bool {
        let Some(user) = self.user else { return true };
        if privilege != Privilege::Select && self.account().is_some_and(|account| account.read_only) {
            return false;
        }
        // TRUNCATE would take the rows of other tenants too.
        if privilege == Privilege::Truncate && self.is_filtered(relation) {
            return false;
        }
        let properties = self.snapshot.properties(relation.id());
        let is_granted = |name: &str| properties.grants.get(name).is_some_and(|granted| granted.contains(&privilege));
        self.owns(relation)
            || is_granted(user)
            || is_granted(PUBLIC)
            || !self.is_restricted() && !self.shows_secured_rows(relation)
    }

    /// Whether a relation's rows are computed, under another user's policies, from one that has row security.
    pub fn shows_secured_rows(self, relation: &Relation) -> bool {
        if matches!(relation, Relation::View(view) if view.security_invoker != Some(false))
            && !self.reads_query(relation)
        {
            return false;
        }
        let mut unvisited = Vec::from_iter(relation.reads());
        let mut visited = HashSet::new();
        while let Some(read) = unvisited.pop() {
            if self.snapshot.properties(read.id).has_row_security {
                return true;
            } else if visited.insert(read.id) {
                unvisited.extend(self.snapshot.present(&read.name, read.id).map_or(&[][..], Relation::reads));
            }
        }
        false
    }

    /// Whether a view reads anything but streams and tables, for which its owner's rights would count.
    fn reads_query(self, view: &Relation) -> bool {
        let mut reads = view.reads().iter().filter_map(|read| self.snapshot.present(&read.name, read.id));
        reads.any(|read| !read.reads().is_empty() && self.shows_secured_rows(read))
    }

    pub fn require(self, relation: &Relation, privilege: Privilege) -> Result<()> {
        if self.has(relation, privilege) { Ok(()) } else { Err(denied(relation)) }
    }

    pub fn require_owner(self, relation: &Relation) -> Result<()> {
        if !self.owns(relation) {
            bail!(InsufficientPrivilege, "must be owner of {} {}", relation.kind(), relation.name());
        }
        Ok(())
    }

    /// For ALTER and DROP. A user who is not restricted may change all that no policy protects, but for others' views.
    pub fn require_control(self, relation: &Relation) -> Result<()> {
        let is_open = !self.is_restricted() && !matches!(relation, Relation::View(_)) && self.sees_all_rows(relation);
        if is_open { Ok(()) } else { self.require_owner(relation) }
    }

    /// For what has no owner and takes no grant.
    pub fn require_unrestricted(self, what: &str) -> Result<()> {
        if self.is_restricted() {
            bail!(InsufficientPrivilege, "permission denied: a restricted user cannot {what}");
        }
        Ok(())
    }

    /// Whether policies limit the rows that the user reaches.
    pub fn is_filtered(self, relation: &Relation) -> bool {
        self.user.is_some() && {
            let properties = self.snapshot.properties(relation.id());
            properties.has_row_security && (properties.forces_row_security || !self.owns(relation))
        }
    }

    /// The policies for a command, unless the user reaches every row.
    pub fn policies(self, relation: &Relation, command: Privilege) -> Option<Vec<&'a Policy>> {
        let user = self.user.filter(|_| self.is_filtered(relation))?;
        let applies = |policy: &&Policy| {
            policy.command.is_none_or(|own| own == command)
                && (policy.users.contains(user) || policy.users.contains(PUBLIC))
        };
        Some(self.snapshot.properties(relation.id()).policies.iter().filter(applies).collect())
    }

    /// Whether the user may learn how many rows a relation has, and what else follows from all of them.
    pub fn sees_all_rows(self, relation: &Relation) -> bool {
        self.has(relation, Privilege::Select) && !self.is_filtered(relation)
    }

    /// The same of the whole database.
    pub fn sees_everything(self) -> bool {
        self.user.is_none()
            || !self.is_restricted() && !self.snapshot.stored_relations().any(|own| self.is_filtered(own))
    }

    /// Whether the catalog shows a relation.
    pub fn knows(self, relation: &Relation) -> bool {
        Privilege::ALL.into_iter().any(|privilege| self.has(relation, privilege))
    }
}

/// All that decides what a user's continuous query may read. When that changes, the query cannot go on as it is.
#[derive(PartialEq)]
pub struct Clearance(Vec<RelationClearance>);

#[derive(PartialEq)]
struct RelationClearance {
    may_read: bool,
    may_insert: bool,
    policies: Option<Vec<Policy>>,
    view: Option<(String, Option<bool>, Option<String>)>,
}

impl Clearance {
    /// The query's creator may have been dropped, and the relations too.
    pub fn of(query: &stardb_storage::QueryDefinition, snapshot: &Snapshot) -> Self {
        let rights = Rights::new(snapshot, query.creator().map(|creator| creator.user.as_str()));
        let of_relation = |relation: &Relation| RelationClearance {
            may_read: rights.has(relation, Privilege::Select),
            may_insert: query.target().is_some() && rights.has(relation, Privilege::Insert),
            policies: rights.policies(relation, Privilege::Select).map(|own| own.into_iter().cloned().collect()),
            view: match relation {
                Relation::View(view) => {
                    Some((view.query.text.clone(), view.security_invoker, snapshot.properties(view.id).owner.clone()))
                }
                _ => None,
            },
        };
        Self(query.reads.iter().filter_map(|read| snapshot.find(&read.name, read.id)).map(of_relation).collect())
    }

    /// Whether two differ by more than a relation that has been dropped, which ends a query by itself.
    pub fn differs_from(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self != other
    }
}
