//! Lets a client in: TLS, the start-up message, the password, and requests to cancel.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use pgwire::api::ClientInfo;
use pgwire::api::auth::protocol_negotiation;
use pgwire::api::auth::sasl::scram::{ScramSecret, ScramServerAuth};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::startup::{Authentication, BackendKeyData, PasswordMessageFamily, SecretKey, Startup};
use pgwire::tokio::TlsAcceptor;
use pgwire::tokio::server::negotiate_tls;
use socket2::{SockRef, TcpKeepalive};
use stardb_functions::blocking;
use stardb_session::{Frontend, Login, Session, Verifier};
use stardb_types::{Code, Result, bail};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::codec::Codec;
use super::connection::Connection;
use super::startup_options;
use super::wire::{Wire, broken};

const MAX_CONNECTIONS: usize = 1000;
const LOGIN_TIME: Duration = Duration::from_secs(30);
const CATCH_UP_TIME: Duration = Duration::from_secs(3);
const SCRAM: &str = "SCRAM-SHA-256";
const SCRAM_WITH_BINDING: &str = "SCRAM-SHA-256-PLUS";
/// A client that has vanished is noticed after about two minutes.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(6);

/// One certificate, for each protocol.
pub struct Tls {
    pub postgres: TlsAcceptor,
    pub http: TlsAcceptor,
    /// Binds a login to the certificate, if the client asks for that.
    pub scram: Option<ScramServerAuth>,
}

pub struct Acceptor {
    pub frontend: Arc<Frontend>,
    administrator: Option<Verifier>,
    pub tls: Option<Tls>,
    connection_slots: Arc<Semaphore>,
    /// Limits the sockets that have not sent their start-up message yet.
    handshake_slots: Semaphore,
}

pub fn keep_alive(socket: &TcpStream) -> std::io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE)
}

impl Acceptor {
    pub fn new(frontend: Arc<Frontend>, administrator: Option<Verifier>, tls: Option<Tls>) -> Self {
        Self {
            frontend,
            administrator,
            tls,
            connection_slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            handshake_slots: Semaphore::new(MAX_CONNECTIONS),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.connection_slots.available_permits() == MAX_CONNECTIONS
    }

    /// Counts a client against the limit for as long as the permit lives.
    pub fn acquire_slot(&self) -> Result<OwnedSemaphorePermit> {
        let full = |_| Code::TooManyConnections.error(format!("the server has {MAX_CONNECTIONS} clients already"));
        self.connection_slots.clone().try_acquire_owned().map_err(full)
    }

    /// What a user's password must match, if anything, and whether that is the administrator's.
    async fn verifier_for(&self, user: &str) -> (Option<Verifier>, bool) {
        // The user may just have been created on another node. If this node is cut off, the session's statements will
        // say so.
        _ = tokio::time::timeout(CATCH_UP_TIME, self.frontend.node.catch_up()).await;
        Verifier::of_user(&self.frontend.node.database.snapshot(), user)
            .map_or_else(|| (self.administrator.clone(), true), |verifier| (Some(verifier), false))
    }

    /// A session for a client that gives the password itself.
    pub async fn log_in_with(&self, user: &str, password: &str) -> Result<Session> {
        let (verifier, is_administrator) = self.verifier_for(user).await;
        if verifier.is_some_and(|verifier| !blocking(true, || verifier.accepts(password))) {
            return Err(refused(user, "the password is wrong"));
        }
        let settings = vec![("application_name".to_owned(), "console".to_owned())];
        Session::new(
            self.frontend.clone(),
            Login { user: user.into(), database: user.into(), is_administrator, client: None, settings },
        )
    }

    pub async fn serve(self: Arc<Self>, socket: TcpStream, client: SocketAddr) {
        let Ok(waiting) = self.handshake_slots.try_acquire() else { return };
        let Ok(Some((mut wire, startup, is_secure))) = tokio::time::timeout(LOGIN_TIME, self.greet(socket)).await
        else {
            return;
        };
        let _permit = match self.acquire_slot() {
            Ok(permit) => permit,
            Err(error) => return wire.close_with(&error).await,
        };
        drop(waiting);
        let session = match tokio::time::timeout(LOGIN_TIME, self.log_in(&mut wire, startup, client, is_secure)).await {
            Ok(Ok(session)) => session,
            Ok(Err(error)) => return wire.close_with(&error).await,
            Err(_) => return,
        };
        wire.admit(self.frontend.node.runtime.clone(), session.ending().clone());
        let key = BackendKeyData::new(session.process_id(), SecretKey::I32(session.secret()));
        if wire.send(Authentication::Ok).and_then(|()| wire.send(key)).is_ok() {
            Connection::new(wire, session).run().await;
        }
    }

    /// Reads up to the start-up message. Also says whether the connection has TLS.
    async fn greet(&self, socket: TcpStream) -> Option<(Wire, Startup, bool)> {
        keep_alive(&socket).ok()?;
        let mut socket =
            negotiate_tls::<()>(socket, self.tls.as_ref().map(|tls| tls.postgres.clone())).await.ok()??;
        match socket.next().await?.ok()? {
            Request::Startup(startup) => {
                protocol_negotiation(&mut socket, &startup).await.ok()?;
                let version = socket.protocol_version();
                let is_secure = socket.is_secure();
                Some((Wire::new(socket.map_codec(|_| Codec::new(version))), startup, is_secure))
            }
            Request::CancelRequest(request) => {
                self.frontend.sessions.cancel_with(request.pid, request.secret_key.as_i32()?);
                // libpq takes the end of a TLS connection that has not been closed for a failure.
                _ = socket.close().await;
                None
            }
            _ => None,
        }
    }

    async fn log_in(&self, wire: &mut Wire, startup: Startup, client: SocketAddr, is_secure: bool) -> Result<Session> {
        let mut parameters = startup.parameters;
        let Some(user) = parameters.remove("user") else {
            bail!(InvalidAuthorization, "no user name was given");
        };
        if self.tls.is_some() && !is_secure && !client.ip().to_canonical().is_loopback() {
            bail!(InvalidAuthorization, "this server takes only TLS connections from other machines");
        }
        let (verifier, is_administrator) = self.verifier_for(&user).await;
        if let Some(verifier) = verifier {
            let binding = self.tls.as_ref().filter(|_| is_secure).and_then(|tls| tls.scram.as_ref());
            check_password(wire, verifier, binding).await.map_err(|error| refused(&user, error))?;
        }
        let database = parameters.remove("database").unwrap_or_else(|| user.clone());
        let mut settings = startup_options::settings(&parameters.remove("options").unwrap_or_default())?;
        settings.extend(parameters.into_iter().filter(|(name, _)| !name.starts_with("_pq_.")));
        Session::new(self.frontend.clone(), Login { user, database, is_administrator, client: Some(client), settings })
    }
}

fn refused(user: &str, reason: impl std::fmt::Display) -> stardb_types::Error {
    tracing::warn!(user = ?user, %reason, "a login failed");
    Code::InvalidPassword.error(format_args!("password authentication failed for user \"{user}\""))
}

async fn check_password(wire: &mut Wire, verifier: Verifier, binding: Option<&ScramServerAuth>) -> Result<()> {
    async fn exchange(wire: &mut Wire, challenge: Authentication) -> Result<PasswordMessageFamily> {
        wire.send(challenge)?;
        wire.flush().await?;
        match wire.receive().await?.request {
            Request::PasswordMessageFamily(message) => Ok(message),
            _ => bail!(ProtocolViolation, "expected a password"),
        }
    }
    let Verifier { iterations, salt, stored_key, server_key } = verifier;
    let secret = ScramSecret::Verifier { salt, iterations: iterations as usize, stored_key, server_key };
    let mechanisms = binding.map(|_| SCRAM_WITH_BINDING).into_iter().chain([SCRAM]).map(str::to_owned);
    let first = exchange(wire, Authentication::SASL(mechanisms.collect()))
        .await?
        .into_sasl_initial_response()
        .map_err(broken)?;
    let scram = binding.cloned().unwrap_or_default();
    let (challenge, scram) =
        scram.on_client_first_message_with_secret(&first.data.unwrap_or_default(), secret).map_err(broken)?;
    let proof =
        exchange(wire, Authentication::SASLContinue(challenge.into())).await?.into_sasl_response().map_err(broken)?;
    wire.send(Authentication::SASLFinal(scram.on_client_final_message(&proof.data).map_err(broken)?.into()))
}

/// The pause after a failed accept, which usually means that no file descriptor is free.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
