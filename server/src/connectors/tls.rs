//! What a connector trusts, and whom it logs in as.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;
use pgwire::tokio::tokio_rustls::rustls::pki_types::CertificateDer;
use pgwire::tokio::tokio_rustls::rustls::pki_types::pem::PemObject;
use pgwire::tokio::tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use stardb_storage::connector::ConnectorDefinition;
use url::Url;

/// Verifies the server against the connector's own authority, or else against the system's.
pub(super) fn client_config(connector: &ConnectorDefinition, url: &Url) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if url.scheme().ends_with('s') {
        roots.add_parsable_certificates(match connector.option("ca") {
            Some(text) => {
                CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().context("ca is not PEM")?
            }
            None => rustls_native_certs::load_native_certs().certs,
        });
        ensure!(!roots.is_empty(), "no certificate authority is known. Give one as PEM text in the option ca");
    }
    #[allow(deprecated, reason = "ring needs only a C compiler; it lacks only post-quantum key exchange")]
    let provider = Arc::new(crypto::ring::default_provider());
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}

/// The user and the password, from the options or else from the URL.
pub(super) fn login(connector: &ConnectorDefinition, url: &Url) -> Option<(String, String)> {
    let [user, password] =
        [("user", url.username()), ("password", url.password().unwrap_or_default())].map(|(option, in_url)| {
            connector
                .option(option)
                .map_or_else(|| percent_decode_str(in_url).decode_utf8_lossy().into_owned(), str::to_owned)
        });
    (!user.is_empty() || !password.is_empty()).then_some((user, password))
}
