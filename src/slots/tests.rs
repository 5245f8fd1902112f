use tempfile::TempDir;
use walrelay_wal::{Layout, SegmentSize};
use walrelay_wire::{PgVersion, TimelineId};

use super::*;
use crate::storage::wal::{Holder, Origin, Primary};

pub(super) const ONE: Pid = Pid(1);
const TWO: Pid = Pid(2);

pub const FIRST: TimelineId = TimelineId(1);

pub(super) fn open(dir: &TempDir) -> Slots {
    open_with_log(dir).0
}

pub fn open_with_log(dir: &TempDir) -> (Slots, Log) {
    let (dir, settings, stats) = (Dir::os(dir), SharedSettings::default(), Stats::default());
    if Log::identify(&dir).unwrap().is_none() {
        let layout = Layout {
            version: PgVersion::V18,
            system_id: 1,
            segment_size: SegmentSize::MIN,
        };
        Log::create(&dir, &Origin::primary(layout)).unwrap();
    }
    let log = Log::open(&dir, settings.clone(), stats.clone()).unwrap();
    let slots = Slots::open(&dir, log.clone(), settings, stats, Backends::default());
    (slots.unwrap(), log)
}

pub fn create_logical(slots: &Slots, name: &str, slot: LogicalSlot) -> AcquiredSlot {
    let state = SlotState::new(name, false, SlotKind::Logical(slot));
    let acquired = slots.create(state, ONE).unwrap();
    acquired.persist_now().unwrap();
    acquired
}

pub fn invalid(slots: &Slots) -> Vec<String> {
    let states = slots.list().into_iter().map(|slot| slot.state);
    let invalid = states.filter(|state| state.invalidated.is_some());
    invalid.map(|state| state.name).collect()
}

pub fn write_segments(slots: &Slots, count: usize) {
    for _ in 0..count {
        Primary::new(slots.0.log.clone()).switch();
    }
    slots.0.log.flush_now().unwrap();
}

fn names(slots: &Slots) -> Vec<String> {
    slots
        .list()
        .into_iter()
        .map(|slot| slot.state.name)
        .collect()
}

#[tokio::test]
async fn only_finished_permanent_slots_survive() {
    let dir = TempDir::new().unwrap();
    let slots = open(&dir);
    for (name, temporary) in [("kept", false), ("dropped", false), ("temporary", true)] {
        slots
            .create_physical(name, true, temporary, ONE)
            .await
            .unwrap();
    }
    let unfinished = slots.create(
        SlotState::new("unfinished", false, SlotKind::Physical(Default::default())),
        ONE,
    );
    let dropped = slots.get("dropped").unwrap().state;
    slots.drop_slot(&dropped, TWO, false).await.unwrap();
    assert_eq!(names(&open(&dir)), ["kept"]);

    assert_eq!(
        slots.acquire("temporary", TWO).err().unwrap().code,
        SqlState::OBJECT_IN_USE
    );
    assert!(slots.acquire("temporary", ONE).is_ok());
    drop(unfinished);
    slots.drop_temporary(ONE);
    assert_eq!(names(&slots), ["kept"]);
}

#[tokio::test]
async fn wal_is_released_only_once_the_move_is_saved() {
    let dir = TempDir::new().unwrap();
    let slots = open(&dir);
    let start = slots
        .create_physical("s", true, false, ONE)
        .await
        .unwrap()
        .position();
    write_segments(&slots, 2);
    let end = slots
        .acquire("s", ONE)
        .unwrap()
        .advance_physical(Lsn::MAX)
        .unwrap();
    assert_eq!(end, slots.0.log.flushed().lsn);
    assert_eq!(slots.0.log.pinned_by(Holder::Slot), start);
    slots.save_now().unwrap();
    assert_eq!(slots.0.log.pinned_by(Holder::Slot), Some(end));
}

#[tokio::test]
async fn a_slot_is_lost_exactly_when_its_safe_size_is_used_up() {
    let dir = TempDir::new().unwrap();
    let slots = open(&dir);
    slots.0.settings.change("max_wal_size", "2MB");
    slots.0.settings.change("max_slot_wal_keep_size", "3MB");
    slots.create_physical("s", true, false, ONE).await.unwrap();
    let mut seen = Vec::new();
    for _ in 0..4 {
        write_segments(&slots, 1);
        let retention = slots.get("s").unwrap().retention;
        seen.push((
            retention.status.unwrap().as_str(),
            retention.safe_bytes.unwrap() >> 20,
        ));
        slots.enforce_limits();
    }
    assert_eq!(
        seen,
        [
            ("reserved", 3),
            ("reserved", 2),
            ("extended", 1),
            ("unreserved", 0)
        ]
    );
    slots.save_now().unwrap();
    assert_eq!(slots.0.log.pinned_by(Holder::Slot), None);
    let error = open(&dir).acquire("s", ONE).err().unwrap();
    assert_eq!(error.message, "can no longer access replication slot \"s\"");
}

#[tokio::test]
async fn a_holder_never_takes_another_slot_of_the_same_name_with_it() {
    let dir = TempDir::new().unwrap();
    let slots = open(&dir);
    slots.create_physical("s", true, true, ONE).await.unwrap();
    let held = slots.acquire("s", ONE).unwrap();
    let again = slots.drop_slot(&held.state(), ONE, false).await;
    assert_eq!(again.unwrap_err().code, SqlState::OBJECT_IN_USE);

    slots.drop_temporary(ONE);
    slots.create_physical("s", true, false, TWO).await.unwrap();
    held.remove().await.unwrap();
    assert_eq!(names(&slots), ["s"]);
}

#[tokio::test]
async fn a_drop_that_waits_spares_the_slot_that_has_taken_the_name() {
    let dir = TempDir::new().unwrap();
    let slots = open(&dir);
    let first = slots.create_physical("s", true, true, ONE).await.unwrap();
    let mut waiting = std::pin::pin!(slots.drop_slot(&first, TWO, true));
    assert!(futures::FutureExt::now_or_never(&mut waiting).is_none());

    slots.drop_temporary(ONE);
    slots.create_physical("s", true, false, ONE).await.unwrap();
    assert_eq!(waiting.await.unwrap_err().code, SqlState::UNDEFINED_OBJECT);
    assert_eq!(slots.acquire_seen(&first, TWO).err(), Some(missing("s")));
    assert_eq!(names(&slots), ["s"]);
}
