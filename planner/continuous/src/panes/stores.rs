//! Filter-and-aggregate queries over one stream that refresh with one period.
//!
//! Their instants are multiples of the period, so the edges of a window fall only on certain times.
//! The stretch between two of those is a pane, with a partial state for each group. A row is added
//! to one pane of each store that it matches, and a refresh merges the panes in a window. Queries
//! that differ only in the length of their window share a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

use arrow::array::{ArrayRef, AsArray, Int64Array, UInt32Array};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, Rows, SortField};
use foldhash::HashMap;
use parking_lot::Mutex;
use rayon::prelude::*;
use stardb_query::scan::{PaneBoundaries, TimeWindow};
use stardb_storage::aggregate::{
    Aggregation, GroupKey, GroupedRows, Groups, Measure, MemoryWatcher, PartialState, StateColumn, TimeBucketing,
};
use stardb_storage::{Column, Error, Micros, OpenSegment, Result, Segment, Stream};

use super::QueryIndex;
use super::entries::Entries;
use super::index::Matcher;

/// The rows that one thread matches at a time.
const PIECE_ROWS: usize = 4096;
/// Matches are folded in blocks of this many, whose states stay in the cache.
const BLOCK_MATCHES: usize = 8192;
const PARALLEL_STORES: usize = 2048;

/// The keys and measures of stores, which fold a block of matches together.
struct StoreLayout {
    aggregation: Aggregation,
    converter: RowConverter,
    empty: Vec<PartialState>,
}

/// One query's window on a store.
struct Window {
    query: u64,
    reach: TimeWindow,
    /// The result of the latest refresh, and that refresh's instant if the result changed then.
    result: Entries,
    changed: Micros,
}

struct Store {
    shape: Arc<StoreLayout>,
    edges: PaneBoundaries,
    panes: Entries,
    /// The panes that start before this are not kept.
    oldest: Micros,
    windows: Vec<Window>,
    max_bytes: usize,
    aggregation: Box<Aggregation>,
    name: Arc<[u8]>,
}

impl Store {
    /// Returns the first instant at which a pane enters or leaves a window.
    fn refresh(&mut self, instant: Micros) -> Micros {
        let (empty, mut next_change) = (&self.shape.empty, Micros::MAX);
        self.oldest = self.windows.iter().map(|window| *window.reach.at(instant).start()).min().unwrap_or(Micros::MIN);
        self.panes.drop_before(self.oldest, empty.len());
        for Window { reach, result, changed, .. } in &mut self.windows {
            let times = reach.at(instant);
            result.clear();
            *changed = instant;
            let (first, next) = self.panes.add_up(&times, result, empty);
            let changes = [first.map(|start| reach.exit(start)), next.map(|start| reach.entry(start))];
            next_change = changes.into_iter().flatten().fold(next_change, Micros::min);
        }
        next_change
    }

    fn bytes(&self) -> usize {
        let windows = self.windows.iter().map(|window| size_of::<Window>() + window.result.bytes());
        size_of::<Self>() + self.panes.bytes() + windows.sum::<usize>()
    }
}

/// The place of a store. Each thread that folds matches locks one at a time.
#[derive(Default)]
struct StoreCell {
    shape: Option<Arc<StoreLayout>>,
    store: Mutex<Option<Store>>,
}

/// A query's place among the panes.
#[derive(Debug, Clone, Copy)]
pub struct PaneHandle {
    store: u32,
    query: u64,
}

pub struct Panes {
    period: Micros,
    index: QueryIndex,
    stores: Vec<StoreCell>,
    free: Vec<u32>,
    by_name: HashMap<(Arc<[u8]>, PaneBoundaries), u32>,
    shapes: HashMap<(Vec<GroupKey>, Vec<Measure>), Arc<StoreLayout>>,
    /// For each store, its first instant with a new result. This list is all that a refresh reads
    /// of a store that has none.
    due: Vec<AtomicI64>,
    /// The queries that cannot go on, since this was last taken.
    failed: Mutex<Vec<(u64, Error)>>,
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
            failed: Mutex::default(),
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
        reach: TimeWindow,
        (stream, instant): (&Stream, Micros),
        max_bytes: usize,
    ) -> Result<PaneHandle> {
        let phases = [reach.from, reach.to.map(|to| to + 1)].map(|edge| edge.map(|edge| edge.rem_euclid(self.period)));
        let (edges, shape) = (PaneBoundaries { period: self.period, phases }, self.shape(aggregation, stream)?);
        let used = AtomicUsize::new(0);
        let watch = |bytes: usize| match used.fetch_add(bytes, Ordering::Relaxed) > max_bytes {
            true => Err(Error::StateLimit(max_bytes)),
            false => Ok(()),
        };
        let result = shape.load(aggregation, None, reach.at(instant), stream, &watch)?;
        let window = Window { query, reach, result, changed: instant };
        let oldest = *reach.at(instant - instant.rem_euclid(self.period) + self.period).start();
        let load = || shape.load(aggregation, Some(edges), oldest..=Micros::MAX, stream, &watch);
        let name: Arc<[u8]> = name.into();
        if let Some(&id) = self.by_name.get(&(name.clone(), edges))
            && let Some(store) = self.stores[id as usize].store.get_mut()
        {
            if oldest < store.oldest {
                (store.panes, store.oldest) = (load()?, oldest);
            }
            store.windows.push(window);
            (store.max_bytes, self.due[id as usize]) = (store.max_bytes.max(max_bytes), Micros::MIN.into());
            return Ok(PaneHandle { store: id, query });
        }
        let store = Store {
            panes: load()?,
            shape: shape.clone(),
            edges,
            oldest,
            windows: vec![window],
            max_bytes,
            aggregation: Box::new(aggregation.clone()),
            name: name.clone(),
        };
        let id = self.free.pop().unwrap_or_else(|| {
            self.stores.push(StoreCell::default());
            self.due.push(Micros::MAX.into());
            self.due.len() as u32 - 1
        });
        self.stores[id as usize] = StoreCell { shape: Some(shape), store: Mutex::new(Some(store)) };
        self.due[id as usize] = Micros::MIN.into();
        self.by_name.insert((name, edges), id);
        self.index.insert(id, aggregation.filter.clone(), stream);
        Ok(PaneHandle { store: id, query })
    }

    fn shape(&mut self, aggregation: &Aggregation, stream: &Stream) -> Result<Arc<StoreLayout>> {
        let name = (aggregation.keys.clone(), aggregation.measures.clone());
        if let Some(shape) = self.shapes.get(&name) {
            return Ok(shape.clone());
        }
        let fields = aggregation.keys.iter().map(|key| SortField::new(key.data_type(&stream.definition.columns)));
        let shape = StoreLayout {
            converter: RowConverter::new(fields.collect())?,
            empty: aggregation.empty_states(&stream.definition),
            aggregation: aggregation.clone(),
        };
        self.shapes.retain(|_, shape| Arc::strong_count(shape) > 1);
        Ok(self.shapes.entry(name).or_insert(Arc::new(shape)).clone())
    }

    pub fn leave(&mut self, member: PaneHandle) {
        let slot = self.stores[member.store as usize].store.get_mut();
        slot.iter_mut().for_each(|store| store.windows.retain(|window| window.query != member.query));
        if let Some(store) = slot.take_if(|store| store.windows.is_empty()) {
            self.by_name.remove(&(store.name, store.edges));
            self.index.remove(member.store);
            self.free.push(member.store);
            (self.stores[member.store as usize].shape, self.due[member.store as usize]) = (None, Micros::MAX.into());
        }
    }

    /// Takes in a segment that has just been appended to the stream.
    pub fn add(&mut self, stream: &Stream, segment: &Arc<Segment>) {
        let (segment, columns) = (segment.open(), &stream.definition.columns);
        let mut index = std::mem::take(&mut self.index);
        let piece = |matcher: &Matcher, first: usize| {
            let (rows, mut matches, mut folded) = (first..segment.rows().min(first + PIECE_ROWS), Vec::new(), Ok(()));
            let untestable = matcher.matches(rows.map(|row| row as u32), |store, row| {
                matches.push((store, row));
                if matches.len() == BLOCK_MATCHES {
                    folded = folded.clone().and(self.fold(&segment, &mut matches, columns));
                }
            })?;
            untestable.iter().for_each(|(store, error)| self.fail(*store, error));
            folded.and(self.fold(&segment, &mut matches, columns))
        };
        let added = index.on(&segment).and_then(|matcher| match segment.rows() {
            ..=PIECE_ROWS => piece(&matcher, 0),
            rows => (0..rows).into_par_iter().step_by(PIECE_ROWS).try_for_each(|first| piece(&matcher, first)),
        });
        if let Err(error) = added {
            (0..self.stores.len() as u32).for_each(|store| self.fail(store, &error));
        }
        self.index = index;
    }

    /// Adds matches to their panes, those of one shape at a time.
    fn fold(&self, segment: &OpenSegment, matches: &mut Vec<(u32, u32)>, columns: &[Column]) -> Result<()> {
        let shape_of = |store: u32| self.stores[store as usize].shape.as_ref();
        if self.shapes.len() > 1 {
            matches.sort_by_cached_key(|(store, _)| shape_of(*store).map(Arc::as_ptr));
        }
        let (times, mut rest) = (segment.times()?, matches.as_slice());
        while let Some(shape) = rest.first().and_then(|(store, _)| shape_of(*store)) {
            let count =
                rest.partition_point(|(store, _)| shape_of(*store).is_some_and(|other| Arc::ptr_eq(other, shape)));
            let (run, later) = rest.split_at(count);
            let rows = UInt32Array::from_iter_values(run.iter().map(|(_, row)| *row));
            let keys = shape.keys_of(segment, &rows, columns)?;
            let (groups, sizes) = ((0..count as u32).collect::<Vec<_>>(), vec![1; count]);
            let each_alone = GroupedRows { rows: rows.values(), groups: &groups, sizes: &sizes };
            let states =
                shape.aggregation.measures.iter().map(|measure| StateColumn::of(*measure, segment, &each_alone));
            let states = states.collect::<Result<Vec<_>>>()?;
            for (position, (id, row)) in run.iter().enumerate() {
                let (mut locked, time) = (self.stores[*id as usize].store.lock(), times[*row as usize]);
                if let Some(store) = locked.as_mut().filter(|store| time >= store.oldest) {
                    let key = keys.as_ref().map_or(&[][..], |keys| keys.row(position).data());
                    let (before, start) = (store.panes.names.capacity(), store.edges.bucket(time).0);
                    let totals = store.panes.states_of(start, key, &shape.empty);
                    totals.iter_mut().zip(&states).for_each(|(total, states)| states.add_to(position, total));
                    if self.due[*id as usize].load(Ordering::Relaxed) != Micros::MIN {
                        self.due[*id as usize].store(Micros::MIN, Ordering::Relaxed);
                    }
                    if store.panes.names.capacity() > before && store.bytes() > store.max_bytes {
                        let error = Error::StateLimit(store.max_bytes);
                        drop(locked);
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
    fn fail(&self, id: u32, error: &Error) {
        if let Some(store) = self.stores[id as usize].store.lock().as_mut().filter(|store| store.oldest != Micros::MAX)
        {
            self.failed.lock().extend(store.windows.iter().map(|window| (window.query, error.clone())));
            store.oldest = Micros::MAX;
        }
    }

    /// The queries that cannot go on, and must leave before the next refresh.
    pub fn take_failed(&mut self) -> Vec<(u64, Error)> {
        std::mem::take(self.failed.get_mut())
    }

    /// Brings the results to an instant, which is a multiple of the period. Returns the queries whose
    /// sums of floats have overflowed there.
    pub fn refresh(&mut self, stream: &Stream, instant: Micros) -> Vec<(u64, Error)> {
        let refresh = |(slot, due): (&mut StoreCell, &mut AtomicI64)| {
            let (store, due) = (slot.store.get_mut().as_mut()?, due.get_mut());
            *due = store.refresh(instant);
            let is_doubtful = |window: &&Window| window.result.states.iter().any(PartialState::is_non_finite);
            let overflowed = store.windows.iter().filter(is_doubtful).filter_map(|window| {
                *due = Micros::MIN;
                let mut aggregation = Aggregation::clone(&store.aggregation);
                aggregation.filter.narrow_times(window.reach.at(instant));
                Some((window.query, stardb_storage::kernel::run(&aggregation, stream, &|_| Ok(())).err()?))
            });
            Some(overflowed.collect::<Vec<_>>())
        };
        let is_due = |due: &AtomicI64| due.load(Ordering::Relaxed) <= instant;
        if self.due.iter().filter(|due| is_due(due)).count() < PARALLEL_STORES {
            let due = self.stores.iter_mut().zip(&mut self.due).filter(|(_, due)| is_due(due));
            return due.filter_map(refresh).flatten().collect();
        }
        let all = self.stores.par_iter_mut().zip(&mut self.due).with_min_len(PARALLEL_STORES / 4);
        all.filter(|(_, due)| is_due(due)).filter_map(refresh).flatten_iter().collect()
    }

    fn read<T>(&self, member: PaneHandle, read: impl FnOnce(&Store, &Window) -> T) -> Option<T> {
        let locked = self.stores[member.store as usize].store.lock();
        let store = locked.as_ref()?;
        Some(read(store, store.windows.iter().find(|window| window.query == member.query)?))
    }

    /// The instant of the last refresh that may have changed a query's result.
    pub fn changed(&self, member: PaneHandle) -> Micros {
        self.read(member, |_, window| window.changed).unwrap_or(Micros::MAX)
    }

    /// A query's result as of the latest refresh. One without keys has its one group even with no rows.
    pub fn result(&self, member: PaneHandle) -> Result<Groups> {
        let groups = self.read(member, |store, window| store.shape.groups_of(&window.result));
        groups.ok_or(Error::Unsupported("a query that has left"))?
    }

    /// A query's share of its store.
    pub fn bytes(&self, member: PaneHandle) -> usize {
        self.read(member, |store, _| store.bytes() / store.windows.len()).unwrap_or(0)
    }
}

impl StoreLayout {
    fn groups_of(&self, result: &Entries) -> Result<Groups> {
        let (empty, parser) = (&self.empty, self.converter.parser());
        let of_group = |group: usize| result.states[group * empty.len()..][..empty.len()].to_vec();
        let mut states: Vec<_> = (0..result.names.len()).map(of_group).collect();
        states.extend((states.is_empty() && self.aggregation.keys.is_empty()).then(|| empty.clone()));
        let keys = self.converter.convert_rows(result.names.iter().map(|(_, key)| parser.parse(key)))?;
        Ok(Groups { labels: vec![0; states.len()], keys, states })
    }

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
        edges: Option<PaneBoundaries>,
        times: std::ops::RangeInclusive<Micros>,
        stream: &Stream,
        watch: MemoryWatcher,
    ) -> Result<Entries> {
        let (mut aggregation, mut entries) = (aggregation.clone(), Entries::default());
        aggregation.filter.narrow_times(times);
        if stream.remote_for(&aggregation.filter).is_none()
            && stream.segments().all(|segment| !aggregation.filter.may_match(segment))
        {
            return Ok(entries);
        }
        let cut = edges.filter(|edges| edges.phases != [None; 2]);
        aggregation.keys.extend(cut.map(|edges| GroupKey::Time(Arc::new(edges))));
        let Groups { mut keys, states, .. } = stardb_storage::kernel::run_unchecked(&aggregation, stream, watch)?;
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
