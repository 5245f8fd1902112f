use tempfile::TempDir;
use tokio::time::Instant;

use super::*;
use crate::slots::tests::{ONE, open};
use crate::slots::{Invalidation, Mirror};

#[tokio::test]
async fn a_twin_does_not_invalidate_as_idle_a_slot_that_is_polled_here() {
    let dir = TempDir::new().unwrap();
    let survives = |slots: &Slots| {
        (slots.0.settings).change("idle_replication_slot_timeout", "1h");
        let mut idle = slots.get("s").unwrap().state;
        idle.invalidated = Some(Invalidation {
            reason: InvalidationReason::IdleTimeout,
            detail: String::new(),
        });
        let history = slots.0.log.history();
        slots.merge(vec![], &history, vec![idle.clone()]).unwrap();
        let own = slots.get("s").unwrap().state;
        assert_eq!(merge::join(&idle, &own).invalidated, own.invalidated);
        own.invalidated.is_none()
    };
    let slots = open(&dir);
    slots.create_physical("s", true, false, ONE).await.unwrap();
    drop(slots.acquire("s", ONE).unwrap());
    assert!(survives(&slots));
    // A start is no use of the slot.
    assert!(!survives(&open(&dir)));
}

#[tokio::test]
async fn a_name_that_a_twin_has_is_taken_until_its_slot_is_dropped() {
    let dir = TempDir::new().unwrap();
    let slots = open(&dir);
    slots.begin_mirroring().await.unwrap();
    let mirror = Mirror {
        id: SlotId::random(),
        generation: 0,
        user: None,
        is_ready: true,
    };
    let twins = slots.twins();
    twins.update(twins.add("r2".to_owned(), false), |link| {
        link.report.slots.insert("s".to_owned(), mirror);
        (link.heard, link.is_slow) = (Some(Instant::now()), true);
    });
    let create = || slots.create_physical("s", true, false, ONE);
    assert_eq!(create().await.unwrap_err().code, SqlState::DUPLICATE_OBJECT);
    slots.bury(mirror.id);
    create().await.unwrap();
}
