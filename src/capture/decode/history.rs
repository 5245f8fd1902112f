//! How far back a database's slots can go, and the requests that let one do so.

use std::time::SystemTime;

use foldhash::HashMap;
use walrelay_values::Name;
use walrelay_wire::{Lsn, Oid, PgResult, Timestamp, Xid};

use super::{Captured, Decoder, Engine, Present};

/// The positions from which a database's change log lacks nothing up to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub from: Lsn,
    /// The log has every transaction that committed at this time or later.
    pub time: Timestamp,
    /// How far the database has been decoded.
    pub until: Lsn,
}

impl Captured {
    /// `None` while its first slot is being created. It does no I/O.
    pub fn reach(&self, decoded: Lsn) -> Option<Reach> {
        let Captured { coverage, log, .. } = self;
        let from = coverage.complete_from?.max(log.whole_from());
        let stop = coverage.gaps.last().filter(|_| coverage.is_lost());
        let dated = coverage.dated.filter(|(before, _)| *before >= from);
        let times = dated
            .map(|(_, time)| time)
            .into_iter()
            .chain(log.time_after(from));
        Some(Reach {
            from,
            time: times.fold(SystemTime::now().into(), Timestamp::min),
            until: stop.map_or(decoded, |gap| gap.from).max(from),
        })
    }
}

impl Decoder {
    /// Runs `step`, which may move a slot of `database` back, and then [`Decoder::retain`]. Nothing is
    /// removed in between, so what `step` has found in the change log stays there.
    pub async fn go_back<T: Send + 'static>(
        &self,
        database: Oid,
        step: impl FnOnce(Option<Present>) -> T + Send + 'static,
        needs: impl FnOnce() -> HashMap<Oid, Lsn> + Send + 'static,
    ) -> PgResult<T> {
        let work = move |engine: &mut Engine| {
            let outcome = step(engine.present(database)?);
            engine.retain(&needs()).map(|()| outcome)
        };
        self.run(work).await
    }

    /// Removes the history that is too old, or for which the disk has no room.
    pub async fn trim(&self) -> PgResult<()> {
        self.run(Engine::trim).await
    }

    /// See [`Engine::older_than_publication`].
    pub async fn older_than_publication(&self, database: Oid) -> PgResult<Option<(Xid, Name)>> {
        (self.run(move |engine| engine.older_than_publication(database))).await
    }

    /// See [`Engine::find_table`].
    pub async fn find_table(
        &self,
        database: Oid,
        schema: Name,
        name: Name,
    ) -> PgResult<Option<Oid>> {
        (self.run(move |engine| engine.find_table(database, &schema, &name))).await
    }
}
