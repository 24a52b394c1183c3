//! The functions and operators whose answers must be PostgreSQL's, PostGIS's or STAR's.
//!
//! Each is a signature and a body over [`Value`]s, and may add a kernel over whole columns.
//! Overloads are chosen by PostgreSQL's rules. Names that are not here fall to DataFusion.

pub(crate) mod aggregate;
mod arithmetic;
pub(crate) mod array;
mod call;
pub(crate) mod extract;
mod float_sum;
mod format;
mod h3;
mod json;
mod math;
mod measure;
mod overload;
pub(crate) mod postgis;
pub(crate) mod sketch;
pub(crate) mod space;
pub(crate) mod spread;
mod system;
#[cfg(debug_assertions)]
mod testing;
pub(crate) mod text;
pub(crate) mod time;
pub(crate) mod topk;

use std::fmt;
use std::sync::LazyLock;

use arrow::array::ArrayRef;
use datafusion::logical_expr::ColumnarValue;
use foldhash::HashMap;
use stardb_storage::Type;

pub(crate) use self::call::{Args, Call, Operation};
pub(crate) use self::overload::{Argument, resolve, unify};
use crate::value::Value;
use crate::{Result, type_oid};

type Body = Box<dyn Fn(&Args) -> Result<Value<'static>> + Send + Sync>;
/// Works out a result type that depends on the arguments' types and literal integers.
type Refine = fn(&[Type], &[Argument]) -> Type;
/// Works on whole columns, or gives `None` to leave them to the body.
type Kernel = Box<dyn Fn(&[ColumnarValue], usize, &Type, &crate::Env) -> Result<Option<ArrayRef>> + Send + Sync>;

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
pub(crate) enum Reads {
    Nothing,
    /// A table or a topic model that the call names.
    Lookup,
    /// The clock, the session or the catalog, which stay the same during a statement.
    Statement,
    /// It gives another result, or has an effect, at each call.
    Volatile,
}

pub(crate) struct Function {
    pub name: &'static str,
    parameters: Vec<Parameter>,
    required: usize,
    /// Whether the last parameter repeats.
    variadic: bool,
    returns: Parameter,
    refine: Option<Refine>,
    /// Whether the body sees NULLs. Otherwise any NULL argument gives NULL.
    takes_nulls: bool,
    pub reads: Reads,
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

    pub fn takes_nulls(&mut self) -> &mut Self {
        self.takes_nulls = true;
        self
    }

    pub fn reads(&mut self, reads: Reads) -> &mut Self {
        self.reads = reads;
        self
    }

    fn returning(&mut self, refine: Refine) -> &mut Self {
        self.refine = Some(refine);
        self
    }

    fn kernel(&mut self, kernel: impl Fn(&[ColumnarValue], usize) -> Result<Option<ArrayRef>> + Send + Sync + 'static) {
        self.kernel_in(move |columns, rows, _, _| kernel(columns, rows));
    }

    /// A kernel that is also given its result's type and the environment.
    fn kernel_in(
        &mut self,
        kernel: impl Fn(&[ColumnarValue], usize, &Type, &crate::Env) -> Result<Option<ArrayRef>> + Send + Sync + 'static,
    ) {
        self.kernel = Some(Box::new(kernel));
    }
}

#[derive(Default)]
pub(crate) struct Registry(HashMap<&'static str, Vec<Function>>);

impl Registry {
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
            reads: Reads::Nothing,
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

static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
    let mut registry = Registry::default();
    for register in [
        arithmetic::register,
        array::register,
        extract::register,
        format::register,
        h3::register,
        json::register,
        measure::register,
        math::register,
        postgis::register,
        space::register,
        spread::register,
        system::register,
        text::register,
        time::register,
        crate::catalog::register,
        crate::continuous::register,
    ] {
        register(&mut registry);
    }
    #[cfg(debug_assertions)]
    testing::register(&mut registry);
    registry
});

/// The overloads of a name, of which there is at least one.
pub(crate) fn overloads(name: &str) -> Option<&'static [Function]> {
    REGISTRY.0.get(name).map(Vec::as_slice)
}

/// The overloads that users call by name, in a fixed order.
pub(crate) fn listed() -> &'static [&'static Function] {
    static LISTED: LazyLock<Vec<&Function>> = LazyLock::new(|| {
        let is_word = |name: &str| name.starts_with(char::is_lowercase) && !name.contains(' ');
        let mut functions: Vec<_> = REGISTRY.0.values().flatten().filter(|function| is_word(function.name)).collect();
        functions.sort_by_key(|function| function.name);
        functions
    });
    &LISTED
}
