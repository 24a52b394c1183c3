//! Filter-and-aggregate queries over one stream that refresh with one period.
//!
//! Their instants are multiples of the period, so the edges of a window fall only on certain times.
//! The stretch between two of those is a pane, with a partial state for each group. A row is added
//! to one pane of each store that it matches, and a refresh merges the panes in a window. Queries
//! that differ only in the length of their window share a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

use arrow::array::{ArrayRef, AsArray, Int64Array};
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
use super::entries::PaneStates;
use super::index::Matcher;

/// The rows that one thread matches at a time.
const PIECE_ROWS: usize = 4096;
/// Matches are folded in blocks of this many, whose states stay in the cache.
const BLOCK_MATCHES: usize = 8192;
const PARALLEL_STORES: usize = 2048;

/// The group keys and measures that some stores have in common. Those stores fold a block of matches together.
struct StoreLayout {
    aggregation: Aggregation,
    converter: RowConverter,
    empty: Vec<PartialState>,
}

/// One query's window on a store.
struct Window {
    query: u64,
    time_window: TimeWindow,
    /// The result of the latest refresh.
    result: PaneStates,
    /// The instant of the latest refresh that may have changed the result.
    changed: Micros,
}

struct Store {
    layout: Arc<StoreLayout>,
    boundaries: PaneBoundaries,
    panes: PaneStates,
    /// The panes that start before this are not kept.
    oldest: Micros,
    windows: Vec<Window>,
    max_bytes: usize,
    aggregation: Box<Aggregation>,
    name: Arc<[u8]>,
}

impl Store {
    /// Recomputes each window's result. Returns the next instant at which a pane enters or leaves a window.
    fn refresh(&mut self, instant: Micros) -> Micros {
        let empty = &self.layout.empty;
        let mut next_change = Micros::MAX;
        self.oldest =
            self.windows.iter().map(|window| *window.time_window.at(instant).start()).min().unwrap_or(Micros::MIN);
        self.panes.drop_before(self.oldest, empty.len());
        for Window { time_window, result, changed, .. } in &mut self.windows {
            let times = time_window.at(instant);
            result.clear();
            *changed = instant;
            let (first, next) = self.panes.add_up(&times, result, empty);
            let changes = [first.map(|start| time_window.exit(start)), next.map(|start| time_window.entry(start))];
            next_change = changes.into_iter().flatten().fold(next_change, Micros::min);
        }
        next_change
    }

    fn bytes(&self) -> usize {
        let windows = self.windows.iter().map(|window| size_of::<Window>() + window.result.bytes());
        size_of::<Self>() + self.panes.bytes() + windows.sum::<usize>()
    }
}

/// A position in the list of stores, which may be free. A thread that folds matches locks one store at a time.
#[derive(Default)]
struct StoreCell {
    layout: Option<Arc<StoreLayout>>,
    store: Mutex<Option<Store>>,
}

/// Identifies a query and its store in [`Panes`].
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
    layouts: HashMap<(Vec<GroupKey>, Vec<Measure>), Arc<StoreLayout>>,
    /// For each store, the next instant at which its result may change. A refresh reads nothing else of a store that is
    /// not due.
    due: Vec<AtomicI64>,
    /// The queries that have failed since the last [`Self::take_failed`].
    failed: Mutex<Vec<(u64, Error)>>,
}

impl Panes {
    pub fn new(period: Micros) -> Self {
        Self {
            period,
            index: QueryIndex::default(),
            stores: Vec::new(),
            free: Vec::new(),
            by_name: HashMap::default(),
            layouts: HashMap::default(),
            due: Vec::new(),
            failed: Mutex::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// Adds a query, and loads its panes from the stored rows and views. Aggregations with one `name` must be equal.
    pub fn add_query(
        &mut self,
        query: u64,
        (aggregation, name): (&Aggregation, &[u8]),
        time_window: TimeWindow,
        (stream, instant): (&Stream, Micros),
        max_bytes: usize,
    ) -> Result<PaneHandle> {
        let phases = [time_window.from, time_window.to.map(|to| to + 1)]
            .map(|edge| edge.map(|edge| edge.rem_euclid(self.period)));
        let boundaries = PaneBoundaries { period: self.period, phases };
        let layout = self.layout(aggregation, stream)?;
        let used = AtomicUsize::new(0);
        let watch = |bytes: usize| match used.fetch_add(bytes, Ordering::Relaxed) > max_bytes {
            true => Err(Error::StateLimit(max_bytes)),
            false => Ok(()),
        };
        let result = layout.load(aggregation, None, time_window.at(instant), stream, &watch)?;
        let window = Window { query, time_window, result, changed: instant };
        let oldest = *time_window.at(instant - instant.rem_euclid(self.period) + self.period).start();
        let load = || layout.load(aggregation, Some(boundaries), oldest..=Micros::MAX, stream, &watch);
        let name: Arc<[u8]> = name.into();
        if let Some(&id) = self.by_name.get(&(name.clone(), boundaries))
            && let Some(store) = self.stores[id as usize].store.get_mut()
        {
            if oldest < store.oldest {
                store.panes = load()?;
                store.oldest = oldest;
            }
            store.windows.push(window);
            store.max_bytes = store.max_bytes.max(max_bytes);
            self.due[id as usize] = Micros::MIN.into();
            return Ok(PaneHandle { store: id, query });
        }
        let store = Store {
            panes: load()?,
            layout: layout.clone(),
            boundaries,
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
        self.stores[id as usize] = StoreCell { layout: Some(layout), store: Mutex::new(Some(store)) };
        self.due[id as usize] = Micros::MIN.into();
        self.by_name.insert((name, boundaries), id);
        self.index.insert(id, aggregation.filter.clone(), stream);
        Ok(PaneHandle { store: id, query })
    }

    fn layout(&mut self, aggregation: &Aggregation, stream: &Stream) -> Result<Arc<StoreLayout>> {
        let name = (aggregation.keys.clone(), aggregation.measures.clone());
        if let Some(layout) = self.layouts.get(&name) {
            return Ok(layout.clone());
        }
        let fields = aggregation.keys.iter().map(|key| SortField::new(key.data_type(&stream.definition.columns)));
        let layout = StoreLayout {
            converter: RowConverter::new(fields.collect())?,
            empty: aggregation.empty_states(&stream.definition),
            aggregation: aggregation.clone(),
        };
        self.layouts.retain(|_, layout| Arc::strong_count(layout) > 1);
        Ok(self.layouts.entry(name).or_insert(Arc::new(layout)).clone())
    }

    pub fn remove_query(&mut self, handle: PaneHandle) {
        let cell = self.stores[handle.store as usize].store.get_mut();
        if let Some(store) = cell.as_mut() {
            store.windows.retain(|window| window.query != handle.query);
        }
        if let Some(store) = cell.take_if(|store| store.windows.is_empty()) {
            self.by_name.remove(&(store.name, store.boundaries));
            self.index.remove(handle.store);
            self.free.push(handle.store);
            self.stores[handle.store as usize].layout = None;
            self.due[handle.store as usize] = Micros::MAX.into();
        }
    }

    /// Takes in a segment that has just been appended to the stream.
    pub fn add_segment(&mut self, stream: &Stream, segment: &Arc<Segment>) {
        let segment = segment.open();
        let columns = &stream.definition.columns;
        let mut index = std::mem::take(&mut self.index);
        let piece = |matcher: &Matcher, first: usize| {
            let rows = first..segment.rows().min(first + PIECE_ROWS);
            let mut matches = Vec::new();
            let mut folded = Ok(());
            let untestable = matcher.matches(&Vec::from_iter(rows.map(|row| row as u32)), |store, row| {
                matches.push((store, row));
                if matches.len() == BLOCK_MATCHES {
                    folded = folded.clone().and(self.fold(&segment, &mut matches, columns));
                }
            })?;
            untestable.iter().for_each(|(store, error)| self.fail(*store, error));
            folded.and(self.fold(&segment, &mut matches, columns))
        };
        let added = index.matcher(&segment).and_then(|matcher| match segment.rows() {
            ..=PIECE_ROWS => piece(&matcher, 0),
            rows => (0..rows).into_par_iter().step_by(PIECE_ROWS).try_for_each(|first| piece(&matcher, first)),
        });
        if let Err(error) = added {
            (0..self.stores.len() as u32).for_each(|store| self.fail(store, &error));
        }
        self.index = index;
    }

    /// Adds matches to their panes, one [`StoreLayout`] at a time.
    fn fold(&self, segment: &OpenSegment, matches: &mut Vec<(u32, u32)>, columns: &[Column]) -> Result<()> {
        let layout_of = |store: u32| self.stores[store as usize].layout.as_ref();
        if self.layouts.len() > 1 {
            matches.sort_by_cached_key(|(store, _)| layout_of(*store).map(Arc::as_ptr));
        }
        let mut rest = matches.as_slice();
        while let Some(layout) = rest.first().and_then(|(store, _)| layout_of(*store)) {
            let count =
                rest.partition_point(|(store, _)| layout_of(*store).is_some_and(|other| Arc::ptr_eq(other, layout)));
            let (run, later) = rest.split_at(count);
            let rows = Vec::from_iter(run.iter().map(|(_, row)| *row));
            let times = segment.times_of(&rows)?;
            let keys = layout.keys_of(segment, &rows, columns)?;
            let groups = (0..count as u32).collect::<Vec<_>>();
            let sizes = vec![1; count];
            let each_alone = GroupedRows { rows: &rows, groups: &groups, sizes: &sizes };
            let states = layout
                .aggregation
                .measures
                .iter()
                .map(|measure| StateColumn::of(*measure, segment, columns, &each_alone));
            let states = states.collect::<Result<Vec<_>>>()?;
            for (position, (id, _)) in run.iter().enumerate() {
                let mut locked = self.stores[*id as usize].store.lock();
                let time = times[position];
                if let Some(store) = locked.as_mut().filter(|store| time >= store.oldest) {
                    let key = keys.as_ref().map_or(&[][..], |keys| keys.row(position).data());
                    let before = store.panes.keys.capacity();
                    let start = store.boundaries.bucket(time).0;
                    let totals = store.panes.states_of(start, key, &layout.empty);
                    totals.iter_mut().zip(&states).for_each(|(total, states)| states.add_to(position, total));
                    if self.due[*id as usize].load(Ordering::Relaxed) != Micros::MIN {
                        self.due[*id as usize].store(Micros::MIN, Ordering::Relaxed);
                    }
                    if store.panes.keys.capacity() > before && store.bytes() > store.max_bytes {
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

    /// Records a store's queries as failed, and stops the store from taking more rows.
    fn fail(&self, id: u32, error: &Error) {
        if let Some(store) = self.stores[id as usize].store.lock().as_mut().filter(|store| store.oldest != Micros::MAX)
        {
            self.failed.lock().extend(store.windows.iter().map(|window| (window.query, error.clone())));
            store.oldest = Micros::MAX;
        }
    }

    /// The queries that cannot go on, and must be removed before the next refresh.
    pub fn take_failed(&mut self) -> Vec<(u64, Error)> {
        std::mem::take(self.failed.get_mut())
    }

    /// Brings the results to an instant, which is a multiple of the period. Returns the queries whose
    /// sums of floats have overflowed there.
    pub fn refresh(&mut self, stream: &Stream, instant: Micros) -> Vec<(u64, Error)> {
        let refresh = |(cell, due): (&mut StoreCell, &mut AtomicI64)| {
            let store = cell.store.get_mut().as_mut()?;
            let due = due.get_mut();
            *due = store.refresh(instant);
            let is_non_finite = |window: &&Window| window.result.states.iter().any(PartialState::is_non_finite);
            let overflowed = store.windows.iter().filter(is_non_finite).filter_map(|window| {
                *due = Micros::MIN;
                let mut aggregation = Aggregation::clone(&store.aggregation);
                aggregation.filter.narrow_times(window.time_window.at(instant));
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

    fn read<T>(&self, handle: PaneHandle, read: impl FnOnce(&Store, &Window) -> T) -> Option<T> {
        let locked = self.stores[handle.store as usize].store.lock();
        let store = locked.as_ref()?;
        Some(read(store, store.windows.iter().find(|window| window.query == handle.query)?))
    }

    /// The instant of the last refresh that may have changed a query's result.
    pub fn changed(&self, handle: PaneHandle) -> Micros {
        self.read(handle, |_, window| window.changed).unwrap_or(Micros::MAX)
    }

    /// A query's result as of the latest refresh. A query without keys has its one group even with no rows.
    pub fn result(&self, handle: PaneHandle) -> Result<Groups> {
        let groups = self.read(handle, |store, window| store.layout.groups_of(&window.result));
        groups.ok_or(Error::Unsupported("a query that has left"))?
    }

    /// A query's share of its store.
    pub fn bytes(&self, handle: PaneHandle) -> usize {
        self.read(handle, |store, _| store.bytes() / store.windows.len()).unwrap_or(0)
    }
}

impl StoreLayout {
    fn groups_of(&self, result: &PaneStates) -> Result<Groups> {
        let empty = &self.empty;
        let parser = self.converter.parser();
        let of_group = |group: usize| result.states[group * empty.len()..][..empty.len()].to_vec();
        let mut states: Vec<_> = (0..result.keys.len()).map(of_group).collect();
        if states.is_empty() && self.aggregation.keys.is_empty() {
            states.push(empty.clone());
        }
        let keys = self.converter.convert_rows(result.keys.iter().map(|(_, key)| parser.parse(key)))?;
        Ok(Groups { labels: vec![0; states.len()], keys, states })
    }

    fn keys_of(&self, segment: &OpenSegment, rows: &[u32], columns: &[Column]) -> Result<Option<Rows>> {
        let keys = self.aggregation.keys.iter().map(|key| key.read(segment, rows, columns));
        self.encode(&keys.collect::<Result<Vec<_>>>()?)
    }

    fn encode(&self, keys: &[ArrayRef]) -> Result<Option<Rows>> {
        Ok((!keys.is_empty()).then(|| self.converter.convert_columns(keys)).transpose()?)
    }

    /// Aggregates the stored rows within `times`, by pane if `boundaries` are given.
    fn load(
        &self,
        aggregation: &Aggregation,
        boundaries: Option<PaneBoundaries>,
        times: std::ops::RangeInclusive<Micros>,
        stream: &Stream,
        watch: MemoryWatcher,
    ) -> Result<PaneStates> {
        let mut aggregation = aggregation.clone();
        let mut entries = PaneStates::default();
        aggregation.filter.narrow_times(times);
        if stream.remote_for(&aggregation.filter).is_none()
            && stream.segments().all(|segment| !aggregation.filter.may_match(segment))
        {
            return Ok(entries);
        }
        let bucketing = boundaries.filter(|boundaries| boundaries.phases != [None; 2]);
        aggregation.keys.extend(bucketing.map(|boundaries| GroupKey::Time(Arc::new(boundaries))));
        let Groups { mut keys, states, .. } = stardb_storage::kernel::run_unchecked(&aggregation, stream, watch)?;
        let starts: Option<Int64Array> =
            bucketing.and_then(|_| keys.pop()).map(|starts| starts.as_primitive::<Int64Type>().clone());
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
