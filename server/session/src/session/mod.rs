//! One client's state: its transaction, settings, channels, prepared statements and cursors.
//!
//! A caller runs a statement with [`Session::execute`], consumes the [`Reply`], and then calls
//! [`Session::finish_statement`]. After any error it calls [`Session::fail`]. Statements outside
//! BEGIN form one transaction until [`Session::sync`].

mod access;
mod activity;

mod commands;
mod connectors;
mod cursor;
mod pipe;
mod portal;

mod repeat;
mod transaction;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use stardb_continuous::{BareQuery, Program, copy_columns};
use stardb_functions::{Activity, Client, Effect, EvalContext, Identity, QueryMemory, ReservedMemory, until_cancelled};
use stardb_planner::copy::{CopyIn, CopyOut};
use stardb_planner::{StatementCache, StatementOutcome};
use stardb_query::results::QueryResult;
use stardb_query::{Parameters, PlanContext};
use stardb_storage::{Snapshot, TemporaryTables};
use stardb_syntax::{Command, Statement};
use stardb_types::value::Locale;
use stardb_types::{Cause, Code, Error, Result, Rows, Settings, bail};
use tokio_util::sync::CancellationToken;

use self::access::PlannedAccess;
pub use self::cursor::{Cursor, Tag};
pub use self::portal::Description;
use self::portal::{Portal, Prepared};
pub use self::transaction::Status;
use self::transaction::{Action, OpenTransaction};
use crate::registry::SessionEntry;
use crate::{Access, Canceller, Frontend, Mailbox};

/// The most of each that a session may hold: channels, prepared statements, cursors, savepoints.
const MAX_OBJECTS: usize = 10_000;

pub enum Reply {
    /// The statement was empty.
    Nothing,
    Done(String),
    Rows(Cursor),
    CopyIn(Box<CopyIn>),
    CopyOut(Cursor, CopyOut),
}

/// A client that has been let in.
#[derive(Default)]
pub struct Login {
    pub user: String,
    pub database: String,
    pub is_administrator: bool,
    pub client: Option<SocketAddr>,
    /// The settings that the client has asked for.
    pub settings: Vec<(String, String)>,
}

pub struct Session {
    frontend: Arc<Frontend>,
    identity: Arc<Identity>,
    entry: Arc<SessionEntry>,
    /// When the session began on the SQL that it is running.
    working_since: Option<Instant>,
    /// What RESET goes back to.
    initial: Arc<Settings>,
    /// The settings outside any transaction.
    settings: Arc<Settings>,
    transaction: Option<OpenTransaction>,
    /// The statement that is running, whose effects are still to be applied.
    statement: Option<Arc<PlanContext>>,
    /// The cursors of the portals that the running statement reads.
    reading: Vec<Cursor>,
    notices: Vec<Error>,
    /// Takes the notices of a statement that is still running.
    pub progress: Option<tokio::sync::mpsc::Sender<Error>>,
    mailbox: Arc<Mailbox>,
    channels: HashSet<String>,
    /// The session's bare continuous queries, by channel.
    queries: HashMap<String, (BareQuery, PlannedAccess)>,
    prepared: HashMap<String, Arc<Prepared>>,
    portals: HashMap<String, Portal>,
    made_portals: u64,
    temporary: TemporaryTables,
    temporary_memory: Option<ReservedMemory>,
    /// How many rows of its one writing statement the last commit has passed over.
    passed_over: usize,
    /// The tag of the statement that the last commit has run again.
    repeated_tag: Option<String>,
}

impl Session {
    pub fn new(frontend: Arc<Frontend>, login: Login) -> Result<Self> {
        let Login { user, database, is_administrator, client, settings: asked } = login;
        let node = &frontend.node;
        let mut settings = Settings::for_user(&user, is_administrator);
        asked.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        if let name @ ("pg_dump" | "pg_dumpall") = settings.get("application_name")? {
            return Err(Error::unsupported(name).hint("Use `stardb backup`, or COPY for one relation."));
        }
        let settings = Arc::new(settings);
        let login = if is_administrator { CancellationToken::new() } else { frontend.clients.logins.add(&user) };
        let identity = Arc::new(Identity { user, database, process_id: frontend.next_process_id(), is_administrator });
        let now = node.now();
        let activity = Activity {
            identity: identity.clone(),
            client,
            application: settings.get("application_name")?.to_owned(),
            connected: now,
            state: "idle",
            state_change: now,
            ..Activity::default()
        };
        let session = Self {
            entry: frontend.sessions.add(activity, Canceller::new(login.clone(), node.control_runtime().clone())),
            working_since: None,
            identity,
            frontend,
            initial: settings.clone(),
            settings,
            transaction: None,
            statement: None,
            reading: Vec::new(),
            notices: Vec::new(),
            progress: None,
            mailbox: Mailbox::new(login),
            channels: HashSet::new(),
            queries: HashMap::new(),
            prepared: HashMap::new(),
            portals: HashMap::new(),
            made_portals: 0,
            temporary: TemporaryTables::default(),
            temporary_memory: None,
            passed_over: 0,
            repeated_tag: None,
        };
        session.check_role(&session.settings).map(|()| session)
    }

    pub fn process_id(&self) -> i32 {
        self.identity.process_id
    }

    pub fn secret(&self) -> i32 {
        self.entry.secret
    }

    /// Is cancelled when the session is to end.
    pub fn ending(&self) -> &CancellationToken {
        &self.entry.ending
    }

    pub fn canceller(&self) -> &Arc<Canceller> {
        &self.entry.canceller
    }

    pub fn memory(&self) -> &Arc<QueryMemory> {
        &self.frontend.node.runtime.memory
    }

    pub fn is_listening(&self) -> bool {
        !self.channels.is_empty()
    }

    pub fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    pub fn settings(&self) -> &Arc<Settings> {
        self.transaction.as_ref().map_or(&self.settings, OpenTransaction::settings)
    }

    pub fn locale(&self) -> Locale {
        self.settings().locale(self.transaction.as_ref().map_or_else(|| self.frontend.node.now(), |open| open.started))
    }

    /// The notices and warnings that have not been sent.
    pub fn take_notices(&mut self) -> Vec<Error> {
        std::mem::take(&mut self.notices)
    }

    fn context(
        &mut self,
        snapshot: Arc<Snapshot>,
        parameters: Parameters,
        staleness: Option<Error>,
    ) -> Result<PlanContext> {
        let open = self.open_transaction()?;
        let started = open.started;
        let is_first = std::mem::take(&mut open.is_new);
        let pinned = open.pinned_time;
        let now = pinned.unwrap_or_else(|| if is_first { started } else { self.frontend.node.now() });
        let eval = EvalContext {
            snapshot,
            settings: self.settings().clone(),
            transaction_time: started,
            statement_time: now,
            memory: self.memory().clone(),
            cancel: self.entry.canceller.token(),
            client: Client::new(self.acting_identity(), self.frontend.sessions.clone(), self.progress.clone()),
        };
        let results = self.frontend.node.clone();
        Ok(PlanContext { staleness, parameters, results, ..PlanContext::new(self.frontend.node.runtime.clone(), eval) })
    }

    /// Brings this node up to date with its cluster, if a statement needs that. A query that reads no relation, or only
    /// `star.nodes`, can run even if that fails, so the error is returned as `Ok(Some(error))`.
    async fn catch_up(&self, statement: &Statement) -> Result<Option<Error>> {
        use Command::{Backup, Begin, Checkpoint, DropNode, DropUser, Listen, Notify, PutUser, Vacuum};
        let is_optional = match statement {
            Statement::Query(query) => !query.is_continuous(),
            Statement::Session(Begin { .. }) => true,
            Statement::Session(
                Backup
                | Checkpoint
                | DropNode(_)
                | DropUser { .. }
                | Listen(_)
                | Notify { .. }
                | PutUser { .. }
                | Vacuum(_),
            ) => false,
            Statement::Session(_) => return Ok(None),
            _ => false,
        };
        if self.frontend.node.is_alone() {
            return Ok(None);
        }
        match self
            .entry
            .canceller
            .token()
            .run_until_cancelled(self.frontend.node.catch_up())
            .await
            .ok_or_else(Error::cancelled)?
        {
            Err(error) if is_optional => Ok(Some(error)),
            outcome => outcome.map(|()| None),
        }
    }

    pub async fn execute(&mut self, statement: &Statement, parameters: Parameters) -> Result<Reply> {
        self.run(statement, None, parameters).await
    }

    async fn run(
        &mut self,
        statement: &Statement,
        cache: Option<&StatementCache>,
        parameters: Parameters,
    ) -> Result<Reply> {
        self.entry.canceller.start(self.settings().statement_timeout());
        self.forget_repeatable();
        self.forget_last_insert();
        if repeat::finds_rows(statement) && self.has_no_effects() {
            return Box::pin(self.run_repeatably(statement, cache, parameters)).await;
        }
        self.run_once(statement, cache, parameters).await
    }

    /// Runs a statement, and again whenever rows that it has waited for have changed.
    async fn run_once(
        &mut self,
        statement: &Statement,
        cache: Option<&StatementCache>,
        parameters: Parameters,
    ) -> Result<Reply> {
        if !matches!(statement, Statement::Query(_)) && !repeat::finds_rows(statement) {
            return self.attempt(statement, cache, parameters).await;
        }
        loop {
            match self.attempt(statement, cache, parameters.clone()).await {
                Err(error) if error.cause == Cause::Outdated => {}
                outcome => return outcome,
            }
        }
    }

    async fn attempt(
        &mut self,
        statement: &Statement,
        cache: Option<&StatementCache>,
        parameters: Parameters,
    ) -> Result<Reply> {
        if self.ending().is_cancelled() {
            return Err(Error::terminated());
        }
        self.limit_truncates_before(statement)?;
        let staleness = self.catch_up(statement).await?;
        if let Statement::Session(command) = statement {
            return Box::pin(self.command(command, parameters)).await;
        }
        self.open_transaction()?;
        self.require(if statement.writes() { Access::Restricted } else { Access::ReadOnly })?;
        if statement.writes() && self.settings().is_on("transaction_read_only") {
            bail!(ReadOnlySqlTransaction, "cannot write in a read-only transaction");
        }
        self.pin_if_repeatable()?;
        let snapshot = stardb_planner::snapshot_for(statement, cache, &mut self.open_transaction()?.storage)?;
        let prepared_under = cache.map(|cache| cache.settings.clone());
        let context = Arc::new(PlanContext { prepared_under, ..self.context(snapshot, parameters, staleness)? });
        self.statement = Some(context.clone());
        let open = self.open_transaction()?;
        open.changes_catalog |= matches!(statement, Statement::Define(_));
        open.writing_statements += usize::from(statement.writes());
        Ok(
            match until_cancelled(
                &context.eval.cancel,
                stardb_planner::execute(statement, cache, &context, &mut open.storage),
            )
            .await?
            {
                StatementOutcome::Done(tag) => Reply::Done(tag),
                StatementOutcome::Rows(rows, tag) => {
                    Reply::Rows(Cursor::new(rows, tag.map_or(Tag::Counted("SELECT"), Tag::Fixed), Some(context)))
                }
                StatementOutcome::CopyIn(copy) => Reply::CopyIn(copy),
                StatementOutcome::CopyOut(rows, encoder) => {
                    Reply::CopyOut(Cursor::new(rows, Tag::Counted("COPY"), Some(context)), encoder)
                }
                StatementOutcome::CreatedQuery(program) => {
                    let prepared = self.frontend.node.engines.prepare(program);
                    self.open_transaction()?.defer(Action::Create(prepared));
                    Reply::Done("CREATE CONTINUOUS QUERY".to_owned())
                }
                StatementOutcome::StartedQuery(program, first) => match statement {
                    Statement::CopyTo { format, .. } if format.encoding == stardb_syntax::Encoding::Parquet => {
                        return Err(Error::unsupported("Parquet of a continuous query, which has no end"));
                    }
                    Statement::CopyTo { format, .. } => {
                        let encoder = CopyOut::new(format, copy_columns(&program.columns), context.eval.locale())?;
                        let rows = pipe::rows(
                            self.frontend.node.clone(),
                            program,
                            &first,
                            &context,
                            self.access()? < Access::ReadWrite,
                        )?;
                        Reply::CopyOut(Cursor::new(rows, Tag::Counted("COPY"), None), encoder)
                    }
                    _ => self.keep_running(program, &first, &context.eval.snapshot)?,
                },
            },
        )
    }

    /// Returns a bare query's first result. Later results arrive on a channel once the transaction commits.
    fn keep_running(&mut self, program: Arc<Program>, first: &QueryResult, snapshot: &Snapshot) -> Result<Reply> {
        check_room(self.channels.len() + self.open_transaction()?.pending_listens(), "channels")?;
        let channel = &program.definition.name;
        let notice = Code::SuccessfulCompletion.error(format_args!("further results arrive on channel \"{channel}\""));
        self.notices.push(notice.hint(format_args!("UNLISTEN {channel} ends the query.")));
        let planned = PlannedAccess::new(&program.definition, snapshot);
        self.open_transaction()?.defer(Action::StartBare(program, planned));
        Ok(Reply::Rows(Cursor::new(
            Rows::ready(first.columns.to_vec(), first.batches.clone()),
            Tag::Counted("SELECT"),
            None,
        )))
    }

    pub async fn copy_data(&mut self, copy: &mut CopyIn, data: &[u8]) -> Result<()> {
        until_cancelled(&self.entry.canceller.token(), copy.push(data, &mut self.open_transaction()?.storage)).await
    }

    /// Ends a COPY FROM, and returns its tag.
    pub async fn copy_done(&mut self, copy: CopyIn) -> Result<String> {
        let rows =
            until_cancelled(&self.entry.canceller.token(), copy.finish(&mut self.open_transaction()?.storage)).await?;
        Ok(format!("COPY {rows}"))
    }

    /// Does what the statement's functions asked for while its rows were computed.
    pub async fn finish_statement(&mut self) -> Result<()> {
        for effect in self.statement.take().map(|context| context.eval.client.take_effects()).unwrap_or_default() {
            match effect {
                Effect::Notice(notice) => self.notices.push(notice),
                Effect::Notify { channel, payload } => self.notify(channel, payload)?,
                Effect::Set { name, value, local } => self.set(&name, Some(&value), local)?,
                Effect::Define(definition) => {
                    Box::pin(self.attempt(&Statement::Define(*definition), None, Parameters::default())).await?;
                    self.statement = None;
                }
                Effect::SetClock(time) => {
                    self.require(Access::ReadWrite)?;
                    self.frontend.node.set_clock(time, self.entry.canceller.token()).await?;
                }
            }
        }
        self.reading.clear();
        self.entry.canceller.stop();
        Ok(())
    }

    fn listen(&mut self, channel: String) {
        self.frontend.clients.channels.listen(&channel, self.process_id(), &self.mailbox);
        self.channels.insert(channel);
    }

    /// Leaves some channels, which ends the session's bare queries on them.
    fn unlisten(&mut self, leaving: &HashSet<String>) {
        for name in leaving.iter().filter(|name| self.channels.remove(*name)) {
            self.queries.remove(name);
            self.frontend.clients.channels.unlisten(name, self.identity.process_id);
        }
        if !leaving.is_empty() {
            self.mailbox.forget(|channel| leaving.contains(channel));
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.entry.canceller.cancel();
        self.unlisten(&self.channels.clone());
        self.end_work();
        self.frontend.sessions.remove(self.process_id());
    }
}

fn check_room(held: usize, what: &str) -> Result<()> {
    if held >= MAX_OBJECTS {
        bail!(ProgramLimitExceeded, "a session may have at most {MAX_OBJECTS} {what}");
    }
    Ok(())
}
