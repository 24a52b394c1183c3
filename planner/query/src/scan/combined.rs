//! Turns any AND, OR and NOT of tests on places, words and stored values into a storage [`Condition`].

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use stardb_functions::function::Call;
use stardb_functions::scalar::order::CANONICAL;
use stardb_functions::scalar::search::{MATCHES, Phrase, Search};
use stardb_functions::scalar::{like, pattern, space};
use stardb_storage::rank::{has_ranks, rank_of_float};
use stardb_storage::space::WGS84;
use stardb_storage::text::distinct_terms;
use stardb_storage::{Condition, TextTest, Type, ValueTest};

use super::conditions::condition_of;
use super::{Attribute, IndexCondition, StreamSource, comparisons};

/// Storage follows a condition by recursion.
const MAX_DEPTH: usize = 32;

pub(crate) struct Combined {
    pub condition: Condition,
    /// Otherwise the condition holds for more rows than were asked for.
    pub is_exact: bool,
}

impl Combined {
    fn exact(condition: Condition) -> Option<Self> {
        Some(Self { condition, is_exact: true })
    }
}

/// The condition for an expression to be true, or for it to be false.
pub(crate) fn recognise(expr: &Expr, holds: bool, source: &StreamSource) -> Option<Combined> {
    let is_plain = source.window_is_time_filter() && !source.context.is_continuous;
    is_plain.then(|| Recogniser { source }.condition(expr, holds, 0))?
}

struct Recogniser<'a> {
    source: &'a StreamSource,
}

impl Recogniser<'_> {
    fn condition(&self, expr: &Expr, holds: bool, depth: usize) -> Option<Combined> {
        match expr {
            _ if depth > MAX_DEPTH => None,
            Expr::Not(operand) => self.condition(operand, !holds, depth + 1),
            Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) => {
                let parts = split_binary(expr, *op).into_iter().map(|part| self.condition(part, holds, depth + 1));
                let parts: Vec<_> = parts.collect();
                let is_exact = parts.iter().all(|part| part.as_ref().is_some_and(|part| part.is_exact));
                let conditions = parts.into_iter().map(|part| Some(part?.condition));
                let condition = match (*op == Operator::And) == holds {
                    true => {
                        Condition::All(Some(Vec::from_iter(conditions.flatten())).filter(|known| !known.is_empty())?)
                    }
                    false => Condition::Any(conditions.collect::<Option<_>>()?),
                };
                Some(Combined { condition, is_exact })
            }
            Expr::BinaryExpr(_) => {
                let (operand, operator, value) = comparisons::with_constant(expr)?;
                Combined::exact(self.comparison(operand, operator, &[value], holds)?)
            }
            Expr::InList(list) => {
                let values = list.list.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>()?;
                Combined::exact(self.comparison(&list.expr, Operator::Eq, &values, holds != list.negated)?)
            }
            Expr::IsNull(operand) => Combined::exact(self.value(self.column(operand)?, ValueTest::IsNull(holds))),
            Expr::IsNotNull(operand) => Combined::exact(self.value(self.column(operand)?, ValueTest::IsNull(!holds))),
            Expr::Column(_) => Combined::exact(self.comparison(expr, Operator::Eq, &[&true.into()], holds)?),
            _ => self.call(expr, holds),
        }
    }

    fn call(&self, expr: &Expr, holds: bool) -> Option<Combined> {
        let keywords = self.source.stream.definition.indexed.keywords;
        if let Some((call, [text, Expr::Literal(ScalarValue::Utf8(Some(pattern)), _)])) = Call::of(expr)
            && matches!(
                (call.name(), holds),
                ("~~" | "~~*" | "~" | "~*", true) | ("!~~" | "!~~*" | "!~" | "!~*", false)
            )
            && self.column(text)? == keywords?
            && !pattern.ends_with('\\')
        {
            let is_like = call.name().contains("~~");
            let fragments =
                if is_like { vec![like::term_fragment(pattern)?] } else { pattern::term_fragments(pattern)? };
            let tests = fragments
                .into_iter()
                .map(|fragment| Condition::Text { test: TextTest::Fragment(fragment), holds: true });
            return Some(Combined { condition: Condition::Any(tests.collect()), is_exact: false });
        }
        if let Some((call, [text, Expr::Literal(ScalarValue::Utf8(Some(search)), _)])) = Call::of(expr)
            && call.name() == MATCHES
            && self.column(text)? == keywords?
        {
            return Some(self.search(&Search::parse(search), keywords?, holds));
        }
        Combined::exact(match condition_of(expr, self.source)?.index_condition {
            IndexCondition::Region(shape, predicate) => {
                let region =
                    space::prepared(&shape, predicate).ok().filter(|region| region.check_srid(WGS84).is_ok())?;
                Condition::Region { region, holds }
            }
            IndexCondition::Terms(terms) if holds => Condition::All(term_tests(terms, true)),
            IndexCondition::Terms(terms) => Condition::All(vec![
                Condition::Any(term_tests(terms, false)),
                self.value(keywords?, ValueTest::IsNull(false)),
            ]),
            IndexCondition::Times(_) | IndexCondition::Window(_) => return None,
        })
    }

    /// The condition for the keywords column to match a search, or not to. The index does not know the order of terms.
    fn search(&self, search: &Search, keywords: usize, holds: bool) -> Combined {
        let of_phrase = |phrase: &Phrase| {
            let is_wanted = phrase.is_negated != holds;
            let mut tests = term_tests(phrase.whole_terms().to_vec(), is_wanted);
            let prefix = phrase.terms.get(tests.len()).cloned().map(TextTest::Prefix);
            tests.extend(prefix.map(|test| Condition::Text { test, holds: is_wanted }));
            Condition::All(if is_wanted || tests.len() == 1 { tests } else { Vec::new() })
        };
        let alternatives = search.alternatives.iter().map(|phrases| phrases.iter().map(of_phrase).collect());
        let mut condition = match holds {
            true => Condition::Any(alternatives.map(Condition::All).collect()),
            false => Condition::All(alternatives.map(Condition::Any).collect()),
        };
        if !holds || search.alternatives.iter().any(|phrases| phrases.iter().all(|phrase| phrase.is_negated)) {
            condition = Condition::All(vec![condition, self.value(keywords, ValueTest::IsNull(false))]);
        }
        Combined { condition, is_exact: search.alternatives.iter().flatten().all(|phrase| phrase.terms.len() == 1) }
    }

    /// The position of the column that an operand is, but for conversions that change neither its order nor its rank.
    fn column(&self, operand: &Expr) -> Option<usize> {
        let keeps_ranks = |from: &Type, to: &Type| match (from, to) {
            (Type::Int2, Type::Int4 | Type::Int8) | (Type::Int4, Type::Int8) | (Type::Float4, Type::Float8) => true,
            (Type::Varchar(_), Type::Text) => true,
            (Type::Numeric(Some(from)), Type::Numeric(Some(to))) => from.1 == to.1 && from.0 <= to.0,
            _ => false,
        };
        match Call::of(operand) {
            Some((call, [inner])) if call.is_cast() && keeps_ranks(&call.types[0], &call.returns) => self.column(inner),
            Some((call, [inner])) if call.name() == CANONICAL && call.returns.is_float() => self.column(inner),
            _ => match self.source.attribute(operand)? {
                Attribute::Stored(position) => Some(position),
                _ => None,
            },
        }
    }

    fn value(&self, position: usize, test: ValueTest) -> Condition {
        Condition::Value { position, column: Arc::new(self.source.stream.definition.columns[position].clone()), test }
    }

    /// The condition that a column compares in some way with any of some values.
    fn comparison(
        &self,
        operand: &Expr,
        operator: Operator,
        values: &[&ScalarValue],
        holds: bool,
    ) -> Option<Condition> {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let position = self.column(operand).filter(|_| matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq))?;
        let definition = &self.source.stream.definition;
        let data_type = &definition.columns[position].data_type;
        let (operator, holds) = if operator == NotEq { (Eq, !holds) } else { (operator, holds) };
        if !holds && values.iter().any(|value| value.is_null()) {
            return Some(Condition::Any(Vec::new()));
        }
        let values = values.iter().filter(|value| !value.is_null());
        if has_ranks(data_type) {
            let range = |value: &&ScalarValue| {
                let (low, high) = ranks_of(value, data_type)?.into_inner();
                let empty = RangeInclusive::new(1, 0);
                Some(match operator {
                    Lt => low.checked_sub(1).map_or(empty, |end| i64::MIN..=end),
                    LtEq => i64::MIN..=high,
                    Gt => high.checked_add(1).map_or(empty, |start| start..=i64::MAX),
                    GtEq => low..=i64::MAX,
                    _ => low..=high,
                })
            };
            return Some(self.value(position, ValueTest::of_ranges(values.map(range).collect::<Option<_>>()?, holds)));
        }
        let bytes = |value: &&ScalarValue| match value {
            ScalarValue::Utf8(text) if data_type.is_text() => text.clone().map(String::into_bytes),
            ScalarValue::FixedSizeBinary(_, bytes) if *data_type == Type::Uuid => bytes.clone(),
            _ => None,
        };
        let is_keyed = operator == Eq && (data_type.is_text() || *data_type == Type::Uuid);
        let values = values.map(bytes).collect::<Option<Vec<_>>>().filter(|_| is_keyed)?;
        let mut parts = match values.as_slice() {
            [text] if holds && Some(position) == definition.indexed.keywords => {
                term_tests(distinct_terms(str::from_utf8(text).ok()?).into_iter().take(2).collect(), true)
            }
            _ => Vec::new(),
        };
        parts.push(self.value(position, ValueTest::among(values, holds)));
        Some(Condition::All(parts))
    }
}

fn term_tests(terms: Vec<String>, holds: bool) -> Vec<Condition> {
    terms.into_iter().map(|term| Condition::Text { test: TextTest::Term(term), holds }).collect()
}

/// The ranks of a column's values that equal a constant.
fn ranks_of(value: &ScalarValue, column: &Type) -> Option<RangeInclusive<i64>> {
    let rank = match (value, column.arrow()) {
        (ScalarValue::Int16(Some(value)), _) if column.is_integer() => (*value).into(),
        (ScalarValue::Int32(Some(value)), _) if column.is_integer() => (*value).into(),
        (ScalarValue::Int64(Some(value)), _) if column.is_integer() => *value,
        (ScalarValue::Float32(Some(value)), _) if column.is_float() => rank_of_float((*value).into()),
        (ScalarValue::Float64(Some(value)), _) if column.is_float() => rank_of_float(*value),
        (ScalarValue::Boolean(Some(value)), DataType::Boolean) => (*value).into(),
        (ScalarValue::Date32(Some(days)), DataType::Date32) => (*days).into(),
        (ScalarValue::TimestampMicrosecond(Some(time), _), DataType::Timestamp(..)) => *time,
        (ScalarValue::Time64Microsecond(Some(time)), DataType::Time64(_)) => *time,
        (ScalarValue::Decimal128(Some(digits), _, scale), DataType::Decimal128(_, own)) if *scale == own => {
            (*digits).try_into().ok()?
        }
        _ => return None,
    };
    let zeros = rank_of_float(-0.0)..=rank_of_float(0.0);
    Some(if column.is_float() && zeros.contains(&rank) { zeros } else { rank..=rank })
}
