//! GROUP BY and aggregates.

use std::collections::BTreeMap;

use walrelay_wire::PgResult;

use super::{Cursor, evaluate};
use crate::sql::aggregate::Accumulator;
use crate::sql::eval::Machine;
use crate::sql::eval::sort::arranged;
use crate::sql::plan::{AggregateCall, Grouping, Query};
use crate::sql::value::{Row, Value};

impl Cursor {
    /// For each group, its first row and then its aggregates.
    pub(super) async fn groups(
        &mut self,
        query: &Query,
        grouping: &Grouping,
        machine: &mut Machine<'_>,
    ) -> PgResult<Vec<Row>> {
        let new_group = |row: &Row| {
            let folds = grouping.aggregates.iter().map(|_| Fold::default());
            (row.clone(), folds.collect())
        };
        let mut groups: BTreeMap<Row, (Row, Vec<Fold>)> = BTreeMap::new();
        let (mut key, mut inputs) = (Row::new(), Row::new());
        while self.advance(query, machine).await? {
            evaluate(&grouping.keys, &self.row, &mut key, machine).await?;
            if !groups.contains_key(&key) {
                machine.keep(&key)?;
                machine.keep(&self.row)?;
                machine.keep_bytes(grouping.aggregates.len() * size_of::<Fold>())?;
                groups.insert(key.clone(), new_group(&self.row));
            }
            let folds = groups
                .get_mut(&key)
                .map(|group| &mut group.1[..])
                .unwrap_or_default();
            for (call, fold) in grouping.aggregates.iter().zip(folds) {
                if machine.holds(call.filter.as_deref(), &self.row).await? {
                    evaluate(&call.inputs, &self.row, &mut inputs, machine).await?;
                    fold.add(call, &inputs, machine)?;
                }
            }
        }
        if groups.is_empty() && grouping.keys.is_empty() {
            self.row.resize(grouping.width, Value::Null);
            groups.insert(key, new_group(&self.row));
        }
        let mut rows = Vec::with_capacity(groups.len());
        for (mut row, folds) in groups.into_values() {
            if machine.count_row() {
                machine.pause().await?;
            }
            for (call, fold) in grouping.aggregates.iter().zip(folds) {
                row.push(fold.finish(call, machine).await?);
            }
            rows.push(row);
        }
        Ok(rows)
    }
}

/// An aggregate, and the inputs that wait for its DISTINCT or ORDER BY.
#[derive(Default)]
struct Fold {
    accumulator: Accumulator,
    waiting: Vec<Row>,
    /// The most that the accumulator has been charged for.
    charged_bytes: usize,
}

impl Fold {
    fn add(
        &mut self,
        call: &AggregateCall,
        inputs: &[Value],
        machine: &mut Machine<'_>,
    ) -> PgResult<()> {
        let waits = call.distinct || !call.order.is_empty();
        if waits || call.aggregate.collects() {
            machine.keep(inputs)?;
        }
        if waits {
            self.waiting.push(inputs.to_vec());
            return Ok(());
        }
        self.accumulator.add(call.aggregate, call.ty, inputs)?;
        let growth = self
            .accumulator
            .heap_bytes()
            .saturating_sub(self.charged_bytes);
        self.charged_bytes += growth;
        machine.keep_bytes(growth)
    }

    async fn finish(mut self, call: &AggregateCall, machine: &mut Machine<'_>) -> PgResult<Value> {
        for inputs in &arranged(self.waiting, call.distinct, &call.order).await {
            if machine.count_row() {
                machine.pause().await?;
            }
            self.accumulator.add(call.aggregate, call.ty, inputs)?;
        }
        self.accumulator.finish(call.aggregate, call.ty)
    }
}
