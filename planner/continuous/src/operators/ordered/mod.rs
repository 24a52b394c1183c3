//! Window functions and `crossings`, which follow each partition's rows in the order of their event times.
//!
//! Each is a [`Sequence`]: a state that takes one group of peers after another. Where rows come in that order and never
//! leave, the [`streaming`] operator keeps just the states. Otherwise the [`stored`] one keeps the rows too, and runs the
//! sequence again over those that a change may affect.

mod stored;
mod streaming;
mod windows;

use std::cmp::Ordering;

use arrow::array::AsArray;
use arrow::compute::SortOptions;
use stardb_functions::scalar::order::compare;
use stardb_query::scan::crossings::{CrossingRule, Visits};
use stardb_storage::Type;
use stardb_types::Result;
use stardb_types::value::Value;

use self::stored::Stored;
use self::streaming::Streaming;
pub(crate) use self::streaming::without_keys;
use self::windows::Windows;
use super::Operator;
use crate::delta::{Delta, Encoded, RowCodec};
use crate::spec::{Ordered, RowFunction};

/// Takes the position of one of the peers, and the values that its row gets in the result.
type Out<'a> = &'a mut dyn FnMut(usize, &[Value]) -> Result<()>;

trait Sequence: Send + Sync + 'static {
    type State: Send + Sync;

    fn start(&self) -> Self::State;

    /// Takes the next group of peers, whose values come one whole row after another.
    fn step(&self, state: &mut Self::State, peers: &[Value], out: Out) -> Result<()>;

    /// A test of whether one of some rows is sure to give nothing and to leave a state as it is.
    fn shortcut(&self, _rows: &Delta) -> Result<impl Fn(&Self::State, usize) -> bool> {
        Ok(|_: &Self::State, _| false)
    }

    /// States with equal bytes go on in the same way.
    fn encode(&self, state: &Self::State) -> Result<Vec<u8>>;

    fn decode(&self, encoded: &[u8]) -> Result<Self::State>;

    fn heap_bytes(state: &Self::State) -> usize;
}

impl Sequence for CrossingRule {
    type State = Visits;

    fn start(&self) -> Visits {
        Visits::default()
    }

    /// A position has no peer, since its arrival is part of its order.
    fn step(&self, visits: &mut Visits, position: &[Value], out: Out) -> Result<()> {
        match position {
            [_, Value::Int(time), Value::Bytes(place), ..] => {
                CrossingRule::step(self, visits, *time, place, &mut |crossing| out(0, &crossing))
            }
            _ => Ok(()),
        }
    }

    fn shortcut(&self, positions: &Delta) -> Result<impl Fn(&Visits, usize) -> bool> {
        let places = self.locate(positions.columns[2].as_binary())?;
        Ok(move |visits: &Visits, row: usize| self.stays(visits, places[row]))
    }

    fn encode(&self, visits: &Visits) -> Result<Vec<u8>> {
        Ok(bincode::serialize(visits)?)
    }

    fn decode(&self, encoded: &[u8]) -> Result<Visits> {
        Ok(bincode::deserialize(encoded)?)
    }

    fn heap_bytes(visits: &Visits) -> usize {
        visits.heap_bytes()
    }
}

/// The columns of an operator's input and of its result, and how its rows are partitioned and ordered.
struct Layout {
    partition: Vec<usize>,
    key_codec: RowCodec,
    order: Vec<(usize, SortOptions)>,
    /// How many of the result's columns are the input's.
    width: usize,
    types: Vec<Type>,
}

impl Layout {
    fn keys_of(&self, rows: &Delta) -> Result<Encoded> {
        self.key_codec.encode_keys(&rows.pick(&self.partition))
    }

    /// Peers are equal in this order.
    fn order(&self, one: &[Value], other: &[Value]) -> Ordering {
        let by_key = |(column, options): &(usize, SortOptions)| {
            let (one, other) = (&one[*column], &other[*column]);
            let is_reversed = if one.is_null() || other.is_null() { options.nulls_first } else { options.descending };
            if is_reversed { compare(other, one) } else { compare(one, other) }
        };
        self.order.iter().map(by_key).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Orders peers by their values, so that the result does not depend on which came first.
    fn total_order(&self, one: &[Value], other: &[Value]) -> Ordering {
        let by_values = || one.iter().zip(other).map(|(one, other)| compare(one, other)).find(|order| order.is_ne());
        self.order(one, other).then_with(|| by_values().unwrap_or(Ordering::Equal))
    }

    /// Splits some sorted rows, whose values come one row after another, into their groups of peers.
    fn peer_groups<'a, 'v>(&self, mut rows: &'a [Value<'v>]) -> impl Iterator<Item = &'a [Value<'v>]> {
        std::iter::from_fn(move || {
            let first = rows.get(..self.width)?;
            let peers = rows.chunks(self.width).take_while(|row| self.order(first, row).is_eq()).count();
            rows.split_off(..peers * self.width)
        })
    }
}

pub(super) fn build(spec: &Ordered, input: &[Type], output: &[Type]) -> Result<Box<dyn Operator>> {
    fn operator(sequence: impl Sequence, layout: Layout, spec: &Ordered) -> Box<dyn Operator> {
        match spec.is_streaming {
            true => Box::new(Streaming::new(sequence, layout, matches!(spec.function, RowFunction::Crossings(_)))),
            false => Box::new(Stored::new(sequence, layout)),
        }
    }
    let layout = Layout {
        partition: spec.partition.clone(),
        key_codec: RowCodec::new(&Vec::from_iter(spec.partition.iter().map(|column| input[*column].clone())))?,
        order: spec.order.clone(),
        width: input.len(),
        types: output.to_vec(),
    };
    Ok(match &spec.function {
        RowFunction::Windows(calls) => operator(Windows::new(calls, &layout)?, layout, spec),
        RowFunction::Crossings(rule) => operator(rule.clone(), layout, spec),
    })
}
