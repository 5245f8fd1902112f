//! One process of a PostgreSQL server, stopped at a moment at which it holds no lock.

use rustix::process::{Pid, kill_process};

use crate::{Endpoint, Signal, wait_until};

pub struct Paused(Pid);

impl Paused {
    /// Stops the server's only process of a `backend_type` while it waits for work.
    #[track_caller]
    pub fn new(server: &Endpoint, backend_type: &str) -> Paused {
        let mut conn = server.connect();
        let activity = format!("FROM pg_stat_activity WHERE backend_type = '{backend_type}'");
        let pid = conn.value(&format!("SELECT pid {activity}"));
        let process = Paused(Pid::from_raw(pid.parse().expect("a number")).expect("a pid"));
        wait_until("the process is stopped while idle", || {
            process.signal(Signal::STOP);
            wait_until("the process has stopped", || {
                let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
                status.expect("its status").contains("T (stopped)")
            });
            let waits_for = conn.value(&format!("SELECT coalesce(wait_event_type, '') {activity}"));
            let is_idle = waits_for == "Activity";
            if !is_idle {
                process.signal(Signal::CONT);
            }
            is_idle
        });
        process
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        kill_process(self.0, signal).expect("signal a server's process");
    }
}
