//! Finds the continuous queries that a scan of a system view can be about. There may be a million, and most scans name
//! one relation.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use stardb_functions::EvalContext;
use stardb_functions::function::Call;
use stardb_storage::{ObjectId, Relation, Type};
use stardb_types::value::Value;

use super::objects::Object;
use crate::scan::comparisons::allowed_values;

/// The columns in which system views have a relation's name, and its oid.
const NAME_COLUMNS: [&str; 6] = ["name", "query", "relname", "matviewname", "table_name", "f_table_name"];
const OID_COLUMNS: [&str; 3] = ["oid", "attrelid", "objoid"];

/// Ids among which are those of all queries whose rows can meet some conditions. `None` stands for every query.
pub(super) fn wanted_queries(context: &EvalContext, conditions: &[Expr]) -> Option<Vec<ObjectId>> {
    let named = |name: &str| context.snapshot.relation(name).cloned();
    let relations = conditions.iter().find_map(|condition| -> Option<Vec<Option<Relation>>> {
        if let Some((column, name)) = exact_pattern(condition) {
            return NAME_COLUMNS.contains(&column).then(|| vec![named(name)]);
        }
        let (operand, values) = allowed_values(condition)?;
        let values = values.into_iter().map(|value| Value::of_scalar(value).ok()).collect::<Option<Vec<_>>>()?;
        let column = operand.try_as_col()?.name.as_str();
        if column == "relkind" {
            let kind_of_queries = Value::parse("m", &Type::Char, &context.locale()).ok()?;
            return (!values.contains(&kind_of_queries)).then(Vec::new);
        }
        let relation_of = |value: &Value| match value {
            Value::Text(name) if NAME_COLUMNS.contains(&column) => Some(named(name)),
            Value::Int(oid) if OID_COLUMNS.contains(&column) => {
                Some(Object::with_oid(*oid, context).and_then(|object| object.relation))
            }
            _ => None,
        };
        values.iter().map(relation_of).collect()
    })?;
    let mut ids: Vec<_> = relations.iter().flatten().filter_map(Relation::as_query).map(|query| query.id).collect();
    ids.sort_unstable();
    ids.dedup();
    Some(ids)
}

/// The column and the name in `relname ~ '^(name)$'`, which is how psql asks for one relation.
fn exact_pattern(condition: &Expr) -> Option<(&str, &str)> {
    let (_, [Expr::Column(column), Expr::Literal(ScalarValue::Utf8(Some(pattern)), _)]) =
        Call::of(condition).filter(|(call, _)| call.name() == "~")?
    else {
        return None;
    };
    let name = pattern.strip_prefix("^(")?.strip_suffix(")$")?;
    name.chars().all(|letter| letter.is_alphanumeric() || letter == '_').then_some((&column.name, name))
}
