//! Writes each definition once, for all the segments that use it.
//!
//! A new definition goes into the file that is named after the growing segment. Later segments refer
//! to it there, but only while that segment is kept. After that they store it again, so a table in
//! steady use does not keep a file of dead definitions for ever.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use walrelay_wire::Lsn;

use super::definition::{Definition, DefinitionId, Location};
use super::frame::{self, FILE_HEADER_LEN, Version};
use super::segment::FileName;
use crate::storage::disk::{Dir, DiskResult, Open, OpenFile};

#[derive(Default)]
pub struct DefinitionFiles {
    /// Each stored definition, with the last segment that has used it.
    known: HashMap<DefinitionId, (Location, Lsn)>,
    /// The growing segment's file, once it has one.
    file: Option<OpenFile>,
    /// The length of that file, or zero.
    pub len: u64,
    /// The first segment that is kept.
    first: Lsn,
}

impl DefinitionFiles {
    /// Goes on with the definitions that the segment at `start` uses, and with its own file of `len`
    /// bytes. Fails if one of them cannot be read, since new entries must not depend on that.
    pub fn resume(
        dir: &Dir,
        start: Lsn,
        len: u64,
        used: &HashMap<DefinitionId, Location>,
    ) -> DiskResult<DefinitionFiles> {
        let mut files = HashMap::default();
        for location in used.values() {
            if let Entry::Vacant(unopened) = files.entry(location.file) {
                let name = FileName::Definitions(location.file).text();
                let mode = if location.file == start {
                    Open::Write
                } else {
                    Open::Read
                };
                unopened.insert(dir.open(&name, mode)?);
            }
            Definition::read(&files[&location.file], location.offset, Version::V2)?;
        }
        let file = files.remove(&start);
        file.iter().try_for_each(|file| file.set_len(len))?;
        let known = used.iter().map(|(id, location)| (*id, (*location, start)));
        Ok(DefinitionFiles {
            known: known.collect(),
            file,
            len,
            first: Lsn::INVALID,
        })
    }

    /// Makes sure that the definition is stored. Returns where, if the segment at `start` has not
    /// used it before.
    pub fn store(
        &mut self,
        dir: &Dir,
        start: Lsn,
        definition: &Definition,
    ) -> DiskResult<Option<Location>> {
        if let Some((location, used_by)) = self.known.get_mut(&definition.id) {
            return Ok((std::mem::replace(used_by, start) != start).then_some(*location));
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let file = dir.open(&FileName::Definitions(start).text(), Open::Create)?;
                frame::write_header(&file)?;
                self.len = FILE_HEADER_LEN;
                none.insert(file)
            }
        };
        let location = Location {
            file: start,
            offset: self.len,
        };
        definition.write(file, &mut self.len)?;
        self.known.insert(definition.id, (location, start));
        Ok(Some(location))
    }

    pub fn start_segment(&mut self) {
        (self.file, self.len) = (None, 0);
        (self.known).retain(|_, (location, _)| location.file >= self.first);
    }

    /// Stops referring to the files of the segments before `first`, except from the segment at
    /// `growing`, which already does.
    pub fn forget_before(&mut self, first: Lsn, growing: Lsn) {
        self.first = first;
        (self.known).retain(|_, (location, used_by)| location.file >= first || *used_by == growing);
    }
}
