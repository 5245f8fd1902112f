//! The stored forms of the control file and of a timeline's history. A released version is frozen.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use walrelay_wal::Layout;
use walrelay_wire::{FullXid, Lsn, PgVersion, TimelineId};

use super::control::{Control, Mode, Tip};
use crate::storage::disk::{Format, from_json, to_json};

pub(super) const CONTROL: Format<Control> = Format {
    kind: "control",
    read: &[from_json::<ControlV1, _>, from_json::<ControlV2, _>],
    write: to_json::<ControlV2, _>,
};

/// Holds the bytes of PostgreSQL's history file.
pub(super) const HISTORY: Format<Vec<u8>> = Format {
    kind: "history",
    read: &[from_json::<HistoryV1, _>],
    write: to_json::<HistoryV1, _>,
};

#[derive(Serialize, Deserialize)]
struct ControlV1 {
    mode: ModeV1,
    layout: LayoutV1,
    timeline: TimelineId,
    oldest: Lsn,
    mark: MarkV1,
    next_xid: FullXid,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ModeV1 {
    Primary,
    Relay,
}

#[derive(Serialize, Deserialize)]
struct LayoutV1 {
    version: PgVersionV1,
    system_id: u64,
    segment_size: u64,
}

#[derive(Serialize, Deserialize)]
enum PgVersionV1 {
    V15,
    V16,
    V17,
    V18,
}

#[derive(Serialize, Deserialize)]
struct MarkV1 {
    end: Lsn,
    record_end: Lsn,
    last_record: Lsn,
}

impl TryFrom<ControlV1> for Control {
    type Error = String;

    fn try_from(stored: ControlV1) -> Result<Control, String> {
        Ok(Control {
            mode: match stored.mode {
                ModeV1::Primary => Mode::Primary,
                ModeV1::Relay => Mode::Relay,
            },
            layout: Layout {
                version: match stored.layout.version {
                    PgVersionV1::V15 => PgVersion::V15,
                    PgVersionV1::V16 => PgVersion::V16,
                    PgVersionV1::V17 => PgVersion::V17,
                    PgVersionV1::V18 => PgVersion::V18,
                },
                system_id: stored.layout.system_id,
                segment_size: stored.layout.segment_size.try_into()?,
            },
            timeline: stored.timeline,
            oldest: stored.oldest,
            mark: Tip {
                end: stored.mark.end,
                record_end: stored.mark.record_end,
                last_record: stored.mark.last_record,
            },
            next_xid: stored.next_xid,
            segments_end: None,
            state_files: BTreeSet::new(),
        })
    }
}

impl From<&Control> for ControlV1 {
    fn from(live: &Control) -> ControlV1 {
        ControlV1 {
            mode: match live.mode {
                Mode::Primary => ModeV1::Primary,
                Mode::Relay => ModeV1::Relay,
            },
            layout: LayoutV1 {
                version: match live.layout.version {
                    PgVersion::V15 => PgVersionV1::V15,
                    PgVersion::V16 => PgVersionV1::V16,
                    PgVersion::V17 => PgVersionV1::V17,
                    PgVersion::V18 => PgVersionV1::V18,
                },
                system_id: live.layout.system_id,
                segment_size: live.layout.segment_size.bytes(),
            },
            timeline: live.timeline,
            oldest: live.oldest,
            mark: MarkV1 {
                end: live.mark.end,
                record_end: live.mark.record_end,
                last_record: live.mark.last_record,
            },
            next_xid: live.next_xid,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct ControlV2 {
    #[serde(flatten)]
    v1: ControlV1,
    segments_end: Option<Lsn>,
    state_files: BTreeSet<String>,
}

impl TryFrom<ControlV2> for Control {
    type Error = String;

    fn try_from(stored: ControlV2) -> Result<Control, String> {
        Ok(Control {
            segments_end: stored.segments_end,
            state_files: stored.state_files,
            ..stored.v1.try_into()?
        })
    }
}

impl From<&Control> for ControlV2 {
    fn from(live: &Control) -> ControlV2 {
        ControlV2 {
            v1: live.into(),
            segments_end: live.segments_end,
            state_files: live.state_files.clone(),
        }
    }
}

/// One character for each byte, since the reasons in a history may be in any encoding.
#[derive(Serialize, Deserialize)]
struct HistoryV1(String);

impl From<HistoryV1> for Vec<u8> {
    fn from(stored: HistoryV1) -> Vec<u8> {
        stored.0.chars().map(|char| char as u8).collect()
    }
}

impl From<&Vec<u8>> for HistoryV1 {
    fn from(content: &Vec<u8>) -> HistoryV1 {
        HistoryV1(content.iter().copied().map(char::from).collect())
    }
}

#[cfg(test)]
mod tests {
    use walrelay_wal::SegmentSize;

    use super::*;

    #[test]
    fn control_version_1() {
        let control = CONTROL.pinned(
            "walrelay control 1 9906860b",
            r#"{"mode":"primary","layout":{"version":"V15","system_id":7723218472029630423,"segment_size":1048576},"timeline":1,"oldest":1048576,"mark":{"end":2097272,"record_end":2097272,"last_record":2097192},"next_xid":5}"#,
        );
        let expected = Control {
            mode: Mode::Primary,
            layout: Layout {
                version: PgVersion::V15,
                system_id: 7723218472029630423,
                segment_size: SegmentSize::MIN,
            },
            timeline: TimelineId(1),
            oldest: Lsn(1048576),
            mark: Tip::at(Lsn(2097192), Lsn(2097272)),
            next_xid: FullXid(5),
            segments_end: None,
            state_files: BTreeSet::new(),
        };
        assert_eq!(control, expected);
        let relay = CONTROL.pinned(
            "walrelay control 1 e76bccfb",
            r#"{"mode":"relay","layout":{"version":"V18","system_id":7723206062182190215,"segment_size":1048576},"timeline":2,"oldest":9437184,"mark":{"end":10781976,"record_end":10781976,"last_record":10781728},"next_xid":3}"#,
        );
        assert_eq!(relay.mode, Mode::Relay);
        assert_eq!(relay.layout.version, PgVersion::V18);
    }

    #[test]
    fn control_version_2() {
        let control = CONTROL.pinned_json(
            2,
            r#"{"mode":"relay","layout":{"version":"V16","system_id":18446744073709551615,"segment_size":1048576},"timeline":2,"oldest":1,"mark":{"end":4,"record_end":3,"last_record":2},"next_xid":3,"segments_end":5,"state_files":["logical/state","slots"]}"#,
        );
        assert_eq!(control.layout.system_id, u64::MAX);
        assert_eq!(
            (control.mark.end, control.mark.record_end),
            (Lsn(4), Lsn(3))
        );
        assert_eq!(control.segments_end, Some(Lsn(5)));
        assert!(control.state_files.iter().eq(["logical/state", "slots"]));
    }

    #[test]
    fn history_version_1() {
        let content = HISTORY.pinned(
            "walrelay history 1 f3717999",
            r#""1\t0/A3A858\tno recovery target specified\n""#,
        );
        assert_eq!(content, b"1\t0/A3A858\tno recovery target specified\n");
    }
}
