//! Makes a relay refuse the roles that its upstream no longer admits.
//!
//! Each login to an account waits for an inquiry upstream that began after it arrived. Logins of
//! one role share inquiries, so many logins cost the upstream one connection at a time. If the
//! upstream does not answer, its previous answer decides. Answers are stored, and so outlast a
//! restart during an outage.

mod stored;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use walrelay_wire::PgResult;

use self::stored::Standings;
pub use self::stored::{FILE, ensure_stored, load};
use crate::auth::standing::{Finding, Standing};
use crate::auth::{Account, Identity, ScramKeys};
use crate::blocking::blocking;
use crate::node::Node;
use crate::pgclient::{LinkState, Upstream, inquire};
use crate::storage::disk::DiskResult;

/// How long a login waits for the upstream's answer. An answer that comes later counts for the next
/// login.
const LOGIN_PATIENCE: Duration = Duration::from_secs(3);
/// Ends an inquiry that hangs, which would block all later ones about its role.
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(30);

/// A lock that is held during an inquiry about one role. It holds the last one for a login.
type Turn = Arc<tokio::sync::Mutex<Option<LastInquiry>>>;

#[derive(Clone, Copy)]
struct LastInquiry {
    began: Instant,
    /// With a client's keys an inquiry can find out more.
    had_keys: bool,
    answered: bool,
}

pub(super) struct Roles {
    node: Arc<Node>,
    upstream: Upstream,
    standings: Mutex<Standings>,
    /// What the file holds. Held while it is written.
    saved: Mutex<Standings>,
    turns: Mutex<HashMap<String, Turn>>,
}

impl Roles {
    /// `None` for a primary. Reads a file, so it does blocking I/O.
    pub fn start(node: &Arc<Node>) -> DiskResult<Option<Arc<Roles>>> {
        let Some(upstream) = node.upstream().cloned() else {
            return Ok(None);
        };
        let standings = load(&node.dir)?;
        let roles = Arc::new(Roles {
            node: node.clone(),
            upstream,
            saved: Mutex::new(standings.clone()),
            standings: Mutex::new(standings),
            turns: Mutex::default(),
        });
        tokio::spawn(roles.clone().survey());
        Ok(Some(roles))
    }

    /// Refuses a client whose role the upstream bars. A server without accounts checks nobody.
    pub async fn admit(
        self: &Arc<Self>,
        identity: &Identity,
        database: Option<&str>,
    ) -> PgResult<()> {
        let Some(account) = self.node.access.account(&identity.role) else {
            return Ok(());
        };
        let (keys, database) = (identity.proof.clone(), database.map(str::to_owned));
        let inquiry = self
            .clone()
            .inquire_for_login(account.clone(), keys, database);
        let counts = &self.node.stats.upstream;
        if !matches!(
            timeout(LOGIN_PATIENCE, tokio::spawn(inquiry)).await,
            Ok(Ok(true))
        ) {
            counts.unchecked_logins.increment();
        }
        let now = jiff::Timestamp::now().as_second();
        let standing = self.standing(&account);
        let refusal = match identity.proof {
            Some(_) => standing.refusal(&account.name, now),
            None => standing.refusal_without_password(&account.name),
        };
        match refusal {
            None => Ok(()),
            Some((error, cause)) => {
                counts.barred_logins.increment();
                tracing::warn!(user = ?account.name, "login refused: {cause}");
                Err(error)
            }
        }
    }

    /// Asks the upstream, unless a concurrent login just has. Returns whether it answered.
    async fn inquire_for_login(
        self: Arc<Self>,
        account: Account,
        keys: Option<ScramKeys>,
        database: Option<String>,
    ) -> bool {
        let arrived = Instant::now();
        let mut last = self.turn(&account).lock_owned().await;
        let had_keys = keys.is_some();
        if let Some(last) = *last
            && last.began > arrived
            && (last.had_keys || !had_keys)
        {
            return last.answered;
        }
        let began = Instant::now();
        let answered = self.inquire(&account, keys, database).await;
        *last = Some(LastInquiry {
            began,
            had_keys,
            answered,
        });
        answered
    }

    /// Asks about every account when the accounts or the upstream may have changed. That finds
    /// which accounts are the upstream's, and notes a bar that no login has met yet.
    async fn survey(self: Arc<Self>) {
        let (mut state, mut reloads) = (self.upstream.states(), self.node.access.reloads());
        loop {
            // Both senders outlive this task, so neither wait fails.
            let answers = |state: &LinkState| *state != LinkState::Connecting;
            let _ = state.wait_for(answers).await;
            reloads.mark_unchanged();
            for account in self.node.access.accounts() {
                let _turn = self.turn(&account).lock_owned().await;
                self.inquire(&account, None, None).await;
            }
            tokio::select! {
                _ = state.changed() => {}
                _ = reloads.changed() => {}
            }
        }
    }

    fn turn(&self, account: &Account) -> Turn {
        let mut turns = self.turns.lock();
        turns.entry(account.name.clone()).or_default().clone()
    }

    fn standing(&self, account: &Account) -> Standing {
        let entry = account.verifier.as_ref().map(|one| one.salt().encode());
        let entry = entry.unwrap_or_default();
        let known = self.standings.lock().get(&account.name).cloned();
        (known.filter(|known| known.entry == entry)).unwrap_or(Standing {
            entry,
            ..Standing::default()
        })
    }

    /// Whether the upstream answered. The caller holds the account's turn.
    async fn inquire(
        self: &Arc<Self>,
        account: &Account,
        keys: Option<ScramKeys>,
        database: Option<String>,
    ) -> bool {
        let answered = Mutex::new(false);
        let report = |finding| {
            let mut standing = self.standing(account);
            standing.learn(finding);
            self.standings.lock().insert(account.name.clone(), standing);
            // The relay compares its own password without the upstream.
            let is_own = account.name == self.upstream.conninfo().user;
            *answered.lock() |= !(is_own && matches!(finding, Finding::SamePassword(_)));
        };
        let inquiry = inquire(&self.upstream, account, keys, database, report);
        let _ = timeout(INQUIRY_TIMEOUT, inquiry).await;
        let roles = self.clone();
        blocking(move || roles.save()).await;
        answered.into_inner()
    }

    /// A failure is logged, and the next inquiry tries again.
    fn save(&self) {
        let mut saved = self.saved.lock();
        let current = self.standings.lock().clone();
        if current != *saved {
            match stored::store(&self.node.dir, &current) {
                Ok(()) => *saved = current,
                Err(error) => tracing::warn!("could not store the state of roles: {error}"),
            }
        }
    }
}
