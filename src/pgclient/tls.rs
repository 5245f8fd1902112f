//! TLS towards a server, which checks as much as `sslmode` asks for.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error,
    PeerIncompatible, SignatureScheme,
};
use tokio_rustls::TlsConnector;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::conninfo::{Conninfo, SslMode};
use crate::auth::certificate::{Certificate, load_chain, verify_handshake};
use crate::auth::chain::{self, Holder};
use crate::auth::private_key::load_key;
use crate::auth::provider::{ALPN, provider};
use crate::auth::signature::handshake_schemes;

fn misconfigured(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

/// The file that an option names, or else the one in `~/.postgresql` if it exists.
fn file(conninfo: &Conninfo, given: &Option<PathBuf>, default: &str) -> Option<PathBuf> {
    let default = || Some(conninfo.home.as_ref()?.join(".postgresql").join(default));
    given.clone().or_else(|| default().filter(|p| p.exists()))
}

/// The trusted roots. `None` if there are none and `sslmode` does not require any.
fn roots(conninfo: &Conninfo) -> PgResult<Option<Vec<CertificateDer<'static>>>> {
    let missing = || misconfigured("there is no root certificate to verify the server with");
    match file(conninfo, &conninfo.sslrootcert, "root.crt") {
        Some(path) if path == Path::new("system") => {
            let found = rustls_native_certs::load_native_certs();
            if !found.certs.is_empty() {
                return Ok(Some(found.certs));
            }
            let hint = "Install the system's CA certificates, or name a file in SSL_CERT_FILE.";
            let mut error = missing().with_hint(hint);
            error.detail = found.errors.first().map(|cause| format!("{cause}."));
            Err(error)
        }
        None if conninfo.sslmode >= SslMode::VerifyCa => {
            Err(missing().with_hint("Name a file, or \"system\", in sslrootcert."))
        }
        path => path.map(|path| load_chain(&path)).transpose(),
    }
}

/// Reads the certificates, so it does blocking I/O.
pub fn connector(conninfo: &Conninfo, presents_certificate: bool) -> PgResult<TlsConnector> {
    let verifier = CertificateVerifier {
        roots: roots(conninfo)?,
        check_name: conninfo.sslmode == SslMode::VerifyFull,
    };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| misconfigured(format!("could not set up SSL: {error}")))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let chain =
        file(conninfo, &conninfo.sslcert, "postgresql.crt").filter(|_| presents_certificate);
    let mut config = match (chain, file(conninfo, &conninfo.sslkey, "postgresql.key")) {
        (Some(chain), Some(key)) => {
            let key = load_key(load_chain(&chain)?, &key)?;
            builder.with_client_cert_resolver(Arc::new(key))
        }
        (Some(_), None) => return Err(misconfigured("sslcert needs an sslkey")),
        (None, _) => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.to_vec()];
    Ok(Arc::new(config).into())
}

/// Whether libpq's handshake would have failed as ours did, because one side distrusts the other
/// or the server's TLS is too old. Any other failure may be for an algorithm that only we lack.
pub fn fails_libpq_too(error: &io::Error) -> bool {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateRevoked};
    use AlertDescription::{ProtocolVersion, UnknownCA};
    use CertificateError::{Expired, InvalidPurpose, NotValidYet, UnknownIssuer};
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(fault)) => {
            matches!(
                fault,
                UnknownIssuer | Expired | NotValidYet | InvalidPurpose
            )
        }
        Some(Error::AlertReceived(alert)) => matches!(
            alert,
            BadCertificate | CertificateExpired | CertificateRevoked | UnknownCA | ProtocolVersion
        ),
        Some(Error::PeerIncompatible(PeerIncompatible::ServerDoesNotSupportTls12Or13)) => true,
        _ => false,
    }
}

#[derive(Debug)]
struct CertificateVerifier {
    /// As in libpq, the chain is verified in every `sslmode` if roots are configured.
    roots: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<Certificate<'a>, Error> {
    Certificate::parse(der).ok_or(CertificateError::BadEncoding.into())
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            chain::verify(Holder::Server, roots, der, intermediates, now)?;
        }
        if self.check_name && !parse(der)?.names(&host.to_str()) {
            return Err(Error::InvalidCertificate(CertificateError::NotValidForName));
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_handshake(der, false, message, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_handshake(der, true, message, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        handshake_schemes()
    }
}

/// The cause of a failed handshake in words. rustls prints some causes as Rust values.
pub fn describe(error: &io::Error, host: &str) -> String {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::Other(cause))) => cause.to_string(),
        Some(Error::InvalidCertificate(CertificateError::NotValidForName)) => {
            format!("the server's certificate is not valid for name \"{host}\"")
        }
        _ => error.to_string(),
    }
}
