//! Joins: inner ones of any number of inputs, and left, semi, anti and mark joins of two.
//!
//! Each change probes the synopses of the other inputs as they are at its step, along links of
//! equalities or of a spatial predicate. No intermediate result is stored. Any other condition is
//! tested afterwards, on many combinations at once.
//!
//! An input is not stored while all the others are tables that have not changed, because nothing
//! probes it until then. So a stream joined with zones keeps no rows.

mod probe;
mod synopsis;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, new_null_array};
use stardb_storage::Type;
use stardb_storage::space::{Predicate, Region};

use self::probe::{Event, Found, Hop};
use self::synopsis::{Index, Synopsis, Tuple};
use super::evaluate::Expressions;
use super::{Nature, Operator, Round};
use crate::continuous::delta::{Changes, Codec, Delta, Fault, Packed};
use crate::continuous::spec::{self, JoinKind, Spec};
use crate::functions::space;
use crate::value::Value;
use crate::{Result, Runtime};

/// The combinations that are tested together.
const BLOCK: usize = 1 << 15;

/// One input's end of a link.
struct End {
    /// The other input, and the link's position among those of that.
    other: (usize, usize),
    columns: Vec<usize>,
    role: Role,
}

enum Role {
    Key(Codec),
    Location,
    Shape(Predicate),
}

struct Input {
    payload: Vec<usize>,
    codec: Codec,
    ends: Vec<End>,
    /// How a change of it finds the rows of the others.
    route: Vec<Hop>,
    synopsis: Synopsis,
}

pub(super) struct Join {
    kind: JoinKind,
    nulls_are_equal: bool,
    inputs: Vec<Input>,
    unstored: Option<usize>,
    residual: Option<Expressions>,
    /// The types of a combination's columns.
    types: Vec<Type>,
}

/// An input's changes as tuples, with the regions of those that have a shape.
#[derive(Default)]
struct Tuples {
    rows: Packed,
    regions: Vec<Option<Arc<Region>>>,
}

impl Join {
    pub fn new(join: &spec::Join, specs: &[Arc<Spec>], natures: &[Nature], runtime: &Runtime) -> Result<Self> {
        let types_of = |input: usize, columns: &[usize]| -> Vec<Type> {
            columns.iter().map(|column| specs[input].types[*column].clone()).collect()
        };
        let mut ends: Vec<Vec<End>> = specs.iter().map(|_| Vec::new()).collect();
        let mut link = |sides: [(usize, Vec<usize>, Role); 2]| {
            let places = sides.each_ref().map(|(input, ..)| (*input, ends[*input].len()));
            for ((input, columns, role), other) in sides.into_iter().zip(places.into_iter().rev()) {
                ends[input].push(End { other, columns, role });
            }
        };
        let mut equalities = join.equalities.clone();
        equalities.sort_unstable_by_key(|[a, b]| (a.0, b.0));
        for pairs in equalities.chunk_by(|[a, b], [c, d]| (a.0, b.0) == (c.0, d.0)) {
            let side = |side: usize| -> Result<_> {
                let (input, columns) = (pairs[0][side].0, pairs.iter().map(|pair| pair[side].1).collect::<Vec<_>>());
                Ok((input, columns.clone(), Role::Key(Codec::new(&types_of(input, &columns))?)))
            };
            link([side(0)?, side(1)?]);
        }
        if let Some(([location, shape], predicate)) = join.spatial {
            link([(location.0, vec![location.1], Role::Location), (shape.0, vec![shape.1], Role::Shape(predicate))]);
        }
        let routes: Vec<_> = (0..specs.len()).map(|input| probe::route(input, &ends)).collect();
        let input = |(input, (ends, route)): (usize, (Vec<End>, _))| {
            let payload: Vec<_> = join.columns.iter().filter(|place| place.0 == input).map(|place| place.1).collect();
            let index = |end: &End| match end.role {
                Role::Key(_) => Index::Keys(Default::default(), Vec::new()),
                Role::Location | Role::Shape(_) => Index::Bounds(Box::default()),
            };
            let synopsis = Synopsis::new(ends.iter().map(index).collect());
            Ok(Input { codec: Codec::new(&types_of(input, &payload))?, payload, ends, route, synopsis })
        };
        let types: Vec<_> = join.columns.iter().map(|(input, column)| specs[*input].types[*column].clone()).collect();
        let mut busy = (0..natures.len()).filter(|input| !natures[*input].is_steady);
        Ok(Self {
            kind: join.kind,
            nulls_are_equal: join.nulls_are_equal,
            inputs: ends.into_iter().zip(routes).enumerate().map(input).collect::<Result<_>>()?,
            unstored: busy
                .next()
                .filter(|input| busy.next().is_none() && (*input == 0 || join.kind == JoinKind::Inner)),
            residual: join
                .residual
                .as_ref()
                .map(|residual| Expressions::of_condition(residual, &types, runtime))
                .transpose()?,
            types,
        })
    }

    fn tuples(&self, input: usize, delta: &Delta, round: &mut Round) -> Result<Tuples> {
        let (Input { payload, codec, ends, .. }, mut tuples) = (&self.inputs[input], Tuples::default());
        if delta.is_empty() {
            return Ok(tuples);
        }
        let payloads = codec.encode(&delta.pick(payload))?;
        let keys = ends.iter().map(|end| match &end.role {
            Role::Key(codec) => codec.encode_keys(&delta.pick(&end.columns)).map(Some),
            Role::Location | Role::Shape(_) => Ok(None),
        });
        let (keys, mut bytes) = (keys.collect::<Result<Vec<_>>>()?, Vec::new());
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
                if let Role::Shape(predicate) = end.role {
                    let region =
                        key.map(|shape| space::prepared(shape, predicate)).transpose().unwrap_or_else(|error| {
                            round.faults.push(Fault { step: delta.steps[row], error, count: delta.counts[row] });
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

    /// Whether the result has no more of the right side than whether a row is there.
    fn counts_presence(&self, input: usize) -> bool {
        input == 1 && !matches!(self.kind, JoinKind::Inner | JoinKind::Left)
    }

    /// The combinations that have been found and meet the other condition, and which of them do.
    fn test(&self, found: &mut Found, round: &mut Round) -> Result<(Delta, Option<BooleanArray>)> {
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
        let holds = self.residual.as_ref().map(|residual| residual.holds(&pairs, round)).transpose()?;
        let pairs = match (&holds, self.kind) {
            (Some(holds), JoinKind::Inner | JoinKind::Left) => pairs.filter(holds)?,
            (None, _) => pairs,
            _ => Delta::default(),
        };
        Ok((pairs, holds))
    }

    /// The result of what has been found. `rematch` changes the number of matches of a stored left
    /// row by a function of it, and gives the number before.
    fn finish(
        &self,
        found: &mut Found,
        round: &mut Round,
        mut rematch: impl FnMut(u32, &dyn Fn(i64) -> i64) -> i64,
    ) -> Result<Delta> {
        let (pairs, holds) = self.test(found, round)?;
        let (mut lone, mut marks, mut start) = (Changes::default(), Vec::new(), 0);
        let mut give = |payload: &[u8], step: i64, count: i64, matches: i64| {
            if self.kind == JoinKind::Mark || (matches > 0) == (self.kind == JoinKind::Semi) {
                lone.push(payload, step, count);
                marks.push(matches > 0);
            }
        };
        for (position, Event { step, count, left, end }) in found.events.iter().enumerate() {
            let is_match =
                |pair: &usize| holds.as_ref().is_none_or(|holds| holds.is_valid(*pair) && holds.value(*pair));
            let partners =
                (std::mem::replace(&mut start, *end)..*end).filter(is_match).map(|pair| found.partners[pair]);
            if let Some(slot) = left {
                let matches = partners.map(|(_, count)| count).sum();
                slot.inspect(|slot| _ = rematch(*slot, &|_| matches));
                give(found.changed.get(position), *step, *count, matches);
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

    fn finish_storing(&mut self, found: &mut Found, round: &mut Round) -> Result<Delta> {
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

/// Adds a part of a result, unless that makes it too large.
fn keep(part: Delta, (parts, bytes): &mut (Vec<Delta>, usize), round: &Round) -> Result<()> {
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
        let (mut found, mut result) = (Found::new(self), Default::default());
        for (input, row) in order {
            let (tuple, region) =
                (Tuple(tuples[input].rows.get(row)), tuples[input].regions.get(row).and_then(Option::as_ref));
            let (mut count, mut slot) = (deltas[input].counts[row], None);
            if self.unstored != Some(input) {
                let (stored, before) = self.inputs[input].synopsis.add(tuple, region.cloned(), count);
                slot = Some(stored);
                if self.counts_presence(input) {
                    count = i64::from(before + count > 0) - i64::from(before > 0);
                }
            }
            self.probe((input, slot), (tuple, region), (deltas[input].steps[row], count), &mut found, round);
            if found.len() >= BLOCK {
                keep(self.finish_storing(&mut found, round)?, &mut result, round)?;
            }
        }
        keep(self.finish_storing(&mut found, round)?, &mut result, round)?;
        Delta::merge(result.0)
    }

    fn replayed(&self) -> Vec<usize> {
        vec![self.unstored.unwrap_or(0)]
    }

    fn pass(&self, input: usize, delta: &Delta, round: &mut Round) -> Result<Delta> {
        let (tuples, mut found, mut result) = (self.tuples(input, delta, round)?, Found::new(self), Default::default());
        for (row, tuple) in tuples.rows.iter().enumerate() {
            let region = tuples.regions.get(row).and_then(Option::as_ref);
            self.probe((input, None), (Tuple(tuple), region), (delta.steps[row], delta.counts[row]), &mut found, round);
            if found.len() >= BLOCK || row + 1 == delta.len() {
                keep(self.finish(&mut found, round, |_, _| 0)?, &mut result, round)?;
            }
        }
        Delta::merge(result.0)
    }

    /// The left side comes last, to count its matches.
    fn stored(&self) -> Vec<usize> {
        (0..self.inputs.len()).rev().filter(|input| self.unstored != Some(*input)).collect()
    }

    fn starts_storing(&mut self, deltas: &[&Delta]) -> Option<usize> {
        self.unstored
            .take_if(|unstored| deltas.iter().enumerate().any(|(input, delta)| input != *unstored && !delta.is_empty()))
    }

    fn load(&mut self, input: usize, delta: &Delta, round: &mut Round) -> Result<()> {
        // The faults of the replayed input and of all combinations are counted when it is passed through.
        let mut uncounted = Round::at(round.now, usize::MAX);
        if input == 0 && self.kind != JoinKind::Inner {
            return self.step(&[delta, &Delta::default()], &mut uncounted).map(drop);
        }
        let tuples = self.tuples(input, delta, if self.replayed() == [input] { &mut uncounted } else { round })?;
        for (row, tuple) in tuples.rows.iter().enumerate() {
            self.inputs[input].synopsis.add(
                Tuple(tuple),
                tuples.regions.get(row).cloned().flatten(),
                delta.counts[row],
            );
        }
        self.inputs[input].synopsis.sweep();
        Ok(())
    }

    fn can_fail(&self) -> bool {
        self.residual.as_ref().is_some_and(|residual| residual.can_fail)
            || self.inputs.iter().flat_map(|input| &input.ends).any(|end| matches!(end.role, Role::Location))
    }

    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    fn bytes(&self) -> usize {
        self.inputs.iter().map(|input| input.synopsis.bytes).sum()
    }
}
