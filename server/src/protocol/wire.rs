//! A client's socket: messages in, and a buffer of messages out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use pgwire::error::PgWireError;
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{Message, PgWireFrontendMessage as Request};
use pgwire::tokio::server::MaybeTls;
use stardb_query::Runtime;
use stardb_types::{Cause, Code, Error, Result};
use tokio_util::codec::Framed;
use tokio_util::sync::CancellationToken;

use super::codec::{Codec, Received};

/// How long a client that is being disconnected gets to hear why.
const CLOSE_TIME: Duration = Duration::from_secs(2);
const FLUSH_BYTES: usize = 64 << 10;
const COPY_READ_BYTES: usize = 256 << 10;
/// How many messages are read ahead while looking out for a hang-up.
const MAX_READ_AHEAD: usize = 8;

/// An error after which the connection cannot go on.
pub fn broken(error: impl std::fmt::Display) -> Error {
    Code::ConnectionFailure.error(error).caused_by(Cause::Disconnected)
}

pub struct Wire {
    socket: Framed<MaybeTls, Codec>,
    read_ahead: VecDeque<Received>,
    /// Ends any wait for the client.
    ending: CancellationToken,
}

impl Wire {
    pub fn new(socket: Framed<MaybeTls, Codec>) -> Self {
        Self { socket, read_ahead: VecDeque::new(), ending: CancellationToken::new() }
    }

    /// Marks the client as logged in, after which it may send large messages.
    pub fn admit(&mut self, runtime: Arc<Runtime>, ending: CancellationToken) {
        self.socket.codec_mut().runtime = Some(runtime);
        self.ending = ending;
    }

    /// Makes the next reads large ones.
    pub fn expect_bulk(&mut self) {
        let buffer = self.socket.read_buffer_mut();
        if buffer.capacity() < COPY_READ_BYTES / 4 {
            buffer.reserve(COPY_READ_BYTES);
        }
    }

    /// The next message. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> Result<Received> {
        match self.read_ahead.pop_front() {
            Some(received) => Ok(received),
            None => self.read().await,
        }
    }

    async fn read(&mut self) -> Result<Received> {
        let next = self.ending.run_until_cancelled(self.socket.next()).await.ok_or_else(Error::terminated)?;
        match next.ok_or_else(|| broken("the client has gone"))? {
            Err(PgWireError::IoError(error)) => Err(broken(error)),
            received => received.map_err(|error| Code::ProtocolViolation.error(error)),
        }
    }

    /// Resolves when the client hangs up, keeping what it sends until then.
    pub async fn hung_up(&mut self) -> Error {
        while self.read_ahead.len() < MAX_READ_AHEAD {
            match self.read().await {
                Ok(Received { request: Request::Terminate(_), .. }) => return broken("the client has gone"),
                Ok(received) => self.read_ahead.push_back(received),
                Err(error) => return error,
            }
        }
        std::future::pending().await
    }

    pub fn send(&mut self, message: impl Message) -> Result<()> {
        message.encode(self.buffer()).map_err(|error| Code::ProgramLimitExceeded.error(error))
    }

    pub fn buffer(&mut self) -> &mut BytesMut {
        self.socket.write_buffer_mut()
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.ending.run_until_cancelled(self.socket.flush()).await.ok_or_else(Error::terminated)?.map_err(broken)
    }

    pub fn is_full(&self) -> bool {
        self.socket.write_buffer().len() >= FLUSH_BYTES
    }

    pub async fn flush_if_full(&mut self) -> Result<()> {
        if self.is_full() { self.flush().await } else { Ok(()) }
    }

    pub fn send_error(&mut self, severity: &str, error: &Error) -> Result<()> {
        self.send(ErrorResponse::new(fields(severity, error)))
    }

    pub fn send_notice(&mut self, notice: &Error) -> Result<()> {
        let severity = if notice.code == Code::SuccessfulCompletion { "NOTICE" } else { "WARNING" };
        self.send(NoticeResponse::new(fields(severity, notice)))
    }

    /// Tells the client why it is being disconnected, if it still listens.
    pub async fn close_with(mut self, error: &Error) {
        if self.send_error("FATAL", error).is_ok() {
            _ = tokio::time::timeout(CLOSE_TIME, self.socket.close()).await;
        }
    }
}

fn fields(severity: &str, error: &Error) -> Vec<(u8, String)> {
    let position = match error.position {
        Some(stardb_types::Position::Character(number)) => Some(number.to_string()),
        _ => None,
    };
    let optional = [(b'P', &position), (b'D', &error.detail), (b'H', &error.hint), (b'W', &error.context)];
    let always = [(b'S', severity), (b'V', severity), (b'C', error.code.sqlstate()), (b'M', &error.message)];
    let given = always.into_iter().chain(optional.into_iter().filter_map(|(tag, text)| Some((tag, text.as_deref()?))));
    // A zero byte would end the field early.
    given.map(|(tag, text)| (tag, text.chars().take(1500).filter(|character| *character != '\0').collect())).collect()
}
