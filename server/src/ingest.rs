//! Stores rows in CSV or JSON that reach the server itself, read as `stardb load` reads them.

use std::borrow::Cow;
use std::pin::pin;

use anyhow::anyhow;
use futures::{Stream, StreamExt};
use stardb_functions::long_work::blocking;
use stardb_query::Parameters;
use stardb_session::{Reply, Session};
use stardb_storage::{Computed, Privilege, Relation};
use stardb_types::{Code, Error, Result, bail};

use crate::decode::inference::Inference;
use crate::decode::json::members;
use crate::decode::line_numbers::LineNumbers;
use crate::decode::plan::{Existing, Plan};
use crate::decode::source::{Format, Input, Row, Source};
use crate::decode::survey::{Column, survey};
use crate::decode::tuples::{Conversion, HEADER, Tuples};
use crate::embedded::run;

/// A text of more bytes is read without holding up the thread's other tasks.
const LONG_BYTES: usize = 32 << 10;
/// So many sets of keys are told apart at once.
const MAX_OPEN_PARTS: usize = 32;

/// The columns of a stream or a table that the user may insert into.
pub async fn destination(session: &mut Session, name: &str) -> Result<Existing> {
    // A statement brings a member of a cluster up to date.
    if session.with_rights(|_, snapshot| snapshot.relation(name).is_none()) {
        run(session, "SELECT FROM star.streams LIMIT 0").await?;
    }
    session.with_rights(|rights, snapshot| {
        let Some(relation @ (Relation::Stream(_) | Relation::Table(_))) = snapshot.relation(name) else {
            bail!(UndefinedTable, "there is no stream or table \"{name}\"");
        };
        rights.require(relation, Privilege::Insert)?;
        let all = relation.columns();
        let written = all
            .iter()
            .filter(|column| !column.is_dropped && !matches!(column.computed, Some(Computed::Generated { .. })));
        let columns = written.map(|column| (column.name.clone(), column.data_type.clone(), column.not_null)).collect();
        let indexed = if let Relation::Stream(stream) = relation { Some(&stream.definition.indexed) } else { None };
        let name_of = |position: usize| all[position].name.clone();
        let location = indexed.and_then(|indexed| indexed.location);
        Ok(Existing::new(columns, indexed.map(|indexed| name_of(indexed.time)), location.map(name_of)))
    })
}

pub fn unreadable(error: anyhow::Error) -> Error {
    Code::BadCopyFileFormat.error(format_args!("{error:#}"))
}

/// A COPY statement and the blocks of its tuples.
type Copy = (String, Vec<Tuples>);

/// Parts JSON Lines by the keys that their objects have. A part has empty lines in the place of the others' lines.
fn by_keys(source: &Source, text: &[u8]) -> Vec<Source> {
    let (mut parts, mut open, mut first) = (Vec::new(), Vec::<(Vec<Cow<str>>, Vec<u8>, usize)>::new(), 0);
    let mut close = |open: &mut Vec<(_, _, _)>, first: usize| {
        parts.extend(open.drain(..).map(|(_, lines, _)| source.alike(Input::Memory(lines, first as u64))));
    };
    for (number, line) in
        text.split(|byte| *byte == b'\n').enumerate().filter(|(_, line)| !line.trim_ascii().is_empty())
    {
        let members = str::from_utf8(line).ok().and_then(|line| members(line).ok()).unwrap_or_default();
        let mut keys = Vec::from_iter(members.into_iter().map(|(key, _)| key));
        keys.sort_unstable();
        let position = open.iter().position(|(own, ..)| *own == keys).unwrap_or_else(|| {
            if open.len() == MAX_OPEN_PARTS {
                close(&mut open, std::mem::replace(&mut first, number));
            }
            open.push((keys, Vec::new(), first));
            open.len() - 1
        });
        let (_, lines, last) = &mut open[position];
        lines.resize(lines.len() + number - std::mem::replace(last, number), b'\n');
        lines.extend_from_slice(line);
    }
    close(&mut open, first);
    parts
}

/// Reads rows that have the same columns, if there are any.
fn decode_alike(source: &Source, columns: &[Column], name: &str, existing: &Existing) -> anyhow::Result<Option<Copy>> {
    if columns.is_empty() {
        let refuse = |row: &Row| {
            Err(anyhow!("{} {}: {}", source.unit(), row.number, row.error.as_deref().unwrap_or("it is empty")))
        };
        return source.read("", |block| source.rows(block, &[], &mut |row| refuse(row)), Ok).map(|()| None);
    }
    let plan = Plan::filling(name, existing, &Inference::new(source, columns))?;
    let (conversion, mut blocks) = (Conversion::new(source, columns, &plan, false), Vec::new());
    let keep = |tuples: Tuples| {
        blocks.push(tuples);
        Ok(())
    };
    source.read("", |block| conversion.of(block), keep)?;
    Ok(Some((plan.copy(name), blocks)))
}

/// Objects with different keys are read apart, so that a column which one lacks has its default whatever the others have.
fn decode(source: &Source, name: &str, existing: &Existing) -> anyhow::Result<Vec<Copy>> {
    let columns = survey(source, existing.time.as_ref())?;
    let is_everywhere = |column: &Column, text: &[u8]| {
        column.is_inner() || column.given == memchr::memchr_iter(b'\n', text.trim_ascii()).count() as u64 + 1
    };
    match source.bytes().filter(|_| matches!(source.format, Format::JsonLines(_))) {
        Some(text)
            if let Some(rarest) = columns.iter().min_by_key(|column| (column.is_inner(), column.given))
                && !is_everywhere(rarest, text) =>
        {
            let copies = by_keys(source, text)
                .into_iter()
                .map(|part| decode_alike(&part, &survey(&part, existing.time.as_ref())?, name, existing));
            copies.filter_map(Result::transpose).collect()
        }
        _ => Ok(Vec::from_iter(decode_alike(source, &columns, name, existing)?)),
    }
}

/// Writes the rows of a text in the session's transaction. Gives how many there are, without repeats of a key that are passed over.
pub async fn write(session: &mut Session, name: &str, existing: &Existing, source: &Source) -> Result<u64> {
    let is_long = source.bytes().is_none_or(|text| text.len() > LONG_BYTES);
    let mut count = 0;
    for (sql, blocks) in blocking(is_long, || decode(source, name, existing)).map_err(unreadable)? {
        count += copy(session, &sql, source.unit(), futures::stream::iter(blocks)).await?;
    }
    Ok(count)
}

/// Runs a binary COPY of some tuples, and gives how many it has stored. An error names its row, counted in `unit`s.
pub async fn copy(session: &mut Session, sql: &str, unit: &str, blocks: impl Stream<Item = Tuples>) -> Result<u64> {
    session.begin_work(sql);
    let Reply::CopyIn(mut copy) = session.execute(&stardb_syntax::parse(sql)?[0], Parameters::default()).await? else {
        return Err(Error::internal("a COPY takes no rows"));
    };
    let mut numbers = LineNumbers::default();
    let copying = async {
        session.copy_data(&mut copy, HEADER).await?;
        let mut blocks = pin!(blocks);
        while let Some(tuples) = blocks.next().await {
            tuples.rows.iter().for_each(|(number, _)| numbers.push(*number));
            session.copy_data(&mut copy, &tuples.bytes).await?;
        }
        session.copy_done(*copy).await
    };
    let tag = copying.await.map_err(|error| {
        match error.context.as_deref().and_then(|context| numbers.of_error(context)) {
            Some(number) => error.code.error(format_args!("{unit} {number}: {}", error.message)),
            None => error,
        }
    })?;
    session.finish_statement().await?;
    Ok(tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or_default())
}
