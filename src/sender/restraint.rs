//! `hold_back_physical_consumers`: how far one physical stream may go.

use std::sync::Arc;

use tokio::sync::watch;
use walrelay_wire::Lsn;

use crate::failover::OutputLimit;
use crate::node::Node;
use crate::settings::Settings;

pub struct Restraint {
    limit: watch::Receiver<OutputLimit>,
    settings: watch::Receiver<Arc<Settings>>,
    slot: Option<String>,
}

impl Restraint {
    pub fn new(node: &Node, slot: Option<&str>) -> Restraint {
        Restraint {
            limit: node.gate.subscribe(),
            settings: node.settings.subscribe(),
            slot: slot.map(str::to_owned),
        }
    }

    pub fn limit(&mut self) -> Lsn {
        let limit = *self.limit.borrow_and_update();
        if limit == OutputLimit::Open {
            return Lsn::MAX;
        }
        let settings = self.settings.borrow_and_update();
        // A slot that the limit waits for must not wait for the limit.
        let awaited = &settings.synchronized_standby_slots.names;
        let is_awaited = (self.slot.as_ref()).is_some_and(|slot| awaited.contains(slot));
        match settings.hold_back_physical_consumers && !is_awaited {
            true => limit.end(),
            false => Lsn::MAX,
        }
    }

    /// Waits until [`Restraint::limit`] may have changed. Cancel-safe.
    pub async fn changed(&mut self) {
        // The node holds the sending sides, so neither wait fails.
        tokio::select! {
            _ = self.limit.changed() => {}
            _ = self.settings.changed() => {}
        }
    }
}
