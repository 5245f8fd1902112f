//! Joins the TOAST chunks that a transaction logs ahead of a row.

use foldhash::HashMap;
use walrelay_values::relation::Relation;
use walrelay_wal::heap::{Chunk, Datum, Tuple};
use walrelay_wire::{Oid, PgError, PgResult, SqlState};

use crate::storage::changelog::Toasted;

/// A row's values must fit one frame of the change log.
const MAX_BYTES: usize = 2 << 30;

#[derive(Default)]
pub struct Toast {
    values: HashMap<Oid, Value>,
}

#[derive(Default)]
struct Value {
    chunks: u32,
    stored: Vec<u8>,
}

impl Toast {
    #[inline]
    pub fn clear(&mut self) {
        self.values.clear();
    }

    pub fn add(&mut self, tuple: Tuple<'_>) -> PgResult<()> {
        let chunk = Chunk::parse(tuple)?;
        let value = self.values.entry(chunk.value).or_default();
        if chunk.sequence != value.chunks {
            let message = format!(
                "got chunk {} of TOAST value {} instead of chunk {}",
                chunk.sequence, chunk.value, value.chunks
            );
            return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
        }
        value.chunks += 1;
        value.stored.extend_from_slice(chunk.data);
        Ok(())
    }

    /// Takes the values that `tuple` points to, as the bytes of a [`Toasted`]. A value without
    /// chunks is one that the change left alone.
    #[inline]
    pub fn take_for(&mut self, relation: &Relation, tuple: Tuple<'_>) -> PgResult<Vec<u8>> {
        let mut out = Vec::new();
        if self.values.is_empty() {
            return Ok(out);
        }
        let table = || format!("table \"{}.{}\"", relation.namespace, relation.name);
        let mut fields = tuple.fields();
        for column in &relation.columns {
            let Some(Datum::External(pointer)) = fields.read(column.len, column.align)? else {
                continue;
            };
            let Some(Value { stored, .. }) = self.values.remove(&pointer.value) else {
                continue;
            };
            if stored.len() != pointer.stored_size as usize {
                let message = format!(
                    "a value of column \"{}\" of {} lacks chunks",
                    column.name,
                    table()
                );
                return Err(PgError::new(SqlState::DATA_CORRUPTED, message));
            }
            if out.len() + stored.len() > MAX_BYTES {
                let message = format!("a row of {} is larger than 2 GB", table());
                return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            Toasted::put(&mut out, pointer.value, &stored);
        }
        Ok(out)
    }
}
