//! The k-constraints of one input of a join, as its arrivals show them (Babu, Srivastava and Widom, 2004). Each says
//! that a key which has not come for a while will not come, and none is ever relied on.

/// Rows are kept for twice k, and for this many arrivals more.
const SLACK: u64 = 256;
/// A constraint holds once there have been this many arrivals, and several times k.
const WARM_UP: u64 = 1024;
const EVIDENCE: u64 = 4;
/// A distance is forgotten after two spans, each of at least this many arrivals.
const MEMORY: u64 = 1 << 16;
/// The highest key so far is noted after every so many arrivals. Past this many notes, the older ones are thinned.
const MARK_EVERY: u64 = 32;
const MAX_MARKS: usize = 256;

/// The k of one constraint: the largest recent distance, in arrivals.
#[derive(Debug, Default)]
pub(super) struct KBound {
    /// In this span of arrivals and in the one before.
    largest: [u64; 2],
    span_start: u64,
    pub violations: u64,
    /// Whether any row has been pruned because of this constraint.
    pub is_used: bool,
}

impl KBound {
    #[inline]
    pub fn note(&mut self, distance: u64) {
        self.largest[0] = self.largest[0].max(distance);
    }

    pub fn k(&self) -> u64 {
        self.largest[0].max(self.largest[1])
    }

    pub fn holds(&self, arrivals: u64) -> bool {
        arrivals >= WARM_UP.max(EVIDENCE * self.k())
    }

    /// How many arrivals a row is kept for, if the constraint holds.
    pub fn limit(&self, arrivals: u64) -> Option<u64> {
        self.holds(arrivals).then(|| 2 * self.k() + SLACK)
    }

    /// Doubles k, after rows have come later than the limit by an unknown distance.
    pub fn raise(&mut self, violations: u64) {
        self.violations += violations;
        self.largest[0] = self.k().saturating_mul(2).saturating_add(SLACK).min(u64::MAX / 64);
    }

    pub fn lower(&mut self) {
        self.largest = self.largest.map(|distance| distance / 2);
    }

    pub fn age(&mut self, arrivals: u64) {
        if arrivals - self.span_start > MEMORY.max(16 * self.k()) {
            self.largest = [0, self.largest[0]];
            self.span_start = arrivals;
        }
    }
}

#[derive(Default)]
pub(super) struct ArrivalStats {
    pub count: u64,
    /// The distance between two rows with the same key.
    pub clustered: KBound,
    /// The distance from a key to the last lower key that follows it.
    pub ordered: KBound,
    /// The distance from a row of the other input to the first row of this input that it joins with.
    pub referential: KBound,
    /// How many keys have come in both inputs.
    pub matches: u64,
    highest: Vec<u8>,
    /// Numbers of arrivals, each with the highest key by then.
    marks: Vec<(u64, Box<[u8]>)>,
    /// A key at or above this one cannot raise the k of `ordered`, so its distance is not looked up.
    harmless_from: Box<[u8]>,
}

impl ArrivalStats {
    /// Counts a row. A row whose key forced a reload has already counted as a violation, and does not raise k again.
    #[inline]
    pub fn add(&mut self, key: &[u8], is_reloaded: bool) {
        self.count += 1;
        if *key > *self.highest {
            self.highest.clear();
            self.highest.extend_from_slice(key);
        } else if *key < *self.harmless_from && !is_reloaded {
            let passed = self.marks.partition_point(|(_, highest)| **highest <= *key);
            self.ordered.note(self.count - passed.checked_sub(1).map_or(0, |mark| self.marks[mark].0));
        }
        if self.count.is_multiple_of(MARK_EVERY) {
            self.mark();
        }
    }

    fn mark(&mut self) {
        if self.marks.len() >= MAX_MARKS {
            // The gaps grow with their age, so that any distance is known to within a fraction.
            let count = self.count;
            let mut kept = 0;
            self.marks.retain(|(at, _)| {
                let is_kept = at - kept >= (count - at) / 8;
                if is_kept {
                    kept = *at;
                }
                is_kept
            });
        }
        self.marks.push((self.count, self.highest.as_slice().into()));
        self.harmless_from = self.highest_before(self.ordered.k()).unwrap_or_default().into();
    }

    /// The highest key as it was at least `arrivals` arrivals ago.
    pub fn highest_before(&self, arrivals: u64) -> Option<&[u8]> {
        let old = self.marks.partition_point(|(at, _)| at + arrivals <= self.count);
        Some(&self.marks[old.checked_sub(1)?].1)
    }

    /// Whether this is the "one" side of a many-one join.
    pub fn is_referred_to(&self) -> bool {
        self.clustered.k() == 0 && self.matches >= SLACK
    }

    pub fn bounds(&mut self) -> [&mut KBound; 3] {
        [&mut self.clustered, &mut self.ordered, &mut self.referential]
    }
}
