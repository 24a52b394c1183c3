//! The advisory locks, the functions that FOR UPDATE is bound to, and `ctid`.

use stardb_storage::{ObjectId, RowId};
use stardb_types::value::Value;
use stardb_types::{Code, Error, Result, bail};

use crate::function::{Args, Dependence, FunctionRegistry};
use crate::locks::{LockKey, LockMode, Locks};
use crate::{Effect, outdated};

/// What FOR UPDATE does about a row that another transaction has locked.
pub const WAIT: i32 = 0;
pub const NOWAIT: i32 = 1;
pub const SKIP_LOCKED: i32 = 2;

const TID_BITS: u32 = 48;
/// Of a stream's `ctid`, these bits say how many of the others hold the row's ordinal.
const LENGTH_BITS: u32 = 6;

pub(super) fn register(functions: &mut FunctionRegistry) {
    let names = [
        ["pg_advisory_lock", "pg_try_advisory_lock"],
        ["pg_advisory_lock_shared", "pg_try_advisory_lock_shared"],
        ["pg_advisory_xact_lock", "pg_try_advisory_xact_lock"],
        ["pg_advisory_xact_lock_shared", "pg_try_advisory_xact_lock_shared"],
    ];
    for key in ["int8", "int4, int4"] {
        for [waiting, trying] in names {
            let mode =
                LockMode { is_shared: waiting.ends_with("shared"), ends_with_transaction: waiting.contains("xact") };
            let lock = move |args: &Args| {
                advisory(args).and_then(|_| args.context.lock(advisory_key(args), mode)).map(|()| "".into())
            };
            functions.add(waiting, &format!("{key} -> text"), lock).depends_on(Dependence::Volatile);
            let try_lock =
                move |args: &Args| Ok(advisory(args)?.try_lock(session(args), advisory_key(args), mode)?.into());
            functions.add(trying, &format!("{key} -> bool"), try_lock).depends_on(Dependence::Volatile);
        }
        for (name, is_shared) in [("pg_advisory_unlock", false), ("pg_advisory_unlock_shared", true)] {
            let unlock = move |args: &Args| {
                let mode = LockMode { is_shared, ends_with_transaction: false };
                let was_held = advisory(args)?.unlock(session(args), advisory_key(args), mode);
                if !was_held {
                    args.context
                        .client
                        .request(Effect::Notice(Code::ObjectNotInPrerequisiteState.error("you don't own that lock")))?;
                }
                Ok(was_held.into())
            };
            functions.add(name, &format!("{key} -> bool"), unlock).depends_on(Dependence::Volatile);
        }
    }
    let unlock_all = |args: &Args| {
        args.context.client.sessions()?.locks().release(session(args), |mode| !mode.ends_with_transaction);
        Ok("".into())
    };
    functions.add("pg_advisory_unlock_all", "text", unlock_all).depends_on(Dependence::Volatile);

    let is_free = |args: &Args| {
        let (key, mode) = row_lock(args);
        Ok((!args.context.client.sessions()?.locks().is_blocked(session(args), key, mode)).into())
    };
    functions.add("row is free", "int8, int8, bool -> bool", is_free).depends_on(Dependence::Volatile);
    functions.add("lock row", "int8, int8, bool, int4 -> bool", lock_row).depends_on(Dependence::Volatile);

    functions.add("tid of", "int8 -> tid", |args| {
        // The highest byte of a row's id is its node's.
        let id = args[0].int() as u64;
        Ok(tid(id >> 56 << 40 | id & ((1 << 40) - 1)))
    });
    functions
        .add("tid of", "int8, int8 -> tid", |args| Ok(tid(packed_arrival(args[0].int() as u64, args[1].int() as u32))));
}

fn tid(number: u64) -> Value<'static> {
    number.to_be_bytes()[2..].to_vec().into()
}

/// The ordinal's length, as many of the commit's lowest bits as there is room for, and the ordinal without its first bit.
fn packed_arrival(commit: u64, ordinal: u32) -> u64 {
    let length = u32::BITS - ordinal.leading_zeros();
    let ordinal_bits = length.saturating_sub(1);
    let rest = commit << ordinal_bits | u64::from(ordinal) & ((1 << ordinal_bits) - 1);
    u64::from(length) << (TID_BITS - LENGTH_BITS) | rest & ((1 << (TID_BITS - LENGTH_BITS)) - 1)
}

fn session(args: &Args) -> i32 {
    args.context.client.identity.process_id
}

fn advisory<'a>(args: &Args<'a>) -> Result<&'a Locks> {
    match args.context.client.sessions()? {
        sessions if sessions.is_alone() => Ok(sessions.locks()),
        _ => Err(Error::unsupported("an advisory lock in a cluster")),
    }
}

fn advisory_key(args: &Args) -> LockKey {
    args.get(1).map_or(LockKey::Advisory(args[0].int()), |second| LockKey::AdvisoryPair(args[0].int(), second.int()))
}

fn row_of(args: &Args) -> (ObjectId, RowId) {
    (ObjectId(args[0].int() as u64), args[1].int() as RowId)
}

fn row_lock(args: &Args) -> (LockKey, LockMode) {
    let (table, row) = row_of(args);
    (LockKey::Row(table, row), LockMode { is_shared: args[2].bool(), ends_with_transaction: true })
}

fn lock_row(args: &Args) -> Result<Value<'static>> {
    let locks = args.context.client.sessions()?.locks();
    let (key, mode) = row_lock(args);
    match args[3].int() as i32 {
        WAIT => args.context.lock(key, mode)?,
        _ if locks.try_lock(session(args), key, mode)? => {}
        SKIP_LOCKED => return Err(outdated()),
        _ => bail!(LockNotAvailable, "could not obtain lock on row"),
    }
    args.context.client.locked_rows.lock().push(row_of(args));
    Ok(true.into())
}
