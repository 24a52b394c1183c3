//! Opens the node, and accepts connections until the process is told to stop.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use pgwire::api::auth::sasl::scram::ScramServerAuth;
use pgwire::tokio::tokio_rustls::rustls::pki_types::pem::PemObject;
use pgwire::tokio::tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use pgwire::tokio::tokio_rustls::rustls::{ServerConfig, crypto};
use stardb_cluster::{PeerOptions, PeerTls};
use stardb_session::{Frontend, Verifier};
use stardb_storage::{self as storage, vital};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::http::Console;
use crate::options::{Clock, Http, Serve};
use crate::protocol::{ACCEPT_PAUSE, Acceptor, Tls};

const DEFAULT_SPILL_LIMIT: u64 = 100 << 30;

/// How long commits that are under way get to finish, and clients to hear of it.
const STOP_TIME: Duration = Duration::from_secs(5);
const DEFAULT_HTTP: &str = "127.0.0.1:7828";

pub struct Server {
    console: Option<SocketAddr>,
    listener: TcpListener,
    acceptor: Arc<Acceptor>,
    /// Cancelled when the process is told to stop.
    stopping: CancellationToken,
}

/// Until `started` is cancelled no client has been told anything, so a signal ends the process at once.
fn watch_signals(started: CancellationToken) -> anyhow::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stopping = CancellationToken::new();
    let guard = stopping.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if !started.is_cancelled() {
            tracing::info!("stopping before the start is complete");
            std::process::exit(0);
        }
        drop(guard);
    });
    Ok(stopping)
}

impl Server {
    pub async fn start(options: &Serve) -> anyhow::Result<Self> {
        let started = CancellationToken::new();
        let stopping = watch_signals(started.clone())?;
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
        let total_memory = crate::memory::total_memory()?;
        let memory_limit = options.memory_limit.unwrap_or(total_memory / 2);
        crate::memory::reserve(total_memory);
        let frontend = Frontend::open(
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
        let node = frontend.node.clone();
        if let Some(folder) = node.database.spill_folder() {
            node.runtime
                .allow_spilling(folder, options.spill_limit.map_or(DEFAULT_SPILL_LIMIT, |limit| limit as u64))?;
        }
        if let Some(address) = &options.join {
            node.join(address).await.map_err(with_hint).with_context(|| format!("cannot join {address}"))?;
        }
        if let Some(address) = node.peer_address() {
            tracing::info!(%address, "open to peers");
        }
        let acceptor = Arc::new(Acceptor::new(frontend, options.password.as_deref().map(Verifier::new), tls));
        let console = http.as_ref().map(TcpListener::local_addr).transpose()?;
        if let Some((http, address)) = http.zip(console) {
            let hosts = options.console.http_host.clone();
            let origins = options.console.http_origin.clone();
            let tiles = options.console.tiles.clone();
            let serving = tokio::spawn(crate::http::serve(
                Console { acceptor: acceptor.clone(), hosts, origins, tiles, memory_limit },
                http,
            ));
            tokio::spawn(async {
                if let Err(error) = serving.await
                    && error.is_panic()
                {
                    vital::exit(error);
                }
            });
            tracing::info!("the console is at {}://{address}", if acceptor.tls.is_some() { "https" } else { "http" });
        }
        tokio::spawn(crate::connectors::supervise(acceptor.frontend.clone(), stopping.clone()));
        crate::memory::manage(&node, memory_limit);
        started.cancel();
        tracing::info!(address = %listener.local_addr()?, "listening");
        Ok(Self { console, listener, acceptor, stopping })
    }

    pub fn frontend(&self) -> &Arc<Frontend> {
        &self.acceptor.frontend
    }

    pub fn console(&self) -> Option<SocketAddr> {
        self.console
    }

    pub fn address(&self) -> anyhow::Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    pub async fn run(self) -> anyhow::Result<()> {
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((socket, client)) => _ = tokio::spawn(self.acceptor.clone().serve(socket, client)),
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
                () = self.stopping.cancelled() => break,
            }
        }
        tracing::info!("stopping");
        drop(self.listener);
        let sessions = &self.acceptor.frontend.sessions;
        let start = Instant::now();
        sessions.close();
        while !self.acceptor.is_empty() && start.elapsed() < STOP_TIME {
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

fn with_hint(error: stardb_types::Error) -> anyhow::Error {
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

/// Whether a certificate's signature names the hash by which a login is bound to it (RFC 5929): RSA's or ECDSA's with
/// SHA-2. A client that is offered binding to any other fails.
fn can_bind_channel(certificate: &CertificateDer) -> bool {
    const RSA: [&str; 3] = ["1.2.840.113549.1.1.11", "1.2.840.113549.1.1.12", "1.2.840.113549.1.1.13"];
    const ECDSA: [&str; 3] = ["1.2.840.10045.4.3.2", "1.2.840.10045.4.3.3", "1.2.840.10045.4.3.4"];
    let algorithm = Certificate::from_der(certificate).map(|parsed| parsed.signature_algorithm().oid.to_string());
    algorithm.is_ok_and(|algorithm| [RSA, ECDSA].as_flattened().contains(&algorithm.as_str()))
}

fn tls_acceptor(chain: &Path, key: &Path) -> anyhow::Result<Tls> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.with_context(|| format!("cannot read the certificate {}", chain.display()))?;
    let mut scram =
        certificates.first().filter(|certificate| can_bind_channel(certificate)).map(|_| ScramServerAuth::new());
    if let Some(scram) = &mut scram {
        scram.configure_certificate(&std::fs::read(chain)?)?;
    }
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read the key {}", key.display()))?;
    #[allow(deprecated, reason = "ring needs only a C compiler; it lacks only post-quantum key exchange")]
    let builder = ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?;
    let mut config =
        builder.with_no_client_auth().with_single_cert(certificates, key).context("cannot use the certificate")?;
    let http = Arc::new(config.clone()).into();
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(Tls { http, postgres: Arc::new(config).into(), scram })
}
