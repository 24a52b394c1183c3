//! Some rows of a stream by their arrivals, which are the same however its rows are cut into segments.

use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Arrival, CommitNumber, Micros, Result, Segment};

/// A commit, and which 64 of its ordinals a word of bits is for.
type WordKey = (CommitNumber, u32);

fn word_of(Arrival { commit, ordinal }: Arrival) -> (WordKey, u64) {
    ((commit, ordinal / u64::BITS), 1 << (ordinal % u64::BITS))
}

#[derive(Debug, Default)]
pub struct RowSetBuilder {
    times: Option<RangeInclusive<Micros>>,
    words: HashMap<WordKey, u64>,
}

impl RowSetBuilder {
    /// Adds a row, and returns whether it is new.
    pub fn insert(&mut self, arrival: Arrival, time: Micros) -> bool {
        self.times =
            Some(self.times.as_ref().map_or(time..=time, |times| time.min(*times.start())..=time.max(*times.end())));
        let (key, bit) = word_of(arrival);
        let word = self.words.entry(key).or_default();
        std::mem::replace(word, *word | bit) & bit == 0
    }

    pub fn bytes(&self) -> usize {
        2 * self.words.len() * size_of::<(WordKey, u64)>()
    }

    /// Adds the rows of a segment that have not been deleted.
    pub(crate) fn insert_all(&mut self, segment: &Arc<Segment>) -> Result<()> {
        let open = segment.open();
        let rows = segment.live_rows();
        open.arrivals_of(&rows)?
            .into_iter()
            .zip(open.times_of(&rows)?)
            .for_each(|(arrival, time)| _ = self.insert(arrival, time));
        Ok(())
    }

    /// The set, unless it is empty.
    pub fn finish(self) -> Option<RowSet> {
        let mut words = Vec::from_iter(self.words);
        words.sort_unstable();
        Some(RowSet { times: self.times?, words, found: Mutex::default() })
    }
}

/// Segments by their addresses, each with the rows of it that are in a set.
type FoundRows = HashMap<usize, (Weak<Segment>, Arc<[u32]>)>;

#[derive(Debug, Serialize, Deserialize)]
pub struct RowSet {
    /// The rows' event times lie in this range.
    pub times: RangeInclusive<Micros>,
    words: Vec<(WordKey, u64)>,
    /// A transaction looks for its rows before it commits, so that the commit need not.
    #[serde(skip)]
    found: Mutex<FoundRows>,
}

impl RowSet {
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&self.words[..])
    }

    /// The set without the rows of an open transaction, unless it has no others.
    pub(crate) fn committed(&self) -> Option<Self> {
        let words = &self.words[..self.words.partition_point(|((commit, _), _)| *commit < CommitNumber::UNCOMMITTED)];
        (!words.is_empty()).then(|| Self { times: self.times.clone(), words: words.to_vec(), found: Mutex::default() })
    }

    pub(crate) fn meets(&self, other: &Self) -> bool {
        let (few, many) = if self.words.len() < other.words.len() { (self, other) } else { (other, self) };
        let word_in_many = |key: &WordKey| {
            many.words.binary_search_by_key(key, |(key, _)| *key).map_or(0, |found| many.words[found].1)
        };
        few.words.iter().any(|(key, word)| word & word_in_many(key) != 0)
    }

    /// The words that may have rows of a segment.
    fn words_for(&self, segment: &Segment) -> &[(WordKey, u64)] {
        if segment.span().start() > self.times.end() || segment.span().end() < self.times.start() {
            return &[];
        }
        let commits = segment.commit_span();
        let later = &self.words[self.words.partition_point(|((commit, _), _)| commit < commits.start())..];
        &later[..later.partition_point(|((commit, _), _)| commit <= commits.end())]
    }

    pub(crate) fn may_have_rows_of(&self, segment: &Segment) -> bool {
        !self.words_for(segment).is_empty()
    }

    /// Those of a segment's rows that are in the set and have not been deleted, ascending.
    pub fn rows_of(&self, segment: &Arc<Segment>) -> Result<Vec<u32>> {
        let words: HashMap<_, _> = self.words_for(segment).iter().copied().collect();
        let mut rows = if words.is_empty() { Vec::new() } else { segment.live_rows() };
        let mut arrivals = segment.open().arrivals_of(&rows)?.into_iter().map(word_of);
        rows.retain(|_| arrivals.next().is_some_and(|(key, bit)| words.get(&key).is_some_and(|word| word & bit != 0)));
        Ok(rows)
    }

    /// What is left of a segment without the set's rows. A large one only gets marks.
    pub(crate) fn remainder(&self, segment: &Arc<Segment>) -> Result<Option<Arc<Segment>>> {
        if !self.may_have_rows_of(segment) {
            return Ok(Some(segment.clone()));
        }
        let address = Arc::as_ptr(segment).addr();
        let known = self.found.lock().get(&address).map(|(_, rows)| rows.clone());
        let rows = known.map_or_else(|| self.rows_of(segment).map(Arc::from), Ok)?;
        self.found.lock().insert(address, (Arc::downgrade(segment), rows.clone()));
        match segment.without(&rows) {
            Some(rest) if rest.is_small() => rest.open().subset(&rest.live_rows()),
            rest => Ok(rest),
        }
    }

    pub(crate) fn forget_found(&self) {
        *self.found.lock() = FoundRows::default();
    }
}
