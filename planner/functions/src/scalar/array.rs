//! Arrays, which have one dimension and start at 1.

use stardb_storage::interrupt;
use stardb_types::value::Value;
use stardb_types::{Result, bail};

use super::order::compare_in;
use super::text_kernels;
use crate::function::{Args, FunctionRegistry};

fn elements<'a>(array: &'a Value<'a>) -> impl Iterator<Item = Value<'static>> {
    (!array.is_null()).then(|| array.elements()).into_iter().flatten().map(|element| element.clone().into_owned())
}

fn has(args: &Args, array: usize, value: &Value) -> bool {
    !value.is_null() && args[array].elements().iter().any(|element| compare_in(args, element, value).is_eq())
}

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions
        .add("array", "same... -> same[]", |args| Ok(args.iter().map(|value| value.clone().into_owned()).collect()))
        .takes_nulls();
    functions.add("[]", "same[], int4 -> same", |args| {
        let index = usize::try_from(args[1].int() - 1).ok();
        Ok(index
            .and_then(|index| args[0].elements().get(index))
            .map_or(Value::Null, |element| element.clone().into_owned()))
    });
    functions.add("[:]", "same[], int4, int4 -> same[]", |args| {
        Ok(elements(&args[0]).take(args[2].int().max(0) as usize).skip((args[1].int().max(1) - 1) as usize).collect())
    });
    functions.add("cardinality", "same[] -> int4", |args| Ok((args[0].elements().len() as i64).into()));
    for name in ["array_length", "array_upper", "array_lower"] {
        functions.add(name, "same[], int4 -> int4", move |args| {
            let length = Some(args[0].elements().len() as i64).filter(|length| *length > 0 && args[1].int() == 1);
            Ok(length.map(|length| if name == "array_lower" { 1 } else { length }).into())
        });
    }
    for name in ["||", "array_cat"] {
        let concatenate = |args: &Args| {
            Ok(if args.iter().all(Value::is_null) { Value::Null } else { args.iter().flat_map(elements).collect() })
        };
        functions.add(name, "same[], same[] -> same[]", concatenate).takes_nulls();
    }
    for name in ["||", "array_append"] {
        let append = |args: &Args| Ok(elements(&args[0]).chain([args[1].clone().into_owned()]).collect());
        functions.add(name, "same[], same -> same[]", append).takes_nulls();
    }
    for name in ["||", "array_prepend"] {
        let prepend = |args: &Args| Ok([args[0].clone().into_owned()].into_iter().chain(elements(&args[1])).collect());
        functions.add(name, "same, same[] -> same[]", prepend).takes_nulls();
    }
    let position = |args: &Args| {
        Ok(elements(&args[0])
            .position(|element| compare_in(args, &element, &args[1]).is_eq())
            .map(|index| index as i64 + 1)
            .into())
    };
    functions.add("array_position", "same[], same -> int4", position).takes_nulls();
    let remove = |args: &Args| {
        Ok(if args[0].is_null() {
            Value::Null
        } else {
            elements(&args[0]).filter(|element| compare_in(args, element, &args[1]).is_ne()).collect()
        })
    };
    functions.add("array_remove", "same[], same -> same[]", remove).takes_nulls();
    let pair = "same[], same[] -> bool";
    functions.add("@>", pair, |args| Ok(args[1].elements().iter().all(|value| has(args, 0, value)).into()));
    functions.add("<@", pair, |args| Ok(args[0].elements().iter().all(|value| has(args, 1, value)).into()));
    functions.add("&&", pair, |args| Ok(args[0].elements().iter().any(|value| has(args, 1, value)).into()));
    functions.add("array_to_string", "same[], text, text? -> text", to_string).takes_nulls();
    functions.add("string_to_array", "text, text, text? -> text[]", split).takes_nulls().kernel(text_kernels::split);
    functions
        .add("string_to_table", "text, text, text? -> text[]", split)
        .takes_nulls()
        .returns_set()
        .kernel(text_kernels::split);
    functions
        .add("unnest", "same[] -> same[]", |args| Ok(args[0].clone().into_owned()))
        .returns_set()
        .kernel(|columns, rows| Ok(Some(columns[0].to_array(rows)?)));
    let fill = |args: &Args| match &args[1] {
        Value::Array(lengths) if lengths.len() > 1 => {
            Err(stardb_types::Error::unsupported("an array of more than one dimension"))
        }
        Value::Array(lengths) if !lengths.iter().any(Value::is_null) => {
            let Ok(length) = usize::try_from(lengths.first().map_or(0, Value::int)) else {
                bail!(ProgramLimitExceeded, "array size exceeds the maximum allowed")
            };
            args.context.memory.check_room_for(length * (size_of::<Value>() + args[0].heap_bytes()))?;
            Ok(std::iter::repeat_n(args[0].clone().into_owned(), length).collect())
        }
        _ => bail!(NullValueNotAllowed, "dimension values cannot be null"),
    };
    functions.add("array_fill", "same, int4[] -> same[]", fill).takes_nulls();
    functions.add("array_ndims", "same[] -> int4", |args| Ok((!args[0].elements().is_empty()).then_some(1).into()));
    functions.add("array_dims", "same[] -> text", |args| {
        Ok(Some(args[0].elements().len()).filter(|length| *length > 0).map(|length| format!("[1:{length}]")).into())
    });
    let positions = |args: &Args| {
        let found = elements(&args[0]).zip(1_i64..).filter(|(element, _)| compare_in(args, element, &args[1]).is_eq());
        Ok((!args[0].is_null()).then(|| found.map(|(_, position)| position).collect::<Value>()).into())
    };
    functions.add("array_positions", "same[], same -> int4[]", positions).takes_nulls();
    let replace = |args: &Args| {
        let replaced = elements(&args[0]).map(|element| {
            if compare_in(args, &element, &args[1]).is_eq() { args[2].clone().into_owned() } else { element }
        });
        Ok((!args[0].is_null()).then(|| replaced.collect::<Value>()).into())
    };
    functions.add("array_replace", "same[], same, same -> same[]", replace).takes_nulls();
    functions.add("trim_array", "same[], int4 -> same[]", |args| {
        match usize::try_from(args[1].int()).ok().and_then(|count| args[0].elements().len().checked_sub(count)) {
            Some(kept) => Ok(elements(&args[0]).take(kept).collect()),
            None => bail!(
                ArraySubscriptError,
                "number of elements to trim must be between 0 and {}",
                args[0].elements().len()
            ),
        }
    });
}

/// Without a separator each character is an element. An element that equals the third argument is NULL.
fn split(args: &Args) -> Result<Value<'static>> {
    let element =
        |text: &str| args.get(2).is_none_or(|null| null.is_null() || null.text() != text).then(|| text.to_owned());
    Ok(match (&args[0], &args[1]) {
        (Value::Text(text), _) if text.is_empty() => Value::Array(Vec::new()),
        (Value::Text(text), Value::Null) => text.matches(|_| true).map(element).collect(),
        (Value::Text(text), separator) if separator.text().is_empty() => Value::from_iter([element(text)]),
        // A character is found far sooner than a text.
        (Value::Text(text), separator) if let Ok(character) = separator.text().parse::<char>() => {
            text.split(character).map(element).collect()
        }
        (Value::Text(text), separator) => text.split(separator.text()).map(element).collect(),
        _ => Value::Null,
    })
}

fn to_string(args: &Args) -> Result<Value<'static>> {
    if args[..2].iter().any(Value::is_null) {
        return Ok(Value::Null);
    }
    let element_type = stardb_types::value::element_type(&args.types[0]);
    let texts = args[0].elements().iter().inspect(|_| interrupt::tick()).filter_map(|element| match element {
        Value::Null => args.get(2).filter(|null| !null.is_null()).map(|null| null.text().to_owned()),
        element => Some(element.to_text(element_type, &args.locale())),
    });
    Ok(super::text::joined(&texts.collect::<Vec<_>>(), args[1].text(), args)?.into())
}
