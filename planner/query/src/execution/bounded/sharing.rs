//! Passes variable-width values through joins and unnests as Arrow views (`Utf8View`, `BinaryView`), so that the rows
//! which repeat a value share its bytes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use arrow::row::{RowConverter, SortField};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, DataFusionError, ExprSchema, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, Join, LogicalPlan, Projection, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Unnest, Volatility,
};
use stardb_types::{Result, width};

use super::piecewise;
use crate::Runtime;
use crate::scan::LeafSource;

/// A batch of values that are smaller than this is small however often it repeats them.
const NARROW_BYTES: usize = 1024;

/// Converts values to or from views.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Conversion {
    name: &'static str,
    to: DataType,
    signature: Signature,
}

fn is_copied_when_repeated(data_type: &DataType) -> bool {
    width::is_variable(data_type) && !width::is_view(data_type)
}

fn convert(expr: Expr, name: &'static str, to: DataType) -> Expr {
    let signature = Signature::any(1, Volatility::Immutable);
    ScalarUDF::new_from_impl(Conversion { name, to, signature }).call(vec![expr])
}

fn as_view(expr: Expr, data_type: &DataType) -> Expr {
    let is_text = matches!(data_type, DataType::Utf8 | DataType::LargeUtf8);
    convert(expr, "view", if is_text { DataType::Utf8View } else { DataType::BinaryView })
}

fn from_view(expr: Expr, data_type: &DataType) -> Expr {
    convert(expr, "value", data_type.clone())
}

impl Conversion {
    /// Arrow has no view type for lists or structs, so such values are encoded in Arrow's row format first.
    fn apply(&self, array: &ArrayRef) -> Result<ArrayRef> {
        let converter = |data_type: &DataType| RowConverter::new(vec![SortField::new(data_type.clone())]);
        if array.data_type().is_nested() {
            let rows = converter(array.data_type())?.convert_columns(std::slice::from_ref(array))?;
            let values = rows.iter().enumerate().map(|(row, bytes)| array.is_valid(row).then_some(bytes));
            return Ok(Arc::new(BinaryViewArray::from_iter(values)));
        }
        if self.to.is_nested() {
            let converter = converter(&self.to)?;
            let null = converter.convert_columns(&[arrow::array::new_null_array(&self.to, 1)])?;
            let parser = converter.parser();
            let rows =
                array.as_binary_view().iter().map(|bytes| bytes.map_or(null.row(0), |bytes| parser.parse(bytes)));
            return Ok(converter.convert_rows(rows)?.remove(0));
        }
        Ok(cast(array, &self.to)?)
    }
}

impl ScalarUDFImpl for Conversion {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.to.clone())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        Ok(match &input.args[0] {
            ColumnarValue::Array(array) => self.apply(array)?.into(),
            ColumnarValue::Scalar(value) => ScalarValue::try_from_array(&self.apply(&value.to_array()?)?, 0)?.into(),
        })
    }
}

/// A plan's rows, with the columns that `convert` gives an expression for replaced under their own names.
fn converted(plan: Arc<LogicalPlan>, convert: impl Fn(usize, &Column) -> Option<Expr>) -> Result<Arc<LogicalPlan>> {
    let columns = plan.schema().columns();
    let converted: Vec<_> = columns.iter().enumerate().map(|(position, column)| convert(position, column)).collect();
    if converted.iter().all(Option::is_none) {
        return Ok(plan);
    }
    let list = columns.into_iter().zip(converted).map(|(column, expr)| match expr {
        Some(expr) => expr.alias_qualified(column.relation, column.name),
        None => Expr::Column(column),
    });
    Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(list.collect(), plan)?)))
}

fn with_views(plan: &Arc<LogicalPlan>, except: &[Column]) -> Result<Arc<LogicalPlan>> {
    converted(plan.clone(), |position, column| {
        let data_type = plan.schema().field(position).data_type();
        (is_copied_when_repeated(data_type) && !except.contains(column))
            .then(|| as_view(column.clone().into(), data_type))
    })
}

/// Gives a plan the types that it had before its inputs became views.
fn with_values(plan: LogicalPlan, before: &DFSchema) -> Result<LogicalPlan> {
    let schema = plan.schema().clone();
    let restored = converted(Arc::new(plan), |position, column| {
        let data_type = before.field(position).data_type();
        (schema.field(position).data_type() != data_type).then(|| from_view(column.clone().into(), data_type))
    });
    restored.map(Arc::unwrap_or_clone)
}

/// Rewrites an expression over the columns of `before` to read the same columns after they have become views.
fn over_views(expr: Expr, before: &DFSchema) -> Result<Expr> {
    let restore = |part: Expr| match &part {
        Expr::Column(_)
            if let data_type = part.get_type(before)?
                && is_copied_when_repeated(&data_type) =>
        {
            Ok(Transformed::yes(from_view(part, &data_type)))
        }
        _ => Ok(Transformed::no(part)),
    };
    Ok(expr.transform_up(restore)?.data)
}

fn join_of_views(join: Join, runtime: &Runtime) -> Result<LogicalPlan> {
    let left = with_views(&join.left, &[])?;
    let right = with_views(&join.right, &[])?;
    // Keys become views too, because comparing them copies each key once for each of its pairs.
    let key = |key: &Expr, side: &LogicalPlan| -> Result<Expr> {
        let data_type = key.get_type(side.schema())?;
        Ok(match key {
            Expr::Column(_) => key.clone(),
            _ if is_copied_when_repeated(&data_type) => as_view(over_views(key.clone(), side.schema())?, &data_type),
            _ => over_views(key.clone(), side.schema())?,
        })
    };
    let on = join.on.iter().map(|(first, second)| Ok((key(first, &join.left)?, key(second, &join.right)?)));
    let on = on.collect::<Result<_>>()?;
    let filter = join.filter.clone().map(|filter| {
        let before = join.left.schema().join(join.right.schema())?;
        let varies =
            |column: &Column| before.field_from_column(column).is_ok_and(|field| width::is_variable(field.data_type()));
        match filter.column_refs().into_iter().any(varies) {
            true => {
                piecewise::of_condition(over_views(filter, &before)?, &left.schema().join(right.schema())?, runtime)
            }
            false => Ok(filter),
        }
    });
    let filter = filter.transpose()?;
    let before = join.schema.clone();
    with_values(LogicalPlan::Join(Join { left, right, on, filter, ..join }).recompute_schema()?, &before)
}

fn has_computed_key(join: &Join) -> bool {
    let is_computed = |key: &Expr, side: &LogicalPlan| {
        !matches!(key, Expr::Column(_)) && key.get_type(side.schema()).is_ok_and(|given| width::is_variable(&given))
    };
    join.on.iter().any(|(left, right)| is_computed(left, &join.left) || is_computed(right, &join.right))
}

/// Whether any value that a plan gives may be large. Only a table's values can be measured before the plan runs.
fn may_be_wide(plan: &LogicalPlan) -> bool {
    let is_passed_on = |(expr, field): (&Expr, &FieldRef)| {
        let expr = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
        matches!(expr, Expr::Column(_)) || !width::is_variable(field.data_type())
    };
    match plan {
        _ if !plan.schema().fields().iter().any(|field| width::is_variable(field.data_type())) => false,
        LogicalPlan::TableScan(scan) => LeafSource::of(scan)
            .and_then(LeafSource::all_batches)
            .is_none_or(|batches| batches.iter().any(|batch| width::has_wide_value(batch, NARROW_BYTES))),
        LogicalPlan::Projection(list) if !list.expr.iter().zip(list.schema.fields()).all(is_passed_on) => true,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Join(_) => {
            plan.inputs().into_iter().any(may_be_wide)
        }
        _ => true,
    }
}

pub(crate) fn share_across_joins(plan: LogicalPlan, runtime: &Runtime) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| {
        Ok(match node {
            LogicalPlan::Join(join)
                if [&join.left, &join.right].iter().any(|side| may_be_wide(side)) || has_computed_key(&join) =>
            {
                Transformed::yes(join_of_views(join, runtime)?)
            }
            LogicalPlan::Unnest(Unnest { input, exec_columns, options, schema, .. }) => {
                let unnest = Unnest::try_new(with_views(&input, &exec_columns)?, exec_columns, options)?;
                Transformed::yes(with_values(LogicalPlan::Unnest(unnest), &schema)?)
            }
            other => Transformed::no(other),
        })
    });
    Ok(rewritten?.data)
}
