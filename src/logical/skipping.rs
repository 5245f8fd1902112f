//! The tables that an operator has told a slot to leave out.
//!
//! A slot holds their OIDs, so a table stays skipped under a new name, and another table that takes
//! its name is not.

use foldhash::HashSet;
use walrelay_values::{Encoding, Name, OutputSettings, unescape};
use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState};

use super::Logical;
use crate::audit::audit;
use crate::backend::Backend;
use crate::blocking::blocking;
use crate::capture::decode::Captured;
use crate::lexer::{Lexer, Token};
use crate::output::{Selection, TableName};
use crate::slots::{LogicalSlot, SkippedTable, SlotInfo, SlotState, missing, refusal};
use crate::storage::changelog::{Definition, Io, Reader};

/// The most tables that one slot skips.
const MAX_SKIPPED: usize = 1000;
/// How many of a slot's next transactions are searched for a table's name.
const MAX_SEARCHED: usize = 100_000;

/// For how long a reader's [`Selection`] holds.
pub(super) struct Terms {
    /// The slot's. Another means that it has been altered.
    pub generation: u64,
    /// From here on it needs no backdated publications, and can share others' output.
    pub until: Lsn,
}

impl Terms {
    /// For a reader of `state` that is at `position`.
    pub fn of(state: &SlotState, position: Lsn) -> (Terms, Selection) {
        let slot = state.logical();
        let skipped = slot.iter().flat_map(|slot| &slot.skipped);
        let rewound = slot.and_then(|slot| slot.rewound.as_ref());
        let rewound = rewound.filter(|rewound| position < rewound.at);
        let terms = Terms {
            generation: state.generation,
            until: rewound.map_or(Lsn::MAX, |rewound| rewound.at),
        };
        let selection = Selection {
            skipped: skipped.map(|table| table.oid).collect(),
            backdated: rewound.map(|rewound| (rewound.at, rewound.publications.clone())),
            ..Selection::default()
        };
        (terms, selection)
    }
}

/// Splits `schema.table` by SQL's rules. A table alone is in `public`.
fn split_name(text: &str) -> PgResult<(String, String)> {
    let tokens: Vec<_> = Lexer::new(text)
        .take(4)
        .collect::<Result<_, _>>()
        .unwrap_or_default();
    let name = |token: &Token<'_>| token.name().map(String::from);
    let split = match &tokens[..] {
        [table] => Some("public".to_owned()).zip(name(table)),
        [schema, dot, table] if dot.is(".") => name(schema).zip(name(table)),
        _ => None,
    };
    split.ok_or_else(|| {
        PgError::new(
            SqlState::INVALID_NAME,
            format!("invalid table name \"{text}\""),
        )
        .with_hint("Write schema.table, with double quotes where SQL needs them.")
    })
}

/// The first table from `from` on that had this name at a change, other than those in `passed`.
/// Does blocking I/O.
fn search(
    mut reader: Reader,
    from: Lsn,
    wanted: &TableName,
    passed: &[Oid],
) -> PgResult<Option<Oid>> {
    let (mut place, mut seen) = (reader.near(from)?, HashSet::default());
    reader.skip(&mut place, from, Io::Disk)?;
    for _ in 0..MAX_SEARCHED {
        let Some(found) = reader.entry(&mut place, Io::Disk)? else {
            break;
        };
        for used in found.uses.iter().filter(|used| seen.insert(used.table)) {
            let content = reader.definition(found.next.segment, used.table, Io::Disk)?;
            let table = Definition::parse(&content).and_then(|stored| stored.table);
            let mut lineage = table.iter().flat_map(|table| table.lineage());
            if let Some(table) = lineage.find(|t| wanted.is_name_of(t) && !passed.contains(&t.oid))
            {
                return Ok(Some(table.oid));
            }
        }
        place = found.next;
    }
    Ok(None)
}

impl Logical {
    /// Reads `schema.table`, and looks it up in the database's catalogs as they are now.
    pub(super) async fn table_name(
        &self,
        text: &str,
        database: Oid,
        settings: &OutputSettings,
    ) -> PgResult<TableName> {
        let encode = |text: &str| {
            let converted = settings.to_server(text, Encoding::UTF8)?;
            PgResult::Ok(Name::from(unescape(&converted).as_slice()))
        };
        let (schema, name) = split_name(text)?;
        let (schema, name) = (encode(&schema)?, encode(&name)?);
        let oid = (self
            .0
            .decoder
            .find_table(database, schema.clone(), name.clone()))
        .await?;
        Ok(TableName { schema, name, oid })
    }

    async fn slot_table(&self, slot: &LogicalSlot, text: &str) -> PgResult<(Captured, TableName)> {
        let (captured, _) = self.history(slot.database, &slot.database_name).await?;
        let settings =
            (self.apply(captured.coverage.encoding, &slot.database_name, "", &[])).await?;
        let table = self.table_name(text, slot.database, &settings).await?;
        Ok((captured, table))
    }

    async fn alterable(&self, name: &str) -> PgResult<(SlotInfo, LogicalSlot)> {
        self.0.slots.consult(name).await;
        let info = self.0.slots.get(name).ok_or_else(|| missing(name))?;
        let Some(slot) = info.state.logical().cloned() else {
            return Err(refusal(format!(
                "physical replication slot \"{name}\" has no tables to skip"
            )));
        };
        match (&info.state.invalidated, slot.confirmed) {
            (Some(why), _) => {
                let message = format!("cannot alter invalidated replication slot \"{name}\"");
                Err(refusal(message).with_detail(&why.detail))
            }
            (None, None) => Err(refusal(format!(
                "replication slot \"{name}\" is being created"
            ))),
            (None, Some(_)) => self.require_data(&info.state).map(|()| (info, slot)),
        }
    }

    /// Has a slot leave out the changes to a table and its partitions. The name means what it does at
    /// the slot's next change to such a table, since that is the name in the error of a stop.
    pub async fn skip_table(&self, name: &str, text: &str, by: &Backend) -> PgResult<()> {
        let (info, slot) = self.alterable(name).await?;
        let (captured, wanted) = self.slot_table(&slot, text).await?;
        // A slot that has stopped again has met another table of that name.
        let passed = slot.skipped.iter().filter(|_| info.stopped.is_some());
        let passed: Vec<_> = passed.map(|table| table.oid).collect();
        let (from, present) = (slot.confirmed.unwrap_or_default(), wanted.oid);
        let ahead = blocking(move || search(captured.log.reader(), from, &wanted, &passed)).await?;
        let (schema, table) = split_name(text)?;
        let Some(oid) = ahead.or(present) else {
            let message = format!("table \"{schema}.{table}\" does not exist");
            return Err(PgError::new(SqlState::UNDEFINED_TABLE, message)
                .with_detail("Nor do the slot's next transactions change a table of that name."));
        };
        let mut skipped = slot.skipped;
        let Err(place) = skipped.binary_search_by_key(&oid, |table| table.oid) else {
            return Ok(self.0.slots.save().await?);
        };
        if skipped.len() >= MAX_SKIPPED {
            let message = format!("a slot can skip at most {MAX_SKIPPED} tables");
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        skipped.insert(
            place,
            SkippedTable {
                oid,
                schema,
                name: table,
            },
        );
        self.set_skipped(&info.state, skipped, by).await?;
        tracing::warn!(slot = name, table = text, %oid, %from, "a slot now skips a table's changes");
        Ok(())
    }

    /// Undoes [`Logical::skip_table`], for the name that was given then or that the table has now.
    pub async fn unskip_table(&self, name: &str, text: &str, by: &Backend) -> PgResult<()> {
        let (info, slot) = self.alterable(name).await?;
        let (schema, table) = split_name(text)?;
        let mut skipped = slot.skipped.clone();
        skipped.retain(|known| (&known.schema, &known.name) != (&schema, &table));
        if skipped == slot.skipped {
            let (_, present) = self.slot_table(&slot, text).await?;
            skipped.retain(|known| Some(known.oid) != present.oid);
        }
        if skipped == slot.skipped {
            let message =
                format!("replication slot \"{name}\" does not skip table \"{schema}.{table}\"");
            return Err(PgError::new(SqlState::UNDEFINED_OBJECT, message));
        }
        self.set_skipped(&info.state, skipped, by).await?;
        tracing::warn!(
            slot = name,
            table = text,
            "a slot no longer skips a table's changes"
        );
        Ok(())
    }

    /// Stores a new list for the slot that was `seen`. A consumer that is reading it finds out by
    /// the generation.
    async fn set_skipped(
        &self,
        seen: &SlotState,
        skipped: Vec<SkippedTable>,
        by: &Backend,
    ) -> PgResult<()> {
        let slots = &self.0.slots;
        let replace = |generation, skipped: Vec<SkippedTable>| {
            let names = skipped
                .iter()
                .map(|it| format!("{}.{}", it.schema, it.name));
            let names = Vec::from_iter(names);
            let replaced = slots.update(&seen.name, |state| {
                if (state.id, state.generation) != (seen.id, generation) {
                    return None;
                }
                state.generation += 1;
                Some(std::mem::replace(
                    &mut state.logical_mut()?.skipped,
                    skipped,
                ))
            });
            let before = replaced.flatten()?;
            audit!(Some(by), "altered a slot", slot = seen.name, skipped_tables = ?names);
            Some(before)
        };
        let Some(before) = replace(seen.generation, skipped) else {
            let message = format!(
                "replication slot \"{}\" was changed at the same time",
                seen.name
            );
            return Err(PgError::new(SqlState::OBJECT_IN_USE, message).with_hint("Try again."));
        };
        slots
            .save()
            .await
            .inspect_err(|_| drop(replace(seen.generation + 1, before)))?;
        slots.clear_stop(&seen.name);
        slots.twins().exchange().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_follows_the_rules_of_sql() {
        let split = |text| {
            split_name(text)
                .ok()
                .map(|(schema, table)| format!("{schema}|{table}"))
        };
        assert_eq!(split("App.Orders").unwrap(), "app|orders");
        assert_eq!(split(r#""a.b" . "C ""d""""#).unwrap(), "a.b|C \"d\"");
        assert_eq!(split("t").unwrap(), "public|t");
        for bad in ["", "a.", ".a", "a.b.c", "a b", "\"a", "a.*", "'a'"] {
            assert_eq!(split(bad), None, "{bad}");
        }
    }
}
