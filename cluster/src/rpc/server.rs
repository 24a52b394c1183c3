//! Takes the calls of other nodes.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::StatusCode;
use http_body_util::Full;
use stardb_types::{Code, Error, Result, bail};
use tokio::net::TcpListener;
use tonic::body::Body;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use super::envelope::Refusal;
use super::{CONNECTION_WINDOW, DEFAULT_PEER, Envelope, INSTANCE, Peers, STREAM_WINDOW};

pub(super) const FRAME_BYTES: u32 = 1 << 20;
/// The connection of a caller who has not answered a ping for this long is closed, which frees what it held.
const PING_TIME: Duration = Duration::from_secs(20);

pub(super) fn reply(status: StatusCode, body: Vec<u8>) -> http::Response<Body> {
    let mut reply = http::Response::new(Body::new(Full::from(body)));
    *reply.status_mut() = status;
    reply
}

/// The reason is text, which a node of any version can read.
pub(crate) fn refusal(status: StatusCode, reason: String) -> http::Response<Body> {
    reply(status, reason.into_bytes())
}

/// Answers the requests whose senders have proven the peer secret.
pub(crate) trait Service: Send + Sync + 'static {
    fn answer(
        self: &Arc<Self>,
        envelope: Envelope,
        request: http::Request<Body>,
    ) -> impl Future<Output = http::Response<Body>> + Send;
}

impl Peers {
    /// Binds the port, and returns the address that the others dial. A member must keep `had`, its earlier address.
    pub async fn bind(&self, had: Option<&str>) -> Result<Option<(std::net::TcpListener, String)>> {
        let listen: SocketAddr = match self.options.listen {
            Some(listen) => self.check_exposure(listen).map(|()| listen)?,
            None => self.resolve(had.unwrap_or(DEFAULT_PEER)).await?,
        };
        let listener = match TcpListener::bind(listen).await.and_then(TcpListener::into_std) {
            Ok(listener) => listener,
            Err(error) if self.options.listen.is_none() && had.is_none() => {
                tracing::warn!(%error, "{DEFAULT_PEER} is taken, so this node cannot be in a cluster: give --peer");
                return Ok(None);
            }
            Err(error) => bail!(IoError, "cannot listen for peers on {listen}: {error}"),
        };
        let bound = listener.local_addr().map_err(Error::internal)?;
        let address = match (&self.options.advertise, had) {
            (Some(advertised), _) => advertised.clone(),
            (None, Some(had)) if self.options.listen.is_none() => had.to_owned(),
            (None, _) if bound.ip().is_unspecified() => {
                bail!(InvalidParameterValue, "other nodes cannot dial {bound}: give --advertise as well")
            }
            (None, _) => bound.to_string(),
        };
        if let Some(had) = had.filter(|had| *had != address) {
            bail!(InvalidParameterValue, "its cluster knows this node as {had}, and not as {address}");
        }
        Ok(Some((listener, address)))
    }

    pub fn serve(self: &Arc<Self>, listener: std::net::TcpListener, node: Weak<impl Service>) -> Result<()> {
        let _on_its_threads = self.tasks.enter();
        let mut server = Server::builder()
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .http2_keepalive_interval(Some(PING_TIME))
            .http2_keepalive_timeout(Some(PING_TIME));
        if let Some(tls) = &self.options.tls {
            let config = ServerTlsConfig::new().identity(Identity::from_pem(&tls.certificate, &tls.key));
            server = server.tls_config(config).map_err(|error| Code::InvalidParameterValue.error(error))?;
        }
        let peers = self.clone();
        let incoming = TcpIncoming::from(TcpListener::from_std(listener).map_err(Error::internal)?);
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let peers = peers.clone();
            let node = node.upgrade();
            async move {
                let (envelope, seal) = match Envelope::open(&peers.key, peers.instance, request.headers()) {
                    Ok(opened) => opened,
                    Err(Refusal::Unauthenticated(reason)) => {
                        return Ok::<_, Infallible>(refusal(StatusCode::FORBIDDEN, reason));
                    }
                    Err(Refusal::Stale) => {
                        let mut reply = refusal(StatusCode::UNAUTHORIZED, "it has restarted".to_owned());
                        reply.headers_mut().insert(INSTANCE, peers.instance.into());
                        return Ok(reply);
                    }
                };
                let mut reply = match node {
                    Some(node) => node.answer(envelope, request).await,
                    None => refusal(StatusCode::SERVICE_UNAVAILABLE, "it is stopping".to_owned()),
                };
                seal.prove(&peers.key, true, reply.headers_mut());
                Ok(reply.map(|body| peers.counted(body)))
            }
        });
        let serving = server.serve_with_incoming(service, incoming.with_nodelay(Some(true)));
        let serving = self.tasks.spawn(serving);
        self.tasks.spawn(async move {
            let outcome = serving.await;
            stardb_storage::vital::exit(format_args!("it no longer takes calls from its peers: {outcome:?}"))
        });
        Ok(())
    }
}
