//! A session's transaction: implicit or begun, perhaps failed, with savepoints, and with what must
//! happen only if it commits.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stardb_cluster::Notification;
use stardb_continuous::{Audience, MAX_PAYLOAD_BYTES, PreparedProgram, Program};
use stardb_functions::{blocking, cancellable, until_cancelled};
use stardb_query::PlanContext;
use stardb_storage::{Change, Micros, Savepoint, TemporaryTables, Transaction, interrupt};
use stardb_syntax::{Command, Statement};
use stardb_types::{Cause, Code, Error, Result, Settings, bail};

use super::access::PlannedAccess;
use super::portal::Prepared;
use super::repeat::Repeatable;
use super::{Session, check_room};
use crate::registry::TransactionLocks;
use crate::{Access, Frontend};

const MAX_NOTIFY_BYTES: usize = 64 << 20;
/// How long a change to the catalog waits for continuous queries that are busy, unless it creates one.
const CATCH_UP_TIME: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Idle,
    InTransaction,
    Failed,
}

/// Something that waits for the commit.
pub(super) enum Action {
    Listen(String),
    Unlisten(Option<String>),
    Notify(Notification),
    /// Keeps the plan of a new continuous query at hand until that has started.
    Create(PreparedProgram),
    /// Starts a bare query, and listens to it.
    StartBare(Arc<Program>, PlannedAccess),
}

struct NamedSavepoint {
    name: String,
    storage: Savepoint,
    settings: [Arc<Settings>; 2],
    actions: usize,
    made_portals: u64,
}

pub(super) struct OpenTransaction {
    pub storage: Transaction,
    pub started: Micros,
    /// Whether no statement has run in it yet.
    pub is_new: bool,
    pub changes_catalog: bool,
    pub writing_statements: usize,
    /// Its only change, for as long as that may be run again.
    pub repeatable: Option<Box<Repeatable>>,
    /// Its last statement and the context of that, if it is a prepared INSERT.
    pub last_insert: Option<(Arc<Prepared>, Arc<PlanContext>)>,
    is_explicit: bool,
    has_failed: bool,
    /// The settings in force, and those that a commit would leave: the same but for SET LOCAL.
    settings: [Arc<Settings>; 2],
    actions: Vec<Action>,
    deferred: usize,
    notified_bytes: usize,
    savepoints: Vec<NamedSavepoint>,
    /// In REPEATABLE READ, the time of its snapshot, from which retention and `ago` count too.
    pub pinned_time: Option<Micros>,
    has_read: bool,
    locks: Option<TransactionLocks>,
}

impl OpenTransaction {
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings[0]
    }

    pub fn set(&mut self, local: bool, change: impl Fn(&mut Settings) -> Result<()>) -> Result<()> {
        self.settings[..if local { 1 } else { 2 }].iter_mut().try_for_each(|settings| change(Arc::make_mut(settings)))
    }

    pub fn defer(&mut self, action: Action) {
        self.deferred += usize::from(matches!(action, Action::Listen(_) | Action::StartBare(..)));
        self.actions.push(action);
    }

    /// How many channels the transaction has asked to listen to.
    pub fn pending_listens(&self) -> usize {
        self.deferred
    }

    fn find(&self, name: &str) -> Result<usize> {
        match self.savepoints.iter().rposition(|savepoint| savepoint.name == name) {
            Some(position) => Ok(position),
            None => bail!(InvalidSavepointSpecification, "savepoint \"{name}\" does not exist"),
        }
    }
}

impl Session {
    pub fn status(&self) -> Status {
        match &self.transaction {
            Some(open) if open.has_failed => Status::Failed,
            Some(open) if open.is_explicit => Status::InTransaction,
            _ => Status::Idle,
        }
    }

    /// Whether no transaction is open, not even an implicit one.
    pub fn is_between_transactions(&self) -> bool {
        self.transaction.is_none()
    }

    /// The transaction, started now if there is none.
    pub(super) fn open_transaction(&mut self) -> Result<&mut OpenTransaction> {
        let open = self.transaction.get_or_insert_with(|| OpenTransaction {
            storage: self.frontend.node.database.begin().with_temporary(self.temporary.clone()),
            started: self.frontend.node.now(),
            is_new: true,
            changes_catalog: false,
            writing_statements: 0,
            repeatable: None,
            last_insert: None,
            is_explicit: false,
            has_failed: false,
            settings: [self.settings.clone(), self.settings.clone()],
            actions: Vec::new(),
            deferred: 0,
            notified_bytes: 0,
            savepoints: Vec::new(),
            pinned_time: None,
            has_read: false,
            locks: Some(TransactionLocks(self.frontend.sessions.clone(), self.identity.process_id)),
        });
        if open.has_failed {
            bail!(
                InFailedSqlTransaction,
                "current transaction is aborted, commands ignored until end of transaction block"
            );
        }
        if open.is_new && self.settings.is_on("default_transaction_read_only") {
            open.set(true, |settings| settings.set("transaction_read_only", "on"))?;
            open.is_new = false;
        }
        Ok(open)
    }

    /// Before a statement that reads or writes.
    pub(super) fn pin_if_repeatable(&mut self) -> Result<()> {
        let node = self.frontend.node.clone();
        let open = self.open_transaction()?;
        open.has_read = true;
        if open.pinned_time.is_none() && open.settings().is_repeatable_read() {
            open.storage.pin();
            open.pinned_time = Some(node.now());
        }
        Ok(())
    }

    /// Refuses to change the isolation of a transaction that has read already.
    pub(super) fn check_isolation(&mut self) -> Result<()> {
        let open = self.open_transaction()?;
        if open.has_read && open.settings().is_repeatable_read() != open.pinned_time.is_some() {
            bail!(ActiveSqlTransaction, "SET TRANSACTION ISOLATION LEVEL must be called before any query");
        }
        Ok(())
    }

    /// Before another statement, limits the transaction's TRUNCATEs to the rows that it has seen. If that fails for a
    /// COMMIT, the transaction has ended.
    pub(super) fn limit_truncates_before(&mut self, next: &Statement) -> Result<()> {
        let is_undone = matches!(next, Statement::Session(Command::Rollback | Command::RollbackTo(_)));
        let Some(open) = self.transaction.as_mut().filter(|open| !open.has_failed && !is_undone) else { return Ok(()) };
        let outcome = open.storage.limit_truncates_to_seen_rows();
        if outcome.is_err() && matches!(next, Statement::Session(Command::Commit)) {
            self.roll_back();
        }
        Ok(outcome?)
    }

    /// Takes note of an error, and returns it as the client should see it.
    pub fn fail(&mut self, error: Error) -> Error {
        self.statement = None;
        self.reading.drain(..).for_each(|cursor| cursor.fail());
        self.frontend.sessions.errors.get_or_create(&[("sqlstate", error.code.sqlstate())]).inc();
        match &mut self.transaction {
            Some(open) if open.is_explicit => {
                open.has_failed = true;
                open.last_insert = None;
                // Without a savepoint it cannot go on, so those who wait for its locks need not wait for its ROLLBACK.
                open.locks.take_if(|_| open.savepoints.is_empty());
            }
            _ => self.roll_back(),
        }
        match (self.entry.canceller.stop(), self.access()) {
            _ if error.cause != Cause::Cancelled => error,
            (_, Err(dropped)) => dropped,
            (true, _) => {
                Code::QueryCanceled.error("canceling statement due to statement timeout").caused_by(Cause::Cancelled)
            }
            (false, _) => error,
        }
    }

    /// Whether a transaction that is open is an implicit one, in which nothing has been written, set or deferred.
    pub(super) fn has_no_effects(&self) -> bool {
        self.transaction.as_ref().is_none_or(|open| {
            let has_settings = open.settings.iter().any(|own| !Arc::ptr_eq(own, &self.settings));
            !open.is_explicit && !open.storage.has_writes() && open.actions.is_empty() && !has_settings
        })
    }

    pub(super) fn discard_writes(&mut self) {
        if let Some(open) = &mut self.transaction {
            open.storage = self.frontend.node.database.begin().with_temporary(self.temporary.clone());
            open.writing_statements = 0;
            open.pinned_time = None;
            open.actions.clear();
        }
    }

    pub(super) fn forget_last_insert(&mut self) {
        if let Some(open) = &mut self.transaction {
            open.last_insert = None;
        }
    }

    pub(super) fn forget_repeatable(&mut self) {
        if let Some(open) = &mut self.transaction {
            open.repeatable = None;
        }
    }

    /// Whether the commit of the implicit transaction may yet change the count of its one writing statement.
    pub fn may_revise_count(&self) -> bool {
        let open = self.transaction.as_ref().filter(|open| !open.is_explicit && open.writing_statements == 1);
        open.is_some_and(|open| open.storage.may_be_overtaken() || open.repeatable.is_some())
    }

    /// The tag of the last statement as its commit has left it. Before the commit, this makes the tag final.
    pub fn revised_tag(&mut self, tag: String) -> String {
        self.forget_repeatable();
        let tag = self.repeated_tag.take().unwrap_or(tag);
        let passed_over = std::mem::take(&mut self.passed_over);
        match tag.rsplit_once(' ').filter(|_| passed_over > 0).map(|(verb, count)| (verb, count.parse::<usize>())) {
            Some((verb @ ("INSERT 0" | "COPY"), Ok(count))) => format!("{verb} {}", count.saturating_sub(passed_over)),
            _ => tag,
        }
    }

    /// Commits the implicit transaction, if there is one.
    pub async fn sync(&mut self) -> Result<()> {
        self.reading.clear();
        self.passed_over = 0;
        self.repeated_tag = None;
        self.entry.canceller.stop();
        if self.status() == Status::Idle {
            let repeatable = self.transaction.as_mut().and_then(|open| open.repeatable.take());
            match (self.commit().await, repeatable) {
                (Err(error), Some(repeatable)) if error.cause == Cause::Conflict => {
                    self.repeated_tag = Some(Box::pin(self.repeat(&repeatable)).await?);
                }
                (outcome, _) => outcome?,
            }
            // A commit that had to wait has resumed the last statement's timer.
            self.entry.canceller.stop();
        }
        Ok(())
    }

    pub(super) fn begin(&mut self, modes: &[(String, String)]) -> Result<()> {
        if self.status() == Status::InTransaction {
            self.notices.push(Code::ActiveSqlTransaction.error("there is already a transaction in progress"));
        }
        let open = self.open_transaction()?;
        modes.iter().try_for_each(|(name, value)| open.set(true, |settings| settings.set(name, value)))?;
        open.is_explicit = true;
        open.is_new = false;
        Ok(())
    }

    /// COMMIT or ROLLBACK. Returns the tag, which says which of them happened.
    pub(super) async fn end(&mut self, commit: bool) -> Result<&'static str> {
        if self.status() == Status::Idle {
            self.notices.push(Code::NoActiveSqlTransaction.error("there is no transaction in progress"));
        }
        if commit && self.status() != Status::Failed {
            self.commit().await?;
            return Ok("COMMIT");
        }
        self.roll_back();
        Ok("ROLLBACK")
    }

    fn roll_back(&mut self) {
        self.transaction = None;
        self.close_portals(false);
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        let Some(mut open) = self.transaction.take() else {
            self.close_portals(true);
            return Ok(());
        };
        // New LISTENs take effect before the commit, so that they get the transaction's own notifications and the first
        // message of a query that it creates.
        let mut added = Vec::new();
        let mut notifications = Vec::new();
        let mut seen = HashSet::new();
        for action in &open.actions {
            match action {
                Action::Listen(channel) if !self.channels.contains(channel) => added.push(channel.clone()),
                Action::Unlisten(channel) => {
                    added.retain(|added| channel.as_ref().is_some_and(|channel| channel != added))
                }
                Action::Notify(notification) if seen.insert(notification) => notifications.push(notification.clone()),
                _ => {}
            }
        }
        added.iter().for_each(|channel| self.listen(channel.clone()));
        let has_replay = |change: &Change| matches!(change, Change::CreateQuery(query) if query.since().is_some() || query.target().is_some());
        let has_replay = open.storage.changes().any(has_replay);
        let has_drop = open.storage.changes().any(|change| matches!(change, Change::Drop { .. }));
        open.storage.unpin();
        let with_memory = |tables: TemporaryTables| Ok((self.memory().reserve(tables.bytes())?, tables));
        let temporary =
            open.storage.take_temporary().map_err(Error::from).and_then(|tables| tables.map(with_memory).transpose());
        let has_effects = open.storage.has_writes() || !notifications.is_empty();
        let prepared = match &temporary {
            Ok(_) => self.prepare_commit(&open, &added).await,
            Err(error) => Err(error.clone()),
        };
        let committed = match prepared {
            Ok(()) => {
                let Frontend { node, commit_gate, .. } = &*self.frontend;
                let canceller = &self.entry.canceller;
                Box::pin(commit_gate.commit(node, open.storage, notifications, &self.settings, || canceller.resume()))
                    .await
            }
            Err(error) => Err(error),
        };
        if committed.is_err() {
            self.unlisten(&added.into_iter().collect());
        }
        self.close_portals(committed.is_ok());
        self.passed_over = committed? * usize::from(open.writing_statements == 1);
        [_, self.settings] = open.settings;
        if let Some((memory, tables)) = temporary? {
            self.temporary = tables;
            self.temporary_memory = Some(memory);
        }

        let mut created = Vec::new();
        let mut left = HashSet::new();
        let mut outcome = Ok(());
        for action in open.actions {
            match action {
                Action::Listen(channel) => _ = left.remove(&channel),
                Action::Unlisten(Some(channel)) => _ = left.insert(channel),
                Action::Unlisten(None) => left.extend(self.channels.iter().cloned()),
                Action::Notify(_) => {}
                Action::Create(prepared) => created.push(prepared),
                Action::StartBare(program, planned) => outcome = outcome.and(self.start_bare(program, planned)),
            }
        }
        self.unlisten(&left);
        if open.changes_catalog {
            self.wait_for_queries(!created.is_empty());
            // In a cluster, a query with the name of a dropped one may run on another node, and goes on from its record.
            if has_replay || has_drop && !self.frontend.node.is_alone() {
                let cancel = self.entry.canceller.resume();
                let patience = if has_replay { Duration::MAX } else { CATCH_UP_TIME };
                _ = tokio::time::timeout(patience, Box::pin(self.frontend.node.finish_refreshes(&cancel))).await;
                if has_replay && cancel.is_cancelled() {
                    self.notices
                        .push(Code::QueryCanceled.error(
                            "the query has been created, and goes on through the stored rows in the background",
                        ));
                }
            }
        }
        match outcome {
            // An error would say that nothing was committed.
            Err(error) if has_effects => {
                self.notices
                    .push(error.detail("The transaction has been committed, and a continuous query not started."));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// What comes before a commit, and may fail or be cancelled with nothing done.
    async fn prepare_commit(&self, open: &OpenTransaction, channels: &[String]) -> Result<()> {
        if open.storage.has_writes() {
            self.require(if open.writing_statements > 0 { Access::Restricted } else { Access::ReadOnly })?;
            let written: Vec<_> = open.storage.written().collect();
            if !self.frontend.node.has_room(&written) {
                Box::pin(self.frontend.node.wait_for_room(&written, &self.entry.canceller.resume())).await?;
            }
        }
        if channels.is_empty() {
            return Ok(());
        }
        until_cancelled(&self.entry.canceller.resume(), self.frontend.node.register_channels(channels.to_vec())).await
    }

    fn start_bare(&mut self, program: Arc<Program>, planned: PlannedAccess) -> Result<()> {
        let channel = program.definition.name.clone();
        let is_expendable = self.access()? < Access::ReadWrite;
        self.listen(channel.clone());
        let start = || self.frontend.node.bare_runner()?.start_bare(program, Audience::Session, is_expendable);
        match cancellable(&self.entry.canceller.resume(), start).flatten() {
            Ok(bare_query) => _ = self.queries.insert(channel, (bare_query, planned)),
            Err(error) => {
                self.unlisten(&[channel].into());
                return Err(error);
            }
        }
        Ok(())
    }

    /// Lets the continuous queries follow a change to the catalog. The change has been committed, so a cancel only ends
    /// the wait.
    fn wait_for_queries(&self, has_created_any: bool) {
        let cancel = self.entry.canceller.resume();
        let start = Instant::now();
        let watcher = |_| match cancel.is_cancelled() || !has_created_any && start.elapsed() > CATCH_UP_TIME {
            true => Err(stardb_storage::Error::Cancelled),
            false => Ok(()),
        };
        _ = interrupt::watch(&watcher, || self.frontend.node.engines.catch_up());
    }

    pub(super) fn notify(&mut self, channel: String, payload: String) -> Result<()> {
        self.require(Access::ReadWrite)?;
        if channel.is_empty() || channel.len() > 63 {
            bail!(InvalidParameterValue, "a channel's name must have 1 to 63 bytes");
        }
        if payload.len() >= MAX_PAYLOAD_BYTES {
            bail!(InvalidParameterValue, "payload string too long");
        }
        let process_id = self.process_id();
        let open = self.open_transaction()?;
        open.notified_bytes += channel.len() + payload.len() + size_of::<Action>();
        if open.notified_bytes > MAX_NOTIFY_BYTES {
            bail!(
                ProgramLimitExceeded,
                "a transaction may send at most {} MB of notifications",
                MAX_NOTIFY_BYTES >> 20
            );
        }
        open.defer(Action::Notify(Notification { process_id, channel, payload }));
        Ok(())
    }

    /// The transaction that BEGIN started, even if it has failed.
    pub(super) fn explicit_transaction(&mut self, command: &str) -> Result<&mut OpenTransaction> {
        match self.transaction.as_mut().filter(|open| open.is_explicit) {
            Some(open) => Ok(open),
            None => bail!(NoActiveSqlTransaction, "{command} can only be used in transaction blocks"),
        }
    }

    pub(super) fn savepoint(&mut self, name: &str) -> Result<()> {
        self.open_transaction()?;
        let made_portals = self.made_portals;
        let open = self.explicit_transaction("SAVEPOINT")?;
        check_room(open.savepoints.len(), "savepoints")?;
        let storage = blocking(open.storage.is_large(), || open.storage.savepoint())?;
        open.savepoints.push(NamedSavepoint {
            name: name.to_owned(),
            storage,
            settings: open.settings.clone(),
            actions: open.actions.len(),
            made_portals,
        });
        Ok(())
    }

    pub(super) fn release(&mut self, name: &str) -> Result<()> {
        self.open_transaction()?;
        let open = self.explicit_transaction("RELEASE SAVEPOINT")?;
        open.savepoints.truncate(open.find(name)?);
        Ok(())
    }

    pub(super) fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let open = self.explicit_transaction("ROLLBACK TO SAVEPOINT")?;
        let position = open.find(name)?;
        open.savepoints.truncate(position + 1);
        let savepoint = &open.savepoints[position];
        open.storage.roll_back_to(&savepoint.storage);
        open.actions.truncate(savepoint.actions);
        open.settings = savepoint.settings.clone();
        open.has_failed = false;
        let made_portals = savepoint.made_portals;
        self.close_cursors_from(made_portals);
        Ok(())
    }
}
