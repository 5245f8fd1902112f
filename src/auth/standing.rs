//! What the upstream has said about one of a relay's accounts, and whether that bars it.
//!
//! A users file can hold accounts that the upstream never had, and passwords that differ from the
//! upstream's. So a missing role bars an account only if it once existed, and a different password
//! only if it was once the same. A bar stays until the upstream itself lifts it.

use walrelay_wire::{PgError, SqlState};

/// Why the upstream refuses a role's logins. The relay then refuses them too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bar {
    NoLogin,
    Dropped,
    /// All that a failed login tells: the password is wrong or expired, or the role is gone.
    Password,
}

/// One answer from the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    NoSuchRole,
    /// The role's row in `pg_roles`.
    Role {
        can_log_in: bool,
        valid_until: Option<i64>,
    },
    /// Whether the account's password is the one that the upstream has now.
    SamePassword(bool),
    /// The outcome of a login as the role.
    Login(Result<(), Bar>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// The salt of the account's entry in the users file. When the entry is replaced, the findings
    /// no longer apply.
    pub entry: String,
    pub role_existed: bool,
    pub password_was_same: bool,
    pub password_retired: bool,
    pub bar: Option<Bar>,
    /// The role's `VALID UNTIL`, in seconds since 1970. The relay enforces it while the upstream is
    /// away too.
    pub valid_until: Option<i64>,
}

impl Standing {
    pub fn learn(&mut self, finding: Finding) {
        match finding {
            Finding::NoSuchRole => self.bar = self.role_existed.then_some(Bar::Dropped),
            Finding::Role {
                can_log_in,
                valid_until,
            } => {
                self.role_existed = true;
                self.bar = (!can_log_in).then_some(Bar::NoLogin);
                self.valid_until = valid_until;
            }
            Finding::SamePassword(same) => {
                self.role_existed |= same;
                self.password_was_same |= same;
                self.password_retired = self.password_was_same && !same;
            }
            Finding::Login(Ok(())) => {
                (self.role_existed, self.bar, self.valid_until) = (true, None, None);
            }
            Finding::Login(Err(bar)) => self.bar = Some(bar),
        }
    }

    /// If the account is barred: PostgreSQL's error for the client, and the cause for the server's
    /// log.
    pub fn refusal(&self, role: &str, now: i64) -> Option<(PgError, &'static str)> {
        let cause = match self.bar {
            Some(Bar::Dropped) => "the upstream has dropped the role",
            Some(Bar::Password) => "the upstream refuses the role's password",
            _ if self.valid_until.is_some_and(|end| end < now) => "the password has expired",
            _ if self.password_retired => {
                "the password has been changed or has expired upstream; run \"walrelay user add \
                 --replace --upstream\""
            }
            Some(Bar::NoLogin) => {
                let message = format!("role \"{role}\" is not permitted to log in");
                let code = SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
                let cause = "the upstream does not let the role log in";
                return Some((PgError::fatal(code, message), cause));
            }
            None => return None,
        };
        Some((super::accounts::wrong_password(role), cause))
    }

    /// The same for a client that a rule spares the password. As in PostgreSQL, it does not matter
    /// then that the password has changed or expired.
    pub fn refusal_without_password(&self, role: &str) -> Option<(PgError, &'static str)> {
        let (fault, cause) = match self.bar? {
            Bar::Dropped => ("does not exist", "the upstream has dropped the role"),
            // A failed login hides whether the role is gone too.
            Bar::NoLogin | Bar::Password => (
                "is not permitted to log in",
                "the upstream does not let the role log in",
            ),
        };
        let code = SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
        let error = PgError::fatal(code, format!("role \"{role}\" {fault}"));
        Some((error, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::Finding::{Login, NoSuchRole, SamePassword};
    use super::*;

    const fn role(can_log_in: bool, valid_until: Option<i64>) -> Finding {
        Finding::Role {
            can_log_in,
            valid_until,
        }
    }

    #[test]
    fn only_what_the_upstream_took_away_bars_an_account() {
        const FINE: Finding = role(true, None);
        for (findings, admitted) in [
            (&[NoSuchRole, SamePassword(false)][..], true),
            (&[FINE, SamePassword(false)], true),
            (&[FINE, NoSuchRole], false),
            (&[SamePassword(true), NoSuchRole], false),
            (&[FINE, NoSuchRole, FINE], true),
            (&[SamePassword(true), SamePassword(false), FINE], false),
            (&[role(false, None), SamePassword(true)], false),
            (&[role(true, Some(99))], false),
            (&[role(true, Some(100))], true),
            (&[Login(Err(Bar::Password))], false),
            (&[role(false, Some(99)), Login(Ok(()))], true),
        ] {
            let mut standing = Standing::default();
            findings.iter().for_each(|&one| standing.learn(one));
            assert_eq!(
                standing.refusal("r", 100).is_none(),
                admitted,
                "{findings:?}"
            );
        }
    }
}
