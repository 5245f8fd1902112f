//! The users who may log in, and the exchange in which a client proves to be one.
//!
//! An unknown user goes through the same exchange as a known one and gets the same error as a
//! wrong password; only the server's log tells them apart.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use walrelay_wire::{PgError, PgResult, Reader, SqlState, reply};

use super::request::{SASL, SASL_CONTINUE, SASL_FINAL};
use super::scram::{self, Salt, Verifier};
use super::users::User;
use super::{Identity, Rights};
use crate::net::Connection;

pub struct Accounts {
    pub users: HashMap<String, User>,
    /// The verifier from which unknown users' decoys are derived. It is the first user's, so that a
    /// decoy's salt stays the same over a restart, as a real one does.
    model: Verifier,
}

impl Accounts {
    pub fn new(users: Vec<User>) -> PgResult<Accounts> {
        let model = match users.first() {
            Some(user) => user.verifier.clone(),
            None => {
                tracing::warn!("the users file lists no user, so nobody can log in");
                Verifier::new(scram::nonce()?.as_bytes(), Salt::random()?)
            }
        };
        let users = users.into_iter().map(|user| (user.name.clone(), user));
        let users = users.collect();
        Ok(Accounts { users, model })
    }

    /// Has the client prove that it is `name`. `certificate_hash` offers channel binding.
    pub async fn challenge(
        &self,
        client: &mut Connection,
        name: &str,
        certificate_hash: Option<&[u8]>,
    ) -> PgResult<Identity> {
        // Made for everybody, so that the time taken does not tell who exists.
        let decoy = self.model.decoy(name);
        let user = self.users.get(name);
        let verifier = user.map_or(&decoy, |user| &user.verifier).clone();

        let offer = match certificate_hash {
            Some(_) => format!("{}\0{}\0\0", scram::MECHANISM_PLUS, scram::MECHANISM),
            None => format!("{}\0\0", scram::MECHANISM),
        };
        let initial = ask(client, SASL, &offer).await?;
        let mut fields = Reader::new(&initial);
        let (Ok(mechanism), Ok(_length)) = (fields.cstr(), fields.be_i32()) else {
            let message = "invalid SASL initial response";
            return Err(PgError::fatal(SqlState::PROTOCOL_VIOLATION, message));
        };
        let (first, nonce) = (fields.rest(), scram::nonce()?);
        let server = scram::Server::start(verifier, mechanism, first, certificate_hash, &nonce)?;
        let answer = ask(client, SASL_CONTINUE, &server.first_message).await?;

        let (Some((keys, signature)), Some(user)) = (server.finish(&answer)?, user) else {
            let cause = user.map_or("there is no such user", |_| "the password is wrong");
            tracing::warn!(user = ?name, client = %client.peer(), "login refused: {cause}");
            return Err(wrong_password(name));
        };
        reply::authentication(client.out(), SASL_FINAL, signature.as_bytes());
        Ok(Identity {
            role: user.name.clone(),
            rights: user.rights.clone(),
            proof: Some(keys),
        })
    }
}

pub fn wrong_password(name: &str) -> PgError {
    let message = format!("password authentication failed for user \"{name}\"");
    PgError::fatal(SqlState::INVALID_PASSWORD, message)
}

/// Reads the current password. Does blocking I/O.
pub type PasswordSource = Box<dyn Fn() -> Option<Vec<u8>> + Send + Sync>;

/// The one account of a relay without a users file: the role of its upstream connection.
///
/// The relay reads its password file for each connection upstream, so each login reads it too.
/// Otherwise a client with a retired password could act upstream with the new one.
pub struct OwnAccount {
    pub role: String,
    /// Whether there was a password at the start. Without one, only a rule can let the role in.
    pub began_with_password: bool,
    source: PasswordSource,
    /// The last password that was read, since making a verifier is slow.
    last: Mutex<Option<(Vec<u8>, Arc<Accounts>)>>,
}

impl OwnAccount {
    pub fn new(role: String, source: PasswordSource) -> OwnAccount {
        OwnAccount {
            role,
            began_with_password: source().is_some(),
            source,
            last: Mutex::default(),
        }
    }

    /// The account with its current password. While there is none, every login fails. Does blocking
    /// I/O.
    pub fn current(&self) -> PgResult<Arc<Accounts>> {
        let password = match (self.source)() {
            Some(password) => password,
            None => scram::nonce()?.into(),
        };
        let mut last = self.last.lock();
        if let Some((_, accounts)) = last.as_ref().filter(|(known, _)| *known == password) {
            return Ok(accounts.clone());
        }
        let accounts = Arc::new(Accounts::new(vec![User {
            name: self.role.clone(),
            verifier: Verifier::new(&password, Salt::random()?),
            rights: Rights::ALL,
        }])?);
        *last = Some((password, accounts.clone()));
        Ok(accounts)
    }
}

/// Sends a step of SASL and reads the client's answer.
async fn ask(client: &mut Connection, code: u32, data: &str) -> PgResult<Bytes> {
    reply::authentication(client.out(), code, data.as_bytes());
    client.flush().await?;
    let frame = client.read().await?;
    if frame.tag != b'p' {
        let message = format!("expected SASL response, got message type {}", frame.tag);
        return Err(PgError::fatal(SqlState::PROTOCOL_VIOLATION, message));
    }
    Ok(frame.body)
}
