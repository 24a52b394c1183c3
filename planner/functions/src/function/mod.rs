//! What a scalar function or an operator is, and the registry that holds them.
//!
//! A function is a signature and a body over [`Value`]s, and may add a kernel over whole columns. Overloads are chosen
//! by PostgreSQL's rules.

mod call;
mod overload;

use std::fmt;

use arrow::array::ArrayRef;
use datafusion::logical_expr::ColumnarValue;
use foldhash::HashMap;
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Result, type_oid};

pub use self::call::{Args, Call, Operation};
pub use self::overload::{Argument, undefined, unify};

type Body = Box<dyn Fn(&Args) -> Result<Value<'static>> + Send + Sync>;
/// Works out a result type that depends on the arguments' types and literal integers.
type Refine = fn(&[Type], &[Argument]) -> Type;
/// Works on whole columns, or gives `None` to leave them to the body.
type Kernel =
    Box<dyn Fn(&[ColumnarValue], usize, &Type, &crate::EvalContext) -> Result<Option<ArrayRef>> + Send + Sync>;

#[derive(Debug, Clone, PartialEq)]
enum Parameter {
    Of(Type),
    Any,
    /// The type that all `same` arguments and the elements of `same[]` ones have in common.
    Same,
    SameArray,
}

/// What a function's result depends on besides its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dependence {
    Nothing,
    /// A table or a topic model that the call names.
    Lookup,
    /// The clock, the session or the catalog, which stay the same during a statement.
    Statement,
    /// Each call may give a different result, or have a side effect.
    Volatile,
}

pub struct Function {
    pub name: &'static str,
    parameters: Vec<Parameter>,
    required: usize,
    /// Whether the last parameter repeats.
    variadic: bool,
    returns: Parameter,
    refine: Option<Refine>,
    /// Whether the body sees NULLs. Otherwise any NULL argument gives NULL.
    takes_nulls: bool,
    /// Whether the array that it gives stands for a set of rows.
    returns_set: bool,
    /// Whether its time grows no faster than its arguments, so that a cancel can wait for a call.
    takes_one_pass: bool,
    /// The names of its parameters, if they have any, each with its default or else an empty text.
    pub named: &'static [(&'static str, &'static str)],
    pub dependence: Dependence,
    body: Body,
    kernel: Option<Kernel>,
}

impl fmt::Display for Parameter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Of(data_type) => data_type.fmt(out),
            Self::Any => out.write_str("\"any\""),
            Self::Same => out.write_str("anycompatible"),
            Self::SameArray => out.write_str("anycompatiblearray"),
        }
    }
}

impl Function {
    /// The parameters and the result, as psql lists them.
    pub fn signature(&self) -> (String, String) {
        let parameter = |(position, parameter): (usize, &Parameter)| match position < self.required {
            true => parameter.to_string(),
            false if self.variadic => format!("VARIADIC {parameter}"),
            false => format!("[{parameter}]"),
        };
        (self.parameters.iter().enumerate().map(parameter).collect::<Vec<_>>().join(", "), self.returns.to_string())
    }

    /// The types of the parameters and of the result, as far as they are fixed.
    pub fn types(&self) -> (Vec<Option<&Type>>, Option<&Type>) {
        fn fixed(parameter: &Parameter) -> Option<&Type> {
            if let Parameter::Of(data_type) = parameter { Some(data_type) } else { None }
        }
        (self.parameters.iter().map(fixed).collect(), fixed(&self.returns))
    }

    pub fn parameter_names(&self) -> Vec<String> {
        self.parameters.iter().map(ToString::to_string).collect()
    }

    #[cfg(test)]
    pub(crate) fn has_kernel(&self) -> bool {
        self.kernel.is_some()
    }

    pub fn takes_nulls(&mut self) -> &mut Self {
        self.takes_nulls = true;
        self
    }

    pub fn depends_on(&mut self, reads: Dependence) -> &mut Self {
        self.dependence = reads;
        self
    }

    pub fn returns_set(&mut self) -> &mut Self {
        self.returns_set = true;
        self
    }

    pub fn named(&mut self, parameters: &'static [(&'static str, &'static str)]) -> &mut Self {
        self.named = parameters;
        self
    }

    pub fn returning(&mut self, refine: Refine) -> &mut Self {
        self.refine = Some(refine);
        self
    }

    pub fn kernel(
        &mut self,
        kernel: impl Fn(&[ColumnarValue], usize) -> Result<Option<ArrayRef>> + Send + Sync + 'static,
    ) {
        self.kernel_with_context(move |columns, rows, _, _| kernel(columns, rows));
    }

    /// Sets a kernel that is also given the result's type and the [`EvalContext`](crate::EvalContext).
    pub fn kernel_with_context(
        &mut self,
        kernel: impl Fn(&[ColumnarValue], usize, &Type, &crate::EvalContext) -> Result<Option<ArrayRef>>
        + Send
        + Sync
        + 'static,
    ) {
        self.kernel = Some(Box::new(kernel));
    }
}

#[derive(Default)]
pub struct FunctionRegistry(HashMap<&'static str, Vec<Function>>);

impl FunctionRegistry {
    /// The overloads of a name, of which there is at least one.
    pub fn overloads(&self, name: &str) -> Option<&[Function]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// Every overload, in no order.
    pub fn all(&self) -> impl Iterator<Item = &Function> {
        self.0.values().flatten()
    }

    /// The call of the overload that fits some arguments best.
    pub fn resolve(&'static self, name: &str, arguments: &[Argument]) -> Result<Call> {
        overload::resolve(name, self.overloads(name).unwrap_or_default(), arguments)
    }

    /// The same, of the overloads whose parameters have these names.
    pub fn resolve_named(&'static self, name: &str, named: &[(&str, &str)], arguments: &[Argument]) -> Result<Call> {
        let overloads = self.overloads(name).unwrap_or_default().iter();
        overload::resolve(name, overloads.filter(|overload| overload.named == named), arguments)
    }

    /// Adds functions whose time grows no faster than their arguments.
    pub fn in_one_pass(&mut self, register: fn(&mut Self)) {
        let mut added = Self::default();
        register(&mut added);
        for function in added.0.into_values().flatten() {
            self.0.entry(function.name).or_default().push(Function { takes_one_pass: true, ..function });
        }
    }

    /// Adds an overload, given as `int4, text? -> bool`. A `?` marks an optional parameter and
    /// `...` one that repeats. Of overloads that fit equally well the first is chosen.
    pub fn add(
        &mut self,
        name: &'static str,
        signature: &str,
        body: impl Fn(&Args) -> Result<Value<'static>> + Send + Sync + 'static,
    ) -> &mut Function {
        let (parameters, returns) = signature.split_once("->").unwrap_or(("", signature));
        let written: Vec<_> = parameters.split(',').map(str::trim).filter(|word| !word.is_empty()).collect();
        self.0.entry(name).or_default().push_mut(Function {
            name,
            parameters: written.iter().map(|word| parameter(word.trim_end_matches(['?', '.']))).collect(),
            required: written.iter().filter(|word| !word.ends_with(['?', '.'])).count(),
            variadic: parameters.contains("..."),
            returns: parameter(returns.trim()),
            refine: None,
            takes_nulls: false,
            returns_set: false,
            takes_one_pass: false,
            named: &[],
            dependence: Dependence::Nothing,
            body: Box::new(body),
            kernel: None,
        })
    }
}

fn parameter(word: &str) -> Parameter {
    let named = |name: &str| {
        let entry = type_oid::TYPES.iter().find(|entry| entry.name == name);
        entry.unwrap_or_else(|| unreachable!("a signature names the type {name}")).data_type.clone()
    };
    match (word, word.strip_suffix("[]")) {
        ("any", _) => Parameter::Any,
        ("same", _) => Parameter::Same,
        ("same[]", _) => Parameter::SameArray,
        (_, Some(element)) => Parameter::Of(Type::array_of(named(element))),
        (name, None) => Parameter::Of(named(name)),
    }
}
