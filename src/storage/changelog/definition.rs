//! Definitions: a table with its types and the publications that cover it, or the names of all a
//! database's publications. Those are apart so that a new publication changes no other table.
//!
//! A definition says its own version with its first byte. Version 2 is written. Version 1, which is
//! JSON, is still read.

mod names;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use sha2::{Digest, Sha256};
use walrelay_values::Name;
use walrelay_values::relation::Relation;
use walrelay_wire::Lsn;

use super::block;
use super::frame::{self, Version, tag};
use crate::storage::disk::{DiskResult, OpenFile};

/// Names a [`Definition`] by its content, so that it means the same after a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DefinitionId(pub u64);

/// Where a definition lies: in the file of definitions of the segment that starts at `file`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Location {
    pub file: Lsn,
    pub offset: u64,
}

impl Location {
    pub fn to_row(self, id: DefinitionId) -> [u64; 3] {
        [id.0, self.file.0, self.offset]
    }

    pub fn from_row([id, file, offset]: [u64; 3]) -> (DefinitionId, Location) {
        let file = Lsn(file);
        (DefinitionId(id), Location { file, offset })
    }
}

/// What a definition says. One of version 1 has both parts.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Stored {
    pub table: Option<Relation>,
    pub publications: Option<Vec<Name>>,
}

/// A definition as it was at some changes, in its stored form.
#[derive(Debug)]
pub struct Definition {
    pub id: DefinitionId,
    pub content: Vec<u8>,
}

impl Definition {
    pub fn of(relation: &Relation) -> Definition {
        Definition::new(v2::write(relation))
    }

    pub fn of_publications(names: &[Name]) -> Definition {
        Definition::new(v2::write_publications(names))
    }

    pub(super) fn new(content: Vec<u8>) -> Definition {
        let digest = Sha256::digest(&content);
        let id = DefinitionId(u64::from_le_bytes(std::array::from_fn(|i| digest[i])));
        Definition { id, content }
    }

    /// Reads the stored content of any version. `None` if it is damaged.
    pub fn parse(content: &[u8]) -> Option<Stored> {
        match *content.first()? {
            b'{' => v1::read(content),
            _ => v2::read(content),
        }
    }

    /// Writes its frame at `at`, which it moves past the frame.
    pub(super) fn write(&self, file: &OpenFile, at: &mut u64) -> DiskResult<()> {
        block::write_packed(
            file,
            at,
            tag::DEFINITION,
            &self.id.0.to_le_bytes(),
            &self.content,
        )
    }

    /// The content of the definition at `at`.
    pub(super) fn read(file: &OpenFile, at: u64, version: Version) -> DiskResult<Vec<u8>> {
        frame::read(file, at, |frame| {
            let mut fields = frame.fields(tag::DEFINITION)?;
            fields.u64()?; // its identifier
            let content = match version {
                Version::V1 => None,
                Version::V2 => block::decompress(&mut fields)?,
            };
            Ok(content.unwrap_or_else(|| fields.rest().to_vec()))
        })
    }
}
