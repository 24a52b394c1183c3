//! Chooses the views that save the most rows from being read, for their size.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{CellView, MINUTE, ViewDefinition};
use crate::segment::SegmentView;
use crate::{Micros, Segment, StreamDefinition};

/// A view is built once this many queries would have saved this many rows with it.
const MIN_QUERIES: u64 = 3;
const MIN_BENEFIT: f64 = 4096.0;
/// A view is dropped when no query has used it for this long. Its benefit halves `HALVINGS` times in that period.
const COLD_AFTER: Micros = 60 * MINUTE;
const HALVINGS: f64 = 6.0;
const MAX_DEMANDS: usize = 1024;
/// The estimated size, for each row and measure, of a view that has not been built.
const BYTES_PER_ROW: f64 = 1.5;
/// A stream's views may take a quarter of its size, or this much.
const MIN_STREAM_BUDGET: usize = 1 << 20;

#[derive(Debug, Default)]
struct ViewDemand {
    /// The rows saved since the last review, and the decayed sum of those before it.
    fresh_rows: u64,
    benefit: f64,
    queries: u64,
    hits: u64,
    last_used: Micros,
    reviewed: Micros,
    bytes_per_row: Option<f64>,
    is_chosen: bool,
}

/// What the queries of one stream have asked for.
#[derive(Debug, Default)]
pub(crate) struct Advisor(Mutex<HashMap<Arc<ViewDefinition>, ViewDemand>>);

#[derive(Debug)]
pub struct ViewReport {
    pub definition: String,
    pub bytes: usize,
    /// How many queries have used it since the server started.
    pub hits: u64,
}

impl Advisor {
    /// A query has read a view in place of some rows.
    pub fn used(&self, definition: &ViewDefinition, rows: usize) {
        if let Some(demand) = self.0.lock().get_mut(definition) {
            demand.fresh_rows += rows as u64;
            demand.hits += 1;
        }
    }

    /// A query has read some rows for want of a view.
    pub fn missed(&self, definition: Arc<ViewDefinition>, rows: usize) {
        let mut demands = self.0.lock();
        let is_chosen_superset = |(other, demand): (&Arc<ViewDefinition>, &ViewDemand)| {
            demand.is_chosen && other.has_all_of(&definition) && other.is_as_fine_as(&definition)
        };
        if demands.iter().any(is_chosen_superset) {
            return;
        }
        if demands.len() >= MAX_DEMANDS {
            demands.retain(|_, demand| demand.is_chosen || demand.queries >= MIN_QUERIES);
        }
        if demands.len() < MAX_DEMANDS || demands.contains_key(&definition) {
            let demand = demands.entry(definition).or_default();
            demand.fresh_rows += rows as u64;
            demand.queries += 1;
        }
    }

    /// Takes up a view that was chosen before a restart.
    pub fn restore(&self, definition: Arc<ViewDefinition>) {
        let demand = ViewDemand {
            fresh_rows: MIN_BENEFIT as u64,
            queries: MIN_QUERIES,
            is_chosen: true,
            ..ViewDemand::default()
        };
        self.0.lock().entry(definition).or_insert(demand);
    }

    /// Gives up all views, which may be of a column that has been dropped.
    pub fn forget_all(&self) {
        self.0.lock().clear();
    }

    pub fn chosen(&self) -> Vec<Arc<ViewDefinition>> {
        let demands = self.0.lock();
        let mut chosen: Vec<_> =
            demands.iter().filter(|(_, demand)| demand.is_chosen).map(|(view, _)| view.clone()).collect();
        chosen.sort();
        chosen
    }

    pub fn reports(&self, stream: &StreamDefinition, sealed: &[Arc<Segment>]) -> Vec<ViewReport> {
        let report = |definition: Arc<ViewDefinition>| ViewReport {
            definition: definition.describe(stream),
            bytes: size(sealed, &definition).0,
            hits: self.0.lock().get(&definition).map_or(0, |demand| demand.hits),
        };
        self.chosen().into_iter().map(report).filter(|report| report.bytes > 0).collect()
    }

    /// Ages the demands, and gives those worth a view with their benefits and sizes.
    fn review(&self, sealed: &[Arc<Segment>], now: Micros) -> Vec<(Arc<ViewDefinition>, f64, f64)> {
        let sizes: HashMap<_, _> = self.chosen().into_iter().map(|view| (view.clone(), size(sealed, &view))).collect();
        let mut worthy = Vec::new();
        self.0.lock().retain(|definition, demand| {
            let elapsed = now - demand.reviewed.min(now);
            demand.reviewed = now;
            // A sliding window's bound never returns to a stretch, so a trimmed view goes cold sooner.
            let cold_after = definition.trim.stretch().map_or(COLD_AFTER, |stretch| stretch.clamp(MINUTE, COLD_AFTER));
            demand.benefit *= 0.5_f64.powf(HALVINGS * elapsed as f64 / cold_after as f64);
            demand.benefit += demand.fresh_rows as f64;
            if demand.fresh_rows > 0 {
                demand.last_used = now;
            }
            demand.fresh_rows = 0;
            if let Some((bytes, rows @ 1..)) = sizes.get(definition) {
                demand.bytes_per_row = Some(*bytes as f64 / *rows as f64);
            }
            let is_warm = now - demand.last_used < cold_after;
            if is_warm && (demand.is_chosen || demand.queries >= MIN_QUERIES && demand.benefit >= MIN_BENEFIT) {
                let bytes_per_row = demand.bytes_per_row.unwrap_or(BYTES_PER_ROW * definition.measures.len() as f64);
                // A view that exists is not given up for one that is only a little better.
                let benefit = demand.benefit * if demand.is_chosen { 2.0 } else { 1.0 };
                let segments = sealed.iter().filter(|segment| definition.is_for(segment));
                let rows: usize = segments.map(|segment| segment.rows()).sum();
                worthy.push((definition.clone(), benefit, 1.0 + bytes_per_row * rows as f64));
            }
            is_warm
        });
        worthy
    }
}

/// The bytes of a view, and the rows of the segments that have it.
fn size(sealed: &[Arc<Segment>], definition: &ViewDefinition) -> (usize, usize) {
    let built = sealed.iter().filter_map(|segment| {
        Some((CellView::all_of(segment).iter().find(|view| *view.definition == *definition)?.bytes(), segment.rows()))
    });
    built.fold((0, 0), |(bytes, rows), (more_bytes, more_rows)| (bytes + more_bytes, rows + more_rows))
}

/// What [`choose`] needs to know of a stream.
pub(crate) struct StreamViews<'a> {
    pub advisor: &'a Advisor,
    /// The segments that can have views.
    pub sealed: &'a [Arc<Segment>],
    /// The size of the whole stream.
    pub bytes: usize,
}

/// Settles which views the streams are to have, best first while they fit, and drops the others.
pub(crate) fn choose(streams: &[StreamViews], now: Micros, budget: usize) {
    let mut candidates = Vec::new();
    for (position, stream) in streams.iter().enumerate() {
        let worthy = stream.advisor.review(stream.sealed, now).into_iter();
        candidates.extend(worthy.map(|(definition, benefit, bytes)| (benefit / bytes, position, definition, bytes)));
    }
    candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut room = budget as f64;
    let mut rooms: Vec<_> = streams.iter().map(|stream| (stream.bytes / 4).max(MIN_STREAM_BUDGET) as f64).collect();
    let mut chosen = vec![Vec::new(); streams.len()];
    for (_, stream, definition, bytes) in candidates {
        if bytes <= room.min(rooms[stream]) {
            room -= bytes;
            rooms[stream] -= bytes;
            chosen[stream].push(definition);
        }
    }
    for (stream, chosen) in streams.iter().zip(chosen) {
        stream.advisor.0.lock().iter_mut().for_each(|(view, demand)| demand.is_chosen = chosen.contains(view));
        for segment in stream.sealed {
            CellView::keep_only(segment, &chosen);
        }
    }
}
