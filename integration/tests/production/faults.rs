//! What goes wrong. Each fault ends with the lost machine coming back, and nothing else is done.

use std::fs;

use crate::consumers::{CONSUMERS, Consumers};
use crate::patroni::Cluster;
use crate::relays::Relays;
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Restart,
    Kill,
    Wipe,
    Cut,
    Switchover,
    Crash,
    HostLoss,
    Both,
}

impl Fault {
    /// A run that is too short for all takes the first ones.
    pub const ALL: [Fault; 8] = [
        Fault::Wipe,
        Fault::Crash,
        Fault::Cut,
        Fault::Switchover,
        Fault::Restart,
        Fault::Both,
        Fault::Kill,
        Fault::HostLoss,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Fault::Restart => "A relay restarts",
            Fault::Kill => "A relay is killed",
            Fault::Wipe => "A relay loses its disk",
            Fault::Cut => "The twins are cut apart, and one is killed",
            Fault::Switchover => "Switchover",
            Fault::Crash => "The primary crashes",
            Fault::HostLoss => "The primary's host falls silent",
            Fault::Both => "A relay is killed, and then the primary crashes",
        }
    }
}

pub struct Layout {
    pub workloads: [Workload; 2],
    pub consumers: Consumers,
    pub relays: Relays,
    pub cluster: Cluster,
}

impl Layout {
    /// The consumers must go on while what was lost is still away.
    pub fn suffer(&mut self, fault: Fault, random: &mut fastrand::Rng) {
        let victim = self.relays.serving(random.choice(CONSUMERS).unwrap());
        match fault {
            Fault::Restart => self.relays.twins[victim].restart(),
            Fault::Kill | Fault::Wipe => self.kill(victim, fault == Fault::Wipe),
            Fault::Cut => {
                self.relays.cut_apart();
                self.consumers.wait_for_progress();
                self.kill(victim, false);
                self.consumers.wait_for_progress();
                self.relays.join();
            }
            Fault::Switchover => self.cluster.switch_over(random),
            Fault::Crash | Fault::HostLoss => self.cluster.fail_over(fault == Fault::HostLoss),
            Fault::Both => {
                self.relays.twins[victim].kill();
                self.cluster.fail_over(false);
                self.go_on();
                self.relays.twins[victim].start();
            }
        }
        self.go_on();
    }

    fn go_on(&self) {
        for workload in &self.workloads {
            workload.move_to(self.cluster.primary());
        }
        self.consumers.wait_for_progress();
    }

    fn kill(&mut self, victim: usize, wipe: bool) {
        let relay = &mut self.relays.twins[victim];
        relay.kill();
        self.consumers.wait_for_progress();
        if wipe {
            fs::remove_dir_all(relay.data_dir()).unwrap();
        }
        relay.start();
    }

    /// Waits until the layout could take the next fault.
    pub fn wait_until_whole(&mut self) {
        self.cluster.wait_until_whole();
        self.consumers.wait_for_progress();
        self.relays.wait_until_whole(&CONSUMERS);
    }
}
