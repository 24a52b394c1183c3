//! Bounds what a statement grows to when it is planned, which can double at each level.
//!
//! Each use of a WITH query is replaced by that query, and some expressions repeat an operand, as `x BETWEEN a AND b` does.

use std::collections::HashMap;
use std::ops::ControlFlow;

use stardb_syntax::ast::{self, Visit, Visitor};
use stardb_syntax::{function_name, normalise, relation_name};
use stardb_types::{Code, Result, bail};

const MAX_RELATIONS: usize = 2000;
/// How often an operand may be repeated by the expressions that it is nested in.
const MAX_COPIES: usize = 1024;
/// The optimiser goes through a scalar subquery twice for each one that it is in.
const MAX_SUBQUERY_DEPTH: usize = 14;

#[derive(Default)]
struct Counter {
    /// The name of each WITH query, by its address.
    names: HashMap<*const ast::Query, String>,
    /// The relations that each name stands for. Of two that are alike, the larger counts.
    sizes: HashMap<String, usize>,
    /// The relations so far in each query that is being visited.
    open: Vec<usize>,
}

impl Counter {
    fn add(&mut self, relations: usize) -> ControlFlow<()> {
        let Some(sum) = self.open.last_mut() else { return ControlFlow::Continue(()) };
        *sum += relations;
        if *sum > MAX_RELATIONS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Visitor for Counter {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        for table in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.names.insert(&raw const *table.query, normalise(&table.alias.name));
        }
        self.open.push(0);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let relations = self.open.pop().unwrap_or_default();
        let Some(name) = self.names.remove(&std::ptr::from_ref(query)) else { return self.add(relations) };
        let size = self.sizes.entry(name).or_insert(1);
        *size = relations.max(*size);
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, name: &ast::ObjectName) -> ControlFlow<()> {
        if self.sizes.is_empty() {
            return ControlFlow::Continue(());
        }
        let size = relation_name(name).ok().and_then(|name| self.sizes.get(&name).copied());
        self.add(size.unwrap_or(1))
    }
}

#[derive(Default)]
struct Copies {
    /// How many times some operands are repeated, by their addresses.
    repeated: HashMap<*const ast::Expr, usize>,
    /// The copies of each expression that is being visited.
    open: Vec<usize>,
    subqueries: usize,
}

fn is_coalesce(expr: &ast::Expr) -> bool {
    matches!(expr, ast::Expr::Function(call) if function_name(&call.name) == "coalesce")
}

/// The operands that an expression repeats, and how often.
fn repeated_operands(expr: &ast::Expr) -> (Vec<&ast::Expr>, usize) {
    match expr {
        ast::Expr::Between { expr, .. } => (vec![expr], 2),
        ast::Expr::Case { operand: Some(operand), conditions, .. } => (vec![operand], conditions.len()),
        ast::Expr::Function(ast::Function { args: ast::FunctionArguments::List(list), .. }) if is_coalesce(expr) => {
            let tested = list.args.iter().rev().skip(1).filter_map(|argument| match argument {
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(operand)) => Some(operand),
                _ => None,
            });
            (tested.filter(|operand| !is_coalesce(operand)).collect(), 2)
        }
        _ => (Vec::new(), 1),
    }
}

impl Visitor for Copies {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &ast::Expr) -> ControlFlow<()> {
        let own = self.repeated.remove(&std::ptr::from_ref(expr)).unwrap_or(1);
        let copies = own * self.open.last().unwrap_or(&1);
        let (operands, times) = repeated_operands(expr);
        self.subqueries += usize::from(matches!(expr, ast::Expr::Subquery(_)));
        if copies > 1 && times > 1 && copies * times > MAX_COPIES || self.subqueries > MAX_SUBQUERY_DEPTH {
            return ControlFlow::Break(());
        }
        self.repeated.extend(operands.into_iter().map(|operand| (std::ptr::from_ref(operand), times)));
        self.open.push(copies);
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &ast::Expr) -> ControlFlow<()> {
        self.subqueries -= usize::from(matches!(expr, ast::Expr::Subquery(_)));
        self.open.pop();
        ControlFlow::Continue(())
    }
}

pub(super) fn check(node: &impl Visit) -> Result<()> {
    if node.visit(&mut Counter::default()).is_break() {
        bail!(StatementTooComplex, "the query reads more than {MAX_RELATIONS} relations through its WITH queries");
    }
    if node.visit(&mut Copies::default()).is_break() {
        let error =
            Code::StatementTooComplex.error("COALESCE, BETWEEN, CASE or scalar subqueries are nested too deeply");
        return Err(error.hint("Compute the inner values in a subquery in FROM."));
    }
    Ok(())
}
