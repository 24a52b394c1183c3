//! Prepared statements, and the portals that bind them to values. SQL's PREPARE and DECLARE share
//! these names with the protocol's Parse and Bind.

use std::sync::{Arc, OnceLock};

use stardb_functions::{ReservedMemory, cancellable, until_cancelled};
use stardb_planner::StatementCache;
use stardb_query::Parameters;
use stardb_storage::Type;
use stardb_syntax::{Command, Statement, memory_to_run};
use stardb_types::value::Value;
use stardb_types::{Code, OutputColumn, Result, bail};

use super::{Cursor, Reply, Session, Status, check_room, commands};

/// The most memory that a session's named statements may take together.
const MAX_PREPARED_BYTES: usize = 256 << 20;

#[derive(Debug, Clone)]
pub struct Description {
    pub parameters: Arc<[Type]>,
    /// `None` if the statement gives no rows.
    pub columns: Option<Vec<OutputColumn>>,
}

pub(super) struct Prepared {
    /// `None` if the SQL is empty.
    statement: Option<Statement>,
    /// The text that errors point into.
    sql: String,
    /// The memory that counts against `MAX_PREPARED_BYTES`. Zero for the unnamed statement.
    bytes: usize,
    declared: Vec<Option<Type>>,
    /// Worked out only when needed, since that plans the statement.
    description: OnceLock<Arc<Description>>,
    cache: StatementCache,
}

enum Progress {
    Bound(Arc<Prepared>, Parameters),
    Reading(Cursor),
    Finished,
}

pub(super) struct Portal {
    progress: Progress,
    /// Which of its columns go out in binary: none, all alike, or each on its own.
    formats: Vec<bool>,
    lifetime: Lifetime,
    /// How many portals the session had made before it.
    number: u64,
    /// The prepared statement that Bind made the portal from.
    source: Option<Arc<Prepared>>,
    /// Reserves the memory of a named portal's parameter values.
    _memory: Option<ReservedMemory>,
}

#[derive(PartialEq)]
enum Lifetime {
    Transaction,
    /// WITH HOLD, until its transaction has ended.
    HeldOnCommit,
    Session,
}

/// A name as the session's maps have it. The C library is very slow to compare empty texts, which point nowhere.
fn key(name: &str) -> &str {
    if name.is_empty() { "\0" } else { name }
}

impl Session {
    pub async fn prepare(
        &mut self,
        name: &str,
        sql: &str,
        statement: Option<Statement>,
        declared: Vec<Option<Type>>,
    ) -> Result<()> {
        if !name.is_empty() && self.prepared.contains_key(key(name)) {
            bail!(DuplicatePreparedStatement, "prepared statement \"{name}\" already exists");
        }
        check_room(self.prepared.len(), "prepared statements")?;
        self.prepared.remove(key(name));

        let bytes = if name.is_empty() { 0 } else { memory_to_run(sql.as_bytes()) };
        let prepared = Arc::new(Prepared {
            statement,
            sql: sql.to_owned(),
            bytes,
            declared,
            description: OnceLock::new(),
            cache: StatementCache::new(self.settings().clone()),
        });
        if !name.is_empty() {
            if self.prepared.values().map(|other| other.bytes).sum::<usize>() + bytes > MAX_PREPARED_BYTES {
                bail!(
                    ProgramLimitExceeded,
                    "a session's prepared statements may take at most {} MB",
                    MAX_PREPARED_BYTES >> 20
                );
            }
            self.description(&prepared).await?;
        }
        self.prepared.insert(key(name).to_owned(), prepared);
        Ok(())
    }

    fn find_prepared(&self, name: &str) -> Result<Arc<Prepared>> {
        match self.prepared.get(key(name)) {
            Some(prepared) => Ok(prepared.clone()),
            None => bail!(InvalidSqlStatementName, "prepared statement \"{name}\" does not exist"),
        }
    }

    fn find_portal(&mut self, name: &str) -> Result<&mut Portal> {
        match self.portals.get_mut(key(name)) {
            Some(portal) => Ok(portal),
            None => bail!(InvalidCursorName, "cursor \"{name}\" does not exist"),
        }
    }

    pub async fn describe_prepared(&mut self, name: &str) -> Result<Arc<Description>> {
        self.description(&*self.find_prepared(name)?).await
    }

    async fn description(&mut self, prepared: &Prepared) -> Result<Arc<Description>> {
        // A FETCH or an EXECUTE has the columns of whatever has its name now.
        let is_stable =
            !matches!(prepared.statement, Some(Statement::Session(Command::Fetch { .. } | Command::Execute { .. })));
        if let Some(description) = prepared.description.get().filter(|_| is_stable) {
            return Ok(description.clone());
        }
        let mut parameters = Parameters::declared(prepared.declared.clone());
        let columns = match &prepared.statement {
            Some(Statement::Session(Command::Declare { query, .. })) => {
                self.describe(&Statement::Query(query.clone()), &mut parameters).await.map(|_| None)?
            }
            Some(Statement::Session(Command::Show(name))) => Some(commands::show_columns(name.as_deref())),
            Some(Statement::Session(Command::Execute { name, .. })) => {
                Box::pin(self.describe_prepared(name)).await?.columns.clone()
            }
            Some(Statement::Session(Command::Fetch { name, discard: false, .. }))
                if self.portals.contains_key(key(name)) =>
            {
                Box::pin(self.describe_portal(name)).await?.0
            }
            Some(Statement::Session(Command::Backup)) => Some(stardb_cluster::backup_columns()),
            None | Some(Statement::Session(_)) => None,
            Some(statement) => {
                self.describe(statement, &mut parameters).await.map_err(|error| error.located_in(&prepared.sql))?
            }
        };
        let description = Arc::new(Description { parameters: parameters.types(), columns });
        if is_stable {
            _ = prepared.description.set(description.clone());
        }
        Ok(description)
    }

    pub(super) async fn describe(
        &mut self,
        statement: &Statement,
        parameters: &mut Parameters,
    ) -> Result<Option<Vec<OutputColumn>>> {
        let is_on_its_own = self.entry.canceller.start(self.settings().statement_timeout());
        let columns = until_cancelled(&self.entry.canceller.token(), self.plan(statement, parameters)).await?;
        if is_on_its_own {
            self.entry.canceller.stop();
        }
        Ok(columns)
    }

    async fn plan(&mut self, statement: &Statement, parameters: &mut Parameters) -> Result<Option<Vec<OutputColumn>>> {
        let staleness = if self.frontend.node.is_alone() { None } else { self.frontend.node.catch_up().await.err() };
        self.access()?;
        let catalog = self.open_transaction()?.storage.catalog()?;
        let mut context = Arc::new(self.context(catalog.clone(), parameters.clone(), staleness.clone())?);
        let mut columns = stardb_planner::describe(statement, &context, &mut self.open_transaction()?.storage).await?;
        // A type that was inferred late may change what an earlier use of the parameter gives.
        if columns.is_some() && context.parameters.types() != parameters.types() {
            context = Arc::new(self.context(
                catalog,
                Parameters::declared(context.parameters.types().iter().cloned().map(Some).collect()),
                staleness,
            )?);
            columns = stardb_planner::describe(statement, &context, &mut self.open_transaction()?.storage).await?;
        }
        *parameters = context.parameters.clone();
        Ok(columns)
    }

    /// The types that Bind must give `count` values of.
    pub async fn parameter_types(&mut self, name: &str, count: usize) -> Result<Arc<[Type]>> {
        let prepared = self.find_prepared(name)?;
        let types = match prepared.description.get() {
            Some(description) => description.parameters.clone(),
            None if prepared.declared.len() == count && prepared.declared.iter().all(Option::is_some) => {
                prepared.declared.iter().flatten().cloned().collect()
            }
            None => Box::pin(self.description(&prepared)).await?.parameters.clone(),
        };
        if types.len() != count {
            bail!(
                ProtocolViolation,
                "bind message supplies {count} parameters, but prepared statement \"{name}\" requires {}",
                types.len()
            );
        }
        Ok(types)
    }

    pub fn bind(
        &mut self,
        portal: &str,
        name: &str,
        types: Arc<[Type]>,
        values: Vec<Value<'static>>,
        formats: Vec<bool>,
    ) -> Result<()> {
        let prepared = self.find_prepared(name)?;
        let reserve = || self.frontend.node.runtime.memory.reserve(values.iter().map(Value::heap_bytes).sum());
        let _memory = (!portal.is_empty()).then(reserve).transpose()?;
        let progress = Progress::Bound(prepared.clone(), Parameters::Bound(types, values));
        self.add_portal(
            portal,
            Portal {
                progress,
                formats,
                lifetime: Lifetime::Transaction,
                number: self.made_portals,
                source: Some(prepared),
                _memory,
            },
        )
    }

    fn add_portal(&mut self, name: &str, portal: Portal) -> Result<()> {
        if !name.is_empty() && self.portals.contains_key(key(name)) {
            bail!(DuplicateCursor, "cursor \"{name}\" already exists");
        }
        check_room(self.portals.len(), "cursors")?;
        self.portals.insert(key(name).to_owned(), portal);
        self.made_portals += 1;
        Ok(())
    }

    /// A portal's columns and their formats. A plain query is started, so that it is planned once.
    pub async fn describe_portal(&mut self, name: &str) -> Result<(Option<Vec<OutputColumn>>, Vec<bool>)> {
        let portal = self.find_portal(name)?;
        let formats = portal.formats.clone();
        let columns = match &portal.progress {
            Progress::Bound(prepared, _)
                if prepared.description.get().is_none()
                    && matches!(&prepared.statement, Some(Statement::Query(query)) if !query.is_continuous()) =>
            {
                match self.run_portal(name).await?.0 {
                    Reply::Rows(cursor) => Some(cursor.columns),
                    _ => None,
                }
            }
            Progress::Bound(prepared, _) => {
                let prepared = prepared.clone();
                self.description(&prepared).await?.columns.clone()
            }
            Progress::Reading(cursor) => Some(cursor.columns.clone()),
            Progress::Finished => None,
        };
        Ok((columns, formats))
    }

    /// Runs a portal of the statement that has just inserted one row in this transaction, in the context that it had, and
    /// returns whether it could. That is how drivers send a batch, and a new context costs more than such a row.
    pub fn insert_again(&mut self, name: &str) -> Result<bool> {
        let Some((open, portal)) = self.transaction.as_mut().zip(self.portals.get_mut(key(name))) else {
            return Ok(false);
        };
        let (Some((last, mut context)), Progress::Bound(prepared, parameters)) =
            (open.last_insert.take(), &mut portal.progress)
        else {
            return Ok(false);
        };
        // The same snapshot has the same users, so the session may still write.
        let is_unchanged = Arc::ptr_eq(&last, prepared)
            && Arc::ptr_eq(open.settings(), &context.eval.settings)
            && Arc::ptr_eq(&open.storage.catalog()?, &context.eval.snapshot);
        let Some(own) = Arc::get_mut(&mut context).filter(|_| is_unchanged) else { return Ok(false) };
        let Some(eval) = Arc::get_mut(&mut own.eval).filter(|eval| self.entry.canceller.restart(&eval.cancel)) else {
            return Ok(false);
        };
        eval.statement_time = self.frontend.node.now();
        own.parameters = std::mem::take(parameters);
        let insert = |statement| last.cache.insert_row(statement, &context, &mut open.storage);
        if !cancellable(&context.eval.cancel, || last.statement.as_ref().map_or(Ok(false), insert))?? {
            *parameters = context.parameters.clone();
            return Ok(false);
        }
        portal.progress = Progress::Finished;
        open.writing_statements += 1;
        open.last_insert = Some((last.clone(), context.clone()));
        self.statement = Some(context);
        self.begin_same_work(&last.sql);
        Ok(true)
    }

    /// Runs a portal, or goes on with its rows. Also returns the formats of its columns.
    pub async fn run_portal(&mut self, name: &str) -> Result<(Reply, Vec<bool>)> {
        let portal = self.find_portal(name)?;
        let formats = portal.formats.clone();
        let source = portal.source.clone();
        let reply = match std::mem::replace(&mut portal.progress, Progress::Finished) {
            Progress::Bound(prepared, parameters) => {
                self.begin_work(&prepared.sql);
                let reply = Box::pin(self.run_prepared(&prepared, parameters)).await?;
                let is_insert =
                    matches!(prepared.statement, Some(Statement::Insert(..))) && self.frontend.node.is_alone();
                if let Some(open) = self.transaction.as_mut().filter(|_| is_insert) {
                    open.last_insert = self.statement.clone().map(|context| (prepared, context));
                }
                reply
            }
            Progress::Reading(cursor) => {
                if let Some(prepared) = source.filter(|_| self.working_since.is_none()) {
                    self.begin_work(&prepared.sql);
                }
                // Puts the cursor back in its portal before anything can fail.
                self.find_portal(name)?.progress = Progress::Reading(cursor.clone());
                self.open_transaction()?;
                self.access()?;
                if cursor.has_failed() {
                    bail!(ObjectNotInPrerequisiteState, "portal \"{name}\" cannot be run");
                }
                self.entry.canceller.start(self.settings().statement_timeout());
                if let Some(context) = &cursor.context {
                    self.entry.canceller.attach(&context.eval.cancel);
                }
                self.statement = cursor.context.clone();
                Reply::Rows(cursor)
            }
            Progress::Finished => bail!(ObjectNotInPrerequisiteState, "portal \"{name}\" cannot be run"),
        };
        if let (Reply::Rows(cursor), Some(portal)) = (&reply, self.portals.get_mut(key(name))) {
            portal.progress = Progress::Reading(cursor.clone());
            self.reading.push(cursor.clone());
        }
        Ok((reply, formats))
    }

    async fn run_prepared(&mut self, prepared: &Prepared, parameters: Parameters) -> Result<Reply> {
        let Some(statement) = &prepared.statement else {
            return Ok(Reply::Nothing);
        };
        let reply = self
            .run(statement, Some(&prepared.cache), parameters)
            .await
            .map_err(|error| error.located_in(&prepared.sql))?;
        let is_same =
            |(a, b): (&OutputColumn, &OutputColumn)| a.name == b.name && a.data_type.base() == b.data_type.base();
        match (&reply, prepared.description.get().and_then(|description| description.columns.as_deref())) {
            (Reply::Rows(cursor), Some(described))
                if described.len() != cursor.columns.len() || !described.iter().zip(&cursor.columns).all(is_same) =>
            {
                Err(Code::FeatureNotSupported
                    .error("cached plan must not change result type")
                    .hint("Prepare the statement again."))
            }
            _ => Ok(reply),
        }
    }

    /// SQL's EXECUTE.
    pub(super) async fn execute_prepared(
        &mut self,
        name: &str,
        arguments: &[stardb_syntax::Expression],
    ) -> Result<Reply> {
        let prepared = self.find_prepared(name)?;
        let types = self.description(&prepared).await?.parameters.clone();
        let catalog = self.open_transaction()?.storage.catalog()?;
        let context = Arc::new(self.context(catalog, Parameters::default(), None)?);
        let values =
            until_cancelled(&context.eval.cancel, stardb_planner::arguments(arguments, &types, &context)).await?;
        if matches!(prepared.statement, Some(Statement::Session(Command::Execute { .. }))) {
            bail!(FeatureNotSupported, "EXECUTE of an EXECUTE is not supported");
        }
        Box::pin(self.run_prepared(&prepared, Parameters::Bound(types, values)))
            .await
            .map_err(stardb_types::Error::without_position)
    }

    /// SQL's DECLARE. A cursor reads one snapshot, so it can outlive its transaction as it is.
    pub(super) async fn declare(
        &mut self,
        name: &str,
        query: Statement,
        parameters: Parameters,
        is_binary: bool,
        hold: bool,
    ) -> Result<()> {
        if !hold && self.status() == Status::Idle {
            self.explicit_transaction("DECLARE CURSOR")?;
        }
        let Reply::Rows(mut cursor) = Box::pin(self.execute(&query, parameters)).await? else {
            bail!(SyntaxError, "a cursor needs a query");
        };
        cursor.is_binary = is_binary;
        let lifetime = if hold { Lifetime::HeldOnCommit } else { Lifetime::Transaction };
        self.add_portal(
            name,
            Portal {
                progress: Progress::Reading(cursor),
                formats: vec![is_binary],
                lifetime,
                number: self.made_portals,
                source: None,
                _memory: None,
            },
        )
    }

    pub(super) async fn fetch(&mut self, name: &str, count: usize) -> Result<Cursor> {
        match self.run_portal(name).await?.0 {
            Reply::Rows(cursor) => Ok(cursor.fetch(count)),
            _ => bail!(ObjectNotInPrerequisiteState, "portal \"{name}\" has no rows"),
        }
    }

    /// Closes a portal, and says whether there was one.
    pub fn close_portal(&mut self, name: &str) -> bool {
        self.portals.remove(key(name)).is_some()
    }

    /// Forgets a prepared statement, and says whether there was one.
    pub fn close_prepared(&mut self, name: &str) -> bool {
        self.prepared.remove(key(name)).is_some()
    }

    /// Closes the cursors that were opened after some number of portals, since they show what has been rolled back.
    pub(super) fn close_cursors_from(&mut self, number: u64) {
        self.portals.retain(|_, portal| portal.number < number || !matches!(portal.progress, Progress::Reading(_)));
    }

    /// Closes the portals that end with their transaction.
    pub(super) fn close_portals(&mut self, committed: bool) {
        self.portals.retain(|_, portal| {
            if committed && portal.lifetime == Lifetime::HeldOnCommit {
                portal.lifetime = Lifetime::Session;
            }
            portal.lifetime == Lifetime::Session
        });
    }
}
