//! Checks that a data directory has all its files, so that a lost file is never taken for an empty
//! one.
//!
//! The control file lists the state files. A file is listed only once it is durable, and is
//! unlisted before it is removed, so a crash never looks like a loss. Also required are the change
//! log segments that a slot has yet to read, and any WAL segment past the durable mark that may
//! hold commits. Recovery checks the WAL before the mark, whose loss cannot be accepted.

use std::path::PathBuf;

use walrelay_wire::{Lsn, Oid, PgError, PgResult, SqlState};

use super::roles;
use crate::capture::catalog::Databases;
use crate::capture::decode;
use crate::failover;
use crate::slots::{self, Invalidation, InvalidationReason, SlotState};
use crate::source::receiver;
use crate::storage;
use crate::storage::disk::{Dir, DiskResult};
use crate::storage::wal::{self, Log, Mode};

/// A file that the control file lists while it exists.
struct StateFile {
    name: &'static str,
    /// The modes in which it exists from the first start on.
    modes: &'static [Mode],
    /// Makes it durable as it is, or creates it if it is one that always exists.
    ensure: fn(&Dir, &[SlotState]) -> DiskResult<()>,
    /// Whether other files prove that it existed. Needed because a version 1 control file lists
    /// none.
    implied: fn(&Dir, &[SlotState]) -> DiskResult<bool>,
    /// What the operator loses by accepting its loss.
    cost: &'static str,
}

const BOTH: &[Mode] = &[Mode::Primary, Mode::Relay];

/// In the order in which they are created, since a later one can imply an earlier one.
static STATE_FILES: [StateFile; 8] = [
    StateFile {
        name: receiver::UPSTREAM_FILE,
        modes: &[Mode::Relay],
        ensure: |dir, _| receiver::ensure_stored(dir),
        implied: |dir, _| dir.has(slots::SLOTS_FILE),
        cost: "clients are told defaults for the upstream's settings until it has been reached, \
               and unless primary_slot_name is set the relay makes a new slot there, so drop its \
               old one",
    },
    StateFile {
        name: slots::SLOTS_FILE,
        modes: BOTH,
        ensure: |dir, _| slots::ensure_stored(dir),
        implied: |dir, _| dir.has(decode::DIRECTORY),
        cost: "every slot is dropped, with the changes that it held",
    },
    StateFile {
        name: decode::STATE_FILE,
        modes: BOTH,
        ensure: |dir, _| decode::ensure_stored(dir),
        implied: |dir, slots| Ok(readers(slots).next().is_some() || decode::has_change_logs(dir)?),
        cost: "every logical slot is invalidated, and the change logs are removed",
    },
    StateFile {
        name: storage::settings::ALTERED_FILE,
        modes: BOTH,
        ensure: |dir, _| storage::settings::ensure_stored(dir),
        implied: |_, _| Ok(false),
        cost: "all that ALTER SYSTEM has set is reset",
    },
    StateFile {
        name: Databases::FILE,
        modes: &[Mode::Primary],
        ensure: |dir, slots| Databases::ensure_stored(dir, databases(slots)),
        implied: |_, slots| Ok(databases(slots).any(|(_, oid)| oid >= Oid::FIRST_USER)),
        cost: "databases without a logical slot have to be created again",
    },
    StateFile {
        name: roles::FILE,
        modes: &[Mode::Relay],
        ensure: |dir, _| roles::ensure_stored(dir),
        implied: |_, _| Ok(false),
        cost: "users whose role the upstream has dropped, or whose password it has changed, can \
               log in again until they are removed from the users file",
    },
    StateFile {
        name: failover::LIMIT_FILE,
        modes: &[],
        ensure: |dir, _| dir.store_again(failover::LIMIT_FILE).map(drop),
        implied: |_, _| Ok(false),
        cost: "logical output waits for synchronized_standby_slots anew, and after a crash a \
               failover can invalidate slots that it would have spared",
    },
    StateFile {
        name: slots::DROPPED_FILE,
        modes: &[],
        ensure: |dir, _| dir.store_again(slots::DROPPED_FILE).map(drop),
        implied: |_, _| Ok(false),
        cost: "a twin that is away can bring back the slots that were dropped meanwhile",
    },
];

fn databases(slots: &[SlotState]) -> impl Iterator<Item = (String, Oid)> {
    let logical = slots.iter().filter_map(SlotState::logical);
    logical.map(|slot| (slot.database_name.clone(), slot.database))
}

/// The name, database and position of each logical slot that can still be read.
fn readers(slots: &[SlotState]) -> impl Iterator<Item = (&str, Oid, Lsn)> {
    (slots.iter().filter(|slot| !slot.lacks_data))
        .filter_map(|slot| Some((&*slot.name, slot.logical()?.database, slot.position()?)))
}

/// How far a slot's consumer is known to have got.
fn reach(slot: &SlotState) -> Lsn {
    let sent = slot.logical().map(|slot| slot.sent_upto);
    slot.position().max(sent).unwrap_or_default()
}

/// A file or directory that is gone.
pub struct Loss {
    pub path: PathBuf,
    /// What the operator loses by accepting the loss.
    pub cost: String,
    /// The slots that cannot go on without it.
    slots: Vec<String>,
    what: Lost,
}

enum Lost {
    State(&'static StateFile),
    Changes(Oid),
    Catalog(Oid),
    /// The WAL segment that starts here.
    Segment(Lsn),
}

/// Finds what is lost, and changes nothing. Does blocking I/O.
fn losses(dir: &Dir) -> DiskResult<Vec<Loss>> {
    let (named, slots) = (wal::state_files(dir)?, slots::stored_slots(dir)?);
    let mode = Log::identify(dir)?.map(|(mode, _)| mode);
    let mut losses = Vec::new();
    for file in &STATE_FILES {
        let belongs = mode.is_some_and(|mode| file.modes.contains(&mode));
        let is_expected = named.contains(file.name) || (belongs && (file.implied)(dir, &slots)?);
        if is_expected && !dir.has(file.name)? {
            let stopped = readers(&slots).filter(|_| file.name == decode::STATE_FILE);
            losses.push(Loss {
                path: dir.join(file.name),
                cost: file.cost.to_owned(),
                slots: stopped.map(|(name, ..)| name.to_owned()).collect(),
                what: Lost::State(file),
            });
        }
    }
    if let Some((path, start)) = wal::lost_segment(dir)? {
        losses.push(Loss {
            path,
            cost: format!(
                "any WAL from {start} on is lost, with the slots that have been given some of it"
            ),
            slots: slots
                .iter()
                .filter(|slot| reach(slot) > start)
                .map(|slot| slot.name.clone())
                .collect(),
            what: Lost::Segment(start),
        });
    }
    if !dir.has(decode::STATE_FILE)? {
        return Ok(losses);
    }
    let oldest = |database| {
        let own = readers(&slots).filter(|(_, oid, _)| *oid == database);
        own.map(|(.., position)| position).min()
    };
    for (database, hole) in decode::holes(dir, oldest)? {
        let stopped: Vec<_> = readers(&slots)
            .filter(|&(_, oid, position)| oid == database && position < hole.until)
            .map(|(name, ..)| name.to_owned())
            .collect();
        losses.push(Loss {
            path: hole.path,
            cost: match stopped.is_empty() {
                true => "no slot loses anything".to_owned(),
                false => format!("these slots are invalidated: {}", stopped.join(", ")),
            },
            slots: stopped,
            what: Lost::Changes(database),
        });
    }
    for (database, path) in decode::lost_catalog_files(dir)? {
        losses.push(Loss {
            path,
            cost: format!("the slots of database {database} stop after what has been decoded"),
            slots: Vec::new(),
            what: Lost::Catalog(database),
        });
    }
    Ok(losses)
}

/// Fails if files are lost, with their names and a remedy. Changes nothing. Does blocking I/O.
pub fn check(dir: &Dir) -> PgResult<()> {
    let losses = losses(dir)?;
    if losses.is_empty() {
        return Ok(());
    }
    let each = |say: fn(&Loss) -> String| losses.iter().map(say).collect::<Vec<_>>().join("; ");
    let message = each(|loss| format!("\"{}\" is missing", loss.path.display()));
    let hint = format!(
        "Put back what is missing, or restore the whole data directory. To go on without it, run \
         \"walrelay accept-loss\" on the directory, and then {}.",
        each(|loss| loss.cost.clone())
    );
    Err(PgError::new(SqlState::DATA_CORRUPTED, message).with_hint(hint))
}

/// Creates the state files that a new directory or an earlier release's lacks, and lists them all
/// in the control file. Call it after [`check`]. Does blocking I/O.
pub fn complete(dir: &Dir, log: &Log) -> DiskResult<()> {
    let (named, slots) = (wal::state_files(dir)?, slots::stored_slots(dir)?);
    let mut new = Vec::new();
    for file in STATE_FILES.iter().filter(|file| !named.contains(file.name)) {
        if file.modes.contains(&log.mode()) || dir.has(file.name)? {
            (file.ensure)(dir, &slots)?;
            new.push(file.name);
        }
    }
    log.expect_files(&new)
}

/// Repairs a stopped server's directory so that it starts without the lost files, and returns the
/// losses. Does blocking I/O.
pub fn accept_losses(dir: &Dir) -> PgResult<Vec<Loss>> {
    let (mut losses, mut slots) = (losses(dir)?, slots::stored_slots(dir)?);
    for loss in &losses {
        // The change logs would go on holding transactions that the log no longer has.
        if let Lost::Segment(start) = loss.what
            && dir.has(decode::STATE_FILE)?
            && decode::decoded(dir)? > start
        {
            let message = format!(
                "\"{}\" cannot be given up: the change logs hold some of its WAL",
                loss.path.display()
            );
            let hint = format!(
                "Put it back, or give up the logical slots as well by removing \"{}\".",
                dir.join(decode::STATE_FILE).display()
            );
            return Err(PgError::new(SqlState::DATA_CORRUPTED, message).with_hint(hint));
        }
    }
    // The slots are invalidated first: once a file is replaced, nothing shows that they have lost
    // changes.
    let has_twins = dir.has(slots::DROPPED_FILE)?;
    for loss in losses.iter_mut().filter(|loss| !loss.slots.is_empty()) {
        if has_twins {
            loss.cost +=
                " (a slot that has a twin stays valid, and waits until it has moved on there)";
        }
        for slot in (slots.iter_mut()).filter(|slot| loss.slots.contains(&slot.name)) {
            // An invalidation would spread to a twin that has lost nothing.
            if has_twins {
                slot.lacks_data = true;
                continue;
            }
            slot.invalidated.get_or_insert_with(|| Invalidation {
                reason: InvalidationReason::WalRemoved,
                detail: format!("It needs \"{}\", which was lost.", loss.path.display()),
            });
        }
        slots::store_slots(dir, &slots)?;
    }
    for loss in &losses {
        match loss.what {
            Lost::State(file) if file.modes.is_empty() => wal::give_up_file(dir, file.name)?,
            Lost::State(file) => (file.ensure)(dir, &slots)?,
            Lost::Changes(database) => decode::ensure_log_directory(dir, database)?,
            Lost::Catalog(database) => decode::give_up_catalog(dir, database)?,
            Lost::Segment(start) => wal::give_up_segment(dir, start)?,
        }
    }
    Ok(losses)
}
