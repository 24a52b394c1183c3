//! A client's socket: messages in, and a buffer of messages out.

use std::collections::VecDeque;

use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use pgwire::error::PgWireError;
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage as Request, ProtocolVersion};
use pgwire::tokio::server::MaybeTls;
use stardb_planner::value::Value;
use stardb_planner::{Code, Error, Result};
use tokio_util::codec::{Decoder, Encoder, Framed};

const MAX_MESSAGE_BYTES: usize = 256 << 20;
const MAX_LOGIN_MESSAGE_BYTES: usize = 10_000;
const FLUSH_BYTES: usize = 64 << 10;
const COPY_READ_BYTES: usize = 256 << 10;
/// How many messages are read ahead while looking out for a hang-up.
const MAX_READ_AHEAD: usize = 8;

/// A message, and what is wrong with its text, which pgwire would mend silently.
pub type Received = (Request, Option<Error>);

pub struct Codec {
    context: DecodeContext,
    max_bytes: usize,
}

impl Codec {
    pub fn new(version: ProtocolVersion) -> Self {
        let mut context = DecodeContext::new(version);
        (context.awaiting_frontend_ssl, context.awaiting_frontend_startup) = (false, false);
        Self { context, max_bytes: MAX_LOGIN_MESSAGE_BYTES }
    }
}

impl Decoder for Codec {
    type Item = Received;
    type Error = PgWireError;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Received>, PgWireError> {
        let Some(&[kind, a, b, c, d]) = input.first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if length > self.max_bytes {
            return Err(PgWireError::MessageTooLarge(self.max_bytes, length));
        }
        let mut strings = input.get(5..=length).unwrap_or_default().split(|byte| *byte == 0);
        let sql = match kind {
            b'Q' => strings.next(),
            b'P' => strings.nth(1),
            _ => None,
        };
        let fault = sql.and_then(|sql| Value::utf8(sql).err());
        Ok(Request::decode(input, &self.context)?.map(|request| (request, fault)))
    }
}

/// Messages are encoded straight into the write buffer, so the sink only flushes.
impl Encoder<()> for Codec {
    type Error = PgWireError;

    fn encode(&mut self, (): (), _: &mut BytesMut) -> Result<(), PgWireError> {
        Ok(())
    }
}

/// An error after which the connection cannot go on.
pub fn broken(error: impl std::fmt::Display) -> Error {
    Code::ConnectionFailure.error(error)
}

pub struct Wire {
    socket: Framed<MaybeTls, Codec>,
    read_ahead: VecDeque<Received>,
}

impl Wire {
    pub fn new(socket: Framed<MaybeTls, Codec>) -> Self {
        Self { socket, read_ahead: VecDeque::new() }
    }

    pub fn accept_large_messages(&mut self) {
        self.socket.codec_mut().max_bytes = MAX_MESSAGE_BYTES;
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
        match self.socket.next().await.ok_or_else(|| broken("the client has gone"))? {
            Err(PgWireError::IoError(error)) => Err(broken(error)),
            received => received.map_err(|error| Code::ProtocolViolation.error(error)),
        }
    }

    /// Resolves when the client hangs up, keeping what it sends until then.
    pub async fn hung_up(&mut self) -> Error {
        while self.read_ahead.len() < MAX_READ_AHEAD {
            match self.read().await {
                Ok((Request::Terminate(_), _)) => return broken("the client has gone"),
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
        self.socket.flush().await.map_err(broken)
    }

    pub async fn flush_if_full(&mut self) -> Result<()> {
        if self.socket.write_buffer().len() >= FLUSH_BYTES { self.flush().await } else { Ok(()) }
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
            _ = self.socket.close().await;
        }
    }
}

fn fields(severity: &str, error: &Error) -> Vec<(u8, String)> {
    let optional = [(b'D', &error.detail), (b'H', &error.hint), (b'W', &error.context)];
    let always = [(b'S', severity), (b'V', severity), (b'C', error.code.sqlstate()), (b'M', &error.message)];
    let given = always.into_iter().chain(optional.into_iter().filter_map(|(tag, text)| Some((tag, text.as_deref()?))));
    // A zero byte would end the field early.
    given.map(|(tag, text)| (tag, text.chars().take(1500).filter(|character| *character != '\0').collect())).collect()
}
