//! The forms of expression that sqlparser lacks, or gives another precedence than PostgreSQL does.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, Ident, UnaryOperator};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use crate::spelling::is_one_of;

type Parsed = Result<Option<Expr>, ParserError>;

/// The prefixes of an [`Expr::Prefixed`]: an array that stands for its elements among a call's arguments, and the first
/// element of a GROUP BY DISTINCT.
pub const VARIADIC: &str = "VARIADIC";
pub const DISTINCT: &str = "DISTINCT";

// These lie among the precedences of sqlparser's PostgreSQL dialect.
const SIGN: u8 = 115;
const OTHER_OPERATOR: u8 = 70;
const STAR_OPERATOR: u8 = 65;
const BETWEEN: u8 = 60;
const IS: u8 = 40;
const NOT: u8 = 30;

/// The types that the parser does not know, and that may stand before a string.
const TYPES: &[&str] = &["geometry", "geography", "box2d", "box3d", "name", "oid", "bpchar", "h3index", "regtype"];

fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(ast::Function {
        name: Ident::new(name).into(),
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

fn ahead<'a>(parser: &'a Parser, count: usize) -> &'a Token {
    &parser.peek_nth_token_ref(count).token
}

fn parenthesised<T>(
    parser: &mut Parser,
    inside: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> Result<T, ParserError> {
    parser.expect_token(&Token::LParen)?;
    let parsed = inside(parser)?;
    parser.expect_token(&Token::RParen)?;
    Ok(parsed)
}

/// Passes over a word, and parses what is in the parentheses after it.
fn arguments<T>(
    parser: &mut Parser,
    inside: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
) -> Result<T, ParserError> {
    parser.advance_token();
    parenthesised(parser, inside)
}

pub(crate) fn prefix(parser: &mut Parser) -> Parsed {
    let next = ahead(parser, 0);
    let unary = match next {
        Token::Minus => Some((UnaryOperator::Minus, SIGN)),
        Token::Plus => Some((UnaryOperator::Plus, SIGN)),
        Token::Tilde => Some((UnaryOperator::BitwiseNot, OTHER_OPERATOR)),
        Token::AtSign => Some((UnaryOperator::PGAbs, OTHER_OPERATOR)),
        Token::PGSquareRoot => Some((UnaryOperator::PGSquareRoot, OTHER_OPERATOR)),
        Token::PGCubeRoot => Some((UnaryOperator::PGCubeRoot, OTHER_OPERATOR)),
        Token::Word(_) if is_one_of(next, &["NOT"]) && is_one_of(ahead(parser, 1), &["EXISTS"]) => {
            Some((UnaryOperator::Not, NOT))
        }
        Token::LParen | Token::Word(_) => None,
        _ => return Ok(None),
    };
    if let Some((op, precedence)) = unary {
        parser.advance_token();
        return Ok(Some(Expr::UnaryOp { op, expr: Box::new(parser.parse_subexpr(precedence)?) }));
    }
    let is_call = *ahead(parser, 1) == Token::LParen;
    let is = |word: &str| is_one_of(next, &[word]);
    Ok(Some(match next {
        Token::LParen if *ahead(parser, 1) == Token::RParen => parenthesised(parser, |_| Ok(Expr::Tuple(Vec::new())))?,
        // The parser has taken the parenthesis after ANY or ALL for the start of an array.
        Token::LParen
            if parser.index() > 1
                && is_one_of(&parser.token_at(parser.index() - 2).token, &["ANY", "SOME", "ALL"])
                && parser.get_current_token().token == Token::LParen
                && starts_set_operation(parser, parser.index() - 1) =>
        {
            Expr::Subquery(parser.parse_query()?)
        }
        _ if is("INTERVAL") && is_call && matches!(ahead(parser, 4), Token::SingleQuotedString(_)) => {
            let data_type = parser.parse_data_type()?;
            Expr::TypedString(ast::TypedString { data_type, value: parser.parse_value()?, uses_odbc_syntax: false })
        }
        Token::LParen
            if is_call && starts_set_operation(parser, parser.index())
                || is_one_of(ahead(parser, 1), &["VALUES"]) && *ahead(parser, 2) == Token::LParen =>
        {
            Expr::Subquery(parenthesised(parser, |parser| parser.parse_query())?)
        }
        _ if is_call && is("ROW") => Expr::Tuple(arguments(parser, |parser| {
            parser.parse_comma_separated0(Parser::parse_wildcard_expr, Token::RParen)
        })?),
        _ if is("GROUPING") && is_one_of(ahead(parser, 1), &["SETS"]) => {
            parser.advance_token();
            let sets = arguments(parser, |parser| parser.parse_comma_separated(Parser::parse_expr))?;
            Expr::GroupingSets(sets.into_iter().map(|set| vec![set]).collect())
        }
        _ if is(VARIADIC) || is(DISTINCT) && is_one_of(&parser.get_current_token().token, &["BY"]) => {
            let prefix = Ident::new(parser.next_token().to_string().to_ascii_uppercase());
            Expr::Prefixed { prefix, value: Box::new(parser.parse_expr()?) }
        }
        _ if matches!(ahead(parser, 1), Token::SingleQuotedString(_)) && is_one_of(next, TYPES) => {
            let data_type = parser.parse_data_type()?;
            Expr::TypedString(ast::TypedString { data_type, value: parser.parse_value()?, uses_odbc_syntax: false })
        }
        _ if is_call
            && is("TRIM")
            && is_one_of(ahead(parser, 3), &["FROM"])
            && is_one_of(ahead(parser, 2), &["BOTH", "LEADING", "TRAILING"]) =>
        {
            arguments(parser, |parser| {
                let trim_where = Some(parser.parse_trim_where()?);
                parser.advance_token();
                Ok(Expr::Trim {
                    trim_where,
                    trim_what: None,
                    expr: Box::new(parser.parse_expr()?),
                    trim_characters: None,
                })
            })?
        }
        _ if is_call && is("NORMALIZE") => arguments(parser, |parser| {
            let mut operands = vec![parser.parse_expr()?];
            if parser.consume_token(&Token::Comma) {
                operands.push(Expr::value(ast::Value::SingleQuotedString(parser.parse_identifier()?.value)));
            }
            Ok(call("normalize", operands))
        })?,
        _ => return Ok(None),
    }))
}

/// The token after a query in parentheses that starts at a position, if one does.
fn after_query<'a>(parser: &'a Parser, position: usize) -> Option<&'a Token> {
    let token = |offset: usize| &parser.token_at(position + offset).token;
    let opened = (0..).take_while(|offset| *token(*offset) == Token::LParen).count();
    if opened == 0 || !is_one_of(token(opened), &["SELECT", "VALUES", "WITH"]) {
        return None;
    }
    let mut depth = 0;
    let closes = |offset: &usize| {
        depth += i32::from(*token(*offset) == Token::LParen) - i32::from(*token(*offset) == Token::RParen);
        depth == 0 || *token(*offset) == Token::EOF
    };
    (0..).find(closes).map(|offset| token(offset + 1))
}

/// Whether the parenthesis at a position holds a set operation whose first query is in parentheses too.
fn starts_set_operation(parser: &Parser, position: usize) -> bool {
    after_query(parser, position + 1)
        .is_some_and(|next| is_one_of(next, &["UNION", "INTERSECT", "EXCEPT", "ORDER", "LIMIT", "OFFSET", "FETCH"]))
}

pub(crate) fn precedence(parser: &Parser) -> Option<u8> {
    match ahead(parser, 0) {
        Token::CustomBinaryOperator(name) if name.starts_with("IS ") => Some(IS),
        Token::CustomBinaryOperator(name) if name.starts_with(char::is_alphabetic) => Some(STAR_OPERATOR),
        Token::Tilde
        | Token::TildeAsterisk
        | Token::ExclamationMarkTilde
        | Token::ExclamationMarkTildeAsterisk
        | Token::DoubleTilde
        | Token::DoubleTildeAsterisk
        | Token::ExclamationMarkDoubleTilde
        | Token::ExclamationMarkDoubleTildeAsterisk
        | Token::TwoWayArrow => Some(OTHER_OPERATOR),
        _ => None,
    }
}

pub(crate) fn infix(parser: &mut Parser, left: &Expr) -> Parsed {
    let negated = is_one_of(ahead(parser, 0), &["NOT"]);
    let [word, second] = [0, 1].map(|count| ahead(parser, usize::from(negated) + count));
    let take_words = |parser: &mut Parser| (0..2 + usize::from(negated)).for_each(|_| parser.advance_token());
    if is_one_of(word, &["BETWEEN"]) && is_one_of(second, &["SYMMETRIC"]) {
        take_words(parser);
        return between_symmetric(parser, left, negated).map(Some);
    }
    let list = parser.index() + usize::from(negated) + 1;
    // The parser would take a list that starts with a subquery for a subquery.
    if is_one_of(word, &["IN"])
        && *second == Token::LParen
        && after_query(parser, list + 1).is_some_and(|next| *next != Token::RParen)
        && !starts_set_operation(parser, list)
    {
        take_words(parser);
        let list = parser.parse_comma_separated(Parser::parse_expr)?;
        parser.expect_token(&Token::RParen)?;
        return Ok(Some(Expr::InList { expr: Box::new(left.clone()), list, negated }));
    }
    if !is_one_of(word, &["LIKE", "ILIKE"]) || !is_one_of(second, &["ANY", "SOME", "ALL"]) {
        return Ok(None);
    }
    let name = format!("{}~~{}", if negated { "!" } else { "" }, if is_one_of(word, &["LIKE"]) { "" } else { "*" });
    let is_all = is_one_of(second, &["ALL"]);
    take_words(parser);
    let right = Box::new(parser.parse_subexpr(u8::MAX)?);
    let left = Box::new(left.clone());
    let compare_op = BinaryOperator::Custom(name);
    Ok(Some(if is_all {
        Expr::AllOp { left, compare_op, right }
    } else {
        Expr::AnyOp { left, compare_op, right, is_some: false }
    }))
}

fn between_symmetric(parser: &mut Parser, operand: &Expr, negated: bool) -> Result<Expr, ParserError> {
    let low = Box::new(parser.parse_subexpr(BETWEEN)?);
    parser.expect_keyword_is(Keyword::AND)?;
    let high = Box::new(parser.parse_subexpr(BETWEEN)?);
    let expr = Box::new(operand.clone());
    let forward = Expr::Between { expr: expr.clone(), negated, low: low.clone(), high: high.clone() };
    // The operands are written out twice, so one that has this form itself would double the tree at each level.
    let is_doubled = |expr: &Expr| match expr {
        Expr::BinaryOp { left, right, .. }
            if matches!((&**left, &**right), (Expr::Between { .. }, Expr::Between { .. })) =>
        {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    };
    if ast::visit_expressions(&forward, is_doubled).is_break() {
        return Err(ParserError::RecursionLimitExceeded);
    }
    let backward = Expr::Between { expr, negated, low: high, high: low };
    let op = if negated { BinaryOperator::And } else { BinaryOperator::Or };
    Ok(Expr::Nested(Box::new(Expr::BinaryOp { left: Box::new(forward), op, right: Box::new(backward) })))
}
