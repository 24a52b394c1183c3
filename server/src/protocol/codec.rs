//! Cuts a client's bytes into messages. A large one counts against the queries' memory while it arrives and runs.

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use pgwire::error::PgWireError;
use pgwire::messages::copy::CopyData;
use pgwire::messages::extendedquery::Flush;
use pgwire::messages::simplequery::Query;
use pgwire::messages::{DecodeContext, PgWireFrontendMessage as Request, ProtocolVersion};
use stardb_functions::ReservedMemory;
use stardb_query::Runtime;
use stardb_syntax as syntax;
use stardb_types::value::Value;
use stardb_types::{Code, Error};
use tokio_util::codec::{Decoder, Encoder};

const MAX_MESSAGE_BYTES: usize = 256 << 20;
const MAX_LOGIN_MESSAGE_BYTES: usize = 10_000;
/// Smaller messages are not counted.
const LARGE_BYTES: usize = 256 << 10;
/// A message's bytes are in the buffer, which has room to grow, and then in its values.
const COPIES: usize = 3;

pub struct Received {
    pub request: Request,
    /// Why the request must fail: it was too large, or its text is not UTF-8, which pgwire would repair silently.
    pub error: Option<Error>,
    pub memory: Option<ReservedMemory>,
}

/// A message whose bytes are skipped.
struct Refused {
    kind: u8,
    left: usize,
    error: Error,
}

pub struct Codec {
    context: DecodeContext,
    /// Set once the client has logged in.
    pub runtime: Option<Arc<Runtime>>,
    memory: Option<ReservedMemory>,
    refused: Option<Refused>,
}

impl Codec {
    pub fn new(version: ProtocolVersion) -> Self {
        let mut context = DecodeContext::new(version);
        context.awaiting_frontend_ssl = false;
        context.awaiting_frontend_startup = false;
        Self { context, runtime: None, memory: None, refused: None }
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        let reserved = match (&self.memory, &self.runtime) {
            (Some(memory), _) => memory.resize(bytes),
            (None, Some(runtime)) => match runtime.memory.reserve(bytes) {
                Ok(memory) => {
                    self.memory = Some(memory);
                    Ok(())
                }
                Err(error) => Err(error),
            },
            (None, None) => Ok(()),
        };
        reserved.map_err(|_| {
            Code::OutOfMemory
                .error("the message needs more memory than is left for queries")
                .hint("Send the rows in smaller statements or pieces, or raise --memory-limit.")
        })
    }

    fn skip_refused(&mut self, input: &mut BytesMut) -> Option<Received> {
        let left = &mut self.refused.as_mut()?.left;
        let passed = input.len().min(*left);
        input.advance(passed);
        *left -= passed;
        let Refused { kind, error, .. } = self.refused.take_if(|refused| refused.left == 0)?;
        let request = match kind {
            b'Q' => Request::Query(Query::new(String::new())),
            b'd' => Request::CopyData(CopyData::default()),
            // Any message of the extended protocol fails alike.
            _ => Request::Flush(Flush::new()),
        };
        Some(Received { request, error: Some(error), memory: None })
    }
}

fn first_string(body: &[u8]) -> &[u8] {
    &body[..memchr::memchr(0, body).unwrap_or(body.len())]
}

/// Lets go of a buffer that has grown for a large message.
fn release(input: &mut BytesMut) {
    *input = BytesMut::from(&input[..]);
}

impl Decoder for Codec {
    type Item = Received;
    type Error = PgWireError;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Received>, PgWireError> {
        let Some(&[kind, a, b, c, d]) = input.first_chunk().filter(|_| self.refused.is_none()) else {
            return Ok(self.skip_refused(input));
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let most = if self.runtime.is_some() { MAX_MESSAGE_BYTES } else { MAX_LOGIN_MESSAGE_BYTES };
        if length > most {
            return Err(PgWireError::MessageTooLarge(most, length));
        }
        let body = input.get(5..=length).unwrap_or_default();
        let sql = match kind {
            b'Q' => Some(first_string(body)),
            b'P' => body.get(first_string(body).len() + 1..).map(first_string),
            _ => None,
        };
        if length > LARGE_BYTES
            && let Err(error) = self.reserve(COPIES * input.len().min(length) + sql.map_or(0, syntax::memory_to_run))
        {
            self.memory = None;
            self.refused = Some(Refused { kind, left: 1 + length, error });
            let received = self.skip_refused(input);
            release(input);
            return Ok(received);
        }
        let text = sql.map(Value::utf8);
        let utf8_error = text.clone().and_then(Result::err);
        let request = match text {
            // pgwire would go over a long query twice more, a byte at a time.
            Some(Ok(text)) if kind == b'Q' && text.len() + 1 == body.len() => {
                let query = Query::new(text.to_owned());
                input.advance(1 + length);
                Some(Request::Query(query))
            }
            _ => Request::decode(input, &self.context)?,
        };
        let Some(request) = request else { return Ok(None) };
        if length > 16 * LARGE_BYTES {
            release(input);
        }
        Ok(Some(Received { request, error: utf8_error, memory: self.memory.take() }))
    }
}

/// Messages are encoded straight into the write buffer, so the sink only flushes.
impl Encoder<()> for Codec {
    type Error = PgWireError;

    fn encode(&mut self, (): (), _: &mut BytesMut) -> Result<(), PgWireError> {
        Ok(())
    }
}
