//! `corr`, `covar_*` and `regr_*`, of a record of two doubles: the dependent variable, and the independent one.

use std::sync::Arc;

use stardb_storage::Type;
use stardb_storage::aggregate::{Covariance, Measure, Mergeable, PartialState};
use stardb_types::Result;
use stardb_types::value::Value;

use super::fold::{AnyFold, Fold};
use super::function::{Aggregate, StoredColumn, Types, unexpected};

/// It has the function's name.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Regression(pub String);

impl Regression {
    fn of(&self, state: &Covariance) -> Value<'static> {
        let Covariance { count, means: [mean_y, mean_x], squares: [yy, xx], products: xy } = *state;
        let result = match self.0.as_str() {
            "regr_count" => return Value::Int(count as i64),
            _ if count == 0 => None,
            "regr_avgx" => Some(mean_x),
            "regr_avgy" => Some(mean_y),
            "regr_sxx" => Some(xx),
            "regr_syy" => Some(yy),
            "regr_sxy" => Some(xy),
            "covar_pop" => Some(xy / count as f64),
            "covar_samp" => (count > 1).then(|| xy / (count - 1) as f64),
            _ if xx == 0.0 => None,
            "regr_slope" => Some(xy / xx),
            "regr_intercept" => Some(mean_y - mean_x * xy / xx),
            "regr_r2" => Some(if yy == 0.0 { 1.0 } else { xy * xy / (xx * yy) }),
            _ => (yy != 0.0).then(|| xy / (xx * yy).sqrt()),
        };
        result.map(|result| if result.is_nan() { f64::NAN } else { result }).into()
    }
}

impl Aggregate for Regression {
    fn name(&self) -> &str {
        &self.0
    }

    fn result_type(&self, _: &Type) -> Result<Type> {
        Ok(if self.0 == "regr_count" { Type::Int8 } else { Type::Float8 })
    }

    fn fold(&self, _: &Types) -> Arc<dyn AnyFold> {
        Arc::new(self.clone())
    }

    fn empty_result(&self) -> Value<'static> {
        self.of(&Covariance::default())
    }

    fn measure(&self, column: &StoredColumn) -> Option<Measure> {
        Some(Measure::Covariance(column.position))
    }

    fn finish_measure(&self, _: Measure, state: &PartialState, _: &Types) -> Result<Value<'static>> {
        let PartialState::Covariance(state) = state else { return Err(unexpected(state)) };
        Ok(self.of(state))
    }
}

impl Fold for Regression {
    type State = Covariance;

    fn empty(&self) -> Covariance {
        Covariance::default()
    }

    fn update(&self, state: &mut Covariance, pair: Value, times: i64) -> Result<()> {
        if let [Value::Float(y), Value::Float(x)] = pair.elements() {
            state.merge(&Covariance { count: times as u64, ..Covariance::of([*y, *x]) });
        }
        Ok(())
    }

    fn merge(&self, state: &mut Covariance, other: Covariance) -> Result<()> {
        state.merge(&other);
        Ok(())
    }

    fn finish(&self, state: &mut Covariance) -> Result<Value<'static>> {
        Ok(self.of(state))
    }
}
