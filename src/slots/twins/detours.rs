//! Sends a consumer that this relay cannot serve on to the next host of its list.
//!
//! libpq and pgJDBC try the next host only if the login fails, and a login names no slot. So a
//! consumer that lists this relay first would come back for ever, and its slot would never move to
//! where this relay can serve it. The relay therefore remembers whom it has refused, and refuses
//! their next logins as a server that is starting does.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;
use walrelay_wire::{PgError, PgResult, SqlState};

use super::Twins;
use crate::backend::{ClientInfo, ConnectionKind};

/// Longer than the pause after which consumers try again.
const LIFETIME: Duration = Duration::from_secs(30);
const MAX_DETOURS: usize = 1024;

pub(super) type Detours = VecDeque<Detour>;

pub(super) struct Detour {
    client: Client,
    slot: String,
    until: Instant,
}

/// As much as a login shows of a consumer.
#[derive(PartialEq)]
struct Client {
    address: Option<IpAddr>,
    kind: ConnectionKind,
    user: String,
    database: Option<String>,
}

impl Client {
    fn of(info: &ClientInfo) -> Client {
        Client {
            address: info.address.ip(),
            kind: info.kind,
            user: info.user.clone(),
            database: info.database.clone(),
        }
    }
}

impl Twins {
    /// Notes that `client` asked for a slot that it may get from a twin, and cannot get here.
    pub fn send_on(&self, client: &ClientInfo, slot: &str) {
        let (client, mut detours) = (Client::of(client), self.detours.lock());
        detours.retain(|detour| detour.client != client || detour.slot != slot);
        if detours.len() == MAX_DETOURS {
            detours.pop_front();
        }
        detours.push_back(Detour {
            client,
            slot: slot.to_owned(),
            until: Instant::now() + LIFETIME,
        });
    }

    /// Forgets the consumers that were sent on for a slot that this relay can now serve.
    pub fn welcome_back(&self, slot: &str) {
        self.detours.lock().retain(|detour| detour.slot != slot);
    }

    /// Refuses the login of a client that was sent on.
    ///
    /// Other consumers can look the same. So unless a twin is known to serve every slot that it
    /// has, each refused start costs one login only, and two relays never both keep a client out.
    pub fn check_login(&self, client: &ClientInfo) -> PgResult<()> {
        let mut detours = self.detours.lock();
        detours.retain(|detour| Instant::now() < detour.until);
        let client = (!detours.is_empty()).then(|| Client::of(client));
        let is_due = |detour: &Detour| Some(&detour.client) == client.as_ref();
        let Some(index) = detours.iter().position(is_due) else {
            return Ok(());
        };
        let slot = detours[index].slot.clone();
        let complete_twin = self.find(|link| {
            let serves_all = link.report.slots.values().all(|mirror| mirror.is_ready);
            (serves_all && link.serves(&slot)).then_some(())
        });
        if complete_twin.is_none() {
            detours.remove(index);
        }
        let message = "the database system is not accepting connections";
        Err(PgError::new(SqlState::CANNOT_CONNECT_NOW, message)
            .with_detail(
                "This client asked for a replication slot that the relay cannot serve yet.",
            )
            .with_hint("List the relay's twin as a second host, or try again later."))
    }
}
