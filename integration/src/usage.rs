//! What a server's processes use, as Linux reports it.

use std::fs;

use rustix::process::{Resource, getrlimit, setrlimit};

/// Linux reports CPU time in hundredths of a second on every architecture.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// User and system time of the process and its children, living and dead.
    pub cpu_seconds: f64,
    /// The most resident memory that the process itself has had.
    pub peak_bytes: f64,
    pub descriptors: usize,
}

/// The numbers in `/proc/PID/stat`, from the parent's ID on.
fn stat(pid: u32) -> Option<Vec<f64>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = stat.rsplit_once(')')?.1.split_whitespace().skip(1);
    fields.map(|field| field.parse().ok()).collect()
}

fn children(parent: u32) -> impl Iterator<Item = (u32, Vec<f64>)> {
    (fs::read_dir("/proc").expect("list processes").flatten())
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter_map(|pid| Some((pid, stat(pid)?)))
        .filter(move |(_, stat)| stat[0] == f64::from(parent))
}

impl Usage {
    pub fn of(pid: u32) -> Usage {
        let own = || stat(pid).expect("a running process");
        let ticks = |stat: &[f64]| stat[10..14].iter().sum::<f64>();
        loop {
            let before = own();
            let living: f64 = children(pid).map(|(_, stat)| ticks(&stat)).sum();
            // A child that was reaped meanwhile would count twice or not at all.
            if own()[12..14] == before[12..14] {
                return Usage {
                    cpu_seconds: (ticks(&before) + living) / TICKS_PER_SECOND,
                    peak_bytes: Usage::field(pid, "status", "VmHWM:") * 1024.0,
                    descriptors: fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count),
                };
            }
        }
    }

    /// [`Usage::cpu_seconds`] for loads of a few clock ticks, on a server whose processes have one
    /// thread each. Only the sum for children that have ended is rounded to ticks.
    pub fn fine_cpu_seconds(pid: u32) -> f64 {
        let running = |pid: u32| {
            let stat = fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
            stat.split(' ').next()?.parse::<f64>().ok()
        };
        let family = children(pid).map(|(child, _)| child).chain([pid]);
        let nanoseconds: f64 = family.filter_map(running).sum();
        let ended: f64 = stat(pid).expect("a running process")[12..14].iter().sum();
        nanoseconds / 1e9 + ended / TICKS_PER_SECOND
    }

    /// The memory of a process and its children, with shared pages divided among their users.
    pub fn memory_bytes(pid: u32) -> f64 {
        let family = children(pid).map(|(child, _)| child).chain([pid]);
        family
            .map(|pid| Usage::field(pid, "smaps_rollup", "Pss:") * 1024.0)
            .sum()
    }

    /// The number after `label` in a file of `/proc/PID`, or zero if the process has ended.
    pub fn field(pid: u32, file: &str, label: &str) -> f64 {
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let number = |line: &str| {
            line.strip_prefix(label)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        };
        text.lines().find_map(number).unwrap_or(0.0)
    }
}

/// A thousand consumers need more descriptors than the usual soft limit.
pub fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).expect("raise the limit on open files");
}
