//! Sends a statement's progress notices while it runs.

use std::pin::Pin;

use stardb_session::Session;
use stardb_types::{Error, Result};
use tokio::sync::mpsc;

use super::wire::Wire;

const MAX_WAITING: usize = 32;

pub(super) struct Progress(mpsc::Receiver<Error>);

impl Progress {
    pub fn of(session: &mut Session) -> Self {
        let (sender, receiver) = mpsc::channel(MAX_WAITING);
        session.progress = Some(sender);
        Self(receiver)
    }

    pub async fn relay<T>(
        &mut self,
        wire: &mut Wire,
        mut work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        loop {
            tokio::select! {
                biased;
                outcome = &mut work => {
                    while let Ok(notice) = self.0.try_recv() {
                        wire.send_notice(&notice)?;
                    }
                    return outcome;
                }
                Some(notice) = self.0.recv() => {
                    wire.send_notice(&notice)?;
                    wire.flush().await?;
                }
            }
        }
    }
}
