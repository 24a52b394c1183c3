//! The parts of a query's condition by which it is indexed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use stardb_functions::scalar::space;
use stardb_query::execution::expression::number_of;
use stardb_query::scan::comparisons::{allowed_values, with_constant};
use stardb_storage::rank::{has_ranks, ranks};
use stardb_storage::space::{Region, WGS84};
use stardb_storage::{ShapeType, Type, canonical_values};
use stardb_types::Result;
use stardb_types::value::{ColumnBuilder, Value, type_of};

use crate::delta::RowCodec;
use crate::operators::is_widened_column;

/// A route has at most this many keys. Further lists of values are left to the rest of the condition.
const MAX_KEYS: usize = 4096;

/// What is read of a row to find the routes of one form.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Probe {
    /// The operands whose values make up the key, and their types.
    pub keys: Vec<(Expr, Type)>,
    pub measured: Option<Measured>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Measured {
    /// The position of a column of shapes.
    Location(usize),
    Rank(Expr),
}

/// Where the measured operand must be.
#[derive(Clone)]
pub(super) enum Extent {
    Region(Arc<Region>),
    /// All ranks, if nothing is measured.
    Ranks(RangeInclusive<i64>),
}

/// The rows that have one of some keys and are within an extent.
#[derive(Clone)]
pub(crate) struct Route {
    pub(super) probe: Probe,
    pub(super) keys: Vec<Box<[u8]>>,
    pub(super) extent: Extent,
}

/// The type of a constant, if it is one whose values an index can order or hash.
pub(crate) fn plain_type(constant: &ScalarValue) -> Option<Type> {
    let data_type = type_of(&constant.data_type()).ok().filter(|own| own.arrow() == constant.data_type())?;
    (!constant.is_null() && (has_ranks(&data_type) || data_type.is_text() || data_type == Type::Uuid))
        .then_some(data_type)
}

fn array_of<'a>(data_type: &Type, constants: impl Iterator<Item = &'a ScalarValue>) -> Result<ArrayRef> {
    ColumnBuilder::collect(data_type, constants.map(Value::of_scalar))
}

fn region_of(condition: &Expr) -> Option<(usize, Arc<Region>)> {
    let (location, shape, predicate) = space::predicate(condition, |first, _| first.any_column_refs())?;
    let Ok(Value::Bytes(shape)) = Value::of_scalar(shape.as_literal()?) else { return None };
    let region = space::prepared(&shape, predicate).ok().filter(|region| region.check_srid(WGS84).is_ok())?;
    Some((number_of(location)?, region))
}

/// An operand, and a range that has its rank wherever a comparison holds.
fn range_of(condition: &Expr) -> Option<(&Expr, RangeInclusive<i64>)> {
    let (operand, operator, constant) = with_constant(condition).filter(|(operand, ..)| is_widened_column(operand))?;
    let array = canonical_values(&array_of(&plain_type(constant)?, [constant].into_iter()).ok()?);
    let rank = *ranks(&array)?.first()?;
    match operator {
        Operator::Gt | Operator::GtEq => Some((operand, rank..=i64::MAX)),
        Operator::Lt | Operator::LtEq => Some((operand, i64::MIN..=rank)),
        _ => None,
    }
}

impl Route {
    /// The route for some conditions that are joined by AND, if any can be indexed, and those that it does not settle.
    pub fn of<'a>(conditions: &[&'a Expr]) -> Result<Option<(Self, Vec<&'a Expr>)>> {
        let mut probe = Probe::default();
        let mut keys = vec![Vec::new()];
        let mut extent = Extent::Ranks(i64::MIN..=i64::MAX);
        let mut rest = Vec::new();
        for condition in conditions {
            if let Some((operand, values)) = allowed_values(condition)
                && is_widened_column(operand)
                && let Some(data_type) = values.first().and_then(|first| plain_type(first))
                && values.iter().all(|value| value.data_type() == values[0].data_type())
                && keys.len() * values.len() <= MAX_KEYS
            {
                probe.keys.push((operand.clone(), data_type));
                keys = keys
                    .iter()
                    .flat_map(|key| values.iter().map(move |value| [&key[..], &[*value]].concat()))
                    .collect();
            } else if let Some((column, region)) = region_of(condition).filter(|_| probe.measured.is_none()) {
                probe.measured = Some(Measured::Location(column));
                extent = Extent::Region(region);
            } else {
                rest.push(*condition);
            }
        }
        for (operand, range) in rest.iter().filter_map(|condition| range_of(condition)) {
            let measured = Measured::Rank(operand.clone());
            if *probe.measured.get_or_insert_with(|| measured.clone()) == measured
                && let Extent::Ranks(known) = &mut extent
            {
                *known = *known.start().max(range.start())..=*known.end().min(range.end());
            }
        }
        if probe == Probe::default() {
            return Ok(None);
        }
        let keys = probe.encode(&keys)?;
        Ok(Some((Self { probe, keys, extent }, rest)))
    }

    pub fn has_keys(&self) -> bool {
        !self.probe.keys.is_empty()
    }

    /// Whether its region cannot be tested on some value that a column of the input may hold.
    pub fn can_fail(&self, input: &[Type]) -> bool {
        let Some(Measured::Location(column)) = self.probe.measured else { return false };
        !matches!(
            input[column],
            Type::Geometry(Some(ShapeType::POINT), Some(WGS84)) | Type::Geography(Some(ShapeType::POINT))
        )
    }
}

impl Probe {
    pub fn codec(&self) -> Result<RowCodec> {
        RowCodec::new(&Vec::from_iter(self.keys.iter().map(|(_, data_type)| data_type.clone())))
    }

    /// The distinct keys for some lists of constants.
    fn encode(&self, keys: &[Vec<&ScalarValue>]) -> Result<Vec<Box<[u8]>>> {
        let column = |(position, (_, data_type)): (usize, &(Expr, Type))| {
            array_of(data_type, keys.iter().map(|key| key[position]))
        };
        let encoded =
            self.codec()?.encode_keys(&self.keys.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?)?;
        let mut keys: Vec<Box<[u8]>> = (0..keys.len()).map(|key| encoded.get(key).into()).collect();
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }
}
