//! The options of CREATE CONTINUOUS QUERY.

use stardb_functions::scalar::time::parse_instant;
use stardb_storage::{Micros, QueryClauses, QueryLimits, Tolerance, Type};
use stardb_syntax::Options;
use stardb_types::value::{Interval, Locale, Value};
use stardb_types::{Code, Result, bail, parse_size};

const DEFAULT_CONFIDENCE: f64 = 0.95;
/// About 36,000 years. Sums of a few such times do not overflow.
const LONGEST: Micros = 1 << 60;

/// Dates and `ago` are read in `locale`.
pub fn options_of(options: &Options, locale: &Locale) -> Result<(QueryLimits, QueryClauses)> {
    let mut clauses = QueryClauses::default();
    let mut limits = QueryLimits::default();
    let mut max_error = None;
    let mut needs_error = None;
    let mut tolerance =
        Tolerance { max_error: 0.0, confidence: DEFAULT_CONFIDENCE, always_samples: false, min_window: None };
    for (option, value) in options {
        let value = value.as_deref().unwrap_or_default();
        let invalid = |hint: &str| {
            Code::InvalidParameterValue
                .error(format_args!("invalid value for option \"{option}\": \"{value}\""))
                .hint(hint)
        };
        let size = || parse_size(value).ok_or_else(|| invalid("A size is such as '64MB'."));
        let length = |hint: &str| {
            let length = Interval::parse(value).ok().and_then(|length| Micros::try_from(length.span()).ok());
            length.filter(|length| (1..LONGEST).contains(length)).ok_or_else(|| invalid(hint))
        };
        let share = |example: &str| {
            let share = value.parse::<f64>().ok().filter(|share| *share > 0.0 && *share < 1.0);
            share.ok_or_else(|| invalid(&format!("It is a number between 0 and 1, such as {example}.")))
        };
        let switch = || {
            let parsed = Value::parse(value, &Type::Bool, &Locale::default());
            parsed.map(|on| on.bool()).map_err(|_| invalid("It is on or off."))
        };
        match option.as_str() {
            "history" => {
                limits.history = length("It is a positive interval, such as '24 hours'. A size goes in history_size.")?
            }
            "lateness" => clauses.lateness = Some(length("It is a positive interval, such as '2 minutes'.")?),
            "since" => {
                let since = parse_instant(value, locale.now, locale)
                    .ok()
                    .filter(|since| *since > -LONGEST && *since <= locale.now);
                clauses.since = Some(
                    since.ok_or_else(|| invalid("It is a time in the past, such as '2024-05-01' or '7 days ago'."))?,
                );
            }
            "history_size" => limits.history_size = size()?,
            "max_state" => limits.max_state = Some(size()?),
            "adaptive" => limits.is_adaptive = switch()?,
            "max_error" => max_error = Some(share("0.01")?),
            "confidence" => {
                tolerance.confidence = share("0.95")?;
                needs_error = Some(option);
            }
            "always_sample" => {
                tolerance.always_samples = switch()?;
                needs_error = Some(option);
            }
            "min_window" => {
                tolerance.min_window = Some(length("It is a positive interval, such as '5 minutes'.")?);
                needs_error = Some(option);
            }
            _ => {
                let error = Code::InvalidParameterValue.error(format_args!("unrecognized query option \"{option}\""));
                return Err(error.hint(
                    "The options are lateness, since, history, history_size, max_state, adaptive, max_error, confidence, always_sample and min_window.",
                ));
            }
        }
    }
    if let (None, Some(option)) = (max_error, needs_error) {
        bail!(InvalidParameterValue, "option \"{option}\" needs max_error, without which results are exact");
    }
    Ok((QueryLimits { tolerance: max_error.map(|max_error| Tolerance { max_error, ..tolerance }), ..limits }, clauses))
}
