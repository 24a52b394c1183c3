//! The parser's PostgreSQL dialect, without the backtracking that doubles its time at each level of nesting.
//!
//! sqlparser's own dialect first tries each argument of a call as an argument's name, for a syntax that PostgreSQL 15
//! lacks. Other backtracking is bounded by a budget of operands for the whole text.

use std::any::TypeId;
use std::cell::Cell;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};

use crate::forms;

/// The budget of operands to parse is `OPERANDS_PER_TOKEN` for each token of the text, plus `SPARE_OPERANDS`.
const OPERANDS_PER_TOKEN: usize = 20;
const SPARE_OPERANDS: usize = 50_000;

thread_local!(static OPERANDS_LEFT: Cell<usize> = const { Cell::new(0) });

#[derive(Debug)]
pub(super) struct StarDialect(());

impl StarDialect {
    /// The dialect for a text of some tokens, which this thread is about to parse.
    pub fn for_tokens(count: usize) -> &'static Self {
        OPERANDS_LEFT.set(OPERANDS_PER_TOKEN * count + SPARE_OPERANDS);
        &Self(())
    }
}

macro_rules! as_in_postgresql {
    ($($method:ident($($argument:ident: $type:ty)?) -> $result:ty;)*) => {
        $(fn $method(&self $(, $argument: $type)?) -> $result {
            PostgreSqlDialect {}.$method($($argument)?)
        })*
    };
}

impl Dialect for StarDialect {
    fn dialect(&self) -> TypeId {
        TypeId::of::<PostgreSqlDialect>()
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        // `RecursionLimitExceeded` is the only error after which the parser does not backtrack.
        let Some(left) = OPERANDS_LEFT.get().checked_sub(1) else {
            return Some(Err(ParserError::RecursionLimitExceeded));
        };
        OPERANDS_LEFT.set(left);
        forms::prefix(parser).transpose()
    }

    fn supports_named_fn_args_with_assignment_operator(&self) -> bool {
        true
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, _: u8) -> Option<Result<Expr, ParserError>> {
        forms::infix(parser, left).transpose()
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        forms::precedence(parser).map(Ok).or_else(|| PostgreSqlDialect {}.get_next_precedence(parser))
    }

    as_in_postgresql! {
        identifier_quote_style(identifier: &str) -> Option<char>;
        is_delimited_identifier_start(character: char) -> bool;
        is_identifier_start(character: char) -> bool;
        is_identifier_part(character: char) -> bool;
        is_custom_operator_part(character: char) -> bool;
        is_reserved_for_identifier(keyword: Keyword) -> bool;

        prec_value(precedence: Precedence) -> u8;
        supports_unicode_string_literal() -> bool;
        supports_filter_during_aggregation() -> bool;
        supports_group_by_expr() -> bool;
        allow_extract_custom() -> bool;
        allow_extract_single_quotes() -> bool;
        supports_create_index_with_clause() -> bool;
        supports_explain_with_utility_options() -> bool;
        supports_listen_notify() -> bool;
        supports_factorial_operator() -> bool;
        supports_bitwise_shift_operators() -> bool;
        supports_comment_on() -> bool;
        supports_load_extension() -> bool;
        supports_empty_projections() -> bool;
        supports_nested_comments() -> bool;
        supports_string_escape_constant() -> bool;
        supports_numeric_literal_underscores() -> bool;
        supports_array_typedef_with_brackets() -> bool;
        supports_geometric_types() -> bool;
        supports_set_names() -> bool;
        supports_alter_column_type_using() -> bool;
        supports_notnull_operator() -> bool;
        supports_interval_options() -> bool;
        supports_insert_table_alias() -> bool;
        supports_create_table_like_parenthesized() -> bool;
        supports_select_wildcard_with_alias() -> bool;
        supports_comma_separated_trim() -> bool;
        supports_xml_expressions() -> bool;
        supports_comment_optimizer_hint() -> bool;
    }
}
