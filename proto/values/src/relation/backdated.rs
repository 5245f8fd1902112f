//! A publication by itself, so that it can be applied to changes from before it was created.

use std::collections::BTreeMap;

use super::{Actions, Coverage, Relation, RelationKind};
use crate::Name;
use walrelay_wire::{Oid, PgError, SqlState};

/// What the catalogs said of one publication at some moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Publication {
    pub name: Name,
    pub actions: Actions,
    pub all_tables: bool,
    pub via_root: bool,
    /// Whether stored generated columns are published without a column list.
    pub generated: bool,
    /// The schemas that it publishes whole. They stand for the tables that were dropped earlier.
    pub schemas: Vec<Name>,
    /// The tables that it lists, and those of its schemas. An OID outlasts a renaming.
    pub tables: BTreeMap<Oid, Listing>,
}

/// The terms on which a publication lists a table, as in [`Coverage`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Listing {
    pub columns: Option<Vec<i16>>,
    pub filter: Option<Name>,
}

impl Publication {
    /// How it would have covered a table that was defined like this.
    pub fn covering(&self, table: &Relation) -> Option<Coverage> {
        let has_changes = match table.kind {
            RelationKind::Table => true,
            RelationKind::Partitioned => self.via_root,
            RelationKind::MaterializedView => false,
        };
        if !has_changes || table.oid < Oid::FIRST_USER {
            return None;
        }
        let topmost = (0..=table.ancestors.len()).rfind(|&level| {
            let table = table.ancestor(level);
            self.all_tables
                || self.tables.contains_key(&table.oid)
                || self.schemas.contains(&table.namespace)
        })?;
        let level = if self.via_root { topmost } else { 0 };
        let listing = self.tables.get(&table.ancestor(level).oid);
        let Listing { columns, filter } = listing.cloned().unwrap_or_default();
        Some(Coverage {
            publication: self.name.clone(),
            actions: self.actions,
            level,
            columns,
            filter,
            generated: self.generated,
            backdated: true,
        })
    }
}

impl Coverage {
    /// The error for a change that backdated terms cannot be applied to.
    pub fn misfit(&self, table: &Relation, fault: &str) -> PgError {
        let message = format!(
            "publication \"{}\" does not fit an older change to table \"{}.{}\"",
            self.publication, table.namespace, table.name
        );
        PgError::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .with_detail(fault)
            .with_hint(
                "Alter the publication and rewind the slot to \"now\", or start at a later position.",
            )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(oid: u32, schema: &str) -> Relation {
        Relation {
            oid: Oid(oid),
            namespace: schema.into(),
            ..Relation::default()
        }
    }

    #[test]
    fn a_table_is_found_by_oid_by_schema_or_through_its_root() {
        let listing = Listing {
            columns: Some(vec![2]),
            filter: None,
        };
        let mut publication = Publication {
            schemas: vec!["whole".into()],
            tables: [(Oid(20000), listing)].into(),
            ..Publication::default()
        };
        let terms = |publication: &Publication, table: &Relation| {
            let coverage = publication.covering(table)?;
            Some((coverage.level, coverage.columns))
        };
        let listed = table(20000, "any");
        assert_eq!(terms(&publication, &listed), Some((0, Some(vec![2]))));
        assert_eq!(terms(&publication, &table(20001, "whole")), Some((0, None)));
        let mut other = table(20002, "any");
        assert_eq!(terms(&publication, &other), None);
        other.ancestors.push(listed.into());
        assert_eq!(terms(&publication, &other), Some((0, None)));
        publication.via_root = true;
        assert_eq!(terms(&publication, &other), Some((1, Some(vec![2]))));
    }
}
