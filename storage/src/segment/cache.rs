//! Keeps the segments that have files within a memory budget, by evicting those with the oldest rows.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Segment;
use crate::Micros;

#[derive(Debug)]
pub(crate) struct SegmentCache {
    max_budget: usize,
    budget: AtomicUsize,
    /// What tables, views and the head take of the budget. They cannot be evicted.
    pinned: AtomicUsize,
    used: AtomicUsize,
    /// By their latest event times, ascending.
    segments: Mutex<Vec<(Micros, Weak<Segment>)>>,
}

impl SegmentCache {
    pub fn new(budget: usize) -> Self {
        Self {
            max_budget: budget,
            budget: AtomicUsize::new(budget),
            pinned: AtomicUsize::new(0),
            used: AtomicUsize::new(0),
            segments: Mutex::default(),
        }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.pinned.load(Ordering::Relaxed) + self.used.load(Ordering::Relaxed) + bytes
            <= self.budget.load(Ordering::Relaxed)
    }

    pub fn resize(&self, bytes: isize) {
        let budget = self.budget.load(Ordering::Relaxed).saturating_add_signed(bytes);
        self.budget.store(budget.clamp(self.max_budget / 5, self.max_budget), Ordering::Relaxed);
        self.make_room(0, Micros::MAX);
    }

    pub fn set_pinned(&self, bytes: usize) {
        self.pinned.store(bytes, Ordering::Relaxed);
        self.make_room(0, Micros::MAX);
    }

    pub(super) fn add(&self, segment: &Arc<Segment>) {
        let latest = *segment.meta.span.end();
        let mut segments = self.segments.lock();
        if segments.len() == segments.capacity() {
            segments.retain(|(_, segment)| segment.strong_count() > 0);
        }
        let position = segments.partition_point(|(other, _)| *other <= latest);
        segments.insert(position, (latest, Arc::downgrade(segment)));
        self.used.fetch_add(segment.resident.load(Ordering::Relaxed), Ordering::Relaxed);
        drop(segments);
        self.make_room(0, Micros::MAX);
    }

    /// Charges `bytes` of a segment to the cache, unless that would evict newer rows. Returns whether they fit.
    pub(super) fn admit(&self, bytes: usize, segment: &Segment) -> bool {
        let fits = self.make_room(bytes, *segment.meta.span.end());
        self.used.fetch_add(if fits { bytes } else { 0 }, Ordering::Relaxed);
        fits
    }

    pub(super) fn release(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }

    fn make_room(&self, bytes: usize, older_than: Micros) -> bool {
        let segments = self.segments.lock();
        let needed = |(latest, _): &&(Micros, _)| *latest < older_than && !self.has_room(bytes);
        for segment in segments.iter().take_while(needed).filter_map(|(_, segment)| segment.upgrade()) {
            if segment.resident.load(Ordering::Relaxed) > 0 {
                self.release(segment.evict());
            }
        }
        self.has_room(bytes)
    }
}
