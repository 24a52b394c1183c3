//! What a named query leaves to the next one with its name: always its `seq`, and after CREATE OR REPLACE its messages,
//! how far it has come, and its states.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use stardb_query::results::Message;
use stardb_storage::{Change, Commit, CommitNumber, Micros, ObjectId, QueryDefinition};

use super::Engine;
use super::running::QueryBody;
use crate::graph::stream_in;
use crate::progress::{EventTimeProgress, QueryProgress, oldest_kept_name};
use crate::{Program, payload};

/// Where a new query starts from.
#[derive(Default)]
pub(super) struct Inheritance {
    /// Its first message comes after this.
    pub seq: u64,
    pub messages: Vec<Arc<Message>>,
    pub handover: Option<Handover>,
}

/// Where a replaced query has stopped.
pub(super) struct Handover {
    program: Arc<Program>,
    /// The event time up to which it has seen the rows.
    time: Micros,
    progress: EventTimeProgress,
}

/// Where a new query in event time starts, if not at its latest instant.
pub(super) fn first_progress(program: &Program, left: Option<Handover>, clock: Micros) -> Option<EventTimeProgress> {
    let present = clock - program.definition.lateness().unwrap_or(0);
    let since = program.definition.since().map(|since| since - 1);
    let Some(mut left) = left.filter(|left| since.is_none_or(|since| left.time <= since)) else {
        return since.map(|time| EventTimeProgress { times: Some([time, time.max(present)]), ..Default::default() });
    };
    let plans = program.incremental_plan().zip(left.program.incremental_plan());
    let has_same_states = plans.is_some_and(|(own, old)| own.spec.has_states_of(&old.spec));
    let instant = program.timing.as_ref().map_or(left.time, |timing| timing.instant_at(left.time));
    left.progress.checkpoint.take_if(|checkpoint| !has_same_states || checkpoint.time > instant);
    // One that has just gained a lateness is ahead of its limit, and until that passes it takes rows as they come.
    let may_be_ahead = left.program.definition.lateness().is_none() && !program.is_streaming();
    let limit = if may_be_ahead { present } else { left.time.max(present) };
    Some(EventTimeProgress { times: Some([left.time, limit]), ..left.progress })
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
        if is_replaced {
            self.with_query(id, |engine, query| {
                inheritance.messages = std::mem::take(&mut query.history).messages.into();
                let (time, progress) = match &mut query.event_clock {
                    Some(own) => {
                        if let QueryBody::Operators(sink) = &query.body {
                            own.save_states(&sink.attachment)?;
                        }
                        (own.time, *own.take_progress(engine.time, true))
                    }
                    None => (engine.time, EventTimeProgress::default()),
                };
                inheritance.handover = Some(Handover { program: query.program.clone(), time, progress });
                Ok(())
            });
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

    /// Has a new query that only selects and projects send the rows that were committed together with it.
    pub(super) fn send_rows_of_own_commit(&mut self, id: ObjectId, commit: &Commit) {
        self.with_query(id, |engine, query| {
            let sole = query.program.incremental_plan().and_then(|plan| plan.spec.sole_stream());
            let added =
                Vec::from_iter(commit.appended().filter(|(own, _)| Some(*own) == sole).map(|(_, rows)| rows.clone()));
            let follows_commits = query.event_clock.is_none() && !query.is_rstream() && !added.is_empty();
            let (Some(stream), QueryBody::Operators(sink), true) = (sole, &mut query.body, follows_commits) else {
                return Ok(());
            };
            let added = stream_in(&engine.snapshot, stream)?.with_rows(&added);
            sink.add_result_of(&added, engine.graph(&query.program, &mut query.event_clock), 1)?;
            engine.outbox.touched.insert(id);
            if query.program.is_periodic() { Ok(()) } else { engine.drain_sink(query, true) }
        });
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
