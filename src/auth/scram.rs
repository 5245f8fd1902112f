//! SCRAM-SHA-256 (RFC 5802 and 7677) as PostgreSQL speaks it, for both sides and with no I/O.
//!
//! The user is the one of the start-up packet; the name inside the exchange is ignored.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::ScramKeys;

pub const MECHANISM: &str = "SCRAM-SHA-256";
/// The same, bound to the server's certificate.
pub const MECHANISM_PLUS: &str = "SCRAM-SHA-256-PLUS";
const BOUND_HEADER: &str = "p=tls-server-end-point,,";

const DEFAULT_ITERATIONS: u32 = 4096;
/// This many iterations take seconds. The login fails if a server asks for more.
const MAX_ITERATIONS: u32 = 10_000_000;
const SALT_BYTES: usize = 16;

type Key = [u8; 32];

fn keyed(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

fn hmac(key: &[u8], message: &[u8]) -> Key {
    let mac = keyed(key).chain_update(message);
    mac.finalize().into_bytes().into()
}

fn xor(a: Key, b: Key) -> Key {
    std::array::from_fn(|i| a[i] ^ b[i])
}

fn random<const N: usize>() -> PgResult<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        let message = format!("could not generate random bytes: {error}");
        PgError::fatal(SqlState::INTERNAL_ERROR, message)
    })?;
    Ok(bytes)
}

pub fn nonce() -> PgResult<String> {
    Ok(BASE64.encode(random::<18>()?))
}

fn malformed(detail: &str) -> PgError {
    PgError::fatal(SqlState::PROTOCOL_VIOLATION, "malformed SCRAM message").with_detail(detail)
}

fn text(message: &[u8]) -> PgResult<&str> {
    str::from_utf8(message).map_err(|_| malformed("It is not UTF-8."))
}

/// The value of the next attribute, which must be `name`.
fn attribute<'a>(attributes: &mut impl Iterator<Item = &'a str>, name: char) -> PgResult<&'a str> {
    attributes
        .next()
        .and_then(|attribute| attribute.strip_prefix(name)?.strip_prefix('='))
        .ok_or_else(|| malformed(&format!("Expected attribute \"{name}\".")))
}

fn decode_key(text: &str) -> Option<Key> {
    BASE64.decode(text).ok()?.try_into().ok()
}

/// How a password is stretched. A server tells this to anybody who tries to log in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Salt {
    bytes: Vec<u8>,
    iterations: u32,
}

impl Salt {
    pub fn random() -> PgResult<Salt> {
        Ok(Salt {
            bytes: random::<SALT_BYTES>()?.to_vec(),
            iterations: DEFAULT_ITERATIONS,
        })
    }

    pub fn encode(&self) -> String {
        BASE64.encode(&self.bytes)
    }

    fn parse(bytes: &str, iterations: &str) -> Option<Salt> {
        let allowed = |count: &u32| (1..=MAX_ITERATIONS).contains(count);
        Some(Salt {
            bytes: BASE64.decode(bytes).ok().filter(|b| !b.is_empty())?,
            iterations: iterations.parse().ok().filter(allowed)?,
        })
    }

    /// Derives the keys for `password`. By design that takes milliseconds or more.
    pub fn keys(&self, password: &[u8]) -> ScramKeys {
        // PostgreSQL uses a password that SASLprep rejects as it is.
        let prepared: Option<Cow<'_, str>> = str::from_utf8(password)
            .ok()
            .and_then(|password| stringprep::saslprep(password).ok());
        let mac = keyed(prepared.as_deref().map_or(password, str::as_bytes));
        let round = |input: &[u8]| -> Key {
            let mac = mac.clone().chain_update(input);
            mac.finalize().into_bytes().into()
        };
        let mut last = round(&[&self.bytes[..], &1u32.to_be_bytes()].concat());
        let mut salted = last;
        for _ in 1..self.iterations {
            last = round(&last);
            salted = xor(salted, last);
        }
        ScramKeys {
            client_key: hmac(&salted, b"Client Key"),
            server_key: hmac(&salted, b"Server Key"),
        }
    }
}

/// What a server stores for a password. As text it is `pg_authid.rolpassword`.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    salt: Salt,
    stored_key: Key,
    server_key: Key,
}

impl Verifier {
    pub fn new(password: &[u8], salt: Salt) -> Verifier {
        let keys = salt.keys(password);
        Verifier::from_keys(&keys, salt)
    }

    pub fn from_keys(keys: &ScramKeys, salt: Salt) -> Verifier {
        Verifier {
            salt,
            stored_key: Sha256::digest(keys.client_key).into(),
            server_key: keys.server_key,
        }
    }

    pub fn salt(&self) -> &Salt {
        &self.salt
    }

    /// Whether `password` is the right one. As slow as [`Salt::keys`].
    pub fn matches(&self, password: &[u8]) -> bool {
        *self == Verifier::new(password, self.salt.clone())
    }

    /// A verifier for a `user` who does not exist. It looks like this one from outside, stays the
    /// same for as long as this one does, and matches no password.
    pub fn decoy(&self, user: &str) -> Verifier {
        let secret = hmac(&self.stored_key, b"decoy");
        let seed = hmac(&secret, user.as_bytes());
        let salt = Salt {
            bytes: seed[..SALT_BYTES].to_vec(),
            iterations: self.salt.iterations,
        };
        Verifier {
            salt,
            stored_key: [0; 32],
            server_key: [0; 32],
        }
    }

    /// The text to store. It is a secret, so there is no `Display`.
    pub fn encode(&self) -> String {
        let [salt, stored, server] = [&self.salt.bytes[..], &self.stored_key, &self.server_key]
            .map(|bytes| BASE64.encode(bytes));
        let iterations = self.salt.iterations;
        format!("{MECHANISM}${iterations}:{salt}${stored}:{server}")
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier(..)")
    }
}

impl FromStr for Verifier {
    type Err = ();

    fn from_str(text: &str) -> Result<Verifier, ()> {
        let parse = || {
            let (mechanism, rest) = text.split_once('$')?;
            let (salt, keys) = rest.split_once('$')?;
            let (iterations, salt) = salt.split_once(':')?;
            let (stored_key, server_key) = keys.split_once(':')?;
            mechanism.eq_ignore_ascii_case(MECHANISM).then_some(())?;
            Some(Verifier {
                salt: Salt::parse(salt, iterations)?,
                stored_key: decode_key(stored_key)?,
                server_key: decode_key(server_key)?,
            })
        };
        parse().ok_or(())
    }
}

/// The server's side, between its two messages.
pub struct Server {
    verifier: Verifier,
    /// What the client's final message must repeat.
    channel: String,
    nonce: String,
    client_first: String,
    pub first_message: String,
}

impl Server {
    /// `certificate_hash` is given when [`MECHANISM_PLUS`] was offered.
    pub fn start(
        verifier: Verifier,
        mechanism: &[u8],
        message: &[u8],
        certificate_hash: Option<&[u8]>,
        server_nonce: &str,
    ) -> PgResult<Server> {
        let bound = match certificate_hash {
            _ if mechanism == MECHANISM.as_bytes() => None,
            Some(hash) if mechanism == MECHANISM_PLUS.as_bytes() => Some(hash),
            _ => {
                let message = "client selected an invalid SASL authentication mechanism";
                return Err(PgError::fatal(SqlState::PROTOCOL_VIOLATION, message));
            }
        };
        let message = text(message)?;
        let headers: &[&str] = match (bound, certificate_hash) {
            (Some(_), _) => &[BOUND_HEADER],
            // "y" says that the client saw no offer of channel binding. Since one was made,
            // somebody has tampered with the connection.
            (None, Some(_)) => &["n,,"],
            (None, None) => &["n,,", "y,,"],
        };
        let Some(header) = headers.iter().find(|header| message.starts_with(**header)) else {
            let detail = "Its channel binding flag does not fit the mechanisms that were offered.";
            return Err(malformed(detail));
        };
        let client_first = &message[header.len()..];
        let mut attributes = client_first.split(',');
        attribute(&mut attributes, 'n')?;
        let nonce = format!("{}{server_nonce}", attribute(&mut attributes, 'r')?);
        if !nonce.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(malformed("Its nonce is not printable."));
        }
        let Salt { bytes, iterations } = &verifier.salt;
        Ok(Server {
            first_message: format!("r={nonce},s={},i={iterations}", BASE64.encode(bytes)),
            channel: BASE64.encode([header.as_bytes(), bound.unwrap_or_default()].concat()),
            client_first: client_first.to_owned(),
            nonce,
            verifier,
        })
    }

    /// What the client proved and the server's last message, or `None` for a wrong password.
    pub fn finish(self, message: &[u8]) -> PgResult<Option<(ScramKeys, String)>> {
        let (signed, proof) = text(message)?
            .rsplit_once(",p=")
            .and_then(|(signed, proof)| Some((signed, decode_key(proof)?)))
            .ok_or_else(|| malformed("It does not end in a proof."))?;
        let mut attributes = signed.split(',');
        if attribute(&mut attributes, 'c')? != self.channel {
            let code = SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
            return Err(PgError::fatal(code, "SCRAM channel binding check failed"));
        }
        if attribute(&mut attributes, 'r')? != self.nonce {
            return Err(malformed("Its nonce does not match."));
        }
        let transcript = format!("{},{},{signed}", self.client_first, self.first_message);
        let (stored_key, server_key) = (self.verifier.stored_key, self.verifier.server_key);
        let client_key = xor(proof, hmac(&stored_key, transcript.as_bytes()));
        let signature = BASE64.encode(hmac(&server_key, transcript.as_bytes()));
        let keys = ScramKeys {
            client_key,
            server_key,
        };
        let proven = Sha256::digest(client_key).as_slice().ct_eq(&stored_key);
        Ok(bool::from(proven).then(|| (keys, format!("v={signature}"))))
    }
}

/// Whether a client ties its login to the TLS connection.
pub enum Binding {
    Unused,
    /// The client supports channel binding, but the server did not offer it.
    NotOffered,
    CertificateHash(Vec<u8>),
}

/// The client's side.
pub struct Client {
    binding: Binding,
    nonce: String,
}

impl Client {
    pub fn new(binding: Binding, nonce: String) -> Client {
        Client { binding, nonce }
    }

    pub fn mechanism(&self) -> &'static str {
        match self.binding {
            Binding::CertificateHash(_) => MECHANISM_PLUS,
            _ => MECHANISM,
        }
    }

    fn channel(&self) -> (&'static str, &[u8]) {
        match &self.binding {
            Binding::Unused => ("n,,", &[]),
            Binding::NotOffered => ("y,,", &[]),
            Binding::CertificateHash(hash) => (BOUND_HEADER, hash),
        }
    }

    pub fn first_message(&self) -> String {
        format!("{}n=,r={}", self.channel().0, self.nonce)
    }

    /// Reads the server's first message.
    pub fn challenge(self, message: &[u8]) -> PgResult<Challenge> {
        let message = text(message)?;
        let mut attributes = message.split(',');
        let nonce = attribute(&mut attributes, 'r')?;
        if !nonce.starts_with(&self.nonce) {
            return Err(malformed("Its nonce does not match."));
        }
        let salt = attribute(&mut attributes, 's')?;
        let salt = Salt::parse(salt, attribute(&mut attributes, 'i')?)
            .ok_or_else(|| malformed("Its salt or iteration count is out of range."))?;
        let (header, hash) = self.channel();
        let channel = BASE64.encode([header.as_bytes(), hash].concat());
        let signed = format!("c={channel},r={nonce}");
        Ok(Challenge {
            salt,
            transcript: format!("n=,r={},{message},{signed}", self.nonce),
            signed,
        })
    }
}

pub struct Challenge {
    pub salt: Salt,
    signed: String,
    transcript: String,
}

impl Challenge {
    pub fn answer(&self, keys: &ScramKeys) -> String {
        let stored_key = Sha256::digest(keys.client_key);
        let signature = hmac(&stored_key, self.transcript.as_bytes());
        let proof = BASE64.encode(xor(keys.client_key, signature));
        format!("{},p={proof}", self.signed)
    }

    /// Whether the server's last message shows that it holds the verifier.
    pub fn is_confirmed_by(&self, keys: &ScramKeys, message: &[u8]) -> bool {
        let signature = BASE64.encode(hmac(&keys.server_key, self.transcript.as_bytes()));
        message.ct_eq(format!("v={signature}").as_bytes()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cheap(password: &str) -> Verifier {
        Verifier::new(password.as_bytes(), Salt::parse("c2FsdA==", "2").unwrap())
    }

    fn log_in(
        verifier: Verifier,
        password: &str,
        binding: Binding,
        offered: Option<&[u8]>,
    ) -> PgResult<bool> {
        let client = Client::new(binding, "abc".into());
        let (mechanism, first) = (client.mechanism().as_bytes(), client.first_message());
        let server = Server::start(verifier, mechanism, first.as_bytes(), offered, "def")?;
        let challenge = client.challenge(server.first_message.as_bytes())?;
        let keys = challenge.salt.keys(password.as_bytes());
        let outcome = server.finish(challenge.answer(&keys).as_bytes())?;
        Ok(outcome.is_some_and(|(proven, last)| {
            proven == keys && challenge.is_confirmed_by(&keys, last.as_bytes())
        }))
    }

    #[test]
    fn the_exchange_of_rfc_7677_succeeds() {
        let salt = Salt::parse("W22ZaJ0SNY7soEsUEjb6gQ==", "4096").unwrap();
        let server = Server::start(
            Verifier::new(b"pencil", salt),
            MECHANISM.as_bytes(),
            b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO",
            None,
            "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0",
        );
        let last = b"c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,\
            p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";
        let (_, answer) = server.unwrap().finish(last).unwrap().unwrap();
        assert_eq!(answer, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    }

    #[test]
    fn only_the_password_logs_in() {
        let attempt = |verifier, password| log_in(verifier, password, Binding::Unused, None);
        assert_eq!(attempt(cheap("a b"), "a b"), Ok(true));
        assert_eq!(attempt(cheap("a\u{a0}b"), "a b"), Ok(true));
        assert_eq!(attempt(cheap("a b"), "a c"), Ok(false));
        assert_eq!(attempt(cheap("a b").decoy("x"), "a b"), Ok(false));
    }

    #[test]
    fn a_decoy_has_a_steady_salt_of_its_own() {
        let real = cheap("secret");
        assert_eq!(real.decoy("x"), real.decoy("x"));
        assert_ne!(real.decoy("x").salt, real.decoy("y").salt);
        assert_ne!(real.decoy("x").salt, cheap("other").decoy("x").salt);
    }

    #[test]
    fn channel_binding_notices_another_certificate_and_a_removed_offer() {
        let attempt = |binding| log_in(cheap("p"), "p", binding, Some(b"ours"));
        let seen = |hash: &str| Binding::CertificateHash(hash.into());
        assert_eq!(attempt(seen("ours")), Ok(true));
        assert_eq!(attempt(Binding::Unused), Ok(true));
        assert!(attempt(seen("theirs")).is_err());
        assert!(attempt(Binding::NotOffered).is_err());
        assert_eq!(log_in(cheap("p"), "p", Binding::NotOffered, None), Ok(true));
    }

    #[test]
    fn a_verifier_reads_back_and_a_cut_one_does_not() {
        let text = cheap("p").encode();
        assert_eq!(text.parse(), Ok(cheap("p")));
        assert!((0..text.len()).all(|cut| text[..cut].parse::<Verifier>().is_err()));
    }
}
