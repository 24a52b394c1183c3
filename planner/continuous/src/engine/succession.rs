//! What a named query leaves to the next one with its name: always its `seq`, and after CREATE OR REPLACE its messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_query::results::Message;
use stardb_storage::{Change, Commit, CommitNumber, Micros, ObjectId, QueryDefinition};

use super::Engine;
use crate::payload;
use crate::progress::{QueryProgress, oldest_kept_name};

/// Where a new query starts from.
#[derive(Default)]
pub(super) struct Inheritance {
    /// Its first message comes after this.
    pub seq: u64,
    pub messages: Vec<Arc<Message>>,
    /// The event time up to which the rows have been seen.
    pub time: Option<Micros>,
}

/// The last `seq` under each name whose query has been dropped, with the commit of that.
#[derive(Default)]
pub(super) struct DroppedNames {
    all: HashMap<ObjectId, (u64, CommitNumber)>,
    unlogged: Vec<ObjectId>,
}

impl DroppedNames {
    pub fn of(entries: &BTreeMap<ObjectId, QueryProgress>) -> Self {
        let all = entries.iter().map(|(name, entry)| (*name, (entry.seq, entry.refreshed))).collect();
        Self { all, unlogged: Vec::new() }
    }

    fn insert(&mut self, name: ObjectId, seq: u64, commit: CommitNumber) {
        if self.all.len() == self.all.capacity()
            && let Some(oldest) = oldest_kept_name(self.all.values().map(|(_, commit)| *commit))
        {
            self.all.retain(|_, (_, commit)| *commit >= oldest);
        }
        self.all.insert(name, (seq, commit));
        self.unlogged.push(name);
    }

    pub fn take_entries(&mut self, is_whole: bool) -> impl Iterator<Item = (ObjectId, QueryProgress)> {
        let unlogged = std::mem::take(&mut self.unlogged);
        let names = if is_whole { self.all.keys().copied().collect() } else { unlogged };
        names.into_iter().filter_map(|name| {
            let (seq, refreshed) = *self.all.get(&name)?;
            Some((name, QueryProgress { seq, refreshed, ..QueryProgress::default() }))
        })
    }
}

impl Engine {
    /// Takes leave of a query that a commit drops, if it runs here, and returns what it leaves to one that replaces it.
    pub(super) fn bequeath(&mut self, id: ObjectId, name: &str, commit: &Commit) -> Option<Inheritance> {
        let definition = self.snapshot.with_id(id)?.as_query()?.clone();
        let replaces = |change: &Change| match change {
            Change::CreateQuery(query) => query.predecessor().is_some_and(|own| own.id == id && own.is_replaced),
            _ => false,
        };
        let is_replaced = commit.snapshot.relation(name).is_some() && commit.changes().any(replaces);
        if is_replaced {
            self.rejoin(|own| own == id);
        }
        let mut inheritance = Inheritance { seq: self.last_seq(id)?, ..Inheritance::default() };
        if let Some(query) = self.queries.all.get_mut(&id).filter(|_| is_replaced) {
            inheritance.messages = std::mem::take(&mut query.history).messages.into();
            inheritance.time = query.event_clock.as_ref().map(|own| own.time);
        }
        if !is_replaced && self.outbox.host.has_listeners(name) {
            inheritance.seq += 1;
            self.outbox.put(definition, Arc::new(payload::of_drop(name, (inheritance.seq, self.time))), true);
        }
        if inheritance.seq > 0 {
            self.dropped_names.insert(ObjectId::of_name(name), inheritance.seq, commit.snapshot.commit);
            self.outbox.is_urgent = true;
        }
        is_replaced.then_some(inheritance)
    }

    /// No message that a named query has sent has a higher `seq`.
    fn last_seq(&mut self, id: ObjectId) -> Option<u64> {
        let Some(handle) = self.lanes.iter().find(|handle| handle.queries.contains_key(&id)) else {
            let mut seq = self.dormant_report(id).map(|report| report.seq);
            self.with_query(id, |engine, query| {
                engine.count_refreshes(query);
                seq = query.is_named().then_some(query.seq);
                Ok(())
            });
            return seq;
        };
        let reported = handle.lane.report(id).or_else(|| handle.queries[&id].report.clone())?.seq;
        let logged = handle.progress.entries.get(&id).map_or(self.outbox.highest_seq, |entry| entry.seq);
        Some(reported.max(logged))
    }

    /// What a query that starts now gets from the earlier ones with its name.
    pub(super) fn inheritance_of(&self, query: &QueryDefinition, left: Option<Inheritance>) -> Inheritance {
        let name = ObjectId::of_name(&query.name);
        let dropped = self.dropped_names.all.get(&name).map_or(0, |(seq, _)| *seq);
        let seq = dropped.max(self.outbox.host.recorded_seq(name)).max(self.snapshot.reserved_values(name));
        Inheritance { seq, ..left.unwrap_or_default() }
    }
}
