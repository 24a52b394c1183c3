//! What must hold for any input to each of StarDB's own parsers. None may panic.

mod blocks;
mod files;
mod node;

use stardb_functions::scalar::time::parse_instant;
use stardb_storage::Type;
use stardb_types::value::Value;
use stardb_types::{Code, Result, Settings};

pub use self::blocks::blocks;
pub use self::files::{log, segment};
use self::node::Scratch;

fn check_error<T>(outcome: Result<T>) -> Result<T, Code> {
    outcome.map_err(|error| {
        assert_ne!(error.code, Code::InternalError, "{error}");
        error.code
    })
}

pub fn syntax(input: &[u8]) {
    if let Ok(sql) = str::from_utf8(input) {
        _ = check_error(stardb_syntax::parse(sql));
    }
}

/// The first byte chooses the format, and the second the size of the pieces, which must not matter.
pub fn copy(input: &[u8]) {
    const FORMATS: [&str; 4] = ["text", "csv", "csv, HEADER, DELIMITER ';', ESCAPE '\\', NULL 'NA'", "binary"];
    thread_local!(static NODE: Scratch = Scratch::new(None));
    let [format, size, data @ ..] = input else { return };
    let sql = format!("COPY s FROM STDIN (FORMAT {})", FORMATS[usize::from(*format) % FORMATS.len()]);
    NODE.with(|node| {
        let [whole, in_pieces] = [usize::MAX, 1 + usize::from(*size % 16)]
            .map(|size| check_error(node.copy(&sql, data.chunks(size), false)).ok());
        assert_eq!(whole, in_pieces);
    });
}

/// A value's own text must give the value again.
pub fn timestamps(input: &[u8]) {
    let (Ok(text), mut settings) = (str::from_utf8(input), Settings::default()) else { return };
    settings.set("timezone", "America/New_York").expect("the zone exists");
    let locale = settings.locale(0);
    _ = check_error(parse_instant(text, 0, &locale));
    for data_type in [Type::Timestamptz, Type::Timestamp, Type::Date, Type::Interval] {
        if let Ok(value) = check_error(Value::parse(text, &data_type, &locale)) {
            let [mut first, mut second] = [String::new(), String::new()];
            value.write_text(&data_type, &locale, &mut first);
            let again = Value::parse(&first, &data_type, &locale).unwrap_or_else(|error| panic!("{first}: {error}"));
            again.write_text(&data_type, &locale, &mut second);
            assert_eq!(first, second);
        }
    }
}

pub fn peer(input: &[u8]) {
    stardb_cluster::is_peer_message(input);
}
