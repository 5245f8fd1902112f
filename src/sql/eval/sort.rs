//! DISTINCT and ORDER BY.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use crate::blocking::blocking;
use crate::sql::ast::Direction;
use crate::sql::value::{Row, Value};

/// More than this is sorted on a blocking thread, since a sort cannot yield to other tasks.
const INLINE_BYTES: usize = 256 << 10;

pub async fn arranged(
    mut rows: Vec<Row>,
    distinct: bool,
    order: &[(usize, Direction)],
) -> Vec<Row> {
    let mut sizes = rows.iter().flatten().map(Value::footprint);
    if sizes.try_fold(INLINE_BYTES, usize::checked_sub).is_some() {
        arrange(&mut rows, distinct, order);
        return rows;
    }
    let order = order.to_vec();
    blocking(move || {
        arrange(&mut rows, distinct, &order);
        rows
    })
    .await
}

fn arrange(rows: &mut Vec<Row>, distinct: bool, order: &[(usize, Direction)]) {
    if distinct {
        *rows = BTreeSet::from_iter(rows.drain(..)).into_iter().collect();
    }
    rows.sort_by(|a, b| {
        let compare = |&(index, direction): &(usize, Direction)| {
            let (a, b) = (&a[index], &b[index]);
            let reversed = if a.is_null() || b.is_null() {
                direction.nulls_first
            } else {
                direction.descending
            };
            if reversed { b.cmp(a) } else { a.cmp(b) }
        };
        order
            .iter()
            .map(compare)
            .find(|ordering| ordering.is_ne())
            .unwrap_or(Ordering::Equal)
    });
}
