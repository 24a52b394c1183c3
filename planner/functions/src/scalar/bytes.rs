//! Functions on bytea: hashes, encodings, and parts.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use md5::Md5;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Code, Error, Result, bail};

use crate::function::{Args, FunctionRegistry};

/// PostgreSQL breaks base64 into lines that stand for this many bytes.
const BASE64_LINE_BYTES: usize = 57;

pub(super) fn register(functions: &mut FunctionRegistry) {
    functions.add("md5", "text -> text", |args| Ok(hex::encode(Md5::digest(args[0].text())).into()));
    functions.add("md5", "bytea -> text", |args| Ok(hex::encode(Md5::digest(args[0].bytes())).into()));
    functions.add("sha224", "bytea -> bytea", |args| Ok(Sha224::digest(args[0].bytes()).to_vec().into()));
    functions.add("sha256", "bytea -> bytea", |args| Ok(Sha256::digest(args[0].bytes()).to_vec().into()));
    functions.add("sha384", "bytea -> bytea", |args| Ok(Sha384::digest(args[0].bytes()).to_vec().into()));
    functions.add("sha512", "bytea -> bytea", |args| Ok(Sha512::digest(args[0].bytes()).to_vec().into()));
    functions.add("encode", "bytea, text -> text", encode);
    functions.add("decode", "text, text -> bytea", decode);
    functions.add("convert_to", "text, text -> bytea", |args| {
        check_utf8(args).map(|()| args[0].text().as_bytes().to_vec().into())
    });
    functions.add("convert_from", "bytea, text -> text", |args| {
        check_utf8(args).and_then(|()| Ok(Value::utf8(args[0].bytes())?.to_owned().into()))
    });
    functions.add("||", "bytea, bytea -> bytea", |args| Ok([args[0].bytes(), args[1].bytes()].concat().into()));
    for name in ["length", "octet_length"] {
        functions.add(name, "bytea -> int4", |args| Ok((args[0].bytes().len() as i64).into()));
    }
    for name in ["substr", "substring"] {
        functions.add(name, "bytea, int4, int4? -> bytea", |args| {
            let range = super::text::substring_range(args)?;
            Ok(args[0].bytes().iter().take(range.end).skip(range.start).copied().collect::<Vec<_>>().into())
        });
    }
    functions.add("strpos", "bytea, bytea -> int4", |args| {
        let (whole, part) = (args[0].bytes(), args[1].bytes());
        let found = if part.is_empty() { Some(0) } else { whole.windows(part.len()).position(|window| window == part) };
        Ok(found.map_or(0, |position| position as i64 + 1).into())
    });
    for (name, from_start, from_end) in [("btrim", true, true), ("ltrim", true, false), ("rtrim", false, true)] {
        functions.add(name, "bytea, bytea -> bytea", move |args| {
            let trimmed: std::collections::HashSet<_> = args[1].bytes().iter().collect();
            let is_trimmed = |byte: &&u8| {
                stardb_storage::interrupt::tick();
                trimmed.contains(byte)
            };
            let rest =
                &args[0].bytes()[args[0].bytes().iter().take_while(|byte| from_start && is_trimmed(byte)).count()..];
            Ok(rest[..rest.len() - rest.iter().rev().take_while(|byte| from_end && is_trimmed(byte)).count()]
                .to_vec()
                .into())
        });
    }
    functions.add("get_byte", "bytea, int4 -> int4", |args| Ok(i64::from(args[0].bytes()[index(args)?]).into()));
    functions.add("set_byte", "bytea, int4, int4 -> bytea", |args| {
        let mut bytes = args[0].bytes().to_vec();
        bytes[index(args)?] = args[2].int() as u8;
        Ok(bytes.into())
    });
    for (name, signature) in [
        ("int4send", "int4 -> bytea"),
        ("int8send", "int8 -> bytea"),
        ("float4send", "float4 -> bytea"),
        ("float8send", "float8 -> bytea"),
    ] {
        functions.add(name, signature, |args| {
            let mut bytes = Vec::new();
            args[0].write_binary(&args.types[0], &mut bytes);
            Ok(bytes.into())
        });
    }
}

fn index(args: &Args) -> Result<usize> {
    let length = args[0].bytes().len();
    match usize::try_from(args[1].int()) {
        Ok(index) if index < length => Ok(index),
        _ => bail!(ArraySubscriptError, "index {} out of valid range, 0..{}", args[1].int(), length as i64 - 1),
    }
}

fn check_utf8(args: &Args) -> Result<()> {
    match args[1].text().replace('-', "").eq_ignore_ascii_case("utf8") {
        true => Ok(()),
        false => Err(Error::unsupported("an encoding other than UTF-8")),
    }
}

fn unknown_encoding(name: &str) -> Error {
    Code::InvalidParameterValue.error(format_args!("unrecognized encoding: \"{}\"", stardb_types::error::excerpt(name)))
}

fn encode(args: &Args) -> Result<Value<'static>> {
    let bytes = args[0].bytes();
    let line = |part: &[u8]| STANDARD.encode(part) + if part.len() == BASE64_LINE_BYTES { "\n" } else { "" };
    let escaped = |byte: &u8| match byte {
        b'\\' => r"\\".to_owned(),
        1..128 => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    Ok(match args[1].text().to_ascii_lowercase().as_str() {
        "hex" => hex::encode(bytes),
        "base64" => bytes.chunks(BASE64_LINE_BYTES).map(line).collect(),
        "escape" => bytes.iter().inspect(|_| stardb_storage::interrupt::tick()).map(escaped).collect(),
        other => return Err(unknown_encoding(other)),
    }
    .into())
}

fn decode(args: &Args) -> Result<Value<'static>> {
    let digits = || args[0].text().split_ascii_whitespace().collect::<String>();
    let invalid = |name: &str| Code::InvalidParameterValue.error(format_args!("invalid {name} data"));
    Ok(match args[1].text().to_ascii_lowercase().as_str() {
        "hex" => hex::decode(digits()).map_err(|_| invalid("hexadecimal"))?.into(),
        "base64" => STANDARD.decode(digits()).map_err(|_| invalid("base64"))?.into(),
        "escape" if args[0].text().starts_with("\\x") => return Err(invalid("escape")),
        "escape" => Value::parse(args[0].text(), &Type::Bytea, &args.locale())?.into_owned(),
        other => return Err(unknown_encoding(other)),
    })
}
