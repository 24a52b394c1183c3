//! Everything that one run of a statement depends on, and what it leaves for its caller to do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use stardb_storage::{CommitNumber, Micros, Read, Relation, Snapshot, Type};
use tokio_util::sync::CancellationToken;

use crate::continuous::{NoQueries, Results};
use crate::value::{Locale, Value};
use crate::{Code, Error, Result, Runtime, Sessions, Settings, bail};

const MAX_PARAMETERS: usize = u16::MAX as usize;
const MAX_EFFECTS: usize = 1_000_000;

/// Who runs a statement.
#[derive(Debug, Clone, Default)]
pub struct Identity {
    pub user: String,
    pub database: String,
    pub process_id: i32,
    /// A user that CREATE USER did not make is one.
    pub is_administrator: bool,
}

/// Something that a statement asks of its session, to be done once it has run.
#[derive(Debug, Clone)]
pub enum Effect {
    Notice(Error),
    Notify { channel: String, payload: String },
    SetClock(Micros),
    Set { name: String, value: String, local: bool },
}

/// The values of `$1`, `$2` and so on or, while a statement is described, what is known of their
/// types.
#[derive(Debug, Default)]
pub struct Parameters {
    types: Mutex<Vec<Option<Type>>>,
    values: Vec<Value<'static>>,
    describing: bool,
}

impl Clone for Parameters {
    fn clone(&self) -> Self {
        Self { types: Mutex::new(self.types.lock().clone()), values: self.values.clone(), describing: self.describing }
    }
}

impl Parameters {
    pub fn bound(types: &[Type], values: Vec<Value<'static>>) -> Self {
        Self { types: Mutex::new(types.iter().cloned().map(Some).collect()), values, describing: false }
    }

    /// Parameters without values, whose missing types are inferred from their use.
    pub fn declared(types: Vec<Option<Type>>) -> Self {
        Self { types: Mutex::new(types), values: Vec::new(), describing: true }
    }

    /// The types, with text for those that nothing settled.
    pub fn types(&self) -> Vec<Type> {
        self.types.lock().iter().map(|known| known.clone().unwrap_or(Type::Text)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.types.lock().is_empty()
    }

    pub(crate) fn is_describing(&self) -> bool {
        self.describing
    }

    /// The position of a placeholder such as `$1`.
    pub(crate) fn index(&self, placeholder: &str) -> Result<usize> {
        let number = placeholder.strip_prefix('$').and_then(|number| number.parse::<usize>().ok());
        let mut types = self.types.lock();
        match number {
            Some(number @ 1..=MAX_PARAMETERS) if self.describing || number <= types.len() => {
                let count = types.len().max(number);
                types.resize(count, None);
                Ok(number - 1)
            }
            _ => bail!(UndefinedParameter, "there is no parameter {placeholder}"),
        }
    }

    pub(crate) fn get(&self, index: usize) -> (Value<'static>, Option<Type>) {
        (self.value(index), self.types.lock()[index].clone())
    }

    pub(crate) fn value(&self, index: usize) -> Value<'static> {
        self.values.get(index).cloned().unwrap_or(Value::Null)
    }

    pub(crate) fn have_types(&self, types: &[Type]) -> bool {
        self.types.lock().iter().map(Option::as_ref).eq(types.iter().map(Some))
    }

    /// Settles a parameter's type, unless it has one.
    pub(crate) fn infer(&self, index: usize, data_type: &Type) {
        self.types.lock()[index].get_or_insert_with(|| data_type.base());
    }
}

/// What a statement has used and asked for so far.
#[derive(Debug, Default)]
pub struct Trail {
    effects: Vec<Effect>,
    regions: BTreeMap<String, Vec<u8>>,
    reads: BTreeMap<String, Read>,
    models: BTreeSet<String>,
    has_now: bool,
    reads_clock: bool,
}

pub struct Env {
    pub runtime: Arc<Runtime>,
    pub snapshot: Arc<Snapshot>,
    /// Why the snapshot may be out of date, in which case only `star.nodes` can be read.
    pub cut_off: Option<Error>,
    pub settings: Arc<Settings>,
    /// What `now()` gives: the start of the transaction.
    pub transaction_time: Micros,
    /// What `ago` and retention count from.
    pub statement_time: Micros,
    pub identity: Arc<Identity>,
    pub parameters: Parameters,
    pub results: Arc<dyn Results>,
    pub sessions: Option<Arc<dyn Sessions>>,
    /// Shapes to use for named regions in place of the catalog's.
    pub regions: Option<BTreeMap<String, Vec<u8>>>,
    /// Whether a plan is made to be kept up to date, and so must hold no rows and no time.
    pub is_standing: bool,
    /// A `[NOW]` window has the rows after this commit, or none.
    pub since: Option<CommitNumber>,
    pub cancel: CancellationToken,
    /// Takes the notices that cannot wait for the statement's end.
    pub progress: Option<tokio::sync::mpsc::Sender<Error>>,
    pub trail: Mutex<Trail>,
}

impl fmt::Debug for Env {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Env(commit {})", self.snapshot.commit.0)
    }
}

impl Env {
    /// An environment at one instant, outside any session.
    pub fn new(runtime: Arc<Runtime>, snapshot: Arc<Snapshot>, settings: Arc<Settings>, instant: Micros) -> Self {
        Self {
            runtime,
            snapshot,
            cut_off: None,
            settings,
            transaction_time: instant,
            statement_time: instant,
            identity: Arc::default(),
            parameters: Parameters::default(),
            results: Arc::new(NoQueries),
            sessions: None,
            regions: None,
            is_standing: false,
            since: None,
            cancel: CancellationToken::new(),
            progress: None,
            trail: Mutex::default(),
        }
    }

    pub fn locale(&self) -> Locale {
        self.settings.locale(self.transaction_time)
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        if self.cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }

    pub(crate) fn request(&self, effect: Effect) -> Result<()> {
        let effects = &mut self.trail.lock().effects;
        if effects.len() >= MAX_EFFECTS {
            bail!(ProgramLimitExceeded, "a statement may send at most {MAX_EFFECTS} notifications");
        }
        effects.push(effect);
        Ok(())
    }

    pub(crate) fn notice(&self, message: impl fmt::Display) -> Result<()> {
        self.request(Effect::Notice(Code::SuccessfulCompletion.error(message)))
    }

    /// Tells the client at once how long work is going, unless it is behind with such notices.
    pub(crate) fn report(&self, message: impl fmt::Display) {
        self.progress.iter().for_each(|client| _ = client.try_send(Code::SuccessfulCompletion.error(&message)));
    }

    pub fn take_effects(&self) -> Vec<Effect> {
        std::mem::take(&mut self.trail.lock().effects)
    }

    /// A named region's geometry value.
    pub(crate) fn region(&self, name: &str) -> Option<Vec<u8>> {
        let shape = match &self.regions {
            Some(regions) => regions.get(name)?.clone(),
            None => self.snapshot.region(name)?.to_vec(),
        };
        self.trail.lock().regions.insert(name.to_owned(), shape.clone());
        Some(shape)
    }

    pub(crate) fn regions_used(&self) -> BTreeMap<String, Vec<u8>> {
        self.trail.lock().regions.clone()
    }

    pub(crate) fn note_read(&self, relation: &Relation) {
        let read = Read { name: relation.name().to_owned(), id: relation.id(), columns: relation.columns().len() };
        self.trail.lock().reads.insert(read.name.clone(), read);
    }

    pub(crate) fn reads(&self) -> Vec<Read> {
        self.trail.lock().reads.values().cloned().collect()
    }

    pub(crate) fn note_model(&self, name: &str) {
        self.trail.lock().models.insert(name.to_owned());
    }

    pub(crate) fn models(&self) -> BTreeSet<String> {
        self.trail.lock().models.clone()
    }

    pub(crate) fn note_now(&self) {
        self.trail.lock().has_now = true;
    }

    /// Whether the statement has a `[NOW]` window.
    pub(crate) fn has_now(&self) -> bool {
        self.trail.lock().has_now
    }

    pub(crate) fn note_clock(&self) {
        self.trail.lock().reads_clock = true;
    }

    /// Whether a literal has been taken from the clock.
    pub(crate) fn reads_clock(&self) -> bool {
        self.trail.lock().reads_clock
    }

    /// As much of it as a function needs that reads only its arguments, tables and models.
    pub(crate) fn for_functions(&self) -> Self {
        let env = Self::new(self.runtime.clone(), self.snapshot.clone(), self.settings.clone(), self.statement_time);
        Self { transaction_time: self.transaction_time, is_standing: self.is_standing, ..env }
    }

    /// The same without the database, for expressions that outlive the statement.
    pub(crate) fn detached(&self, time: Micros) -> Self {
        Self {
            parameters: self.parameters.clone(),
            is_standing: true,
            ..Self::new(self.runtime.clone(), Arc::default(), self.settings.clone(), time)
        }
    }
}
