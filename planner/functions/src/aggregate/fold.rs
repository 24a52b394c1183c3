//! How an aggregate gets from values to a result: update, merge, finish, and perhaps retract.

use std::sync::Arc;

use arrow::array::ArrayRef;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stardb_storage::Tolerance;
use stardb_types::Result;
use stardb_types::value::Value;

use crate::accuracy::Method;

/// One aggregate on one type. The fold has the constants, and each group has a state.
pub trait Fold: Send + Sync + 'static {
    type State: Serialize + DeserializeOwned + Send + Sync;

    /// Whether [`Self::update`] can retract values, leaving exactly the state that it would have without them.
    const RETRACTS: bool = false;

    fn empty(&self) -> Self::State;

    /// Adds a value that is not NULL, some number of times. A negative number retracts it.
    fn update(&self, state: &mut Self::State, value: Value, times: i64) -> Result<()>;

    /// Adds the state of other rows.
    fn merge(&self, state: &mut Self::State, other: Self::State) -> Result<()>;

    /// The result so far. More updates may follow.
    fn finish(&self, state: &mut Self::State) -> Result<Value<'static>>;

    /// The memory that a state points to, which counts against the query's limit.
    fn heap_bytes(&self, _state: &Self::State) -> usize {
        0
    }

    /// Transforms a whole column where that is quicker than row by row. [`Self::update`] gets the transformed values.
    fn prepare(&self, column: &ArrayRef) -> Result<ArrayRef> {
        Ok(column.clone())
    }

    /// Called after each column that DataFusion has added.
    fn end_batch(&self, _state: &mut Self::State) {}

    /// Turns a large state into a sketch, for a continuous query that is short of memory.
    fn shrink(&self, _state: &mut Self::State, _tolerance: &Tolerance) {}

    /// The relative error that [`Self::shrink`] has brought in.
    fn error(&self, _state: &Self::State, _confidence: f64) -> Option<(Method, f64)> {
        None
    }
}

/// A [`Fold`] of any type.
pub trait AnyFold: Send + Sync {
    fn retracts(&self) -> bool;

    fn prepared(&self, column: &ArrayRef) -> Result<ArrayRef>;

    /// The state of a group that has no rows yet.
    fn start(self: Arc<Self>) -> Box<dyn GroupState>;
}

/// One group's state together with its [`Fold`]. The methods are documented on that trait.
pub trait GroupState: Send + Sync {
    fn update(&mut self, value: Value, times: i64) -> Result<()>;

    /// Adds each value of a column that has not been prepared.
    fn update_batch(&mut self, column: &ArrayRef) -> Result<()>;

    fn encode(&self) -> Result<Vec<u8>>;

    /// Adds an [encoded](Self::encode) state of the same fold.
    fn merge(&mut self, encoded: &[u8]) -> Result<()>;

    fn finish(&mut self) -> Result<Value<'static>>;

    fn bytes(&self) -> usize;

    fn shrink(&mut self, tolerance: &Tolerance);

    fn error(&self, confidence: f64) -> Option<(Method, f64)>;
}

impl<F: Fold> AnyFold for F {
    fn retracts(&self) -> bool {
        F::RETRACTS
    }

    fn prepared(&self, column: &ArrayRef) -> Result<ArrayRef> {
        self.prepare(column)
    }

    fn start(self: Arc<Self>) -> Box<dyn GroupState> {
        Box::new(Folding { state: self.empty(), fold: self })
    }
}

struct Folding<F: Fold> {
    fold: Arc<F>,
    state: F::State,
}

impl<F: Fold> GroupState for Folding<F> {
    fn update(&mut self, value: Value, times: i64) -> Result<()> {
        self.fold.update(&mut self.state, value, times)
    }

    fn update_batch(&mut self, column: &ArrayRef) -> Result<()> {
        let column = self.fold.prepare(column)?;
        for value in (0..column.len()).map(|row| Value::at(&column, row)).filter(|value| !value.is_null()) {
            self.fold.update(&mut self.state, value, 1)?;
        }
        self.fold.end_batch(&mut self.state);
        Ok(())
    }

    fn encode(&self) -> Result<Vec<u8>> {
        Ok(bincode::serialize(&self.state)?)
    }

    fn merge(&mut self, encoded: &[u8]) -> Result<()> {
        self.fold.merge(&mut self.state, bincode::deserialize(encoded)?)
    }

    fn finish(&mut self) -> Result<Value<'static>> {
        self.fold.finish(&mut self.state)
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.fold.heap_bytes(&self.state)
    }

    fn shrink(&mut self, tolerance: &Tolerance) {
        self.fold.shrink(&mut self.state, tolerance);
    }

    fn error(&self, confidence: f64) -> Option<(Method, f64)> {
        self.fold.error(&self.state, confidence)
    }
}
