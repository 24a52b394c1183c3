//! Finds the combinations that one changed row is part of.

use std::sync::Arc;

use stardb_storage::space::Region;

use super::Join;
use super::cache::{Cache, Subresult};
use super::links::{KeyKind, LinkEnd};
use super::route::Hop;
use super::synopsis::{Tuple, bounds_of_location};
use crate::delta::{Packed, RowError};
use crate::operators::Round;
use crate::spec::JoinKind;

/// A changed row of a join that is not an inner one.
pub(super) struct ChangedRow {
    pub step: i64,
    pub count: i64,
    /// `None` for a row of the right input. For a left row, its slot in the synopsis if it is stored.
    pub left: Option<Option<u32>>,
    /// The end of this row's combinations in [`Combinations`].
    pub end: usize,
}

/// Combinations that have yet to be tested.
pub(super) struct Combinations {
    /// Whether the combinations' columns are needed, and not only their number.
    pub wants_columns: bool,
    /// For each input, its part of each combination.
    pub payloads: Vec<Packed>,
    pub steps: Vec<i64>,
    pub counts: Vec<i64>,
    pub changed_rows: Vec<ChangedRow>,
    /// The payload of each changed row.
    pub changed_payloads: Packed,
    /// For each combination, the slot and the count of the row that the changed row joins with.
    pub partners: Vec<(u32, i64)>,
    /// The slots of the combination at hand.
    slots: Vec<u32>,
    /// How many rows have been looked at.
    pub visits: usize,
}

impl Combinations {
    pub fn new(join: &Join) -> Self {
        Self {
            wants_columns: join.residual.is_some() || matches!(join.kind, JoinKind::Inner | JoinKind::Left),
            payloads: join.inputs.iter().map(|_| Packed::default()).collect(),
            steps: Vec::new(),
            counts: Vec::new(),
            changed_rows: Vec::new(),
            changed_payloads: Packed::default(),
            partners: Vec::new(),
            slots: vec![0; join.inputs.len()],
            visits: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.steps.len() + self.changed_rows.len()
    }

    pub fn clear(&mut self) {
        self.payloads.iter_mut().chain([&mut self.changed_payloads]).for_each(Packed::clear);
        self.changed_rows.clear();
        self.partners.clear();
    }
}

struct Probe<'a> {
    join: &'a Join,
    input: usize,
    tuple: Tuple<'a>,
    region: Option<&'a Arc<Region>>,
    step: i64,
    /// The count of the change.
    count: i64,
    /// The combinations found so far, if they are to be cached.
    subresult: Option<Subresult>,
    found: &'a mut Combinations,
    round: &'a mut Round,
}

impl Join {
    pub(super) fn probe(
        &self,
        (input, slot): (usize, Option<u32>),
        (tuple, region): (Tuple, Option<&Arc<Region>>),
        (step, count): (i64, i64),
        cache: Option<&mut Cache>,
        found: &mut Combinations,
        round: &mut Round,
    ) {
        if count == 0 {
            return;
        }
        let mut probe = Probe { join: self, input, tuple, region, step, count, subresult: None, found, round };
        match cache.zip(tuple.keys(self.inputs[input].links.keys.len())) {
            Some((cache, keys)) => probe.probe_cached(cache, keys),
            None => probe.extend(&self.inputs[input].route, 1),
        }
        if self.kind != JoinKind::Inner {
            found.changed_rows.push(ChangedRow {
                step,
                count,
                left: (input == 0).then_some(slot),
                end: found.steps.len(),
            });
            found.changed_payloads.push(tuple.payload());
        }
    }
}

impl<'a> Probe<'a> {
    fn tuple_of(&self, input: usize) -> Tuple<'a> {
        if input == self.input {
            self.tuple
        } else {
            self.join.inputs[input].synopsis.entry(self.found.slots[input]).tuple()
        }
    }

    fn probe_cached(&mut self, cache: &mut Cache, keys: &[u8]) {
        let inputs = &self.join.inputs;
        if let Some(Subresult { slots, counts }) = cache.get(keys) {
            for (slots, count) in slots.chunks(inputs.len()).zip(counts) {
                self.found.slots.copy_from_slice(slots);
                self.add_combination(*count);
            }
            return;
        }
        self.subresult = Some(Subresult::default());
        self.extend(&inputs[self.input].route, 1);
        cache.insert(
            keys,
            self.subresult.take().unwrap_or_default(),
            inputs.iter().map(|input| input.synopsis.bytes).sum(),
        );
    }

    /// `count` is the product of the counts of the rows that have been found so far.
    fn extend(&mut self, hops: &[Hop], count: i64) {
        let Some((hop, later)) = hops.split_first() else { return self.add_combination(count) };
        let input = &self.join.inputs[hop.input];
        let Some(&LinkEnd { key: link, other }) = hop.links.first() else {
            return input.synopsis.all().for_each(|slot| self.visit(hop, slot, later, count, Ok(true)));
        };

        let Some(key) = self.tuple_of(other.0).key(other.1) else { return };
        match (&input.links.keys[link].role, self.region) {
            (KeyKind::Equal(_), _) => input
                .synopsis
                .with_key(link, key)
                .iter()
                .for_each(|slot| self.visit(hop, *slot, later, count, Ok(true))),
            (KeyKind::Shape(_), _) => input.synopsis.near(link, &bounds_of_location(key), |slot| {
                let holds =
                    input.synopsis.entry(slot).region.as_ref().map_or(Ok(false), |region| region.covers_value(key));
                self.visit(hop, slot, later, count, holds);
            }),
            (KeyKind::Location, Some(region)) => input.synopsis.near(link, &region.bounds(), |slot| {
                let holds =
                    input.synopsis.entry(slot).tuple().key(link).map_or(Ok(false), |value| region.covers_value(value));
                self.visit(hop, slot, later, count, holds);
            }),
            (KeyKind::Location, None) => {}
        }
    }

    #[inline]
    fn visit(&mut self, hop: &Hop, slot: u32, later: &[Hop], count: i64, holds: stardb_storage::Result<bool>) {
        let input = &self.join.inputs[hop.input];
        let entry = input.synopsis.entry(slot);
        let copies = if self.join.counts_presence(hop.input) { i64::from(entry.count > 0) } else { entry.count };
        self.found.visits += 1;
        stardb_storage::interrupt::tick();
        let is_equal = |LinkEnd { key, other }: &LinkEnd| {
            entry.tuple().key(*key).is_some_and(|key| Some(key) == self.tuple_of(other.0).key(other.1))
        };
        match holds {
            _ if copies == 0 => {}
            Err(error) => self.round.errors.push(RowError {
                step: self.step,
                error: error.into(),
                count: self.count * count * copies,
            }),
            Ok(true) if hop.links.iter().skip(1).all(is_equal) => {
                self.found.slots[hop.input] = slot;
                if self.join.kind != JoinKind::Inner {
                    self.found.partners.push((slot, copies));
                }
                self.extend(later, count * copies);
            }
            Ok(_) => {}
        }
    }

    fn add_combination(&mut self, count: i64) {
        for input in 0..if self.found.wants_columns { self.join.inputs.len() } else { 0 } {
            let payload = self.tuple_of(input).payload();
            self.found.payloads[input].push(payload);
        }
        self.found.steps.push(self.step);
        self.found.counts.push(self.count * count);
        if let Some(Subresult { slots, counts }) = &mut self.subresult {
            slots.extend_from_slice(&self.found.slots);
            counts.push(count);
        }
    }
}
