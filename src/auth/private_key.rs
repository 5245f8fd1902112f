//! The private key with which walrelay signs a handshake, as a server or as a client.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use p521::ecdsa::signature::Signer as _;
use rsa::pkcs8::PrivateKeyInfoRef;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{Error, SignatureAlgorithm, SignatureScheme};
use walrelay_wire::PgResult;
use x509_cert::der::{AnyRef, Decode};

use super::certificate::{Certificate, unusable};
use super::signature::{KeyKind, RSA_PSS_KEY_SCHEMES, handshake_schemes};

/// Pairs `chain` with the private key of its first certificate.
pub fn load_key(chain: Vec<CertificateDer<'static>>, path: &Path) -> PgResult<SingleCertAndKey> {
    let fail = |cause: &str| unusable("private key file", path, cause);
    let pem = std::fs::read(path).map_err(|error| fail(&error.to_string()))?;
    let der = PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| fail("it holds no unencrypted private key in PEM format"))?;
    let certificate = chain.first().and_then(|der| Certificate::parse(der));
    let certificate = certificate.ok_or_else(|| fail("its certificate is malformed"))?;
    let key = any_supported_type(&der).ok();
    let key = key.or_else(|| Some(Arc::new(OtherKey::parse(&der, &certificate)?) as _));
    let key = key.ok_or_else(|| {
        fail(
            "it is no P-256, P-384, P-521, Ed25519 or Ed448 key of that certificate, \
             and no RSA key of 2048 to 4096 bits",
        )
    })?;
    if !belongs_to(&*key, &certificate) {
        return Err(fail("it does not belong to the certificate"));
    }
    Ok(CertifiedKey::new(chain, key).into())
}

fn belongs_to(key: &dyn SigningKey, certificate: &Certificate<'_>) -> bool {
    let message = b"a trial signature";
    key.choose_scheme(&handshake_schemes())
        .is_some_and(|signer| {
            signer.sign(message).is_ok_and(|signature| {
                (certificate.verify_handshake(signer.scheme(), true, message, &signature)).is_ok()
            })
        })
}

/// A key that ring does not load.
#[derive(Clone)]
enum OtherKey {
    P521(Arc<p521::ecdsa::SigningKey>),
    Ed448(Arc<ed448_goldilocks::SigningKey>),
    /// The same numbers as an ordinary RSA key, which makes the same signatures.
    RsaPss(Arc<dyn SigningKey>),
}

impl OtherKey {
    fn parse(der: &PrivateKeyDer<'_>, certificate: &Certificate<'_>) -> Option<OtherKey> {
        let bare = match der {
            PrivateKeyDer::Pkcs8(der) => {
                let info = PrivateKeyInfoRef::from_der(der.secret_pkcs8_der()).ok()?;
                info.private_key.as_bytes()
            }
            _ => der.secret_der(),
        };
        Some(match certificate.key().ok()?.kind {
            KeyKind::P521 => {
                OtherKey::P521(Arc::new(p521::SecretKey::from_sec1_der(bare).ok()?.into()))
            }
            KeyKind::Ed448 => {
                let seed = AnyRef::from_der(bare).ok()?.value();
                OtherKey::Ed448(Arc::new(seed.try_into().ok()?))
            }
            KeyKind::RsaPss => {
                OtherKey::RsaPss(any_supported_type(&PrivateKeyDer::Pkcs1(bare.into())).ok()?)
            }
            _ => return None,
        })
    }
}

impl fmt::Debug for OtherKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OtherKey(..)")
    }
}

impl SigningKey for OtherKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let scheme = Signer::scheme(self);
        (offered.contains(&scheme)).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self {
            OtherKey::P521(_) => SignatureAlgorithm::ECDSA,
            OtherKey::Ed448(_) => SignatureAlgorithm::ED448,
            OtherKey::RsaPss(_) => SignatureAlgorithm::RSA,
        }
    }
}

impl Signer for OtherKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let failed = || Error::General("could not sign".into());
        match self {
            OtherKey::P521(key) => {
                let signature: p521::ecdsa::DerSignature =
                    key.try_sign(message).map_err(|_| failed())?;
                Ok(signature.as_bytes().into())
            }
            OtherKey::Ed448(key) => Ok(key.sign_raw(message).to_bytes().into()),
            OtherKey::RsaPss(key) => {
                let signer = key.choose_scheme(&[SignatureScheme::RSA_PSS_SHA256]);
                signer.ok_or_else(failed)?.sign(message)
            }
        }
    }

    fn scheme(&self) -> SignatureScheme {
        match self {
            OtherKey::P521(_) => SignatureScheme::ECDSA_NISTP521_SHA512,
            OtherKey::Ed448(_) => SignatureScheme::ED448,
            OtherKey::RsaPss(_) => RSA_PSS_KEY_SCHEMES[0],
        }
    }
}
