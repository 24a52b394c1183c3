//! Filter-and-aggregate queries over one stream that refresh with one period.
//!
//! Their instants are multiples of the period, so the edges of a window fall only on certain times.
//! The stretch between two of those is a pane, with a partial state for each group. A row is added
//! to one pane of each store that it matches, and a refresh merges the panes in a window. Queries
//! that differ only in the length of their window share a store.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, UInt32Array};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, Rows, SortField};
use foldhash::HashMap;
use foldhash::fast::FixedState;
use hashbrown::HashTable;
use rayon::prelude::*;

use super::{QueryIndex, Reach};
use crate::aggregate::{Aggregation, Grouped, Groups, Key, Partial, States, TimeCut, Watch};
use crate::{Column, Error, Micros, OpenSegment, Result, Segment, Stream};

/// A store with more entries than this finds them through a hash table.
const FEW_ENTRIES: usize = 24;
/// Matches are folded in blocks of this many, whose states stay in the cache.
const BLOCK_MATCHES: usize = 8192;
const PARALLEL_STORES: usize = 2048;

/// Cuts time at each multiple of a period plus each of at most two phases.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Edges {
    period: Micros,
    phases: [Option<Micros>; 2],
}

impl TimeCut for Edges {
    fn cut(&self, time: Micros) -> (i64, Micros) {
        let starts = self.phases.iter().flatten().map(|phase| time - (time - phase).rem_euclid(self.period));
        (starts.clone().max().unwrap_or(Micros::MIN), starts.min().map_or(Micros::MAX, |start| start + self.period))
    }
}

/// The keys and measures of stores, which fold a block of matches together.
struct Shape {
    aggregation: Aggregation,
    converter: RowConverter,
    empty: Vec<Partial>,
}

/// States by pane and group. A group is its keys in Arrow's row format.
#[derive(Default)]
struct Entries {
    names: Vec<(Micros, Box<[u8]>)>,
    /// Those of the first entry, then those of the second, and so on.
    states: Vec<Partial>,
    table: HashTable<u32>,
    key_bytes: usize,
}

fn hash(start: Micros, key: &[u8]) -> u64 {
    FixedState::default().hash_one((start, key))
}

impl Entries {
    fn states_of(&mut self, start: Micros, key: &[u8], empty: &[Partial]) -> &mut [Partial] {
        let is_it = |name: &(Micros, Box<[u8]>)| name.0 == start && (key.is_empty() || *name.1 == *key);
        let found = match self.names.len() {
            ..=FEW_ENTRIES => self.names.iter().rposition(is_it),
            count if is_it(&self.names[count - 1]) => Some(count - 1),
            count => {
                let hash_of =
                    |position: &u32| hash(self.names[*position as usize].0, &self.names[*position as usize].1);
                for position in self.table.len() as u32..count as u32 {
                    self.table.insert_unique(hash_of(&position), position, hash_of);
                }
                self.table
                    .find(hash(start, key), |position| is_it(&self.names[*position as usize]))
                    .map(|found| *found as usize)
            }
        };
        let position = found.unwrap_or_else(|| {
            self.names.push((start, key.into()));
            self.states.extend_from_slice(empty);
            self.key_bytes += key.len();
            self.names.len() - 1
        });
        &mut self.states[position * empty.len()..][..empty.len()]
    }

    fn drop_before(&mut self, time: Micros, measures: usize) {
        if self.names.iter().any(|(start, _)| *start < time) {
            let mut starts = self.names.iter().flat_map(|(start, _)| std::iter::repeat_n(*start, measures));
            self.states.retain(|_| starts.next() >= Some(time));
            self.names.retain(|(start, _)| *start >= time);
            self.key_bytes = self.names.iter().map(|(_, key)| key.len()).sum();
            self.table.clear();
        }
    }

    fn clear(&mut self) {
        self.names.clear();
        self.states.clear();
        self.table.clear();
        self.key_bytes = 0;
    }

    fn bytes(&self) -> usize {
        self.names.capacity() * size_of::<(Micros, Box<[u8]>)>()
            + self.states.capacity() * size_of::<Partial>()
            + self.table.allocation_size()
            + self.key_bytes
    }
}

/// One query's window on a store.
struct Window {
    query: u64,
    reach: Reach,
    /// The result of the latest refresh, and that refresh's instant if the result changed then.
    result: Entries,
    changed: Micros,
}

struct Store {
    shape: Arc<Shape>,
    edges: Edges,
    panes: Entries,
    /// The panes that start before this are not kept.
    oldest: Micros,
    is_dirty: bool,
    /// The first instant at which a pane enters or leaves a window.
    next_change: Micros,
    windows: Vec<Window>,
    max_bytes: usize,
    aggregation: Box<Aggregation>,
    name: Arc<[u8]>,
}

impl Store {
    fn refresh(&mut self, instant: Micros) {
        let (empty, mut next_change) = (&self.shape.empty, Micros::MAX);
        self.oldest = self.windows.iter().map(|window| *window.reach.at(instant).start()).min().unwrap_or(Micros::MIN);
        self.panes.drop_before(self.oldest, empty.len());
        for Window { reach, result, changed, .. } in &mut self.windows {
            let times = reach.at(instant);
            result.clear();
            *changed = instant;
            for (position, (start, key)) in self.panes.names.iter().enumerate() {
                if times.contains(start) {
                    let states = &self.panes.states[position * empty.len()..];
                    result.states_of(0, key, empty).iter_mut().zip(states).for_each(|(total, state)| total.add(state));
                    next_change = next_change.min(reach.exit(*start));
                } else if start > times.end() {
                    next_change = next_change.min(reach.entry(*start));
                }
            }
        }
        (self.is_dirty, self.next_change) = (false, next_change);
    }

    fn bytes(&self) -> usize {
        let windows = self.windows.iter().map(|window| size_of::<Window>() + window.result.bytes());
        size_of::<Self>() + self.panes.bytes() + windows.sum::<usize>()
    }
}

/// A query's place among the panes.
#[derive(Debug, Clone, Copy)]
pub struct Member {
    store: u32,
    query: u64,
}

pub struct Panes {
    period: Micros,
    index: QueryIndex,
    stores: Vec<Option<Store>>,
    free: Vec<u32>,
    by_name: HashMap<(Arc<[u8]>, Edges), u32>,
    shapes: HashMap<String, Arc<Shape>>,
    /// For each store, its first instant with a new result. This list is all that a refresh reads
    /// of a store that has none.
    due: Vec<Micros>,
    /// The queries that cannot go on, since this was last taken.
    failed: Vec<(u64, Error)>,
}

impl Panes {
    pub fn new(period: Micros) -> Self {
        let (index, by_name, shapes) = Default::default();
        Self {
            period,
            index,
            stores: Vec::new(),
            free: Vec::new(),
            by_name,
            shapes,
            due: Vec::new(),
            failed: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// Adds a query, from the stored rows and views. Aggregations with one `name` must be equal.
    pub fn join(
        &mut self,
        query: u64,
        (aggregation, name): (&Aggregation, &[u8]),
        reach: Reach,
        (stream, instant): (&Stream, Micros),
        max_bytes: usize,
    ) -> Result<Member> {
        let phases = [reach.from, reach.to.map(|to| to + 1)].map(|edge| edge.map(|edge| edge.rem_euclid(self.period)));
        let (edges, shape) = (Edges { period: self.period, phases }, self.shape(aggregation, stream)?);
        let used = std::sync::atomic::AtomicUsize::new(0);
        let watch = |bytes: usize| match used.fetch_add(bytes, std::sync::atomic::Ordering::Relaxed) > max_bytes {
            true => Err(Error::StateLimit(max_bytes)),
            false => Ok(()),
        };
        let result = shape.load(aggregation, None, reach.at(instant), stream, &watch)?;
        let window = Window { query, reach, result, changed: instant };
        let oldest = *reach.at(instant - instant.rem_euclid(self.period) + self.period).start();
        let load = || shape.load(aggregation, Some(edges), oldest..=Micros::MAX, stream, &watch);
        let name: Arc<[u8]> = name.into();
        if let Some(&id) = self.by_name.get(&(name.clone(), edges))
            && let Some(store) = &mut self.stores[id as usize]
        {
            if oldest < store.oldest {
                (store.panes, store.oldest) = (load()?, oldest);
            }
            store.windows.push(window);
            (store.is_dirty, store.max_bytes, self.due[id as usize]) =
                (true, store.max_bytes.max(max_bytes), Micros::MIN);
            return Ok(Member { store: id, query });
        }
        let store = Store {
            panes: load()?,
            shape: shape.clone(),
            edges,
            oldest,
            is_dirty: true,
            next_change: Micros::MIN,
            windows: vec![window],
            max_bytes,
            aggregation: Box::new(aggregation.clone()),
            name: name.clone(),
        };
        let id = self.free.pop().unwrap_or_else(|| {
            self.stores.push(None);
            self.due.push(Micros::MAX);
            self.due.len() as u32 - 1
        });
        (self.stores[id as usize], self.due[id as usize]) = (Some(store), Micros::MIN);
        self.by_name.insert((name, edges), id);
        self.index.insert(id, aggregation.filter.clone(), stream);
        Ok(Member { store: id, query })
    }

    fn shape(&mut self, aggregation: &Aggregation, stream: &Stream) -> Result<Arc<Shape>> {
        let name = format!("{:?} {:?}", aggregation.keys, aggregation.measures);
        if let Some(shape) = self.shapes.get(&name) {
            return Ok(shape.clone());
        }
        let fields = aggregation.keys.iter().map(|key| SortField::new(key.data_type(&stream.definition.columns)));
        let shape = Shape {
            converter: RowConverter::new(fields.collect())?,
            empty: aggregation.empty_states(stream),
            aggregation: aggregation.clone(),
        };
        self.shapes.retain(|_, shape| Arc::strong_count(shape) > 1);
        Ok(self.shapes.entry(name).or_insert(Arc::new(shape)).clone())
    }

    pub fn leave(&mut self, member: Member) {
        let slot = &mut self.stores[member.store as usize];
        slot.iter_mut().for_each(|store| store.windows.retain(|window| window.query != member.query));
        if let Some(store) = slot.take_if(|store| store.windows.is_empty()) {
            self.by_name.remove(&(store.name, store.edges));
            self.index.remove(member.store);
            self.free.push(member.store);
            self.due[member.store as usize] = Micros::MAX;
        }
    }

    /// Takes in a segment that has just been appended to the stream.
    pub fn add(&mut self, stream: &Stream, segment: &Arc<Segment>) {
        let (segment, columns) = (segment.open(), &stream.definition.columns);
        let (mut index, mut matches, mut folded) = (std::mem::take(&mut self.index), Vec::new(), Ok(()));
        let untestable = index.matches(&segment, 0..segment.rows() as u32, |store, row| {
            matches.push((store, row));
            if matches.len() == BLOCK_MATCHES {
                folded = folded.clone().and(self.fold(&segment, &mut matches, columns));
            }
        });
        self.index = index;
        match folded.and(self.fold(&segment, &mut matches, columns)).and(untestable) {
            Ok(untestable) => untestable.iter().for_each(|(store, error)| self.fail(*store, error)),
            Err(error) => (0..self.stores.len() as u32).for_each(|store| self.fail(store, &error)),
        }
    }

    /// Adds matches to their panes, those of one shape at a time.
    fn fold(&mut self, segment: &OpenSegment, matches: &mut Vec<(u32, u32)>, columns: &[Column]) -> Result<()> {
        let shape_of = |stores: &[Option<Store>], store: u32| {
            stores[store as usize].as_ref().map(|store| Arc::as_ptr(&store.shape))
        };
        if self.shapes.len() > 1 {
            matches.sort_by_key(|(store, _)| shape_of(&self.stores, *store));
        }
        let (times, mut rest) = (segment.times()?, matches.as_slice());
        while let Some(shape) =
            rest.first().and_then(|(store, _)| Some(self.stores[*store as usize].as_ref()?.shape.clone()))
        {
            let count = rest.partition_point(|(store, _)| shape_of(&self.stores, *store) == Some(Arc::as_ptr(&shape)));
            let (run, later) = rest.split_at(count);
            let rows = UInt32Array::from_iter_values(run.iter().map(|(_, row)| *row));
            let keys = shape.keys_of(segment, &rows, columns)?;
            let (groups, sizes) = ((0..count as u32).collect::<Vec<_>>(), vec![1; count]);
            let each_alone = Grouped { rows: rows.values(), groups: &groups, sizes: &sizes };
            let states = shape.aggregation.measures.iter().map(|measure| States::of(*measure, segment, &each_alone));
            let states = states.collect::<Result<Vec<_>>>()?;
            for (position, (id, row)) in run.iter().enumerate() {
                let (Some(store), time) = (&mut self.stores[*id as usize], times[*row as usize]) else { continue };
                if time >= store.oldest {
                    let key = keys.as_ref().map_or(&[][..], |keys| keys.row(position).data());
                    let (before, start) = (store.panes.names.capacity(), store.edges.cut(time).0);
                    let totals = store.panes.states_of(start, key, &shape.empty);
                    totals.iter_mut().zip(&states).for_each(|(total, states)| states.add_to(position, total));
                    if !std::mem::replace(&mut store.is_dirty, true) {
                        self.due[*id as usize] = Micros::MIN;
                    }
                    if store.panes.names.capacity() > before && store.bytes() > store.max_bytes {
                        let error = Error::StateLimit(store.max_bytes);
                        self.fail(*id, &error);
                    }
                }
            }
            rest = later;
        }
        matches.clear();
        Ok(())
    }

    /// Reports a store's queries, and lets it take no more rows.
    fn fail(&mut self, id: u32, error: &Error) {
        if let Some(store) = self.stores[id as usize].as_mut().filter(|store| store.oldest != Micros::MAX) {
            self.failed.extend(store.windows.iter().map(|window| (window.query, error.clone())));
            store.oldest = Micros::MAX;
        }
    }

    /// The queries that cannot go on, and must leave before the next refresh.
    pub fn take_failed(&mut self) -> Vec<(u64, Error)> {
        std::mem::take(&mut self.failed)
    }

    /// Brings the results to an instant, which is a multiple of the period. Returns the queries whose
    /// sums of floats have overflowed there.
    pub fn refresh(&mut self, stream: &Stream, instant: Micros) -> Vec<(u64, Error)> {
        let refresh = |(store, due): (&mut Option<Store>, &mut Micros)| {
            let store = store.as_mut().filter(|_| *due <= instant)?;
            store.refresh(instant);
            *due = store.next_change;
            let is_doubtful = |window: &&Window| window.result.states.iter().any(Partial::has_left_the_floats);
            let overflowed = store.windows.iter().filter(is_doubtful).filter_map(|window| {
                *due = Micros::MIN;
                let mut aggregation = Aggregation::clone(&store.aggregation);
                aggregation.filter.narrow_times(window.reach.at(instant));
                Some((window.query, aggregation.run(stream, &|_| Ok(())).err()?))
            });
            Some(overflowed.collect::<Vec<_>>())
        };
        if self.due.iter().filter(|due| **due <= instant).count() < PARALLEL_STORES {
            let due = self.stores.iter_mut().zip(&mut self.due).filter(|(_, due)| **due <= instant);
            return due.filter_map(refresh).flatten().collect();
        }
        let all = self.stores.par_iter_mut().zip(&mut self.due).with_min_len(PARALLEL_STORES / 4);
        all.filter(|(_, due)| **due <= instant).filter_map(refresh).flatten_iter().collect()
    }

    fn window(&self, member: Member) -> Option<(&Store, &Window)> {
        let store = self.stores[member.store as usize].as_ref()?;
        Some((store, store.windows.iter().find(|window| window.query == member.query)?))
    }

    /// The instant of the last refresh that may have changed a query's result.
    pub fn changed(&self, member: Member) -> Micros {
        self.window(member).map_or(Micros::MAX, |(_, window)| window.changed)
    }

    /// A query's result as of the latest refresh. One without keys has its one group even with no rows.
    pub fn result(&self, member: Member) -> Result<Groups> {
        let (store, Window { result, .. }) = self.window(member).ok_or(Error::Unsupported("a query that has left"))?;
        let (Shape { converter, empty, aggregation }, parser) = (&*store.shape, store.shape.converter.parser());
        let of_group = |group: usize| result.states[group * empty.len()..][..empty.len()].to_vec();
        let mut states: Vec<_> = (0..result.names.len()).map(of_group).collect();
        states.extend((states.is_empty() && aggregation.keys.is_empty()).then(|| empty.clone()));
        let keys = converter.convert_rows(result.names.iter().map(|(_, key)| parser.parse(key)))?;
        Ok(Groups { labels: vec![0; states.len()], keys, states })
    }

    /// A query's share of its store.
    pub fn bytes(&self, member: Member) -> usize {
        self.window(member).map_or(0, |(store, _)| store.bytes() / store.windows.len())
    }
}

impl Shape {
    fn keys_of(&self, segment: &OpenSegment, rows: &UInt32Array, columns: &[Column]) -> Result<Option<Rows>> {
        let keys = self.aggregation.keys.iter().map(|key| key.read(segment, rows, columns));
        self.encode(&keys.collect::<Result<Vec<_>>>()?)
    }

    fn encode(&self, keys: &[ArrayRef]) -> Result<Option<Rows>> {
        Ok((!keys.is_empty()).then(|| self.converter.convert_columns(keys)).transpose()?)
    }

    /// Aggregates the stored rows of some times, by pane if there are edges.
    fn load(
        &self,
        aggregation: &Aggregation,
        edges: Option<Edges>,
        times: std::ops::RangeInclusive<Micros>,
        stream: &Stream,
        watch: Watch,
    ) -> Result<Entries> {
        let (mut aggregation, mut entries) = (aggregation.clone(), Entries::default());
        aggregation.filter.narrow_times(times);
        if stream.segments().all(|segment| !aggregation.filter.may_match(segment)) {
            return Ok(entries);
        }
        let cut = edges.filter(|edges| edges.phases != [None; 2]);
        aggregation.keys.extend(cut.map(|edges| Key::Time(Arc::new(edges))));
        let Groups { mut keys, states, .. } = aggregation.run_unchecked(stream, watch)?;
        let starts: Option<Int64Array> =
            cut.and_then(|_| keys.pop()).map(|starts| starts.as_primitive::<Int64Type>().clone());
        let keys = self.encode(&keys)?;
        for (group, states) in states.iter().enumerate() {
            let key = keys.as_ref().map_or(&[][..], |keys| keys.row(group).data());
            let start = starts.as_ref().map_or(Micros::MIN, |starts| starts.value(group));
            entries
                .states_of(start, key, &self.empty)
                .iter_mut()
                .zip(states)
                .for_each(|(total, state)| total.add(state));
        }
        Ok(entries)
    }
}
