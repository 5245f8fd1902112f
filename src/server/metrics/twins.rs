//! The metrics of the links to a relay's twins.

use super::page::{Page, labels};
use crate::node::{Node, Status};

#[rustfmt::skip]
pub fn render(page: &mut Page, node: &Node, status: &Status) {
    let twins = status.twins.iter().map(|twin| (labels(&[("twin", &twin.name)]), twin));
    let twins: Vec<_> = twins.collect();
    page.metric("walrelay_twin_reachable", "1 while the twin answers.")
        .each(&twins, |twin| Some(u8::from(twin.reachable)));
    page.metric("walrelay_twin_lag_bytes", "WAL that this relay has and the twin has not.")
        .each(&twins, |twin| twin.lag_bytes);
    page.metric("walrelay_twins_sent_bytes_total", "Bytes of slot states sent to all twins.")
        .optional((!twins.is_empty()).then(|| node.slots.twins().sent_bytes.get()));
}
