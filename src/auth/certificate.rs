//! Certificates: PEM files, and the X.509 fields that rustls does not hand out.
//!
//! PostgreSQL's manual has its readers make certificates that are of version 1, or self-signed, or
//! name their host in the subject only. rustls reads none of those, and libpq accepts all.

use std::net::IpAddr;
use std::path::Path;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};
use walrelay_wire::{PgError, PgResult, SqlState};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{AnyRef, Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::signature::{self, Algorithm, Hash, PublicKey};

pub(super) fn unusable(what: &str, path: &Path, cause: impl std::fmt::Display) -> PgError {
    let message = format!("could not load {what} \"{}\": {cause}", path.display());
    PgError::new(SqlState::CONFIG_FILE_ERROR, message)
}

/// The certificates of a PEM file, of which there is at least one.
pub fn load_chain(path: &Path) -> PgResult<Vec<CertificateDer<'static>>> {
    let fail = |cause: String| unusable("certificate file", path, cause);
    let pem = std::fs::read(path).map_err(|error| fail(error.to_string()))?;
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
    chain
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| fail("it holds no certificate in PEM format".into()))
}

/// [`Certificate::verify_handshake`] in the form that rustls asks of a verifier.
pub fn verify_handshake(
    der: &[u8],
    is_tls13: bool,
    message: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let certificate = Certificate::parse(der).ok_or(CertificateError::BadEncoding)?;
    certificate.verify_handshake(signed.scheme, is_tls13, message, signed.signature())?;
    Ok(HandshakeSignatureValid::assertion())
}

pub struct Certificate<'a> {
    der: &'a [u8],
    /// `Raw` takes overlong serial numbers, as OpenSSL does.
    parsed: CertificateInner<Raw>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Certificate<'a>> {
        let parsed = CertificateInner::from_der(der).ok()?;
        Some(Certificate { der, parsed })
    }

    pub fn fields(&self) -> &TbsCertificateInner<Raw> {
        self.parsed.tbs_certificate()
    }

    pub(super) fn key(&self) -> Result<PublicKey<'_>, CertificateError> {
        PublicKey::of(self.fields().subject_public_key_info())
    }

    /// Checks a signature that this certificate's key made in a TLS handshake.
    pub fn verify_handshake(
        &self,
        scheme: SignatureScheme,
        is_tls13: bool,
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), CertificateError> {
        let key = self.key()?;
        let algorithm = key.handshake_algorithm(scheme, is_tls13);
        let algorithm = algorithm.ok_or(CertificateError::BadSignature)?;
        key.verify(algorithm, message, signature)
    }

    /// Fails with `UnknownIssuer` unless `issuer` has the name and the key that signed this.
    pub fn verify_issuer(&self, issuer: &Certificate<'_>) -> Result<(), CertificateError> {
        // As in OpenSSL, neither case nor the type of a string tells two names apart.
        let (wanted, found) = (self.fields().issuer(), issuer.fields().subject());
        if !wanted.to_string().eq_ignore_ascii_case(&found.to_string()) {
            return Err(CertificateError::UnknownIssuer);
        }
        let named = self.parsed.signature_algorithm();
        let algorithm = Algorithm::named(named)
            .ok_or_else(|| signature::unsupported("signature algorithm", named.oid))?;
        // The signed bytes as they came. Encoding the parsed fields again could change them.
        let parts = Vec::<AnyRef<'_>>::from_der(self.der).ok();
        let signed = parts.and_then(|parts| parts.first()?.to_der().ok());
        let signed = signed.ok_or(CertificateError::BadEncoding)?;
        let signature = self.parsed.signature().raw_bytes();
        (issuer.key()?.verify(algorithm, &signed, signature))
            .map_err(|_| CertificateError::UnknownIssuer)
    }

    /// The channel binding `tls-server-end-point` (RFC 5929), if the signature names one hash.
    pub fn end_point_hash(&self) -> Option<Vec<u8>> {
        let named = self.parsed.signature_algorithm();
        let hash = match signature::uses_broken_hash(named) {
            true => Hash::Sha256,
            false => Algorithm::named(named)?.hash()?,
        };
        Some(hash.of(self.der))
    }

    /// Whether it is made out to `host`. As in libpq, the subject's common name counts only if no
    /// alternative name is of the host's kind, be that a name or an address.
    pub fn names(&self, host: &str) -> bool {
        let Ok(alternatives) = self.fields().get_extension::<SubjectAltName>() else {
            return false;
        };
        let address = host.parse().ok().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let mut subject_counts = true;
        for name in alternatives.iter().flat_map(|(_, names)| &names.0) {
            let (matches, is_hosts_kind) = match name {
                GeneralName::DnsName(name) => {
                    (name_matches(name.as_str(), host), address.is_none())
                }
                GeneralName::IpAddress(octets) => (
                    address.as_deref() == Some(octets.as_bytes()),
                    address.is_some(),
                ),
                _ => continue,
            };
            if matches {
                return true;
            }
            subject_counts &= !is_hosts_kind;
        }
        subject_counts && (self.common_name()).is_some_and(|name| name_matches(name, host))
    }

    /// The first common name, unless it is not plain text.
    pub fn common_name(&self) -> Option<&str> {
        (self.common_names().next().flatten()).filter(|name| !name.contains('\0'))
    }

    /// The subject as `openssl x509 -nameopt RFC2253` prints it, which is what `clientname=DN` maps.
    pub fn subject(&self) -> String {
        let parts = self.fields().subject().iter_rdn().map(|part| {
            let mut attributes = Vec::from_iter(part.iter().map(as_openssl_prints));
            attributes.reverse();
            attributes.join("+")
        });
        let mut parts = Vec::from_iter(parts);
        parts.reverse();
        parts.join(",")
    }

    /// The common names to which a CA's name constraints apply. As in OpenSSL, those are the ones
    /// that read as a host name of several labels, and only if there is no alternative DNS name.
    pub fn hosts_in_subject(&self) -> Vec<&str> {
        let is_dns = |name: &GeneralName| matches!(name, GeneralName::DnsName(_));
        if let Ok(Some((_, names))) = self.fields().get_extension::<SubjectAltName>()
            && names.0.iter().any(is_dns)
        {
            return Vec::new();
        }
        let is_label = |label: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
            !label.is_empty() && label.trim_matches('-') == label && label.chars().all(is_allowed)
        };
        let names = self.common_names().flatten().map(without_root);
        (names.filter(|name| name.contains('.') && name.split('.').all(is_label))).collect()
    }

    /// `None` stands for one that is not UTF-8.
    fn common_names(&self) -> impl Iterator<Item = Option<&str>> {
        let subject = self.fields().subject().iter();
        let names = subject.filter(|attribute| attribute.oid == COMMON_NAME);
        names.map(|name| str::from_utf8(name.value.value()).ok())
    }

    pub fn check_validity(&self, now: UnixTime) -> Result<(), CertificateError> {
        let validity = self.fields().validity();
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            Err(CertificateError::NotValidYet)
        } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            Err(CertificateError::Expired)
        } else {
            Ok(())
        }
    }
}

fn as_openssl_prints(attribute: &AttributeTypeAndValue) -> String {
    let text = attribute.to_string();
    let (key, value) = text.split_once('=').unwrap_or_default();
    let key = match &*attribute.oid.to_string() {
        "1.2.840.113549.1.9.1" => "emailAddress",
        "2.5.4.5" => "serialNumber",
        "2.5.4.9" => "street",
        "2.5.4.12" => "title",
        "2.5.4.13" => "description",
        "2.5.4.15" => "businessCategory",
        "2.5.4.17" => "postalCode",
        "2.5.4.42" => "GN",
        "2.5.4.46" => "dnQualifier",
        _ => key,
    };
    let value = value.bytes().map(|byte| match byte.is_ascii() {
        true => char::from(byte).to_string(),
        false => format!("\\{byte:02X}"),
    });
    format!("{key}={}", String::from_iter(value))
}

fn without_root(name: &str) -> &str {
    name.strip_suffix('.').unwrap_or(name)
}

/// A wildcard stands for exactly one label.
fn name_matches(pattern: &str, host: &str) -> bool {
    let [pattern, host] = [pattern, host].map(without_root);
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}
