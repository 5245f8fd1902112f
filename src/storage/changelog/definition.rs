//! A table's definition as a change log stores it, with its types and publications.
//!
//! A definition says its own version with its first byte. Version 2 is written. Version 1, which is
//! JSON, is still read.

mod names;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use bytes::BufMut;
use sha2::{Digest, Sha256};
use walrelay_values::relation::Relation;
use walrelay_wire::Reader;

use super::frame::{self, Frame, Malformed, tag};

/// Names a [`Definition`] by its content, so that it means the same after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DefinitionId(pub u64);

/// A table as it was at some changes, in its stored form.
#[derive(Debug)]
pub struct Definition {
    pub id: DefinitionId,
    pub content: Vec<u8>,
}

impl Definition {
    pub fn of(relation: &Relation) -> Definition {
        Definition::new(v2::write(relation))
    }

    pub(super) fn new(content: Vec<u8>) -> Definition {
        let digest = Sha256::digest(&content);
        let id = DefinitionId(u64::from_le_bytes(std::array::from_fn(|i| digest[i])));
        Definition { id, content }
    }

    /// Reads the stored content of any version. `None` if it is damaged.
    pub fn relation(content: &[u8]) -> Option<Relation> {
        match *content.first()? {
            b'{' => v1::read(content),
            v2::VERSION => v2::read(content),
            _ => None,
        }
    }

    pub(super) fn put(&self, out: &mut Vec<u8>) {
        frame::put(out, tag::DEFINITION, |out| {
            out.put_u64_le(self.id.0);
            out.put_slice(&self.content);
        });
    }

    pub(super) fn parse(frame: Frame<'_>) -> Result<(DefinitionId, &[u8]), Malformed> {
        if frame.tag != tag::DEFINITION {
            return Err(Malformed::Unexpected);
        }
        let mut fields = Reader::new(frame.payload);
        Ok((DefinitionId(fields.u64()?), fields.rest()))
    }
}
