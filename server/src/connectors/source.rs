//! Stores a source's messages, and sets those aside that cannot be stored.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use base64::prelude::*;
use bytes::Bytes;
use clap::Parser;
use serde_json::value::RawValue;
use stardb_planner::connectors::insert_of;
use stardb_query::Parameters;
use stardb_session::Session;
use stardb_storage::connector::{ConnectorDefinition, Progress, Reject};
use stardb_storage::{Micros, Type};
use stardb_types::value::{Locale, Value};
use stardb_types::{Code, Error, bail};

use super::gtfs;
use super::run::Run;
use crate::decode::json::push_line;
use crate::decode::source::{Hint, Input, Source};
use crate::ingest::{Rows, destination, unreadable, write};
use crate::options::Choices;

/// A batch is full with so many messages, or so many bytes.
pub(super) const BATCH_MESSAGES: usize = 50_000;
const BATCH_BYTES: usize = 8 << 20;
pub(super) const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// So much of a reject is kept.
const KEPT_BYTES: usize = 16 << 10;

#[derive(Clone, Default)]
pub(super) struct Message {
    pub topic: Option<Arc<str>>,
    pub key: Option<String>,
    pub payload: Bytes,
    /// Its partition and its offset in Kafka.
    pub place: Option<(i32, i64)>,
}

#[derive(Default)]
pub(super) struct Batch {
    pub messages: Vec<Message>,
    bytes: usize,
}

impl Batch {
    pub fn push(&mut self, message: Message) {
        self.bytes += message.payload.len();
        self.messages.push(message);
    }

    pub fn is_full(&self) -> bool {
        self.messages.len() >= BATCH_MESSAGES || self.bytes >= BATCH_BYTES
    }
}

/// Whether an error comes of what a message says, and not of the server's state or the source's definition.
fn is_of_the_message(error: &Error) -> bool {
    ["21", "22", "23", "54"].contains(&&error.code.sqlstate()[..2])
}

fn reject(payload: &[u8], error: &Error, time: Micros) -> Reject {
    let payload = match str::from_utf8(payload) {
        Ok(text) if !text.contains('\0') => text[..text.floor_char_boundary(KEPT_BYTES)].to_owned(),
        _ => format!("base64:{}", BASE64_STANDARD.encode(&payload[..payload.len().min(KEPT_BYTES)])),
    };
    let advice = if error.message.contains(" --") { ". A source has no flags, so give it a query" } else { "" };
    let error = error.message.replace('\0', "") + advice;
    Reject { time, payload, error: error[..error.floor_char_boundary(KEPT_BYTES)].to_owned() }
}

/// Stores some messages in their order, each whole or not at all. `lag_after` gives the lag that some progress has.
///
/// A batch that fails is halved until the bad message is alone.
pub(super) async fn store(
    run: &mut Run,
    messages: &[Message],
    lag_after: impl Fn(&Progress) -> Option<u64>,
) -> Result<()> {
    let (relation, received) = (run.relation()?, run.frontend.node.now());
    let mut parts: Vec<Range<usize>> = std::iter::once(0..messages.len()).collect();
    // A bad message is recorded with the next good ones, so that a flood of them takes few commits.
    let (mut progress, mut rejects) = (run.running(), Vec::new());
    while let Some(part) = parts.pop() {
        let own = &messages[part.clone()];
        let mut after = progress.clone();
        after.position += own.len() as u64;
        after
            .offsets
            .extend(own.iter().filter_map(|message| message.place).map(|(partition, offset)| (partition, offset + 1)));
        after.lag = lag_after(&after);
        let mut session = run.session()?;
        let outcome = match write_messages(&mut session, &run.definition, &relation, own, received).await {
            Ok(()) => run.commit(session, after.clone(), rejects.clone()).await,
            failed => failed,
        };
        match (outcome, own) {
            (Ok(()), _) => rejects.clear(),
            (Err(error), _) if !is_of_the_message(&error) => return Err(error.into()),
            (Err(error), [bad]) => rejects.push(reject(&bad.payload, &error, received)),
            (Err(_), _) => {
                let middle = part.start.midpoint(part.end);
                parts.extend([middle..part.end, part.start..middle].into_iter().filter(|_| !part.is_empty()));
                continue;
            }
        }
        progress = after;
    }
    if !rejects.is_empty() {
        run.commit(run.session()?, progress, rejects).await?;
    }
    Ok(())
}

/// The texts that a message stands for: itself, or each vehicle of a GTFS feed as JSON.
fn texts_of(
    source: &ConnectorDefinition,
    message: &Message,
    mut take: impl FnMut(&str) -> stardb_types::Result<()>,
) -> stardb_types::Result<()> {
    if message.payload.len() > MAX_MESSAGE_BYTES {
        bail!(ProgramLimitExceeded, "a message may have at most {} MB", MAX_MESSAGE_BYTES >> 20);
    } else if source.option("format") == Some("gtfs_realtime") {
        return gtfs::vehicles(&message.payload)?.iter().try_for_each(|vehicle| take(vehicle));
    }
    match Value::utf8(&message.payload)?.trim_start_matches('\u{feff}') {
        text if text.trim().is_empty() => bail!(BadCopyFileFormat, "the message is empty"),
        text => take(text),
    }
}

async fn write_messages(
    session: &mut Session,
    source: &ConnectorDefinition,
    relation: &str,
    messages: &[Message],
    received: Micros,
) -> stardb_types::Result<()> {
    let is_csv = source.option("format") == Some("csv");
    if let Some((sql, types)) = insert_of(source, relation) {
        let mut columns: [Vec<Value>; 4] = Default::default();
        for message in messages {
            texts_of(source, message, |text| {
                let value = Value::parse(text, if is_csv { &Type::Text } else { &Type::Jsonb }, &Locale::default())?
                    .into_owned();
                let row = [
                    message.topic.as_deref().map(str::to_owned).into(),
                    message.key.clone().into(),
                    value,
                    received.into(),
                ];
                columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
                Ok(())
            })?;
        }
        session.begin_work(&sql);
        let parameters = Parameters::Bound(types.into(), columns.map(Value::Array).into());
        session.execute(&stardb_syntax::parse(&sql)?[0], parameters).await?;
        return session.finish_statement().await;
    }
    let mut lines = Vec::with_capacity(messages.iter().map(|message| message.payload.len() + 1).sum());
    for message in messages {
        texts_of(source, message, |text| if is_csv { add_csv(text, &mut lines) } else { add_json(text, &mut lines) })?;
    }
    if lines.is_empty() {
        return Ok(());
    }
    let mut existing = destination(session, relation).await?;
    let names = existing.narrow_to(&source.columns);
    let mut choices = Choices::try_parse_from(["", "--timezone", &source.zone]).map_err(Error::internal)?;
    // A page has a header. A broker's messages have the columns in their order.
    let is_page = is_csv && messages.iter().any(|message| message.topic.is_none());
    if is_csv && !is_page {
        choices.columns = names;
    }
    let hint = if is_csv { Hint::Delimited } else { Hint::JsonLines };
    let text = Source::open(Input::Memory(lines, 0), hint, &choices).map_err(unreadable)?;
    write(session, relation, &existing, &text, if is_page { Rows::OfOneFile } else { Rows::Single }).await.map(drop)
}

/// A quote that is left open would take in the next message.
fn add_csv(text: &str, lines: &mut Vec<u8>) -> stardb_types::Result<()> {
    if text.matches('"').count() % 2 == 1 {
        bail!(BadCopyFileFormat, "a quote is never closed");
    }
    lines.extend(text.replace("\r\n", "\n").bytes().chain([b'\n']));
    Ok(())
}

fn add_json(text: &str, lines: &mut Vec<u8>) -> stardb_types::Result<()> {
    let mut add = |object: &str| {
        if !object.starts_with('{') {
            bail!(BadCopyFileFormat, "a message must be a JSON object, or an array of them");
        }
        push_line(object, lines);
        Ok(())
    };
    match text.trim() {
        array if array.starts_with('[') => {
            let items: Vec<&RawValue> =
                serde_json::from_str(array).map_err(|error| Code::BadCopyFileFormat.error(error))?;
            items.iter().try_for_each(|item| add(item.get()))
        }
        object => add(object),
    }
}
