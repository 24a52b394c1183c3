//! How nodes reach and recognise each other: HTTP/2 on one port, for our own calls and for Arrow Flight.
//!
//! Each request names its version, its cluster, its sender and its receiver. The request and its reply carry proofs of
//! the shared secret.

mod client;
mod envelope;
mod request;
mod server;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use ring::hmac;
use stardb_functions::STACK_BYTES;
use stardb_types::{Code, Error, Result, bail};
use tokio::runtime::Handle;
use tonic::body::Body;
use tonic::transport::Channel;

pub(crate) use self::client::Caller;
pub(crate) use self::envelope::Envelope;
pub(crate) use self::request::{Handler, Request, Routes};
pub(crate) use self::server::{Service, refusal};

pub const DEFAULT_PEER: &str = "127.0.0.1:7829";
/// The header in which a node says which instance it is.
const INSTANCE: &str = "stardb-instance";
/// The path of a call is this and the name of its request. All other paths are Arrow Flight's.
const CALL_PATH: &str = "/stardb/call/";
/// Raft's heartbeats have threads that no query computes on.
const THREADS: usize = 2;
const STREAM_WINDOW: u32 = 4 << 20;
/// So large that streams which nobody reads do not hold up the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// PEM texts.
pub struct PeerTls {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    pub authority: Vec<u8>,
}

#[derive(Default)]
pub struct PeerOptions {
    /// If `None`, a member listens where it did before, and a lone node on [`DEFAULT_PEER`] if that is free.
    pub listen: Option<SocketAddr>,
    /// What the others dial, if that differs from `listen`.
    pub advertise: Option<String>,
    pub secret: Option<String>,
    pub tls: Option<PeerTls>,
}

pub(crate) struct Peers {
    pub tasks: Handle,
    /// Tells this process from any other.
    pub instance: u64,
    options: PeerOptions,
    key: hmac::Key,
    /// By address, and by whether they are for rows.
    channels: Mutex<HashMap<(String, bool), Channel>>,
    /// The instance that each address has last said it is.
    instances: Mutex<HashMap<String, u64>>,
    sent_bytes: Arc<AtomicU64>,
}

impl Peers {
    pub fn new(options: PeerOptions) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(THREADS).thread_name("peers").thread_stack_size(STACK_BYTES).enable_all();
        // The runtime runs until the process ends.
        let tasks = Box::leak(Box::new(runtime.build().map_err(Error::internal)?)).handle().clone();
        let key = envelope::key_of(options.secret.as_deref().unwrap_or_default());
        Ok(Self {
            tasks,
            instance: rand::random(),
            options,
            key,
            channels: Mutex::default(),
            instances: Mutex::default(),
            sent_bytes: Arc::default(),
        })
    }

    /// The size of all requests and replies that this node has sent, without their headers.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes.load(Ordering::Relaxed)
    }

    fn counted(&self, body: Body) -> Body {
        let sent = self.sent_bytes.clone();
        Body::new(body.map_frame(move |frame| {
            sent.fetch_add(frame.data_ref().map_or(0, |data| data.len() as u64), Ordering::Relaxed);
            frame
        }))
    }

    fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        if !address.ip().is_loopback() && (self.options.secret.is_none() || self.options.tls.is_none()) {
            return Err(Code::InvalidAuthorization
                .error(format_args!("{address} is not a loopback address, so peers need a shared secret and TLS"))
                .hint("Set STARDB_PEER_SECRET, --tls-cert, --tls-key and --peer-ca."));
        }
        Ok(())
    }

    /// Resolves an address, and fails unless this node may speak to it.
    pub async fn resolve(&self, address: &str) -> Result<SocketAddr> {
        let found = Vec::from_iter(tokio::net::lookup_host(address).await.into_iter().flatten());
        found.iter().try_for_each(|found| self.check_exposure(*found))?;
        match found.first() {
            Some(first) => Ok(*first),
            None => {
                bail!(InvalidParameterValue, "\"{address}\" is not a known host and a port, such as {DEFAULT_PEER}")
            }
        }
    }
}
