//! Opens a change log after a restart or a fork, and cuts it back to its durable mark.

use std::collections::BTreeMap;

use walrelay_wire::Lsn;

use super::{Mark, Writer};
use crate::storage::changelog::definition_files::DefinitionFiles;
use crate::storage::changelog::frame::{self, Version};
use crate::storage::changelog::segment::{FileName, Scanned, Segment};
use crate::storage::disk::{Dir, DiskError, DiskResult, Open};

/// Tells damage, which stops only the slots that come to it, from errors that stop the decoder.
fn unless_damaged<T>(result: DiskResult<T>) -> DiskResult<Result<T, DiskError>> {
    match result {
        Err(error) if error.is_not_found() || matches!(error, DiskError::Damaged { .. }) => {
            tracing::error!(%error, "slots that need this part of a change log will stop");
            Ok(Err(error))
        }
        result => result.map(Ok),
    }
}

fn damaged(error: DiskError) -> Segment {
    let mut segment = Segment::empty();
    segment.damage = Some(error);
    segment
}

impl Writer {
    /// Opens the log as it was at `mark`, when it held the entries before `decoded`. All that was
    /// added later is removed.
    pub fn open(dir: Dir, mark: Mark, decoded: Lsn) -> DiskResult<Writer> {
        let mut segments = BTreeMap::new();
        // The listing is sorted, so a segment comes before the files of its entries.
        for name in dir.list()? {
            match FileName::parse(&name) {
                Some(FileName::Segment(start)) if start < mark.segment => {
                    let loaded = Segment::open(&dir, start);
                    segments.insert(start, unless_damaged(loaded)?.unwrap_or_else(damaged));
                }
                Some(FileName::Segment(start) | FileName::Definitions(start))
                    if start > mark.segment =>
                {
                    dir.remove(&name)?;
                }
                Some(FileName::Changes(lsn))
                    if lsn >= decoded || (segments.is_empty() && lsn < mark.segment) =>
                {
                    dir.remove(&name)?;
                }
                _ => {}
            }
        }
        let name = FileName::Segment(mark.segment);
        let scan = |file| Ok((Segment::scan(&file, mark.offset)?, file));
        let (scanned, file) =
            match unless_damaged(dir.open(&name.text(), Open::Write).and_then(scan))? {
                Ok(scanned) => scanned,
                Err(error) => {
                    let (start, mut last) = (decoded.max(mark.segment), damaged(error));
                    last.next = Some(start);
                    segments.insert(mark.segment, last);
                    return Writer::after(dir, segments, start);
                }
            };
        let Scanned {
            mut segment,
            stored,
            definitions_len,
            mut can_grow,
        } = scanned;
        file.set_len(stored)?;
        if segment.version == Version::V1 && segment.last.lsn == Lsn::INVALID {
            frame::write_header(&file)?;
            (segment, can_grow) = (Segment::empty(), true);
        }
        // New entries must not use definitions that only the archive has, as after a restore.
        let is_away = |file| dir.away(&FileName::Definitions(file).text()).is_some();
        can_grow &= !segment.definition_files().any(is_away);
        let resume =
            || DefinitionFiles::resume(&dir, mark.segment, definitions_len, &segment.definitions);
        let definitions = can_grow.then(|| unless_damaged(resume())).transpose()?;
        let definitions = definitions.and_then(Result::ok);
        segments.insert(mark.segment, segment);
        let mut writer = Writer::new(dir, segments, mark.segment, file);
        (writer.stored, writer.can_grow) = (stored, definitions.is_some());
        writer.definitions = definitions.unwrap_or_default();
        // The cut and the removals must be durable before a later mark is stored. A segment's index
        // is found from the end of its file, and a removed file could be taken for a later one.
        writer.note_new(name);
        Ok(writer)
    }
}
