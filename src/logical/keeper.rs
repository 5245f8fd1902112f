//! The task between the slots and the decoder.
//!
//! It tells the decoder what the slots need, tells the slots what they hold, enforces
//! `max_slot_changelog_size`, sets the pace of quiet slots' keepalives, and ages shared output.

use std::time::Duration;

use foldhash::HashMap;
use walrelay_wire::{Lsn, Oid};

use super::Logical;
use crate::slots::{Invalidation, InvalidationReason, Retention, SlotInfo, Slots, WalStatus};

const TICK: Duration = Duration::from_secs(1);
/// Lets slots that change together be dealt with together.
const SETTLE: Duration = Duration::from_millis(100);

/// For each database that has a slot, the oldest position that one can come back to.
fn needs(slots: &Slots) -> HashMap<Oid, Lsn> {
    let mut needs = HashMap::<Oid, Lsn>::default();
    for SlotInfo { state, saved, .. } in slots.list() {
        let Some(slot) = state.logical() else {
            continue;
        };
        // A slot that is being created can end up anywhere.
        let unsaved = state
            .invalidated
            .is_none()
            .then(|| slot.confirmed.unwrap_or_default());
        if let Some(position) = saved.or(unsaved) {
            let needed = needs.entry(slot.database).or_insert(position);
            *needed = position.min(*needed);
        }
    }
    needs
}

impl Logical {
    pub(super) async fn keep(self) {
        tokio::join!(
            self.follow_slots(),
            self.follow_decoder(),
            self.0.renderings.expire()
        );
    }

    async fn follow_slots(&self) {
        let (mut slots, mut view) = (self.0.slots.subscribe(), self.0.decoder.view());
        let mut settings = self.0.slots.settings().subscribe();
        loop {
            self.review();
            let all = self.0.slots.clone();
            // The slots are listed on the decoder's thread, so that the list is never stale. The
            // decoder logs a failure itself, and its recovery brings this loop round again.
            let _ = self
                .0
                .decoder
                .call(move |engine| engine.retain(&needs(&all)))
                .await;
            tokio::select! {
                _ = slots.changed() => {}
                _ = view.changed() => {}
                _ = settings.changed() => {}
            }
            tokio::time::sleep(SETTLE).await;
        }
    }

    async fn follow_decoder(&self) {
        let mut position = self.0.decoder.subscribe_position();
        while position.changed().await.is_ok() {
            self.0.tick.send_replace(());
            self.review();
            tokio::time::sleep(TICK).await;
        }
    }

    /// Works out what each slot holds, and invalidates those that cannot go on.
    fn review(&self) {
        let slots = &self.0.slots;
        let settings = slots.settings().get();
        // Listed first: a slot has a position only once its database is in the view.
        let listed = slots.list();
        let view = self.0.decoder.view();
        for SlotInfo { state, .. } in listed {
            let (Some(slot), Some(position)) = (state.logical(), state.position()) else {
                continue;
            };
            let known = view
                .borrow()
                .databases
                .get(&slot.database)
                .map(|captured| (captured.log.clone(), captured.name.clone()));
            let invalidate =
                |reason, detail| slots.invalidate_at(&state, Invalidation { reason, detail });
            let Some((log, name)) = known else {
                let detail = "A failover went back to before its database could be decoded.";
                invalidate(InvalidationReason::TimelineForked, detail.to_owned());
                continue;
            };
            if let Some(name) = name.filter(|name| *name != slot.database_name) {
                slots.update(&state.name, |state| {
                    state.logical_mut().map(|slot| slot.database_name = name)
                });
            }
            let bytes = log.bytes_from(position);
            let safe_bytes = settings
                .max_slot_changelog_size
                .map(|cap| cap as i64 - bytes as i64);
            let status = match safe_bytes {
                Some(..0) => WalStatus::Unreserved,
                _ if bytes > settings.max_wal_size => WalStatus::Extended,
                _ => WalStatus::Reserved,
            };
            slots.set_retention(
                &state.name,
                Retention {
                    bytes,
                    status: Some(status),
                    safe_bytes,
                },
            );
            if let Some(excess @ ..0) = safe_bytes {
                let detail = format!(
                    "The changes after its position {position} exceeded \"max_slot_changelog_size\" by {} bytes.",
                    -excess
                );
                invalidate(InvalidationReason::WalRemoved, detail);
            }
        }
    }
}
