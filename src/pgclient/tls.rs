//! TLS towards a server, which checks as much as `sslmode` asks for.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tokio_rustls::TlsConnector;
use walrelay_proto::{PgError, PgResult, SqlState};

use super::conninfo::{Conninfo, SslMode};
use crate::auth::certificate::{self, Certificate};

const SYSTEM_ROOTS: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
];

fn misconfigured(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

/// The file that an option names, or else the one in `~/.postgresql` if it exists.
fn file(conninfo: &Conninfo, given: &Option<PathBuf>, default: &str) -> Option<PathBuf> {
    let default = || Some(conninfo.home.as_ref()?.join(".postgresql").join(default));
    given.clone().or_else(|| default().filter(|p| p.exists()))
}

/// `None` only where `sslmode` can do without.
fn roots_file(conninfo: &Conninfo) -> PgResult<Option<PathBuf>> {
    let missing = || misconfigured("there is no root certificate to verify the server with");
    match file(conninfo, &conninfo.sslrootcert, "root.crt") {
        Some(path) if path == Path::new("system") => {
            let named = std::env::var_os("SSL_CERT_FILE").filter(|name| !name.is_empty());
            let usual = || SYSTEM_ROOTS.iter().map(PathBuf::from).find(|p| p.exists());
            let hint = "Install the system's CA certificates, or name a file in SSL_CERT_FILE.";
            let found = named.map(PathBuf::from).or_else(usual);
            found.map(Some).ok_or_else(|| missing().with_hint(hint))
        }
        None if conninfo.sslmode >= SslMode::VerifyCa => {
            Err(missing().with_hint("Name a file, or \"system\", in sslrootcert."))
        }
        path => Ok(path),
    }
}

/// Reads the certificates, so it can wait on the disk.
pub fn connector(conninfo: &Conninfo, presents_certificate: bool) -> PgResult<TlsConnector> {
    let provider = certificate::provider();
    let verifier = Verifier {
        roots: roots_file(conninfo)?
            .map(|path| certificate::load_chain(&path))
            .transpose()?,
        check_name: conninfo.sslmode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| misconfigured(format!("could not set up SSL: {error}")))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let chain =
        file(conninfo, &conninfo.sslcert, "postgresql.crt").filter(|_| presents_certificate);
    let mut config = match (chain, file(conninfo, &conninfo.sslkey, "postgresql.key")) {
        (Some(chain), Some(key)) => {
            let key = certificate::load_key(certificate::load_chain(&chain)?, &key)?;
            builder.with_client_cert_resolver(Arc::new(key))
        }
        (Some(_), None) => return Err(misconfigured("sslcert needs an sslkey")),
        (None, _) => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![certificate::ALPN.to_vec()];
    Ok(Arc::new(config).into())
}

#[derive(Debug)]
struct Verifier {
    /// As in libpq, roots that are there are used in every mode.
    roots: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<Certificate<'a>, Error> {
    Certificate::parse(der).ok_or(CertificateError::BadEncoding.into())
}

fn is_signed_by<'a>(
    signer: &Certificate<'_>,
    mut algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    algorithms.any(|algorithm| {
        *algorithm.public_key_alg_id() == *signer.key_algorithm
            && (algorithm.verify_signature(signer.key, message, signature)).is_ok()
    })
}

/// A wildcard stands for exactly one label.
fn name_matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

impl Verifier {
    fn check_chain(
        &self,
        roots: &[CertificateDer<'static>],
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = parse(der)?;
        let is_root = roots.iter().any(|root| root == der);
        if !is_root && !leaf.is_version_1 {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let (leaf, all) = (ParsedCertificate::try_from(der)?, self.algorithms.all);
            return verify_server_cert_signed_by_trust_anchor(
                &leaf,
                &store,
                intermediates,
                now,
                all,
            );
        }
        // What rustls cannot judge is trusted only if the file holds it or its direct issuer.
        let issued = |root: Certificate<'_>| {
            let all = self.algorithms.all.iter();
            let named = all.filter(|a| *a.signature_alg_id() == *leaf.signature_algorithm);
            root.subject == leaf.issuer && is_signed_by(&root, named, leaf.signed, leaf.signature)
        };
        if !is_root
            && !roots
                .iter()
                .filter_map(|der| Certificate::parse(der))
                .any(issued)
        {
            return Err(CertificateError::UnknownIssuer.into());
        }
        let now = jiff::Timestamp::from_second(now.as_secs() as i64);
        if !now.is_ok_and(|now| leaf.is_valid_at(now)) {
            return Err(CertificateError::Expired.into());
        }
        Ok(())
    }

    /// Tries the first `choices` of the algorithms that the signature's scheme can mean.
    fn check_handshake(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
        choices: usize,
    ) -> Result<HandshakeSignatureValid, Error> {
        let schemes = self.algorithms.mapping.iter();
        let algorithms = schemes
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| algorithms.iter().take(choices));
        is_signed_by(&parse(der)?, algorithms, message, signed.signature())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            self.check_chain(roots, der, intermediates, now)?;
        }
        if self.check_name {
            match parse(der)?.fallback_name() {
                Some(name) if name_matches(name, &host.to_str()) => {}
                Some(_) => return Err(CertificateError::NotValidForName.into()),
                None => verify_server_name(&ParsedCertificate::try_from(der)?, host)?,
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_handshake(message, der, signed, usize::MAX)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        use SignatureScheme::{RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512};
        // TLS 1.3 forbids these in a handshake, and ties each of the others to one curve.
        let forbidden = [RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512];
        let choices = usize::from(!forbidden.contains(&signed.scheme));
        self.check_handshake(message, der, signed, choices)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
