//! What a client that has logged in may do. Rights are fixed at login.

use std::collections::BTreeSet;
use std::fmt;

use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// To stream WAL, take base backups and use physical slots. WAL holds every database.
    pub physical: bool,
    /// Where the user may connect, stream changes and use logical slots.
    pub databases: Databases,
    /// To write WAL on a primary.
    pub write: bool,
    /// To change settings and databases, reset statistics and end other users' connections.
    pub admin: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Databases {
    All,
    Named(BTreeSet<String>),
}

impl Default for Databases {
    fn default() -> Databases {
        Databases::Named(BTreeSet::new())
    }
}

impl Rights {
    pub const ALL: Rights = Rights {
        physical: true,
        databases: Databases::All,
        write: true,
        admin: true,
    };

    fn may_use_database(&self, name: &str) -> bool {
        match &self.databases {
            Databases::All => true,
            Databases::Named(names) => names.contains(name),
        }
    }
}

/// What a SCRAM login reveals: enough to log in at a server that holds the same verifier.
#[derive(Clone, PartialEq, Eq)]
pub struct ScramKeys {
    pub client_key: [u8; 32],
    pub server_key: [u8; 32],
}

impl fmt::Debug for ScramKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ScramKeys(..)")
    }
}

/// A client that has logged in.
///
/// Each `require_*` takes what was attempted, worded to follow "permission denied to".
#[derive(Clone, Debug)]
pub struct Identity {
    pub role: String,
    pub rights: Rights,
    /// What the client proved, or `None` if it was trusted.
    pub proof: Option<ScramKeys>,
}

impl Identity {
    /// A client that was let in without a password, with every right.
    pub fn trusted(role: impl Into<String>) -> Identity {
        Identity {
            role: role.into(),
            rights: Rights::ALL,
            proof: None,
        }
    }

    pub fn require_physical(&self, action: &str) -> PgResult<()> {
        self.require(self.rights.physical, "physical", action)
    }

    pub fn require_write(&self, action: &str) -> PgResult<()> {
        self.require(self.rights.write, "write", action)
    }

    pub fn require_admin(&self, action: &str) -> PgResult<()> {
        self.require(self.rights.admin, "admin", action)
    }

    pub fn require_database(&self, name: &str) -> PgResult<()> {
        if self.rights.may_use_database(name) {
            return Ok(());
        }
        let message = format!("permission denied for database \"{name}\"");
        let detail = format!("The users file does not list it for \"{}\".", self.role);
        Err(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message).with_detail(detail))
    }

    fn require(&self, held: bool, right: &str, action: &str) -> PgResult<()> {
        if held {
            return Ok(());
        }
        let message = format!("permission denied to {action}");
        let detail = format!("User \"{}\" lacks the right \"{right}\".", self.role);
        Err(PgError::new(SqlState::INSUFFICIENT_PRIVILEGE, message).with_detail(detail))
    }
}
