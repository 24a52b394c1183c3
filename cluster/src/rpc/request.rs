//! Typed calls between nodes. Each part of a node defines its own requests, and answers them.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use serde::Serialize;
use serde::de::DeserializeOwned;
use stardb_types::{Error, Result};
use tonic::body::Body;

use super::CALL_PATH;
use super::server::reply;

/// The limit on a request, unless the memory limit is higher: the request with a node's image has all the tables.
const MAX_REQUEST_BYTES: usize = 2 << 30;

pub(crate) trait Request: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The last part of the request's path, which must be unique.
    const NAME: &str;
    /// Rows have a connection of their own, so that they do not hold up Raft's messages.
    const CARRIES_ROWS: bool = false;
    type Reply: Serialize + DeserializeOwned + Send;
}

pub(crate) trait Handler<R: Request>: Send + Sync + 'static {
    fn handle(self: &Arc<Self>, request: R) -> impl Future<Output = Result<R::Reply>> + Send;
}

type Route = Box<dyn Fn(Bytes) -> BoxFuture<'static, Result<Vec<u8>>> + Send + Sync>;

/// The handler of each request.
#[derive(Default)]
pub(crate) struct Routes(HashMap<&'static str, Route>);

impl Routes {
    pub fn with<R: Request>(mut self, handler: &Arc<impl Handler<R>>) -> Self {
        let handler = handler.clone();
        let answer = move |bytes: Bytes| -> BoxFuture<'static, _> {
            let handler = handler.clone();
            Box::pin(async move { Ok(bincode::serialize(&handler.handle(bincode::deserialize(&bytes)?).await?)?) })
        };
        self.0.insert(R::NAME, Box::new(answer));
        self
    }

    pub fn is_call(request: &http::Request<Body>) -> bool {
        request.uri().path().starts_with(CALL_PATH)
    }

    /// Answers a call. A call that has no handler here gets the error that `unknown` makes.
    pub async fn answer(
        &self,
        request: http::Request<Body>,
        memory_limit: usize,
        unknown: fn() -> Error,
    ) -> http::Response<Body> {
        let answered = async {
            let name = request.uri().path().strip_prefix(CALL_PATH);
            let route = name.and_then(|name| self.0.get(name)).ok_or_else(unknown)?;
            let body = Limited::new(request.into_body(), MAX_REQUEST_BYTES.max(memory_limit));
            route(body.collect().await.map_err(Error::unavailable)?.to_bytes()).await
        };
        match answered.await {
            Ok(body) => reply(StatusCode::OK, body),
            Err(error) => reply(StatusCode::UNPROCESSABLE_ENTITY, bincode::serialize(&error).unwrap_or_default()),
        }
    }
}
