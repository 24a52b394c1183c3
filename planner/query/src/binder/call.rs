//! Calls: which kind of function a name means, its named and variadic arguments, and the scalar and set-returning ones.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, when};
use stardb_functions::borrowed::BORROWED;
use stardb_functions::function::Call;
use stardb_functions::scalar::extract;
use stardb_functions::scalar::time_bucket::BUCKET_ORIGIN;
use stardb_storage::{LookupSources, Relation, Type};
use stardb_syntax::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments};
use stardb_syntax::{VARIADIC, function_name, normalise, parse_type};
use stardb_types::error::nearest_name;
use stardb_types::value::{Coercion, Value, element_type};
use stardb_types::{Code, Error, Result, bail};

use super::scope::Clause;
use super::typed::{Typed, null_of};
use super::{Binder, aggregate, refuse, window};
use crate::catalog::function_registry;
use crate::execution::bounded;

/// A call as it is written.
pub(super) struct Written<'a> {
    pub name: String,
    pub arguments: &'a [FunctionArg],
    pub is_distinct: bool,
    pub order: &'a [ast::OrderByExpr],
    pub within_group: &'a [ast::OrderByExpr],
    pub filter: Option<&'a ast::Expr>,
    pub over: Option<&'a ast::WindowType>,
}

impl<'a> Written<'a> {
    fn of(function: &'a ast::Function) -> Result<Self> {
        let ast::Function { name, uses_odbc_syntax, parameters, args, filter, null_treatment, over, within_group } =
            function;
        refuse(*uses_odbc_syntax, "{")?;
        refuse(*parameters != FunctionArguments::None, "(")?;
        refuse(null_treatment.is_some(), "NULLS")?;
        let mut call = Self {
            name: function_name(name),
            arguments: &[],
            is_distinct: false,
            order: &[],
            within_group,
            filter: filter.as_deref(),
            over: over.as_ref(),
        };
        if let FunctionArguments::List(ast::FunctionArgumentList { duplicate_treatment, args, clauses }) = args {
            call.arguments = args;
            call.is_distinct = *duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
            for clause in clauses {
                match clause {
                    ast::FunctionArgumentClause::OrderBy(keys) => call.order = keys,
                    other => refuse(true, &other.to_string())?,
                }
            }
        }
        Ok(call)
    }

    pub fn is_star(&self) -> bool {
        matches!(self.arguments, [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)])
    }

    /// Refuses the clauses that only an aggregate takes.
    pub fn refuse_aggregate_clauses(&self) -> Result<()> {
        let name = &self.name;
        let clauses = [
            (self.is_star(), "*"),
            (self.is_distinct, "DISTINCT"),
            (!self.within_group.is_empty(), "WITHIN GROUP"),
            (!self.order.is_empty(), "ORDER BY"),
            (self.filter.is_some(), "FILTER"),
        ];
        match clauses.into_iter().find(|(is_present, _)| *is_present) {
            Some((_, clause)) => bail!(WrongObjectType, "{clause} specified, but {name} is not an aggregate function"),
            None => Ok(()),
        }
    }
}

/// The error for a call that no overload fits.
pub(super) fn no_such_function(name: &str, operands: &[Typed]) -> Error {
    let arguments: Vec<_> = operands.iter().map(Typed::argument).collect();
    stardb_functions::function::undefined(name, &arguments)
}

fn with_suggestion(error: Error, name: &str) -> Error {
    let scalars = function_registry().all().map(|function| function.name).chain(BORROWED.iter().copied());
    let all = scalars.chain(aggregate::names()).chain(window::FUNCTIONS.iter().copied()).chain(["coalesce", "nullif"]);
    match nearest_name(name, all.filter(|known| !known.contains(' '))) {
        Some(near) => error.hint(format_args!("Perhaps you meant {near}.")),
        None => error.hint("StarDB has no function of this name. In psql, \\df lists those that it has."),
    }
}

impl Binder<'_> {
    pub(super) fn call(&mut self, function: &ast::Function) -> Result<Typed> {
        let call = Written::of(function)?;
        if let FunctionArguments::Subquery(query) = &function.args {
            refuse(call.name != "array", "SELECT")?;
            return self.array_of_rows(query);
        }
        if window::FUNCTIONS.contains(&call.name.as_str()) && call.within_group.is_empty() {
            return self.window_function(&call);
        }
        if let "istream" | "dstream" | "rstream" = call.name.as_str() {
            return Err(Error::unsupported(format_args!("{} here", function.name))
                .hint("It goes round the select list of a query's outermost SELECT, once."));
        }
        let operands = if call.is_star() { Vec::new() } else { self.arguments(&call.name, call.arguments)? };
        if aggregate::is_one(&call, &operands) {
            return self.aggregate(&call, operands);
        }
        let value = self.function(&call.name, operands)?;
        call.refuse_aggregate_clauses()?;
        if call.over.is_some() {
            bail!(
                WrongObjectType,
                "OVER specified, but {} is not a window function nor an aggregate function",
                call.name
            );
        }
        Ok(value)
    }

    /// The arguments of a call that are given by their position, and those given by name.
    fn written_arguments(&mut self, written: &[FunctionArg]) -> Result<(Vec<Typed>, NamedArguments)> {
        let mut operands = Vec::new();
        let mut named: Vec<(String, Typed)> = Vec::new();
        for argument in written {
            let (name, value) = match argument {
                FunctionArg::Unnamed(value) => (None, value),
                FunctionArg::Named { name, arg, operator: _ }
                | FunctionArg::ExprNamed { name: ast::Expr::Identifier(name), arg, operator: _ } => {
                    (Some(normalise(name)), arg)
                }
                FunctionArg::ExprNamed { name, .. } => bail!(SyntaxError, "syntax error at or near \"{name}\""),
            };
            let value = match value {
                FunctionArgExpr::Expr(ast::Expr::Prefixed { prefix, value }) if prefix.value == VARIADIC => {
                    operands.extend(self.variadic(value)?);
                    continue;
                }
                FunctionArgExpr::Expr(expr) => self.expr(expr)?,
                FunctionArgExpr::QualifiedWildcard(item) => self.whole_row(&super::select::last_name(item)?)?,
                FunctionArgExpr::Wildcard | FunctionArgExpr::WildcardWithOptions(_) => {
                    bail!(SyntaxError, "syntax error at or near \"*\"")
                }
            };
            match name {
                Some(name) if named.iter().any(|(known, _)| *known == name) => {
                    bail!(SyntaxError, "argument name \"{name}\" used more than once")
                }
                Some(name) => named.push((name, value)),
                None if named.is_empty() => operands.push(value),
                None => bail!(SyntaxError, "positional argument cannot follow named argument"),
            }
        }
        Ok((operands, named))
    }

    /// The arguments of a function that is not in the registry, as its parameters' types.
    pub(super) fn arguments_for(
        &mut self,
        function: &str,
        written: &[FunctionArg],
        parameters: &[(&str, Type)],
    ) -> Result<Vec<Typed>> {
        let (mut operands, mut named) = self.written_arguments(written)?;
        for (name, _) in parameters.iter().skip(operands.len()) {
            operands.extend(named.extract_if(.., |(given, _)| given == name).map(|(_, value)| value));
        }
        let fits = |(operand, (_, wanted)): (&Typed, &(&str, Type))| {
            operand.data_type.as_ref().is_none_or(|given| Coercion::between(given, wanted) == Some(Coercion::Implicit))
        };
        if operands.len() != parameters.len() || !named.is_empty() || !operands.iter().zip(parameters).all(fits) {
            return Err(no_such_function(function, &operands));
        }
        operands
            .into_iter()
            .zip(parameters)
            .map(|(operand, (_, wanted))| self.convert(operand, wanted, Coercion::Implicit))
            .collect()
    }

    /// The arguments of a call, in the order of the function's parameters.
    pub(super) fn arguments(&mut self, function: &str, written: &[FunctionArg]) -> Result<Vec<Typed>> {
        let (operands, named) = self.written_arguments(written)?;
        if named.is_empty() {
            return Ok(operands);
        }
        let (operands, parameters) = with_named(function, operands, named)?;
        // A literal gets its type here, so that no overload with other names can be chosen for it.
        let arguments = Vec::from_iter(operands.iter().map(Typed::argument));
        let call = function_registry().resolve_named(function, parameters, &arguments)?;
        let typed = |(operand, wanted): (Typed, &Type)| match operand.data_type {
            None => self.convert(operand, wanted, Coercion::Implicit),
            Some(_) => Ok(operand),
        };
        operands.into_iter().zip(&call.types).map(typed).collect()
    }

    /// The elements of the array after VARIADIC, whose length must be known.
    fn variadic(&mut self, array: &ast::Expr) -> Result<Vec<Typed>> {
        if let ast::Expr::Array(array) = array {
            let elements = self.exprs(&array.elem)?;
            let (elements, data_type) = self.unified(elements, "ARRAY")?;
            return Ok(elements.into_iter().map(|element| Typed::new(element, data_type.clone())).collect());
        }
        let array = self.expr(array)?;
        let data_type = array.data_type.clone().unwrap_or(Type::array_of(Type::Text));
        if !matches!(data_type, Type::Array(_)) {
            bail!(DatatypeMismatch, "VARIADIC argument must be an array");
        }
        match self.known_value(array, &data_type, "an array after VARIADIC")? {
            Value::Array(values) => {
                values.iter().map(|value| Typed::constant(value, element_type(&data_type).clone())).collect()
            }
            _ => Err(Error::unsupported("NULL after VARIADIC")),
        }
    }

    /// A call of anything but an aggregate or a window function.
    pub(super) fn function(&mut self, name: &str, operands: Vec<Typed>) -> Result<Typed> {
        let value = self.scalar_or_array(name, operands)?;
        if !Call::of(&value.expr).is_some_and(|(call, _)| call.returns_set()) {
            return Ok(value);
        }
        if let Clause::Plain(clause) = self.level().clause {
            bail!(FeatureNotSupported, "set-returning functions are not allowed in {clause}");
        } else if self.level().clause != Clause::List {
            bail!(FeatureNotSupported, "set-returning functions are not allowed here");
        }
        let data_type = element_type(&value.settled_type()).clone();
        let known = self.level().sets.iter().find(|(array, _)| *array == value.expr && !array.is_volatile());
        let column = match known {
            Some((_, column)) => column.clone(),
            None => {
                let column = self.fresh_column(name);
                self.level().sets.push((value.expr, column.clone()));
                self.level().types.push((column.clone(), data_type.arrow()));
                column
            }
        };
        self.without_wrapper(Typed::column(column, data_type))
    }

    /// A set of arrays is held as one of records, since arrays do not nest. Their one field has no name.
    pub(super) fn without_wrapper(&self, element: Typed) -> Result<Typed> {
        match &element.data_type {
            Some(Type::Record(fields)) if matches!(&**fields, [(name, _)] if name.is_empty()) => {
                Ok(self.fields_of(&element)?.remove(0).1)
            }
            _ => Ok(element),
        }
    }

    /// The same, where a set-returning function gives its rows as an array.
    pub(super) fn scalar_or_array(&mut self, name: &str, mut operands: Vec<Typed>) -> Result<Typed> {
        match (name, operands.as_slice()) {
            ("coalesce", [_, ..]) => return self.coalesce(operands),
            ("nullif", [_, _]) => return self.null_if(operands),
            ("greatest" | "least", [_, ..]) => {
                let (values, data_type) = self.unified(operands, &name.to_uppercase())?;
                super::compare::check_comparable(&data_type, "ordering")?;
                operands = values.into_iter().map(|value| Typed::new(value, data_type.clone())).collect();
            }
            ("pg_typeof", [operand]) if operand.data_type.is_none() => return Ok(Typed::text("unknown")),
            ("pg_typeof", [operand]) if Call::of(&operand.expr).is_some_and(|(call, _)| call.name() == name) => {
                return Ok(Typed::text("regtype"));
            }
            // A serial column's sequence is no relation, so its name is not looked up as one.
            ("nextval" | "setval", [first, ..])
                if let Some((call, [name])) = Call::of(&first.expr)
                    && call.name() == "regclass"
                    && call.types[0].is_text() =>
            {
                operands[0] = Typed::new(name.clone(), Type::Text);
            }
            ("pg_typeof", [operand])
                if let Some(function) = self.shown_by(&operand.expr)
                    && let Some(name) = function.strip_suffix(" name") =>
            {
                return Ok(Typed::text(name));
            }
            ("st_estimatedextent", _) => return self.estimated_extent(operands),
            ("region_of" | "nearest_of" | "topic_of", _) => return self.lookup(name, operands),
            _ => {}
        }
        let arguments: Vec<_> = operands.iter().map(Typed::argument).collect();
        let is_all_text = operands.iter().all(|operand| operand.data_type.as_ref().is_none_or(Type::is_text));
        let own = function_registry().resolve(name, &arguments);
        match own {
            _ if BORROWED.contains(&name) && (is_all_text || own.is_err()) => self.borrowed(name, operands),
            Ok(call) if name == "time_bucket" => self.time_bucket(call, operands),
            Ok(call) => self.called(call, operands),
            // A type's name is also the function that casts to it.
            Err(_)
                if let (Ok(to), [operand]) = (parse_type(name), operands.as_slice())
                    && operand.data_type.as_ref().is_none_or(|from| Coercion::between(from, &to).is_some()) =>
            {
                self.convert(operands.remove(0), &to, Coercion::Explicit)
            }
            Err(error) if function_registry().overloads(name).is_none() => Err(with_suggestion(error, name)),
            Err(error) => Err(error),
        }
    }

    /// Buckets of a fixed width are bound as `date_bin`, which storage's views can serve.
    fn time_bucket(&self, call: Call, mut operands: Vec<Typed>) -> Result<Typed> {
        if let [Type::Interval, time @ (Type::Timestamptz | Type::Timestamp)] = &call.types[..]
            && let Ok(Value::Interval(width)) = self.known_value(operands[0].clone(), &Type::Interval, "a width")
            && width.months == 0
            && width.span() > 0
        {
            operands.push(Typed::constant(&BUCKET_ORIGIN.into(), time.clone())?);
            return self.resolved("date_bin", operands);
        }
        self.called(call, operands)
    }

    /// `ST_EstimatedExtent` is bound as the query for the exact extent, to which grants and policies apply.
    fn estimated_extent(&mut self, mut operands: Vec<Typed>) -> Result<Typed> {
        operands.pop_if(|last| last.data_type == Some(Type::Bool));
        if !matches!(operands.len(), 2 | 3) {
            return Err(no_such_function("st_estimatedextent", &operands));
        }
        let mut names = Vec::new();
        for operand in operands {
            match self.known_value(operand, &Type::Text, "a name")? {
                Value::Text(name) => names.push(stardb_syntax::quoted(&name)),
                _ => return Typed::constant(&Value::Null, Type::Box2d),
            }
        }
        let column = names.pop().unwrap_or_default();
        let query = format!("(SELECT st_extent({column}::geometry) FROM {})", names.join("."));
        self.expr(&stardb_syntax::parse_expression(&query)?).map_err(Error::without_position)
    }

    fn null_if(&mut self, mut operands: Vec<Typed>) -> Result<Typed> {
        let common = super::compare::comparison_type(&operands, Operator::Eq)?;
        let other = operands.remove(1);
        let mut value = operands.remove(0);
        // The result has the type that the comparison takes its first operand in.
        let is_exact =
            |given: &Type| given.is_integer() && common.is_integer() || *given == Type::Float4 || given.is_instant();
        if !value.data_type.as_ref().is_some_and(is_exact) {
            value = self.convert(value, &common, Coercion::Implicit)?;
        }
        self.computed_once(value, |binder, value| {
            let data_type = value.settled_type();
            let is_equal = binder.compare(value.clone(), Operator::Eq, other)?.expr;
            Ok(Typed::new(when(is_equal, null_of(&data_type)?).otherwise(value.expr)?, data_type))
        })
    }

    /// One of DataFusion's string functions.
    fn borrowed(&self, name: &str, operands: Vec<Typed>) -> Result<Typed> {
        let (parameters, required, returns) = stardb_functions::borrowed::signature(name);
        let fits = |(operand, wanted): (&Typed, &Type)| {
            operand.data_type.as_ref().is_none_or(|given| Coercion::between(given, wanted) == Some(Coercion::Implicit))
        };
        if !(required..=parameters.len()).contains(&operands.len()) || !operands.iter().zip(parameters).all(fits) {
            return Err(no_such_function(name, &operands));
        }
        let operands = operands.into_iter().zip(parameters).map(|(operand, wanted)| self.coerce(operand, wanted));
        let call = self.context.runtime.serial.scalar_functions()[name].call(operands.collect::<Result<_>>()?);
        let call = bounded::stoppable(call, |position| parameters[position].clone(), &self.context.runtime)?;
        Ok(Typed::new(call, returns))
    }

    /// A call that names a table or a topic model, on which the statement then depends.
    fn lookup(&mut self, name: &str, mut operands: Vec<Typed>) -> Result<Typed> {
        let is_topic = name == "topic_of";
        let literal = |position: usize| match operands.get(position) {
            Some(Typed {
                expr: Expr::Literal(ScalarValue::Utf8(Some(text)), _),
                data_type: None,
                position: Some(_),
            }) => Ok(text),
            _ => {
                let form = if is_topic { "text, 'model'" } else { "loc, 'table', 'column'" };
                let error = Code::UndefinedFunction.error(format_args!("{name} takes its names as string literals"));
                Err(error.hint(format_args!("Write {name}({form}).")))
            }
        };
        let context = self.context;
        self.is_reusable.set(false);
        context.staleness.clone().map_or(Ok(()), Err)?;
        if is_topic {
            self.grants().require_unrestricted("use a topic model")?;
            context.dependencies.note_model(&extract::model(literal(1)?, &context.eval)?.name);
            return self.resolved(name, operands);
        }
        let (table, column) = extract::table(literal(1)?, literal(2)?, &context.eval)?;
        self.read_whole(&Relation::Table(table.clone()), name)?;
        let read = context.dependencies.note_lookup(table, column);
        operands.insert(0, Typed::constant(&Value::Null, table.definition.columns[column].data_type.clone())?);
        let mut found = self.resolved(&name.replace('_', " "), operands)?;
        // A continuous query's calls have no snapshot, so this one gets its table. The query is planned anew when that changes.
        if let Some((call, operands)) = Call::of(&found.expr).filter(|_| context.is_continuous) {
            let mut snapshot =
                context.eval.snapshot.restricted_to(&LookupSources { tables: vec![read], ..Default::default() });
            snapshot.commit = context.eval.snapshot.commit;
            found.expr = call.clone().on(operands.to_vec(), &self.run_context.at_snapshot(Arc::new(snapshot)).eval);
        }
        Ok(found)
    }
}

type NamedArguments = Vec<(String, Typed)>;
type ParameterNames = &'static [(&'static str, &'static str)];

/// Puts named arguments in their places, and defaults in those that are left out before them.
fn with_named(
    function: &str,
    mut operands: Vec<Typed>,
    mut named: Vec<(String, Typed)>,
) -> Result<(Vec<Typed>, ParameterNames)> {
    let overloads = function_registry().overloads(function).unwrap_or_default();
    let has_all = |parameters: &&[(&str, &str)]| {
        let rest = parameters.get(operands.len()..).unwrap_or_default();
        named.iter().all(|(name, _)| rest.iter().any(|(known, _)| known == name))
    };
    let missing = |named: &[(String, Typed)]| {
        let names = named.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        Code::UndefinedFunction
            .error(format_args!("function {function} with the named arguments {names} does not exist"))
    };
    let parameters = overloads.iter().map(|overload| overload.named).find(has_all).ok_or_else(|| missing(&named))?;
    for (name, default) in &parameters[operands.len()..] {
        match named.iter().position(|(given, _)| given == name) {
            Some(position) => operands.push(named.swap_remove(position).1),
            None if named.is_empty() => break,
            None if default.is_empty() => return Err(missing(&named)),
            None => operands.push(Typed::unknown(Some((*default).to_owned()))),
        }
    }
    Ok((operands, parameters))
}
