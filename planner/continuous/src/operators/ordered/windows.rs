//! Window functions as a [`Sequence`].

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use smallvec::SmallVec;
use stardb_functions::aggregate::{self, AnyFold, GroupState, Types};
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Error, Result};

use super::{Layout, Out, Sequence};
use crate::spec::{Frame, FrameFunction, FrameUnits, WindowCall};

struct Call {
    spec: WindowCall,
    fold: Option<Arc<dyn AnyFold>>,
    returns: Type,
}

pub(super) struct Windows {
    calls: Vec<Call>,
    width: usize,
    /// The column with the event time.
    time: usize,
}

/// What one call remembers of the earlier rows.
#[derive(Default)]
pub(super) struct CallState {
    /// The rows or the groups of peers so far, or for a frame of some time the latest row's time.
    position: i64,
    /// The values that a later row may need, each with its position. The first `entered` are in the frame.
    values: VecDeque<(i64, Value<'static>)>,
    entered: usize,
    /// What the values point to.
    value_bytes: usize,
    folded: Option<Box<dyn GroupState>>,
}

#[derive(Serialize, Deserialize)]
struct SavedCall<'a> {
    position: i64,
    values: Vec<(i64, Value<'a>)>,
    entered: usize,
    /// Only for a frame that has no start. Any other is folded again from its values.
    folded: Option<ByteBuf>,
}

impl CallState {
    fn push(&mut self, value: &Value) {
        if self.values.capacity() == 0 {
            self.values.reserve_exact(2);
        }
        self.value_bytes += value.heap_bytes();
        self.values.push_back((self.position, value.clone().into_owned()));
    }

    fn remove(&mut self, position: usize) -> Value<'static> {
        let value = self.values.remove(position).map_or(Value::Null, |(_, value)| value);
        self.value_bytes -= value.heap_bytes();
        value
    }

    fn fold(&mut self, position: usize, times: i64) -> Result<()> {
        match (&mut self.folded, &self.values[position].1) {
            (None, _) | (_, Value::Null) => Ok(()),
            (Some(folded), value) => folded.update(value.clone(), times),
        }
    }

    /// Moves the frame to the present position, and gives the function's value over it.
    fn framed(&mut self, function: &FrameFunction, Frame { start, end, .. }: Frame) -> Result<Value<'static>> {
        while self.values.get(self.entered).is_some_and(|(position, _)| *position <= self.position.saturating_sub(end))
        {
            self.fold(self.entered, 1)?;
            // Nothing leaves a frame without a start, so it keeps at most the value that is its result.
            match (start, function) {
                (None, FrameFunction::Aggregate(_)) => _ = self.remove(0),
                (None, FrameFunction::First) if self.entered == 1 => _ = self.remove(1),
                (None, FrameFunction::Last) if self.entered == 1 => _ = self.remove(0),
                _ => self.entered += 1,
            }
        }
        let oldest = start.map_or(i64::MIN, |start| self.position.saturating_sub(start));
        while self.entered > 0 && self.values[0].0 < oldest {
            self.fold(0, -1)?;
            self.remove(0);
            self.entered -= 1;
        }
        Ok(match (&mut self.folded, function) {
            (Some(folded), _) => folded.finish()?,
            _ if self.entered == 0 => Value::Null,
            (_, FrameFunction::First) => self.values[0].1.clone(),
            _ => self.values[self.entered - 1].1.clone(),
        })
    }
}

impl Windows {
    pub fn new(calls: &[WindowCall], layout: &Layout) -> Result<Self> {
        let call = |(spec, returns): (&WindowCall, &Type)| {
            let fold = match spec {
                WindowCall::Framed { function: FrameFunction::Aggregate(function), column, frame } => {
                    let types = Types { input: layout.types[*column].clone(), output: returns.clone() };
                    let fold =
                        aggregate::of(function).and_then(|own| own.incremental_fold(&types, frame.start.is_none()));
                    Some(fold.ok_or_else(|| Error::internal("the aggregate has no incremental fold"))?)
                }
                _ => None,
            };
            Ok(Call { spec: spec.clone(), fold, returns: returns.clone() })
        };
        let calls = calls.iter().zip(&layout.types[layout.width..]).map(call).collect::<Result<_>>()?;
        Ok(Self { calls, width: layout.width, time: layout.order[0].0 })
    }

    /// A call's value for one of some peers. It is asked for each of them in turn.
    fn value(&self, call: &Call, state: &mut CallState, peers: &[Value], peer: usize) -> Result<Value<'static>> {
        let row = &peers[peer * self.width..][..self.width];
        Ok(match &call.spec {
            WindowCall::RowNumber | WindowCall::Rank { is_dense: false } => {
                state.position += 1;
                (state.position - if call.spec == WindowCall::RowNumber { 0 } else { peer as i64 }).into()
            }
            WindowCall::Rank { is_dense: true } => {
                state.position += i64::from(peer == 0);
                state.position.into()
            }
            WindowCall::Lag { column, rows } => {
                state.push(&row[*column]);
                if state.values.len() > *rows { state.remove(0) } else { Value::Null }
            }
            WindowCall::Framed { function, column, frame } => {
                if frame.units == FrameUnits::Rows {
                    state.position += 1;
                    state.push(&row[*column]);
                } else if peer == 0 {
                    state.position =
                        if frame.units == FrameUnits::Micros { row[self.time].int() } else { state.position + 1 };
                    peers.chunks(self.width).for_each(|row| state.push(&row[*column]));
                }
                state.framed(function, *frame)?.fit(&call.returns)?
            }
        })
    }
}

impl Sequence for Windows {
    type State = Box<[CallState]>;

    fn start(&self) -> Self::State {
        let start = |call: &Call| CallState { folded: call.fold.clone().map(AnyFold::start), ..CallState::default() };
        self.calls.iter().map(start).collect()
    }

    fn step(&self, states: &mut Self::State, peers: &[Value], out: Out) -> Result<()> {
        for peer in 0..peers.len() / self.width {
            let mut values = SmallVec::<[Value; 4]>::new();
            for (call, state) in self.calls.iter().zip(states.iter_mut()) {
                values.push(self.value(call, state, peers, peer)?);
            }
            out(peer, &values)?;
        }
        Ok(())
    }

    fn encode(&self, states: &Self::State) -> Result<Vec<u8>> {
        let mut saved = SmallVec::<[SavedCall; 2]>::new();
        for (call, state) in self.calls.iter().zip(states) {
            let frame = if let WindowCall::Framed { frame, .. } = call.spec { Some(frame) } else { None };
            // A frame of rows is the same wherever in its partition it is.
            let origin = frame.filter(|frame| frame.units != FrameUnits::Micros).map_or(0, |_| state.position);
            let folded = state.folded.as_ref().filter(|_| frame.is_some_and(|frame| frame.start.is_none()));
            saved.push(SavedCall {
                position: state.position - origin,
                values: state.values.iter().map(|(position, value)| (position - origin, value.clone())).collect(),
                entered: state.entered,
                folded: folded.map(|folded| folded.encode().map(ByteBuf::from)).transpose()?,
            });
        }
        Ok(bincode::serialize(&saved[..])?)
    }

    fn decode(&self, encoded: &[u8]) -> Result<Self::State> {
        let mut states = self.start();
        for (state, saved) in states.iter_mut().zip(bincode::deserialize::<Vec<SavedCall>>(encoded)?) {
            for (position, value) in saved.values {
                state.position = position;
                state.push(&value);
            }
            state.position = saved.position;
            state.entered = saved.entered;
            (0..saved.entered).try_for_each(|position| state.fold(position, 1))?;
            if let Some((folded, encoded)) = state.folded.as_mut().zip(saved.folded) {
                folded.merge(&encoded)?;
            }
        }
        Ok(states)
    }

    fn heap_bytes(states: &Self::State) -> usize {
        let of_call = |state: &CallState| {
            let folded = state.folded.as_ref().map_or(0, |folded| folded.bytes());
            size_of::<CallState>() + state.values.capacity() * size_of::<(i64, Value)>() + state.value_bytes + folded
        };
        states.iter().map(of_call).sum()
    }
}
