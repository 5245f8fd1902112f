use super::*;
use crate::storage::disk::Space;

const MB: u64 = 1 << 20;

fn mb(count: u64) -> Lsn {
    Lsn(count * MB)
}

/// WAL from 100 MB to 700 MB, in segments of 1 MB.
fn log<'a>(pins: &'a [(Holder, Lsn)], slots: &'a [SlotPosition]) -> LogPositions<'a> {
    LogPositions {
        segment_size: SegmentSize::MIN,
        oldest: mb(100),
        recovery_start: mb(700),
        flushed: mb(700),
        pins,
        slots,
    }
}

/// In megabytes. The cap applies to WAL and to change logs.
fn limits(max_wal_size: u64, wal_keep_size: u64, cap: Option<u64>) -> Settings {
    Settings {
        max_wal_size: max_wal_size * MB,
        wal_keep_size: wal_keep_size * MB,
        max_slot_wal_keep_size: cap.map(|cap| cap * MB),
        max_slot_changelog_size: cap.map(|cap| cap * MB),
        ..Settings::default()
    }
}

/// A disk of 1000 MB that is `lacking` bytes short of another segment.
fn disk(lacking: u64) -> Budget {
    let (total, available) = (1000 * MB, MB - lacking);
    Budget {
        space: Space { total, available },
        segment: MB,
        reserve: u64::MAX,
        undecoded: None,
    }
}

fn logical(database: u32, confirmed: Option<u64>, saved: Option<u64>, lost: bool) -> SlotPosition {
    SlotPosition::Logical {
        database: Oid(database),
        confirmed: confirmed.map(mb),
        saved: saved.map(mb),
        invalidated: lost,
        bytes: (700 - confirmed.unwrap_or(700)) * MB,
    }
}

#[test]
fn the_newest_wal_and_what_recovery_reads_are_kept() {
    let from = |at, settings| plan(&at, &settings, None).wal_from;
    let mut at = log(&[], &[]);
    assert_eq!(from(at, limits(50, 0, None)), mb(650));
    assert_eq!(from(at, limits(50, 80, None)), mb(620));
    assert_eq!(from(at, limits(900, 0, None)), at.oldest);
    at.recovery_start = mb(300) + 5;
    assert_eq!(from(at, limits(50, 0, None)), mb(300));
}

#[test]
fn only_a_senders_pin_gives_way_to_the_cap() {
    for holder in Holder::ALL {
        let pins = [(holder, mb(200) + 5)];
        let from = |cap| plan(&log(&pins, &[]), &limits(50, 0, cap), None).wal_from;
        let capped = if holder == Holder::Sender { 600 } else { 200 };
        assert_eq!((from(None), from(Some(100))), (mb(200), mb(capped)));
    }
}

#[test]
fn a_full_disk_takes_only_as_much_wal_as_it_lacks_and_none_that_is_pinned() {
    let from = |pins, settings, lacking| plan(&log(pins, &[]), &settings, Some(&disk(lacking)));
    assert_eq!(from(&[], limits(900, 0, None), 0).wal_from, mb(100));
    assert_eq!(from(&[], limits(900, 0, None), 1).wal_from, mb(101));
    assert_eq!(from(&[], limits(900, 600, None), 1).wal_from, mb(100));
    let pins = [(Holder::Backup, mb(100))];
    assert_eq!(from(&pins, limits(900, 0, None), 1).wal_from, mb(100));
}

#[test]
fn without_slots_max_wal_size_yields_only_if_it_is_too_large_for_the_disk() {
    let kept = |size, slot_pins| kept_on_full_disk(&limits(size, 0, None), &disk(MB), slot_pins);
    assert_eq!(kept(100, true), 0);
    assert_eq!(kept(100, false), 100 * MB);
    assert_eq!(kept(2000, false), 500 * MB);
    let decoding = Budget {
        undecoded: Some(0),
        ..disk(MB)
    };
    assert_eq!(
        kept_on_full_disk(&limits(100, 7, None), &decoding, false),
        7 * MB
    );
}

#[test]
fn a_slot_is_invalidated_exactly_when_it_passes_its_cap() {
    let judge = |slot, cap| {
        let slot = plan(&log(&[], &[slot]), &limits(50, 0, cap), None).slots[0];
        let safe = slot.safe_bytes.map(|bytes| bytes >> 20);
        (slot.status.unwrap().as_str(), safe, slot.excess)
    };
    let physical = |at, cap| judge(SlotPosition::Physical { restart: mb(at) }, cap);
    assert_eq!(physical(650, Some(100)), ("reserved", Some(51), None));
    assert_eq!(physical(600, Some(100)), ("extended", Some(1), None));
    assert_eq!(physical(599, Some(100)), ("unreserved", Some(0), Some(MB)));
    assert_eq!(physical(650, Some(10)), ("reserved", Some(1), None));
    assert_eq!(physical(100, None), ("extended", None, None));
    let logical = |at, cap| judge(logical(1, Some(at), None, false), cap);
    assert_eq!(logical(650, Some(100)), ("reserved", Some(50), None));
    assert_eq!(logical(600, Some(100)), ("extended", Some(0), None));
    assert_eq!(logical(599, Some(100)), ("unreserved", Some(-1), Some(MB)));
    assert_eq!(logical(100, None), ("extended", None, None));
}

#[test]
fn changes_are_kept_from_where_a_slot_can_restart() {
    let slots = [
        logical(1, Some(500), Some(400), false),
        logical(1, Some(450), Some(450), false),
        // Being created.
        logical(2, None, None, false),
        // Invalidated, before and after that is saved.
        logical(3, Some(300), Some(300), true),
        logical(4, Some(300), None, true),
        // Not saved yet.
        logical(5, Some(600), None, false),
        // Rewound, and that is not saved yet.
        logical(6, Some(100), Some(600), false),
    ];
    let expected = [(1, 400), (2, 0), (3, 300), (5, 600), (6, 100)];
    assert_eq!(
        plan(&log(&[], &slots), &limits(50, 0, None), None).changes_from,
        HashMap::from_iter(expected.map(|(database, at)| (Oid(database), mb(at))))
    );
}
