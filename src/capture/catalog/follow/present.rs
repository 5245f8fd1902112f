//! What an operator's commands ask of a [`Catalog`]: its committed tables and publications.

use foldhash::HashMap;
use walrelay_values::Name;
use walrelay_values::relation::{Listing, Publication};
use walrelay_wire::{Oid, Xid};

use super::Catalog;
use crate::capture::catalog::define::is_publishable;
use crate::capture::catalog::objects::schema_name;
use crate::capture::catalog::publications::actions;
use crate::capture::catalog::rows::{self, Class, PublishedRel, PublishedSchema};

impl Catalog {
    /// The table, partitioned table or materialized view of this name.
    pub fn find_table(&self, schema: &Name, name: &Name) -> Option<Oid> {
        let view = self.state.view(Xid::INVALID);
        let mut tables = view
            .all::<Class>()
            .filter(|class| b"rpm".contains(&class.relkind));
        let is_named = |class: &&Class| {
            class.relname == *name && schema_name(view, class.relnamespace) == *schema
        };
        tables.find(is_named).map(|class| class.oid)
    }

    /// All publications, in the order of their OIDs.
    pub fn publications(&self) -> Vec<Publication> {
        let view = self.state.view(Xid::INVALID);
        let mut all = std::collections::BTreeMap::new();
        for row in view.all::<rows::Publication>() {
            let publication = Publication {
                name: row.pubname.clone(),
                actions: actions(row),
                all_tables: row.puballtables,
                via_root: row.pubviaroot,
                generated: row.pubgencols == b's',
                ..Publication::default()
            };
            all.insert(row.oid, publication);
        }
        for row in view.all::<PublishedRel>() {
            let (columns, filter) = (row.prattrs.clone(), row.prqual.clone());
            if let Some(publication) = all.get_mut(&row.prpubid) {
                (publication.tables).insert(row.prrelid, Listing { columns, filter });
            }
        }
        let mut members = HashMap::<Oid, Vec<Oid>>::default();
        for class in view.all::<Class>().filter(|class| is_publishable(class)) {
            members
                .entry(class.relnamespace)
                .or_default()
                .push(class.oid);
        }
        for row in view.all::<PublishedSchema>() {
            if let Some(publication) = all.get_mut(&row.pnpubid) {
                publication.schemas.push(schema_name(view, row.pnnspid));
                for table in members.get(&row.pnnspid).into_iter().flatten() {
                    // A schema's tables are published whole, even those that are listed too.
                    publication.tables.entry(*table).or_default().filter = None;
                }
            }
        }
        all.into_values().collect()
    }
}
