//! Why a server waits for room on its disk, and what helps. No I/O.

use serde::{Deserialize, Serialize};

use super::ArchiveStatus;
use crate::stats::ArchiveState;

/// A logical slot that holds less than this is not worth naming.
const NOTABLE_CHANGE_LOG: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskWait {
    pub cause: DiskCause,
    /// What holds the disk, and the remedy.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskCause {
    Slot,
    Sender,
    Decoder,
    Transaction,
    Checkpoint,
    Settings,
    OtherFiles,
    Archive,
}

impl DiskWait {
    /// For the metrics: the name of every cause, and whether it is the cause of `wait`.
    pub fn by_cause(wait: Option<&DiskWait>) -> [(&'static str, bool); 8] {
        DiskCause::ALL.map(|(cause, name)| (name, wait.is_some_and(|wait| wait.cause == cause)))
    }
}

impl DiskCause {
    const ALL: [(Self, &str); 8] = [
        (Self::Slot, "slot"),
        (Self::Sender, "sender"),
        (Self::Decoder, "decoder"),
        (Self::Transaction, "transaction"),
        (Self::Checkpoint, "checkpoint"),
        (Self::Settings, "settings"),
        (Self::OtherFiles, "other_files"),
        (Self::Archive, "archive"),
    ];
}

/// How many bytes each party keeps on the disk. Several can keep the same WAL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holdings<'a> {
    pub segment: u64,
    /// The slots that hold the most change log and the most WAL.
    pub logical_slot: (u64, &'a str),
    pub physical_slot: (u64, &'a str),
    /// WAL that a physical sender or a base backup has yet to send.
    pub sender: u64,
    /// WAL that the decoder has room for, and has not read.
    pub undecoded: u64,
    /// The WAL of the oldest open transaction, as far as it has been decoded.
    pub transaction: u64,
    /// WAL before that, back to the upstream's checkpoint, while a first slot is being created.
    pub checkpoint: u64,
    pub settings: u64,
    /// Whether files that are not walrelay's take most of the file system.
    pub crowded: bool,
}

impl Holdings<'_> {
    /// [`Holdings::explain`] with an archive, into which all that consumers and settings keep can go.
    pub fn explain_archived(self, archive: &ArchiveStatus) -> DiskWait {
        if archive.state != ArchiveState::Archiving || archive.lag_bytes >= 2 * self.segment {
            return DiskCause::Archive.explain("");
        }
        let on_disk = Holdings {
            logical_slot: (0, ""),
            physical_slot: (0, ""),
            sender: 0,
            settings: 0,
            ..self
        };
        on_disk.explain()
    }

    /// Picks the cause to report. Consumers are preferred, because they can free room without an
    /// operator.
    pub fn explain(&self) -> DiskWait {
        let own = |bytes| if self.crowded { 0 } else { bytes };
        let holders = [
            (own(self.settings), DiskCause::Settings),
            (own(self.checkpoint), DiskCause::Checkpoint),
            // Counted twice, because its changes are in a spill file as well as in the WAL.
            (2 * self.transaction, DiskCause::Transaction),
            (self.undecoded, DiskCause::Decoder),
            (self.sender, DiskCause::Sender),
            (self.physical_slot.0, DiskCause::Slot),
        ];
        let largest = holders.into_iter().max_by_key(|(bytes, _)| *bytes);
        let (cause, slot) = match largest.filter(|(bytes, _)| *bytes >= 2 * self.segment) {
            Some((bytes, DiskCause::Slot)) if bytes > self.logical_slot.0 => {
                (DiskCause::Slot, self.physical_slot.1)
            }
            _ if self.logical_slot.0 >= NOTABLE_CHANGE_LOG => {
                (DiskCause::Slot, self.logical_slot.1)
            }
            Some((_, cause)) => (cause, ""),
            None => (DiskCause::OtherFiles, ""),
        };
        cause.explain(slot)
    }
}

impl DiskCause {
    fn explain(self, slot: &str) -> DiskWait {
        let reason = match self {
            DiskCause::Archive => {
                "files cannot leave the disk until they have been archived; \
                 see why the archive fails or is slow, or start without archive_url"
            }
            DiskCause::Slot => &format!(
                "slot \"{slot}\" holds data that its consumer has not confirmed; \
                 let the consumer catch up, or drop the slot"
            ),
            DiskCause::Sender => {
                "a physical consumer or a base backup has yet to read old WAL; \
                 let it catch up, or end its connection"
            }
            DiskCause::Decoder => {
                "the decoder has yet to read old WAL; it goes on by itself, \
                 unless it fails or synchronized_standby_slots holds it back"
            }
            DiskCause::Transaction => {
                "an open transaction does not fit, since its changes and all WAL from its start \
                 are kept until it ends; enlarge the file system, or drop the logical slots"
            }
            DiskCause::Checkpoint => {
                "a database's first logical slot is being created, which needs the WAL since the \
                 upstream's last checkpoint; enlarge the file system, or cancel the creation, and \
                 run CHECKPOINT on the upstream before the next attempt"
            }
            DiskCause::Settings => {
                "max_wal_size or wal_keep_size keeps more WAL than fits; \
                 lower it and reload, or free space on the file system"
            }
            DiskCause::OtherFiles => {
                "other files fill the file system, or it is too small; free space on it, or enlarge it"
            }
        };
        let reason = reason.to_owned();
        DiskWait {
            cause: self,
            reason,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    #[test]
    fn the_holder_whose_remedy_helps_is_named() {
        let mut held = Holdings {
            segment: 16 * MB,
            checkpoint: 20 * MB,
            ..Holdings::default()
        };
        assert_eq!(held.explain().cause, DiskCause::OtherFiles);
        held.checkpoint = 100 * MB;
        assert_eq!(held.explain().cause, DiskCause::Checkpoint);
        held.crowded = true;
        assert_eq!(held.explain().cause, DiskCause::OtherFiles);
        held.transaction = 60 * MB;
        assert_eq!(held.explain().cause, DiskCause::Transaction);
        held.logical_slot = (10 * MB, "orders");
        assert!(held.explain().reason.contains("\"orders\""));
        held.physical_slot = (500 * MB, "archive");
        assert!(held.explain().reason.contains("\"archive\""));
    }

    #[test]
    fn json_and_metrics_name_a_cause_alike() {
        for (cause, name) in DiskCause::ALL {
            assert_eq!(serde_json::to_value(cause).unwrap(), name);
        }
    }
}
