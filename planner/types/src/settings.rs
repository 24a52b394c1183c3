//! A session's run-time parameters, as SET and SHOW see them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use stardb_storage::{Micros, Type};

use crate::value::{Interval, Locale, Value, Zone, datetime};
use crate::{Code, Error, Result, bail};

enum ValueKind {
    ReadOnly,
    /// Any text. The setting is accepted for compatibility, and affects no result.
    Anything,
    Bool,
    /// One of these spellings of the default, the only value supported.
    Only(&'static [&'static str]),
    Special,
}

struct SettingDefinition {
    name: &'static str,
    default: &'static str,
    kind: ValueKind,
    /// Whether the server reports the value to clients unasked, in a ParameterStatus message.
    reported: bool,
}

const fn parameter(name: &'static str, default: &'static str, kind: ValueKind, reported: bool) -> SettingDefinition {
    SettingDefinition { name, default, kind, reported }
}

const UTF8: ValueKind = ValueKind::Only(&["utf-8", "'utf-8'", "unicode", "sql_ascii"]);

static PARAMETERS: &[SettingDefinition] = &[
    parameter("application_name", "", ValueKind::Anything, true),
    parameter("bytea_output", "hex", ValueKind::Only(&[]), false),
    parameter("check_function_bodies", "on", ValueKind::Bool, false),
    parameter("client_encoding", "UTF8", UTF8, true),
    parameter("client_min_messages", "notice", ValueKind::Anything, false),
    parameter("DateStyle", "ISO, MDY", ValueKind::Special, true),
    parameter("default_table_access_method", "heap", ValueKind::Only(&[]), false),
    parameter("default_tablespace", "", ValueKind::Only(&["pg_default"]), false),
    parameter("default_transaction_isolation", "read committed", ValueKind::Special, false),
    parameter("default_transaction_read_only", "off", ValueKind::Bool, true),
    parameter("default_with_oids", "off", ValueKind::Only(&["false"]), false),
    parameter("effective_cache_size", "4GB", ValueKind::Anything, false),
    parameter("enable_seqscan", "on", ValueKind::Bool, false),
    parameter("extra_float_digits", "1", ValueKind::Special, false),
    parameter("idle_in_transaction_session_timeout", "0", ValueKind::Special, false),
    parameter("in_hot_standby", "off", ValueKind::ReadOnly, true),
    parameter("integer_datetimes", "on", ValueKind::ReadOnly, true),
    parameter("IntervalStyle", "postgres", ValueKind::Only(&[]), true),
    parameter("is_superuser", "on", ValueKind::ReadOnly, true),
    parameter("jit", "off", ValueKind::Bool, false),
    parameter("lc_collate", "C", ValueKind::ReadOnly, false),
    parameter("lc_ctype", "C.UTF-8", ValueKind::ReadOnly, false),
    parameter("lock_timeout", "0", ValueKind::Special, false),
    parameter("maintenance_work_mem", "64MB", ValueKind::Anything, false),
    parameter("max_identifier_length", "63", ValueKind::ReadOnly, false),
    parameter("max_index_keys", "32", ValueKind::ReadOnly, false),
    parameter("max_parallel_workers_per_gather", "2", ValueKind::Anything, false),
    parameter("password_encryption", "scram-sha-256", ValueKind::Only(&[]), false),
    parameter("plan_cache_mode", "auto", ValueKind::Anything, false),
    parameter("random_page_cost", "4", ValueKind::Anything, false),
    parameter("role", "none", ValueKind::Anything, false),
    parameter("row_security", "on", ValueKind::Bool, false),
    parameter("search_path", "\"$user\", public", ValueKind::Anything, false),
    parameter("server_encoding", "UTF8", ValueKind::ReadOnly, true),
    parameter("server_version", "15.0", ValueKind::ReadOnly, true),
    parameter("server_version_num", "150000", ValueKind::ReadOnly, false),
    parameter("session_authorization", "", ValueKind::ReadOnly, true),
    parameter("standard_conforming_strings", "on", ValueKind::Only(&["true"]), true),
    parameter("star.use_indexes", "on", ValueKind::Bool, false),
    parameter("star.use_views", "on", ValueKind::Bool, false),
    parameter("statement_timeout", "0", ValueKind::Special, false),
    parameter("synchronous_commit", "on", ValueKind::Anything, false),
    parameter("temp_buffers", "8MB", ValueKind::Anything, false),
    parameter("TimeZone", "UTC", ValueKind::Special, true),
    parameter("transaction_isolation", "read committed", ValueKind::Special, false),
    parameter("transaction_read_only", "off", ValueKind::Bool, false),
    parameter("transaction_timeout", "0", ValueKind::Only(&[]), false),
    parameter("work_mem", "4MB", ValueKind::Anything, false),
    parameter("xmloption", "content", ValueKind::Anything, false),
];

const REPEATABLE_READ: &str = "repeatable read";
const MAX_CUSTOM: usize = 1000;
const MAX_VALUE_BYTES: usize = 8000;

fn find(name: &str) -> Option<&'static SettingDefinition> {
    PARAMETERS.iter().find(|parameter| parameter.name.eq_ignore_ascii_case(name))
}

fn unrecognized(name: &str) -> Error {
    Code::UndefinedObject.error(format_args!("unrecognized configuration parameter \"{name}\""))
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The values that have been set, by lower-case name.
    values: BTreeMap<String, String>,
    zone: Zone,
    day_first: bool,
    dropped_float_digits: Option<u8>,
    statement_timeout: Micros,
    idle_in_transaction_timeout: Micros,
    lock_timeout: Micros,
}

impl Settings {
    pub fn for_user(user: &str, is_superuser: bool) -> Self {
        let values = [("session_authorization", user), ("is_superuser", if is_superuser { "on" } else { "off" })];
        Self { values: values.map(|(name, value)| (name.to_owned(), value.to_owned())).into(), ..Self::default() }
    }

    /// The settings that a continuous query or a generated column was created under.
    pub fn stored(zone: &str, day_first: bool) -> Result<Self> {
        let mut settings = Self { day_first, ..Self::default() };
        if let Err(error) = settings.set("TimeZone", zone) {
            // Data written in storage format 1 may have `GMT+0200` for `GMT+02:00`.
            let (hours, minutes) = zone.split_at_checked(zone.len().saturating_sub(2)).ok_or(error)?;
            settings.set("TimeZone", &format!("{hours}:{minutes}"))?;
        }
        Ok(settings)
    }

    pub fn locale(&self, now: Micros) -> Locale {
        Locale { zone: self.zone, day_first: self.day_first, now, dropped_float_digits: self.dropped_float_digits }
    }

    pub fn statement_timeout(&self) -> Option<Micros> {
        Some(self.statement_timeout).filter(|timeout| *timeout > 0)
    }

    pub fn idle_in_transaction_timeout(&self) -> Option<Micros> {
        Some(self.idle_in_transaction_timeout).filter(|timeout| *timeout > 0)
    }

    pub fn lock_timeout(&self) -> Option<Micros> {
        Some(self.lock_timeout).filter(|timeout| *timeout > 0)
    }

    /// The value that a parameter, named in lower case, has been given. Comparing lengths first is quicker than the
    /// map's own search.
    fn given(&self, name: &str) -> Option<&str> {
        self.values.iter().find(|(known, _)| *known == name).map(|(_, value)| value.as_str())
    }

    pub fn is_repeatable_read(&self) -> bool {
        self.given("transaction_isolation").or_else(|| self.given("default_transaction_isolation"))
            == Some(REPEATABLE_READ)
    }

    /// The user that SET ROLE has named.
    pub fn role(&self) -> Option<&str> {
        self.given("role").filter(|role| *role != "none")
    }

    /// The names in `search_path`.
    pub fn search_path(&self) -> impl Iterator<Item = &str> {
        self.given("search_path").unwrap_or("public").split(',').map(|schema| schema.trim_matches([' ', '"']))
    }

    /// The settings with names of the session's own.
    pub fn custom(&self) -> impl Iterator<Item = (&String, &String)> {
        self.values.iter().filter(|(name, _)| find(name).is_none())
    }

    /// Whether a built-in parameter, named in lower case, is on.
    pub fn is_on(&self, name: &str) -> bool {
        static ON_BY_DEFAULT: LazyLock<Vec<&str>> = LazyLock::new(|| {
            PARAMETERS.iter().filter(|parameter| parameter.default == "on").map(|parameter| parameter.name).collect()
        });
        self.given(name).map_or_else(|| ON_BY_DEFAULT.contains(&name), |value| value == "on")
    }

    pub fn get(&self, name: &str) -> Result<&str> {
        if name.eq_ignore_ascii_case("transaction_isolation") && self.is_repeatable_read() {
            return Ok(REPEATABLE_READ);
        }
        let set =
            self.values.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str());
        set.or_else(|| Some(find(name)?.default)).ok_or_else(|| unrecognized(name))
    }

    /// The name as SHOW spells it.
    pub fn proper_name(name: &str) -> &str {
        find(name).map_or(name, |parameter| parameter.name)
    }

    /// Every built-in parameter's name and value, and whether clients are told of it unasked.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str, bool)> {
        PARAMETERS
            .iter()
            .map(|parameter| (parameter.name, self.get(parameter.name).unwrap_or_default(), parameter.reported))
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let invalid = || {
            let name = Self::proper_name(name);
            Code::InvalidParameterValue.error(format_args!("invalid value for parameter \"{name}\": \"{value}\""))
        };
        let is_new = self.get(name).is_err();
        if value.len() > MAX_VALUE_BYTES || is_new && self.values.len() > MAX_CUSTOM {
            bail!(ProgramLimitExceeded, "a session keeps at most {MAX_CUSTOM} settings of {MAX_VALUE_BYTES} bytes");
        }
        let stored = match find(name) {
            None if name.contains('.') && !name.to_ascii_lowercase().starts_with("star.") => value.to_owned(),
            None => return Err(unrecognized(name)),
            Some(SettingDefinition { name, default, kind, .. }) => match kind {
                ValueKind::ReadOnly => bail!(CantChangeRuntimeParam, "parameter \"{name}\" cannot be changed"),
                ValueKind::Anything => value.to_owned(),
                ValueKind::Bool => {
                    let on = Value::parse(value, &Type::Bool, &Locale::default()).map_err(|_| invalid())?.bool();
                    if on { "on" } else { "off" }.to_owned()
                }
                ValueKind::Only(others)
                    if others.iter().chain([default]).any(|known| known.eq_ignore_ascii_case(value)) =>
                {
                    (*default).to_owned()
                }
                ValueKind::Only(_) => {
                    return Err(
                        Error::unsupported(format_args!("{name} = {value}")).hint(format_args!("Only {default} is."))
                    );
                }
                ValueKind::Special => self.set_special(name, value)?.ok_or_else(invalid)?,
            },
        };
        self.values.insert(name.to_ascii_lowercase(), stored);
        Ok(())
    }

    /// Applies a setting that has its own syntax. Returns the value as SHOW prints it, or `None` if it is not valid.
    fn set_special(&mut self, name: &str, value: &str) -> Result<Option<String>> {
        Ok(match name {
            "TimeZone" => {
                // A bare number counts hours eastward, unlike an offset in a zone's name.
                let hours = value.parse::<f64>().ok().filter(|hours| hours.abs() < 16.0);
                let zone = hours.map(|hours| Zone::Fixed((hours * 3600.0) as i32)).or_else(|| Zone::parse(value));
                self.zone = zone.unwrap_or(self.zone);
                zone.map(|zone| match zone {
                    Zone::MoscowTime => zone.abbreviation_at(0),
                    Zone::Named(zone) => zone.name.to_owned(),
                    Zone::Fixed(east) if hours.is_some() => {
                        format!("<{}>{}", datetime::offset_text(east), datetime::offset_text(-east))
                    }
                    Zone::Fixed(_) => value.to_ascii_uppercase(),
                })
            }
            "DateStyle" => {
                for word in value.split(',').map(|word| word.trim().to_ascii_lowercase()) {
                    match word.as_str() {
                        "iso" => {}
                        "dmy" | "euro" | "european" => self.day_first = true,
                        "mdy" | "us" | "noneuro" | "noneuropean" => self.day_first = false,
                        "sql" | "postgres" | "german" | "ymd" => {
                            return Err(Error::unsupported(format_args!("DateStyle {word}")));
                        }
                        _ => return Ok(None),
                    }
                }
                Some(format!("ISO, {}", if self.day_first { "DMY" } else { "MDY" }))
            }
            "extra_float_digits" => {
                let Some(extra) = value.parse::<i8>().ok().filter(|extra| (-15..=3).contains(extra)) else {
                    return Ok(None);
                };
                self.dropped_float_digits = u8::try_from(-extra).ok();
                Some(extra.to_string())
            }
            "statement_timeout" | "lock_timeout" | "idle_in_transaction_session_timeout" => {
                let with_unit = if value.parse::<f64>().is_ok() { format!("{value}ms") } else { value.to_owned() };
                let span = Interval::parse(&with_unit).ok().and_then(|interval| Micros::try_from(interval.span()).ok());
                let span = span.filter(|span| *span >= 0);
                let timeout = match name {
                    "statement_timeout" => &mut self.statement_timeout,
                    "lock_timeout" => &mut self.lock_timeout,
                    _ => &mut self.idle_in_transaction_timeout,
                };
                *timeout = span.unwrap_or(*timeout);
                span.map(|span| if span == 0 { "0".to_owned() } else { with_unit })
            }
            _ => match value.to_ascii_lowercase().as_str() {
                "read committed" | "read uncommitted" => Some("read committed".to_owned()),
                REPEATABLE_READ => Some(REPEATABLE_READ.to_owned()),
                "serializable" => {
                    return Err(Error::unsupported("SERIALIZABLE").hint("Use REPEATABLE READ, and FOR UPDATE."));
                }
                _ => None,
            },
        })
    }

    /// Gives a parameter the value that it has in `initial`.
    pub fn reset(&mut self, name: &str, initial: &Self) -> Result<()> {
        self.set(name, initial.get(name).unwrap_or_default())
    }
}
