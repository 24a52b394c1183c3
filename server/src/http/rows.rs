//! `POST /streams/NAME`.

use std::io::Read;

use axum::body::Body;
use clap::Parser;
use futures::StreamExt;
use stardb_functions::long_work::blocking;
use stardb_session::Session;
use stardb_types::{Code, Result, bail};

use super::REQUEST_TIME;
use crate::decode::source::{Hint, Input, Source, decoded};
use crate::embedded::finish;
use crate::ingest::{Rows, destination, unreadable, write};
use crate::options::Choices;

/// Of a body, and of its text once that is unpacked.
const MAX_BYTES: usize = 64 << 20;
/// About how many times its size a text takes while it is read.
const MEMORY_FACTOR: usize = 3;

/// No form can send one of these types, so no page of another site can.
fn hint_of(media_type: &str) -> Result<Hint> {
    Ok(match media_type.split(';').next().unwrap_or_default().trim().to_lowercase().as_str() {
        "application/json" | "application/geo+json" => Hint::JsonRows,
        "application/x-ndjson" | "application/ndjson" | "application/jsonl" | "application/x-jsonlines" => {
            Hint::JsonLines
        }
        "text/csv" | "text/tab-separated-values" => Hint::Delimited,
        _ => bail!(ProtocolViolation, "the content type must be application/json, application/x-ndjson or text/csv"),
    })
}

/// Reads the parameters of a URL as the loader's flags, before some other arguments.
pub(super) fn flags_of<T: Parser>(
    parameters: impl Iterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    others: &[&str],
) -> Result<T> {
    let flags = parameters.map(|(key, value)| {
        let equals = if value.as_ref().is_empty() { "" } else { "=" };
        format!("--{}{equals}{}", key.as_ref().replace('_', "-"), value.as_ref())
    });
    let arguments = [String::new()].into_iter().chain(flags).chain(others.iter().map(|other| (*other).to_owned()));
    T::try_parse_from(arguments).map_err(|error| {
        Code::InvalidParameterValue
            .error(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

/// Gives the number of rows once they are durable.
pub(super) async fn post(mut session: Session, name: &str, media_type: &str, query: &str, body: Body) -> Result<u64> {
    let hint = hint_of(media_type)?;
    let choices: Choices = flags_of(form_urlencoded::parse(query.as_bytes()), &[])?;
    let existing = destination(&mut session, name).await?;
    let too_long = || {
        let message =
            format!("a body must be at most {} MB, also unpacked, and arrive within {REQUEST_TIME:?}", MAX_BYTES >> 20);
        Code::ProgramLimitExceeded.error(message)
    };
    let (mut pieces, mut bytes, mut memory) = (body.into_data_stream(), Vec::new(), Vec::new());
    let deadline = tokio::time::Instant::now() + REQUEST_TIME;
    while let Some(piece) = tokio::time::timeout_at(deadline, pieces.next()).await.map_err(|_| too_long())? {
        let piece = piece.map_err(|error| Code::ProtocolViolation.error(error))?;
        if bytes.len() + piece.len() > MAX_BYTES {
            return Err(too_long());
        }
        memory.push(session.memory().reserve(piece.len())?);
        bytes.extend_from_slice(&piece);
    }
    let mut text = Vec::with_capacity(bytes.len());
    let unpack = || decoded(&bytes[..], None)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut text);
    let length = blocking(bytes.len() > 4096, unpack).map_err(|error| unreadable(error.into()))?;
    if length > MAX_BYTES {
        return Err(too_long());
    }
    drop(bytes);
    memory = vec![session.memory().reserve(MEMORY_FACTOR * length)?];
    let source =
        blocking(length > 1 << 16, || Source::open(Input::Memory(text, 0), hint, &choices)).map_err(unreadable)?;
    let kind = if hint == Hint::Delimited { Rows::OfOneFile } else { Rows::Single };
    let rows = write(&mut session, name, &existing, &source, kind).await?;
    finish(&mut session).await?;
    drop(memory);
    Ok(rows)
}
