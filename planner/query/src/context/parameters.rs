//! A statement's parameters.

use std::sync::Arc;

use parking_lot::Mutex;
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Result, bail};

const MAX_PARAMETERS: usize = u16::MAX as usize;

/// The values of `$1`, `$2` and so on or, while a statement is described, what is known of their
/// types.
#[derive(Debug, Clone)]
pub enum Parameters {
    Bound(Arc<[Type]>, Vec<Value<'static>>),
    Described(InferredTypes),
}

#[derive(Debug)]
pub struct InferredTypes(Mutex<Vec<Option<Type>>>);

impl Clone for InferredTypes {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }
}

impl Default for Parameters {
    fn default() -> Self {
        Self::Bound(Arc::default(), Vec::new())
    }
}

impl Parameters {
    /// Parameters without values, whose missing types are inferred from their use.
    pub fn declared(types: Vec<Option<Type>>) -> Self {
        Self::Described(InferredTypes(Mutex::new(types)))
    }

    /// The parameters' types. A parameter whose type was neither declared nor inferred is text.
    pub fn types(&self) -> Arc<[Type]> {
        match self {
            Self::Bound(types, _) => types.clone(),
            Self::Described(types) => types.0.lock().iter().map(|known| known.clone().unwrap_or(Type::Text)).collect(),
        }
    }

    pub fn has_values(&self) -> bool {
        matches!(self, Self::Bound(_, values) if !values.is_empty())
    }

    pub fn is_describing(&self) -> bool {
        matches!(self, Self::Described(_))
    }

    /// The position of a placeholder such as `$1`.
    pub fn index(&self, placeholder: &str) -> Result<usize> {
        match (self, placeholder.strip_prefix('$').and_then(|number| number.parse::<usize>().ok())) {
            (Self::Bound(types, _), Some(number @ 1..)) if number <= types.len() => Ok(number - 1),
            (Self::Described(types), Some(number @ 1..=MAX_PARAMETERS)) => {
                let mut types = types.0.lock();
                let count = types.len().max(number);
                types.resize(count, None);
                Ok(number - 1)
            }
            _ => bail!(UndefinedParameter, "there is no parameter {placeholder}"),
        }
    }

    pub fn get(&self, index: usize) -> (Value<'static>, Option<Type>) {
        match self {
            Self::Bound(types, _) => (self.value(index), Some(types[index].clone())),
            Self::Described(types) => (Value::Null, types.0.lock()[index].clone()),
        }
    }

    /// The value of a placeholder, if that is bound with a type.
    pub fn bound_as(&self, placeholder: &str, data_type: &Type) -> Option<&Value<'static>> {
        let Self::Bound(types, values) = self else { return None };
        let index = self.index(placeholder).ok()?;
        values.get(index).filter(|_| types[index] == *data_type)
    }

    pub fn value(&self, index: usize) -> Value<'static> {
        let Self::Bound(_, values) = self else { return Value::Null };
        values.get(index).cloned().unwrap_or(Value::Null)
    }

    pub fn have_types(&self, types: &Arc<[Type]>) -> bool {
        matches!(self, Self::Bound(own, _) if Arc::ptr_eq(own, types) || own == types)
    }

    /// Sets a parameter's type, unless the type is already known.
    pub fn infer(&self, index: usize, data_type: &Type) {
        if let Self::Described(types) = self {
            types.0.lock()[index].get_or_insert_with(|| data_type.base());
        }
    }
}
