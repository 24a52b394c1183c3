//! Connects the commands that are ordinary clients to their server.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use pgwire::tokio::tokio_rustls::rustls;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode as Negotiation;
use tokio_postgres::tls::TlsStream;
use tokio_postgres::{Connection, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::options::{self, SslMode};

/// How long a server may be silent before it is asked whether it is there.
const CONNECT_TIME: Duration = Duration::from_secs(30);

/// Checks as much of the server's certificate as libpq does in some mode.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
            if self.checks_name {
                rustls::client::verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn read_roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.with_context(|| format!("cannot read {}", path.display()))?);
    Ok(roots)
}

pub async fn connect(options: &options::Client) -> anyhow::Result<tokio_postgres::Client> {
    let (client, connection) = open(options).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// The client works only while the connection is polled.
pub async fn open(
    options: &options::Client,
) -> anyhow::Result<(tokio_postgres::Client, Connection<Socket, impl TlsStream + Unpin + Send + use<>>)> {
    let mode = options.ssl_mode.unwrap_or(if options.tls_ca.is_some() { SslMode::VerifyFull } else { SslMode::Prefer });
    let roots = options.tls_ca.as_deref().filter(|_| mode != SslMode::Disable).map(read_roots).transpose()?;
    if roots.is_none() && mode >= SslMode::VerifyCa {
        bail!("the server's certificate cannot be verified without its authority: give --tls-ca or set PGSSLROOTCERT");
    }
    #[allow(deprecated, reason = "ring needs only a C compiler; it lacks only post-quantum key exchange")]
    let provider = Arc::new(crypto::ring::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let verifier = Arc::new(Verifier { roots, checks_name: mode == SslMode::VerifyFull, algorithms });
    let tls = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let tls = tls.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
    let mut config = tokio_postgres::Config::new();
    config.host(&options.host).port(options.port).user(&options.user);
    config.connect_timeout(CONNECT_TIME).keepalives_idle(CONNECT_TIME);
    config.ssl_mode(match mode {
        SslMode::Disable => Negotiation::Disable,
        SslMode::Allow | SslMode::Prefer => Negotiation::Prefer,
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => Negotiation::Require,
    });
    if let Ok(password) = std::env::var("PGPASSWORD") {
        config.password(password);
    }
    let connected = config.connect(MakeRustlsConnect::new(tls)).await.map_err(explained);
    connected.with_context(|| format!("cannot connect to {}:{}", options.host, options.port))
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
