//! Every aggregate in the registry: all ways to a result must agree with folding the rows one by one.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, Schema};
use datafusion::logical_expr::AggregateUDF;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::col;
use rand::prelude::*;
use stardb_storage::Type;
use stardb_storage::text::StopWords;
use stardb_types::value::{ColumnBuilder, Locale, Value};

use super::percentile::ApproxPercentile;
use super::topk::{Form, TopK};
use super::{AGGREGATES, Aggregate, AnyFold, Conversion, Types, of, udf};

fn random_column(random: &mut StdRng, data_type: &Type, rows: usize) -> ArrayRef {
    let values = (0..rows).map(|_| {
        let number = random.random_range(-40..40);
        let text = match data_type {
            _ if random.random_bool(0.2) => return Ok(Value::Null),
            Type::Text => format!("word{} word{}", number % 7, number % 3),
            Type::Bool => (number > 0).to_string(),
            Type::Interval => format!("{number} minutes"),
            _ if data_type.is_integer() => number.to_string(),
            _ => (f64::from(number) / 4.0).to_string(),
        };
        Value::parse(&text, data_type, &Locale::default()).map(Value::into_owned)
    });
    ColumnBuilder::collect(data_type, values).unwrap()
}

fn folded(fold: &Arc<dyn AnyFold>, changes: &[(&ArrayRef, i64)]) -> Box<dyn super::GroupState> {
    let mut state = fold.clone().start();
    for (column, times) in changes {
        let column = fold.prepared(column).unwrap();
        for value in (0..column.len()).map(|row| Value::at(&column, row)).filter(|value| !value.is_null()) {
            state.update(value, *times).unwrap();
        }
    }
    state
}

/// Two partial aggregates and a final one, as in a parallel plan.
fn in_datafusion(function: Arc<AggregateUDF>, halves: [&ArrayRef; 2]) -> Value<'static> {
    let schema = Arc::new(Schema::new(vec![Field::new("x", halves[0].data_type().clone(), true)]));
    let builder = AggregateExprBuilder::new(function, vec![col("x", &schema).unwrap()]);
    let function = builder.schema(schema).alias("result").build().unwrap();
    let mut whole = function.create_accumulator().unwrap();
    for half in halves {
        let mut partial = function.create_accumulator().unwrap();
        partial.update_batch(std::slice::from_ref(half)).unwrap();
        let state: Vec<_> = partial.state().unwrap().iter().map(|part| part.to_array().unwrap()).collect();
        whole.merge_batch(&state).unwrap();
    }
    Value::of_scalar(&whole.evaluate().unwrap()).unwrap()
}

fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Float(a), Value::Float(b)) => (a - b).abs() <= 1e-9 * a.abs().max(1.0),
        _ => a == b,
    }
}

#[test]
fn merging_retracting_and_datafusion_agree_with_a_plain_fold() {
    let top_k = |form| TopK { name: "topk".to_owned(), k: 3, form, stop_words: StopWords::english() };
    let with_constants: [Arc<dyn Aggregate>; 3] =
        [Arc::new(top_k(Form::Counts)), Arc::new(top_k(Form::Approximate)), Arc::new(ApproxPercentile::new(0.3))];
    let mut random = StdRng::seed_from_u64(1);
    for aggregate in AGGREGATES.iter().chain(&with_constants) {
        let mut checked = 0;
        for given in [Type::Int4, Type::Float8, Type::Numeric(Some((10, 2))), Type::Interval, Type::Text, Type::Bool] {
            let Ok(output) = aggregate.result_type(&given) else { continue };

            let input = match aggregate.conversion(Some(&given)).unwrap() {
                Conversion::Cast(input, _) => input,
                _ => given.clone(),
            };
            let types = Types { input, output };
            for rows in [0, 1, 2, 50] {
                let [first, second, passing] =
                    [rows, rows / 2, 20].map(|rows| random_column(&mut random, &types.input, rows));
                let both = [(&first, 1), (&second, 1)];
                let finish =
                    |mut state: Box<dyn super::GroupState>| state.finish().unwrap().fit(&types.output).unwrap();
                let expected = finish(folded(&aggregate.fold(&types), &both));
                let check = |way: &str, found: Value| {
                    assert!(is_same(&found, &expected), "{aggregate:?} of {given}, {way}: {found:?} for {expected:?}");
                };
                if rows == 0 {
                    check("empty", aggregate.empty_result());
                }
                let growing = aggregate.incremental_fold(&types, true);
                let retracting = aggregate.incremental_fold(&types, false);
                for fold in [Some(aggregate.fold(&types)), growing, retracting.clone()].iter().flatten() {
                    let mut merged = folded(fold, &both[..1]);
                    merged.merge(&folded(fold, &both[1..]).encode().unwrap()).unwrap();
                    check("merged", finish(merged));
                }
                if let Some(fold) = &retracting {
                    check("retracted", finish(folded(fold, &[(&passing, 3), both[0], (&passing, -3), both[1]])));
                }
                let function = aggregate.vectorized(&given).unwrap_or_else(|| udf(aggregate.clone()));
                assert_eq!(of(&function).unwrap().result_type(&given).unwrap(), types.output);
                check("in DataFusion", in_datafusion(function, [&first, &second]));
                checked += 1;
            }
        }
        assert!(checked > 0, "{aggregate:?} takes none of the types");
    }
}
