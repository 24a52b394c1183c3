//! A chosen overload or a cast, evaluated on single values or as a DataFusion function.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use stardb_storage::space::Shape;
use stardb_storage::{CommitNumber, Type, interrupt};
use stardb_types::Result;
use stardb_types::value::{Cells, Coercion, ColumnBuilder, Locale, Value, Zone, canonical, cast_array};
use stardb_types::width::{self, LARGE_BYTES};

use super::{Dependence, Function};
use crate::{EvalContext, blocking, detached};

/// How many rows a function works through between looks at the clock, and how long between checks.
const CHECK_STRIDE: usize = 32;
const CHECK_TIME: Duration = Duration::from_micros(200);
/// Once a batch has taken this long, the thread's other tasks are moved to another thread.
const SHORT_TIME: Duration = Duration::from_millis(10);
/// A geometry value of fewer bytes than this is at most a point.
const POINT_BOUND: usize = 48;

/// What a function's body is given.
pub struct Args<'a> {
    pub values: &'a [Value<'a>],
    pub types: &'a [Type],
    pub context: &'a EvalContext,
}

impl<'a> std::ops::Deref for Args<'a> {
    type Target = [Value<'a>];

    fn deref(&self) -> &Self::Target {
        self.values
    }
}

impl Args<'_> {
    pub fn locale(&self) -> Locale {
        self.context.locale()
    }

    pub fn shape(&self, position: usize) -> Result<Shape> {
        Ok(Shape::decode(self[position].bytes())?)
    }

    /// A shape for the planar algorithms, in X and Y alone.
    pub fn planar(&self, position: usize) -> Result<Shape> {
        Ok(Shape::decode_without_empty_parts(self[position].bytes())?)
    }

    /// An argument of any type as text, as a cast gives it.
    pub fn as_text(&self, position: usize) -> Result<Cow<'_, str>> {
        if let Value::Text(text) = &self[position] {
            return Ok(Cow::Borrowed(text));
        }
        let text =
            self[position].clone().cast(&self.types[position], &Type::Text, Coercion::Explicit, &self.locale())?;
        Ok(if let Value::Text(text) = text { text } else { Cow::default() })
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    Function(&'static Function),
    Cast(Coercion),
}

#[derive(Clone)]
pub struct Call {
    pub operation: Operation,
    /// The types that the arguments must have.
    pub types: Vec<Type>,
    pub returns: Type,
}

impl Call {
    pub fn cast(from: Type, to: Type, coercion: Coercion) -> Self {
        Self { operation: Operation::Cast(coercion), types: vec![from], returns: to }
    }

    pub fn returns_set(&self) -> bool {
        matches!(self.operation, Operation::Function(function) if function.returns_set)
    }

    /// Whether a NULL argument makes the result NULL.
    pub fn is_strict(&self) -> bool {
        !matches!(self.operation, Operation::Function(function) if function.takes_nulls)
    }

    pub fn is_cast(&self) -> bool {
        matches!(self.operation, Operation::Cast(_))
    }

    pub fn dependence(&self) -> Dependence {
        match self.operation {
            Operation::Function(function) => function.dependence,
            Operation::Cast(_) => Dependence::Nothing,
        }
    }

    /// Whether one call may take long, given whether each argument reaches some size.
    fn may_take_long(&self, reaches: impl Fn(usize, usize) -> bool) -> bool {
        let positions = || 0..self.types.len();
        let shapes = || positions().filter(|position| self.types[*position].is_spatial());
        matches!(self.dependence(), Dependence::Nothing | Dependence::Lookup)
            && !matches!(self.operation, Operation::Function(function) if function.takes_one_pass)
            && positions().any(|position| reaches(position, LARGE_BYTES))
            // Testing a point against a shape takes only one pass over the shape.
            && (shapes().count() != 2 || shapes().all(|position| reaches(position, POINT_BOUND)))
    }

    pub fn evaluate(&self, values: &[Value], context: &EvalContext) -> Result<Value<'static>> {
        if !self.may_take_long(|position, bytes| values[position].heap_bytes() >= bytes) {
            return context.memory.metered(0, || self.apply(values, context));
        }
        let values: Vec<_> = values.iter().map(|value| value.clone().into_owned()).collect();
        let call = self.clone();
        let context = context.for_another_thread();
        detached(move || context.memory.metered(0, || call.apply(&values, &context)))
    }

    fn apply(&self, values: &[Value], context: &EvalContext) -> Result<Value<'static>> {
        match self.operation {
            Operation::Function(function) if !function.takes_nulls && values.iter().any(Value::is_null) => {
                Ok(Value::Null)
            }
            Operation::Function(function) => {
                (function.body)(&Args { values, types: &self.types, context })?.fit(&self.returns)
            }
            Operation::Cast(coercion) => {
                Ok(values[0].clone().cast(&self.types[0], &self.returns, coercion, &context.locale())?.into_owned())
            }
        }
    }

    pub fn evaluate_columns(
        &self,
        arguments: &[ColumnarValue],
        rows: usize,
        context: &EvalContext,
    ) -> Result<ArrayRef> {
        // Results up to the size of the input columns are not counted, because that much is in memory already.
        let columns = arguments.iter().filter(|argument| matches!(argument, ColumnarValue::Array(_)));
        let input_bytes: usize = columns.map(width::held_bytes).sum();
        if !self.may_take_long(|position, bytes| width::has_value_of_size(&arguments[position], bytes)) {
            return context
                .memory
                .metered(2 * input_bytes, || self.apply_to_columns(arguments, rows, input_bytes, context));
        }
        let call = self.clone();
        let arguments = arguments.to_vec();
        let context = context.for_another_thread();
        detached(move || {
            context.memory.metered(2 * input_bytes, || call.apply_to_columns(&arguments, rows, input_bytes, &context))
        })
    }

    fn apply_to_columns(
        &self,
        arguments: &[ColumnarValue],
        rows: usize,
        input_bytes: usize,
        context: &EvalContext,
    ) -> Result<ArrayRef> {
        let function = match self.operation {
            Operation::Function(function) => function,
            Operation::Cast(coercion) => {
                return cast_array(&arguments[0].to_array(rows)?, &self.returns, coercion, &context.locale());
            }
        };
        if let Some(kernel) = function.kernel.as_ref().filter(|_| context.settings.is_on("star.use_indexes"))
            && let Some(result) = kernel(arguments, rows, &self.returns, context)?
        {
            return Ok(result);
        }
        let arrays = arguments.iter().map(|argument| match argument {
            ColumnarValue::Array(array) => Ok(canonical(array)?.0),
            ColumnarValue::Scalar(scalar) => Ok(canonical(&scalar.to_array()?)?.0),
        });
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let mut values =
            Vec::from_iter(arrays.iter().map(|array| if rows == 0 { Value::Null } else { Value::at(array, 0) }));
        let varying = arrays.iter().enumerate().filter(|(_, array)| array.len() > 1);
        let varying = Vec::from_iter(varying.map(|(position, array)| (position, Cells::of(array))));
        let mut bytes = 0;
        let mut results = ColumnBuilder::new(&self.returns, rows);
        let mut add = |value: &Value| {
            if let more @ 1.. = value.heap_bytes() {
                bytes += more;
                context.memory.check_room_for(bytes.saturating_sub(input_bytes))?;
            }
            interrupt::tick();
            results.push(value)
        };
        let start = Instant::now();
        let mut next_check = Duration::ZERO;
        let mut add_rows = |first: usize| -> Result<Duration> {
            for row in first..rows.min(first + CHECK_STRIDE) {
                varying.iter().for_each(|(position, cells)| cells.read(row, &mut values[*position]));
                if !function.takes_nulls && values.iter().any(Value::is_null) {
                    add(&Value::Null)?;
                    continue;
                }
                match (function.body)(&Args { values: &values, types: &self.types, context }) {
                    Ok(ref value) if value.surely_fits(&self.returns) => add(value)?,
                    outcome => add(&outcome?.fit(&self.returns)?)?,
                }
            }
            let elapsed = start.elapsed();
            if elapsed >= next_check {
                next_check = elapsed + CHECK_TIME;
                interrupt::check();
            }
            Ok(elapsed)
        };
        let mut strides = (0..rows).step_by(CHECK_STRIDE);
        while let Some(first) = strides.next()
            && add_rows(first)? < SHORT_TIME
        {}
        blocking(strides.len() > 0, || strides.try_for_each(|first| add_rows(first).map(drop)))?;
        Ok(results.finish())
    }

    /// The call as an expression over arguments that have its types.
    pub fn on(self, arguments: Vec<Expr>, context: &Arc<EvalContext>) -> Expr {
        let volatility =
            if self.dependence() == Dependence::Volatile { Volatility::Volatile } else { Volatility::Immutable };
        let name = match self.operation {
            Operation::Function(function) => function.name.to_owned(),
            Operation::Cast(_) => format!("::{}", self.returns),
        };
        let signature = Signature::user_defined(volatility);
        ScalarUDF::new_from_impl(CallUdf { name, signature, call: self, context: context.clone() }).call(arguments)
    }

    /// The call that an expression from [`Self::on`] makes, and its arguments.
    pub fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        let Expr::ScalarFunction(function) = expr else { return None };
        let udf = function.func.inner().downcast_ref::<CallUdf>()?;
        Some((&udf.call, &function.args))
    }

    pub fn name(&self) -> &'static str {
        match self.operation {
            Operation::Function(function) => function.name,
            Operation::Cast(_) => "::",
        }
    }
}

struct CallUdf {
    name: String,
    signature: Signature,
    call: Call,
    context: Arc<EvalContext>,
}

impl CallUdf {
    /// What makes two calls equal. The locale is included so that continuous queries with different time zones do not
    /// share a call, and the commit so that lookups in different states of a table do not.
    fn identity(&self) -> (&str, &[Type], &Type, bool, Zone, bool, Option<CommitNumber>) {
        let explicit = matches!(self.call.operation, Operation::Cast(Coercion::Explicit));
        let Locale { zone, day_first, .. } = self.context.locale();
        let commit = (self.call.dependence() == Dependence::Lookup).then_some(self.context.snapshot.commit);
        (&self.name, &self.call.types, &self.call.returns, explicit, zone, day_first, commit)
    }
}

impl fmt::Debug for CallUdf {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity().fmt(out)
    }
}

impl PartialEq for CallUdf {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for CallUdf {}

impl Hash for CallUdf {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl ScalarUDFImpl for CallUdf {
    /// DataFusion asks for the name or the return type on each walk over an expression, so a long walk can be
    /// interrupted here.
    fn name(&self) -> &str {
        interrupt::tick();
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>, DataFusionError> {
        Ok(given.to_vec())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        interrupt::tick();
        Ok(self.call.returns.arrow())
    }

    fn invoke_with_args(&self, input: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let constant = input.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
        if constant && self.call.dependence() != Dependence::Volatile {
            let result = self.call.evaluate_columns(&input.args, 1, &self.context)?;
            return Ok(ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?));
        }
        Ok(ColumnarValue::Array(self.call.evaluate_columns(&input.args, input.number_rows, &self.context)?))
    }
}
