//! Drives [`Shards`] with model engines through moves, crashes, lost cells, and records that come late or never. Every
//! query is to send one message for each commit of rows in its life. `SHARD_SEEDS=100000` runs more seeds.

use rand::prelude::*;
use stardb_continuous::QueryPositions;

use super::*;

const NODES: NodeId = 4;
const STREAMS: [ObjectId; 2] = [ObjectId(1), ObjectId(2)];
const PARTS: u64 = 8;

#[derive(Clone, Copy)]
enum Event {
    Rows,
    Create(ObjectId),
    Drop(ObjectId),
}

struct Query {
    anchored: Anchored,
    reads: Option<ObjectId>,
    created: u64,
    dropped: u64,
}

/// The commits, and the queries that there have been.
struct Database {
    events: Vec<Event>,
    queries: BTreeMap<ObjectId, Query>,
}

impl Database {
    fn latest(&self) -> u64 {
        self.events.len() as u64 - 1
    }

    fn queries_at(&self, commit: u64) -> impl Iterator<Item = &Query> {
        self.queries.values().filter(move |query| (query.created..query.dropped).contains(&commit))
    }

    fn is_read(&self, id: ObjectId) -> bool {
        self.queries_at(self.latest()).any(|query| query.reads == Some(id))
    }

    fn is_linked(&self, id: ObjectId) -> bool {
        self.queries[&id].reads.is_some() || self.queries.values().any(|query| query.reads == Some(id))
    }
}

fn at(commit: u64) -> Position {
    Position { commit: CommitNumber(commit), time: commit as i64 }
}

/// A query's id and `seq`, and the commit that the message is about.
type Message = (ObjectId, u64, u64);

struct Publish {
    lease: Lease,
    record: ProgressRecord,
    messages: Vec<Message>,
}

struct Engine {
    lease: Lease,
    shard: Shard,
    commit: u64,
    unstarted: BTreeSet<Position>,
    /// Each query's last `seq`, and how far each that runs has come.
    seqs: BTreeMap<ObjectId, u64>,
    running: BTreeMap<ObjectId, u64>,
    outbox: Vec<Message>,
    /// An engine has one record on its way at a time, and never goes on if that is lost.
    awaits_outcome: bool,
    /// Whether a query has run without one that it reads, which only a deposed engine may see.
    has_lacked_a_read: bool,
}

impl Engine {
    fn start_due(&mut self, database: &Database) {
        if self.unstarted.remove(&at(self.commit)) {
            let is_due = |query: &&Query| self.shard.start_of(query.anchored) == Some(at(self.commit));
            self.running
                .extend(database.queries_at(self.commit).filter(is_due).map(|query| (query.anchored.id, self.commit)));
        }
        let mut reads = self.running.keys().filter_map(|id| database.queries[id].reads);
        self.has_lacked_a_read |= reads.any(|read| !self.running.contains_key(&read));
    }

    /// Takes the next commit. A query that `lags` stays behind, as it would in a lane.
    fn step(&mut self, database: &Database, mut lags: impl FnMut() -> bool) {
        self.commit += 1;
        match database.events[self.commit as usize] {
            Event::Rows => {}
            Event::Drop(id) => _ = self.running.remove(&id),
            Event::Create(id) => {
                if self.shard.start_of(database.queries[&id].anchored).is_some_and(|start| start < at(self.commit)) {
                    self.running.insert(id, self.commit);
                }
            }
        }
        for (id, done) in self.running.iter_mut().filter(|(id, _)| database.is_linked(**id) || !lags()) {
            for commit in
                (*done + 1..=self.commit).filter(|commit| matches!(database.events[*commit as usize], Event::Rows))
            {
                let seq = self.seqs.entry(*id).or_default();
                *seq += 1;
                self.outbox.push((*id, *seq, commit));
            }
            *done = self.commit;
        }
        self.start_due(database);
    }

    fn publish(&mut self) -> Option<Publish> {
        if !self.unstarted.is_empty() || std::mem::replace(&mut self.awaits_outcome, true) {
            return None;
        }
        let behind = self.running.iter().filter(|(_, done)| **done < self.commit).map(|(id, done)| (*id, at(*done)));
        let positions = QueryPositions { furthest: at(self.commit), behind: behind.collect() };
        let Position { commit, time } = positions.behind.values().copied().fold(positions.furthest, Position::min);
        let record = ProgressRecord { commit, time, positions: Some(positions), ..ProgressRecord::default() };
        Some(Publish { lease: self.lease, record, messages: std::mem::take(&mut self.outbox) })
    }
}

struct World {
    random: StdRng,
    database: Database,
    shards: Shards,
    /// Deposed engines run on for a while, as on a node that is cut off.
    engines: Vec<Engine>,
    in_flight: Vec<Publish>,
    /// The commits of the messages that listeners have had from each query.
    heard: BTreeMap<ObjectId, Vec<u64>>,
}

impl World {
    fn commit(&mut self, event: Event) {
        self.database.events.push(event);
        if self.database.queries_at(self.database.latest()).next().is_none() {
            self.shards.skip_to(at(self.database.latest()));
        }
    }

    fn some_query(&mut self) -> Option<Anchored> {
        self.database.queries_at(self.database.latest()).map(|query| query.anchored).choose(&mut self.random)
    }

    fn create(&mut self) {
        let created = self.database.latest() + 1;
        let id = ObjectId(100 + created);
        let read = self.some_query().filter(|_| self.random.random_ratio(1, 6));
        let anchor = (STREAMS[self.random.random_range(0..2)], self.random.random_range(0..CellRanges::END));
        let anchor = (read.is_none() && self.random.random_ratio(5, 6)).then_some(anchor);
        let query =
            Query { anchored: Anchored { id, anchor }, reads: read.map(|read| read.id), created, dropped: u64::MAX };
        self.database.queries.insert(id, query);
        read.into_iter().for_each(|read| self.shards.pin(read));
        self.commit(Event::Create(id));
    }

    fn drop_one(&mut self) {
        if let Some(Anchored { id, .. }) = self.some_query().filter(|query| !self.database.is_read(query.id)) {
            let commit = self.database.latest() + 1;
            self.database.queries.entry(id).and_modify(|query| query.dropped = commit);
            self.shards.note_dropped(id, CommitNumber(commit));
            self.commit(Event::Drop(id));
        }
    }

    fn disturb(&mut self) {
        let lease = self.shards.leases().choose(&mut self.random).unwrap();
        match self.random.random_range(0..6) {
            0 => self.shards.hand_over(lease.node, self.random.random_range(1..=NODES)),
            1 => {
                let own = self.database.queries_at(self.database.latest()).map(|query| query.anchored);
                let own = own.filter(|query| self.shards.node_of(*query) == Some(lease.node));
                let waiting: Vec<_> =
                    own.filter(|query| !self.database.is_linked(query.id) && self.random.random()).collect();
                self.shards.restart(lease.node, &waiting, [(STREAMS[0], CellRanges::all())].into());
            }
            2 => self.shards.end_waiting(),
            3 => {
                // A node crashes, with what it had in memory, and a record is lost.
                self.engines.retain(|engine| engine.lease.node != lease.node);
                self.shards.renew([lease.node]);
                self.in_flight.pop();
            }
            _ => {
                let parts = self.random.random_range(1..=PARTS);
                let bound = |part: u64| CellRanges::END * part / parts;
                let territory = |part| (bound(part)..bound(part + 1), self.random.random_range(1..=NODES));
                let territories: Vec<_> = (0..parts).map(territory).collect();
                self.shards.set_territories(STREAMS[self.random.random_range(0..2)], &territories);
            }
        }
    }

    fn start_engine(&mut self, lease: Lease) {
        if self.engines.iter().all(|engine| engine.lease != lease) {
            let shard = Shard { node: lease.node, shards: self.shards.clone() };
            let mut engine = Engine {
                lease,
                commit: self.shards.oldest_on(lease.node).unwrap().commit.0,
                unstarted: shard.positions(),
                shard,
                seqs: self.heard.iter().map(|(id, commits)| (*id, commits.len() as u64)).collect(),
                running: BTreeMap::new(),
                outbox: Vec::new(),
                awaits_outcome: false,
                has_lacked_a_read: false,
            };
            engine.start_due(&self.database);
            self.engines.retain(|old| old.lease.node != lease.node);
            self.engines.push(engine);
        }
    }

    fn apply(&mut self, Publish { lease, record, messages }: Publish) {
        if self.shards.is_current(lease) {
            let latest = self.database.latest();
            let find = |id| self.database.queries_at(latest).map(|query| query.anchored).find(|query| query.id == id);
            self.shards.advance(lease.node, &record, CommitNumber(latest), find);
            for (id, seq, commit) in messages {
                let heard = self.heard.entry(id).or_default();
                heard.push(commit);
                assert_eq!(seq, heard.len() as u64);
            }
            self.engines
                .iter_mut()
                .filter(|engine| engine.lease == lease)
                .for_each(|engine| engine.awaits_outcome = false);
        }
    }

    fn step(&mut self) {
        let engine = (0..self.engines.len()).choose(&mut self.random).map(|engine| &mut self.engines[engine]);
        match (self.random.random_range(0..100), engine) {
            (0..10, _) => self.commit(Event::Rows),
            (10..14, _) => self.create(),
            (14..16, _) => self.drop_one(),
            (16..20, _) => self.disturb(),
            (20..35, _) => {
                let lease = self.shards.leases().choose(&mut self.random).unwrap();
                self.start_engine(lease);
            }
            (35..70, Some(engine)) => {
                for _ in (engine.commit..self.database.latest()).take(self.random.random_range(1..20)) {
                    engine.step(&self.database, || self.random.random_ratio(1, 5));
                }
            }
            (70..85, Some(engine)) => self.in_flight.extend(engine.publish()),
            _ => {
                if let Some(next) = (0..self.in_flight.len()).choose(&mut self.random) {
                    let publish = self.in_flight.swap_remove(next);
                    self.apply(publish);
                }
            }
        }
    }

    /// Lets all shards start anew and catch up.
    fn settle(&mut self) {
        self.shards.end_waiting();
        self.shards.renew(1..=NODES);
        self.commit(Event::Rows);
        for lease in Vec::from_iter(self.shards.leases()) {
            self.start_engine(lease);
            let mut engine = self.engines.pop().unwrap();
            (engine.commit..self.database.latest()).for_each(|_| engine.step(&self.database, || false));
            self.apply(engine.publish().unwrap());
        }
    }
}

fn run(seed: u64) -> BTreeMap<ObjectId, Vec<u64>> {
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        database: Database { events: vec![Event::Rows], queries: BTreeMap::new() },
        shards: Shards::on_one_node(Lease { node: 1, term: 1 }, &ProgressRecord::default(), []),
        engines: Vec::new(),
        in_flight: Vec::new(),
        heard: BTreeMap::new(),
    };
    for _ in 0..600 {
        let oldest = world.shards.oldest();
        world.step();
        let mut current = world.engines.iter().filter(|engine| world.shards.is_current(engine.lease));
        assert!(!current.any(|engine| engine.has_lacked_a_read), "seed {seed}");
        assert!(world.shards.oldest() >= oldest, "seed {seed}: a query needs commits that may be gone");
    }
    world.settle();
    let World { database, shards, heard, .. } = world;
    for (id, query) in &database.queries {
        let life = query.created..query.dropped.min(database.latest() + 1);
        let expected: Vec<_> = life.filter(|commit| matches!(database.events[*commit as usize], Event::Rows)).collect();
        let heard = heard.get(id).map_or(&[][..], Vec::as_slice);
        // A query that is dropped while it is behind never sends the rest.
        let is_whole = heard == expected || query.dropped != u64::MAX && expected.starts_with(heard);
        assert!(is_whole, "seed {seed}: {id:?} has sent {heard:?}, and not {expected:?}");
    }
    assert_eq!(shards.oldest(), at(database.latest()), "seed {seed}");
    assert!(shards.stragglers.is_empty() && shards.abandoned.is_empty(), "seed {seed}");
    assert!(shards.pinned.iter().all(|id| database.queries[id].dropped == u64::MAX), "seed {seed}");
    heard
}

#[test]
fn no_message_is_lost_doubled_or_out_of_order() {
    let seeds = std::env::var("SHARD_SEEDS").map_or(500, |count| count.parse().unwrap());
    let messages: usize = (0..seeds).map(|seed| run(seed).values().map(Vec::len).sum::<usize>()).sum();
    assert!(messages as u64 > 100 * seeds);
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn a_dropped_query_that_is_still_behind_does_not_void_its_shards_record() {
    let mut shards = Shards::on_one_node(Lease { node: 1, term: 1 }, &ProgressRecord::default(), []);
    for furthest in [5, 6] {
        let positions = QueryPositions { furthest: at(furthest), behind: [(ObjectId(9), at(2))].into() };
        let record =
            ProgressRecord { commit: CommitNumber(2), positions: Some(positions), ..ProgressRecord::default() };
        assert!(shards.advance(1, &record, CommitNumber(10), |_| None));
        assert_eq!(shards.oldest(), at(furthest));
    }
}
