//! A URL that a source polls, and a webhook.

use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::*;
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, USER_AGENT};
use hyper::{Method, Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use ring::hmac;
use stardb_functions::blocking;
use stardb_planner::connectors::period_of;
use stardb_storage::connector::ConnectorDefinition;
use tokio::time::MissedTickBehavior;
use url::Url;

use super::gtfs::Seen;
use super::run::{ANSWER_TIME, Run};
use super::sink::Receiver;
use super::source::{self, MAX_MESSAGE_BYTES};
use super::tls::{client_config, login};
use crate::messages::Message;

pub(super) struct Endpoint {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    uri: Uri,
    headers: HeaderMap,
    key: Option<hmac::Key>,
}

/// A page that is too long is cut just past the limit, for which it is then rejected.
fn unpacked(gzip: &[u8]) -> Result<Bytes> {
    let mut page = Vec::new();
    MultiGzDecoder::new(gzip).take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut page)?;
    Ok(page.into())
}

impl Endpoint {
    pub fn new(connector: &ConnectorDefinition) -> Result<Self> {
        let mut url = Url::parse(&connector.address)?;
        let mut headers = HeaderMap::from_iter([(USER_AGENT, "StarDB".parse()?)]);
        if let Some((user, password)) = login(connector, &url) {
            headers.insert(
                AUTHORIZATION,
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))).parse()?,
            );
        }
        if let Some((name, value)) = connector.option("header").and_then(|header| header.split_once(':')) {
            headers.insert(name.trim().parse::<HeaderName>()?, value.trim().parse()?);
        }
        _ = url.set_username("").and(url.set_password(None));
        let mut plain = HttpConnector::new();
        plain.enforce_http(false);
        plain.set_nodelay(true);
        let secure = HttpsConnectorBuilder::new()
            .with_tls_config(client_config(connector, &url)?)
            .https_or_http()
            .enable_http1();
        let client =
            Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(secure.wrap_connector(plain));
        let key = connector.option("secret").map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()));
        Ok(Self { client, uri: url.as_str().parse()?, headers, key })
    }

    /// The body of an answer of success. A redirection is not followed, since it would take the secrets elsewhere.
    async fn ask(&self, method: Method, headers: HeaderMap, body: Bytes) -> Result<Bytes> {
        let is_page = method == Method::GET;
        let mut request = Request::builder().method(method).uri(&self.uri).body(Full::new(body))?;
        request.headers_mut().extend(headers.into_iter().chain(self.headers.clone()));
        let answer = async {
            let response = self.client.request(request).await.context("the server is not reached")?;
            ensure!(response.status().is_success(), "the server answers {}", response.status());
            let is_gzip = response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
            let body = Limited::new(response.into_body(), MAX_MESSAGE_BYTES).collect().await;
            let body = body
                .map_err(|error| anyhow!("the answer is cut off, or over {} MB: {error}", MAX_MESSAGE_BYTES >> 20))?
                .to_bytes();
            if is_gzip && is_page { blocking(true, || unpacked(&body)) } else { Ok(body) }
        };
        tokio::time::timeout(ANSWER_TIME, answer)
            .await
            .map_err(|_| anyhow!("the server does not answer within {ANSWER_TIME:?}"))?
    }
}

impl Receiver for Endpoint {
    const AT_ONCE: usize = 1;

    async fn send(&mut self, _: &str, messages: &[Message]) -> Result<()> {
        for Message { json, .. } in messages {
            let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, "application/json".parse()?)]);
            if let Some(key) = &self.key {
                headers.insert(
                    "x-stardb-signature",
                    format!("sha256={}", hex::encode(hmac::sign(key, json.as_bytes()))).parse()?,
                );
            }
            self.ask(Method::POST, headers, json.clone().into()).await?;
        }
        Ok(())
    }
}

/// Stores each answer that differs from the one before, and of a GTFS feed each vehicle that has a new report.
pub(super) async fn poll(run: &mut Run) -> Result<()> {
    let endpoint = Endpoint::new(&run.definition)?;
    let mut ticks = tokio::time::interval(period_of(&run.definition)?);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut latest, mut seen) = (None, Seen::default());
    loop {
        ticks.tick().await;
        let answer = match endpoint.ask(Method::GET, HeaderMap::new(), Bytes::new()).await {
            Ok(answer) => answer,
            Err(error) => {
                run.report(&error).await?;
                continue;
            }
        };
        if latest.replace(answer.clone()).as_ref() == Some(&answer) {
            run.record(run.running()).await?;
            continue;
        }
        let payload =
            if run.definition.option("format") == Some("gtfs_realtime") { seen.news_of(answer) } else { answer };
        source::store(run, &[source::Message { payload, ..Default::default() }], |_| None).await?;
    }
}
