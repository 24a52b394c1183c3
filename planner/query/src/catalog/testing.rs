//! SQL functions that tests need in a running server. Only a debug build has them.

use std::sync::atomic::Ordering;

use stardb_functions::borrowed::{BORROWED, BORROWED_AGGREGATES};
use stardb_functions::function::{Dependence, FunctionRegistry};
use stardb_storage::{HOST_SHIFT, vital};
use stardb_types::value::datetime::SECOND;

/// Each function and operator as `name|type,type`. A DataFusion function has `?` in place of its types.
fn signatures() -> Vec<String> {
    let ours = crate::catalog::function_registry()
        .all()
        .filter(|function| function.name != "star.panic" && function.dependence != Dependence::Volatile)
        .map(|function| format!("{}|{}", function.name, function.parameter_names().join(",")));
    let mut all: Vec<_> =
        ours.chain(BORROWED.iter().chain(BORROWED_AGGREGATES).map(|name| format!("{name}|?"))).collect();
    all.sort();
    all
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("star.panic", "int8 -> int8", |args| panic!("a test has asked for this with {}", args[0].int()));
    functions
        .add("star.panic_in", "text -> bool", |args| {
            args[0].text().clone_into(&mut vital::DOOMED.lock());
            Ok(true.into())
        })
        .depends_on(Dependence::Volatile);
    functions
        .add("star.shift_host_clock", "int8 -> bool", |args| {
            HOST_SHIFT.store(args[0].int() * SECOND, Ordering::Relaxed);
            Ok(true.into())
        })
        .depends_on(Dependence::Volatile);
    functions.add("star.signatures", "text[]", |_| Ok(signatures().into_iter().collect()));
}
