//! Asks the upstream whether anything there waits for the relay's acknowledgements.
//!
//! A connection that streams takes no commands, so the question has one of its own. That is closed
//! at once, since it takes one of the upstream's `max_wal_senders`.

use std::time::Duration;

use walrelay_wire::PgResult;

use super::candidate::show;
use crate::backend::ConnectionKind;
use crate::pgclient::{Client, ConnectOptions, Host, Target, Upstream};
use crate::settings::StandbyNames;

/// Tells the connection apart from the relay's stream in `pg_stat_replication`.
const APPLICATION_NAME: &str = "walrelay settings check";
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the upstream knows the relay's stream by.
#[derive(Clone)]
pub struct Names {
    pub host: Host,
    pub application_name: String,
    pub slot: String,
}

/// Whether commits or logical senders upstream may wait for the stream. Without an answer they may.
pub async fn may_wait(upstream: Upstream, stream: Names) -> bool {
    match tokio::time::timeout(TIMEOUT, ask(&upstream, &stream)).await {
        Ok(Ok(waits)) => waits,
        Ok(Err(error)) => {
            tracing::debug!("could not read the upstream's synchronous settings: {error}");
            true
        }
        Err(_) => true,
    }
}

async fn ask(upstream: &Upstream, stream: &Names) -> PgResult<bool> {
    let options = ConnectOptions {
        parameters: vec![("application_name".into(), APPLICATION_NAME.into())],
        ..ConnectOptions::new(ConnectionKind::Physical)
    };
    let hosts = std::slice::from_ref(&stream.host);
    let mut client =
        Client::connect_among(upstream.conninfo(), hosts, Target::Any, &options).await?;
    let standbys = show(&mut client, "synchronous_standby_names").await?;
    // PostgreSQL has this setting since version 17, and before that logs an error for the question.
    let version = upstream.parameter("server_version_num");
    let slots = match version.and_then(|number| number.parse().ok()) {
        Some(..170_000_u32) => None,
        _ => show(&mut client, "synchronized_standby_slots").await?,
    };
    Ok(
        lists_standby(&standbys.unwrap_or_default(), &stream.application_name)
            || lists_slot(&slots.unwrap_or_default(), &stream.slot),
    )
}

/// A list that cannot be read counts as naming every standby.
fn lists_standby(list: &str, application_name: &str) -> bool {
    let names = StandbyNames::parse(list).ok();
    !list.is_empty() && names.is_none_or(|names| names.priority(application_name) > 0)
}

fn lists_slot(list: &str, slot: &str) -> bool {
    let mut names = list.split(',').map(|name| name.trim().trim_matches('"'));
    names.any(|name| name.eq_ignore_ascii_case(slot))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relay_is_found_in_the_upstreams_lists() {
        for list in ["walrelay", "*", "ANY 1 (b, \"WalRelay\")", "2 ("] {
            assert!(lists_standby(list, "walrelay"), "{list}");
        }
        for list in ["", "FIRST 1 (b, walrelay2)"] {
            assert!(!lists_standby(list, "walrelay"), "{list}");
        }
        assert!(lists_slot("b, \"walrelay\"", "walrelay"));
        assert!(!lists_slot("", "walrelay") && !lists_slot("walrelay2", "walrelay"));
    }
}
