//! A table's row filters, and what they make of a change.

use walrelay_values::OutputSettings;
use walrelay_values::filter::Filter;
use walrelay_values::relation::{Actions, Published};
use walrelay_wal::heap::Datum;
use walrelay_wire::PgResult;

use crate::output::asking::Inquiry;
use crate::storage::changelog::Action;

#[inline]
pub fn publishes(actions: Actions, action: Action) -> bool {
    match action {
        Action::Insert => actions.insert,
        Action::Update => actions.update,
        Action::Delete => actions.delete,
        Action::Truncate => actions.truncate,
        Action::Unknown => actions != Actions::default(),
        Action::Publications => false,
    }
}

/// For inserts, updates and deletes, the filters of which a row has to pass one. With none, every
/// row passes.
pub struct Filters([PgResult<Vec<Filter>>; 3]);

impl Filters {
    pub fn new(published: &Published<'_>, settings: &OutputSettings) -> Filters {
        Filters(
            [Action::Insert, Action::Update, Action::Delete].map(|action| {
                let terms = || {
                    published
                        .deciding
                        .iter()
                        .filter(|c| publishes(c.actions, action))
                };
                if terms().any(|terms| terms.filter.is_none()) {
                    return Ok(Vec::new());
                }
                terms()
                    .filter_map(|terms| Filter::of(terms, published.target, settings))
                    .collect()
            }),
        )
    }

    #[inline]
    pub fn of(&self, action: Action) -> PgResult<&[Filter]> {
        let [insert, update, delete] = &self.0;
        let filters = match action {
            Action::Insert => insert,
            Action::Update => update,
            Action::Delete => delete,
            _ => return Ok(&[]),
        };
        filters.as_deref().map_err(Clone::clone)
    }

    /// Whether any of them looks at this column.
    pub fn reads(&self, column: usize) -> bool {
        self.0
            .iter()
            .flatten()
            .flatten()
            .any(|filter| filter.reads(column))
    }
}

/// An action with its old and new row.
type Change<'a> = (Action, Option<Vec<Datum<'a>>>, Option<Vec<Datum<'a>>>);

/// The change that the reader is to see, which has no rows if it sees none. An update that takes a
/// row into the filters becomes an insert, and one that takes it out becomes a delete.
///
/// Once `inquiry` lacks an answer, this only has it note what else there is to ask.
pub fn apply<'a>(
    filters: &[Filter],
    (action, old, new): Change<'a>,
    inquiry: &Inquiry<'_>,
) -> PgResult<Change<'a>> {
    // A later filter is not looked at while an earlier one is undecided. PostgreSQL may never get
    // as far.
    let passes = |row: &[Datum<'_>]| {
        let mut outcomes = filters.iter().map(|filter| filter.matches(row, inquiry));
        let outcome = outcomes.find(|outcome| *outcome != Ok(Some(false)));
        let passes = outcome.transpose()?.flatten().unwrap_or(filters.is_empty());
        PgResult::Ok(passes && !inquiry.is_lacking())
    };
    let (before, after) = match (&old, &new) {
        (Some(before), Some(after)) => (before, after),
        (Some(row), None) | (None, Some(row)) if passes(row)? => return Ok((action, old, new)),
        _ => return Ok((action, None, None)),
    };
    // An unchanged TOAST value is logged only as part of the old row's identity.
    let completed = after.iter().zip(before).map(|pair| match pair {
        (Datum::External(_), logged @ (Datum::Inline(_) | Datum::Compressed(_))) => *logged,
        (datum, _) => *datum,
    });
    let completed: Vec<_> = completed.collect();
    Ok(match (passes(before)?, passes(&completed)?) {
        (true, true) => (action, old, new),
        (true, false) => (Action::Delete, old, None),
        (false, true) => (Action::Insert, None, Some(completed)),
        (false, false) => (action, None, None),
    })
}
