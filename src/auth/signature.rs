//! Which public keys and signatures are accepted, in certificates and in TLS handshakes.
//!
//! They are those that libpq takes from OpenSSL, which are more than rustls's provider knows.

use std::ops::RangeInclusive;
use std::sync::Arc;

use p521::ecdsa::signature::hazmat::PrehashVerifier;
use rsa::{BoxedUint, Pkcs1v15Sign, Pss};
use rustls::{CertificateError, OtherError, SignatureScheme};
use sha2::digest::FixedOutputReset;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use x509_cert::der::asn1::ContextSpecific;
use x509_cert::der::oid::db::{DB, rfc5912, rfc8410};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{self, Decode, TagNumber};
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};

use super::provider::provider;

/// OpenSSL's range, at its lowest security level that is a default anywhere.
const RSA_BITS: RangeInclusive<usize> = 1024..=16384;

/// The schemes of keys that are for RSA-PSS only. rustls has no names for them.
pub(super) const RSA_PSS_KEY_SCHEMES: [SignatureScheme; 3] = [
    SignatureScheme::Unknown(0x0809),
    SignatureScheme::Unknown(0x080a),
    SignatureScheme::Unknown(0x080b),
];

/// What a handshake may be signed with, the preferred first.
const SCHEMES: [(SignatureScheme, Algorithm); 14] = {
    use Algorithm::{Ecdsa, Ed448, Ed25519, RsaPkcs1, RsaPss};
    use Hash::{Sha256, Sha384, Sha512};
    use SignatureScheme as Scheme;
    [
        (Scheme::ECDSA_NISTP256_SHA256, Ecdsa(Sha256)),
        (Scheme::ECDSA_NISTP384_SHA384, Ecdsa(Sha384)),
        (Scheme::ECDSA_NISTP521_SHA512, Ecdsa(Sha512)),
        (Scheme::ED25519, Ed25519),
        (Scheme::ED448, Ed448),
        (Scheme::RSA_PSS_SHA256, RsaPss(Sha256)),
        (Scheme::RSA_PSS_SHA384, RsaPss(Sha384)),
        (Scheme::RSA_PSS_SHA512, RsaPss(Sha512)),
        (RSA_PSS_KEY_SCHEMES[0], RsaPss(Sha256)),
        (RSA_PSS_KEY_SCHEMES[1], RsaPss(Sha384)),
        (RSA_PSS_KEY_SCHEMES[2], RsaPss(Sha512)),
        (Scheme::RSA_PKCS1_SHA256, RsaPkcs1(Sha256)),
        (Scheme::RSA_PKCS1_SHA384, RsaPkcs1(Sha384)),
        (Scheme::RSA_PKCS1_SHA512, RsaPkcs1(Sha512)),
    ]
};

pub fn handshake_schemes() -> Vec<SignatureScheme> {
    SCHEMES.map(|(scheme, _)| scheme).into()
}

/// The error for something in a certificate that walrelay lacks, and libpq may have.
pub fn unsupported(what: &str, oid: ObjectIdentifier) -> CertificateError {
    let name = DB.by_oid(&oid).map_or_else(|| oid.to_string(), Into::into);
    fault(format!("walrelay does not support the {what} {name}"))
}

/// A fault in a certificate for which rustls has no name.
pub fn fault(message: String) -> CertificateError {
    CertificateError::Other(OtherError(Arc::new(std::io::Error::other(message))))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hash {
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl Hash {
    pub fn of(self, message: &[u8]) -> Vec<u8> {
        match self {
            Hash::Sha224 => Sha224::digest(message).to_vec(),
            Hash::Sha256 => Sha256::digest(message).to_vec(),
            Hash::Sha384 => Sha384::digest(message).to_vec(),
            Hash::Sha512 => Sha512::digest(message).to_vec(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Algorithm {
    RsaPkcs1(Hash),
    RsaPss(Hash),
    Ecdsa(Hash),
    Ed25519,
    Ed448,
}

impl Algorithm {
    /// `None` for one that is unknown or broken.
    pub fn named(named: &AlgorithmIdentifierOwned) -> Option<Algorithm> {
        Some(match named.oid {
            rfc5912::SHA_224_WITH_RSA_ENCRYPTION => Algorithm::RsaPkcs1(Hash::Sha224),
            rfc5912::SHA_256_WITH_RSA_ENCRYPTION => Algorithm::RsaPkcs1(Hash::Sha256),
            rfc5912::SHA_384_WITH_RSA_ENCRYPTION => Algorithm::RsaPkcs1(Hash::Sha384),
            rfc5912::SHA_512_WITH_RSA_ENCRYPTION => Algorithm::RsaPkcs1(Hash::Sha512),
            rfc5912::ECDSA_WITH_SHA_224 => Algorithm::Ecdsa(Hash::Sha224),
            rfc5912::ECDSA_WITH_SHA_256 => Algorithm::Ecdsa(Hash::Sha256),
            rfc5912::ECDSA_WITH_SHA_384 => Algorithm::Ecdsa(Hash::Sha384),
            rfc5912::ECDSA_WITH_SHA_512 => Algorithm::Ecdsa(Hash::Sha512),
            rfc8410::ID_ED_25519 => Algorithm::Ed25519,
            rfc8410::ID_ED_448 => Algorithm::Ed448,
            _ => Algorithm::RsaPss(match pss_hash(named)? {
                rfc5912::ID_SHA_224 => Hash::Sha224,
                rfc5912::ID_SHA_256 => Hash::Sha256,
                rfc5912::ID_SHA_384 => Hash::Sha384,
                rfc5912::ID_SHA_512 => Hash::Sha512,
                _ => return None,
            }),
        })
    }

    pub fn hash(self) -> Option<Hash> {
        match self {
            Self::RsaPkcs1(hash) | Self::RsaPss(hash) | Self::Ecdsa(hash) => Some(hash),
            Self::Ed25519 | Self::Ed448 => None,
        }
    }
}

/// Whether a signature is over MD5 or SHA-1.
pub(super) fn uses_broken_hash(named: &AlgorithmIdentifierOwned) -> bool {
    const ECDSA_WITH_SHA_1: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.4.1");
    matches!(
        pss_hash(named).unwrap_or(named.oid),
        rfc5912::MD_5_WITH_RSA_ENCRYPTION
            | rfc5912::SHA_1_WITH_RSA_ENCRYPTION
            | rfc5912::ID_SHA_1
            | ECDSA_WITH_SHA_1
    )
}

/// The hash of an RSA-PSS signature. `pkcs1::RsaPssParams` cannot read it, since that type stops
/// at salts of 255 bytes, and OpenSSL 3.0 makes longer ones with keys of 3072 bits.
fn pss_hash(named: &AlgorithmIdentifierOwned) -> Option<ObjectIdentifier> {
    let parameters = named.parameters.as_ref();
    let parameters = parameters.filter(|_| named.oid == rfc5912::ID_RSASSA_PSS)?;
    let mut fields = der::SliceReader::new(parameters.value()).ok()?;
    let hash =
        ContextSpecific::<AlgorithmIdentifierOwned>::decode_explicit(&mut fields, TagNumber(0));
    Some(hash.ok()?.map_or(rfc5912::ID_SHA_1, |hash| hash.value.oid))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyKind {
    Rsa,
    RsaPss,
    P256,
    P384,
    P521,
    Ed25519,
    Ed448,
}

pub(super) struct PublicKey<'a> {
    pub kind: KeyKind,
    bytes: &'a [u8],
}

impl<'a> PublicKey<'a> {
    pub fn of(info: &'a SubjectPublicKeyInfoOwned) -> Result<PublicKey<'a>, CertificateError> {
        let parameters = info.algorithm.parameters.as_ref();
        let curve = parameters.filter(|_| info.algorithm.oid == rfc5912::ID_EC_PUBLIC_KEY);
        let curve = curve.and_then(|curve| curve.decode_as().ok());
        let kind = match curve.unwrap_or(info.algorithm.oid) {
            rfc5912::RSA_ENCRYPTION => KeyKind::Rsa,
            rfc5912::ID_RSASSA_PSS => KeyKind::RsaPss,
            rfc5912::SECP_256_R_1 => KeyKind::P256,
            rfc5912::SECP_384_R_1 => KeyKind::P384,
            rfc5912::SECP_521_R_1 => KeyKind::P521,
            rfc8410::ID_ED_25519 => KeyKind::Ed25519,
            rfc8410::ID_ED_448 => KeyKind::Ed448,
            other => return Err(unsupported("key type", other)),
        };
        let bytes = info.subject_public_key.raw_bytes();
        Ok(PublicKey { kind, bytes })
    }

    /// What `scheme` means, if this key may sign a handshake with it.
    pub fn handshake_algorithm(
        &self,
        scheme: SignatureScheme,
        is_tls13: bool,
    ) -> Option<Algorithm> {
        let &(_, algorithm) = SCHEMES.iter().find(|(known, _)| *known == scheme)?;
        // TLS 1.3 forbids PKCS #1 in a handshake, and ties each curve to one hash.
        let allowed = match algorithm {
            Algorithm::RsaPkcs1(_) => !is_tls13,
            Algorithm::Ecdsa(hash) if is_tls13 => matches!(
                (self.kind, hash),
                (KeyKind::P256, Hash::Sha256)
                    | (KeyKind::P384, Hash::Sha384)
                    | (KeyKind::P521, Hash::Sha512)
            ),
            _ => RSA_PSS_KEY_SCHEMES.contains(&scheme) == (self.kind == KeyKind::RsaPss),
        };
        allowed.then_some(algorithm)
    }

    pub fn verify(
        &self,
        algorithm: Algorithm,
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), CertificateError> {
        let verified = self.verified(algorithm, message, signature);
        verified.ok_or(CertificateError::BadSignature)
    }

    fn verified(&self, algorithm: Algorithm, message: &[u8], signature: &[u8]) -> Option<()> {
        macro_rules! ecdsa {
            ($curve:ident, $hash:ident) => {{
                let key = $curve::ecdsa::VerifyingKey::from_sec1_bytes(self.bytes).ok()?;
                let signature = $curve::ecdsa::Signature::from_der(signature).ok()?;
                key.verify_prehash(&$hash.of(message), &signature).ok()
            }};
        }
        match (self.kind, algorithm) {
            (KeyKind::P256, Algorithm::Ecdsa(hash)) => ecdsa!(p256, hash),
            (KeyKind::P384, Algorithm::Ecdsa(hash)) => ecdsa!(p384, hash),
            (KeyKind::P521, Algorithm::Ecdsa(hash)) => ecdsa!(p521, hash),
            (KeyKind::Rsa, Algorithm::RsaPkcs1(hash))
            | (KeyKind::Rsa | KeyKind::RsaPss, Algorithm::RsaPss(hash)) => {
                let verified = match hash {
                    Hash::Sha224 => Self::rsa_verified::<Sha224>,
                    Hash::Sha256 => Self::rsa_verified::<Sha256>,
                    Hash::Sha384 => Self::rsa_verified::<Sha384>,
                    Hash::Sha512 => Self::rsa_verified::<Sha512>,
                };
                verified(self, algorithm, &hash.of(message), signature)
            }
            (KeyKind::Ed25519, Algorithm::Ed25519) => {
                let mut known = provider().signature_verification_algorithms.mapping.iter();
                let (_, ed25519) = known.find(|(scheme, _)| *scheme == SignatureScheme::ED25519)?;
                (ed25519
                    .first()?
                    .verify_signature(self.bytes, message, signature))
                .ok()
            }
            (KeyKind::Ed448, Algorithm::Ed448) => {
                let key = ed448_goldilocks::VerifyingKey::from_bytes(self.bytes.try_into().ok()?);
                let signature = signature.try_into().ok()?;
                key.ok()?.verify_raw(&signature, message).ok()
            }
            _ => None,
        }
    }

    fn rsa_verified<D: Digest + FixedOutputReset + AssociatedOid>(
        &self,
        algorithm: Algorithm,
        digest: &[u8],
        signature: &[u8],
    ) -> Option<()> {
        let parts = rsa::pkcs1::RsaPublicKeyRef::from_der(self.bytes).ok()?;
        let [modulus, exponent] = [parts.modulus, parts.public_exponent]
            .map(|number| BoxedUint::from_be_slice_vartime(number.as_bytes()));
        let key = rsa::PublicKey::new_with_size_limits(modulus, exponent, RSA_BITS).ok()?;
        if let Algorithm::RsaPkcs1(_) = algorithm {
            return key.verify(Pkcs1v15Sign::new::<D>(), digest, signature).ok();
        }
        // Signers differ in the salt's length, which the signature itself shows.
        let any_salt = Pss {
            salt_len: None,
            ..Pss::<D>::new()
        };
        key.verify(any_salt, digest, signature).ok()
    }
}
