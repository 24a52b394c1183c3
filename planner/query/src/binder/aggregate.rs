//! Calls of aggregates, over groups or over windows, and the query that each belongs to.
//!
//! Some of SQL's aggregates are a function of others: `avg` is a sum over a count, and `json_agg` is made from an array.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{AggregateUDF, Cast, Expr, ExprFunctionExt, Operator, SortExpr, lit, when};
use stardb_functions::aggregate::exact_percentile::ExactPercentile;
use stardb_functions::aggregate::percentile::{ApproxPercentile, PERCENTILE};
use stardb_functions::aggregate::regression::Regression;
use stardb_functions::aggregate::topk::{DEFAULT_K, Form, MAX_APPROXIMATE_K, TopK};
use stardb_functions::aggregate::{self, AVERAGED_SUM, Aggregate, Bookend, Conversion};
use stardb_functions::scalar::gis::mvt::TILE_OF_ROWS;
use stardb_functions::scalar::math::SQUARABLE;
use stardb_storage::text::StopWords;
use stardb_storage::{StreamDefinition, Type};
use stardb_syntax::ast;
use stardb_types::value::{Coercion, Value, element_type};
use stardb_types::{Error, Result, bail};

use super::call::{Written, no_such_function};
use super::compare::has_spellings;
use super::scope::{Clause, has};
use super::typed::Typed;
use super::window::Window;
use super::{Binder, refuse};
use crate::execution::{nodes, short_circuit};

/// The aggregates that are made from others, or that take constants.
const OTHERS: &[&str] = &[
    "approx_topk",
    PERCENTILE,
    "avg",
    "every",
    "first",
    "grouping",
    "json_agg",
    "json_object_agg",
    "jsonb_agg",
    "jsonb_object_agg",
    "last",
    "mode",
    "percentile_cont",
    "percentile_disc",
    "st_asmvt",
    "st_extent",
    "stddev",
    "topk",
    "topk_counts",
    "variance",
];

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    OTHERS.iter().chain(stardb_functions::borrowed::BORROWED_AGGREGATES).copied().chain(aggregate::names())
}

pub(super) fn is_one(call: &Written, operands: &[Typed]) -> bool {
    match call.name.as_str() {
        "st_clusterwithin" => operands.first().is_some_and(|first| !matches!(first.data_type, Some(Type::Array(_)))),
        "st_collect" | "st_makeline" | "st_union" | "st_clusterintersecting" => {
            matches!(operands, [one] if !matches!(one.data_type, Some(Type::Array(_))))
        }
        "rank" | "dense_rank" | "percent_rank" | "cume_dist" => true,
        name => names().any(|known| known == name),
    }
}

/// Whether an aggregate's result depends on the order of its rows.
pub(super) fn takes_order(function: &AggregateUDF) -> bool {
    matches!(function.name(), "array_agg" | "string_agg")
}

/// The clauses of a call, which each of the aggregates that it is made of gets.
struct Clauses {
    is_distinct: bool,
    order: Vec<(Typed, ast::OrderByOptions)>,
    filter: Option<Expr>,
    window: Option<Window>,
    /// The level whose rows are aggregated.
    depth: usize,
}

impl Binder<'_> {
    pub(super) fn aggregate(&mut self, call: &Written, mut operands: Vec<Typed>) -> Result<Typed> {
        let name = call.name.as_str();
        let is_ordered_set =
            name.starts_with("percentile_") || name.ends_with("rank") || matches!(name, "mode" | "cume_dist");
        if is_ordered_set == call.within_group.is_empty() {
            match is_ordered_set {
                true => bail!(WrongObjectType, "WITHIN GROUP is required for ordered-set aggregate {name}"),
                false => {
                    bail!(WrongObjectType, "{name} is not an ordered-set aggregate, so it cannot have WITHIN GROUP")
                }
            }
        }
        refuse(is_ordered_set && (call.is_distinct || !call.order.is_empty()), "WITHIN")?;
        let mut order = Vec::new();
        for ast::OrderByExpr { expr, options, with_fill } in call.order.iter().chain(call.within_group) {
            refuse(with_fill.is_some(), "WITH")?;
            order.push((self.expr(expr)?, *options));
        }
        if call.is_distinct && !order.iter().all(|(key, _)| operands.iter().any(|operand| operand.expr == key.expr)) {
            bail!(
                InvalidColumnReference,
                "in an aggregate with DISTINCT, ORDER BY expressions must appear in argument list"
            );
        }
        let filter = call.filter.map(|filter| self.condition(filter, "FILTER")).transpose()?;
        if filter
            .iter()
            .flat_map(Expr::column_refs)
            .any(|column| self.levels[self.levels.len() - 1].is_aggregated(column))
        {
            bail!(GroupingError, "aggregate functions are not allowed in FILTER");
        }
        let window = call.over.map(|over| self.window(over)).transpose()?;
        if window.is_some() && (call.is_distinct || !order.is_empty() || name == "grouping") {
            return Err(Error::unsupported("DISTINCT, ORDER BY or GROUPING in a window function"));
        }
        let stream = Form::named(name).map(|_| self.stream_for_terms(&mut operands)).transpose()?.flatten();
        let aggregated = operands.iter().filter(|_| !is_ordered_set).chain(order.iter().map(|(key, _)| key));
        let aggregated: Vec<_> = aggregated.map(|value| &value.expr).chain(&filter).collect();
        aggregated.iter().try_for_each(|expr| self.check_constants(expr))?;
        let depth = if window.is_some() { self.levels.len() - 1 } else { self.level_of(call, &aggregated)? };
        let clauses = Clauses { is_distinct: call.is_distinct, order, filter, window, depth };
        match Form::named(name) {
            Some(form) => self.top_k(name, form, stream, operands, &clauses),
            None if is_ordered_set => self.ordered_set(name, operands, clauses),
            None => self.plain_aggregate(call, operands, &clauses),
        }
    }

    /// An aggregate belongs to the innermost query that it has a column of. What a WITH query refers to does not count.
    fn level_of(&self, call: &Written, aggregated: &[&Expr]) -> Result<usize> {
        let innermost = self.levels.len() - 1;
        let mut columns = Vec::new();
        for expr in aggregated {
            nodes::any_part(expr, |part| {
                match part {
                    Expr::Column(column) => columns.push((innermost, column.clone())),
                    Expr::OuterReferenceColumn(_, column) => {
                        columns.extend(self.owners.get(column).map(|depth| (*depth, column.clone())));
                    }
                    _ => {}
                }
                false
            });
        }
        let depth = columns.iter().map(|(depth, _)| *depth).max();
        let depth = depth.filter(|depth| !self.reads_cte_within(call, *depth)).unwrap_or(innermost);
        let level = &self.levels[depth];
        let what = if call.name == "grouping" { "grouping operations" } else { "aggregate functions" };
        match level.clause {
            Clause::Plain(clause) => bail!(GroupingError, "{what} are not allowed in {clause}"),
            Clause::Function => bail!(GroupingError, "{what} are not allowed in functions in FROM"),
            Clause::List | Clause::Having => {}
        }
        for (_, column) in &columns {
            if level.is_aggregated(column) {
                bail!(GroupingError, "aggregate function calls cannot be nested");
            } else if has(&level.windows, column) {
                bail!(GroupingError, "aggregate function calls cannot contain window function calls");
            } else if has(&level.sets, column) {
                bail!(FeatureNotSupported, "aggregate function calls cannot contain set-returning function calls");
            }
        }
        Ok(depth)
    }

    fn plain_aggregate(&mut self, call: &Written, mut operands: Vec<Typed>, clauses: &Clauses) -> Result<Typed> {
        let name = match call.name.as_str() {
            "every" => "bool_and",
            "stddev" => "stddev_samp",
            "variance" => "var_samp",
            other => other,
        };
        let missing = no_such_function(&call.name, &operands);
        let converted = |binder: &Self, operands: Vec<Typed>, to: &Type| -> Result<Vec<Typed>> {
            let convert = |operand: Typed| match &operand.data_type {
                Some(given) if Coercion::between(given, to) != Some(Coercion::Implicit) => Err(missing.clone()),
                _ => binder.convert(operand, to, Coercion::Implicit),
            };
            operands.into_iter().map(convert).collect()
        };
        match (name, operands.as_slice()) {
            ("grouping", [_, ..]) => self.grouping(operands, clauses.depth),
            ("count", []) => self.borrowed_aggregate(name, vec![Typed::boolean(lit(true))], Type::Int8, clauses),
            ("count", [_]) => self.borrowed_aggregate(name, operands, Type::Int8, clauses),
            ("avg", [_]) => {
                let sum = self.registered(AVERAGED_SUM, operands[0].clone(), clauses)?;
                let count = self.borrowed_aggregate("count", operands, Type::Int8, clauses)?;
                self.resolved("avg of", vec![sum, count])
            }
            ("bool_and" | "bool_or", [_]) if self.may_use_kernel() => {
                let truth = converted(self, operands, &Type::Bool)?.remove(0).expr;
                let number = Typed::new(in_type(truth, &Type::Bool.arrow(), &Type::Int4), Type::Int4);
                let extreme = self.registered(if name == "bool_or" { "max" } else { "min" }, number, clauses)?;
                Ok(Typed::boolean(extreme.expr.eq(lit(1))))
            }
            ("bool_and" | "bool_or", [_]) => {
                self.borrowed_aggregate(name, converted(self, operands, &Type::Bool)?, Type::Bool, clauses)
            }
            ("bit_and" | "bit_or" | "bit_xor", [operand]) if operand.settled_type().is_integer() => {
                let data_type = operand.settled_type();
                self.borrowed_aggregate(name, operands, data_type, clauses)
            }
            (_, [_, _]) if name == "corr" || name.starts_with("covar_") || name.starts_with("regr_") => {
                let operands = converted(self, operands, &Type::Float8)?.into_iter();
                let operands: Vec<_> =
                    operands.map(|operand| self.resolved(SQUARABLE, vec![operand])).collect::<Result<_>>()?;
                if self.context.is_continuous {
                    let returns = if name == "regr_count" { Type::Int8 } else { Type::Float8 };
                    return self.borrowed_aggregate(name, operands, returns, clauses);
                }
                let pair = self.record(["y", "x"].map(str::to_owned).into_iter().zip(operands).collect())?;
                self.own_aggregate(Arc::new(Regression(name.to_owned())), pair, clauses)
            }
            ("first" | "last", [value, time]) => self.bookend(name == "first", value.clone(), time.clone(), clauses),
            ("array_agg", [_]) => self.collect(operands.remove(0), clauses),
            ("string_agg", [text, separator])
                if text.data_type != Some(Type::Bytea)
                    && separator.expr.as_literal().is_some_and(|separator| !separator.is_null())
                    && (clauses.is_distinct || !clauses.order.is_empty())
                    && self.may_use_kernel() =>
            {
                let mut operands = converted(self, operands, &Type::Text)?;
                operands[0] = self.collect(operands[0].clone(), clauses)?;
                self.resolved("joined values", operands)
            }
            ("string_agg", [text, separator])
                if text.data_type != Some(Type::Bytea)
                    && separator.expr.as_literal().is_some()
                    && !clauses.is_distinct
                    && !self.has_other_order(clauses)? =>
            {
                self.borrowed_aggregate(name, converted(self, operands, &Type::Text)?, Type::Text, clauses)
            }
            ("string_agg", [text, _]) => {
                let data_type = if text.data_type == Some(Type::Bytea) { Type::Bytea } else { Type::Text };
                let pairs = self.collect_pairs(converted(self, operands, &data_type)?, clauses)?;
                self.resolved("string_agg of", vec![pairs])
            }
            ("json_object_agg" | "jsonb_object_agg", [_, _]) => {
                let pairs = self.collect_pairs(operands, clauses)?;
                self.resolved(&format!("{name} of"), vec![pairs])
            }
            ("json_agg" | "jsonb_agg", [operand]) => {
                if matches!(operand.data_type, Some(Type::Array(_))) {
                    operands = vec![self.resolved(if clauses.is_distinct { "to_jsonb" } else { "to_json" }, operands)?];
                }
                let values = self.collect(operands.remove(0), clauses)?;
                self.resolved(&format!("{name} of"), vec![values])
            }
            ("st_collect" | "st_makeline" | "st_union" | "st_clusterintersecting", [_])
            | ("st_clusterwithin", [_, _]) => {
                let settings = operands.split_off(1);
                let shapes = self.collect(converted(self, operands, &Type::GEOMETRY)?.remove(0), clauses)?;
                self.resolved(name, [vec![shapes], settings].concat())
            }
            ("st_asmvt", [_, settings @ ..]) if settings.len() <= 4 => {
                operands[0] = self.collect(operands[0].clone(), clauses)?;
                self.resolved(TILE_OF_ROWS, operands)
            }
            ("st_extent", [_]) => {
                let shape = converted(self, operands, &Type::GEOMETRY)?;
                let mut sides = Vec::new();
                for (extreme, side) in [("min", "st_xmin"), ("min", "st_ymin"), ("max", "st_xmax"), ("max", "st_ymax")]
                {
                    sides.push(self.registered(extreme, self.resolved(side, shape.clone())?, clauses)?);
                }
                self.resolved("box of", sides)
            }
            (PERCENTILE, [_, _]) => {
                let fraction = match self.known_value(operands.remove(1), &Type::Float8, "a fraction") {
                    Ok(Value::Null) if self.context.parameters.is_describing() => 0.0,
                    Ok(Value::Float(fraction @ 0.0..=1.0)) => fraction,
                    _ => bail!(InvalidParameterValue, "the fraction of {PERCENTILE} must be a constant from 0 to 1"),
                };
                self.own_aggregate(Arc::new(ApproxPercentile::new(fraction)), operands.remove(0), clauses)
            }
            (PERCENTILE, _) => {
                bail!(UndefinedFunction, "{PERCENTILE} takes a number and a fraction, as in {PERCENTILE}(fare, 0.95)")
            }
            (_, [_]) if aggregate::named(name).is_some() => self.registered(name, operands.remove(0), clauses),
            _ => Err(missing),
        }
    }

    /// `first` or `last`. Rows without a time are left out, and of equal times the least or the greatest value counts.
    fn bookend(&mut self, is_first: bool, value: Typed, time: Typed, clauses: &Clauses) -> Result<Typed> {
        let time = self.orderable(time)?;
        let filter = clauses.filter.iter().cloned().fold(time.expr.clone().is_not_null(), |timed, own| own.and(timed));
        let returns = value.settled_type();
        if self.may_use_kernel()
            && clauses.window.is_none()
            && !returns.arrow().is_nested()
            && returns != Type::Interval
        {
            let value = self.convert(value, &returns, Coercion::Implicit)?.expr;
            let [value, time, filter] = [value, time.expr, filter].map(|expr| self.as_seen_from(clauses.depth, expr));
            let mut arguments = vec![time?, value?];
            let filter = filter?;
            short_circuit::guard_arguments(&mut arguments, clauses.filter.as_ref().map(|_| &filter))?;
            let keys = arguments.iter().filter(|key| key.as_literal().is_none());
            let order = keys.map(|key| key.clone().sort(is_first, !is_first)).collect();
            let call = nodes::first_value(arguments.remove(1), Vec::new()).order_by(order).filter(filter).build()?;
            let column = self.add_group_call(call, "first_value", clauses.depth, &returns.arrow());
            return Ok(self.reference(clauses.depth, column, returns));
        }
        let clauses = Clauses {
            is_distinct: false,
            order: Vec::new(),
            filter: Some(filter),
            window: clauses.window.clone(),
            depth: clauses.depth,
        };
        let pair = self.record(vec![("time".to_owned(), time), ("value".to_owned(), value)])?;
        let best =
            self.own_aggregate(Arc::new(if is_first { Bookend::FIRST } else { Bookend::LAST }), pair, &clauses)?;
        Ok(self.fields_of(&best)?.remove(1).1)
    }

    /// Whether an aggregate may be bound in the form that is quickest for a query that runs once.
    fn may_use_kernel(&self) -> bool {
        !self.context.is_continuous && self.context.eval.settings.is_on("star.use_indexes")
    }

    /// `percentile_cont` or `percentile_disc` by selection, if the fractions are a few constants.
    fn selected_percentiles(
        &mut self,
        name: &str,
        fractions: &Typed,
        key: &Typed,
        clauses: &Clauses,
    ) -> Result<Option<Typed>> {
        const FEW: usize = 16;
        let is_array = matches!(fractions.data_type, Some(Type::Array(_)));
        let data_type = if is_array { Type::array_of(Type::Float8) } else { Type::Float8 };
        let is_number = fractions.data_type.as_ref().is_none_or(|given| element_type(given).is_number());
        let fractions = match self.known_value(fractions.clone(), &data_type, "a fraction") {
            Ok(Value::Array(several)) if is_number && (1..=FEW).contains(&several.len()) => several,
            Ok(one) if is_number => vec![one],
            _ => return Ok(None),
        };
        let percentile = |fraction: Value| match fraction {
            Value::Float(fraction) => ExactPercentile::new(name, fraction, key.data_type.as_ref()?),
            _ => None,
        };
        let Some(percentiles) = fractions.into_iter().map(percentile).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let unordered = Clauses { order: Vec::new(), filter: clauses.filter.clone(), window: None, ..*clauses };
        let results = percentiles.into_iter().map(|one| self.own_aggregate(Arc::new(one), key.clone(), &unordered));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        if !is_array {
            return Ok(results.pop());
        }
        let has_rows = results[0].expr.clone().is_not_null();
        let array = self.resolved("array", results)?;
        Ok(Some(Typed::new(when(has_rows, array.expr.clone()).end()?, array.settled_type())))
    }

    /// Whether an earlier `string_agg` has another order. DataFusion's needs the rows sorted for it, where `array_agg` sorts
    /// its own values.
    fn has_other_order(&self, clauses: &Clauses) -> Result<bool> {
        let order = self.order_of(clauses)?;
        let differs = |call: &AggregateFunction| call.func.name() == "string_agg" && call.params.order_by != order;
        Ok(self.levels[clauses.depth].aggregates.iter().any(|(call, _)| matches!(call, Expr::AggregateFunction(call) if !call.params.order_by.is_empty() && differs(call))))
    }

    /// A call's own ORDER BY, and then that of a sorted subquery.
    fn order_of(&self, clauses: &Clauses) -> Result<Vec<SortExpr>> {
        let mut order = Vec::new();
        for (key, options) in &clauses.order {
            let key = self.sort_key(key.clone(), options)?;
            order.push(key.with_expr(self.as_seen_from(clauses.depth, key.expr.clone())?));
        }
        order.extend_from_slice(&self.levels[clauses.depth].order);
        order.retain(|key| key.expr.as_literal().is_none());
        Ok(order)
    }

    /// `percentile_cont`, `mode` and the like are a function of the sorted values, and of their own arguments.
    fn ordered_set(&mut self, name: &str, mut arguments: Vec<Typed>, clauses: Clauses) -> Result<Typed> {
        let [(key, options)] = clauses.order.as_slice() else {
            return Err(Error::unsupported(format_args!("{name} with more than one key in WITHIN GROUP")));
        };
        let level = &self.levels[clauses.depth];
        if arguments.iter().flat_map(|argument| argument.expr.column_refs()).any(|column| level.is_aggregated(column)) {
            bail!(GroupingError, "aggregate function calls cannot be nested");
        }
        if let [fractions] = arguments.as_slice()
            && name.starts_with("percentile_")
            && options.asc != Some(false)
            && self.may_use_kernel()
            && let Some(result) = self.selected_percentiles(name, fractions, key, &clauses)?
        {
            return Ok(result);
        }
        if name.starts_with("percentile_") || name == "mode" {
            let given: Vec<_> = arguments.iter().chain([key]).cloned().collect();
            arguments.insert(0, self.collect_sorted(key.clone(), options, &clauses)?);
            return self.resolved(&format!("{name} of"), arguments).map_err(|_| no_such_function(name, &given));
        }
        let Ok([value]) = <[Typed; 1]>::try_from(arguments) else {
            bail!(UndefinedFunction, "function {name} takes one value for each key in WITHIN GROUP");
        };
        let common = super::compare::comparison_type([&value, key], Operator::Lt)?;
        let keys = self.collect(self.compared_as(key.clone(), &common, Operator::Lt)?, &clauses)?;
        let SortExpr { asc, nulls_first, expr: _ } = self.sort_key(key.clone(), options)?;
        let value = self.compared_as(value, &common, Operator::Lt)?;
        self.resolved(
            &format!("{name} of"),
            vec![keys, value, Typed::boolean(lit(asc)), Typed::boolean(lit(nulls_first))],
        )
    }

    fn grouping(&mut self, operands: Vec<Typed>, depth: usize) -> Result<Typed> {
        if operands.len() > 31 {
            bail!(TooManyArguments, "GROUPING must have fewer than 32 arguments");
        }
        let operands = operands.into_iter().map(|operand| self.as_seen_from(depth, operand.expr));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let known = self.levels[depth].groupings.iter().find(|(known, _)| *known == operands);
        let column = match known {
            Some((_, column)) => column.clone(),
            None => {
                let column = self.fresh_column("grouping");
                self.levels[depth].groupings.push((operands, column.clone()));
                self.levels[depth].types.push((column.clone(), Type::Int4.arrow()));
                column
            }
        };
        Ok(self.reference(depth, column, Type::Int4))
    }

    /// Gives TopK its text, if that is left out, and finds the stream whose stop words it takes.
    fn stream_for_terms(&mut self, operands: &mut Vec<Typed>) -> Result<Option<Arc<StreamDefinition>>> {
        let is_count = |operand: &Typed| {
            matches!(operand.expr, Expr::Placeholder(_)) || operand.data_type.as_ref().is_some_and(Type::is_number)
        };
        let items = &self.levels[self.levels.len() - 1].items;
        let mut streams = items.iter().filter_map(|item| Some((item, item.stream.clone()?)));
        if let Some(text) = operands.first().filter(|first| operands.len() > 1 || !is_count(first)) {
            let columns = text.expr.column_refs();
            let own = streams.clone().find(|(item, _)| item.fields.iter().any(|field| columns.contains(&field.column)));
            // Over a subquery it refers to the stream that the subquery reads.
            return Ok(own.or_else(|| streams.next()).map(|(_, stream)| stream).or(self.first_stream.clone()));
        }
        let mut with_keywords = streams.filter_map(|(item, stream)| {
            let dropped = stream.columns[..stream.indexed.keywords?].iter().filter(|column| column.is_dropped).count();
            let field = item.fields.get(stream.indexed.keywords? - dropped)?;
            Some((field.typed(), stream))
        });
        let (text, stream) = match (with_keywords.next(), with_keywords.next(), self.first_stream.clone()) {
            (_, Some(_), _) => {
                bail!(AmbiguousColumn, "TopK() could mean more than one stream: name a column, as in TopK(a.text, 10)")
            }
            (Some(found), ..) => found,
            (None, _, Some(stream)) if let Some(keywords) = stream.indexed.keywords => {
                (self.name(&stream.columns[keywords].name, None)?, stream)
            }
            _ => bail!(
                UndefinedColumn,
                "TopK() needs a stream with a keywords column: name a column, as in TopK(title, 10)"
            ),
        };
        operands.insert(0, text);
        Ok(Some(stream))
    }

    fn top_k(
        &mut self,
        name: &str,
        form: Form,
        stream: Option<Arc<StreamDefinition>>,
        mut operands: Vec<Typed>,
        clauses: &Clauses,
    ) -> Result<Typed> {
        let k = match operands.as_slice() {
            [_] => Some(Value::Int(DEFAULT_K as i64)),
            [_, k] if k.data_type.as_ref().is_none_or(Type::is_integer) => {
                let data_type = k.data_type.clone().unwrap_or(Type::Int4);
                self.known_value(operands.remove(1), &data_type, "a count").ok()
            }
            [_, _] => None,
            _ => bail!(UndefinedFunction, "TopK takes a column and a count, both optional"),
        };
        let k = match k {
            Some(Value::Int(k @ 0..)) => k as usize,
            Some(Value::Null) if self.context.parameters.is_describing() => 0,
            _ => bail!(InvalidParameterValue, "the k of TopK must be a whole number that is not negative"),
        };
        if form == Form::Approximate && k > MAX_APPROXIMATE_K {
            bail!(InvalidParameterValue, "the k of approx_topk is at most {MAX_APPROXIMATE_K}");
        }
        let stop_words = stream.map_or_else(StopWords::english, |stream| stream.stop_words.clone());
        self.own_aggregate(
            Arc::new(TopK { name: format!("{name} {k}"), k, form, stop_words }),
            operands.remove(0),
            clauses,
        )
    }

    fn registered(&mut self, name: &str, operand: Typed, clauses: &Clauses) -> Result<Typed> {
        let aggregate = aggregate::named(name).ok_or_else(|| Error::internal("the aggregate is not registered"))?;
        self.own_aggregate(aggregate, operand, clauses)
    }

    fn own_aggregate(&mut self, aggregate: Arc<dyn Aggregate>, operand: Typed, clauses: &Clauses) -> Result<Typed> {
        let given = operand.data_type.clone();
        let operand = match aggregate.conversion(given.as_ref())? {
            Conversion::None => operand,
            Conversion::Cast(input, coercion) => self.convert(operand, &input, coercion)?,
            Conversion::Comparable if operand.settled_type().is_float() => operand,
            Conversion::Comparable if operand.data_type == Some(Type::Interval) => self.orderable(operand)?,
            Conversion::Comparable if has_spellings(&operand.settled_type()) => self.equatable(operand)?,
            Conversion::Comparable => operand,
            Conversion::Squarable => self.resolved(SQUARABLE, vec![operand])?,
        };
        let returns = aggregate.result_type(&given.clone().unwrap_or_else(|| operand.settled_type()))?;
        let vectorized = given.and_then(|given| aggregate.vectorized(&given));
        self.add_aggregate(vectorized.unwrap_or_else(|| aggregate::udf(aggregate)), vec![operand], returns, clauses)
    }

    fn borrowed_aggregate(
        &mut self,
        name: &str,
        operands: Vec<Typed>,
        returns: Type,
        clauses: &Clauses,
    ) -> Result<Typed> {
        let function = self.context.runtime.serial.aggregate_functions()[name].clone();
        self.add_aggregate(function, operands, returns, clauses)
    }

    /// The values as an array.
    fn collect(&mut self, value: Typed, clauses: &Clauses) -> Result<Typed> {
        if !clauses.is_distinct {
            return self.array_of(value, clauses);
        }
        // As in PostgreSQL, distinct values come out sorted.
        let options = clauses.order.first().map(|(_, options)| *options).unwrap_or_default();
        self.collect_sorted(value, &options, clauses)
    }

    /// The values as an array, in their own order. Sorting that takes far less memory than an ordered aggregate.
    fn collect_sorted(&mut self, value: Typed, options: &ast::OrderByOptions, clauses: &Clauses) -> Result<Typed> {
        let SortExpr { asc, nulls_first, expr: _ } = self.sort_key(value.clone(), options)?;
        let unordered = Clauses { order: Vec::new(), filter: clauses.filter.clone(), window: None, ..*clauses };
        let values = self.array_of(value, &unordered)?;
        self.resolved("sorted values", vec![values, Typed::boolean(lit(asc)), Typed::boolean(lit(nulls_first))])
    }

    fn array_of(&mut self, value: Typed, clauses: &Clauses) -> Result<Typed> {
        let element = value.settled_type();
        if matches!(element, Type::Array(_)) {
            return Err(Error::unsupported("an array of more than one dimension"));
        }
        self.borrowed_aggregate("array_agg", vec![value], Type::array_of(element), clauses)
    }

    fn collect_pairs(&mut self, operands: Vec<Typed>, clauses: &Clauses) -> Result<Typed> {
        let pair = self.record(["key", "value"].map(str::to_owned).into_iter().zip(operands).collect())?;
        self.collect(pair, clauses)
    }

    /// An expression of the innermost query that has only outer columns, as the query at some level has it.
    fn as_seen_from(&self, depth: usize, expr: Expr) -> Result<Expr> {
        if depth + 1 == self.levels.len() {
            return Ok(expr);
        }
        let own = self.owners.iter().filter(|(_, owner)| **owner == depth);
        nodes::substitute(
            expr,
            &own.map(|(column, _)| (column.clone(), column.clone().into())).collect::<HashMap<_, _>>(),
        )
    }

    fn add_aggregate(
        &mut self,
        function: Arc<AggregateUDF>,
        mut operands: Vec<Typed>,
        returns: Type,
        clauses: &Clauses,
    ) -> Result<Typed> {
        if clauses.is_distinct {
            operands = operands.into_iter().map(|operand| self.equatable(operand)).collect::<Result<_>>()?;
        }
        let types: Vec<_> = operands.iter().map(|operand| operand.settled_type().arrow()).collect();
        let given = function.return_type(&types)?;

        let mut arguments: Vec<_> = operands.into_iter().map(|operand| operand.expr).collect();
        short_circuit::guard_arguments(&mut arguments, clauses.filter.as_ref())?;
        let result = match &clauses.window {
            Some(window) => {
                self.add_window_aggregate(function, arguments, &types, clauses.filter.clone(), window, &given)?.into()
            }
            None => {
                let column = self.add_group_aggregate(function, arguments, clauses, &given)?;
                self.reference_to(clauses.depth, column, given.clone())
            }
        };
        Ok(Typed::new(in_type(result, &given, &returns), returns))
    }

    fn add_group_aggregate(
        &mut self,
        function: Arc<AggregateUDF>,
        arguments: Vec<Expr>,
        clauses: &Clauses,
        given: &arrow::datatypes::DataType,
    ) -> Result<Column> {
        let depth = clauses.depth;
        let order = if takes_order(&function) && !clauses.is_distinct { self.order_of(clauses)? } else { Vec::new() };
        let arguments =
            arguments.into_iter().map(|argument| self.as_seen_from(depth, argument)).collect::<Result<_>>()?;
        let filter = clauses.filter.clone().map(|filter| self.as_seen_from(depth, filter).map(Box::new)).transpose()?;
        let name = function.name().to_owned();
        let call = Expr::AggregateFunction(AggregateFunction::new_udf(
            function,
            arguments,
            clauses.is_distinct,
            filter,
            order,
            None,
        ));
        Ok(self.add_group_call(call, &name, depth, given))
    }

    fn add_group_call(&mut self, call: Expr, name: &str, depth: usize, given: &arrow::datatypes::DataType) -> Column {
        if let Some(column) = self.levels[depth].earlier(&self.levels[depth].aggregates, &call) {
            return column;
        }
        let column = self.fresh_column(name);
        self.levels[depth].aggregates.push((call, column.clone()));
        self.levels[depth].types.push((column.clone(), given.clone()));
        column
    }
}

/// The result of one of DataFusion's functions in the Arrow type that StarDB has for it.
pub(super) fn in_type(result: Expr, given: &arrow::datatypes::DataType, wanted: &Type) -> Expr {
    if *given == wanted.arrow() { result } else { Expr::Cast(Cast::new(Box::new(result), wanted.arrow())) }
}
