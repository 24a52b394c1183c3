//! Expressions that are ready to evaluate, and columns that are known by their positions.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use stardb_storage::Type;
use stardb_types::value::canonical;
use stardb_types::{Error, Result};

use crate::Runtime;

/// An expression over the columns of a batch.
pub struct PhysicalExpression {
    pub physical: Arc<dyn PhysicalExpr>,
    copied_bytes: OnceLock<usize>,
}

impl PhysicalExpression {
    /// Compiles the expression without simplifying it, so that its order of evaluation is kept.
    pub fn new(expr: Expr, schema: &DFSchema, runtime: &Runtime) -> Result<Self> {
        let expr = super::short_circuit::guarded_value(expr)?;
        Ok(Self {
            physical: create_physical_expr(&expr, schema, runtime.serial.execution_props(), &Default::default())?,
            copied_bytes: OnceLock::new(),
        })
    }

    /// The bytes of constants that the expression copies for each row.
    pub fn copied_bytes(&self) -> usize {
        *self.copied_bytes.get_or_init(|| super::bounded::copied_bytes(&self.physical))
    }

    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        if rows.num_rows() > 1 && self.copied_bytes() > 0 {
            stardb_storage::interrupt::reserve(rows.num_rows() * self.copied_bytes());
        }
        Ok(canonical(&self.physical.evaluate(rows)?.into_array(rows.num_rows())?)?.0)
    }
}

/// The column at a position of a [`numbered_schema`].
pub fn numbered(position: usize) -> Expr {
    datafusion::logical_expr::ident(format!("c{position}"))
}

pub fn number_of(expr: &Expr) -> Option<usize> {
    expr.try_as_col()?.name.strip_prefix('c')?.parse().ok()
}

/// The positions of the numbered columns in an expression.
pub fn numbers_in(expr: &Expr) -> Vec<usize> {
    expr.column_refs().into_iter().filter_map(|column| number_of(&Expr::Column(column.clone()))).collect()
}

pub fn numbered_schema(types: &[Type]) -> Result<Arc<DFSchema>> {
    let fields = types
        .iter()
        .enumerate()
        .map(|(position, data_type)| Field::new(format!("c{position}"), data_type.arrow(), true));
    Ok(Arc::new(DFSchema::try_from(Schema::new(fields.collect::<Vec<_>>()))?))
}

/// The fields of a node, named by their positions.
pub(super) fn numbered_fields(schema: &DFSchema) -> SchemaRef {
    let field = |(position, field): (usize, &FieldRef)| {
        Field::new(format!("c{position}"), field.data_type().clone(), field.is_nullable())
    };
    Arc::new(Schema::new(schema.fields().iter().enumerate().map(field).collect::<Vec<_>>()))
}

/// Moves each numbered column of an expression to the position that `position_of` gives for it.
pub fn renumbered(expr: Expr, position_of: &dyn Fn(usize) -> Option<usize>) -> Result<Expr> {
    let moved = expr.transform_up(|part| match number_of(&part).map(position_of) {
        Some(Some(position)) => Ok(Transformed::yes(numbered(position))),
        Some(None) => Err(Error::internal("a column has been left out").into()),
        None => Ok(Transformed::no(part)),
    });
    Ok(moved?.data)
}
