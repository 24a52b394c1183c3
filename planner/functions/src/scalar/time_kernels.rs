//! Kernels for arithmetic on times. They leave calendars, infinities and errors to the functions' bodies.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, IntervalMonthDayNanoArray, TimestampMicrosecondArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, IntervalMonthDayNanoType};
use datafusion::logical_expr::ColumnarValue;
use stardb_storage::Type;
use stardb_types::Result;
use stardb_types::value::datetime::{RANGE, is_finite};
use stardb_types::value::{Decimal, Interval, Zone};

use super::kernels::{constant, integers};
use crate::EvalContext;

type Outcome = Result<Option<ArrayRef>>;

/// A time plus a constant interval, times a sign.
pub(super) fn shifted(sign: i64) -> impl Fn(&[ColumnarValue], usize, &Type, &EvalContext) -> Outcome {
    move |columns, rows, returns, context| {
        let Some(interval) = constant(&columns[1]).map(|interval| interval.interval()) else { return Ok(None) };
        let has_equal_days = *returns == Type::Timestamp || context.locale().zone == Zone::default();
        let is_plain = interval.months == 0 && (interval.days == 0 || has_equal_days && interval.micros == 0);
        let span = i64::try_from(interval.span() * i128::from(sign)).ok();
        let span = span.filter(|_| is_plain && columns[0].data_type() != DataType::Date32);
        let Some((span, (mut times, nulls))) = span.zip(integers(&columns[0], rows)) else { return Ok(None) };
        let mut are_in_range = true;
        for time in &mut times {
            let moved = time.saturating_add(span);
            are_in_range &= RANGE.contains(time) & RANGE.contains(&moved);
            *time = moved;
        }
        let times = TimestampMicrosecondArray::new(times.into(), nulls).with_data_type(returns.arrow());
        Ok(are_in_range.then(|| Arc::new(times) as ArrayRef))
    }
}

/// The interval from the second time to the first.
pub(super) fn elapsed(columns: &[ColumnarValue], rows: usize) -> Outcome {
    let Some(((ends, end_nulls), (starts, start_nulls))) = integers(&columns[0], rows).zip(integers(&columns[1], rows))
    else {
        return Ok(None);
    };
    let mut intervals = Vec::with_capacity(rows);
    for (end, start) in ends.into_iter().zip(starts) {
        match end.checked_sub(start).filter(|_| is_finite(end) && is_finite(start)) {
            Some(micros) => intervals.push(Interval::of_elapsed(micros).try_into()?),
            None => return Ok(None),
        }
    }
    let nulls = NullBuffer::union(end_nulls.as_ref(), start_nulls.as_ref());
    Ok(Some(Arc::new(IntervalMonthDayNanoArray::new(intervals.into(), nulls))))
}

/// The microseconds of intervals of less than a year, or of finite times since 1970, as numbers of some scale.
fn micros(column: &ColumnarValue, rows: usize, scale: u32, returns: &Type) -> Option<ArrayRef> {
    let array = column.to_array(rows).ok()?;
    if let Some(intervals) = array.as_primitive_opt::<IntervalMonthDayNanoType>() {
        let intervals = intervals.values().iter().map(|interval| Interval::from(*interval));
        let spans =
            intervals.map(|interval| (interval.months / 12 == 0).then(|| Decimal { digits: interval.span(), scale }));
        return Decimal::column(spans, array.nulls().cloned(), returns);
    }
    let (times, nulls) = integers(column, rows).filter(|_| matches!(array.data_type(), DataType::Timestamp(..)))?;
    let times = times.into_iter().map(|time| is_finite(time).then(|| Decimal { digits: time.into(), scale }));
    Decimal::column(times, nulls, returns)
}

pub(super) fn span(columns: &[ColumnarValue], rows: usize, returns: &Type, _: &EvalContext) -> Outcome {
    Ok(micros(&columns[0], rows, 0, returns))
}

/// `extract` and `date_part` of the epoch.
pub(super) fn epoch(columns: &[ColumnarValue], rows: usize, returns: &Type, _: &EvalContext) -> Outcome {
    let is_epoch = constant(&columns[0]).is_some_and(|field| field.text() == "epoch");
    Ok(is_epoch.then(|| micros(&columns[1], rows, 6, returns)).flatten())
}
