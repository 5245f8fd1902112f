//! How publications cover a table, and what a reader of several of them gets.

use std::collections::HashMap;

use super::{Generated, Relation};
use crate::Name;
use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Actions {
    pub insert: bool,
    pub update: bool,
    pub delete: bool,
    pub truncate: bool,
}

/// How one publication publishes one table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    pub publication: Name,
    pub actions: Actions,
    /// Whose changes these are published as: 0 for the table's own, `n` for `ancestors[n - 1]`.
    /// The column list and the filter refer to that table.
    pub level: usize,
    /// The column list, as attribute numbers.
    pub columns: Option<Vec<i16>>,
    /// The row filter, as `pg_publication_rel.prqual` has it.
    pub filter: Option<Name>,
    /// Whether stored generated columns are published without a column list.
    pub generated: bool,
    /// The publication is younger than the table's definition, so PostgreSQL has not checked that
    /// they fit. Never stored.
    pub backdated: bool,
}

/// What a reader of some publications gets of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Published<'a> {
    pub actions: Actions,
    /// The table that the changes are sent as: this one or an ancestor.
    pub target: &'a Relation,
    /// The indexes in `target.columns` of the columns to send.
    pub columns: Vec<usize>,
    /// The publications that name `target`, whose row filters apply. For one action they are
    /// ORed in the order in which the reader named them, and one without a filter lets every row pass.
    pub deciding: Vec<&'a Coverage>,
}

impl Relation {
    /// The table that a [`Coverage::level`] refers to.
    pub fn ancestor(&self, level: usize) -> &Relation {
        let ancestor = level.checked_sub(1).and_then(|n| self.ancestors.get(n));
        ancestor.map_or(self, |ancestor| ancestor)
    }

    /// The table itself, and then the tables that it is a partition of.
    pub fn lineage(&self) -> impl Iterator<Item = &Relation> {
        std::iter::once(self).chain(self.ancestors.iter().map(|ancestor| &**ancestor))
    }

    /// Combines the named publications. `None` if none of them covers this table.
    pub fn publish(&self, names: &[Name]) -> PgResult<Option<Published<'_>>> {
        // Of a name that is given twice, the first place counts.
        let places: HashMap<_, _> = names
            .iter()
            .enumerate()
            .rev()
            .map(|(n, name)| (name, n))
            .collect();
        let covering = || {
            self.publications
                .iter()
                .filter(|c| places.contains_key(&c.publication))
        };
        let Some(level) = covering().map(|c| c.level).max() else {
            return Ok(None);
        };
        let target = self.ancestor(level);
        let mut deciding: Vec<_> = covering().filter(|c| c.level == level).collect();
        deciding.sort_by_key(|c| places[&c.publication]);
        let columns = target.published_columns(deciding[0]);
        if deciding
            .iter()
            .any(|c| target.published_columns(c) != columns)
        {
            let message = format!(
                "cannot use different column lists for table \"{}.{}\" in different publications",
                target.namespace, target.name
            );
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let actions = Actions {
            insert: covering().any(|c| c.actions.insert),
            update: covering().any(|c| c.actions.update),
            delete: covering().any(|c| c.actions.delete),
            truncate: covering().any(|c| c.actions.truncate),
        };
        Ok(Some(Published {
            actions,
            target,
            columns,
            deciding,
        }))
    }

    fn published_columns(&self, coverage: &Coverage) -> Vec<usize> {
        let is_sent = |&index: &usize| {
            let column = &self.columns[index];
            column.ty.is_some()
                && match (&coverage.columns, column.generated) {
                    (Some(list), _) => list.contains(&(index as i16 + 1)),
                    (None, Generated::No) => true,
                    (None, Generated::Stored) => coverage.generated,
                    (None, Generated::Virtual) => false,
                }
        };
        (0..self.columns.len()).filter(is_sent).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Type;
    use crate::relation::Column;
    use walrelay_wire::Oid;

    fn table(name: &str) -> Relation {
        let int4 = Arc::new(Type::builtin(Oid(23)).unwrap());
        Relation {
            name: name.into(),
            columns: ["a", "b"]
                .map(|name| Column::new(name, int4.clone()))
                .into(),
            ..Relation::default()
        }
    }

    fn coverage(name: &str, level: usize, columns: Option<Vec<i16>>) -> Coverage {
        Coverage {
            publication: name.into(),
            level,
            columns,
            ..Coverage::default()
        }
    }

    #[test]
    fn the_highest_ancestor_decides_and_actions_add_up() {
        let mut leaf = table("leaf");
        leaf.ancestors.push(table("root").into());
        leaf.publications = vec![coverage("own", 0, None), coverage("top", 1, Some(vec![2]))];
        leaf.publications[0].actions.delete = true;
        let published = leaf
            .publish(&["own".into(), "top".into()])
            .unwrap()
            .unwrap();
        assert_eq!(published.target.name, "root");
        assert_eq!(published.columns, [1]);
        assert!(published.actions.delete);
        assert_eq!(leaf.publish(&["else".into()]), Ok(None));
    }

    #[test]
    fn column_lists_must_agree() {
        let mut table = table("t");
        table.publications = vec![
            coverage("all", 0, None),
            coverage("both", 0, Some(vec![1, 2])),
            coverage("one", 0, Some(vec![1])),
        ];
        assert!(table.publish(&["all".into(), "both".into()]).is_ok());
        assert!(table.publish(&["all".into(), "one".into()]).is_err());
    }
}
