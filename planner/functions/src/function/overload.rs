//! Chooses among a name's overloads as PostgreSQL does: most exact matches first, then the
//! preferred types, with literal strings and NULLs taking whatever type is asked of them.

use std::cmp::Reverse;

use stardb_storage::Type;
use stardb_types::value::{Coercion, common_type};
use stardb_types::{Code, Result, bail};

use super::{Call, Function, Operation, Parameter};

/// What is known of an argument before it is evaluated.
#[derive(Debug, Clone, Default)]
pub struct Argument {
    /// `None` for a literal string, a NULL or a parameter without a type.
    pub data_type: Option<Type>,
    /// The argument's value, if it is a literal integer.
    pub integer: Option<i64>,
}

/// The type that some values are converted to when any of them may be the result.
pub fn unify<'a>(types: impl IntoIterator<Item = Option<&'a Type>>, construct: &str) -> Result<Type> {
    let mut known = types.into_iter().flatten();
    let first = known.next().cloned().unwrap_or(Type::Text);
    known.try_fold(first, |unified, next| match common_type(&unified, next) {
        Some(common) => Ok(common),
        None => bail!(DatatypeMismatch, "{construct} types {} and {} cannot be matched", unified.base(), next.base()),
    })
}

pub(super) fn resolve(
    name: &str,
    overloads: impl IntoIterator<Item = &'static Function>,
    arguments: &[Argument],
) -> Result<Call> {
    let candidates = overloads.into_iter().filter_map(|function| fit(function, arguments));
    candidates.min_by_key(|call| cost(call, arguments)).ok_or_else(|| undefined(name, arguments))
}

/// The error for a call that no function or operator fits.
pub fn undefined(name: &str, arguments: &[Argument]) -> stardb_types::Error {
    let names = arguments
        .iter()
        .map(|argument| argument.data_type.as_ref().map_or("unknown".to_owned(), |known| known.base().to_string()));
    let message = match names.collect::<Vec<_>>().as_slice() {
        names if name.starts_with(|first: char| first.is_ascii_lowercase()) => {
            format!("function {name}({}) does not exist", names.join(", "))
        }
        [left, right] => format!("operator does not exist: {left} {name} {right}"),
        names => format!("operator does not exist: {name} {}", names.join(" ")),
    };
    Code::UndefinedFunction.error(message).hint("You might need to add explicit type casts.")
}

fn fit(function: &'static Function, arguments: &[Argument]) -> Option<Call> {
    if arguments.len() < function.required || arguments.len() > function.parameters.len() && !function.variadic {
        return None;
    }
    let pairs = || {
        let parameters = function.parameters.iter().chain(function.parameters.last().into_iter().cycle());
        parameters.zip(arguments.iter().map(|argument| argument.data_type.as_ref()))
    };
    let same = pairs().map(|pair| match pair {
        (Parameter::Same, given) => given,
        (Parameter::SameArray, Some(Type::Array(element))) => Some(element.as_ref()),
        _ => None,
    });
    let same = unify(same, "").ok()?;
    let types = pairs().map(|(parameter, given)| {
        let wanted = match (parameter, given) {
            (Parameter::Any, given) => given.cloned().unwrap_or(Type::Text),
            (Parameter::Same, _) => same.clone(),
            // Nothing says what the rows would be.
            (Parameter::SameArray, None) if pairs().all(|(_, given)| given.is_none()) && function.returns_set => {
                return None;
            }
            (Parameter::SameArray, _) => Type::array_of(same.clone()),
            // A numeric argument keeps its scale.
            (Parameter::Of(Type::Numeric(_)), Some(given @ Type::Numeric(_))) => given.clone(),
            (Parameter::Of(Type::Numeric(_)), Some(given)) if given.is_integer() => {
                common_type(given, &Type::Numeric(Some((1, 0))))?
            }
            (Parameter::Of(wanted), _) => wanted.clone(),
        };
        given.is_none_or(|given| Coercion::between(given, &wanted) == Some(Coercion::Implicit)).then_some(wanted)
    });
    let types = types.collect::<Option<Vec<_>>>()?;
    let returns = match (&function.refine, &function.returns) {
        (Some(refine), _) => refine(&types, arguments),
        (_, Parameter::Of(returns)) => returns.clone(),
        (_, Parameter::Same) if !matches!(same, Type::Array(_)) || function.parameters.contains(&Parameter::Same) => {
            same
        }
        (_, Parameter::SameArray) if !matches!(same, Type::Array(_)) => Type::array_of(same),
        _ => return None,
    };
    Some(Call { operation: Operation::Function(function), types, returns })
}

fn cost(call: &Call, arguments: &[Argument]) -> impl Ord + use<> {
    let is_preferred = |data_type: &Type| matches!(data_type, Type::Text | Type::Float8 | Type::Timestamptz);
    let mut exact = 0;
    let mut preferred = 0;
    let mut like_others = 0;
    let mut unknown_rank = 0;
    let mut distance = 0;
    for (wanted, argument) in call.types.iter().zip(arguments) {
        match &argument.data_type {
            Some(given) if given.base() == wanted.base() => exact += 1,
            Some(given) => {
                preferred += u32::from(is_preferred(wanted));
                distance += Coercion::distance(given, wanted);
            }
            None => {
                let mut others = arguments.iter().take(2).filter_map(|other| other.data_type.as_ref());
                let is_operator = matches!(call.operation, Operation::Function(function) if !function.name.starts_with(char::is_alphabetic));
                like_others += u32::from(is_operator && others.any(|other| other.base() == wanted.base()));
                unknown_rank += u32::from(is_preferred(wanted)) + u32::from(wanted.is_text());
            }
        }
    }
    (Reverse(exact), Reverse(like_others), Reverse(preferred), Reverse(unknown_rank), distance)
}
