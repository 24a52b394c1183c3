//! One run of a connector, from what has been committed until its next failure.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use stardb_session::{Frontend, Login, Session};
use stardb_storage::connector::{ConnectorChange, ConnectorDefinition, Progress, Reject};
use stardb_types::Error;

use crate::embedded::finish;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long another system gets to answer.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(10);

/// Pauses that double.
#[derive(Default)]
pub(super) struct Backoff(Duration);

impl Backoff {
    pub async fn wait(&mut self) {
        self.0 = (2 * self.0).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        tokio::time::sleep(self.0).await;
    }
}

pub(super) struct Run {
    pub frontend: Arc<Frontend>,
    pub definition: Arc<ConnectorDefinition>,
    /// As it has been committed.
    pub progress: Arc<Progress>,
    turn: u64,
    /// Whether it has got past any message.
    pub has_advanced: bool,
}

impl Run {
    pub async fn start(frontend: &Arc<Frontend>, definition: &Arc<ConnectorDefinition>) -> Result<Self> {
        frontend.node.catch_up().await?;
        let snapshot = frontend.node.database.snapshot();
        let connector =
            snapshot.connector(definition.id).filter(|own| !own.definition.is_paused).context("it has been stopped")?;
        let (turn, progress) = (connector.turn, connector.progress.clone());
        Ok(Self { frontend: frontend.clone(), definition: definition.clone(), progress, turn, has_advanced: false })
    }

    /// An administrator's, since only such a user makes connectors.
    pub fn session(&self) -> stardb_types::Result<Session> {
        let settings =
            [("application_name", format!("{:?}", self.definition)), ("timezone", self.definition.zone.clone())];
        let settings = settings.map(|(name, value)| (name.to_owned(), value)).into();
        let login =
            Login { user: "star".into(), database: "star".into(), is_administrator: true, client: None, settings };
        Session::new(self.frontend.clone(), login)
    }

    /// The present name of what it fills or reads.
    pub fn relation(&self) -> Result<String> {
        let snapshot = self.frontend.node.database.snapshot();
        let relation = snapshot.relation_of(&self.definition);
        Ok(relation.with_context(|| format!("\"{}\" has been dropped", self.definition.relation.0))?.name().to_owned())
    }

    /// Its progress as it is once the other system answers.
    pub fn running(&self) -> Progress {
        Progress { is_running: true, error: None, ..Progress::clone(&self.progress) }
    }

    /// Commits what a session has written together with some progress.
    pub async fn commit(
        &mut self,
        mut session: Session,
        progress: Progress,
        rejects: Vec<Reject>,
    ) -> stardb_types::Result<()> {
        let progress = Arc::new(progress);
        let turns = [self.turn, self.turn + 1];
        session.record(self.definition.id, ConnectorChange::Advance { turns, progress: progress.clone(), rejects })?;
        // In a task of its own, a commit is not left half done when the run is stopped.
        tokio::spawn(async move { finish(&mut session).await }).await.map_err(|_| Error::panicked())??;
        self.has_advanced |= progress.position != self.progress.position;
        self.turn += 1;
        self.progress = progress;
        Ok(())
    }

    /// Commits progress, unless it is the same as before.
    pub async fn record(&mut self, progress: Progress) -> Result<()> {
        if progress != *self.progress {
            self.commit(self.session()?, progress, Vec::new()).await?;
        }
        Ok(())
    }

    /// Shows why it does not go on.
    pub async fn report(&mut self, error: &anyhow::Error) -> Result<()> {
        let mut causes = Vec::from_iter(error.chain().map(ToString::to_string));
        causes.dedup_by(|cause, outer| outer.contains(cause.as_str()));
        let error = causes.join(": ");
        if self.progress.error.is_none() {
            tracing::warn!(%error, "{:?} will try again", self.definition);
        }
        self.record(Progress { is_running: false, error: Some(error), ..Progress::clone(&self.progress) }).await
    }
}
