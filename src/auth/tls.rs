//! TLS towards clients: the server's certificate, and the check of theirs.
//!
//! With `ssl_ca_file` every client is asked for a certificate. As in PostgreSQL, the handshake
//! goes on without one and fails on a bad one. A rule in `hba_file` decides who must have one.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tokio_rustls::TlsAcceptor;
use walrelay_wire::{PgError, PgResult, SqlState};
use x509_cert::der::Encode;

use super::certificate::{Certificate, load_chain, unusable, verify_handshake};
use super::chain::{self, Holder};
use super::private_key::load_key;
use super::provider::{ALPN, provider};
use super::signature::handshake_schemes;
use crate::settings::Settings;

#[derive(Clone)]
pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// What a SCRAM login is bound to.
    pub certificate_hash: Option<Vec<u8>>,
    authorities: Option<Arc<Authorities>>,
}

fn misconfigured(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

impl Tls {
    /// `None` if the settings ask for no TLS. Does blocking I/O.
    pub fn load(settings: &Settings) -> PgResult<Option<Tls>> {
        let (chain, key) = match (&settings.ssl_cert_file, &settings.ssl_key_file) {
            (Some(chain), Some(key)) => (load_chain(chain)?, key),
            (None, None) if !settings.ssl_required && settings.ssl_ca_file.is_none() => {
                return Ok(None);
            }
            _ => {
                let message = "SSL needs both ssl_cert_file and ssl_key_file to be set";
                return Err(misconfigured(message));
            }
        };
        let certificate_hash = Certificate::parse(&chain[0]).and_then(|c| c.end_point_hash());
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| misconfigured(format!("could not set up SSL: {error}")))?;
        let authorities = settings.ssl_ca_file.as_deref().map(Authorities::load);
        let authorities = authorities.transpose()?.map(Arc::new);
        let builder = match authorities.clone() {
            Some(authorities) => builder.with_client_cert_verifier(authorities),
            None => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(Arc::new(load_key(chain, key)?));
        config.alpn_protocols = vec![ALPN.to_vec()];
        // PostgreSQL's clients never resume a session, and a resumed one would skip the check of
        // the client's certificate.
        config.send_tls13_tickets = 0;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Some(Tls {
            acceptor: Arc::new(config).into(),
            certificate_hash,
            authorities,
        }))
    }

    /// The client's own certificate, if these authorities have issued it. The handshake may have
    /// gone by others, before a reload.
    pub fn certified<'a>(&self, chain: &'a [CertificateDer<'_>]) -> Option<Certificate<'a>> {
        let (leaf, issuers) = chain.split_first()?;
        let authorities = self.authorities.as_ref()?;
        (authorities.verify_client_cert(leaf, issuers, UnixTime::now())).ok()?;
        Certificate::parse(leaf)
    }
}

/// The cause of a failed handshake in words. rustls prints some causes as Rust values.
pub fn describe(error: &io::Error) -> String {
    use CertificateError::{Expired, InvalidPurpose, NotValidYet, Other, UnknownIssuer};
    let Some(Error::InvalidCertificate(fault)) = error.get_ref().and_then(|it| it.downcast_ref())
    else {
        return error.to_string();
    };
    let cause = match fault {
        UnknownIssuer => "no authority in ssl_ca_file has issued it".into(),
        Expired => "it or one of its issuers has expired".into(),
        NotValidYet => "it or one of its issuers is not valid yet".into(),
        InvalidPurpose => "it or one of its issuers is made out for another use".into(),
        Other(cause) => cause.to_string(),
        _ => fault.to_string(),
    };
    format!("the client's certificate is refused: {cause}")
}

/// The certificates of `ssl_ca_file`.
#[derive(Debug)]
struct Authorities {
    roots: Vec<CertificateDer<'static>>,
    /// Sent to the client, which may have several certificates to choose from.
    subjects: Vec<DistinguishedName>,
}

impl Authorities {
    fn load(path: &Path) -> PgResult<Authorities> {
        let roots = load_chain(path)?;
        let subject = |der: &CertificateDer<'_>| {
            let subject = Certificate::parse(der)?.fields().subject().to_der().ok()?;
            Some(DistinguishedName::from(subject))
        };
        let subjects = roots.iter().map(subject).collect::<Option<Vec<_>>>();
        let mut subjects = subjects
            .ok_or_else(|| unusable("root certificate file", path, "it has a damaged entry"))?;
        // The request must fit in one record. Without the list, a client sends what it has.
        if subjects.iter().map(|it| it.as_ref().len()).sum::<usize>() > 8192 {
            subjects.clear();
        }
        Ok(Authorities { roots, subjects })
    }
}

impl ClientCertVerifier for Authorities {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        chain::verify(Holder::Client, &self.roots, leaf, intermediates, now)?;
        Ok(ClientCertVerified::assertion())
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
