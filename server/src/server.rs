//! Opens the node, and accepts connections until the process is told to stop.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use pgwire::tokio::tokio_rustls::rustls::pki_types::pem::PemObject;
use pgwire::tokio::tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use pgwire::tokio::tokio_rustls::rustls::{ServerConfig, crypto};
use stardb_cluster::{Node, PeerOptions, PeerTls, Verifier};
use stardb_storage as storage;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::console::Console;
use crate::options::{Clock, Http, Serve};
use crate::protocol::{Gate, Tls};

/// The pause after a failed accept, which usually means that no file descriptor is free.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How long commits that are under way get to finish, and clients to hear of it.
const STOP_TIME: Duration = Duration::from_secs(5);
const DEFAULT_HTTP: &str = "127.0.0.1:7828";

pub struct Server {
    console: Option<SocketAddr>,
    listener: TcpListener,
    gate: Arc<Gate>,
    signals: [Signal; 2],
}

impl Server {
    pub async fn start(options: &Serve) -> anyhow::Result<Self> {
        if !options.listen.ip().is_loopback() && options.password.is_none() {
            bail!("{} is not a loopback address, so a password is needed: set STARDB_PASSWORD", options.listen);
        }
        let tls = options
            .tls_cert
            .as_deref()
            .zip(options.tls_key.as_deref())
            .map(|(chain, key)| tls_acceptor(chain, key))
            .transpose()?;
        let listener =
            TcpListener::bind(options.listen).await.with_context(|| format!("cannot listen on {}", options.listen))?;
        let http = console_listener(options).await?;
        let memory_limit = options.memory_limit.unwrap_or_else(|| crate::memory::total_memory() / 2);
        crate::memory::reserve();
        let node = Node::open(
            storage::Options {
                directory: (!options.in_memory).then(|| options.data_dir.clone()),
                snapshot_interval: Some(options.snapshot_interval).filter(|interval| !interval.is_zero()),
                clock: match options.clock {
                    Clock::Manual => storage::Clock::manual(),
                    Clock::Real => storage::Clock::real(),
                },
                memory_limit,
            },
            peer_options(options)?,
            Some(options.slow_query).filter(|slow| !slow.is_zero()),
        )
        .await
        .map_err(with_hint)?;
        if let Some(address) = &options.join {
            node.join(address).await.map_err(with_hint).with_context(|| format!("cannot join {address}"))?;
        }
        node.peer_address().inspect(|address| tracing::info!(%address, "open to peers"));
        let gate = Arc::new(Gate::new(node, options.password.as_deref().map(Verifier::new), tls));
        let console = http.as_ref().map(TcpListener::local_addr).transpose()?;
        if let Some((http, address)) = http.zip(console) {
            let (hosts, tiles) = (options.console.http_host.clone(), options.console.tiles.clone());
            tokio::spawn(Console { gate: gate.clone(), hosts, tiles, memory_limit }.run(http));
            tracing::info!("the console is at {}://{address}", if gate.tls.is_some() { "https" } else { "http" });
        }
        crate::memory::manage(&gate.node, memory_limit);
        let signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        tracing::info!(address = %listener.local_addr()?, "listening");
        Ok(Self { console, listener, gate, signals })
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.gate.node
    }

    pub fn console(&self) -> Option<SocketAddr> {
        self.console
    }

    pub fn address(&self) -> anyhow::Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    pub async fn run(self) -> anyhow::Result<()> {
        let [mut interrupt, mut terminate] = self.signals;
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, client)) => _ = tokio::spawn(self.gate.clone().serve(socket, client)),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
            }
        }
        tracing::info!("stopping");
        drop(self.listener);
        let (sessions, start) = (&self.gate.node.sessions, Instant::now());
        sessions.close();
        while !self.gate.is_empty() && start.elapsed() < STOP_TIME {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}

async fn console_listener(options: &Serve) -> anyhow::Result<Option<TcpListener>> {
    Ok(match options.console.http {
        Some(Http::Off) => None,
        // A browser sends the password itself, where SCRAM sends only a proof of it.
        Some(Http::At(address))
            if !address.ip().is_loopback() && (options.password.is_none() || options.tls_cert.is_none()) =>
        {
            bail!("{address} is not a loopback address, so the console needs STARDB_PASSWORD and --tls-cert")
        }
        Some(Http::At(address)) => {
            Some(TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?)
        }
        None => {
            let bound = TcpListener::bind(DEFAULT_HTTP).await;
            bound
                .inspect_err(
                    |error| tracing::warn!(%error, "no console at {DEFAULT_HTTP}: give --http another address"),
                )
                .ok()
        }
    })
}

fn with_hint(error: stardb_planner::Error) -> anyhow::Error {
    anyhow::anyhow!("{error}{}", error.hint.as_ref().map_or(String::new(), |hint| format!(". {hint}")))
}

fn peer_options(options: &Serve) -> anyhow::Result<PeerOptions> {
    let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let tls = match (&options.tls_cert, &options.tls_key, &options.peer_ca) {
        (Some(chain), Some(key), Some(authority)) => {
            Some(PeerTls { certificate: read(chain)?, key: read(key)?, authority: read(authority)? })
        }
        _ => None,
    };
    // A peer can read everything, so where clients need a password, peers need no less.
    let secret = options.peer_secret.clone().or_else(|| options.password.clone());
    Ok(PeerOptions { listen: options.peer, advertise: options.advertise.clone(), secret, tls })
}

fn tls_acceptor(chain: &Path, key: &Path) -> anyhow::Result<Tls> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.with_context(|| format!("cannot read the certificate {}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read the key {}", key.display()))?;
    #[allow(deprecated, reason = "ring needs only a C compiler; it lacks only post-quantum key exchange")]
    let builder = ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?;
    let mut config =
        builder.with_no_client_auth().with_single_cert(certificates, key).context("cannot use the certificate")?;
    let http = Arc::new(config.clone()).into();
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(Tls { http, postgres: Arc::new(config).into() })
}
