//! Continuous queries with SYNC: what one is, and what its refreshes give.
//!
//! A refresh runs the snapshot query at its instant, on the indexes. When that happens, and who
//! hears of it, is the caller's business.

mod payload;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use futures::TryStreamExt;
use stardb_storage::{Micros, ObjectId, QueryDefinition, Snapshot, Type};

pub use self::payload::MAX_PAYLOAD_BYTES;
use crate::query::{Plan, batch_of};
use crate::syntax::{Query, Statement, parse};
use crate::value::Value;
use crate::{Env, Error, OutputColumn, Parameters, Result, Runtime, Settings, bail};

const MAX_ANSWER_ROWS: usize = 1_000_000;
const MAX_ANSWER_BYTES: usize = 128 << 20;

/// A query's whole result at one instant.
#[derive(Debug)]
pub struct Answer {
    pub columns: Vec<OutputColumn>,
    pub batches: Vec<RecordBatch>,
}

impl Answer {
    /// The columns, with a repeated name suffixed: `a`, `a_2`.
    pub(crate) fn distinct_columns(&self) -> Vec<OutputColumn> {
        let written: HashSet<_> = self.columns.iter().map(|column| column.name.clone()).collect();
        let mut taken = HashSet::new();
        let distinct = |column: &OutputColumn| {
            let suffixed =
                (2..).map(|number| format!("{}_{number}", column.name)).filter(|name| !written.contains(name));
            let name = [column.name.clone()].into_iter().chain(suffixed).find(|name| taken.insert(name.clone()));
            OutputColumn::new(name.unwrap_or_default(), column.data_type.clone())
        };
        self.columns.iter().map(distinct).collect()
    }

    /// The columns of the COPY form.
    pub fn led_columns(&self) -> Vec<OutputColumn> {
        [
            vec![OutputColumn::new("seq", Type::Int8), OutputColumn::new("instant", Type::Timestamptz)],
            self.columns.clone(),
        ]
        .concat()
    }
}

/// One refresh of a query. One that fails harms no other, and the next is tried as usual.
#[derive(Debug)]
pub struct Refresh {
    pub seq: u64,
    pub instant: Micros,
    /// How long after its instant it was finished.
    pub lag: Micros,
    pub answer: Result<Arc<Answer>>,
}

impl Refresh {
    /// The rows of the COPY form, each led by `seq` and the instant.
    pub fn led_rows(&self) -> Result<Vec<RecordBatch>> {
        let answer = self.answer.clone()?;
        let schema = OutputColumn::schema(&answer.led_columns());
        let led = |batch: &RecordBatch| {
            let repeated = |value: i64, data_type: Type| -> Result<ArrayRef> {
                Ok(Value::Int(value).to_scalar(&data_type)?.to_array_of_size(batch.num_rows())?)
            };
            let leaders = [repeated(self.seq as i64, Type::Int8)?, repeated(self.instant, Type::Timestamptz)?];
            batch_of(schema.clone(), [&leaders, batch.columns()].concat(), batch.num_rows())
        };
        answer.batches.iter().map(led).collect()
    }
}

/// The latest refresh of each running query.
pub trait Results: Send + Sync {
    fn latest(&self, query: ObjectId) -> Option<Arc<Refresh>>;
}

pub(crate) struct NoQueries;

impl Results for NoQueries {
    fn latest(&self, _: ObjectId) -> Option<Arc<Refresh>> {
        None
    }
}

async fn answer(query: &Query, env: &Arc<Env>) -> Result<Arc<Answer>> {
    let mut rows = Plan::new(&query.body, env)?.run().await?;
    let (mut batches, mut count, mut bytes) = (Vec::new(), 0, 0);
    while let Some(batch) = rows.batches.try_next().await? {
        count += batch.num_rows();
        bytes +=
            batch.columns().iter().map(|array| array.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?;
        if count > MAX_ANSWER_ROWS || bytes > MAX_ANSWER_BYTES {
            bail!(
                ProgramLimitExceeded,
                "a continuous query's result may have {MAX_ANSWER_ROWS} rows and {} MB",
                MAX_ANSWER_BYTES >> 20
            );
        }
        batches.push(batch);
    }
    Ok(Arc::new(Answer { columns: rows.columns, batches }))
}

/// Runs a query for the first time, and records what it must keep for later refreshes.
pub(crate) async fn define(
    id: ObjectId,
    name: String,
    query: &Query,
    env: &Arc<Env>,
) -> Result<(Arc<QueryDefinition>, Arc<Answer>)> {
    let at_creation = Arc::new(Env {
        parameters: env.parameters.clone(),
        results: env.results.clone(),
        cancel: env.cancel.clone(),
        ..Env::new(env.runtime.clone(), env.snapshot.clone(), env.settings.clone(), env.statement_time)
    });
    let first = answer(query, &at_creation).await?;
    if !at_creation.take_effects().is_empty() {
        return Err(Error::unsupported("a function with an effect in a continuous query"));
    }
    let definition = QueryDefinition {
        id,
        name,
        text: query.text.clone(),
        zone: env.settings.get("TimeZone")?.to_owned(),
        day_first: env.locale().day_first,
        regions: at_creation.regions_used(),
        reads: at_creation.reads(),
        created: env.statement_time,
        reserved_seq: 1,
    };
    Ok((Arc::new(definition), first))
}

/// A continuous query, ready to refresh.
pub struct ContinuousQuery {
    pub definition: Arc<QueryDefinition>,
    query: Query,
    period: Micros,
    settings: Arc<Settings>,
    parameters: Parameters,
}

impl ContinuousQuery {
    pub fn new(definition: Arc<QueryDefinition>, parameters: Parameters) -> Result<Self> {
        match parse(&definition.text)?.pop() {
            Some(Statement::Query(query @ Query { sync: Some(period), .. })) => Ok(Self {
                settings: Arc::new(Settings::stored(&definition.zone, definition.day_first)?),
                definition,
                query,
                period,
                parameters,
            }),
            _ => Err(Error::internal("a continuous query has SYNC")),
        }
    }

    /// The last of its instants up to a time: its creation, or a multiple of its period.
    pub fn last_instant(&self, time: Micros) -> Micros {
        (time - time.rem_euclid(self.period)).max(self.definition.created)
    }

    pub fn next_instant(&self, time: Micros) -> Micros {
        (time - time.rem_euclid(self.period)).saturating_add(self.period)
    }

    /// What the query needs to be refreshed at an instant.
    pub fn env(&self, runtime: Arc<Runtime>, snapshot: Arc<Snapshot>, instant: Micros) -> Env {
        Env {
            parameters: self.parameters.clone(),
            regions: Some(self.definition.regions.clone()),
            ..Env::new(runtime, snapshot, self.settings.clone(), instant)
        }
    }

    pub async fn evaluate(&self, env: Env) -> Result<Arc<Answer>> {
        answer(&self.query, &Arc::new(env)).await
    }
}
