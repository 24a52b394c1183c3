//! Joins: inner ones of any number of inputs, and left, semi, anti and mark joins of two.
//!
//! Each change probes the synopses of the other inputs as they are at its step, along links of
//! equalities or of a spatial predicate. Any other condition is tested afterwards, on many combinations at once.
//! The [`route`] of a multiway join adapts to the data, and a join of unbounded streams is kept small by [`pruning`].
//!
//! An input is not stored while all the others are tables that have not changed, because nothing
//! probes it until then. So a stream joined with zones keeps no rows.

mod adapting;
mod cache;
mod constraints;
mod links;
mod probe;
mod pruning;
mod route;
mod synopsis;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, new_null_array};
use stardb_functions::scalar::space;
use stardb_query::results::Constraint;
use stardb_storage::Type;
use stardb_storage::space::Region;
use stardb_types::Result;
use stardb_types::value::Value;

use self::links::{JoinKey, KeyKind, Links};
use self::probe::{ChangedRow, Combinations};
use self::pruning::Pruning;
use self::route::{Hop, Reoptimizer};
use self::synopsis::{Synopsis, Tuple};
use super::evaluate::Expressions;
use super::{ChangeProperties, KeyPartition, Operator, OperatorConfig, Round};
use crate::delta::{Changes, Delta, Packed, RowCodec};
use crate::spec::{self, JoinKind, OperatorPlan};

/// How many combinations are tested together.
const BLOCK: usize = 1 << 15;

struct Input {
    /// The input's columns that the result or the residual condition needs.
    payload: Vec<usize>,
    codec: RowCodec,
    links: Links,
    /// How a change of this input finds the rows of the others.
    route: Vec<Hop>,
    reoptimizer: Option<Box<Reoptimizer>>,
    synopsis: Synopsis,
}

pub(super) struct Join {
    kind: JoinKind,
    nulls_are_equal: bool,
    inputs: Vec<Input>,
    /// The input that has no synopsis yet, because nothing has probed it.
    unstored: Option<usize>,
    residual: Option<Arc<Expressions>>,
    /// The types of a combination's columns.
    types: Vec<Type>,
    pruning: Option<Pruning>,
    /// The hash partition of the keys whose rows this join loads.
    partition: KeyPartition,
}

/// An input's changes as tuples, with the regions of those that have a shape.
#[derive(Default)]
struct Tuples {
    rows: Packed,
    regions: Vec<Option<Arc<Region>>>,
}

impl Join {
    pub fn new(
        join: &spec::Join,
        plans: &[Arc<OperatorPlan>],
        properties: &[ChangeProperties],
        config: &OperatorConfig,
    ) -> Result<Self> {
        let links = links::of(join, plans)?;
        let input = |input: usize| {
            let payload: Vec<_> = join.columns.iter().filter(|place| place.0 == input).map(|place| place.1).collect();
            let types: Vec<_> = payload.iter().map(|column| plans[input].types[*column].clone()).collect();
            Ok(Input {
                codec: RowCodec::new(&types)?,
                payload,
                links: links[input].clone(),
                route: route::written_order(input, &Vec::from_iter(&links)),
                reoptimizer: (config.is_adaptive && plans.len() > 2).then(Box::default),
                synopsis: Synopsis::new(&links[input].keys),
            })
        };
        let types: Vec<_> = join.columns.iter().map(|(input, column)| plans[*input].types[*column].clone()).collect();
        let mut busy = (0..properties.len()).filter(|input| !properties[*input].is_steady);
        Ok(Self {
            kind: join.kind,
            nulls_are_equal: join.nulls_are_equal,
            inputs: (0..plans.len()).map(input).collect::<Result<_>>()?,
            unstored: busy
                .next()
                .filter(|input| busy.next().is_none() && (*input == 0 || join.kind == JoinKind::Inner)),
            residual: join
                .residual
                .as_ref()
                .map(|residual| Expressions::of_condition(residual, &types, config.runtime).map(Arc::new))
                .transpose()?,
            types,
            pruning: adapting::pruning(join, plans, properties, config.max_bytes).filter(|_| config.is_adaptive),
            partition: KeyPartition::WHOLE,
        })
    }

    fn tuples(&self, input: usize, delta: &Delta, round: &mut Round) -> Result<Tuples> {
        let Input { payload, codec, links: Links { keys: ends, .. }, .. } = &self.inputs[input];
        let mut tuples = Tuples::default();
        if delta.is_empty() {
            return Ok(tuples);
        }
        let payloads = codec.encode(&delta.pick(payload))?;
        let keys = ends.iter().map(|end| match &end.role {
            KeyKind::Equal(codec) => codec.encode_keys(&delta.pick(&end.columns)).map(Some),
            KeyKind::Location | KeyKind::Shape(_) => Ok(None),
        });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::new();
        for row in 0..delta.len() {
            bytes.clear();
            Tuple::write(Some(payloads.get(row)), &mut bytes);
            for (end, keys) in ends.iter().zip(&keys) {
                let has_null = || end.columns.iter().any(|column| delta.columns[*column].is_null(row));
                if let Some(keys) = keys {
                    Tuple::write((self.nulls_are_equal || !has_null()).then(|| keys.get(row)), &mut bytes);
                    continue;
                }
                let value = Value::at(&delta.columns[end.columns[0]], row);
                let mut key = (!value.is_null()).then(|| value.bytes());
                if let KeyKind::Shape(predicate) = end.role {
                    let region =
                        key.map(|shape| space::prepared(shape, predicate)).transpose().unwrap_or_else(|error| {
                            round.fail(delta, row, error);
                            None
                        });
                    key = key.filter(|_| region.is_some());
                    tuples.regions.push(region);
                }
                Tuple::write(key, &mut bytes);
            }
            tuples.rows.push(&bytes);
        }
        Ok(tuples)
    }

    /// Adds to an input's synopsis the rows whose first key `is_wanted` accepts.
    fn store(
        &mut self,
        input: usize,
        tuples: &Tuples,
        delta: &Delta,
        is_wanted: impl Fn(Option<&Pruning>, Option<&[u8]>) -> bool,
    ) {
        for (row, tuple) in tuples.rows.iter().map(Tuple).enumerate() {
            if is_wanted(self.pruning.as_ref(), tuple.key(0)) && !self.is_unjoinable(tuple) {
                self.inputs[input].synopsis.add(tuple, tuples.regions.get(row).cloned().flatten(), delta.counts[row]);
                if let (Some(pruning), Some(key)) = (&mut self.pruning, tuple.key(0)) {
                    pruning.admit(input, key);
                }
            }
        }
        self.inputs[input].synopsis.sweep();
        self.invalidate(input, None);
    }

    /// Whether a row is not worth storing: its key is NULL, so it joins with nothing, and it would never leave.
    fn is_unjoinable(&self, tuple: Tuple) -> bool {
        (self.pruning.is_some() || self.partition != KeyPartition::WHOLE) && tuple.key(0).is_none()
    }

    /// Whether `input` is the right side of a semi, anti or mark join, where only a row's presence matters.
    fn counts_presence(&self, input: usize) -> bool {
        input == 1 && !matches!(self.kind, JoinKind::Inner | JoinKind::Left)
    }

    /// Applies the residual condition. Returns the combinations that pass it, and the condition's value for each one.
    fn test(&self, found: &mut Combinations, round: &mut Round) -> Result<(Delta, Option<BooleanArray>)> {
        let mut pairs = Delta {
            columns: Vec::new(),
            steps: std::mem::take(&mut found.steps),
            counts: std::mem::take(&mut found.counts),
        };
        if pairs.is_empty() || !found.wants_columns {
            return Ok((Delta::default(), None));
        }
        for (input, payloads) in self.inputs.iter().zip(&found.payloads) {
            pairs.columns.extend(input.codec.decode(payloads.iter())?);
        }
        let holds = self
            .residual
            .as_ref()
            .map(|residual| residual.holds(&pairs, &mut |row, error| round.fail(&pairs, row, error)))
            .transpose()?;
        let pairs = match (&holds, self.kind) {
            (Some(holds), JoinKind::Inner | JoinKind::Left) => pairs.filter(holds)?,
            (None, _) => pairs,
            _ => Delta::default(),
        };
        Ok((pairs, holds))
    }

    /// Turns the combinations into result rows. `rematch` applies a function to the number of matches of a stored left
    /// row, and returns the number before.
    fn finish(
        &self,
        found: &mut Combinations,
        round: &mut Round,
        mut rematch: impl FnMut(u32, &dyn Fn(i64) -> i64) -> i64,
    ) -> Result<Delta> {
        let (pairs, holds) = self.test(found, round)?;
        let mut lone = Changes::default();
        let mut marks = Vec::new();
        let mut start = 0;
        let mut give = |payload: &[u8], step: i64, count: i64, matches: i64| {
            if self.kind == JoinKind::Mark || (matches > 0) == (self.kind == JoinKind::Semi) {
                lone.push(payload, step, count);
                marks.push(matches > 0);
            }
        };
        for (position, ChangedRow { step, count, left, end }) in found.changed_rows.iter().enumerate() {
            let is_match =
                |pair: &usize| holds.as_ref().is_none_or(|holds| holds.is_valid(*pair) && holds.value(*pair));
            let partners = (start..*end).filter(is_match).map(|pair| found.partners[pair]);
            start = *end;
            if let Some(slot) = left {
                let matches = partners.map(|(_, count)| count).sum();
                if let Some(slot) = slot {
                    rematch(*slot, &|_| matches);
                }
                give(found.changed_payloads.get(position), *step, *count, matches);
                continue;
            }
            for (slot, copies) in partners {
                let before = rematch(slot, &|matches| matches + count);
                if (before > 0) != (before + count > 0) {
                    let payload = self.inputs[0].synopsis.entry(slot).tuple().payload();
                    give(payload, *step, -copies, before);
                    give(payload, *step, copies, before + count);
                }
            }
        }
        found.clear();
        let mut lone = lone.finish(&self.inputs[0].codec)?;
        let more: Vec<ArrayRef> = match self.kind {
            JoinKind::Inner => return Ok(pairs),
            JoinKind::Left => self.types[lone.columns.len()..]
                .iter()
                .map(|data_type| new_null_array(&data_type.arrow(), lone.len()))
                .collect(),
            JoinKind::Mark => vec![Arc::new(BooleanArray::from(marks))],
            JoinKind::Semi | JoinKind::Anti => Vec::new(),
        };
        lone.columns.extend(more);
        Delta::merge(vec![pairs, lone])
    }

    fn finish_storing(&mut self, found: &mut Combinations, round: &mut Round) -> Result<Delta> {
        let mut changed = foldhash::HashMap::default();
        let delta = self.finish(found, round, |slot, change| {
            let matches = changed.entry(slot).or_insert_with(|| self.inputs[0].synopsis.entry(slot).matches);
            std::mem::replace(matches, change(*matches))
        });
        changed.into_iter().for_each(|(slot, matches)| self.inputs[0].synopsis.entry_mut(slot).matches = matches);
        self.inputs.iter_mut().for_each(|input| input.synopsis.sweep());
        delta
    }
}

/// Adds a part to a result, and fails if the result has become too large.
fn push_part(part: Delta, (parts, bytes): &mut (Vec<Delta>, usize), round: &Round) -> Result<()> {
    *bytes += part.bytes();
    parts.push(part);
    if *bytes > round.max_bytes { Err(stardb_storage::Error::StateLimit(round.max_bytes).into()) } else { Ok(()) }
}

impl Operator for Join {
    fn step(&mut self, deltas: &[&Delta], round: &mut Round) -> Result<Delta> {
        let tuples = deltas
            .iter()
            .enumerate()
            .map(|(input, delta)| self.tuples(input, delta, round))
            .collect::<Result<Vec<_>>>()?;
        let rows = deltas.iter().enumerate().flat_map(|(input, delta)| (0..delta.len()).map(move |row| (input, row)));
        let mut order: Vec<_> = rows.collect();
        order.sort_by_key(|(input, row)| deltas[*input].steps[*row]);
        let mut found = Combinations::new(self);
        let mut result = Default::default();
        for (input, row) in order {
            let tuple = Tuple(tuples[input].rows.get(row));
            let region = tuples[input].regions.get(row).and_then(Option::as_ref);
            let mut count = deltas[input].counts[row];
            let mut slot = None;
            if self.unstored != Some(input) && !self.is_unjoinable(tuple) {
                let (stored, before) = self.inputs[input].synopsis.add(tuple, region.cloned(), count);
                slot = Some(stored);
                if self.counts_presence(input) {
                    count = i64::from(before + count > 0) - i64::from(before > 0);
                }
            }
            if let Some((pruning, key)) = self.pruning.as_mut().zip(tuple.key(0)) {
                pruning.observe(input, key);
            }
            let mut reoptimizer = self.inputs[input].reoptimizer.take();
            let visits_before = found.visits;
            let len_before = found.len();
            let cache = reoptimizer.as_mut().and_then(|reoptimizer| reoptimizer.caching.cache.as_mut());
            self.probe((input, slot), (tuple, region), (deltas[input].steps[row], count), cache, &mut found, round);
            if let Some(mut reoptimizer) = reoptimizer {
                self.invalidate(input, Some(tuple));
                if reoptimizer.note(tuple, found.visits - visits_before, found.len() - len_before)
                    && let Some(route) = reoptimizer.review(input, &self.inputs)
                {
                    self.inputs[input].route = route;
                }
                self.inputs[input].reoptimizer = Some(reoptimizer);
            }
            if found.len() >= BLOCK {
                push_part(self.finish_storing(&mut found, round)?, &mut result, round)?;
            }
        }
        push_part(self.finish_storing(&mut found, round)?, &mut result, round)?;
        self.prune(Pruning::finish);
        Delta::merge(result.0)
    }

    fn replayed_inputs(&self) -> Vec<usize> {
        vec![self.unstored.unwrap_or(0)]
    }

    fn pass(&self, input: usize, delta: &Delta, round: &mut Round) -> Result<Delta> {
        let tuples = self.tuples(input, delta, round)?;
        let mut found = Combinations::new(self);
        let mut result = Default::default();
        for (row, tuple) in tuples.rows.iter().enumerate() {
            let region = tuples.regions.get(row).and_then(Option::as_ref);
            self.probe(
                (input, None),
                (Tuple(tuple), region),
                (delta.steps[row], delta.counts[row]),
                None,
                &mut found,
                round,
            );
            if found.len() >= BLOCK || row + 1 == delta.len() {
                push_part(self.finish(&mut found, round, |_, _| 0)?, &mut result, round)?;
            }
        }
        Delta::merge(result.0)
    }

    /// The left side is loaded last, so that its matches can be counted.
    fn stored_inputs(&self) -> Vec<usize> {
        (0..self.inputs.len()).rev().filter(|input| self.unstored != Some(*input)).collect()
    }

    fn starts_storing(&mut self, deltas: &[&Delta]) -> Option<usize> {
        self.unstored
            .take_if(|unstored| deltas.iter().enumerate().any(|(input, delta)| input != *unstored && !delta.is_empty()))
    }

    fn load(&mut self, input: usize, delta: &Delta, round: &mut Round) -> Result<()> {
        // Row errors of the replayed input and of all combinations are counted during the replay, not here.
        let mut uncounted = Round::at(round.now, usize::MAX);
        if input == 0 && self.kind != JoinKind::Inner {
            return self.step(&[delta, &Delta::default()], &mut uncounted).map(drop);
        }
        let tuples =
            self.tuples(input, delta, if self.replayed_inputs() == [input] { &mut uncounted } else { round })?;
        let share = self.partition;
        self.store(input, &tuples, delta, |_, key| key.is_none_or(|key| share.has(key)));
        Ok(())
    }

    fn inputs_to_reload(&mut self, deltas: &[&Delta], round: &Round) -> Result<Vec<usize>> {
        let Some(pruning) = &mut self.pruning else { return Ok(Vec::new()) };
        for (input, delta) in deltas.iter().enumerate() {
            if let [JoinKey { columns, role: KeyKind::Equal(codec) }] = &self.inputs[input].links.keys[..]
                && pruning.has_dropped(1 - input)
                && !delta.is_empty()
            {
                let keys = codec.encode_keys(&delta.pick(columns))?;
                (0..delta.len()).for_each(|row| pruning.check(input, keys.get(row)));
            }
        }
        let room = (round.max_bytes / 2).saturating_sub(self.bytes());
        Ok(self.prune(|pruning, evict| pruning.start_reload(room, evict)))
    }

    fn reload(&mut self, input: usize, delta: &Delta) -> Result<()> {
        let tuples = self.tuples(input, delta, &mut Round::at(0, usize::MAX))?;
        self.store(input, &tuples, delta, |pruning, key| {
            pruning.zip(key).is_some_and(|(pruning, key)| pruning.wants(input, key))
        });
        Ok(())
    }

    fn shrink(&mut self) -> Result<()> {
        self.inputs
            .iter_mut()
            .flat_map(|input| &mut input.reoptimizer)
            .for_each(|reoptimizer| reoptimizer.caching.drop_cache());
        self.prune(Pruning::shrink);
        Ok(())
    }

    fn partitioned_copies(&self, max_bytes: usize) -> Vec<Box<dyn Operator>> {
        let Some(pruning) = self.pruning.as_ref().filter(|pruning| pruning.has_dropped(1)) else { return Vec::new() };
        let empty = |input: &Input| Input {
            payload: input.payload.clone(),
            codec: input.codec.clone(),
            links: input.links.clone(),
            route: input.route.clone(),
            reoptimizer: None,
            synopsis: Synopsis::new(&input.links.keys),
        };
        let twin = |share: KeyPartition| -> Box<dyn Operator> {
            let inputs = self.inputs.iter().map(empty).collect();
            let residual = self.residual.clone();
            let types = self.types.clone();
            Box::new(Self { inputs, unstored: Some(0), residual, types, pruning: None, partition: share, ..*self })
        };
        KeyPartition::all(self.bytes() + pruning.dropped_bytes(), max_bytes).map(twin).collect()
    }

    fn wants_arrival_order(&self) -> bool {
        self.pruning.is_some()
    }

    fn constraints(&self) -> Vec<Constraint> {
        self.pruning.iter().flat_map(Pruning::constraints).collect()
    }

    fn describe(&self) -> Vec<String> {
        self.describe_adaptations()
    }

    fn can_fail(&self) -> bool {
        self.residual.as_ref().is_some_and(|residual| residual.can_fail)
            || self.inputs.iter().flat_map(|input| &input.links.keys).any(|key| matches!(key.role, KeyKind::Location))
    }

    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    fn bytes(&self) -> usize {
        let caches =
            self.reoptimizers().flat_map(|(_, reoptimizer)| &reoptimizer.caching.cache).map(|cache| cache.bytes);
        self.inputs
            .iter()
            .map(|input| input.synopsis.bytes)
            .chain(caches)
            .chain(self.pruning.iter().map(Pruning::bytes))
            .sum()
    }
}
