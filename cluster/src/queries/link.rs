//! An engine's host: the node that it runs on, alone or in a cluster.

use std::sync::{Arc, OnceLock};

use stardb_continuous::{Host, Job, Needs, Program};
use stardb_query::results::Answer;
use stardb_storage::{Commit, Debt, Feed, Message, Micros, ObjectId, QueryDefinition, Snapshot};
use stardb_types::Result;

use super::Engines;
use super::follower::Follower;

type Finish = dyn Fn(Job, Result<Arc<Answer>>) + Send + Sync;

/// What the engine reaches the node through.
pub(super) struct Link {
    pub engines: Arc<Engines>,
    /// A lone node's commits, until there is a cluster to follow.
    pub feed: Option<Feed>,
    pub follower: OnceLock<Arc<Follower>>,
    pub is_manual: bool,
    /// Hands the engine the outcome of a job.
    pub finish: Arc<Finish>,
}

pub(super) enum Source<'a> {
    Lone(&'a Feed),
    Cluster(&'a Arc<Follower>),
}

impl Link {
    pub fn source(&self) -> Source<'_> {
        match (self.follower.get(), &self.feed) {
            (None, Some(feed)) => Source::Lone(feed),
            _ => Source::Cluster(self.follower.wait()),
        }
    }
}

impl Host for Link {
    fn now(&self) -> Micros {
        match self.source() {
            Source::Lone(feed) => feed.now(),
            Source::Cluster(follower) => follower.member.database.clock().now(),
        }
    }

    fn is_heard(&self, channel: &str) -> bool {
        match self.source() {
            Source::Lone(_) => self.engines.channels.has_listeners(channel),
            Source::Cluster(follower) => follower.is_heard(channel),
        }
    }

    fn for_each_heard(&self, visit: &mut dyn FnMut(&str)) {
        match self.source() {
            Source::Lone(_) => self.engines.channels.for_each_heard(visit),
            Source::Cluster(follower) => follower.for_each_heard(visit),
        }
    }

    fn has_manual_clock(&self) -> bool {
        self.is_manual
    }

    fn owe(&self, commit: &Commit, is_read: &dyn Fn(ObjectId) -> bool) -> Option<Debt> {
        if let Source::Lone(feed) = self.source() { Some(feed.owe(commit, is_read)) } else { None }
    }

    fn blame(&self, relations: &[ObjectId]) {
        if let Source::Lone(feed) = self.source() {
            feed.blame(relations);
        }
    }

    fn is_wanted(&self, query: ObjectId) -> bool {
        let latest = match self.source() {
            Source::Lone(feed) => feed.latest(),
            Source::Cluster(follower) => follower.member.database.snapshot(),
        };
        latest.with_id(query).is_some() || self.engines.bare.lock().contains(&query)
    }

    fn wake(&self) {
        match self.source() {
            Source::Lone(feed) => feed.wake(),
            Source::Cluster(follower) => follower.wake(),
        }
    }

    fn send(&self, query: &Arc<QueryDefinition>, message: &Arc<Message>, is_named: bool) {
        let channel = &query.name;
        match self.source() {
            Source::Cluster(follower) if is_named => follower.send(channel, message),
            _ => self.engines.channels.send_message(channel, message),
        }
    }

    fn supply(&self, add_needs: &dyn Fn(&mut Needs)) -> Result<Option<Arc<Snapshot>>> {
        let (Some(follower), mut needs) = (self.follower.get(), Needs::default()) else { return Ok(None) };
        add_needs(&mut needs);
        follower.supply(&needs)
    }

    fn prepared(&self, query: ObjectId) -> Option<Arc<Program>> {
        self.engines.prepared.lock().remove(&query)
    }

    fn start(&self, job: Job) {
        let finish = self.finish.clone();
        let engines = self.engines.clone();
        self.engines.tasks.spawn(async move {
            let outcome = job.run(engines).await;
            finish(job, outcome);
        });
    }
}
