//! Lets a slot that has gone back read changes through publications that are younger than they are.
//!
//! A publication that existed at a change applies as it was then, so a replay is what the first
//! reading was. One that did not would be an error, or be passed over. It applies as it stood when
//! the slot went back instead.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;
use walrelay_values::Name;
use walrelay_values::relation::Publication;

use super::{Pass, Renderer, damaged};
use crate::output::plugin::Plugin;
use crate::storage::changelog::{
    Action, Definition, DefinitionId, Found, ReadResult, Reader, Stored,
};

/// A time in which the same publications were yet to be created.
pub(super) struct Era {
    /// Sets apart what is cached for this era from what the same definition gives in others.
    salt: u64,
    /// Their places in the list of backdated publications.
    unborn: Vec<usize>,
}

fn unborn(all: &[Publication], existing: &[Name]) -> Vec<usize> {
    let existing: HashSet<_> = existing.iter().collect();
    let places = 0..all.len();
    places
        .filter(|&place| !existing.contains(&all[place].name))
        .collect()
}

impl Era {
    /// What a definition is cached under.
    pub fn key(era: Option<&Era>, id: DefinitionId) -> DefinitionId {
        DefinitionId(id.0 ^ era.map_or(0, |era| era.salt))
    }
}

impl<P: Plugin> Renderer<P> {
    /// Makes a definition say what it would have said had the era's unborn publications existed.
    pub(super) fn backdate(&self, stored: &mut Stored, era: &Era) {
        let Some((_, all)) = &self.selection.backdated else {
            return;
        };
        // A table's definition of version 1 lists the publications that existed itself.
        let own = (stored.table.as_ref().and(stored.publications.as_ref()))
            .map(|existing| unborn(all, existing));
        for publication in own
            .as_ref()
            .unwrap_or(&era.unborn)
            .iter()
            .map(|&at| &all[at])
        {
            if let Some(names) = &mut stored.publications {
                names.push(publication.name.clone());
            }
            // The transaction may have created it before this change.
            if let Some(table) = &mut stored.table
                && !(table.publications.iter()).any(|own| own.publication == publication.name)
            {
                table.publications.extend(publication.covering(table));
            }
        }
    }
}

impl<P: Plugin> Pass<'_, P> {
    /// Has definitions read as they are to be for this entry.
    #[inline]
    pub(super) fn enter_era(&mut self, reader: &mut Reader, found: &Found) -> ReadResult<()> {
        if let Some((until, all)) = &self.renderer.selection.backdated {
            let era = (found.entry.at.start < *until).then(|| self.era_of(reader, found, all));
            self.set_era(era.transpose()?.flatten());
        }
        Ok(())
    }

    pub(super) fn set_era(&mut self, era: Option<Arc<Era>>) {
        if era.as_ref().map(|era| era.salt) != self.era.as_ref().map(|era| era.salt) {
            self.at_hand.clear();
            self.era = era;
        }
    }

    /// `None` if all the publications existed at the entry's first change.
    fn era_of(
        &self,
        reader: &mut Reader,
        found: &Found,
        all: &[Publication],
    ) -> ReadResult<Option<Arc<Era>>> {
        let mut uses = found.uses.iter();
        let Some(list) = uses.find(|used| used.action == Action::Publications) else {
            let (salt, unborn) = (u64::MAX, Vec::new());
            return Ok(Some(Arc::new(Era { salt, unborn })));
        };
        let (id, eras) = (list.table, &self.renderer.eras);
        let cached = eras.lock().get(id);
        let era = match cached {
            Some(era) => era,
            None => {
                let content = reader.definition(found.next.segment, id, self.io)?;
                let existing = Definition::parse(&content).and_then(|stored| stored.publications);
                let existing = existing.ok_or_else(|| damaged("it lists no publications"))?;
                let unborn = unborn(all, &existing);
                let bytes = size_of_val(&unborn[..]);
                // The list's own identifier would cancel itself out.
                let salt = id.0.rotate_left(17) | 1;
                eras.lock()
                    .insert(id, Era { salt, unborn }, bytes, Instant::now())
            }
        };
        Ok(Some(era).filter(|era| !era.unborn.is_empty()))
    }
}
