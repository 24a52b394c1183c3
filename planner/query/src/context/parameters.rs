//! A statement's parameters.

use parking_lot::Mutex;
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Result, bail};

const MAX_PARAMETERS: usize = u16::MAX as usize;

/// The values of `$1`, `$2` and so on or, while a statement is described, what is known of their
/// types.
#[derive(Debug, Default)]
pub struct Parameters {
    types: Mutex<Vec<Option<Type>>>,
    values: Vec<Value<'static>>,
    describing: bool,
}

impl Clone for Parameters {
    fn clone(&self) -> Self {
        Self { types: Mutex::new(self.types.lock().clone()), values: self.values.clone(), describing: self.describing }
    }
}

impl Parameters {
    pub fn bound(types: &[Type], values: Vec<Value<'static>>) -> Self {
        Self { types: Mutex::new(types.iter().cloned().map(Some).collect()), values, describing: false }
    }

    /// Parameters without values, whose missing types are inferred from their use.
    pub fn declared(types: Vec<Option<Type>>) -> Self {
        Self { types: Mutex::new(types), values: Vec::new(), describing: true }
    }

    /// The parameters' types. A parameter whose type was neither declared nor inferred is text.
    pub fn types(&self) -> Vec<Type> {
        self.types.lock().iter().map(|known| known.clone().unwrap_or(Type::Text)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.types.lock().is_empty()
    }

    pub fn is_describing(&self) -> bool {
        self.describing
    }

    /// The position of a placeholder such as `$1`.
    pub fn index(&self, placeholder: &str) -> Result<usize> {
        let number = placeholder.strip_prefix('$').and_then(|number| number.parse::<usize>().ok());
        let mut types = self.types.lock();
        match number {
            Some(number @ 1..=MAX_PARAMETERS) if self.describing || number <= types.len() => {
                let count = types.len().max(number);
                types.resize(count, None);
                Ok(number - 1)
            }
            _ => bail!(UndefinedParameter, "there is no parameter {placeholder}"),
        }
    }

    pub fn get(&self, index: usize) -> (Value<'static>, Option<Type>) {
        (self.value(index), self.types.lock()[index].clone())
    }

    /// The value of a placeholder, if that is bound with a type.
    pub fn bound_as(&self, placeholder: &str, data_type: &Type) -> Option<&Value<'static>> {
        let index = placeholder.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)?;
        self.values.get(index).filter(|_| self.types.lock()[index].as_ref() == Some(data_type))
    }

    pub fn value(&self, index: usize) -> Value<'static> {
        self.values.get(index).cloned().unwrap_or(Value::Null)
    }

    pub fn have_types(&self, types: &[Type]) -> bool {
        self.types.lock().iter().map(Option::as_ref).eq(types.iter().map(Some))
    }

    /// Sets a parameter's type, unless the type is already known.
    pub fn infer(&self, index: usize, data_type: &Type) {
        self.types.lock()[index].get_or_insert_with(|| data_type.base());
    }
}
