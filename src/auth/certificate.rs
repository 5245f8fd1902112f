//! Certificates and keys: PEM files, and the few X.509 fields that rustls does not hand out.
//!
//! PostgreSQL's manual has its readers make certificates that are of version 1, or self-signed, or
//! name their host in the subject only. rustls reads none of those, and libpq accepts all.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use sha2::{Digest, Sha256, Sha384, Sha512};
use walrelay_proto::{PgError, PgResult, Reader, SqlState};

/// The application protocol that PostgreSQL 17 and later name in the handshake.
pub const ALPN: &[u8] = b"postgresql";

#[expect(
    deprecated,
    reason = "the post-quantum provider is a far larger C library to build"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn unusable(what: &str, path: &Path, cause: impl std::fmt::Display) -> PgError {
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

/// Pairs `chain` with the private key of its first certificate.
pub fn load_key(chain: Vec<CertificateDer<'static>>, path: &Path) -> PgResult<SingleCertAndKey> {
    let fail = |cause: String| unusable("private key file", path, cause);
    let pem = std::fs::read(path).map_err(|error| fail(error.to_string()))?;
    let key = PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| fail("it holds no unencrypted private key in PEM format".into()))?;
    let key = ring::sign::any_supported_type(&key).map_err(|error| fail(error.to_string()))?;
    let certified = chain.first().and_then(|der| Certificate::parse(der));
    let own = key.public_key();
    let own = own.as_ref().and_then(|der| element(&mut Reader::new(der)));
    if certified.map(|certificate| certificate.key_info) != own.map(|(_, content)| content) {
        return Err(fail("it does not belong to the certificate".into()));
    }
    Ok(CertifiedKey::new(chain, key).into())
}

/// The tag and content of the next DER element.
fn element<'a>(input: &mut Reader<'a>) -> Option<(u8, &'a [u8])> {
    let tag = input.u8().ok()?;
    let len = match usize::from(input.u8().ok()?) {
        short @ ..=0x7f => short,
        long @ 0x81..=0x83 => {
            let digits = input.take(long - 0x80).ok()?.iter();
            digits.fold(0, |len, &digit| len << 8 | usize::from(digit))
        }
        _ => return None,
    };
    Some((tag, input.take(len).ok()?))
}

fn elements(content: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut input = Reader::new(content);
    std::iter::from_fn(move || element(&mut input))
}

fn contents(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    elements(content).map(|(_, content)| content)
}

/// The bytes of a BIT STRING that has no spare bits.
fn bits(content: &[u8]) -> Option<&[u8]> {
    content.strip_prefix(&[0])
}

pub struct Certificate<'a> {
    der: &'a [u8],
    /// The bytes that the issuer signed.
    pub signed: &'a [u8],
    pub signature_algorithm: &'a [u8],
    pub signature: &'a [u8],
    /// Version 1 has no extensions, and so no constraints to check.
    pub is_version_1: bool,
    pub issuer: &'a [u8],
    pub subject: &'a [u8],
    validity: &'a [u8],
    key_info: &'a [u8],
    pub key_algorithm: &'a [u8],
    pub key: &'a [u8],
    extensions: &'a [u8],
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Certificate<'a>> {
        const VERSION: u8 = 0xa0;
        const EXTENSIONS: u8 = 0xa3;
        let whole = contents(der).next()?;
        let mut parts = Reader::new(whole);
        let mut fields = elements(element(&mut parts)?.1).peekable();
        let signed = &whole[..whole.len() - parts.rest().len()];
        let is_version_1 = fields.next_if(|(tag, _)| *tag == VERSION).is_none();
        let (issuer, validity) = (fields.nth(2)?.1, fields.next()?.1);
        let (subject, key_info) = (fields.next()?.1, fields.next()?.1);
        let extensions = fields.find(|(tag, _)| *tag == EXTENSIONS);
        let mut key = contents(key_info);
        Some(Certificate {
            der,
            signed,
            signature_algorithm: element(&mut parts)?.1,
            signature: bits(element(&mut parts)?.1)?,
            is_version_1,
            issuer,
            subject,
            validity,
            key_info,
            key_algorithm: key.next()?,
            key: bits(key.next()?)?,
            extensions: extensions
                .and_then(|(_, list)| contents(list).next())
                .unwrap_or_default(),
        })
    }

    /// The channel binding `tls-server-end-point` (RFC 5929), if the signature names one hash.
    pub fn end_point_hash(&self) -> Option<Vec<u8>> {
        const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x01];
        const ECDSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 0x04, 0x03];
        let (&hash, family) = contents(self.signature_algorithm).next()?.split_last()?;
        match (family, hash) {
            (RSA, 4 | 5 | 11) | (ECDSA, 2) => Some(Sha256::digest(self.der).to_vec()),
            (RSA, 12) | (ECDSA, 3) => Some(Sha384::digest(self.der).to_vec()),
            (RSA, 13) | (ECDSA, 4) => Some(Sha512::digest(self.der).to_vec()),
            _ => None,
        }
    }

    /// The host that the subject names, unless there are alternative names, which overrule it.
    pub fn fallback_name(&self) -> Option<&'a str> {
        const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];
        const ALTERNATIVE_NAMES: &[u8] = &[0x55, 0x1d, 0x11];
        let value_of = |oid: &[u8], pair: &'a [u8]| {
            let mut parts = contents(pair);
            (parts.next()? == oid).then(|| parts.next())?
        };
        if contents(self.extensions).any(|pair| value_of(ALTERNATIVE_NAMES, pair).is_some()) {
            return None;
        }
        let mut pairs = contents(self.subject).flat_map(contents);
        str::from_utf8(pairs.find_map(|pair| value_of(COMMON_NAME, pair))?).ok()
    }

    pub fn is_valid_at(&self, now: jiff::Timestamp) -> bool {
        // Written with four digits for the year, times sort as text.
        let mut times = contents(self.validity).map(|time| match time {
            [b'5'..=b'9', ..] if time.len() == 13 => [b"19", time].concat(),
            _ if time.len() == 13 => [b"20", time].concat(),
            _ => time.to_vec(),
        });
        let now = now.strftime("%Y%m%d%H%M%SZ").to_string().into_bytes();
        matches!((times.next(), times.next()), (Some(from), Some(to)) if from <= now && now <= to)
    }
}
