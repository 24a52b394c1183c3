//! Remembers how DataFusion resolved a SELECT, for others that differ only in numbers, parameters and the
//! strings in WHERE.
//!
//! A template holds no rows. Its relations and regions are looked up at each use, and must be as they were.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{AggregateUDF, Expr, LogicalPlan, LogicalTableSource};
use parking_lot::Mutex;
use stardb_storage::{Relation, Snapshot, Type};
use stardb_syntax::ast::{self, Visit, Visitor};
use stardb_syntax::relation_name;
use stardb_types::Result;

use super::provider::{Provider, ROW_ID};

/// All templates are dropped when they take this much, and one that would take an eighth is not kept.
const MAX_BYTES: usize = 16 << 20;
/// About what a template takes for each byte of its query, and for each column of each of its plan's nodes.
const BYTES_PER_CHARACTER: usize = 128;
const BYTES_PER_COLUMN: usize = 256;
const MAX_EXPRESSIONS: usize = 500;
/// Followed by a number, it stands for a string. No query can hold it.
const MARK: char = '\0';

/// A query with marks for its strings, and the types of its placeholders.
type Key = (ast::Query, Vec<Option<Type>>);

struct Template {
    plan: LogicalPlan,
    casts: HashMap<String, Type>,
    aggregates: HashMap<String, Arc<AggregateUDF>>,
    regions: Vec<(String, Vec<u8>)>,
    bytes: usize,
}

/// The templates, and about how much memory they take.
#[derive(Default)]
pub(super) struct Templates(Mutex<(HashMap<Key, Arc<Template>>, usize)>);

impl Templates {
    /// The same as [`Provider::plan`].
    pub fn plan(&self, mut query: ast::Query, provider: &Provider) -> Result<LogicalPlan> {
        let mut plain = Plain { snapshot: &provider.context.eval.snapshot, is_within: false, expressions: 0 };
        // The select list of an UPDATE has its new values, which seldom come again.
        let is_update = provider.rewritten.mentioned.contains(ROW_ID);
        if is_update || !provider.context.eval.settings.is_on("star.use_indexes") || query.visit(&mut plain).is_break()
        {
            return provider.plan(query);
        }
        let mut strings = Vec::new();
        for_each_string(&mut query, |text| strings.push(std::mem::replace(text, format!("{MARK}{}", strings.len()))));
        let key = (query, provider.rewritten.slot_types(provider.context).collect());
        let known = self.0.lock().0.get(&key).cloned();
        let filled = known.and_then(|template| template.fill(&strings, provider));
        if let Some(plan) = filled.or_else(|| self.add(&key, provider)?.fill(&strings, provider)) {
            return Ok(plan);
        }
        // An error is to quote the strings.
        let mut query = key.0;
        let mut strings = strings.into_iter();
        for_each_string(&mut query, |text| *text = strings.next().unwrap_or_default());
        provider.plan(query)
    }

    fn add(&self, key: &Key, provider: &Provider) -> Option<Arc<Template>> {
        let mut bytes = BYTES_PER_CHARACTER * key.0.to_string().len();
        let without_rows = |mut node: LogicalPlan| {
            bytes += BYTES_PER_COLUMN * node.schema().fields().len();
            if let LogicalPlan::TableScan(scan) = &mut node {
                scan.source = Arc::new(LogicalTableSource::new(scan.source.schema()));
            }
            Ok(Transformed::yes(node))
        };
        let plan = provider.plan(key.0.clone()).ok()?.transform_up(without_rows).ok()?.data;
        let rewritten = provider.rewritten;
        let regions = provider.regions();
        bytes += regions.iter().map(|(_, value)| 2 * value.len()).sum::<usize>();
        let casts = rewritten.casts.clone();
        let aggregates = rewritten.aggregates.clone();
        let template = Arc::new(Template { plan, casts, aggregates, regions, bytes });
        if bytes <= MAX_BYTES / 8 {
            let mut kept = self.0.lock();
            let dropped = (kept.1 + bytes > MAX_BYTES).then(|| std::mem::take(&mut *kept));
            let replaced = kept.0.insert(key.clone(), template.clone());
            kept.1 = kept.1 + bytes - replaced.map_or(0, |template| template.bytes);
            // The lock goes first.
            drop((kept, dropped));
        }
        Some(template)
    }
}

impl Template {
    /// The plan for some strings, unless something that it rests on has changed.
    fn fill(&self, strings: &[String], provider: &Provider) -> Option<LogicalPlan> {
        let mut is_same = self.casts == provider.rewritten.casts && self.aggregates == provider.rewritten.aggregates;
        let mut filled = 0;
        let mut fill_string = |mut expr| {
            if let Expr::Literal(ScalarValue::Utf8(Some(text)), _) = &mut expr
                && let Some(string) =
                    text.strip_prefix(MARK).and_then(|number| strings.get(number.parse::<usize>().ok()?))
            {
                text.clone_from(string);
                filled += 1;
            }
            Ok(Transformed::yes(expr))
        };
        let fill_node = |mut node| {
            match &mut node {
                LogicalPlan::TableScan(scan) => {
                    let source = provider.source(&scan.table_name)?;
                    is_same &= source.schema() == scan.source.schema();
                    scan.source = source;
                }
                LogicalPlan::Filter(filter) => {
                    filter.predicate = std::mem::take(&mut filter.predicate).transform_up(&mut fill_string)?.data;
                }
                _ => {}
            }
            Ok(Transformed::yes(node))
        };
        let plan = self.plan.clone().transform_up(fill_node).ok()?.data;
        let is_kept = |(name, value): &(String, Vec<u8>)| provider.context.region(name).as_ref() == Some(value);
        (is_same && filled == strings.len() && self.regions.iter().all(is_kept)).then_some(plan)
    }
}

fn for_each_string(query: &mut ast::Query, mut visit: impl FnMut(&mut String)) {
    let ast::SetExpr::Select(select) = &mut *query.body else { return };
    _ = ast::visit_expressions_mut(&mut select.selection, |expr| {
        if let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. }) = expr {
            visit(text);
        }
        ControlFlow::<()>::Continue(())
    });
}

/// Stops at anything but one short SELECT from streams and tables.
struct Plain<'a> {
    snapshot: &'a Snapshot,
    is_within: bool,
    expressions: usize,
}

fn go_on_if(condition: bool) -> ControlFlow<()> {
    if condition { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

impl Visitor for Plain<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let has_rows = matches!(&*query.body, ast::SetExpr::Select(select) if !select.from.is_empty());
        go_on_if(has_rows && !std::mem::replace(&mut self.is_within, true))
    }

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<()> {
        self.expressions += 1;
        go_on_if(self.expressions <= MAX_EXPRESSIONS)
    }

    fn pre_visit_table_factor(&mut self, factor: &ast::TableFactor) -> ControlFlow<()> {
        let ast::TableFactor::Table { name, args: None, .. } = factor else { return ControlFlow::Break(()) };
        let relation = relation_name(name).ok().and_then(|name| self.snapshot.relation(&name));
        go_on_if(matches!(relation, Some(Relation::Stream(_) | Relation::Table(_))))
    }
}
