//! Connects the commands that are ordinary clients to their server.

use std::sync::Arc;

use anyhow::Context;
use pgwire::tokio::tokio_rustls::rustls::pki_types::CertificateDer;
use pgwire::tokio::tokio_rustls::rustls::pki_types::pem::PemObject;
use pgwire::tokio::tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::options;

pub async fn connect(options: &options::Client) -> anyhow::Result<tokio_postgres::Client> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = &options.tls_ca {
        let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        roots.add_parsable_certificates(certificates.with_context(|| format!("cannot read {}", path.display()))?);
    }
    #[allow(deprecated, reason = "ring needs only a C compiler; it lacks only post-quantum key exchange")]
    let tls = ClientConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()));
    let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
    let mut config = tokio_postgres::Config::new();
    config.host(&options.host).port(options.port).user(&options.user);
    config.ssl_mode(if options.tls_ca.is_some() { SslMode::Require } else { SslMode::Disable });
    if let Ok(password) = std::env::var("PGPASSWORD") {
        config.password(password);
    }
    let connected = config.connect(MakeRustlsConnect::new(tls)).await.map_err(explained);
    let (client, connection) =
        connected.with_context(|| format!("cannot connect to {}:{}", options.host, options.port))?;
    tokio::spawn(connection);
    Ok(client)
}

/// A server's error as its own words, with their detail and hint.
pub fn explained(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(error) => {
            let lines: Vec<_> = [Some(error.message()), error.detail(), error.hint()].into_iter().flatten().collect();
            anyhow::anyhow!("{}", lines.join("\n"))
        }
        None => error.into(),
    }
}
