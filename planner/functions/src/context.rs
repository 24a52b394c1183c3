//! The [`EvalContext`], in which expressions are evaluated.

use std::fmt;
use std::sync::Arc;

use stardb_storage::{Micros, Snapshot};
use stardb_types::value::Locale;
use stardb_types::{Error, Result, Settings};
use tokio_util::sync::CancellationToken;

use crate::locks::{LockKey, LockMode};
use crate::{Client, QueryMemory, Rights};

/// All that a function may depend on besides its arguments. It stays the same during a statement.
pub struct EvalContext {
    pub snapshot: Arc<Snapshot>,
    pub settings: Arc<Settings>,
    /// What `now()` gives: the start of the transaction.
    pub transaction_time: Micros,
    /// What `ago` and retention count from.
    pub statement_time: Micros,
    pub memory: Arc<QueryMemory>,
    pub cancel: CancellationToken,
    pub client: Client,
}

impl fmt::Debug for EvalContext {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "EvalContext(commit {})", self.snapshot.commit.0)
    }
}

impl EvalContext {
    /// A context at one instant, outside any session.
    pub fn new(memory: Arc<QueryMemory>, snapshot: Arc<Snapshot>, settings: Arc<Settings>, instant: Micros) -> Self {
        Self {
            snapshot,
            settings,
            transaction_time: instant,
            statement_time: instant,
            memory,
            cancel: CancellationToken::new(),
            client: Client::default(),
        }
    }

    pub fn locale(&self) -> Locale {
        self.settings.locale(self.transaction_time)
    }

    pub fn rights(&self) -> Rights<'_> {
        Rights::new(&self.snapshot, self.client.identity.limited_user())
    }

    /// Waits for a lock, and takes it.
    pub fn lock(&self, key: LockKey, mode: LockMode) -> Result<()> {
        self.client.sessions()?.locks().lock(self.client.identity.process_id, key, mode, &self.settings, &self.cancel)
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    /// A copy without the client, for a call on a thread that may outlive the statement.
    pub(crate) fn for_another_thread(&self) -> Self {
        let copy = Self::new(self.memory.clone(), self.snapshot.clone(), self.settings.clone(), self.statement_time);
        Self { transaction_time: self.transaction_time, ..copy }
    }
}
