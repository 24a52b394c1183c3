//! Stores rows in CSV or JSON that reach the server itself, read as `stardb load` reads them.

use stardb_functions::long_work::blocking;
use stardb_query::Parameters;
use stardb_session::{Reply, Session};
use stardb_storage::{Computed, Privilege, Relation};
use stardb_types::{Code, Error, Result, bail};

use crate::decode::inference::Inference;
use crate::decode::line_numbers::LineNumbers;
use crate::decode::plan::{Existing, Plan};
use crate::decode::source::Source;
use crate::decode::survey::survey;
use crate::decode::tuples::{Conversion, HEADER, Tuples};
use crate::embedded::{finish, run};

/// A text of more bytes is read without holding up the thread's other tasks.
const LONG_BYTES: usize = 32 << 10;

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

/// The COPY statement and the blocks of its tuples, unless there are no rows.
fn decode(source: &Source, name: &str, existing: &Existing) -> anyhow::Result<Option<(String, Vec<Tuples>)>> {
    let columns = survey(source, existing.time.as_ref())?;
    if columns.is_empty() {
        return Ok(None);
    }
    let plan = Plan::filling(name, existing, &Inference::new(source, &columns))?;
    let (conversion, mut blocks) = (Conversion::new(source, &columns, &plan, false), Vec::new());
    let keep = |tuples: Tuples| {
        blocks.push(tuples);
        Ok(())
    };
    source.read("", |block| conversion.of(block), keep)?;
    Ok(Some((plan.copy(name), blocks)))
}

/// Stores all rows of a text of so many bytes, or none. Gives how many there were, without repeats of a key that are passed over.
pub async fn store(
    session: &mut Session,
    name: &str,
    existing: &Existing,
    source: &Source,
    bytes: usize,
) -> Result<u64> {
    let decoded = blocking(bytes > LONG_BYTES, || decode(source, name, existing)).map_err(unreadable)?;
    let Some((sql, blocks)) = decoded else { return Ok(0) };
    session.begin_work(&sql);
    let Reply::CopyIn(mut copy) = session.execute(&stardb_syntax::parse(&sql)?[0], Parameters::default()).await? else {
        return Err(Error::internal("a COPY takes no rows"));
    };
    let mut numbers = LineNumbers::default();
    blocks.iter().flat_map(|tuples| &tuples.rows).for_each(|(number, _)| numbers.push(*number));
    let copying = async {
        session.copy_data(&mut copy, HEADER).await?;
        for tuples in blocks {
            session.copy_data(&mut copy, &tuples.bytes).await?;
        }
        session.copy_done(*copy).await
    };
    let tag = copying.await.map_err(|error| {
        match error.context.as_deref().and_then(|context| numbers.of_error(context)) {
            Some(number) => error.code.error(format_args!("{} {number}: {}", source.unit(), error.message)),
            None => error,
        }
    })?;
    finish(session).await?;
    Ok(tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or_default())
}
