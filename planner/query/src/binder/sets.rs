//! Set-returning functions in a select list.

use datafusion::common::{Column, ExprSchema};
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, lit};
use stardb_types::Result;
use stardb_types::value::type_of;

use super::Binder;
use super::scope::{Computed, has};
use super::select::{SortTarget, Targets};
use super::typed::Typed;
use crate::execution::nodes;

impl Binder<'_> {
    /// Repeats each row for the values of some functions, side by side. Those within others go first. If there is an
    /// `order`, it gets the keys that keep each row's values in theirs.
    pub(super) fn expand_sets(
        &mut self,
        mut plan: LogicalPlan,
        mut sets: Vec<Computed>,
        mut order: Option<&mut Vec<SortExpr>>,
    ) -> Result<LogicalPlan> {
        while !sets.is_empty() {
            let waiting = sets.clone();
            let is_ready =
                |(array, _): &mut Computed| !array.column_refs().into_iter().any(|column| has(&waiting, column));
            let ready: Vec<_> = sets.extract_if(.., is_ready).collect();
            let mut columns: Vec<Column> = ready.iter().map(|(_, column)| column.clone()).collect();
            plan = nodes::extend(plan, ready.into_iter().map(|(array, column)| nodes::named(array, &column)))?;
            if let Some(order) = &mut order {
                let typed = |column: &Column| {
                    Ok(Typed::column(column.clone(), type_of(plan.schema().field_from_column(column)?.data_type())?))
                };
                let ordinals = self.ordinals(columns.iter().map(typed).collect::<Result<_>>()?)?;
                let ordinality = self.fresh_column("ordinality");
                plan = nodes::extend(plan, [nodes::named(ordinals, &ordinality)])?;
                order.push(Expr::from(ordinality.clone()).sort(true, false));
                columns.push(ordinality);
            }
            plan = nodes::unnest(plan, columns, false)?;
        }
        Ok(plan)
    }

    /// Expands a SELECT's functions. Unless a key of ORDER BY or DISTINCT ON has one of them, that comes after those two
    /// clauses, as in PostgreSQL. This then applies `distinct_on` and empties it.
    pub(super) fn expand_list(
        &mut self,
        mut plan: LogicalPlan,
        targets: &mut Targets,
        keys: &[SortTarget],
        distinct_on: &mut Vec<usize>,
    ) -> Result<LogicalPlan> {
        let sets = std::mem::take(&mut self.level().sets);
        let positions = || keys.iter().map(|(position, _)| *position).chain(distinct_on.iter().copied());
        let has_set =
            |position: usize| targets.values[position].expr.column_refs().into_iter().any(|column| has(&sets, column));
        if sets.is_empty() || positions().any(has_set) || positions().next().is_none() && self.level().order.is_empty()
        {
            return self.expand_sets(plan, sets, None);
        }
        for position in positions() {
            let column = self.fresh_column("key");
            let key = std::mem::replace(&mut targets.values[position].expr, column.clone().into());
            plan = nodes::extend(plan, [nodes::named(key, &column)])?;
        }
        let mut order = std::mem::take(&mut self.level().order);
        let own = keys.iter().map(|(position, options)| self.sort_key(targets.values[*position].clone(), options));
        let whole_order = [own.collect::<Result<_>>()?, order.clone()].concat();
        if !distinct_on.is_empty() {
            let partition =
                distinct_on.drain(..).map(|position| Ok(self.equatable(targets.values[position].clone())?.expr));
            let partition = partition.collect::<Result<_>>()?;
            let (numbered, number) = self.numbered(plan, "row_number", partition, whole_order)?;
            plan = nodes::filter(numbered, Some(Expr::from(number).eq(lit(1_u64))))?;
        }
        let (plan, number) = self.numbered(plan, "row_number", Vec::new(), Vec::new())?;
        order.push(
            super::aggregate::in_type(number.into(), &arrow::datatypes::DataType::UInt64, &stardb_storage::Type::Int8)
                .sort(true, false),
        );
        let plan = self.expand_sets(plan, sets, Some(&mut order))?;
        self.level().order = order;
        Ok(plan)
    }
}
