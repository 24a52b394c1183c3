//! The options of CREATE CONTINUOUS QUERY.

use stardb_storage::{Micros, QueryLimits, Tolerance, Type};
use stardb_syntax::Options;
use stardb_types::value::{Interval, Locale, Value};
use stardb_types::{Code, Result, bail, parse_size};

const DEFAULT_CONFIDENCE: f64 = 0.95;

pub fn limits(options: &Options) -> Result<QueryLimits> {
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
            length.filter(|length| *length > 0).ok_or_else(|| invalid(hint))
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
                    "The options are history, history_size, max_state, adaptive, max_error, confidence, always_sample and min_window.",
                ));
            }
        }
    }
    if let (None, Some(option)) = (max_error, needs_error) {
        bail!(InvalidParameterValue, "option \"{option}\" needs max_error, without which results are exact");
    }
    Ok(QueryLimits { tolerance: max_error.map(|max_error| Tolerance { max_error, ..tolerance }), ..limits })
}
