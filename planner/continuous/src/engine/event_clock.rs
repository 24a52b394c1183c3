//! The state of one query in event time: how far it has come, which rows were late, and a graph of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use parking_lot::RwLock;
use stardb_query::scan::TimeWindow;
use stardb_storage::space::CellRanges;
use stardb_storage::{Commit, Filter, Micros, ObjectId, Segment, Snapshot};
use stardb_types::Result;

use crate::graph::{Attachment, Delay, Earliest, Graph, stream_in};
use crate::late::LateRows;
use crate::operators::ordered::without_keys;
use crate::panes::Timeline;
use crate::progress::{Checkpoint, EventTimeProgress};
use crate::timing::Timing;

/// Earlier than any row.
const BEFORE_ALL_ROWS: Micros = -1 << 61;
/// Streaming states are saved once a row has come for every so many of their bytes, and at least this often.
const STATE_BYTES_PER_ROW: usize = 8;
const CHECKPOINT_EVERY: Duration = Duration::from_secs(60);
/// A streaming query keeps this many watermarks from before its checkpoint, which only a read of its result needs.
const OLD_WATERMARKS: usize = 1 << 16;

pub(super) struct EventClock {
    pub timing: Arc<Timing>,
    /// The event time that the query has come to, and the one that it may come to. Rows are late by the second.
    pub time: Micros,
    pub limit: Micros,
    /// Whether it is going through stored rows, for its `since` or to rebuild its states, and takes turns with other work.
    pub is_replaying: bool,
    /// Whether it has set its operators aside, to replay whole windows by snapshot queries.
    pub is_skimming: bool,
    /// How many instants in a row have had no row come or go.
    pub unchanged_instants: usize,
    /// Empty unless the query runs on operators. It is behind `time` while it rebuilds streaming states.
    pub graph: Graph,
    pub late_rows: u64,
    late: Arc<RwLock<LateRows>>,
    checkpoint: Option<Arc<Checkpoint>>,
    saved: Instant,
    /// What the progress log lacks: so many of the latest watermarks, and the checkpoint.
    unlogged_watermarks: usize,
    is_checkpoint_unlogged: bool,
    /// Whether the last record has said how far the query has come.
    has_logged_times: bool,
}

impl EventClock {
    /// Starts at an event time, or where a progress record says.
    pub fn new(timing: Arc<Timing>, time: Micros, logged: EventTimeProgress, snapshot: Arc<Snapshot>) -> Self {
        let EventTimeProgress { times, late_rows, watermarks, checkpoint, .. } = logged;
        let [time, limit] = times.unwrap_or([time; 2]);
        Self {
            timing,
            time,
            limit,
            is_replaying: time < limit,
            is_skimming: false,
            unchanged_instants: 0,
            graph: Graph::new(false, snapshot, time),
            late_rows,
            late: Arc::new(RwLock::new(LateRows { watermarks })),
            checkpoint,
            saved: Instant::now(),
            unlogged_watermarks: 0,
            is_checkpoint_unlogged: false,
            has_logged_times: times.is_some(),
        }
    }

    /// What the clock showed when the query's time came.
    pub fn clock(&self) -> Micros {
        self.time + self.timing.delay()
    }

    pub fn bytes(&self) -> usize {
        let saved = self.checkpoint.iter().flat_map(|checkpoint| &checkpoint.states).map(|state| state.len());
        size_of_val(&self.late.read().watermarks[..]) + saved.sum::<usize>()
    }

    fn streams(&self) -> Vec<ObjectId> {
        let mut streams = Vec::from_iter(self.timing.windows.iter().map(|(id, _)| *id));
        streams.sort_unstable();
        streams.dedup();
        streams
    }

    fn usable_checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_deref().filter(|checkpoint| !checkpoint.states.is_empty())
    }

    /// The time at which a new graph starts.
    pub fn start_time(&self) -> Micros {
        match self.timing.has_states {
            true => self.usable_checkpoint().map_or(BEFORE_ALL_ROWS, |checkpoint| checkpoint.time),
            false => self.time,
        }
    }

    /// Makes an empty graph, for the query's plan to be attached to.
    pub fn start_graph(&mut self, snapshot: Arc<Snapshot>, clock: Micros) {
        let Timing { period, is_streaming, .. } = *self.timing;
        let earliest = match self.start_time() {
            time if is_streaming && time > BEFORE_ALL_ROWS => Earliest::After(time),
            _ => Earliest::RetainedAt(clock),
        };
        self.graph = Graph::new(period.is_none() || is_streaming, snapshot, self.start_time());
        self.graph.delay = Some(Delay { timing: self.timing.clone(), earliest, late: self.late.clone() });
        self.is_replaying |= self.graph.time < self.time;
    }

    pub fn restore_states(&mut self, attachment: &Attachment) -> Result<()> {
        let checkpoint = self.checkpoint.clone();
        checkpoint.map_or(Ok(()), |checkpoint| self.graph.restore_streaming(attachment, &checkpoint.states))
    }

    /// Whether a restart would take long to rebuild the streaming states, or might not find the rows for that.
    pub fn needs_checkpoint(&self, attachment: &Attachment) -> bool {
        let retentions =
            self.streams().into_iter().filter_map(|id| self.graph.snapshot.stream(id)?.definition.retention);
        let longest = retentions.map(|retention| (retention - self.timing.delay()) / 4).fold(Micros::MAX, Micros::min);
        let is_old = !self.is_replaying
            && (self.graph.time - self.start_time() > longest || self.saved.elapsed() > CHECKPOINT_EVERY);
        let rows = self.graph.moved_rows;
        self.timing.has_states
            && rows > 0
            && (is_old || rows * STATE_BYTES_PER_ROW > self.graph.bytes(attachment).max(1 << 20))
    }

    pub fn save_states(&mut self, attachment: &Attachment) -> Result<()> {
        self.checkpoint =
            Some(Arc::new(Checkpoint { time: self.graph.time, states: self.graph.save_streaming(attachment)? }));
        self.is_checkpoint_unlogged = true;
        self.graph.moved_rows = 0;
        self.saved = Instant::now();
        Ok(())
    }

    /// Has the next graph rebuild the streaming states from the stored rows.
    pub fn discard_states(&mut self) {
        self.checkpoint = Some(Arc::new(Checkpoint { time: BEFORE_ALL_ROWS, states: Vec::new() }));
        self.is_checkpoint_unlogged = true;
    }

    /// Has the next graph rebuild the states of some keys from the stored rows, and keep the others.
    pub fn discard_states_of(&mut self, keys: &HashSet<Vec<u8>>, attachment: &Attachment) -> Result<()> {
        let saved = self.graph.save_streaming(attachment)?;
        let states = saved.iter().map(|saved| without_keys(saved, keys, self.graph.time).map(Into::into));
        self.checkpoint = Some(Arc::new(Checkpoint { time: BEFORE_ALL_ROWS, states: states.collect::<Result<_>>()? }));
        self.is_checkpoint_unlogged = true;
        Ok(())
    }

    /// Has the next progress record hold all that this was started with.
    pub fn log_anew(&mut self) {
        self.unlogged_watermarks = self.late.read().watermarks.len();
        self.is_checkpoint_unlogged = true;
    }

    /// Follows the clock back.
    pub fn rewind(&mut self, clock: Micros) {
        self.limit = self.limit.min(clock - self.timing.delay());
        self.time = self.time.min(self.limit);
        let watermark = self.timing.watermark(self.limit);
        let mut late = self.late.write();
        late.watermarks.retain(|(_, known)| *known <= watermark);
        self.unlogged_watermarks = late.watermarks.len();
        drop(late);
        if self.timing.has_states && self.start_time() > self.time {
            self.discard_states();
        }
    }

    /// The segments that a commit has added to the query's streams.
    pub fn appended_by(&self, commit: &Commit) -> Vec<(ObjectId, Arc<Segment>)> {
        let own = commit.appended().filter(|(stream, _)| self.timing.windows.iter().any(|(id, _)| id == stream));
        own.map(|(stream, segment)| (stream, segment.clone())).collect()
    }

    /// Counts the late rows of a commit, and returns whether there are any.
    pub fn note_late_rows(&mut self, commit: &Commit) -> Result<bool> {
        let before = self.late_rows;
        for (_, segment) in self.appended_by(commit).iter().filter(|_| self.timing.lateness.is_some()) {
            let mut late = self.late.write();
            let known = late.watermarks.len();
            self.late_rows += late.note(segment, (commit.snapshot.commit, self.timing.watermark(self.limit)))? as u64;
            self.unlogged_watermarks += late.watermarks.len() - known;
        }
        Ok(self.late_rows > before)
    }

    /// The times of a stream's rows that one of its windows has at an instant.
    fn times_at(&self, stream: ObjectId, instant: Micros) -> std::ops::RangeInclusive<Micros> {
        let own = self.timing.windows.iter().filter(|(id, _)| *id == stream).map(|(_, window)| window.at(instant));
        let (start, end) =
            own.fold((Micros::MAX, Micros::MIN), |(start, end), own| (start.min(*own.start()), end.max(*own.end())));
        start..=if self.timing.is_bounded { end.min(instant) } else { end }
    }

    /// Forgets the watermarks of rows that the query will not read again.
    pub fn forget_old_watermarks(&mut self) {
        let instant = self.timing.instant_at(self.time);
        let oldest = |id: ObjectId| {
            let horizon = self.graph.snapshot.stream(id).map_or(Micros::MAX, |stream| stream.horizon(instant));
            horizon.max(*self.times_at(id, instant).start())
        };
        let mut oldest = self.streams().into_iter().map(oldest).min().unwrap_or(Micros::MAX);
        let mut late = self.late.write();
        if self.timing.is_streaming {
            let too_old =
                late.watermarks.iter().nth_back(OLD_WATERMARKS).map_or(Micros::MIN, |(_, watermark)| *watermark);
            oldest = oldest.max(too_old).min(self.start_time());
        }
        late.forget_before(oldest);
    }

    /// A later snapshot that still has the rows which the graph's has, even those that have been freed since.
    pub fn with_own_rows(&self, later: &Snapshot, appended: &[(ObjectId, Arc<Segment>)]) -> Arc<Snapshot> {
        let mut snapshot = later.clone();
        for id in self.streams() {
            if let Some((own, stream)) = self.graph.snapshot.stream(id).zip(later.stream(id)) {
                let added = appended.iter().filter(|(stream, _)| *stream == id).map(|(_, segment)| segment.clone());
                snapshot.put_stream(Arc::new(own.followed_by(stream, &Vec::from_iter(added))));
            }
        }
        Arc::new(snapshot)
    }

    /// The database for a snapshot query at an instant: without the late rows, and those that retention had hidden then.
    pub fn snapshot_at(&self, instant: Micros) -> Result<Arc<Snapshot>> {
        let mut snapshot = Snapshot::clone(&self.graph.snapshot);
        let late = self.late.read();
        for id in self.streams() {
            let stream = stream_in(&self.graph.snapshot, id)?;
            let floor = stream.horizon(instant + self.timing.delay());
            let mut filter = Filter { times: self.times_at(id, instant), ..Filter::new(CellRanges::all()) };
            filter.narrow_times(floor..=Micros::MAX);
            let mut seen = stream.clone();
            let remote = stream.remote_for(&filter);
            if !late.watermarks.is_empty() || stream.is_copy() && remote.is_none() {
                let mut segments = Vec::new();
                for segment in remote.map_or_else(
                    || Box::new(stream.segments_for(&filter).into_iter().map(Ok)) as _,
                    |remote| remote.rows(&filter),
                ) {
                    let segment = segment?;
                    match late.may_be_in(&segment) {
                        true => segments
                            .extend(segment.without(&late.take_from(&segment.open(), &mut segment.live_rows())?)),
                        false => segments.push(segment),
                    }
                }
                seen = stream.with_rows(&segments);
                // No other node is then asked for its rows.
                seen.is_uncommitted = true;
            }
            seen.floor = floor;
            snapshot.put_stream(Arc::new(seen));
        }
        Ok(Arc::new(snapshot))
    }

    /// The next time at which a window gains a row, unless one has rows at an instant or is unbounded.
    pub fn next_row_after(&self, instant: Micros) -> Result<Option<Micros>> {
        let mut next = Micros::MAX;
        for (id, window @ TimeWindow { from, .. }) in &self.timing.windows {
            let stream = stream_in(&self.graph.snapshot, *id)?;
            if from.is_none() && stream.is_copy() {
                return Ok(None);
            }
            let first = Timeline::default().first_from(stream, *window.at(instant).start())?;
            let window = window.intersect(TimeWindow { from: None, to: self.timing.is_bounded.then_some(0) });
            next = next.min(first.map_or(Micros::MAX, |time| window.entry(time)));
        }
        Ok(Some(next).filter(|next| *next > instant))
    }

    /// Whether the next progress record must have the query, given the record's time.
    pub fn has_unlogged(&self, clock: Micros) -> bool {
        self.has_logged_times || self.clock() != clock || self.is_checkpoint_unlogged
    }

    pub fn take_progress(&mut self, clock: Micros, is_whole: bool) -> Box<EventTimeProgress> {
        let watermarks = &self.late.read().watermarks;
        let unlogged = std::mem::take(&mut self.unlogged_watermarks);
        let has_checkpoint = std::mem::take(&mut self.is_checkpoint_unlogged) || is_whole;
        self.has_logged_times = self.clock() != clock || self.timing.is_replay();
        Box::new(EventTimeProgress {
            times: self.has_logged_times.then_some([self.time, self.limit]),
            late_rows: self.late_rows,
            watermarks: watermarks[if is_whole { 0 } else { watermarks.len().saturating_sub(unlogged) }..].to_vec(),
            kept_watermarks: watermarks.len(),
            checkpoint: self.checkpoint.clone().filter(|_| has_checkpoint),
        })
    }
}
