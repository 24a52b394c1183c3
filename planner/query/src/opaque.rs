//! Wraps a large constant in a function without arguments, until the optimiser or the kernel evaluates it.
//!
//! DataFusion prints a literal, byte by byte, whenever it asks for the type of an expression that
//! has it. For a polygon that takes longer than running the query.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};

const LARGE_BYTES: usize = 128;
const LARGE_ELEMENTS: usize = 64;

#[derive(Debug, PartialEq, Eq)]
struct Opaque {
    name: String,
    value: Arc<ScalarValue>,
    signature: Signature,
}

impl Hash for Opaque {
    /// The name has the value's hash.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// A constant expression: a literal, or a wrapping function if the value is a large shape or array.
pub(crate) fn constant(value: ScalarValue) -> Expr {
    let kind = match &value {
        ScalarValue::LargeBinary(Some(bytes)) | ScalarValue::BinaryView(Some(bytes)) if bytes.len() >= LARGE_BYTES => {
            "shape"
        }
        ScalarValue::List(list) if list.values().len() >= LARGE_ELEMENTS => "array",
        _ => return lit(value),
    };
    let name = format!("{kind} {:x}", foldhash::quality::FixedState::default().hash_one(&value));
    let signature = Signature::nullary(Volatility::Immutable);
    ScalarUDF::new_from_impl(Opaque { name, value: Arc::new(value), signature }).call(Vec::new())
}

/// The value, if [`constant`] has hidden one in the expression.
pub(crate) fn value_of(expr: &Expr) -> Option<&ScalarValue> {
    let Expr::ScalarFunction(function) = expr else { return None };
    Some(&function.func.inner().downcast_ref::<Opaque>()?.value)
}

impl ScalarUDFImpl for Opaque {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.value.data_type())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        Ok(ScalarValue::clone(&self.value).into())
    }
}

/// The value of a literal, hidden or not.
pub(crate) fn constant_of(expr: &Expr) -> Option<&ScalarValue> {
    expr.as_literal().or_else(|| value_of(expr))
}
