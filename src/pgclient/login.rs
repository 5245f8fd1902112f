//! The client's side of authentication.

use bytes::{BufMut, Bytes};
use postgres_protocol::authentication::md5_hash;
use walrelay_wire::{PgError, PgResult, Reader, SqlState, reply};

use super::client::{parse_error, unexpected};
use super::conninfo::{ChannelBinding, Password};
use super::wire::Wire;
use crate::auth::ScramKeys;
use crate::auth::request::{CLEARTEXT, MD5, OK, SASL, SASL_CONTINUE, SASL_FINAL};
use crate::auth::scram::{self, Binding, Salt, Verifier};
use crate::blocking::blocking;

#[derive(Clone)]
pub enum Secret {
    Password(Option<Password>),
    /// A client's SCRAM keys. The login fails if the server asks for another method, or for none.
    Keys(ScramKeys),
    /// The login stops at the server's challenge, which the server does not count as a failure.
    Withheld,
}

/// What a login showed of the password that the server holds.
pub enum Learned {
    Nothing,
    Verifier(Verifier),
    /// These two come only from [`Secret::Withheld`].
    Salt(Salt),
    Md5,
}

pub struct Credentials<'a> {
    pub user: &'a str,
    pub secret: Secret,
    pub channel_binding: ChannelBinding,
    /// Of the server's certificate, where there is TLS and the certificate has one.
    pub certificate_hash: Option<Vec<u8>>,
}

fn refuse(message: impl Into<String>) -> PgError {
    PgError::fatal(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
}

async fn request(wire: &mut Wire) -> PgResult<(u32, Bytes)> {
    let frame = wire.read().await?;
    match (frame.tag, Reader::new(&frame.body).be_u32()) {
        (b'R', Ok(code)) => Ok((code, frame.body.slice(4..))),
        (b'E', _) => Err(parse_error(&frame.body)),
        _ => Err(unexpected(&frame)),
    }
}

async fn expect(wire: &mut Wire, wanted: u32) -> PgResult<Bytes> {
    match request(wire).await? {
        (code, data) if code == wanted => Ok(data),
        _ => Err(refuse("the server broke off the authentication exchange")),
    }
}

impl Credentials<'_> {
    /// Runs up to AuthenticationOk, unless the secret is withheld.
    pub async fn log_in(self, wire: &mut Wire) -> PgResult<Learned> {
        let (code, data) = request(wire).await?;
        if code == SASL {
            return self.scram(wire, &data).await;
        }
        match (&self.secret, code) {
            (Secret::Withheld, MD5) => return Ok(Learned::Md5),
            (Secret::Withheld, _) => return Ok(Learned::Nothing),
            _ => {}
        }
        self.check_unbound()?;
        if let Secret::Keys(_) = self.secret {
            let user = self.user;
            return Err(refuse(format!(
                "the upstream does not ask role \"{user}\" for a SCRAM password, so the relay \
                 cannot pass this login on"
            ))
            .with_hint("Use scram-sha-256 for that role and the relay's address in pg_hba.conf."));
        }
        let answer = match (code, <[u8; 4]>::try_from(&data[..])) {
            (OK, _) => return Ok(Learned::Nothing),
            (CLEARTEXT, _) => self.password()?.0,
            (MD5, Ok(salt)) => md5_hash(self.user.as_bytes(), &self.password()?.0, salt).into(),
            _ => return Err(unsupported()),
        };
        wire.send(b'p', &[&answer[..], b"\0"].concat());
        expect(wire, OK).await.map(|_| Learned::Nothing)
    }

    fn password(&self) -> PgResult<Password> {
        match &self.secret {
            Secret::Password(Some(password)) => Ok(password.clone()),
            _ => {
                let message = format!("no password supplied for user \"{}\"", self.user);
                Err(PgError::fatal(SqlState::INVALID_PASSWORD, message)
                    .with_hint("Give it in the connection string, PGPASSWORD or .pgpass."))
            }
        }
    }

    fn check_unbound(&self) -> PgResult<()> {
        if self.channel_binding == ChannelBinding::Require {
            let message = "channel binding is required, but this connection does not offer it";
            return Err(refuse(message));
        }
        Ok(())
    }

    async fn scram(&self, wire: &mut Wire, offer: &[u8]) -> PgResult<Learned> {
        let offered = |name: &str| offer.split(|&b| b == 0).any(|m| m == name.as_bytes());
        let binding = match self.certificate_hash.clone() {
            _ if self.channel_binding == ChannelBinding::Disable => Binding::Unused,
            Some(hash) if offered(scram::MECHANISM_PLUS) => Binding::CertificateHash(hash),
            Some(_) => self.check_unbound().map(|()| Binding::NotOffered)?,
            None => self.check_unbound().map(|()| Binding::Unused)?,
        };
        let client = scram::Client::new(binding, scram::nonce()?);
        if !offered(client.mechanism()) {
            return Err(unsupported());
        }
        let first = client.first_message();
        reply::message(wire.out(), b'p', |out| {
            out.put_slice(client.mechanism().as_bytes());
            out.put_u8(0);
            out.put_u32(first.len() as u32);
            out.put_slice(first.as_bytes());
        });
        let challenge = client.challenge(&expect(wire, SASL_CONTINUE).await?)?;
        let keys = match &self.secret {
            Secret::Withheld => return Ok(Learned::Salt(challenge.salt)),
            Secret::Keys(keys) => keys.clone(),
            Secret::Password(_) => {
                let (salt, password) = (challenge.salt.clone(), self.password()?);
                blocking(move || salt.keys(&password.0)).await
            }
        };
        wire.send(b'p', challenge.answer(&keys).as_bytes());
        if !challenge.is_confirmed_by(&keys, &expect(wire, SASL_FINAL).await?) {
            return Err(refuse(
                "the server could not prove that it knows the password",
            ));
        }
        expect(wire, OK).await?;
        Ok(Learned::Verifier(Verifier::from_keys(
            &keys,
            challenge.salt,
        )))
    }
}

fn unsupported() -> PgError {
    refuse("the server asks for an authentication method that walrelay does not support")
        .with_hint("Use scram-sha-256, md5, password, cert, peer or trust in pg_hba.conf.")
}
