//! The HTTP port: takes connections, and hands their requests to the [`routes`].

mod events;
mod files;
mod routes;
mod rows;
mod statements;
mod tiles;
mod upload;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::either::Either;

pub use self::routes::Console;
use crate::protocol::{ACCEPT_PAUSE, Acceptor, keep_alive};

const MAX_CONNECTIONS: usize = 500;
const REQUEST_TIME: Duration = Duration::from_secs(30);

/// `axum::serve` limits neither the connections nor the time for a request's head, so the connections are hyper's.
pub async fn serve(console: Console, listener: TcpListener) {
    let acceptor = console.acceptor.clone();
    let router = routes::router(console);
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if let Ok(permit) = connections.clone().try_acquire_owned() {
            let serving = serve_connection(acceptor.clone(), router.clone(), socket);
            tokio::spawn(async move {
                serving.await;
                drop(permit);
            });
        }
    }
}

async fn serve_connection(acceptor: Arc<Acceptor>, router: Router, socket: TcpStream) -> Option<()> {
    socket.set_nodelay(true).and_then(|()| keep_alive(&socket)).ok()?;
    let socket = match &acceptor.tls {
        Some(tls) => Either::Left(timeout(REQUEST_TIME, tls.http.accept(socket)).await.ok()?.ok()?),
        None => Either::Right(socket),
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIME);
    http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router)).await.ok()
}
