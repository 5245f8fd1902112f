//! The metrics that Prometheus expects of any process. Those from `/proc` need Linux.

use std::fs;

use rustix::process::{Resource, getrlimit};
use walrelay_wire::Timestamp;

use super::page::Page;

/// The unit of times in `/proc`, which Linux fixes whatever its real tick is.
const TICKS_PER_SECOND: f64 = 100.0;

#[rustfmt::skip]
pub fn render(page: &mut Page, started: Timestamp) {
    page.metric("process_start_time_seconds", "When the server started, in Unix time.")
        .value(started.unix_micros() / 1_000_000);
    page.metric("process_cpu_seconds_total", "User and system CPU time.")
        .optional(cpu_seconds());
    page.metric("process_resident_memory_bytes", "Resident memory.")
        .optional(resident_bytes());
    page.metric("process_open_fds", "Open files and sockets.")
        .optional(fs::read_dir("/proc/self/fd").ok().map(Iterator::count));
    page.metric("process_max_fds", "The limit on them.")
        .optional(getrlimit(Resource::Nofile).current);
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let (_, after_name) = stat.rsplit_once(") ")?;
    let user_and_system = after_name.split(' ').skip(11).take(2);
    let ticks: Option<f64> = user_and_system.map(|field| field.parse::<f64>().ok()).sum();
    Some(ticks? / TICKS_PER_SECOND)
}

fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmRSS:")?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
