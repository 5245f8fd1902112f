//! Which publications cover a table, and on what terms.

use std::collections::BTreeSet;
use std::sync::Arc;

use walrelay_values::Name;
use walrelay_values::relation::{Actions, Coverage};
use walrelay_wire::Oid;

use super::resolver::Builder;
use super::rows::{Class, Publication, PublishedRel, PublishedSchema};
use super::view::View;

/// What takes a scan of all of `pg_publication` to know.
#[derive(Clone)]
pub struct Publications {
    pub names: Arc<[Name]>,
    for_all_tables: Arc<[Oid]>,
}

impl Builder<'_> {
    pub fn publications(&mut self) -> Publications {
        self.cached(
            |kinds| &mut kinds.publications,
            (),
            |builder| {
                let all = || builder.view.all::<Publication>();
                let for_all_tables = all()
                    .filter(|row| row.puballtables)
                    .map(|row| row.oid)
                    .collect();
                let names = all().map(|row| row.pubname.clone()).collect();
                if builder.latest.publication_names != names {
                    builder.latest.publication_names = names;
                }
                let names = builder.latest.publication_names.clone();
                Publications {
                    names,
                    for_all_tables,
                }
            },
        )
    }

    /// The publications that cover a table, in the order of their OIDs. `ancestors` start with its
    /// parent. The publications that do not cover it cost nothing.
    pub fn covering(&mut self, class: &Class, ancestors: &[&Class]) -> Vec<Coverage> {
        let (view, lineage) = (self.view, [&[class], ancestors].concat());
        let mut oids = BTreeSet::from_iter(self.publications().for_all_tables.iter().copied());
        for table in &lineage {
            oids.extend(view.under::<PublishedRel>(table.oid).map(|row| row.prpubid));
            let schemas = view.under::<PublishedSchema>(table.relnamespace);
            oids.extend(schemas.map(|row| row.pnpubid));
        }
        let terms = |oid| coverage(view, view.get(oid)?, &lineage);
        oids.into_iter().filter_map(terms).collect()
    }
}

pub fn actions(publication: &Publication) -> Actions {
    Actions {
        insert: publication.pubinsert,
        update: publication.pubupdate,
        delete: publication.pubdelete,
        truncate: publication.pubtruncate,
    }
}

/// `lineage` is the table and then its ancestors.
fn coverage(view: View<'_>, publication: &Publication, lineage: &[&Class]) -> Option<Coverage> {
    // A partitioned table has no changes of its own but TRUNCATE, which its partitions report.
    let kind = lineage[0].relkind;
    if lineage[0].oid < Oid::FIRST_USER || !(kind == b'r' || kind == b'p' && publication.pubviaroot)
    {
        return None;
    }
    let listing = |table: &Class| view.pair::<PublishedRel>(table.oid, publication.oid);
    let is_wholesale = |table: &Class| {
        publication.puballtables
            || view
                .pair::<PublishedSchema>(table.relnamespace, publication.oid)
                .is_some()
    };
    let topmost = lineage
        .iter()
        .rposition(|table| is_wholesale(table) || listing(table).is_some())?;
    let level = if publication.pubviaroot { topmost } else { 0 };
    let terms = listing(lineage[level]);
    Some(Coverage {
        publication: publication.pubname.clone(),
        actions: actions(publication),
        level,
        columns: terms.and_then(|terms| terms.prattrs.clone()),
        filter: terms
            .filter(|_| !is_wholesale(lineage[level]))
            .and_then(|terms| terms.prqual.clone()),
        generated: publication.pubgencols == b's',
        backdated: false,
    })
}
