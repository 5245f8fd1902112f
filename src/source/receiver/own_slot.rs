//! The name of the relay's slot upstream.
//!
//! Two relays on one slot take turns to move it, and each then removes WAL that the other needs.
//! So unless `primary_slot_name` is set, a new data directory takes only a name that is free, and
//! keeps it.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use walrelay_wire::{Lsn, PgError, PgResult, SqlState};

use super::candidate::Candidate;
use super::plan::Obstacle;
use crate::pgclient::Upstream;

/// The name that the first relay of a cluster gets.
pub const FIRST_SLOT: &str = "walrelay";

/// What to say wherever the slot turns out to be gone.
pub const WHO_DROPS_SLOTS: &str = "Patroni drops the slots that it does not know: add the relay's \
    to ignore_slots in its configuration.";

/// How long a host that is not the one to follow may take to say whether it has a slot.
const PATIENCE: Duration = Duration::from_secs(2);

/// A name that no other relay has. It is random, because a relay that is down may have no slot on
/// this host yet.
pub fn unique_name() -> PgResult<String> {
    let number = getrandom::u32().map_err(|error| {
        let message = format!("could not make up a name for the relay's slot: {error}");
        PgError::new(SqlState::INTERNAL_ERROR, message)
    })?;
    Ok(format!("{FIRST_SLOT}_{number:08x}"))
}

/// Picks a new data directory's name. Only by creating [`FIRST_SLOT`] does a relay get that one.
pub async fn claim(upstream: &Upstream, chosen: &mut Candidate) -> Result<String, Obstacle> {
    let hosts = upstream.conninfo().hosts.iter();
    let others = hosts.filter(|&host| host != chosen.client.host());
    let looks = others.map(|host| async move {
        let look = async {
            let mut other = Candidate::connect(upstream, host).await?;
            other.slot(FIRST_SLOT).await
        };
        matches!(timeout(PATIENCE, look).await, Ok(Ok(Some(_))))
    });
    let is_elsewhere = join_all(looks).await.contains(&true);
    if !is_elsewhere {
        match chosen.create_slot(FIRST_SLOT).await {
            Ok(()) => return Ok(FIRST_SLOT.to_owned()),
            Err(error) if error.code == SqlState::DUPLICATE_OBJECT => {}
            Err(error) => return Err(error.into()),
        }
    }
    let name = unique_name()?;
    tracing::warn!(
        "the upstream already has a slot \"{FIRST_SLOT}\", so this relay uses \"{name}\". If the \
         relay that made the other is gone for good, drop that slot, since it holds WAL"
    );
    Ok(name)
}

/// Makes a slot that a new data directory finds hold the WAL since the upstream's last checkpoint,
/// as a new slot does. Without that WAL, decoding could not begin before the next checkpoint.
pub async fn take_over(chosen: &mut Candidate, name: &str) -> Result<(), Obstacle> {
    // A replication connection has no other way to ask where that checkpoint is.
    let probe = unique_name()?;
    let create = format!("CREATE_REPLICATION_SLOT {probe} TEMPORARY PHYSICAL (RESERVE_WAL)");
    match chosen.client.query(&create).await {
        Err(error) if error.code == SqlState::CONFIGURATION_LIMIT_EXCEEDED => return Ok(()),
        created => drop(created?),
    }
    let size = chosen.remote.layout.segment_size;
    let segment = |found: Option<Lsn>| {
        (found.and_then(Lsn::valid)).map_or(Lsn::MAX, |position| size.start(position))
    };
    if segment(chosen.slot(&probe).await?) < segment(chosen.slot(name).await?) {
        match chosen.drop_slot(name).await {
            // The first attempt to stream reports that.
            Err(error) if error.code == SqlState::OBJECT_IN_USE => {}
            Err(error) => return Err(error.into()),
            Ok(_) => chosen.create_slot(name).await?,
        }
    }
    chosen.drop_slot(&probe).await?;
    Ok(())
}
