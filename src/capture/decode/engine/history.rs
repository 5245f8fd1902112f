//! The changes that are kept although no slot needs them, and what a slot needs to go back to them.

use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use walrelay_values::Name;
use walrelay_values::relation::Publication;
use walrelay_wire::{Lsn, Oid, PgResult, Xid};

use super::Engine;
use crate::capture::catalog::Catalog;
use crate::capture::decode::Captured;
use crate::storage::changelog::Definition;
use crate::storage::retention::history;

/// A database as the decoder has it between two steps.
pub struct Present {
    pub captured: Captured,
    pub decoded: Lsn,
    pub publications: Vec<Publication>,
}

impl Engine {
    /// Removes what neither a slot nor the history needs, as far as the last checkpoint.
    pub(super) fn trim_logs(&mut self) -> PgResult<()> {
        let history = self.history_from();
        for (stored, mark) in &mut self.state.databases {
            let Some(database) = self.reassembly.databases.get_mut(&stored.database) else {
                continue;
            };
            let needed = history.get(&stored.database).copied();
            let needed = needed.unwrap_or(database.needed).min(mark.segment);
            let log = database.writer.log().clone();
            let needed = log.first_kept(needed);
            let dated = log.time_before(needed);
            database.writer.trim(needed, *mark)?;
            if let Some(dated) = dated.filter(|(start, _)| *start == log.start()) {
                database.coverage.dated = database.coverage.dated.max(Some(dated));
                stored.dated = database.coverage.dated;
                self.reassembly.coverage_changed = true;
            }
        }
        Ok(())
    }

    fn history_from(&self) -> HashMap<Oid, Lsn> {
        let databases = self.reassembly.databases.iter();
        let logs =
            databases.map(|(oid, known)| (*oid, known.writer.log().spans_before(known.needed)));
        let logs: Vec<_> = logs.filter(|(_, spans)| !spans.is_empty()).collect();
        if logs.is_empty() {
            return HashMap::default();
        }
        // A disk that cannot be measured is left to refuse by itself.
        let settings = self.settings.get();
        let lacking = (self.log.budget()).map_or(0, |budget| history::lacking(&budget, &settings));
        history::plan(&logs, SystemTime::now().into(), &settings, lacking)
    }

    /// `None` if the database is not decoded.
    pub fn present(&mut self, database: Oid) -> PgResult<Option<Present>> {
        self.finish_replay()?;
        Ok(self
            .reassembly
            .databases
            .get(&database)
            .map(|known| Present {
                captured: known.captured(),
                decoded: self.position(),
                publications: known
                    .catalog
                    .iter()
                    .flat_map(Catalog::publications)
                    .collect(),
            }))
    }

    /// An open transaction that changed a table before a publication was created, and that one's name.
    pub fn older_than_publication(&mut self, database: Oid) -> PgResult<Option<(Xid, Name)>> {
        let present = self.present(database)?;
        let all = present.map_or(Vec::new(), |present| present.publications);
        let mut seen = HashSet::default();
        let mut open = self.reassembly.transactions.of_database(database);
        Ok(open.find_map(|(xid, open)| {
            let list = (open.body.first_publications()).filter(|list| seen.insert(list.id))?;
            let existed = HashSet::from_iter(Definition::parse(&list.content)?.publications?);
            let younger = all.iter().find(|one| !existed.contains(&one.name))?;
            Some((xid, younger.name.clone()))
        }))
    }

    /// The table that has this name at the decoder's position.
    pub fn find_table(
        &mut self,
        database: Oid,
        schema: &Name,
        name: &Name,
    ) -> PgResult<Option<Oid>> {
        self.finish_replay()?;
        let known = self.reassembly.databases.get(&database);
        Ok(known.and_then(|known| known.catalog.as_ref()?.find_table(schema, name)))
    }
}
