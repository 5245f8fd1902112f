//! Which publications cover a table, and on what terms.

use walrelay_values::relation::{Actions, Coverage};
use walrelay_wire::Oid;

use super::history::View;
use super::rows::{Class, Publication, PublishedRel, PublishedSchema};

/// The publications that cover a table. `ancestors` start with its parent.
pub fn of(view: View<'_>, class: &Class, ancestors: &[&Class]) -> Vec<Coverage> {
    let lineage = [&[class], ancestors].concat();
    let publications = view.all::<Publication>();
    (publications.filter_map(|publication| coverage(view, publication, &lineage))).collect()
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
        actions: Actions {
            insert: publication.pubinsert,
            update: publication.pubupdate,
            delete: publication.pubdelete,
            truncate: publication.pubtruncate,
        },
        level,
        columns: terms.and_then(|terms| terms.prattrs.clone()),
        filter: terms
            .filter(|_| !is_wholesale(lineage[level]))
            .and_then(|terms| terms.prqual.clone()),
        generated: publication.pubgencols == b's',
    })
}
