//! The messages of a named query from some seq on, for a session in the server: first those that are kept, and then new ones.

use std::collections::VecDeque;

use stardb_session::Session;
use stardb_syntax::quoted;
use stardb_types::value::Value;
use stardb_types::{Error, Result, bail};

use crate::embedded::{query, run};
use crate::messages::{Assembler, Message, kept_sql, latest_sql};

pub struct Feed {
    session: Session,
    assembler: Assembler,
    kept: VecDeque<Message>,
}

impl Feed {
    /// Without a seq it has only new messages.
    pub async fn open(mut session: Session, name: &str, after: Option<u64>) -> Result<Self> {
        run(&mut session, &format!("LISTEN {}", quoted(name))).await?;
        let mut latest = None;
        let note = |row: &[Value]| {
            latest = Some(if row[0].is_null() { 0 } else { row[0].int() as u64 });
            Ok(())
        };
        query(&mut session, &latest_sql(name), note).await?;
        let after = match (latest, after) {
            (None, _) => bail!(UndefinedTable, "continuous query \"{name}\" does not exist"),
            (Some(latest), Some(after)) if after > latest => {
                bail!(
                    InvalidParameterValue,
                    "\"{name}\" has no message {after} yet. It may have been dropped and created again"
                )
            }
            (Some(latest), after) => after.unwrap_or(latest),
        };
        let (mut assembler, mut kept) = (Assembler::after(after), VecDeque::new());
        let keep = |row: &[Value]| {
            kept.extend(assembler.add(row[0].text()));
            Ok(())
        };
        query(&mut session, &kept_sql(name, after), keep).await?;
        Ok(Self { session, assembler, kept })
    }

    /// The seq that the next message follows.
    pub fn position(&self) -> u64 {
        self.kept.front().map_or(self.assembler.seq, |first| first.seq - 1 - first.lost)
    }

    /// Whether some messages from before it was opened are still to be taken.
    pub fn has_kept(&self) -> bool {
        !self.kept.is_empty()
    }

    /// Waits for the next message. No message is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<Message> {
        if let Some(message) = self.kept.pop_front() {
            return Ok(message);
        }
        loop {
            while let Some(notification) = self.session.next_notification()? {
                // Anybody may NOTIFY on the channel, and only the server has process 0.
                if notification.process_id == 0
                    && let Some(message) = self.assembler.add(&notification.payload)
                {
                    return Ok(message);
                }
            }
            self.session
                .ending()
                .run_until_cancelled(self.session.mailbox().changed())
                .await
                .ok_or_else(Error::terminated)?;
        }
    }
}
