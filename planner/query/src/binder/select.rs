//! The rewrites that depend on a SELECT's own clauses: the names of its columns, a stream's
//! hidden columns, and the stream that TopK refers to.

use std::collections::HashSet;
use std::sync::Arc;

use stardb_functions::aggregate;
use stardb_functions::aggregate::topk::{DEFAULT_K, Form, MAX_APPROXIMATE_K, TopK};
use stardb_storage::text::StopWords;
use stardb_storage::{Relation, StreamDefinition, Type};
use stardb_syntax::ast::{self, Expr, Ident, SelectItem, SetExpr, TableFactor};
use stardb_syntax::{function_name, normalise, relation_name, resolve_type};
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail, type_oid};

use super::forms::{argument_list, arguments, cast, keep_frame, keep_number, quoted};
use super::rewrite::Rewritten;
use crate::PlanContext;
use crate::scan::source::hidden_columns;

/// Separates a column's name from the number that makes it unique, as DataFusion demands.
const MARK: char = '\u{2}';

pub fn output_name(field: &str) -> &str {
    field.split(MARK).next().unwrap_or(field)
}

pub(super) fn without_marks(text: &str) -> String {
    text.replace(MARK, "#")
}

/// An entry of a FROM clause.
struct Source {
    qualifier: Option<Ident>,
    stream: Option<Arc<StreamDefinition>>,
}

struct Cte {
    name: String,
    /// Its own query, until that has been left and the name has become visible.
    defining: Option<*const ast::Query>,
}

#[derive(Default)]
pub(super) struct Scopes {
    /// For each open query, its common table expressions.
    queries: Vec<Vec<Cte>>,
    /// For each open SELECT, its FROM clause.
    selects: Vec<Vec<Source>>,
    /// The FROM clause that was left last, which an ORDER BY refers to.
    left: Vec<Source>,
}

impl Scopes {
    pub fn enter_query(&mut self, query: &mut ast::Query) -> Result<()> {
        if !query.locks.is_empty() {
            return Err(Error::unsupported("FOR UPDATE or FOR SHARE"));
        }
        if let Some(fetch) = query.fetch.take_if(|fetch| !fetch.with_ties && !fetch.percent) {
            let limit = Some(fetch.quantity.unwrap_or(Expr::value(ast::Value::Number("1".to_owned(), false))));
            let offset = match query.limit_clause.take() {
                Some(ast::LimitClause::LimitOffset { offset, .. }) => offset,
                _ => None,
            };
            query.limit_clause = Some(ast::LimitClause::LimitOffset { limit, offset, limit_by: Vec::new() });
        }
        let mut ordered_by = HashSet::new();
        if let Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), .. }) = &mut query.order_by {
            for key in keys {
                keep_number(&mut key.expr);
                if let Expr::Identifier(name) = &key.expr {
                    ordered_by.insert(normalise(name));
                }
            }
        }
        name_columns(&mut query.body, &ordered_by, self.queries.is_empty());
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        self.queries.push(
            ctes.map(|cte| Cte { name: normalise(&cte.alias.name), defining: Some(&raw const *cte.query) }).collect(),
        );
        Ok(())
    }

    pub fn leave_query(&mut self, query: &ast::Query) {
        self.queries.pop();
        for cte in self.queries.last_mut().into_iter().flatten() {
            cte.defining.take_if(|defining| std::ptr::eq(*defining, query));
        }
    }

    pub fn enter_select(
        &mut self,
        select: &mut ast::Select,
        context: &PlanContext,
        rewritten: &Rewritten,
    ) -> Result<()> {
        if select.into.is_some() {
            return Err(Error::unsupported("SELECT INTO").hint("Use CREATE TABLE ... AS."));
        }
        let mut sources = Vec::new();
        let mut merges_columns = false;
        for from in &select.from {
            self.collect_sources(from, context, &mut sources, &mut merges_columns);
        }
        let hidden = |source: &Source| -> Vec<String> {
            let names = source.stream.iter().flat_map(|stream| hidden_columns(stream));
            names.filter(|name| rewritten.mentioned.contains(*name)).map(str::to_owned).collect()
        };
        hide_from_wildcards(select, &sources, hidden, merges_columns)?;

        if let ast::GroupByExpr::Expressions(keys, _) = &mut select.group_by {
            for key in keys {
                // `date_trunc('hour', time) AS hour ... GROUP BY hour` means the alias.
                if let Expr::Identifier(name) = &*key
                    && sources.iter().any(|source| hidden(source).contains(&normalise(name)))
                    && let Some(expr) = select.projection.iter().find_map(|item| aliased(item, &normalise(name)))
                {
                    *key = expr.clone();
                } else {
                    keep_number(key);
                }
            }
        }
        if let Some(ast::Distinct::On(keys)) = &mut select.distinct {
            keys.iter_mut().for_each(keep_number);
        }
        for window in &mut select.named_window {
            if let ast::NamedWindowExpr::WindowSpec(window) = &mut window.1 {
                keep_frame(window);
            }
        }
        self.selects.push(sources);
        Ok(())
    }

    pub fn leave_select(&mut self) {
        self.left = self.selects.pop().unwrap_or_default();
    }

    fn collect_sources(
        &mut self,
        from: &ast::TableWithJoins,
        context: &PlanContext,
        sources: &mut Vec<Source>,
        merges_columns: &mut bool,
    ) {
        *merges_columns |= from.joins.iter().any(merges);
        for factor in std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)) {
            let (alias, name) = match factor {
                TableFactor::NestedJoin { table_with_joins, alias: None } => {
                    self.collect_sources(table_with_joins, context, sources, merges_columns);
                    continue;
                }
                TableFactor::Table { name, alias, args, .. } => (alias, Some(name).filter(|_| args.is_none())),
                TableFactor::Derived { alias, .. }
                | TableFactor::UNNEST { alias, .. }
                | TableFactor::NestedJoin { alias, .. } => (alias, None),
                _ => (&None, None),
            };
            let is_cte =
                |name: &String| self.queries.iter().flatten().any(|cte| cte.name == *name && cte.defining.is_none());
            let stream = name.and_then(|name| relation_name(name).ok()).filter(|name| !is_cte(name)).and_then(|name| {
                match context.eval.snapshot.relation(&name) {
                    Some(Relation::Stream(stream)) => Some(stream.definition.clone()),
                    _ => None,
                }
            });
            let own_name = name.and_then(|name| name.0.last()?.as_ident().cloned());
            sources.push(Source { qualifier: alias.as_ref().map(|alias| alias.name.clone()).or(own_name), stream });
        }
    }

    /// Rewrites a call of TopK to one of an aggregate that knows its `k` and stop words.
    pub fn top_k(
        &mut self,
        function: &mut ast::Function,
        form: Form,
        context: &PlanContext,
        rewritten: &mut Rewritten,
    ) -> Result<()> {
        let is_k = |expr: &Expr| matches!(expr, Expr::Value(value) if matches!(value.value, ast::Value::Number(..) | ast::Value::Placeholder(_)));
        let (column, k) = match arguments(function)?[..] {
            [] => (None, None),
            [k] if is_k(k) || matches!(k, Expr::UnaryOp { .. }) => (None, Some(k)),
            [column] => (Some(column), None),
            [column, k] => (Some(column), Some(k)),
            _ => bail!(UndefinedFunction, "TopK takes a column and a count, both optional"),
        };
        let k = k.map_or(Ok(DEFAULT_K), |k| constant_k(k, context))?;
        if form == Form::Approximate && k > MAX_APPROXIMATE_K {
            bail!(InvalidParameterValue, "the k of approx_topk is at most {MAX_APPROXIMATE_K}");
        }

        let sources = self.selects.last().filter(|_| self.selects.len() >= self.queries.len()).unwrap_or(&self.left);
        let wanted = match column {
            Some(Expr::CompoundIdentifier(names)) => names.iter().nth_back(1).map(normalise),
            _ => None,
        };
        let mut streams =
            sources.iter().filter_map(|source| Some((source.qualifier.as_ref()?, source.stream.as_ref()?)));
        let mut streams = streams.by_ref().filter(|(qualifier, stream)| match &wanted {
            Some(wanted) => normalise(qualifier) == *wanted,
            None => column.is_some() || stream.indexed.keywords.is_some(),
        });
        let found = streams.next();
        let other = streams.next();
        // Over a subquery it refers to the stream that the subquery reads.
        let stream = found.map(|(_, stream)| stream.clone()).or_else(|| first_stream(context, rewritten));
        let text =
            match (column, stream.as_ref().and_then(|stream| Some(&stream.columns[stream.indexed.keywords?].name))) {
                (Some(column), _) => column.clone(),
                (None, Some(_)) if other.is_some() => bail!(
                    AmbiguousColumn,
                    "TopK() could mean more than one stream: name a column, as in TopK(a.text, 10)"
                ),
                (None, Some(keywords)) => match found {
                    Some((qualifier, _)) => Expr::CompoundIdentifier(vec![qualifier.clone(), quoted(keywords)]),
                    None => Expr::Identifier(quoted(keywords)),
                },
                (None, None) => bail!(
                    UndefinedColumn,
                    "TopK() needs a stream with a keywords column: name a column, as in TopK(title, 10)"
                ),
            };
        let name =
            format!("{} {k}{MARK}{}", function_name(&function.name), stream.as_ref().map_or("", |stream| &stream.name));
        let stop_words = stream.map_or_else(StopWords::english, |stream| stream.stop_words.clone());
        let aggregate = aggregate::udf(Arc::new(TopK { name: name.clone(), k, form, stop_words }));
        function.name = quoted(&name).into();
        function.args = argument_list(vec![text]);
        rewritten.aggregates.insert(name, aggregate);
        Ok(())
    }
}

/// The first stream that the statement names anywhere.
fn first_stream(context: &PlanContext, rewritten: &Rewritten) -> Option<Arc<StreamDefinition>> {
    rewritten.relations.iter().find_map(|name| match context.eval.snapshot.relation(name)? {
        Relation::Stream(stream) => Some(stream.definition.clone()),
        _ => None,
    })
}

fn constant_k(k: &Expr, context: &PlanContext) -> Result<usize> {
    let value = match k {
        Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) => {
            digits.parse::<i64>().ok().into()
        }
        Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(name), .. }) => {
            let index = context.parameters.index(name)?;
            context.parameters.infer(index, &Type::Int4);
            if context.parameters.is_describing() { Value::Int(0) } else { context.parameters.value(index) }
        }
        _ => Value::Null,
    };
    match value {
        Value::Int(k @ 0..) => Ok(k as usize),
        _ => bail!(InvalidParameterValue, "the k of TopK must be a whole number that is not negative"),
    }
}

fn merges(join: &ast::Join) -> bool {
    use ast::JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
    match &join.join_operator {
        Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on) => {
            matches!(on, ast::JoinConstraint::Using(_) | ast::JoinConstraint::Natural)
        }
        _ => false,
    }
}

fn aliased<'a>(item: &'a SelectItem, name: &str) -> Option<&'a Expr> {
    match item {
        SelectItem::ExprWithAlias { expr, alias } if output_name(&normalise(alias)) == name => Some(expr),
        _ => None,
    }
}

/// Keeps `*` from showing the hidden columns that the query names elsewhere.
fn hide_from_wildcards(
    select: &mut ast::Select,
    sources: &[Source],
    hidden: impl Fn(&Source) -> Vec<String>,
    merges_columns: bool,
) -> Result<()> {
    if sources.iter().all(|source| hidden(source).is_empty()) {
        return Ok(());
    }
    let without = |names: Vec<String>| ast::WildcardAdditionalOptions {
        opt_exclude: (!names.is_empty())
            .then(|| ast::ExcludeSelectItem::Multiple(names.iter().map(|name| quoted(name).into()).collect())),
        ..Default::default()
    };
    let all_of = |qualifier: &Ident, source: &Source| {
        let kind = ast::SelectItemQualifiedWildcardKind::ObjectName(qualifier.clone().into());
        SelectItem::QualifiedWildcard(kind, without(hidden(source)))
    };
    for item in std::mem::take(&mut select.projection) {
        match &item {
            SelectItem::Wildcard(_) if merges_columns || sources.iter().any(|source| source.qualifier.is_none()) => {
                select.projection.push(SelectItem::Wildcard(without(sources.iter().flat_map(&hidden).collect())));
            }
            SelectItem::Wildcard(_) => {
                select
                    .projection
                    .extend(sources.iter().filter_map(|source| Some(all_of(source.qualifier.as_ref()?, source))));
            }
            SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                let name = relation_name(name)?;
                let found = sources.iter().find_map(|source| {
                    Some(all_of(source.qualifier.as_ref().filter(|found| normalise(found) == name)?, source))
                });
                select.projection.push(found.unwrap_or(item));
            }
            _ => select.projection.push(item),
        }
    }
    Ok(())
}

/// Gives each column PostgreSQL's name for it.
///
/// DataFusion lets an alias hide a column of the input, and wants no name twice. So a name gets a
/// mark if it repeats, and at the top, where only ORDER BY can refer to it, whenever it is implied.
fn name_columns(body: &mut SetExpr, ordered_by: &HashSet<String>, at_top: bool) {
    let select = match body {
        SetExpr::Select(select) => select,
        SetExpr::SetOperation { left, right, .. } => {
            name_columns(left, ordered_by, at_top);
            return name_columns(right, &HashSet::new(), true);
        }
        _ => return,
    };
    let is_column = |expr: &Expr| matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_));
    let has_wildcard = select
        .projection
        .iter()
        .any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
    let mut grouped_by = HashSet::new();
    if let ast::GroupByExpr::Expressions(keys, _) = &select.group_by {
        grouped_by.extend(
            keys.iter().filter_map(|key| if let Expr::Identifier(name) = key { Some(normalise(name)) } else { None }),
        );
    }
    let mut taken = HashSet::new();
    for (position, item) in select.projection.iter_mut().enumerate() {
        let (expr, name, implied) = match &*item {
            SelectItem::UnnamedExpr(expr) => (expr, implied_name(expr).unwrap_or_else(|| "?column?".to_owned()), true),
            SelectItem::ExprWithAlias { expr, alias } => (expr, normalise(alias), false),
            _ => continue,
        };
        let plain_column = implied && is_column(expr);
        let is_key = !plain_column && (ordered_by.contains(&name) || grouped_by.contains(&name));
        let referred_to = !at_top || is_key || (plain_column || !implied) && !has_wildcard;
        let alias = match referred_to && taken.insert(name.clone()) {
            true if plain_column && !matches!(name.as_str(), "current_schema" | "current_role") => continue,
            true => name,
            false => format!("{name}{MARK}{position}"),
        };
        let is_reference = match expr {
            Expr::Cast { data_type, .. } => crate::catalog::reference_type(data_type).is_some(),
            Expr::Function(function) => function_name(&function.name).starts_with("to_reg"),
            _ => false,
        };
        let expr = if is_reference && at_top { cast(expr.clone(), &Type::Text) } else { expr.clone() };
        *item = SelectItem::ExprWithAlias { expr, alias: quoted(&alias) };
    }
}

/// A name that a cast or a CASE round the expression keeps.
fn firm_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Cast { expr, .. } | Expr::Nested(expr) => firm_name(expr),
        Expr::Case { else_result, .. } => firm_name(else_result.as_deref()?),
        Expr::TypedString(_) | Expr::Interval(_) => None,
        _ => implied_name(expr),
    }
}

fn implied_name(expr: &Expr) -> Option<String> {
    let type_name = |written: &ast::DataType| match crate::catalog::reference_type(written) {
        Some(name) => Some(name.to_owned()),
        None => Some(type_oid::entry_of(&resolve_type(written).ok()?).name.to_owned()),
    };
    let word = |name: &str| Some(name.to_owned());
    match expr {
        Expr::Identifier(name) => Some(normalise(name)),
        Expr::CompoundIdentifier(names) => names.last().map(normalise),
        Expr::Function(function) => function_name(&function.name).rsplit('.').next().map(str::to_owned),
        Expr::Nested(inner) | Expr::Collate { expr: inner, .. } => implied_name(inner),
        Expr::Cast { expr, data_type, .. } => firm_name(expr).or_else(|| type_name(data_type)),
        Expr::TypedString(typed) => type_name(&typed.data_type),
        Expr::CompoundFieldAccess { root, access_chain } => {
            let field = access_chain
                .iter()
                .rev()
                .find_map(|access| if let ast::AccessExpr::Dot(field) = access { Some(field) } else { None });
            implied_name(field.unwrap_or(root))
        }
        Expr::Subquery(query) => match query.body.as_select()?.projection.first()? {
            SelectItem::UnnamedExpr(expr) => implied_name(expr),
            SelectItem::ExprWithAlias { alias, .. } => Some(normalise(alias)),
            _ => None,
        },
        Expr::Case { .. } => firm_name(expr).or_else(|| word("case")),
        Expr::Interval(_) => word("interval"),
        Expr::Array(_) => word("array"),
        Expr::Exists { negated: false, .. } => word("exists"),
        Expr::Extract { .. } => word("extract"),
        Expr::AtTimeZone { .. } => word("timezone"),
        Expr::Ceil { .. } => word("ceil"),
        Expr::Floor { .. } => word("floor"),
        Expr::Position { .. } => word("position"),
        Expr::Overlay { .. } => word("overlay"),
        Expr::Substring { shorthand, .. } => word(if *shorthand { "substr" } else { "substring" }),
        Expr::Trim { trim_where: Some(ast::TrimWhereField::Leading), .. } => word("ltrim"),
        Expr::Trim { trim_where: Some(ast::TrimWhereField::Trailing), .. } => word("rtrim"),
        Expr::Trim { .. } => word("btrim"),
        _ => None,
    }
}
