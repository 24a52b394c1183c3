//! Functions that read or act on the session and the server.

use stardb_types::value::Value;
use stardb_types::{Code, Result, bail};

use crate::function::{Args, Dependence, FunctionRegistry};
use crate::{Effect, Sessions};

const MAX_SLEEP_STEP: std::time::Duration = std::time::Duration::from_millis(10);

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("version", "text", |args| {
        let compatible = args.context.settings.get("server_version")?;
        Ok(format!("PostgreSQL {compatible} (StarDB {})", env!("CARGO_PKG_VERSION")).into())
    });
    for name in ["current_user", "current_role", "user"] {
        functions
            .add(name, "text", |args| Ok(args.context.client.identity.user.clone().into()))
            .depends_on(Dependence::Statement);
    }
    let session_user = |args: &Args| match args.context.settings.get("session_authorization")? {
        "" => Ok(args.context.client.identity.user.clone().into()),
        login => Ok(login.to_owned().into()),
    };
    functions.add("session_user", "text", session_user).depends_on(Dependence::Statement);
    for name in ["current_database", "current_catalog"] {
        functions
            .add(name, "text", |args| Ok(args.context.client.identity.database.clone().into()))
            .depends_on(Dependence::Statement);
    }
    functions.add("getdatabaseencoding", "text", |_| Ok("UTF8".into()));
    functions
        .add("pg_backend_pid", "int4", |args| Ok(args.context.client.identity.process_id.into()))
        .depends_on(Dependence::Statement);
    functions
        .add("pg_cancel_backend", "int4 -> bool", |args| signal(args, |all, id| all.cancel(id)))
        .depends_on(Dependence::Volatile);
    functions
        .add("pg_terminate_backend", "int4 -> bool", |args| signal(args, |all, id| all.terminate(id)))
        .depends_on(Dependence::Volatile);
    functions.add("pg_typeof", "any -> text", |args| Ok(args.types[0].base().to_string().into())).takes_nulls();
    for name in ["gen_random_uuid", "uuid_generate_v4"] {
        functions
            .add(name, "uuid", |_| {
                Ok(uuid::Builder::from_random_bytes(rand::random()).as_uuid().as_bytes().to_vec().into())
            })
            .depends_on(Dependence::Volatile);
    }

    let setting = |args: &Args| match args.context.settings.get(args[0].text()) {
        Err(_) if args.get(1).is_some_and(Value::bool) => Ok(Value::Null),
        value => Ok(value?.to_owned().into()),
    };
    functions.add("current_setting", "text, bool? -> text", setting).depends_on(Dependence::Statement);
    let set_config = |args: &Args| {
        let name = args[0].text().to_ascii_lowercase();
        let value = args[1].text().to_owned();
        let mut settings = stardb_types::Settings::clone(&args.context.settings);
        settings.set(&name, &value)?;
        let shown = settings.get(&name)?.to_owned();
        args.context.client.request(Effect::Set { name, value, local: args[2].bool() })?;
        Ok(shown.into())
    };
    functions.add("set_config", "text, text, bool -> text", set_config).depends_on(Dependence::Volatile);
    let notify = |args: &Args| {
        let [channel, payload] = [0, 1]
            .map(|position| if args[position].is_null() { String::new() } else { args[position].text().to_owned() });
        args.context.client.request(Effect::Notify { channel, payload })?;
        Ok("".into())
    };
    functions.add("pg_notify", "text, text -> text", notify).takes_nulls().depends_on(Dependence::Volatile);
    let set_clock = |args: &Args| {
        if !stardb_types::value::datetime::is_finite(args[0].int()) {
            bail!(DatetimeFieldOverflow, "the clock cannot be set to infinity");
        }
        args.context.client.request(Effect::SetClock(args[0].int()))?;
        Ok(args[0].int().into())
    };
    functions.add("star.set_clock", "timestamptz -> timestamptz", set_clock).depends_on(Dependence::Volatile);
    let sleep = |args: &Args| {
        let start = std::time::Instant::now();
        while start.elapsed().as_secs_f64() < args[0].float() {
            args.context.check_cancelled()?;
            crate::blocking(true, || std::thread::sleep(MAX_SLEEP_STEP));
        }
        Ok("".into())
    };
    functions.add("pg_sleep", "float8 -> text", sleep).depends_on(Dependence::Volatile);
}

fn signal(args: &Args, send: fn(&dyn Sessions, i32)) -> Result<Value<'static>> {
    let sessions = args.context.client.sessions()?;
    let id = args[0].int() as i32;
    match sessions.identity(id) {
        Some(other) if args.context.client.identity.may_manage(&other) => send(sessions, id),
        Some(_) => {
            bail!(InsufficientPrivilege, "permission denied: only an administrator can stop another user's session")
        }
        None => {
            let warning = Code::UndefinedObject.error(format_args!("PID {id} is not a session on this node"));
            args.context.client.request(Effect::Notice(warning))?;
            return Ok(false.into());
        }
    }
    Ok(true.into())
}
