//! The name that PostgreSQL gives a column of a select list that has no alias, and where an expression is written.

use stardb_syntax::ast::{self, Expr, SelectItem, Spanned};
use stardb_syntax::{function_name, normalise, position_of, resolve_type};
use stardb_types::{Position, type_oid};

pub(super) fn column_name(expr: &Expr) -> String {
    implied_name(expr).unwrap_or_else(|| "?column?".to_owned())
}

/// A name that a cast or a CASE round the expression keeps.
fn firm_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Cast { expr, .. } | Expr::Nested(expr) => firm_name(expr),
        Expr::Case { else_result, .. } => firm_name(else_result.as_deref()?),
        Expr::TypedString(_) | Expr::Interval(_) => None,
        Expr::CompoundFieldAccess { root, access_chain }
            if access_chain.iter().all(|access| matches!(access, ast::AccessExpr::Subscript(_))) =>
        {
            firm_name(root)
        }
        _ => implied_name(expr),
    }
}

fn type_name(written: &ast::DataType) -> Option<String> {
    match (crate::catalog::reference_type(written), written) {
        (Some(name), _) => Some(name.to_owned()),
        (_, ast::DataType::Custom(name, _)) => Some(function_name(name)),
        _ => Some(type_oid::entry_of(&resolve_type(written).ok()?).name.to_owned()),
    }
}

fn first_name(body: &ast::SetExpr) -> Option<String> {
    match body {
        ast::SetExpr::Select(select) => match select.projection.first()? {
            SelectItem::UnnamedExpr(expr) => Some(column_name(expr)),
            SelectItem::ExprWithAlias { alias, .. } => Some(normalise(alias)),
            _ => None,
        },
        ast::SetExpr::Query(query) => first_name(&query.body),
        ast::SetExpr::SetOperation { left, .. } => first_name(left),
        _ => Some("column1".to_owned()),
    }
}

fn implied_name(expr: &Expr) -> Option<String> {
    let word = |name: &str| Some(name.to_owned());
    match expr {
        Expr::Identifier(name) => Some(normalise(name)),
        Expr::CompoundIdentifier(names) => names.last().map(normalise),
        Expr::QualifiedWildcard(name, _) => name.0.last()?.as_ident().map(normalise),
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
        Expr::Subquery(query) => first_name(&query.body),
        Expr::Case { .. } => firm_name(expr).or_else(|| word("case")),
        Expr::Interval(_) => word("interval"),
        Expr::Array(_) => word("array"),
        Expr::Tuple(_) => word("row"),
        Expr::Exists { negated: false, .. } => word("exists"),
        Expr::Extract { .. } => word("extract"),
        Expr::AtTimeZone { .. } => word("timezone"),
        Expr::BinaryOp { op: ast::BinaryOperator::Overlaps, .. } => word("overlaps"),
        Expr::IsNormalized { negated: false, .. } => word("is_normalized"),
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

/// Where PostgreSQL points for an error in an expression itself: at its operator if it has one, and else at its start.
pub(super) fn position(expr: &Expr) -> Option<Position> {
    match expr {
        Expr::BinaryOp { left: operand, op, .. }
            if !matches!(op, ast::BinaryOperator::And | ast::BinaryOperator::Or) =>
        {
            position_of(operand.span().end).map(Position::next_token)
        }
        Expr::Cast { kind: ast::CastKind::DoubleColon, expr: operand, .. }
        | Expr::InList { expr: operand, .. }
        | Expr::InSubquery { expr: operand, .. }
        | Expr::Between { expr: operand, .. }
        | Expr::Like { expr: operand, .. }
        | Expr::ILike { expr: operand, .. }
        | Expr::AnyOp { left: operand, .. }
        | Expr::AllOp { left: operand, .. } => position_of(operand.span().end).map(Position::next_token),
        _ => start(expr),
    }
}

pub(super) fn start(node: &impl Spanned) -> Option<Position> {
    position_of(node.span().start)
}
