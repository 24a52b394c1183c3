//! Calls another node.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use http::StatusCode;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use stardb_types::{Cause, Code, Error, Result};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tower::ServiceExt;

use super::{CALL_PATH, CONNECTION_WINDOW, Envelope, INSTANCE, Peers, Request, STREAM_WINDOW};
use crate::placement::NodeId;

const CONNECT_TIME: Duration = Duration::from_secs(2);
/// A connection is given up when a ping has had no answer for this long.
const PING_TIME: Duration = Duration::from_secs(5);

/// The text of an error's deepest cause, which is the most specific.
fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl Peers {
    fn connection(&self, address: &str, is_for_rows: bool) -> Result<Channel, tonic::transport::Error> {
        let mut channels = self.channels.lock();
        let name = (address.to_owned(), is_for_rows);
        if let Some(channel) = channels.get(&name) {
            return Ok(channel.clone());
        }
        let scheme = if self.options.tls.is_some() { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))?
            .connect_timeout(CONNECT_TIME)
            .local_address(self.options.listen.map(|listen| listen.ip()).filter(|ip| !ip.is_unspecified()))
            .http2_keep_alive_interval(PING_TIME)
            .keep_alive_timeout(PING_TIME)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(super::server::FRAME_BYTES);
        if let Some(tls) = &self.options.tls {
            endpoint =
                endpoint.tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&tls.authority)))?;
        }
        let _on_its_threads = self.tasks.enter();
        Ok(channels.entry(name).or_insert(endpoint.connect_lazy()).clone())
    }

    /// A channel that signs its requests with the peer secret, and refuses replies that are not signed.
    fn channel(self: &Arc<Self>, address: &str, envelope: Envelope, is_for_rows: bool) -> Result<BoxCloneSyncChannel> {
        let connection = self.connection(address, is_for_rows).map_err(|error| {
            Code::InvalidParameterValue.error(format_args!("cannot dial {address}: {}", root_cause(&error)))
        })?;
        let peers = self.clone();
        let address = Arc::<str>::from(address);
        Ok(BoxCloneSyncChannel::new(tower::service_fn(move |mut request: http::Request<Body>| {
            let peers = peers.clone();
            let connection = connection.clone();
            let address = address.clone();
            async move {
                let receiver = peers.instances.lock().get(&*address).copied().unwrap_or(0);
                let seal = envelope.seal(&peers.key, receiver, request.headers_mut());
                let reply = connection.oneshot(request.map(|body| peers.counted(body))).await?;
                if let Some(instance) = reply.headers().get(INSTANCE).and_then(|text| text.to_str().ok()?.parse().ok())
                {
                    peers.instances.lock().insert(address.to_string(), instance);
                }
                let is_refusal = matches!(reply.status(), StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED);
                Ok(match is_refusal || seal.is_proven(&peers.key, true, reply.headers()) {
                    true => reply,
                    false => {
                        super::server::refusal(StatusCode::FORBIDDEN, "it has not proven the peer secret".to_owned())
                    }
                })
            }
        })))
    }

    pub async fn call<R: Request>(
        self: &Arc<Self>,
        address: &str,
        envelope: Envelope,
        request: &R,
    ) -> Result<R::Reply> {
        let channel = self.channel(address, envelope, R::CARRIES_ROWS)?;
        let bytes = Bytes::from(bincode::serialize(request)?);
        let lost = |error: &dyn std::error::Error| {
            Error::unavailable(format_args!("cannot reach {address}: {}", root_cause(error)))
        };
        let send = async || {
            let request = http::Request::post(format!("{CALL_PATH}{}", R::NAME))
                .body(Body::new(Full::from(bytes.clone())))
                .map_err(Error::internal)?;
            channel.clone().oneshot(request).await.map_err(|error| lost(&error))
        };
        let (head, body) = match send().await? {
            stale if stale.status() == StatusCode::UNAUTHORIZED => send().await?.into_parts(),
            reply => reply.into_parts(),
        };
        let body = body.collect().await.map_err(|error| lost(&error))?.to_bytes();
        let refusal = || format!("the node at {address} refuses: {}", String::from_utf8_lossy(&body));
        match head.status {
            StatusCode::OK => Ok(bincode::deserialize(&body)?),
            StatusCode::UNPROCESSABLE_ENTITY => Err(bincode::deserialize(&body)?),
            StatusCode::GONE => Err(Code::AdminShutdown.error(refusal()).caused_by(Cause::NodeRemoved)),
            _ if envelope.cluster == 0 => Err(Code::InvalidAuthorization.error(refusal())),
            // Whatever has the address now, the member is not there.
            _ => Err(Error::unavailable(refusal())),
        }
    }
}

/// Gives the address of a member.
type LookUp = dyn Fn(NodeId) -> Option<String> + Send + Sync;

/// Calls the other members of a cluster by their ids.
#[derive(Clone)]
pub(crate) struct Caller {
    peers: Arc<Peers>,
    look_up: Arc<LookUp>,
    envelope: Envelope,
    /// An address stays here after its node has been removed, since that node has still to learn that it has left.
    addresses: Arc<Mutex<HashMap<NodeId, String>>>,
    /// Cancelled once this node is known to be a member no more.
    pub left: CancellationToken,
}

impl Caller {
    pub fn new(peers: Arc<Peers>, cluster: u64, from: NodeId, look_up: Arc<LookUp>) -> Self {
        let envelope = Envelope { cluster, from, to: 0 };
        Self { peers, look_up, envelope, addresses: Arc::default(), left: CancellationToken::new() }
    }

    pub fn cluster(&self) -> u64 {
        self.envelope.cluster
    }

    /// After a restart only Raft's log knows the nodes that have joined since the last checkpoint.
    pub fn remember_address(&self, node: NodeId, address: &str) {
        self.addresses.lock().entry(node).or_insert_with(|| address.to_owned());
    }

    fn address_of(&self, node: NodeId) -> Result<String> {
        if let Some(address) = self.addresses.lock().get(&node) {
            return Ok(address.clone());
        }
        let address = (self.look_up)(node);
        let address = address.ok_or_else(|| Error::unavailable(format_args!("node {node} is not a member")))?;
        Ok(self.addresses.lock().entry(node).or_insert(address).clone())
    }

    pub fn channel(&self, node: NodeId) -> Result<BoxCloneSyncChannel> {
        self.peers.channel(&self.address_of(node)?, Envelope { to: node, ..self.envelope }, true)
    }

    pub async fn call<R: Request>(&self, node: NodeId, request: &R) -> Result<R::Reply> {
        let reply = self.peers.call(&self.address_of(node)?, Envelope { to: node, ..self.envelope }, request).await;
        if reply.as_ref().is_err_and(|error| error.cause == Cause::NodeRemoved) {
            self.left.cancel();
        }
        reply
    }

    pub async fn call_within<R: Request>(&self, time: Duration, node: NodeId, request: &R) -> Result<R::Reply> {
        let reply = tokio::time::timeout(time, self.call(node, request)).await;
        reply.unwrap_or_else(|_| Err(Error::unavailable(format_args!("node {node} does not answer"))))
    }
}
