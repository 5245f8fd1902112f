//! The background task that keeps the logical slots and the decoder in step.
//!
//! It tells the decoder which changes the slots still need, and each slot how much change log it
//! retains. It also times the keepalives of slots with no changes, and expires shared output.

use std::time::Duration;

use super::Logical;
use crate::slots::{Invalidation, InvalidationReason, SlotInfo};

const TICK: Duration = Duration::from_secs(1);
/// Lets slots that change together be dealt with together.
const SETTLE: Duration = Duration::from_millis(100);

impl Logical {
    pub(super) async fn keep(self) {
        tokio::join!(
            self.follow_slots(),
            self.follow_decoder(),
            self.watch_for_obstacles(),
            self.0.renderings.expire()
        );
    }

    async fn follow_slots(&self) {
        let (mut slots, mut view) = (self.0.slots.subscribe(), self.0.decoder.view());
        let mut settings = self.0.settings.subscribe();
        loop {
            self.review();
            let all = self.0.slots.clone();
            // The decoder logs a failure itself, and its recovery brings this loop round again.
            let _ = self.0.decoder.retain(move || all.changes_needed()).await;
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
    pub(super) fn review(&self) {
        let slots = &self.0.slots;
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
            let Some((log, name)) = known else {
                // A twin may have the changes, and an invalidation would spread to it.
                if state.lacks_data || (slots.twins().are_expected() && !state.temporary) {
                    slots.mark_lacking(&state);
                    continue;
                }
                let detail = "A failover went back to before its database could be decoded.";
                let (reason, detail) = (InvalidationReason::TimelineForked, detail.to_owned());
                slots.invalidate_at(&state, Invalidation { reason, detail });
                continue;
            };
            if let Some(name) = name.filter(|name| *name != slot.database_name) {
                slots.update(&state.name, |state| {
                    state.logical_mut().map(|slot| slot.database_name = name)
                });
            }
            slots.enforce_changelog_limit(&state, log.bytes_from(position));
        }
    }
}
