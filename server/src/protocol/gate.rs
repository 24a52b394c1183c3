//! Lets a client in: TLS, the start-up message, the password, and requests to cancel.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use pgwire::api::ClientInfo;
use pgwire::api::auth::protocol_negotiation;
use pgwire::api::auth::sasl::scram::{ScramSecret, ScramServerAuth};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::startup::{Authentication, BackendKeyData, PasswordMessageFamily, SecretKey, Startup};
use pgwire::tokio::TlsAcceptor;
use pgwire::tokio::server::negotiate_tls;
use stardb_cluster::{Canceller, Node, Session, Verifier};
use stardb_planner::{Code, Result, bail};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connection::Connection;
use super::wire::{Codec, Wire, broken};

const MAX_CONNECTIONS: usize = 1000;
const LOGIN_TIME: Duration = Duration::from_secs(30);
const CATCH_UP_TIME: Duration = Duration::from_secs(3);
const SCRAM: &str = "SCRAM-SHA-256";

/// One certificate, for each protocol.
pub struct Tls {
    pub postgres: TlsAcceptor,
    pub http: TlsAcceptor,
}

pub struct Gate {
    pub node: Arc<Node>,
    administrator: Option<Verifier>,
    pub tls: Option<Tls>,
    places: Arc<Semaphore>,
    /// Each session's secret key and canceller, by its process id.
    sessions: Mutex<HashMap<i32, (i32, Arc<Canceller>)>>,
}

impl Gate {
    pub fn new(node: Arc<Node>, administrator: Option<Verifier>, tls: Option<Tls>) -> Self {
        Self { node, administrator, tls, places: Arc::new(Semaphore::new(MAX_CONNECTIONS)), sessions: Mutex::default() }
    }

    /// Counts a client against the limit for as long as the permit lives.
    pub fn take_place(&self) -> Result<OwnedSemaphorePermit> {
        let full = |_| Code::TooManyConnections.error(format!("the server has {MAX_CONNECTIONS} clients already"));
        self.places.clone().try_acquire_owned().map_err(full)
    }

    /// What a user's password must match, if anything, and whether that is the administrator's.
    async fn verifier_for(&self, user: &str) -> (Option<Verifier>, bool) {
        // The user may just have been created on another node. If this one is cut off, its statements will say so.
        _ = tokio::time::timeout(CATCH_UP_TIME, self.node.catch_up()).await;
        self.node.verifier_of(user).map_or_else(|| (self.administrator.clone(), true), |own| (Some(own), false))
    }

    /// A session for a client that gives the password itself.
    pub async fn log_in_with(&self, user: &str, password: &str) -> Result<Session> {
        let (verifier, is_administrator) = self.verifier_for(user).await;
        if verifier.is_some_and(|verifier| !verifier.accepts(password)) {
            return Err(refused(user, "the password is wrong"));
        }
        Session::new(self.node.clone(), user, user, is_administrator, &[])
    }

    pub async fn serve(self: Arc<Self>, socket: TcpStream) {
        let Ok(Some((mut wire, startup, is_private))) = tokio::time::timeout(LOGIN_TIME, self.greet(socket)).await
        else {
            return;
        };
        let _place = match self.take_place() {
            Ok(place) => place,
            Err(error) => return wire.close_with(&error).await,
        };
        let session = match tokio::time::timeout(LOGIN_TIME, self.log_in(&mut wire, startup, is_private)).await {
            Ok(Ok(session)) => session,
            Ok(Err(error)) => return wire.close_with(&error).await,
            Err(_) => return,
        };
        let (process_id, secret) = (session.process_id(), rand::random());
        self.sessions.lock().insert(process_id, (secret, session.canceller().clone()));
        wire.accept_large_messages();
        if wire
            .send(Authentication::Ok)
            .and_then(|()| wire.send(BackendKeyData::new(process_id, SecretKey::I32(secret))))
            .is_ok()
        {
            Connection::new(wire, session).run().await;
        }
        self.sessions.lock().remove(&process_id);
    }

    /// Reads up to the start-up message. Also says whether nobody else can read the connection.
    async fn greet(&self, socket: TcpStream) -> Option<(Wire, Startup, bool)> {
        let is_local = socket.peer_addr().ok()?.ip().to_canonical().is_loopback();
        let mut socket =
            negotiate_tls::<()>(socket, self.tls.as_ref().map(|tls| tls.postgres.clone())).await.ok()??;
        match socket.next().await?.ok()? {
            Request::Startup(startup) => {
                protocol_negotiation(&mut socket, &startup).await.ok()?;
                let (version, is_private) = (socket.protocol_version(), is_local || socket.is_secure());
                Some((Wire::new(socket.map_codec(|_| Codec::new(version))), startup, is_private))
            }
            Request::CancelRequest(request) => {
                let (secret, canceller) = self.sessions.lock().get(&request.pid)?.clone();
                (request.secret_key.as_i32() == Some(secret)).then(|| canceller.cancel());
                None
            }
            _ => None,
        }
    }

    async fn log_in(&self, wire: &mut Wire, startup: Startup, is_private: bool) -> Result<Session> {
        let mut parameters = startup.parameters;
        let Some(user) = parameters.remove("user") else {
            bail!(InvalidAuthorization, "no user name was given");
        };
        if self.tls.is_some() && !is_private {
            bail!(InvalidAuthorization, "this server takes only TLS connections from other machines");
        }
        let (verifier, is_administrator) = self.verifier_for(&user).await;
        if let Some(verifier) = verifier {
            check_password(wire, verifier).await.map_err(|error| refused(&user, error))?;
        }
        let database = parameters.remove("database").unwrap_or_else(|| user.clone());
        let options = parameters.remove("options").unwrap_or_default();
        let options = options.split_ascii_whitespace().filter_map(|option| {
            let (name, value) = option.trim_start_matches("-c").trim_start_matches("--").split_once('=')?;
            Some((name.replace('-', "_"), value.to_owned()))
        });
        let asked: Vec<_> =
            options.chain(parameters.into_iter().filter(|(name, _)| !name.starts_with("_pq_."))).collect();
        Session::new(self.node.clone(), &user, &database, is_administrator, &asked)
    }
}

fn refused(user: &str, reason: impl std::fmt::Display) -> stardb_planner::Error {
    tracing::warn!(user = ?user, %reason, "a login failed");
    Code::InvalidPassword.error(format_args!("password authentication failed for user \"{user}\""))
}

async fn check_password(wire: &mut Wire, verifier: Verifier) -> Result<()> {
    async fn exchange(wire: &mut Wire, challenge: Authentication) -> Result<PasswordMessageFamily> {
        wire.send(challenge)?;
        wire.flush().await?;
        match wire.receive().await?.0 {
            Request::PasswordMessageFamily(message) => Ok(message),
            _ => bail!(ProtocolViolation, "expected a password"),
        }
    }
    let Verifier { iterations, salt, stored_key, server_key } = verifier;
    let secret = ScramSecret::Verifier { salt, iterations: iterations as usize, stored_key, server_key };
    let first = exchange(wire, Authentication::SASL(vec![SCRAM.to_owned()]))
        .await?
        .into_sasl_initial_response()
        .map_err(broken)?;
    let scram = ScramServerAuth::new();
    let (challenge, scram) =
        scram.on_client_first_message_with_secret(&first.data.unwrap_or_default(), secret).map_err(broken)?;
    let proof =
        exchange(wire, Authentication::SASLContinue(challenge.into())).await?.into_sasl_response().map_err(broken)?;
    wire.send(Authentication::SASLFinal(scram.on_client_final_message(&proof.data).map_err(broken)?.into()))
}
