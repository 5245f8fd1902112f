//! The ciphers and key exchanges of TLS: ring's, and what libpq offers that ring lacks.

use std::sync::{Arc, LazyLock};

use p521::ecdh::EphemeralSecret;
use p521::elliptic_curve::Generate;
use rustls::crypto::{
    ActiveKeyExchange, CipherSuiteCommon, CryptoProvider, SharedSecret, SupportedKxGroup, ring,
};
use rustls::{
    Error, NamedGroup, PeerMisbehaved, SignatureScheme, SupportedCipherSuite, Tls12CipherSuite,
};

/// The application protocol that PostgreSQL 17 and later name in the handshake.
pub const ALPN: &[u8] = b"postgresql";

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[expect(
            deprecated,
            reason = "the post-quantum provider is a far larger C library to build"
        )]
        let mut provider = ring::default_provider();
        provider.kx_groups.push(&P521);
        provider.cipher_suites.iter_mut().for_each(allow_ed448);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// In TLS 1.2 each suite lists the signatures that it can carry. Leaks, so it is called only once
/// for a suite.
fn allow_ed448(suite: &mut SupportedCipherSuite) {
    if let SupportedCipherSuite::Tls12(narrow) = *suite
        && narrow.sign.contains(&SignatureScheme::ED25519)
    {
        *suite = SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite {
            common: CipherSuiteCommon { ..narrow.common },
            sign: [narrow.sign, &[SignatureScheme::ED448]].concat().leak(),
            ..*narrow
        })));
    }
}

/// A server may be set to use no other curve. In TLS 1.2 it also withholds a P-521 certificate
/// from a client that does not offer this.
#[derive(Debug)]
struct P521;

struct P521Exchange {
    secret: EphemeralSecret,
    public: p521::Sec1Point,
}

impl SupportedKxGroup for P521 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let public = secret.public_key().into();
        Ok(Box::new(P521Exchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for P521Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer = p521::PublicKey::from_sec1_bytes(peer);
        let peer = peer.map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        let shared = self.secret.diffie_hellman(&peer);
        Ok(shared.raw_secret_bytes()[..].into())
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_bytes()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
