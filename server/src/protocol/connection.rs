//! One client's conversation: the loop over its messages, simple queries, and notifications.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use futures::FutureExt;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::response::{EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::ParameterStatus;
use stardb_query::Parameters;
use stardb_session::{Reply, Session, Status};
use stardb_storage::Micros;
use stardb_syntax as syntax;
use stardb_types::{Cause, Code, Error, Result, Settings};

use super::codec::Received;
use super::progress::Progress;
use super::results::Ending;
use super::wire::Wire;

pub(super) struct Connection {
    pub wire: Wire,
    pub session: Session,
    pub progress: Progress,
    /// The settings that the client was last told of.
    reported: Option<Arc<Settings>>,
    /// After an error in the extended protocol, everything up to Sync is skipped.
    skipping: bool,
    /// The tag of an Execute whose count the commit may yet lower, if Sync comes next.
    pub held_tag: Option<String>,
}

async fn idle_for(time: Micros) -> Error {
    tokio::time::sleep(Duration::from_micros(time as u64)).await;
    Code::IdleInTransactionSessionTimeout.error("terminating connection due to idle-in-transaction timeout")
}

impl Connection {
    pub fn new(wire: Wire, mut session: Session) -> Self {
        Self { wire, progress: Progress::of(&mut session), session, reported: None, skipping: false, held_tag: None }
    }

    pub async fn run(mut self) {
        if let Err(error) = self.serve_requests().await {
            tracing::debug!(%error, "a connection ended");
            drop(self.session);
            self.wire.close_with(&error).await;
        }
    }

    async fn serve_requests(&mut self) -> Result<()> {
        self.ready().await?;
        let mailbox = self.session.mailbox().clone();
        loop {
            let is_in_block = self.session.status() != Status::Idle;
            let idle_timeout = self.session.settings().idle_in_transaction_timeout().filter(|_| is_in_block);
            let received = tokio::select! {
                biased;
                received = self.wire.receive() => received?,
                () = mailbox.changed(), if self.session.is_between_transactions() => {
                    self.send_notifications().await?;
                    self.wire.flush().await?;
                    continue;
                }
                error = idle_for(idle_timeout.unwrap_or_default()), if idle_timeout.is_some() => return Err(error),
            };
            let ends_request = matches!(received.request, Request::Query(_) | Request::Sync(_));
            match received.request {
                Request::Terminate(_) => return Ok(()),
                Request::Sync(_) => self.skipping = false,
                _ if self.skipping => continue,
                _ => {}
            }
            let handled = AssertUnwindSafe(self.handle(received)).catch_unwind().await;
            if let Err(error) = handled.unwrap_or_else(|_| Err(Error::panicked())) {
                if self.session.ending().is_cancelled() {
                    return Err(Error::terminated());
                } else if error.cause == Cause::Disconnected {
                    return Err(error);
                }
                let error = self.session.fail(error);
                self.send_notices()?;
                self.wire.send_error("ERROR", &error)?;
                self.wire.flush().await?;
                self.skipping = !ends_request;
            }
            if ends_request { self.ready().await? } else { self.wire.flush_if_full().await? }
        }
    }

    async fn handle(&mut self, Received { request, error, memory: _until_it_has_run }: Received) -> Result<()> {
        if let Some(tag) = self.held_tag.take() {
            if let Request::Sync(_) = request {
                self.session.sync().await?;
            }
            self.send_ending(Ending::Complete(tag))?;
        }
        if let Some(error) = error.filter(|_| !matches!(request, Request::CopyData(_))) {
            return Err(error);
        }
        match request {
            Request::Query(query) => self.simple_query(&query.query).await,
            Request::Parse(parse) => self.parse(parse).await,
            Request::Bind(bind) => self.bind(bind).await,
            Request::Describe(describe) => self.describe(describe).await,
            Request::Execute(execute) => self.execute(execute).await,
            Request::Close(close) => self.close(close),
            Request::Flush(_) => self.wire.flush().await,
            Request::Sync(_) => self.session.sync().await,
            // The rest of a COPY that has failed.
            Request::CopyData(_) | Request::CopyDone(_) | Request::CopyFail(_) => Ok(()),
            _ => Err(Code::ConnectionFailure.error("unexpected message").caused_by(Cause::Disconnected)),
        }
    }

    async fn simple_query(&mut self, sql: &str) -> Result<()> {
        self.session.begin_work(sql);
        let statements = syntax::parse(sql).map_err(|error| error.located_in(sql))?;
        if statements.is_empty() {
            return self.wire.send(EmptyQueryResponse::new());
        }
        for (position, statement) in (1..).zip(&statements) {
            let reply = self
                .progress
                .relay(&mut self.wire, pin!(self.session.execute(statement, Parameters::default())))
                .await
                .map_err(|error| error.located_in(sql))?;
            let mut formats = Vec::new();
            if let Reply::Rows(cursor) = &reply {
                formats.push(cursor.is_binary);
                self.send_columns(Some(&cursor.columns), &formats)?;
            }
            let ending = self.send_reply(reply, &formats, usize::MAX).await?;
            // The last tag says that everything is durable.
            if position == statements.len() {
                self.session.sync().await?;
            }
            self.send_ending(ending)?;
        }
        Ok(())
    }

    pub fn send_notices(&mut self) -> Result<()> {
        self.session.take_notices().iter().try_for_each(|notice| self.wire.send_notice(notice))
    }

    async fn send_notifications(&mut self) -> Result<()> {
        while let Some(notification) = self.session.next_notification()? {
            // Written by hand, since pgwire refuses a payload as long as one large row's.
            let out = self.wire.buffer();
            out.put_u8(b'A');
            out.put_u32((10 + notification.channel.len() + notification.payload.len()) as u32);
            out.put_i32(notification.process_id);
            for text in [&notification.channel, &notification.payload] {
                out.put_slice(text.as_bytes());
                out.put_u8(0);
            }
            self.wire.flush_if_full().await?;
        }
        Ok(())
    }

    async fn ready(&mut self) -> Result<()> {
        self.session.end_work();
        self.send_notices()?;
        let settings = self.session.settings().clone();
        if !self.reported.as_ref().is_some_and(|reported| Arc::ptr_eq(reported, &settings)) {
            for (name, value, is_reported) in settings.all() {
                if is_reported && self.reported.as_ref().is_none_or(|reported| reported.get(name).ok() != Some(value)) {
                    self.wire.send(ParameterStatus::new(name.to_owned(), value.to_owned()))?;
                }
            }
            self.reported = Some(settings);
        }
        let status = match self.session.status() {
            Status::Idle => self.send_notifications().await.map(|()| TransactionStatus::Idle)?,
            Status::InTransaction => TransactionStatus::Transaction,
            Status::Failed => TransactionStatus::Error,
        };
        self.wire.send(ReadyForQuery::new(status))?;
        self.wire.flush().await
    }
}
