//! Runs the statements that are about the session or the server, not about data.

use stardb_functions::{Sessions, cancellable};
use stardb_query::Parameters;
use stardb_storage::{Change, Type};
use stardb_syntax::{Command, Statement};
use stardb_types::{Code, Error, OutputColumn, Result, Rows, Settings, bail};

use super::transaction::Action;
use super::{Cursor, Reply, Session, Status, Tag, check_room};
use crate::{Access, users};

pub(super) fn show_columns(name: Option<&str>) -> Vec<OutputColumn> {
    let names = name.map_or(vec!["name", "setting"], |name| vec![Settings::proper_name(name)]);
    names.into_iter().map(|name| OutputColumn::new(name, Type::Text)).collect()
}

impl Session {
    pub(super) async fn command(&mut self, command: &Command, parameters: Parameters) -> Result<Reply> {
        if !matches!(command, Command::Commit | Command::Rollback | Command::RollbackTo(_)) {
            self.open_transaction()?;
        }
        // An administrator can leave a role whose user has been dropped.
        let is_way_out = self.identity.is_administrator && matches!(command, Command::Set { .. } | Command::Reset(_));
        if !is_way_out && !matches!(command, Command::Commit | Command::Rollback) {
            self.access()?;
        }
        let tag = match command {
            Command::Begin { tag, modes } => self.begin(modes).map(|()| *tag)?,
            Command::Commit => self.end(true).await?,
            Command::Rollback => self.end(false).await?,
            Command::Savepoint(name) => self.savepoint(name).map(|()| "SAVEPOINT")?,
            Command::Release(name) => self.release(name).map(|()| "RELEASE")?,
            Command::RollbackTo(name) => self.roll_back_to(name).map(|()| "ROLLBACK")?,
            Command::Set { values, local } => {
                values.iter().try_for_each(|(name, value)| self.set(name, value.as_deref(), *local)).map(|()| "SET")?
            }
            Command::Reset(Some(name)) => self.set(name, None, false).map(|()| "RESET")?,
            Command::Reset(None) => self.reset_all().map(|()| "RESET")?,
            Command::Show(name) => return self.show(name.as_deref()),
            Command::Listen(channel) => {
                self.check_may_listen(channel)?;
                check_room(self.channels.len() + self.open_transaction()?.pending_listens(), "channels")?;
                cancellable(&self.entry.canceller.token(), || self.frontend.node.engines.wait_until_started())?;
                self.open_transaction()?.defer(Action::Listen(channel.clone()));
                "LISTEN"
            }
            Command::Unlisten(channel) => self
                .open_transaction()
                .map(|open| open.defer(Action::Unlisten(channel.clone())))
                .map(|()| "UNLISTEN")?,
            Command::Notify { channel, payload } => self.notify(channel.clone(), payload.clone()).map(|()| "NOTIFY")?,
            Command::Declare { query, .. } if query.is_continuous() => {
                bail!(FeatureNotSupported, "a cursor for a continuous query is not supported")
            }
            Command::Declare { name, query, binary, hold } => {
                self.declare(name, Statement::Query(query.clone()), parameters, *binary, *hold).await?;
                "DECLARE CURSOR"
            }
            Command::Fetch { name, count, discard } => {
                let cursor = self.fetch(name, count.unwrap_or(usize::MAX)).await?;
                let mut moved = 0;
                if !discard {
                    return Ok(Reply::Rows(cursor));
                }
                while let Some(batch) = cursor.next(usize::MAX).await? {
                    moved += batch.num_rows();
                }
                return Ok(Reply::Done(format!("MOVE {moved}")));
            }
            Command::Close(Some(name)) if self.close_portal(name) => "CLOSE CURSOR",
            Command::Close(Some(name)) => bail!(InvalidCursorName, "cursor \"{name}\" does not exist"),
            Command::Close(None) => {
                self.portals.clear();
                "CLOSE CURSOR ALL"
            }
            Command::Prepare { name, types, statement, text } => {
                self.prepare(name, text, Some(Statement::clone(statement)), types.iter().cloned().map(Some).collect())
                    .await?;
                "PREPARE"
            }
            Command::Execute { name, arguments } => return self.execute_prepared(name, arguments).await,
            Command::Deallocate(Some(name)) if self.close_prepared(name) => "DEALLOCATE",
            Command::Deallocate(Some(name)) => {
                bail!(InvalidSqlStatementName, "prepared statement \"{name}\" does not exist")
            }
            Command::Deallocate(None) => {
                self.prepared.clear();
                "DEALLOCATE ALL"
            }
            Command::Discard { all: false, temporary: false } => "DISCARD",
            Command::Discard { all: false, temporary: true } => self.drop_temporary().map(|()| "DISCARD TEMP")?,
            Command::Discard { all: true, .. } => self.discard_all().map(|()| "DISCARD ALL")?,
            Command::Checkpoint => {
                self.require(Access::ReadWrite)?;
                self.entry
                    .canceller
                    .token()
                    .run_until_cancelled(self.frontend.node.checkpoint())
                    .await
                    .ok_or_else(Error::cancelled)??;
                "CHECKPOINT"
            }
            Command::Vacuum(names) => self.vacuum(names).await.map(|()| "VACUUM")?,
            Command::Backup => {
                self.require(Access::Administrator)?;
                let rows =
                    Box::pin(stardb_cluster::backup_rows(&self.frontend.node, self.entry.canceller.token())).await?;
                return Ok(Reply::Rows(Cursor::new(rows, Tag::Fixed("BACKUP".to_owned()), None)));
            }
            Command::AddNode(address) => {
                self.check_cluster_command()?;
                let node = self.frontend.node.clone();
                let cancel = self.entry.canceller.token();
                cancel.run_until_cancelled(node.add_node(address.clone())).await.ok_or_else(Error::cancelled)??;
                "ALTER CLUSTER"
            }
            Command::DropNode(id) => {
                self.check_cluster_command()?;
                let node = self.frontend.node.clone();
                let cancel = self.entry.canceller.token();
                cancel.run_until_cancelled(node.drop_node(*id)).await.ok_or_else(Error::cancelled)??;
                "ALTER CLUSTER"
            }
            Command::PutUser { name, create, password, read_only, is_restricted } => {
                let changes_rights = read_only.or(*is_restricted).is_some();
                let is_own_password = *name == self.identity.user && !create && !changes_rights;
                self.require(if is_own_password { Access::ReadOnly } else { Access::Administrator })?;
                let before = self.open_transaction()?.storage.catalog()?;
                let change = users::put(&before, name, *create, password.as_deref(), *read_only, *is_restricted)?;
                let context = self.context(before, Parameters::default(), None)?;
                let storage = &mut self.open_transaction()?.storage;
                storage.change(change)?;
                if changes_rights && !create {
                    stardb_planner::renew_queries_of(name, &context, storage)?;
                }
                if *create { "CREATE ROLE" } else { "ALTER ROLE" }
            }
            Command::DropUser { names, if_exists } => {
                names.iter().try_for_each(|name| self.drop_user(name, *if_exists)).map(|()| "DROP ROLE")?
            }
            Command::Connector { direction, names, is_lenient, action } => {
                return Box::pin(self.change_connectors(*direction, names, *is_lenient, action)).await.map(Reply::Done);
            }
        };
        Ok(Reply::Done(tag.to_owned()))
    }

    pub(super) fn set(&mut self, name: &str, value: Option<&str>, local: bool) -> Result<()> {
        let initial = self.initial.clone();
        self.open_transaction()?.set(local || name.starts_with("transaction_"), |settings| match value {
            Some(value) => settings.set(name, value),
            None => settings.reset(name, &initial),
        })?;
        match name {
            "role" => self.check_role(self.settings()),
            "transaction_isolation" => self.check_isolation(),
            _ => Ok(()),
        }
    }

    fn reset_all(&mut self) -> Result<()> {
        let initial = self.initial.clone();
        self.open_transaction()?.set(false, |settings| {
            settings.clone_from(&initial);
            Ok(())
        })
    }

    fn show(&self, name: Option<&str>) -> Result<Reply> {
        let rows = match name {
            Some(name) => vec![vec![self.settings().get(name)?.into()]],
            None => self.settings().all().map(|(name, value, _)| vec![name.into(), value.into()]).collect(),
        };
        Ok(Reply::Rows(Cursor::new(Rows::of_values(show_columns(name), &rows)?, Tag::Fixed("SHOW".to_owned()), None)))
    }

    async fn vacuum(&self, names: &[String]) -> Result<()> {
        if self.status() != Status::Idle || self.transaction.as_ref().is_some_and(|open| open.storage.has_writes()) {
            let error = Code::ActiveSqlTransaction.error("VACUUM cannot run inside a transaction block");
            return Err(error.hint("Send it on its own, once the deletions have been committed."));
        }
        self.require(Access::ReadWrite)?;
        let node = &self.frontend.node;
        let snapshot = node.database.snapshot();
        if let Some(name) = names.iter().find(|name| snapshot.relation(name).is_none()) {
            bail!(UndefinedTable, "relation \"{name}\" does not exist");
        }
        let streams = snapshot.streams().map(|stream| &stream.definition);
        let streams =
            streams.filter(|stream| names.is_empty() || names.contains(&stream.name)).map(|stream| stream.id).collect();
        drop(snapshot);
        self.entry.canceller.token().run_until_cancelled(node.vacuum(streams)).await.ok_or_else(Error::cancelled)?
    }

    fn check_cluster_command(&self) -> Result<()> {
        if self.status() != Status::Idle {
            bail!(ActiveSqlTransaction, "ALTER CLUSTER cannot run inside a transaction block");
        }
        self.require(Access::Administrator)
    }

    fn discard_all(&mut self) -> Result<()> {
        if self.status() != Status::Idle {
            bail!(ActiveSqlTransaction, "DISCARD ALL cannot run inside a transaction block");
        }
        self.portals.clear();
        self.prepared.clear();
        self.open_transaction()?.defer(Action::Unlisten(None));
        self.frontend.sessions.locks().release(self.process_id(), |_| true);
        self.drop_temporary()?;
        self.reset_all()
    }

    fn drop_temporary(&mut self) -> Result<()> {
        let storage = &mut self.open_transaction()?.storage;
        for table in storage.catalog()?.stored_relations().filter(|relation| relation.is_temporary()) {
            storage.change(Change::Drop { name: table.name().to_owned(), id: table.id() })?;
        }
        Ok(())
    }

    fn drop_user(&mut self, name: &str, if_exists: bool) -> Result<()> {
        self.require(Access::Administrator)?;
        let storage = &mut self.open_transaction()?.storage;
        match storage.catalog()?.users().contains_key(name) {
            true => storage.change(Change::DropUser { name: name.to_owned() })?,
            false if if_exists => self
                .notices
                .push(Code::SuccessfulCompletion.error(format_args!("user \"{name}\" does not exist, skipping"))),
            false => bail!(UndefinedObject, "user \"{name}\" does not exist"),
        }
        Ok(())
    }
}
