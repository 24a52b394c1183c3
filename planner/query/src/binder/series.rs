//! Functions in FROM: `generate_series`, which streams, and those that unnest an array.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType, NullHandling, TableReference, UnnestOptions};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, TableScan, lit};
use stardb_functions::scalar::array::Series;
use stardb_storage::Type;
use stardb_syntax::ast::{self, TableFactor};
use stardb_syntax::function_name;
use stardb_types::value::{Coercion, ColumnBuilder, Value};
use stardb_types::{Error, OutputColumn, Result};

use super::bind::Binder;
use super::forms::{call, quoted};
use super::rewrite::SET_RETURNING;
use crate::execution::kernel::MAX_ZONES;
use crate::scan::leaf::LeafSource;

const BATCH_ROWS: usize = 8192;

/// Names the column of a function in FROM as PostgreSQL does, and makes any function but
/// `generate_series` over constants an `unnest`.
pub(super) fn name_columns(factor: &mut TableFactor) -> Result<()> {
    let (name, arguments, alias) = match factor {
        TableFactor::Table { with_ordinality: true, .. } | TableFactor::UNNEST { with_ordinality: true, .. } => {
            return Err(Error::unsupported("WITH ORDINALITY").hint("Use generate_subscripts or row_number."));
        }
        TableFactor::Table { name, alias, args: Some(arguments), .. } => {
            (function_name(name), arguments.args.clone(), alias)
        }
        TableFactor::Function { name, args, alias, .. } => (function_name(name), args.clone(), alias),
        TableFactor::UNNEST { alias, array_exprs, .. } if array_exprs.len() == 1 => {
            ("unnest".to_owned(), Vec::new(), alias)
        }
        _ => return Ok(()),
    };
    let named = alias.get_or_insert_with(|| ast::TableAlias {
        explicit: true,
        name: quoted(&name),
        columns: Vec::new(),
        at: None,
    });
    if named.columns.is_empty() {
        let column = if name.contains("array_elements") { quoted("value") } else { named.name.clone() };
        named.columns.push(ast::TableAliasColumnDef { name: column, data_type: None });
    }
    let alias = alias.clone();
    let arguments = arguments.into_iter().map(|argument| match argument {
        ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(expr)) => Ok(expr),
        other => Err(Error::unsupported(format_args!("the argument {other}"))),
    });
    let mut arguments = arguments.collect::<Result<Vec<_>>>()?;
    let names_column = ast::visit_expressions(&arguments, |expr| match expr {
        ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_) | ast::Expr::Subquery(_) => {
            std::ops::ControlFlow::Break(())
        }
        _ => std::ops::ControlFlow::Continue(()),
    });
    let array = match SET_RETURNING.iter().find(|(known, _)| *known == name) {
        _ if matches!(factor, TableFactor::UNNEST { .. }) => return Ok(()),
        _ if name == "generate_series" && names_column.is_continue() && matches!(factor, TableFactor::Table { .. }) => {
            if let TableFactor::Table { name, .. } = factor {
                *name = ast::Ident::new("generate_series").into();
            }
            return Ok(());
        }
        _ if name == "unnest" && arguments.len() == 1 => arguments.remove(0),
        Some((_, as_array)) => call(as_array, arguments),
        None => call("array", vec![call(&name, arguments)]),
    };
    *factor = TableFactor::UNNEST {
        alias,
        array_exprs: vec![array],
        with_offset: false,
        with_offset_alias: None,
        with_ordinality: false,
    };
    Ok(())
}

/// Gives the scan of a series a name of its own. DataFusion compares scans by name and schema, and runs subqueries
/// that compare equal only once.
pub(super) fn tell_apart(scan: TableScan) -> Result<LogicalPlan> {
    if scan.table_name.table() != "generate_series()" {
        return Ok(LogicalPlan::TableScan(scan));
    }
    let name = TableReference::bare(format!("series at {:p}", Arc::as_ptr(&scan.source).cast::<()>()));
    Ok(LogicalPlanBuilder::scan(name, scan.source, None)?.alias(scan.table_name)?.build()?)
}

/// The rows of `generate_series`.
pub(super) fn source(name: &str, arguments: Vec<Expr>, binder: &Binder) -> Result<LeafSource> {
    let schema = Arc::new(DFSchema::empty());
    let arguments =
        arguments.into_iter().map(|argument| binder.expression(argument, &schema)).collect::<Result<Vec<_>>>()?;
    let known = arguments.iter().map(|argument| binder.argument(argument, &schema)).collect::<Result<Vec<_>>>()?;
    let call = crate::catalog::function_registry().resolve("series of", &known)?;
    let values = arguments.into_iter().zip(&call.types).map(|(argument, data_type)| {
        let argument = crate::execution::expression::simplify(
            binder.coerce(argument, &schema, data_type, Coercion::Implicit)?,
            &schema,
        )?;
        let row = stardb_types::batch_of(Arc::new(arrow::datatypes::Schema::empty()), Vec::new(), 1)?;
        let physical = binder.context.runtime.serial.create_physical_expr(argument, &schema)?;
        Ok(Value::at(&physical.evaluate(&row)?.into_array(1)?, 0).into_owned())
    });
    let series = Series::new(&values.collect::<Result<Vec<_>>>()?, &call.types, &binder.context.eval.locale())?;
    let Type::Array(data_type) = call.returns else {
        return Err(Error::internal("a series is an array"));
    };
    let schema = OutputColumn::schema(&[OutputColumn::new(name, *data_type.clone())]);
    let context = binder.context.clone();
    let label = format!("FunctionScan: {name}");
    // A short series is held like a table, so that a grid of boxes made from it can be the zones of a join.
    let first: Vec<_> = series.clone().take(MAX_ZONES + 1).collect();
    let column = (first.len() <= MAX_ZONES).then(|| ColumnBuilder::collect(&data_type, first).ok()).flatten();
    let batch =
        column.map(|column| stardb_types::batch_of(schema.clone(), vec![column.clone()], column.len())).transpose()?;
    let mut leaf = LeafSource::new(
        move || label.clone(),
        schema.clone(),
        1,
        BATCH_ROWS,
        move |_| {
            let mut series = series.clone().peekable();
            let schema = schema.clone();
            let data_type = data_type.clone();
            let context = context.clone();
            Box::new(std::iter::from_fn(move || {
                series.peek()?;
                let column = context
                    .eval
                    .check_cancelled()
                    .and_then(|()| ColumnBuilder::collect(&data_type, series.by_ref().take(BATCH_ROWS)));
                Some(
                    column
                        .and_then(|column| stardb_types::batch_of(schema.clone(), vec![column.clone()], column.len())),
                )
            }))
        },
    );
    leaf.batches = batch.map(|batch| vec![batch]);
    Ok(leaf)
}

/// Turns a join with `unnest` of the other side's columns into an unnest over that side, which
/// DataFusion can run.
pub(super) fn unnest_lateral(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Join(join) = &plan else { return Ok(plan) };
    let Some(array) =
        unnested_array(&join.right).filter(|array| array.contains_outer() && join.right.schema().fields().len() == 1)
    else {
        return Ok(plan);
    };
    let array = array.clone().transform_up(|part| match part {
        Expr::OuterReferenceColumn(_, column) if join.left.schema().has_column(&column) => {
            Ok(Transformed::yes(Expr::Column(column)))
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(join_with_elements(join, array?.data.unalias(), |element, _| element)?.unwrap_or(plan))
}

/// Plans a join whose right rows are the elements of an array over its left side, if it is an inner
/// join or a left one without a condition. `column` takes a column out of an element.
pub(super) fn join_with_elements(
    join: &Join,
    array: Expr,
    column: fn(Expr, usize) -> Expr,
) -> Result<Option<LogicalPlan>> {
    let handling = match join.join_type {
        JoinType::Inner => NullHandling::Drop,
        JoinType::Left if join.filter.as_ref().is_none_or(|filter| *filter == lit(true)) => {
            NullHandling::PreserveAndExpandEmpty
        }
        _ => return Ok(None),
    };
    let kept = || join.left.schema().columns().into_iter().map(Expr::Column);
    let element = Column::new_unqualified("\u{3}element");
    let added = join.right.schema().iter().enumerate().map(|(position, (qualifier, field))| {
        column(Expr::Column(element.clone()), position).alias_qualified(qualifier.cloned(), field.name())
    });
    let mut builder = LogicalPlanBuilder::from(join.left.clone())
        .project(kept().chain([array.alias(&element.name)]))?
        .unnest_column_with_options(element.clone(), UnnestOptions::new().with_null_handling(handling))?
        .project(kept().chain(added))?;
    for condition in join.on.iter().map(|(left, right)| left.clone().eq(right.clone())).chain(join.filter.clone()) {
        builder = builder.filter(condition)?;
    }
    Ok(Some(builder.build()?))
}

/// The array of a plan that only unnests one.
fn unnested_array(plan: &LogicalPlan) -> Option<&Expr> {
    match plan {
        LogicalPlan::Subquery(subquery) => unnested_array(&subquery.subquery),
        LogicalPlan::SubqueryAlias(alias) => unnested_array(&alias.input),
        LogicalPlan::Projection(list)
            if list.expr.iter().all(|expr| matches!(expr.clone().unalias_nested().data, Expr::Column(_))) =>
        {
            unnested_array(&list.input)
        }
        LogicalPlan::Unnest(unnest) => match &*unnest.input {
            LogicalPlan::Projection(list)
                if matches!(*list.input, LogicalPlan::EmptyRelation(_)) && list.expr.len() == 1 =>
            {
                list.expr.first()
            }
            _ => None,
        },
        _ => None,
    }
}
