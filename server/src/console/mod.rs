//! The HTTP server: the console's files, `POST /sql` and `/metrics` under the users of SQL, and the probes `/health` and `/ready`.

mod files;
mod statements;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use futures::StreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName, LOCATION, ORIGIN};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::metrics::gauge::ConstGauge;
use stardb_cluster::Session;
use stardb_types::{Code, Error, Result, bail};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::either::Either;

use self::files::Content;
use crate::protocol::{Gate, keep_alive};
use crate::server::ACCEPT_PAUSE;

const MAX_CONNECTIONS: usize = 500;
const MAX_SQL_BYTES: usize = 4 << 20;
const REQUEST_TIME: Duration = Duration::from_secs(30);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Map tiles may come from anywhere, and the libraries from their CDN.
const POLICY: &str = "default-src 'none'; script-src 'self' https://cdn.jsdelivr.net; worker-src blob:; connect-src *; \
    style-src 'self' https://cdn.jsdelivr.net; img-src * data: blob:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'";

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct Console {
    pub gate: Arc<Gate>,
    /// The names that it answers to, besides `localhost` and any address.
    pub hosts: Vec<String>,
    pub tiles: Option<String>,
    pub memory_limit: usize,
}

fn respond(status: StatusCode, headers: &[(HeaderName, &'static str)], body: Body) -> Response<Body> {
    use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
    let always = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-cache")];
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(always.iter().chain(headers).map(|(name, value)| (name.clone(), HeaderValue::from_static(value))));
    response
}

fn whole(status: StatusCode, media_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    respond(status, &[(CONTENT_TYPE, media_type)], Full::new(body.into()).boxed_unsync())
}

fn refusal(error: &Error) -> Response<Body> {
    let status = match error.code {
        Code::InvalidPassword => StatusCode::UNAUTHORIZED,
        Code::InsufficientPrivilege => StatusCode::FORBIDDEN,
        Code::UndefinedObject => StatusCode::NOT_FOUND,
        Code::TooManyConnections => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_REQUEST,
    };
    whole(status, "application/json", statements::error_line(error) + "\n")
}

fn header<'a>(request: &'a Request<Incoming>, name: &HeaderName) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

impl Console {
    pub async fn run(self, listener: TcpListener) {
        let (console, places) = (Arc::new(self), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            if let Ok(place) = places.clone().try_acquire_owned() {
                let serving = console.clone().serve(socket);
                tokio::spawn(async move { (serving.await, place).0 });
            }
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).and_then(|()| keep_alive(&socket)).ok()?;
        let socket = match &self.gate.tls {
            Some(tls) => Either::Left(tokio::time::timeout(REQUEST_TIME, tls.http.accept(socket)).await.ok()?.ok()?),
            None => Either::Right(socket),
        };
        let service = hyper::service::service_fn(|request| {
            let console = self.clone();
            async move { Ok::<_, Infallible>(console.answer(request).await.unwrap_or_else(|error| refusal(&error))) }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIME)
            .serve_connection(TokioIo::new(socket), service)
            .await
            .ok()
    }

    /// Refuses a page of another site, and a name that someone else's DNS could point here.
    fn check_site(&self, request: &Request<Incoming>) -> Result<()> {
        let host = header(request, &HOST).unwrap_or_default();
        let is_ours = |name: &str| {
            name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|own| own.eq_ignore_ascii_case(name))
        };
        if !host.parse::<Authority>().is_ok_and(|authority| is_ours(authority.host())) {
            bail!(InsufficientPrivilege, "the console does not answer to this host name. Add it with --http-host");
        }
        if header(request, &ORIGIN).is_some_and(|origin| origin.split_once("://").is_none_or(|(_, site)| site != host))
        {
            bail!(InsufficientPrivilege, "the console takes no requests from other sites");
        }
        Ok(())
    }

    async fn log_in(&self, credentials: Option<&str>) -> Result<Session> {
        let decoded = credentials.and_then(|text| BASE64_STANDARD.decode(text.strip_prefix("Basic ")?).ok());
        let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        let (user, password) = decoded.split_once(':').unwrap_or(("star", ""));
        self.gate.log_in_with(user, password).await
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        // A probe may come under any name, and learns nothing but this.
        if let probe @ ("/health" | "/ready") = request.uri().path() {
            let node = &self.gate.node;
            return Ok(match if probe == "/health" { node.trouble().await } else { node.unreadiness().await } {
                None => whole(StatusCode::OK, "text/plain", "ok\n"),
                Some(trouble) => whole(StatusCode::SERVICE_UNAVAILABLE, "text/plain", format!("{trouble}\n")),
            });
        }
        self.check_site(&request)?;
        match (request.method(), request.uri().path()) {
            (&Method::POST, "/sql") => self.sql(request).await,
            (&Method::GET, "/metrics") => {
                self.log_in(header(&request, &AUTHORIZATION)).await?;
                Ok(whole(StatusCode::OK, OPEN_METRICS, self.metrics()?))
            }
            (&Method::GET, "/settings") => {
                self.log_in(header(&request, &AUTHORIZATION)).await?;
                Ok(whole(StatusCode::OK, "application/json", serde_json::json!({"tiles": self.tiles}).to_string()))
            }
            (&Method::GET, path) if let Some((content, media_type)) = files::find(path) => Ok(match content {
                Content::Here(bytes) => whole(StatusCode::OK, media_type, *bytes),
                Content::At(address) => respond(StatusCode::FOUND, &[(LOCATION, address)], Body::default()),
            }),
            _ => bail!(UndefinedObject, "there is no such page"),
        }
    }

    fn metrics(&self) -> Result<String> {
        let (mut registry, mut text) = (self.gate.node.metrics(), String::new());
        registry.register("memory_limit_bytes", "The memory limit", ConstGauge::new(self.memory_limit as i64));
        if let Some(bytes) = crate::memory::resident_bytes() {
            registry.register("resident_bytes", "The process's resident memory", ConstGauge::new(bytes as i64));
        }
        if let Ok(files) = std::fs::read_dir("/proc/self/fd") {
            registry.register("open_files", "The process's files and sockets", ConstGauge::new(files.count() as i64));
        }
        prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text).map_err(Error::internal)
    }

    async fn sql(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        // No form can send this type, and another site's script needs a consent that is never given.
        if header(&request, &CONTENT_TYPE) != Some("application/sql") {
            bail!(ProtocolViolation, "the content type must be application/sql");
        }
        let place = self.gate.take_place()?;
        let session = self.log_in(header(&request, &AUTHORIZATION)).await?;
        let body = Limited::new(request.into_body(), MAX_SQL_BYTES).collect();
        let Ok(Ok(body)) = tokio::time::timeout(REQUEST_TIME, body).await else {
            bail!(
                ProgramLimitExceeded,
                "the SQL must be at most {} MB, and arrive within {REQUEST_TIME:?}",
                MAX_SQL_BYTES >> 20
            );
        };
        let sql = stardb_types::value::Value::utf8(&body.to_bytes())?.to_owned();
        let memory = self.gate.node.runtime.memory.hold(stardb_syntax::memory_to_run(sql.as_bytes()))?;
        let lines = statements::run(session, sql, (place, memory)).map(|line| Ok(Frame::data(line)));
        Ok(respond(StatusCode::OK, &[(CONTENT_TYPE, "application/x-ndjson")], StreamBody::new(lines).boxed_unsync()))
    }
}
