//! `to_char`, `to_timestamp`, `to_date` and `to_number`, with the names and marks of the C locale.

mod number;
mod template;
mod time_input;
mod time_output;

use stardb_types::value::{datetime, numeric};

use crate::function::FunctionRegistry;

pub(super) fn register(functions: &mut FunctionRegistry) {
    for name in ["timestamptz", "timestamp", "interval"] {
        functions.add("to_char", &format!("{name}, text -> text"), time_output::to_char);
    }
    functions.add("to_char", "numeric, text -> text", |args| {
        Ok(number::Template::new(args[1].text())?.write(args[0].numeric(), usize::MAX).into())
    });
    for name in ["int4", "int8"] {
        functions.add("to_char", &format!("{name}, text -> text"), |args| {
            Ok(number::Template::new(args[1].text())?.write(&args[0].int().into(), usize::MAX).into())
        });
    }
    for (name, digits) in [("float8", f64::DIGITS), ("float4", f32::DIGITS)] {
        functions.add("to_char", &format!("{name}, text -> text"), move |args| {
            let value = bigdecimal::BigDecimal::try_from(args[0].float()).map_err(|_| numeric::not_finite())?;
            Ok(number::Template::new(args[1].text())?.write(&value, digits as usize).into())
        });
    }
    functions.add("to_number", "text, text -> numeric", |args| {
        Ok(number::Template::new(args[1].text())?.read(args[0].text())?.into())
    });
    functions.add("to_timestamp", "text, text -> timestamptz", |args| {
        let (local, zone) = time_input::read(args[0].text(), args[1].text())?;
        Ok(zone.unwrap_or(args.locale().zone).to_instant(local).into())
    });
    functions.add("to_date", "text, text -> date", |args| {
        Ok(datetime::timestamp_to_date(time_input::read(args[0].text(), args[1].text())?.0).into())
    });
}

/// The ending of an ordinal number, such as the `nd` of 22nd.
fn ordinal_suffix(digits: &str, is_upper: bool) -> String {
    let suffix = match digits.as_bytes() {
        [.., b'1', _] => "th",
        [.., b'1'] => "st",
        [.., b'2'] => "nd",
        [.., b'3'] => "rd",
        _ => "th",
    };
    if is_upper { suffix.to_uppercase() } else { suffix.to_owned() }
}

fn roman(mut number: u32) -> String {
    let values = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1];
    let mut text = String::new();
    for (value, letters) in values.into_iter().zip("M CM D CD C XC L XL X IX V IV I".split(' ')) {
        text += &letters.repeat((number / value) as usize);
        number %= value;
    }
    text
}

/// Whether `to_char` gives the same text for all times in a minute.
pub fn ignores_seconds(template: &str) -> bool {
    template::pieces(template, template::TIME_PATTERNS, true).into_iter().all(|piece| match piece {
        template::Piece::Pattern(pattern) => {
            !["SS", "MS", "US", "FF"].iter().any(|start| pattern.name.starts_with(start))
        }
        template::Piece::Literal(..) => true,
    })
}
