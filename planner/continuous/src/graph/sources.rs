//! Feeds the graph from streams, tables and the clock.
//!
//! A time window keeps no rows. Rows are read from the stream when they enter and again when they leave, once for all
//! the windows with the same edges, and a [`QueryIndex`] routes each row to the sources that it matches.

use std::sync::Arc;

use arrow::array::ArrayRef;
use foldhash::HashMap;
use parking_lot::RwLock;
use stardb_query::scan::{Attribute, TimeWindow};
use stardb_storage::{Filter, Micros, ObjectId, OpenSegment, Relation, Segment, Snapshot, Stream};
use stardb_types::{Error, Result};

use super::saved::StreamPosition;
use super::shared_plan::MemberId;
use super::watch::CommitProgress;
use super::{Graph, NodeBody, NodeId, PastStreams, RoundChanges};
use crate::delta::Delta;
use crate::late::LateRows;
use crate::operators::sampler::Sampler;
use crate::operators::{Round, RowWindow, Stamp};
use crate::panes::{QueryIndex, Timeline, sort_by_time};
use crate::routing::{Match, Subscriber};

/// About how many rows are read at once.
const ROUND_ROWS: usize = 1 << 15;
/// The step of a commit's changes to tables, which come before its rows.
const TABLE_STEP: i64 = i64::MIN;

/// A node's view of a stream: which rows and attributes it reads.
pub(super) struct Source {
    pub stream: ObjectId,
    pub filter: Filter,
    /// The window, narrowed to the stream's retention.
    pub time_window: TimeWindow,
    pub attributes: Vec<Attribute>,
    /// The rows to leave out, if the query is in event time.
    pub late: Option<Arc<RwLock<LateRows>>>,
    pub sampler: Option<Box<Sampler>>,
    /// Whether rows are sorted by time and arrival even within one step.
    pub keeps_order: bool,
}

/// The shared store of the `[ROWS n]` windows over one stream.
pub(super) struct RowWindowStore {
    pub source: Source,
    pub window: RowWindow,
}

/// The sources that have the same stream and the same time window.
#[derive(Default)]
pub(super) struct SourceGroup {
    /// The filters of the sources, by their nodes, and those of the members of shared plans.
    pub index: QueryIndex,
    pub members: QueryIndex,
    /// When a row next enters or leaves, if that is known.
    due: Option<Micros>,
}

/// Rows of one segment that enter or leave.
struct SegmentRows {
    segment: Arc<OpenSegment>,
    rows: Vec<u32>,
    count: i64,
    /// For a shared plan: each member that has matched, with a position in `rows`.
    members: Vec<(MemberId, u32)>,
}

/// How a row's step is chosen.
#[derive(Clone, Copy)]
enum StepRule {
    Zero,
    EventTime,
    /// The instant at which the row enters or leaves the window.
    Crossing(TimeWindow),
}

impl StepRule {
    fn of(self, time: Micros, count: i64) -> i64 {
        match self {
            Self::Zero => 0,
            Self::EventTime => time,
            Self::Crossing(time_window) if count > 0 => time_window.entry(time),
            Self::Crossing(time_window) => time_window.exit(time),
        }
    }
}

/// The rows that a source has matched in a round and has yet to read.
pub(super) struct PendingRows {
    pieces: Vec<SegmentRows>,
    steps: StepRule,
}

impl PendingRows {
    pub fn rows(&self) -> usize {
        self.pieces.iter().map(|piece| piece.rows.len()).sum()
    }
}

impl Source {
    /// The same window and attributes with another filter, and without sampling.
    pub fn with_filter(&self, filter: Filter) -> Self {
        Self { filter, sampler: None, attributes: self.attributes.clone(), late: self.late.clone(), ..*self }
    }

    fn read(&self, stream: &Stream, segment: &OpenSegment, rows: &[u32]) -> Result<Vec<ArrayRef>> {
        self.attributes.iter().map(|attribute| attribute.read(&stream.definition, segment, rows)).collect()
    }

    pub fn filter_at(&self, now: Micros) -> Filter {
        let mut filter = self.filter.clone();
        filter.narrow_times(self.time_window.at(now));
        filter
    }

    /// Some rows, each with its stamp.
    pub fn stamped(&self, stream: &Stream, segment: &OpenSegment, rows: &[u32]) -> Result<(Delta, Vec<Stamp>)> {
        let stamps = segment.times_of(rows)?.into_iter().zip(segment.arrivals_of(rows)?).collect();
        Ok((Delta::of(self.read(stream, segment, rows)?, rows.len(), 0, 1), stamps))
    }

    pub fn sampled(&self, rows: Delta, stamps: Vec<Stamp>) -> Result<(Delta, Vec<Stamp>)> {
        match &self.sampler {
            Some(sampler) => sampler.sample(rows, stamps),
            None => Ok((rows, stamps)),
        }
    }

    /// Gives the rows that are in the window at `now`. With `since`, leaves out those that had entered it by then.
    pub fn dump(
        &self,
        stream: &Stream,
        now: Micros,
        since: Option<StreamPosition>,
        out: &mut dyn FnMut(Delta, Vec<Stamp>) -> Result<()>,
    ) -> Result<()> {
        let filter = self.filter_at(now);

        let segments = match stream.remote_for(&filter) {
            Some(remote) => remote.rows(&filter),
            None => Box::new(stream.segments_for(&filter).into_iter().map(Ok)),
        };

        let was_future = |time: Micros, since: StreamPosition| time > *self.time_window.at(since.time).end();
        for segment in segments {
            let segment = segment?;
            if since
                .is_some_and(|since| !segment.may_be_after(since.commit) && !was_future(*segment.span().end(), since))
            {
                continue;
            }
            let segment = segment.open();
            let mut rows = segment.select(&filter)?;
            if let Some(late) = &self.late {
                late.read().take_from(&segment, &mut rows)?;
            }
            if let Some(since) = since {
                let mut stamps = segment.arrivals_of(&rows)?.into_iter().zip(segment.times_of(&rows)?);
                rows.retain(|_| {
                    stamps
                        .next()
                        .is_some_and(|(arrival, time)| arrival.commit > since.commit || was_future(time, since))
                });
            }
            for rows in rows.chunks(ROUND_ROWS) {
                let (delta, stamps) = self.stamped(stream, &segment, rows)?;
                out(delta, stamps)?;
            }
        }
        Ok(())
    }
}

impl Graph {
    pub(super) fn stream(&self, id: ObjectId) -> Result<&Stream> {
        stream_in(&self.snapshot, id)
    }

    /// The next instant at which the clock alone changes anything.
    pub fn next_due(&mut self) -> Micros {
        let mut due = Micros::MAX;
        for ((id, time_window), group) in &mut self.source_groups {
            let timeline = self.timelines.entry(*id).or_default();
            let times = time_window.at(self.time);
            let mut find = || -> Result<Micros> {
                let stream = stream_in(&self.snapshot, *id)?;
                let entering =
                    time_window.to.map(|_| timeline.first_from(stream, times.end().saturating_add(1))).transpose()?;
                let leaving = time_window.from.map(|_| timeline.first_from(stream, *times.start())).transpose()?;
                let entry = entering.flatten().map_or(Micros::MAX, |time| time_window.entry(time));
                Ok(entry.min(leaving.flatten().map_or(Micros::MAX, |time| time_window.exit(time))))
            };
            // If the rows cannot be read, the next round fails the queries that need them.
            due = due.min(*group.due.get_or_insert_with(|| find().unwrap_or(self.time + 1)));
        }
        let timed = self.timed.iter().filter_map(|id| match &self.nodes[id].body {
            NodeBody::Operator(operator) => operator.next_due(self.time),
            _ => None,
        });
        timed.fold(due, Micros::min)
    }

    /// Takes note that the streams have new rows, which [`Self::follow`] is not given since their times are still to come.
    pub fn expect_rows(&mut self) {
        self.source_groups.values_mut().for_each(|group| group.due = None);
    }

    /// Moves the clock towards a time, as far as one round goes.
    pub fn advance(&mut self, mut now: Micros) -> RoundChanges {
        let before = self.time;
        let snapshot = self.snapshot.clone();
        let mut round_changes = self.start_round();
        if self.next_due() > now {
            self.time = now;
            return round_changes;
        }
        let due: Vec<_> =
            self.source_groups.iter().filter(|(_, group)| group.due <= Some(now)).map(|(key, _)| *key).collect();
        for (id, time_window) in &due {
            for (times, is_entry) in time_window.crossed(before, now).into_iter().zip([true, false]) {
                let timeline = self.timelines.entry(*id).or_default();
                let end = times
                    .and_then(|times| timeline.batch_end(stream_in(&snapshot, *id).ok()?, &times, ROUND_ROWS).ok());
                now = end.map_or(now, |time| {
                    now.min(if is_entry { time_window.entry(time) } else { time_window.exit(time) })
                });
            }
        }
        self.time = now;
        let is_stepwise = self.is_stepwise;
        for (id, time_window) in due {
            let mut crossing = || -> Result<Vec<SegmentRows>> {
                let timeline = self.timelines.entry(id).or_default();
                let mut found = Vec::new();
                for (times, count) in time_window.crossed(before, now).into_iter().zip([1, -1]) {
                    let Some(times) = times else { continue };
                    let rows = timeline.between(stream_in(&snapshot, id)?, &times)?;
                    found.extend(rows.into_iter().map(|(segment, rows)| SegmentRows {
                        segment: Arc::new(segment.open()),
                        rows,
                        count,
                        members: Vec::new(),
                    }));
                }
                Ok(found)
            };
            let steps = if is_stepwise { StepRule::Crossing(time_window) } else { StepRule::Zero };
            match crossing() {
                Ok(pieces) => self.deliver((id, time_window), pieces, steps, &mut round_changes),
                Err(error) => self.fail_group((id, time_window), &error, &mut round_changes),
            }
        }
        self.timed.iter().for_each(|id| round_changes.agenda.wait(*id));
        let past = PastStreams { snapshot, time: before, appended: Vec::new() };
        let round = Round { before, steps_are_instants: is_stepwise, ..Round::at(now, usize::MAX) };
        self.progress = CommitProgress::start();
        let round_changes = self.run(round_changes, round, Some(&past));
        self.progress = None;
        round_changes
    }

    /// Moves to a later snapshot, given the segments appended since. The clock must be at that snapshot's time.
    pub fn follow(
        &mut self,
        snapshot: &Arc<Snapshot>,
        appended: &[(ObjectId, Arc<Segment>)],
        out: &mut dyn FnMut(RoundChanges),
    ) {
        let mut round_changes = self.start_round();
        for id in self.tables.clone() {
            let Some(NodeBody::Table(current, width)) = self.nodes.get_mut(&id).map(|node| &mut node.body) else {
                continue;
            };
            if let Some(Relation::Table(table)) = snapshot.with_id(current.definition.id)
                && !Arc::ptr_eq(table, current)
            {
                let old = std::mem::replace(current, table.clone());
                let width = *width;
                let step = if self.is_stepwise { TABLE_STEP } else { 0 };
                let delta = || {
                    let parts = table.changes_since(&old)?.into_iter().zip([1, -1]).flat_map(|(batches, count)| {
                        batches
                            .into_iter()
                            .map(move |rows| Delta::of(rows.columns()[..width].to_vec(), rows.num_rows(), step, count))
                    });
                    Delta::merge(parts.collect())
                };
                self.emit(id, delta(), Vec::new(), &mut round_changes);
            }
        }
        // `self.snapshot` is still the old one, in case a change to a table makes a join load a stream now.
        self.progress = CommitProgress::start();
        let round_changes = self.run(round_changes, Round::at(self.time, usize::MAX), None);
        self.note_affected(&round_changes);
        out(round_changes);
        let mut past = PastStreams {
            snapshot: std::mem::replace(&mut self.snapshot, snapshot.clone()),
            time: self.time,
            appended: Vec::new(),
        };

        let mut segments: Vec<_> = appended.iter().filter(|(id, _)| self.timelines.contains_key(id)).collect();
        segments.sort_by_key(|(_, segment)| *segment.span().start());
        let mut rest = segments.as_slice();
        let is_stepwise = self.is_stepwise;
        let mut rows_left = segments.iter().map(|(_, segment)| segment.rows()).sum();
        while !rest.is_empty() {
            // Steps must not go back from one round to the next.
            let mut rows = 0;
            let mut latest = Micros::MIN;
            let together = rest.iter().take_while(|(_, segment)| {
                let is_needed = rows < ROUND_ROWS || is_stepwise && *segment.span().start() < latest;
                rows += segment.rows();
                latest = latest.max(*segment.span().end());
                is_needed
            });
            let open: Vec<_> = together.map(|(id, segment)| (*id, Arc::new(segment.open()))).collect();
            rest = &rest[open.len()..];
            self.admit(&open, &mut rows_left, &mut past, out);
        }
        self.progress = None;
    }

    fn note_affected(&mut self, round_changes: &RoundChanges) {
        if let Some(progress) = &mut self.progress {
            progress.affected.extend(round_changes.affected.keys());
        }
    }

    /// Takes the rows of some segments through the operators, as many at a time as the queues have room for.
    fn admit(
        &mut self,
        segments: &[(ObjectId, Arc<OpenSegment>)],
        rows_left: &mut usize,
        past: &mut PastStreams,
        out: &mut dyn FnMut(RoundChanges),
    ) {
        let mut rows: Vec<_> = (0..)
            .zip(segments)
            .flat_map(|(position, (_, segment))| (0..segment.rows() as u32).map(move |row| (position, row)))
            .collect();
        if rows.len() > self.admission.rows() && (self.is_stepwise || self.keeps_order) {
            // If the times cannot be read, the round fails the queries that need the rows.
            rows = in_order(segments).unwrap_or(rows);
        }
        let first = past.appended.len();
        past.appended.extend(segments.iter().map(|(id, open)| (*id, open.segment().clone(), vec![false; open.rows()])));
        let mut rest = rows.as_mut_slice();
        while let Some(taken @ [_, ..]) = rest.split_off_mut(..self.admission.rows().min(rest.len())) {
            taken.sort_unstable();
            let round_changes = self.append(segments, taken);
            if let Some(progress) = &mut self.progress {
                progress.rounds_left = *rows_left as f64 / taken.len() as f64;
            }
            let round_changes = self.run(round_changes, Round::at(self.time, usize::MAX), Some(past));
            *rows_left -= taken.len();
            if *rows_left > 0 {
                self.note_affected(&round_changes);
            }
            self.admission.note(taken.len(), round_changes.agenda.peak_bytes);
            taken.iter().for_each(|(position, row)| past.appended[first + *position as usize].2[*row as usize] = true);
            out(round_changes);
        }
    }

    /// Starts a round with some rows, each given with its segment's position.
    fn append(&mut self, segments: &[(ObjectId, Arc<OpenSegment>)], rows: &[(u32, u32)]) -> RoundChanges {
        let mut round_changes = self.start_round();
        let steps = if self.is_stepwise { StepRule::EventTime } else { StepRule::Zero };
        let groups = self.source_groups.keys().filter(|(id, _)| segments.iter().any(|(stream, _)| stream == id));
        for (id, time_window) in groups.copied().collect::<Vec<_>>() {
            let counting = time_window.at(self.time);
            let runs = rows.chunk_by(|a, b| a.0 == b.0).map(|run| (&segments[run[0].0 as usize], run));
            let pieces = runs.filter(|((stream, _), _)| *stream == id).map(|((_, segment), run)| {
                let mut rows = Vec::from_iter(run.iter().map(|(_, row)| *row));
                let mut times = segment.times_of(&rows)?.into_iter();
                rows.retain(|_| times.next().is_some_and(|time| counting.contains(&time)));
                Ok(SegmentRows { segment: segment.clone(), rows, count: 1, members: Vec::new() })
            });
            match pieces.collect::<Result<Vec<_>>>() {
                Ok(pieces) => self.deliver((id, time_window), pieces, steps, &mut round_changes),
                Err(error) => self.fail_group((id, time_window), &error, &mut round_changes),
            }
        }
        round_changes
    }

    fn fail_group(&mut self, key: (ObjectId, TimeWindow), error: &Error, round_changes: &mut RoundChanges) {
        let is_fed = |body: &NodeBody| body.source().is_some_and(|source| (source.stream, source.time_window) == key);
        for id in self.nodes.iter().filter(|(_, node)| is_fed(&node.body)).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.emit(id, Err(error.clone()), Vec::new(), round_changes);
        }
    }

    /// Routes rows to the sources of one [`SourceGroup`] that they match.
    fn deliver(
        &mut self,
        key: (ObjectId, TimeWindow),
        mut pieces: Vec<SegmentRows>,
        steps: StepRule,
        round_changes: &mut RoundChanges,
    ) {
        if let Some(late) = self.delay.as_ref().map(|delay| delay.late.clone())
            && let Err(error) =
                pieces.iter_mut().try_for_each(|piece| late.read().take_from(&piece.segment, &mut piece.rows).map(drop))
        {
            return self.fail_group(key, &error, round_changes);
        }
        self.moved_rows += pieces.iter().map(|piece| piece.rows.len()).sum::<usize>();
        let Some(group) = self.source_groups.get_mut(&key) else { return };
        group.due = None;
        // For each node, its rows of each piece that has any, with that piece's position.
        let mut matches = HashMap::<NodeId, Vec<(usize, SegmentRows)>>::default();
        let mut failed = Vec::new();
        for (position, piece) in pieces.iter().enumerate() {
            let mut add = |id: NodeId, member: Option<MemberId>, row: u32| {
                let lists = matches.entry(id).or_default();
                if lists.last().is_none_or(|(last, _)| *last != position) {
                    let segment = piece.segment.clone();
                    lists.push((
                        position,
                        SegmentRows { segment, rows: Vec::new(), count: piece.count, members: Vec::new() },
                    ));
                }
                let Some((_, SegmentRows { rows, members, .. })) = lists.last_mut() else { return };
                if rows.last() != Some(&row) {
                    rows.push(row);
                }
                members.extend(member.map(|member| (member, rows.len() as u32 - 1)));
            };
            let mut find = || -> Result<()> {
                failed.extend(group.index.matcher(&piece.segment)?.matches(&piece.rows, |id, row| add(id, None, row))?);
                if !group.members.is_empty() {
                    let found = |member: MemberId, row| add(self.members[member as usize].node, Some(member), row);
                    let untested = group.members.matcher(&piece.segment)?.matches(&piece.rows, found)?;
                    round_changes.failed.extend(
                        untested.into_iter().map(|(member, error)| (self.members[member as usize].query, error.into())),
                    );
                }
                Ok(())
            };
            if let Err(error) = find() {
                return self.fail_group(key, &error, round_changes);
            }
        }
        failed.into_iter().for_each(|(id, error)| self.emit(id, Err(error.into()), Vec::new(), round_changes));
        for (id, lists) in matches {
            let pieces = lists.into_iter().map(|(_, piece)| piece).collect();
            round_changes.agenda.pending_rows.insert(id, PendingRows { pieces, steps });
            round_changes.agenda.wait(id);
        }
    }

    /// Reads the rows that a source has matched, one piece after another. Each has a rank, by which they are to be sorted.
    fn read_pieces(&self, source: &Source, PendingRows { pieces, steps }: &PendingRows) -> Result<(Delta, Vec<Rank>)> {
        let stream = stream_in(&self.snapshot, source.stream)?;
        let mut parts = Vec::new();
        let mut ranks = Vec::new();
        for piece in pieces {
            let (mut delta, stamps) = source.stamped(stream, &piece.segment, &piece.rows)?;
            delta.counts.fill(piece.count);
            let (delta, stamps) = source.sampled(delta, stamps)?;
            // Entering pieces come first, so a row that enters and leaves in one step does so in that order.
            let first = ranks.len() as u32;
            ranks.extend(
                stamps.into_iter().zip(first..).map(|(stamp, row)| (steps.of(stamp.0, piece.count), stamp, row)),
            );
            parts.push(delta);
        }
        Ok((Delta::merge(parts)?, ranks))
    }

    /// Reads the rows that a source has matched, and returns the source's changes.
    pub(super) fn read_pending(&self, body: &mut NodeBody, pending: &PendingRows) -> Result<Delta> {
        let source = body.source().ok_or_else(|| Error::internal("the node is no source"))?;
        let (mut delta, mut ranks) = self.read_pieces(source, pending)?;
        if self.is_stepwise || source.keeps_order || matches!(body, NodeBody::Store(_)) {
            delta = sorted(&delta, &mut ranks)?;
        }
        match body {
            NodeBody::Store(store) => store.window.step(
                &delta,
                &ranks.iter().map(|(_, stamp, _)| *stamp).collect::<Vec<_>>(),
                !self.is_stepwise,
            ),
            _ => Ok(delta),
        }
    }

    /// Reads the rows that the members of a shared plan have matched, and returns them with the matches in order.
    pub(super) fn read_matches(
        &self,
        node: NodeId,
        source: &Source,
        pending: &PendingRows,
    ) -> Result<(Delta, Vec<Match>)> {
        let (delta, mut ranks) = self.read_pieces(source, pending)?;
        let delta = sorted(&delta, &mut ranks)?;
        let mut sorted_rows = vec![0; ranks.len()];
        (0..).zip(&ranks).for_each(|(position, (.., row))| sorted_rows[*row as usize] = position);
        let mut matches = Vec::new();
        let mut first = 0;
        for SegmentRows { rows, members, .. } in &pending.pieces {
            matches.extend(members.iter().map(|(member, position)| Match {
                subscriber: Subscriber { node, member: *member },
                row: sorted_rows[first + *position as usize],
            }));
            first += rows.len();
        }
        matches.sort_unstable();
        Ok((delta, matches))
    }

    /// Releases the segments that no window's edge has touched since the last call.
    pub fn sweep(&mut self) {
        self.timelines.retain(|id, _| self.source_groups.keys().any(|(stream, _)| stream == id));
        self.timelines.values_mut().for_each(Timeline::sweep);
    }
}

/// A row's step, its stamp, and its position among the rows that have been read.
type Rank = (i64, Stamp, u32);

/// Sorts the ranks of some rows, and returns the rows in that order with their steps.
fn sorted(rows: &Delta, ranks: &mut [Rank]) -> Result<Delta> {
    sort_by_time(ranks, |(step, ..)| *step);
    let rows = rows.reordered(ranks.iter().map(|(.., row)| *row).collect())?;
    Ok(Delta { steps: ranks.iter().map(|(step, ..)| *step).collect(), ..rows })
}

/// The rows of some segments by their times and then their arrivals, each with its segment's position.
fn in_order(segments: &[(ObjectId, Arc<OpenSegment>)]) -> Result<Vec<(u32, u32)>> {
    let mut stamped = Vec::new();
    for (position, (_, segment)) in (0..).zip(segments) {
        stamped.extend(
            segment
                .times()?
                .iter()
                .zip(segment.arrivals_of(&segment.live_rows())?)
                .zip(0..)
                .map(|((time, arrival), row)| ((*time, arrival), (position, row))),
        );
    }
    stamped.sort_unstable_by_key(|(stamp, _)| *stamp);
    Ok(stamped.into_iter().map(|(_, row)| row).collect())
}

impl NodeBody {
    pub(super) fn source(&self) -> Option<&Source> {
        match self {
            Self::Stream(source) => Some(source),
            Self::Store(store) => Some(&store.source),
            Self::SharedPlan(plan) => plan.source.as_ref(),
            Self::Table(..) | Self::Operator(_) => None,
        }
    }
}

pub(crate) fn stream_in(snapshot: &Snapshot, id: ObjectId) -> Result<&Stream> {
    match snapshot.with_id(id) {
        Some(Relation::Stream(stream)) => Ok(stream),
        _ => Err(stardb_types::Code::UndefinedTable.error("a stream that the query reads has been dropped")),
    }
}
