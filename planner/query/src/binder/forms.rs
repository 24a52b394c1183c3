//! Builds and takes apart the forms of a query's syntax tree: names, calls and casts.

use stardb_storage::Type;
use stardb_syntax::ast::{self, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident};
use stardb_types::{Error, Result, type_oid};

pub(super) fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub(super) fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    Expr::Function(ast::Function {
        name: quoted(name).into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: argument_list(arguments),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub(super) fn argument_list(arguments: Vec<Expr>) -> FunctionArguments {
    FunctionArguments::List(ast::FunctionArgumentList {
        duplicate_treatment: None,
        args: arguments.into_iter().map(|expr| FunctionArg::Unnamed(FunctionArgExpr::Expr(expr))).collect(),
        clauses: Vec::new(),
    })
}

/// The plain arguments of a call.
pub(super) fn arguments(function: &ast::Function) -> Result<Vec<&Expr>> {
    let FunctionArguments::List(list) = &function.args else {
        return Ok(Vec::new());
    };
    let plain = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Ok(expr),
        other => Err(Error::unsupported(format_args!("the argument {other} of {}", function.name))),
    });
    plain.collect()
}

pub(super) fn string(text: impl Into<String>) -> Expr {
    Expr::value(ast::Value::SingleQuotedString(text.into()))
}

/// Gives a literal string, a NULL or a parameter a type, and leaves anything else as it is.
pub fn cast_to(expr: Expr, data_type: &Type) -> Expr {
    if !matches!(&expr, Expr::Value(value) if !matches!(value.value, ast::Value::Number(..) | ast::Value::Boolean(_))) {
        return expr;
    }
    cast(expr, data_type)
}

pub(super) fn cast(expr: Expr, data_type: &Type) -> Expr {
    let mut written = ast::DataType::Custom(quoted(type_oid::entry_of(data_type).name).into(), Vec::new());
    if matches!(data_type, Type::Array(_)) {
        written = ast::DataType::Array(ast::ArrayElemTypeDef::SquareBracket(Box::new(written), None));
    }
    Expr::Cast { kind: ast::CastKind::Cast, expr: Box::new(expr), data_type: written, array: false, format: None }
}

/// Leaves a number for DataFusion, where it is a position or a frame's bound and not a value.
pub(super) fn keep_number(expr: &mut Expr) {
    if let Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(_, kept), .. }) = expr {
        *kept = true;
    }
}

pub(super) fn keep_frame(window: &mut ast::WindowSpec) {
    let bounds = window
        .window_frame
        .iter_mut()
        .flat_map(|frame| std::iter::once(&mut frame.start_bound).chain(&mut frame.end_bound));
    for bound in bounds {
        if let ast::WindowFrameBound::Preceding(Some(offset)) | ast::WindowFrameBound::Following(Some(offset)) = bound {
            if let Expr::Interval(ast::Interval { value, leading_field: None, .. }) = &**offset {
                *offset = value.clone();
            }
            keep_number(offset);
        }
    }
}
