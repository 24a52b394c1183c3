//! The client that a statement runs for, and what the statement asks of its session.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use stardb_storage::{Micros, ObjectId, RowId};
use stardb_syntax::Definition;
use stardb_types::{Cause, Code, Error, Result, bail};
use tokio::sync::mpsc;

use crate::{Identity, Sessions};

const MAX_EFFECTS: usize = 1_000_000;

/// Something that a statement asks of its session, to be done once it has run.
#[derive(Debug, Clone)]
pub enum Effect {
    Notice(Error),
    Notify { channel: String, payload: String },
    SetClock(Micros),
    Set { name: String, value: String, local: bool },
    Define(Box<Definition>),
}

/// The error after which a session runs a statement again, because rows that it has waited for may have changed.
pub fn outdated() -> Error {
    Code::SerializationFailure.error("could not serialize access due to concurrent update").caused_by(Cause::Outdated)
}

/// The client that a statement runs for. The default is no client, as for a continuous query or a stored expression.
#[derive(Default)]
pub struct Client {
    pub identity: Arc<Identity>,
    sessions: Option<Arc<dyn Sessions>>,
    /// Takes the notices that cannot wait for the statement's end.
    progress: Option<mpsc::Sender<Error>>,
    effects: Mutex<Vec<Effect>>,
    /// The rows that FOR UPDATE has locked, each with its table.
    pub locked_rows: Mutex<Vec<(ObjectId, RowId)>>,
}

impl Client {
    pub fn new(identity: Arc<Identity>, sessions: Arc<dyn Sessions>, progress: Option<mpsc::Sender<Error>>) -> Self {
        Self { identity, sessions: Some(sessions), progress, ..Self::default() }
    }

    /// One that has a user's rights, but no session.
    pub fn acting_for(identity: Arc<Identity>) -> Self {
        Self { identity, ..Self::default() }
    }

    /// The same client, for more work of the same statement.
    pub fn fork(&self) -> Self {
        Self { identity: self.identity.clone(), sessions: self.sessions.clone(), ..Self::default() }
    }

    pub fn sessions(&self) -> Result<&dyn Sessions> {
        self.sessions.as_deref().ok_or_else(|| Error::unsupported("a stored expression or query about sessions"))
    }

    pub fn request(&self, effect: Effect) -> Result<()> {
        let mut effects = self.effects.lock();
        if effects.len() >= MAX_EFFECTS {
            bail!(ProgramLimitExceeded, "a statement may send at most {MAX_EFFECTS} notifications");
        }
        effects.push(effect);
        Ok(())
    }

    pub fn notice(&self, message: impl fmt::Display) -> Result<()> {
        self.request(Effect::Notice(Code::SuccessfulCompletion.error(message)))
    }

    /// Sends the client a progress notice at once. The notice is dropped if the client is behind with earlier ones.
    pub fn report_progress(&self, message: impl fmt::Display) {
        if let Some(progress) = &self.progress {
            _ = progress.try_send(Code::SuccessfulCompletion.error(message));
        }
    }

    pub fn take_effects(&self) -> Vec<Effect> {
        std::mem::take(&mut self.effects.lock())
    }
}
