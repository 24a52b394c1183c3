//! Drops rows from a join of two unbounded streams, once the other stream's constraints say that nothing more will
//! join with them.
//!
//! The streams still have those rows. The range of the dropped keys and a Bloom filter spot any change that may need
//! some, and then they are read again before the change is joined. So a wrong guess costs time, and never a row.

use fastbloom::BloomFilter;
use foldhash::HashSet;
use foldhash::fast::RandomState;
use hashbrown::HashMap;
use hashbrown::hash_map::EntryRef;
use stardb_functions::memory::ENTRY_BYTES;
use stardb_query::results::Constraint;
use stardb_storage::ObjectId;
use xxhash_rust::xxh3::xxh3_64;

use super::constraints::ArrivalStats;

/// A filter takes this much, or less under a small `max_state`.
const FILTER_BYTES: usize = 128 << 10;
const FILTER_HASHES: u32 = 12;
/// A sweep of the keys comes after this many arrivals, or half as many as there are keys if that is more.
const SWEEP_ARRIVALS: u64 = 256;
/// After this many reloads in quick succession, all dropped rows are reloaded if they fit.
const MAX_RELOADS: f64 = 8.0;

/// The keys whose rows one input has dropped.
struct Dropped {
    lowest: Box<[u8]>,
    highest: Box<[u8]>,
    filter: BloomFilter,
    /// The bytes that the rows took.
    bytes: usize,
}

struct Side {
    arrivals: ArrivalStats,
    dropped: Option<Dropped>,
    /// The keys whose rows are being read again.
    wanted: HashSet<Box<[u8]>>,
    /// The stream and its columns that the key comes from.
    origin: (ObjectId, Vec<usize>),
}

impl Side {
    fn may_have_dropped(&self, key: &[u8]) -> bool {
        let has = |dropped: &Dropped| {
            (&*dropped.lowest..=&*dropped.highest).contains(&key) && dropped.filter.contains_hash(xxh3_64(key))
        };
        self.dropped.as_ref().is_some_and(has)
    }

    fn note_dropped(&mut self, key: &[u8], bytes: usize, filter_bytes: usize) {
        let dropped = self.dropped.get_or_insert_with(|| {
            let filter = BloomFilter::with_num_bits(8 * filter_bytes).seed(&0).hashes(FILTER_HASHES);
            Dropped { lowest: key.into(), highest: key.into(), filter, bytes: 0 }
        });
        if *key < *dropped.lowest {
            dropped.lowest = key.into();
        } else if *key > *dropped.highest {
            dropped.highest = key.into();
        }
        dropped.filter.insert_hash(xxh3_64(key));
        dropped.bytes += bytes;
    }
}

/// A key that has rows in a synopsis.
#[derive(Default)]
struct KeyState {
    /// For each input, the number of its latest arrival with the key, or zero.
    latest: [u64; 2],
    /// How many arrivals the other input had when the key first came.
    first: u64,
    is_held: [bool; 2],
    /// For each input, whether it may have dropped rows with this key.
    may_lack: [bool; 2],
    is_reloaded: bool,
}

pub(super) struct Pruning {
    sides: [Side; 2],
    keys: HashMap<Box<[u8]>, KeyState, RandomState>,
    key_bytes: usize,
    filter_bytes: usize,
    /// The arrivals of both inputs at the last sweep.
    swept_at: u64,
    /// No regular sweep runs before this many arrivals.
    resumes_at: u64,
    /// A count of reloads from the streams that decays as new rows arrive.
    recent_reloads: f64,
    /// All reloads so far.
    pub reloads: u64,
    reloads_all: bool,
}

/// Takes an input's rows with a key out of its synopsis, and gives their size.
pub(super) type Evict<'a> = &'a mut dyn FnMut(usize, &[u8]) -> usize;

impl Pruning {
    pub fn new(origins: [(ObjectId, Vec<usize>); 2], max_bytes: usize) -> Self {
        Self {
            sides: origins.map(|origin| Side {
                arrivals: ArrivalStats::default(),
                dropped: None,
                wanted: HashSet::default(),
                origin,
            }),
            keys: HashMap::default(),
            key_bytes: 0,
            filter_bytes: (max_bytes / 16).clamp(64, FILTER_BYTES),
            swept_at: 0,
            resumes_at: 0,
            recent_reloads: 0.0,
            reloads: 0,
            reloads_all: false,
        }
    }

    fn arrivals(&self) -> u64 {
        self.sides.iter().map(|side| side.arrivals.count).sum()
    }

    fn known(&mut self, key: &[u8]) -> (&mut KeyState, &mut [Side; 2]) {
        let known = match self.keys.entry_ref(key) {
            EntryRef::Occupied(known) => known.into_mut(),
            EntryRef::Vacant(vacant) => {
                self.key_bytes += key.len() + ENTRY_BYTES;
                let may_lack = self.sides.each_ref().map(|side| side.may_have_dropped(key));
                vacant.insert_with_key(key.into(), KeyState { may_lack, ..KeyState::default() })
            }
        };
        (known, &mut self.sides)
    }

    /// Takes note of a new row.
    #[inline(never)]
    pub fn observe(&mut self, input: usize, key: &[u8]) {
        let (known, sides) = self.known(key);
        let others = sides[1 - input].arrivals.count;
        let own = &mut sides[input].arrivals;
        own.add(key, known.is_reloaded);
        match (known.latest[input], known.latest[1 - input]) {
            _ if known.is_reloaded => {}
            (0, 0) => known.first = others,
            (0, _) => {
                own.referential.note(own.count - known.first);
                sides.iter_mut().for_each(|side| side.arrivals.matches += 1);
            }
            (latest, _) => own.clustered.note(own.count.saturating_sub(latest).max(1)),
        }
        known.latest[input] = sides[input].arrivals.count;
        known.is_held[input] = true;
    }

    /// Takes note of a row that has been loaded from its stream, which does not count as an arrival.
    pub fn admit(&mut self, input: usize, key: &[u8]) {
        let (known, sides) = self.known(key);
        if known.latest == [0; 2] {
            known.first = sides[1 - input].arrivals.count;
        }
        known.latest[input] = sides[input].arrivals.count.max(1);
        known.is_held[input] = true;
    }

    pub fn has_dropped(&self, input: usize) -> bool {
        self.sides[input].dropped.is_some()
    }

    /// Marks the key of a new row of `input` for reloading, if the other input may have dropped rows with it.
    pub fn check(&mut self, input: usize, key: &[u8]) {
        let other = &mut self.sides[1 - input];
        if other.may_have_dropped(key) && self.keys.get(key).is_none_or(|known| known.may_lack[1 - input]) {
            other.wanted.insert(key.into());
        }
    }

    /// Raises the k of each constraint of `input` that the keys marked by [`Self::check`] violate.
    fn raise_violated(&mut self, input: usize) {
        let own = &self.sides[input];
        let mut violations = [0; 3];
        let lowest = own.arrivals.highest_before(own.arrivals.ordered.k());
        for key in &self.sides[1 - input].wanted {
            let has_come = self.keys.get(key).is_some_and(|known| known.latest[input] > 0) || own.may_have_dropped(key);
            let is_broken = [has_come, lowest.is_some_and(|lowest| **key < *lowest), !has_come];
            violations.iter_mut().zip(is_broken).for_each(|(count, is_broken)| *count += u64::from(is_broken));
        }
        let broken = self.sides[input].arrivals.bounds().into_iter().zip(violations);
        broken.filter(|(bound, count)| bound.is_used && *count > 0).for_each(|(bound, count)| bound.raise(count));
    }

    /// Returns the inputs to reload, after [`Self::check`]. Their remaining rows with the wanted keys are evicted
    /// first, so that the reload does not duplicate them.
    pub fn start_reload(&mut self, room: usize, evict: Evict) -> Vec<usize> {
        if self.sides.iter().all(|side| side.wanted.is_empty()) {
            return Vec::new();
        }
        (0..2).for_each(|input| self.raise_violated(input));
        self.recent_reloads += 1.0;
        self.reloads += 1;
        self.reloads_all = self.recent_reloads > MAX_RELOADS && self.dropped_bytes() < room;
        let inputs: Vec<_> = (0..2)
            .filter(|input| self.has_dropped(*input) && self.reloads_all || !self.sides[*input].wanted.is_empty())
            .collect();
        for &input in &inputs {
            let wanted = match self.reloads_all {
                true => self.keys.keys().cloned().collect(),
                false => self.sides[input].wanted.clone(),
            };
            for key in &wanted {
                evict(input, key);
                let is_violation = self.sides[input].wanted.contains(key);
                let (known, _) = self.known(key);
                known.may_lack[input] = false;
                known.is_held[input] = false;
                known.is_reloaded |= is_violation;
            }
        }
        if self.reloads_all {
            self.sides.iter_mut().for_each(|side| side.dropped = None);
            self.recent_reloads = 0.0;
            self.resumes_at = 2 * self.arrivals();
        }
        inputs
    }

    pub fn wants(&self, input: usize, key: &[u8]) -> bool {
        self.reloads_all || self.sides[input].wanted.contains(key)
    }

    /// Ends a step, and now and then drops the rows that the constraints allow.
    pub fn finish(&mut self, evict: Evict) {
        self.sides.iter_mut().for_each(|side| side.wanted = HashSet::default());
        let arrivals = self.arrivals();
        let new = self.arrivals() - self.swept_at;
        if new >= SWEEP_ARRIVALS.max(self.keys.len() as u64 / 2) && arrivals >= self.resumes_at {
            self.recent_reloads = (self.recent_reloads - MAX_RELOADS * new as f64 / arrivals as f64).max(0.0);
            self.sweep(evict);
        }
    }

    fn sweep(&mut self, evict: Evict) {
        self.swept_at = self.arrivals();
        for (input, other) in [(0, 1), (1, 0)] {
            let Ok([own, Side { arrivals, .. }]) = self.sides.get_disjoint_mut([input, other]) else { continue };
            let count = arrivals.count;
            arrivals.bounds().into_iter().for_each(|bound| bound.age(count));
            let [clustered, ordered, referential] = arrivals.bounds().map(|bound| bound.limit(count));
            let lowest: Option<Box<[u8]>> = ordered.and_then(|limit| arrivals.highest_before(limit)).map(Into::into);
            let referential = referential.filter(|_| arrivals.is_referred_to());
            if clustered.or(ordered).or(referential).is_none() {
                continue;
            }
            for (key, known) in self.keys.iter_mut().filter(|(_, known)| known.is_held[input]) {
                let is_past = |since: u64, limit: Option<u64>| limit.is_some_and(|limit| count > since + limit);
                let reasons = [
                    known.latest[other] > 0 && is_past(known.latest[other], clustered),
                    lowest.as_ref().is_some_and(|lowest| key < lowest),
                    known.latest[other] == 0 && is_past(known.first, referential),
                ];
                if reasons.contains(&true) {
                    arrivals
                        .bounds()
                        .into_iter()
                        .zip(reasons)
                        .for_each(|(bound, is_reason)| bound.is_used |= is_reason);
                    own.note_dropped(key, evict(input, key), self.filter_bytes);
                    known.is_held[input] = false;
                    known.may_lack[input] = true;
                }
            }
        }
        self.forget_unheld();
    }

    fn forget_unheld(&mut self) {
        self.keys.retain(|_, known| known.is_held != [false; 2]);
        self.keys.shrink_to(2 * self.keys.len());
        self.key_bytes = self.keys.keys().map(|key| key.len() + ENTRY_BYTES).sum();
    }

    /// Under memory pressure, lowers each k that holds. During the initial load nothing has been observed yet, so the
    /// lower half of the keys is dropped.
    pub fn shrink(&mut self, evict: Evict) {
        if self.arrivals() > 0 {
            for Side { arrivals, .. } in &mut self.sides {
                let count = arrivals.count;
                arrivals.bounds().into_iter().filter(|bound| bound.holds(count)).for_each(|bound| bound.lower());
            }
            if self.arrivals() - self.swept_at >= self.keys.len() as u64 / 16 {
                self.sweep(evict);
            }
            return;
        }
        let mut keys: Vec<_> = self.keys.iter_mut().collect();
        keys.sort_unstable_by(|a, b| a.0.cmp(b.0));
        keys.truncate(keys.len().div_ceil(2));
        for (key, known) in keys {
            for input in 0..2 {
                if known.is_held[input] {
                    known.is_held[input] = false;
                    self.sides[input].note_dropped(key, evict(input, key), self.filter_bytes);
                }
            }
        }
        self.forget_unheld();
    }

    pub fn dropped_bytes(&self) -> usize {
        self.sides.iter().flat_map(|side| &side.dropped).map(|dropped| dropped.bytes).sum()
    }

    pub fn bytes(&self) -> usize {
        self.key_bytes + self.sides.iter().flat_map(|side| &side.dropped).count() * self.filter_bytes
    }

    pub fn constraints(&self) -> Vec<Constraint> {
        let mut all = Vec::new();
        for (own, other) in self.sides.iter().zip(self.sides.iter().rev()) {
            let ArrivalStats { count, clustered, ordered, referential, .. } = &own.arrivals;
            // Referential integrity is the many side's, though it is counted in the arrivals of the one side.
            let kinds = [
                ("clustered arrival", clustered, own, true),
                ("ordered arrival", ordered, own, true),
                ("referential integrity", referential, other, own.arrivals.is_referred_to()),
            ];
            for (kind, bound, Side { origin: (stream, columns), .. }, applies) in kinds {
                let holds = applies && bound.holds(*count);
                let k = bound.k();
                let violations = bound.violations;
                let constraint = || Constraint {
                    kind: kind.to_owned(),
                    stream: *stream,
                    columns: columns.clone(),
                    k,
                    violations,
                    holds,
                };
                if holds || violations > 0 {
                    all.push(constraint());
                }
            }
        }
        all
    }
}
