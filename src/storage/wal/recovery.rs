//! Finds the end of the log after a stop or a crash.
//!
//! Only WAL from the durable mark's segment on is read, so the time taken does not grow with what
//! is retained. Up to the mark every byte must be right, or nothing is touched. Past it, the first
//! fault ends the log: unsynced pages reach the disk in any order, so whatever follows is erased.
//! A segment that the WAL runs on into and that is gone is no such fault: it may have held commits.

use std::collections::HashSet;

use walrelay_wal::{History, Parser, Record};
use walrelay_wire::Lsn;

use super::control::{Control, Tip};
use super::segments::{BLOCK_BYTES, Fault, Segments};
use crate::storage::disk::{Dir, DiskError, DiskResult, Open, unless_full};

pub(super) struct Recovered {
    pub control: Control,
    pub history: History,
    pub tip: Tip,
    /// Has parsed the log up to its end.
    pub parser: Parser,
}

pub(super) fn recover(dir: &Dir) -> DiskResult<Recovered> {
    let before = Control::require(dir)?;
    let segments = Segments::new(dir, before.layout);
    let history = segments.history(before.timeline)?;
    let damage = |fault| segments.damage(&history, fault);
    check_presence(&segments, &history, &before)?;

    let mut parser = Parser::new(before.layout, before.scan_start());
    segments
        .scan(&history, &mut parser, before.mark.end, |_| {})
        .map_err(damage)?;

    let mut control = before.clone();
    let note = |record: &Record<'_>| {
        control.mark = Tip::at(record.start, record.end);
        if record.xid.is_normal() {
            control.next_xid = control
                .next_xid
                .max(record.xid.widen(control.next_xid).next());
        }
    };
    if let Some(lost) = scan_past_mark(&segments, &history, &before, parser.clone(), note)? {
        return Err(segments.missing(&history, lost));
    }
    let tip = control.mark;
    if tip != before.mark {
        tracing::info!(from = %before.mark.end, to = %tip.end, "recovered WAL past the durable mark");
        parser = Parser::after(before.layout, tip.last_record, tip.end);
    }

    segments.set_strays_aside(&history)?;
    // Segments that are not needed are emptied now, and removed once the control file no longer
    // expects them.
    let mut needless = segments.list()?;
    needless.retain(|(_, start)| *start < control.oldest || *start >= tip.end);
    for (name, _) in &needless {
        segments.dir().open(name, Open::Create)?;
    }
    rewrite(&segments, &history, before.mark.end, tip.end)?;

    // Stored even if unchanged, as the copy just read may not have reached the disk either.
    control.end_segments_at_mark();
    if unless_full(control.store(dir))? {
        // A crash may undo these removals. Such a segment continues no record of the log, and is
        // emptied before it is used.
        for (name, _) in &needless {
            segments.dir().remove(name)?;
        }
    }
    Ok(Recovered {
        control,
        history,
        tip,
        parser,
    })
}

/// Calls `visit` for each record from the durable mark, where `parser` stands, to the first fault.
/// If the fault is a missing segment that had been created, returns that segment's start.
pub(super) fn scan_past_mark(
    segments: &Segments,
    history: &History,
    control: &Control,
    mut parser: Parser,
    visit: impl FnMut(&Record<'_>),
) -> DiskResult<Option<Lsn>> {
    let at = match segments.scan(history, &mut parser, Lsn::MAX, visit) {
        Err(Fault::Disk(error)) => return Err(error),
        Err(Fault::Missing(at)) => at,
        Err(Fault::Invalid(_)) | Ok(()) => return Ok(None),
    };
    let was_created = match control.segments_end {
        Some(end) => at < end,
        // Segments are created in order, so a later one proves that this one existed.
        None => (segments.list()?.iter())
            .any(|(name, start)| *start > at && *name == segments.name(history, *start)),
    };
    Ok(was_created.then_some(at))
}

/// Every segment from the oldest to the mark must be there.
pub(super) fn check_presence(
    segments: &Segments,
    history: &History,
    control: &Control,
) -> DiskResult<()> {
    let names: HashSet<String> = match segments.dir().list() {
        Err(error) if error.is_not_found() => Err(DiskError::missing(segments.dir().path())),
        names => names.map(HashSet::from_iter),
    }?;
    let mut starts = (control.oldest.0..control.mark.end.0)
        .step_by(segments.size().bytes() as usize)
        .map(Lsn);
    match starts.find(|&start| !names.contains(&segments.name(history, start))) {
        Some(start) => Err(segments.missing(history, start)),
        None => Ok(()),
    }
}

/// Writes the WAL from `from` to `end` again, with zeros after it. It may have been read from
/// pages that a failed sync left marked clean, which a sync alone would not write.
fn rewrite(segments: &Segments, history: &History, from: Lsn, end: Lsn) -> DiskResult<()> {
    let size = segments.size();
    let mut block = vec![0; BLOCK_BYTES];
    let mut at = from;
    while size.start(at) < end {
        let file = segments
            .dir()
            .open(&segments.name(history, at), Open::Write)?;
        let (start, segment_end) = (size.start(at), size.end(at));
        while at < end.min(segment_end) {
            let part = &mut block[..BLOCK_BYTES.min(end.min(segment_end).since(at) as usize)];
            file.read_exact_at(part, at.since(start))?;
            file.write_all_at(part, at.since(start))?;
            at += part.len() as u64;
        }
        segments.zero(&file, at.since(start))?;
        file.sync()?;
        at = segment_end;
    }
    Ok(())
}
