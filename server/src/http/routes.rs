//! The console's files, `/sql`, `/load`, `/streams`, `/queries`, `/tiles` and `/metrics` under the users of SQL, and the probes `/health` and `/ready`.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY,
    CONTENT_TYPE, HOST, LOCATION, ORIGIN, VARY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use base64::prelude::*;
use futures::StreamExt;
use prometheus_client::metrics::gauge::ConstGauge;
use stardb_functions::blocking;
use stardb_session::Session;
use stardb_storage::Privilege;
use stardb_syntax::memory_to_run;
use stardb_types::value::Value;
use stardb_types::{Code, Error, bail};

use super::files::{self, Content};
use super::tiles::{Layer, Tile};
use super::{REQUEST_TIME, events, rows, statements, upload};
use crate::feed::Feed;
use crate::protocol::Acceptor;

const MAX_SQL_BYTES: usize = 4 << 20;
const JSON: &str = "application/json";
const VECTOR_TILE: &str = "application/vnd.mapbox-vector-tile";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The most names of queries in one answer.
const MAX_NAMES: usize = 1000;

pub struct Console {
    pub acceptor: Arc<Acceptor>,
    /// The host names that the console answers to, besides `localhost` and any address.
    pub hosts: Vec<String>,
    /// The sites whose pages may read vector tiles and events.
    pub origins: Vec<String>,
    pub tiles: Option<String>,
    pub memory_limit: usize,
}

type Result<T> = std::result::Result<T, ErrorResponse>;

/// An error as a line of JSON, with the status that fits its SQLSTATE.
struct ErrorResponse(Error);

impl From<Error> for ErrorResponse {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::InvalidPassword => StatusCode::UNAUTHORIZED,
            Code::InsufficientPrivilege => StatusCode::FORBIDDEN,
            Code::UndefinedObject | Code::UndefinedTable => StatusCode::NOT_FOUND,
            // Those that may pass, so that a sender tries again.
            code if ["08006", "40", "53", "57", "58"].iter().any(|class| code.sqlstate().starts_with(class)) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::BAD_REQUEST,
        };
        (status, [(CONTENT_TYPE, JSON)], statements::error_line(&self.0) + "\n").into_response()
    }
}

pub(super) fn router(console: Console) -> Router {
    let console = Arc::new(console);
    Router::new()
        .route("/sql", post(sql))
        .route("/streams/{name}", post(post_rows))
        .route("/load", post(load_file))
        .route("/queries", get(query_names))
        .route("/queries/{name}/events", get(query_events))
        .route("/metrics", get(metrics))
        .route("/settings", get(settings))
        .route("/tiles/{file}", get(tile_json))
        .route("/tiles/{name}/{zoom}/{column}/{row}", get(tile))
        .method_not_allowed_fallback(no_such_page)
        .fallback(get(file).fallback(no_such_page))
        .layer(from_fn_with_state(console.clone(), check_site))
        // The probes skip the check of the host name, since they reveal only the node's health.
        .route("/health", any(health))
        .route("/ready", any(ready))
        .layer(map_response(add_security_headers))
        .with_state(console)
}

async fn add_security_headers(response: Response) -> impl IntoResponse {
    let policy = files::POLICY.as_str();
    ([(CONTENT_SECURITY_POLICY, policy), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-cache")], response)
}

fn header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses a page of another site, and a name that someone else's DNS could point here.
async fn check_site(State(console): State<Arc<Console>>, request: Request, next: Next) -> Result<Response> {
    let host = header(request.headers(), HOST).unwrap_or_default();
    let is_ours = |name: &str| {
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || console
                .hosts
                .iter()
                .map(String::as_str)
                .chain(["localhost"])
                .any(|known| known.eq_ignore_ascii_case(name))
    };
    if !host.parse::<Authority>().is_ok_and(|authority| is_ours(authority.host())) {
        bail!(InsufficientPrivilege, "the console does not answer to this host name. Add it with --http-host");
    }
    let is_foreign = |origin: &&str| origin.split_once("://").is_none_or(|(_, site)| site != host);
    let Some(origin) = header(request.headers(), ORIGIN).filter(is_foreign) else { return Ok(next.run(request).await) };
    let is_shared = ["/tiles/", "/queries/"].iter().any(|start| request.uri().path().starts_with(start));
    let Some(origin) = console.origins.iter().find(|known| *known == origin && is_shared) else {
        bail!(
            InsufficientPrivilege,
            "the console takes no requests from other sites. Tiles and events go to those of --http-origin"
        );
    };
    let response = match *request.method() {
        Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
        _ => next.run(request).await,
    };
    let permission = [
        (ACCESS_CONTROL_ALLOW_ORIGIN, origin.as_str()),
        (ACCESS_CONTROL_ALLOW_HEADERS, "authorization, last-event-id"),
        (VARY, "origin"),
    ];
    Ok((permission, response).into_response())
}

/// The user and the password of HTTP Basic.
fn credentials(headers: &HeaderMap) -> (String, String) {
    let decoded =
        header(headers, AUTHORIZATION).and_then(|text| BASE64_STANDARD.decode(text.strip_prefix("Basic ")?).ok());
    let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
    let (user, password) = decoded.split_once(':').unwrap_or(("star", ""));
    (user.to_owned(), password.to_owned())
}

async fn log_in(console: &Console, headers: &HeaderMap) -> Result<Session> {
    let (user, password) = credentials(headers);
    Ok(console.acceptor.log_in_with(&user, &password).await?)
}

fn probe_response(problem: Option<&str>) -> Response {
    let status = if problem.is_some() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    (status, [(CONTENT_TYPE, "text/plain")], format!("{}\n", problem.unwrap_or("ok"))).into_response()
}

async fn health(State(console): State<Arc<Console>>) -> Response {
    probe_response(console.acceptor.frontend.node.why_unhealthy().await)
}

async fn ready(State(console): State<Arc<Console>>) -> Response {
    probe_response(console.acceptor.frontend.node.why_unready().await)
}

async fn no_such_page() -> Result<Response> {
    bail!(UndefinedObject, "there is no such page")
}

async fn file(uri: Uri) -> Result<Response> {
    match files::find(uri.path()) {
        Some((Content::Here(bytes), media_type)) => Ok(([(CONTENT_TYPE, media_type)], *bytes).into_response()),
        Some((Content::At(address), _)) => Ok((StatusCode::FOUND, [(LOCATION, *address)]).into_response()),
        None => no_such_page().await,
    }
}

async fn settings(State(console): State<Arc<Console>>, headers: HeaderMap) -> Result<impl IntoResponse> {
    log_in(&console, &headers).await?;
    let (user, _) = credentials(&headers);
    Ok(([(CONTENT_TYPE, JSON)], serde_json::json!({"tiles": console.tiles, "user": user}).to_string()))
}

async fn metrics(State(console): State<Arc<Console>>, headers: HeaderMap) -> Result<impl IntoResponse> {
    let mut registry = log_in(&console, &headers).await?.with_rights(|rights, _| {
        rights
            .require_unrestricted("read the metrics")
            .map(|()| stardb_session::metrics(&console.acceptor.frontend, rights))
    })?;
    registry.register("memory_limit_bytes", "The memory limit", ConstGauge::new(console.memory_limit as i64));
    if let Some(bytes) = crate::memory::resident_bytes() {
        registry.register("resident_bytes", "The process's resident memory", ConstGauge::new(bytes as i64));
    }
    if let Ok(files) = std::fs::read_dir("/proc/self/fd") {
        registry.register("open_files", "The process's files and sockets", ConstGauge::new(files.count() as i64));
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Error::internal)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text))
}

async fn tile_json(
    State(console): State<Arc<Console>>,
    Path(file): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response> {
    let (Some(name), Some(path)) = (file.strip_suffix(".json"), uri.path().strip_suffix(".json")) else {
        return no_such_page().await;
    };
    let _permit = console.acceptor.acquire_slot()?;
    let mut session = log_in(&console, &headers).await?;
    let layer = Layer::find(&mut session, name, uri.query().unwrap_or_default()).await?;
    let scheme = if console.acceptor.tls.is_some() { "https" } else { "http" };
    let host = header(&headers, HOST).unwrap_or_default();
    let filters = uri.query().map(|filters| format!("?{filters}")).unwrap_or_default();
    let tiles_url = format!("{scheme}://{host}{path}/{{z}}/{{x}}/{{y}}.mvt{filters}");
    Ok(([(CONTENT_TYPE, JSON)], layer.description(&mut session, &tiles_url).await?).into_response())
}

async fn tile(
    State(console): State<Arc<Console>>,
    Path((name, zoom, column, row)): Path<(String, String, String, String)>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let tile = Tile::parse(&zoom, &column, &row)?;
    let _permit = console.acceptor.acquire_slot()?;
    let mut session = log_in(&console, &headers).await?;
    let layer = Layer::find(&mut session, &name, uri.query().unwrap_or_default()).await?;
    Ok(([(CONTENT_TYPE, VECTOR_TILE)], layer.draw(&mut session, &tile).await?))
}

async fn post_rows(
    State(console): State<Arc<Console>>,
    Path(name): Path<String>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse> {
    let permit = console.acceptor.acquire_slot()?;
    let session = log_in(&console, &headers).await?;
    // In a task of its own, a commit is not left half done when its sender goes away.
    let posting = tokio::spawn(async move {
        let _permit = permit;
        rows::post(
            session,
            &name,
            header(&headers, CONTENT_TYPE).unwrap_or_default(),
            uri.query().unwrap_or_default(),
            body,
        )
        .await
    });
    let rows = posting.await.map_err(|_| Error::panicked())??;
    Ok(([(CONTENT_TYPE, JSON)], format!("{{\"rows\": {rows}}}\n")))
}

async fn load_file(
    State(console): State<Arc<Console>>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse> {
    // As for SQL, no page of another site can send this type.
    if header(&headers, CONTENT_TYPE) != Some("application/octet-stream") {
        bail!(ProtocolViolation, "the content type must be application/octet-stream");
    }
    let permit = console.acceptor.acquire_slot()?;
    let session = log_in(&console, &headers).await?;
    let loading = tokio::spawn(async move {
        let _permit = permit;
        upload::load(session, uri.query().unwrap_or_default(), body).await
    });
    Ok(([(CONTENT_TYPE, JSON)], loading.await.map_err(|_| Error::panicked())??))
}

/// A page of names, in their order. `star.queries` would make a row of each query to find them.
async fn query_names(State(console): State<Arc<Console>>, uri: Uri, headers: HeaderMap) -> Result<impl IntoResponse> {
    let _permit = console.acceptor.acquire_slot()?;
    let session = log_in(&console, &headers).await?;
    let parameter = |name: &str| {
        let mut pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned()).unwrap_or_default()
    };
    let most = parameter("most").parse().unwrap_or(MAX_NAMES).min(MAX_NAMES);
    let search = parameter("search").to_lowercase();
    let names = session.with_rights(|rights, snapshot| {
        let found = snapshot.query_names_after(parameter("after")).filter(|name| name.to_lowercase().contains(&search));
        let readable =
            found.filter(|name| snapshot.relation(name).is_some_and(|own| rights.has(own, Privilege::Select)));
        blocking(!search.is_empty(), || serde_json::Value::from_iter(readable.take(most)))
    });
    Ok(([(CONTENT_TYPE, JSON)], names.to_string()))
}

async fn query_events(
    State(console): State<Arc<Console>>,
    Path(name): Path<String>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let asked = uri.query().map(|query| query.strip_prefix("after=").unwrap_or(query));
    let Ok(after) = header(&headers, HeaderName::from_static("last-event-id")).or(asked).map(str::parse).transpose()
    else {
        bail!(InvalidParameterValue, "Last-Event-ID, or the parameter after, must be the seq of a message");
    };
    let permit = console.acceptor.acquire_slot()?;
    let feed = Feed::open(log_in(&console, &headers).await?, &name, after).await?;
    Ok((
        [(CONTENT_TYPE, "text/event-stream")],
        Body::from_stream(events::events(feed, permit).map(Ok::<_, Infallible>)),
    ))
}

/// The body is read only once the user is known.
async fn sql(State(console): State<Arc<Console>>, headers: HeaderMap, body: Body) -> Result<impl IntoResponse> {
    // No form can send this type, and another site's script needs a CORS permission that is never given.
    if header(&headers, CONTENT_TYPE) != Some("application/sql") {
        bail!(ProtocolViolation, "the content type must be application/sql");
    }
    let permit = console.acceptor.acquire_slot()?;
    let session = log_in(&console, &headers).await?;
    let Ok(Ok(body)) = tokio::time::timeout(REQUEST_TIME, to_bytes(body, MAX_SQL_BYTES)).await else {
        bail!(
            ProgramLimitExceeded,
            "the SQL must be at most {} MB, and arrive within {REQUEST_TIME:?}",
            MAX_SQL_BYTES >> 20
        );
    };
    let sql = Value::utf8(&body)?.to_owned();
    let memory = session.memory().reserve(memory_to_run(sql.as_bytes()))?;
    let lines = statements::run(session, sql, (permit, memory)).map(Ok::<_, Infallible>);
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}
