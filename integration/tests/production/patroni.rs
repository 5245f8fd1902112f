//! Real Patroni and etcd on loopback.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use walrelay_integration::*;

use crate::{PASSWORD, PG, from_manual};

/// How much of its last WAL a primary that crashes has sent to the relays alone. Patroni promotes
/// no standby that is a megabyte behind.
const LOST_BYTES: u64 = 16 << 10;

struct Host {
    name: String,
    database: Endpoint,
    api_port: u16,
    patroni: Option<Process>,
    /// The database's processes, while the host gives no answer.
    frozen: Vec<String>,
    dir: TempDir,
}

fn signal(pid: &str, signal: Signal) {
    if let Some(pid) = pid.parse().ok().and_then(Pid::from_raw) {
        let _ = kill_process(pid, signal);
    }
}

impl Host {
    /// Patroni merges the files of a directory: the manual's, and one with this machine's addresses.
    fn new(number: usize, etcd_port: u16) -> Host {
        let host = Host {
            name: format!("db{number}"),
            database: Endpoint::new(free_port()).login("postgres", Some(PASSWORD)),
            api_port: free_port(),
            patroni: None,
            frozen: Vec::new(),
            dir: scratch_dir(),
        };
        let dir = host.dir.path();
        fs::set_permissions(dir, Permissions::from_mode(0o777)).unwrap();
        let [api, database, etcd] =
            [host.api_port, host.database.port, etcd_port].map(|port| format!("127.0.0.1:{port}"));
        let local = json!({
            "name": host.name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"hosts": etcd},
            "watchdog": {"mode": "off"},
            "postgresql": {
                "listen": database,
                "connect_address": database,
                "data_dir": dir.join("data"),
                "bin_dir": PG.bin(),
                "pgpass": dir.join("pgpass"),
                "basebackup": {"checkpoint": "fast"},
                "parameters": {"unix_socket_directories": dir, "shared_buffers": "16MB"},
            },
        });
        fs::create_dir(dir.join("config")).unwrap();
        fs::write(dir.join("config/1.yml"), from_manual("yaml")).unwrap();
        fs::write(dir.join("config/2.yml"), local.to_string()).unwrap();
        host
    }

    fn command(&self, program: &str) -> Command {
        let library = installed("patroni-4.1.6").into_iter().find(|d| d.is_dir());
        let library = library.expect("Patroni is missing: run integration/install");
        let mut command = PG.server_command("/usr/bin/python3");
        command.arg(library.join("bin").join(program));
        command.env("PYTHONPATH", library);
        command
    }

    fn patronictl(&self, arguments: &[&str]) {
        let mut command = self.command("patronictl");
        command.arg("-c").arg(self.dir.path().join("config"));
        command.args(arguments).ok();
    }

    fn start(&mut self) {
        let config = self.dir.path().join("config");
        self.patroni = Some(self.command("patroni").arg(config).start());
    }

    /// It has left the process group that the tests clean up.
    fn postmaster(&self) -> String {
        let lock = fs::read_to_string(self.dir.path().join("data/postmaster.pid"));
        let lock = lock.unwrap_or_default();
        lock.lines().next().unwrap_or_default().to_owned()
    }

    /// Like a machine that loses power, it closes no connection and refuses none.
    fn freeze(&mut self) {
        self.patroni.as_mut().unwrap().signal(Signal::STOP);
        let postmaster = self.postmaster();
        signal(&postmaster, Signal::STOP);
        let children = format!("/proc/{postmaster}/task/{postmaster}/children");
        let children = fs::read_to_string(children).unwrap();
        self.frozen = children.split_whitespace().map(str::to_owned).collect();
        self.frozen.iter().for_each(|pid| signal(pid, Signal::STOP));
    }

    fn power_off(&mut self) {
        self.patroni = None;
        let postmaster = self.postmaster();
        (self.frozen.drain(..)).for_each(|pid| signal(&pid, Signal::KILL));
        signal(&postmaster, Signal::QUIT);
        signal(&postmaster, Signal::CONT);
    }

    fn get(&self, path: &str) -> Option<String> {
        if !self.frozen.is_empty() {
            return None;
        }
        let (status, body) = http_get(self.api_port, path).ok()?;
        (status == 200).then_some(body)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.power_off();
    }
}

pub struct Cluster {
    hosts: Vec<Host>,
    _etcd: (Process, TempDir),
}

impl Cluster {
    /// Returns once every standby streams, and the manual's SQL has run.
    pub fn start(hosts: usize) -> Cluster {
        let (dir, port) = (scratch_dir(), free_port());
        let [clients, peers] = [port, free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = Command::new("etcd")
            .arg("--data-dir")
            .arg(dir.path().join("data"))
            .args(["--listen-client-urls", &clients])
            .args(["--advertise-client-urls", &clients])
            .args(["--listen-peer-urls", &peers])
            .args(["--initial-advertise-peer-urls", &peers])
            .arg(format!("--initial-cluster=default={peers}"))
            .start();
        etcd.wait_for_output("ready to serve client requests");
        let mut cluster = Cluster {
            hosts: (1..=hosts).map(|number| Host::new(number, port)).collect(),
            _etcd: (etcd, dir),
        };
        cluster.hosts.iter_mut().for_each(Host::start);
        cluster.wait_until_whole();
        cluster.primary().exec(from_manual("sql"));
        cluster
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        (self.hosts.iter().map(|host| host.database.clone())).collect()
    }

    /// Waits for a primary, other than the host `but`.
    fn leader(&self, but: Option<usize>) -> usize {
        wait_for("Patroni to have a primary", || {
            let leads = |&index: &usize| self.hosts[index].get("/primary").is_some();
            (0..self.hosts.len())
                .filter(|&i| Some(i) != but)
                .find(leads)
        })
    }

    pub fn primary(&self) -> Endpoint {
        self.hosts[self.leader(None)].database.clone()
    }

    /// Restarts a host that was lost, and waits until all others stream on the primary's timeline.
    pub fn wait_until_whole(&mut self) {
        for host in self.hosts.iter_mut().filter(|host| !host.frozen.is_empty()) {
            host.power_off();
            wait_until("its database has ended", || host.postmaster().is_empty());
            host.start();
        }
        wait_until("every standby of Patroni's streams", || {
            let view = self.hosts[0].get("/cluster").unwrap_or_default();
            let view: Value = serde_json::from_str(&view).unwrap_or_default();
            let members = view["members"].as_array().cloned().unwrap_or_default();
            let is_well = |member: &&Value| {
                let state = (member["role"].as_str(), member["state"].as_str());
                member["timeline"] == members[0]["timeline"]
                    && matches!(
                        state,
                        (Some("leader"), Some("running")) | (_, Some("streaming"))
                    )
            };
            members.iter().filter(is_well).count() == self.hosts.len()
        });
    }

    /// Restarts every database.
    pub fn restart(&self) {
        self.hosts[0].patronictl(&["restart", "--force", "shop"]);
        self.leader(None);
    }

    pub fn switch_over(&self, random: &mut fastrand::Rng) {
        let old = self.leader(None);
        let new = &self.hosts[(old + random.usize(1..self.hosts.len())) % self.hosts.len()];
        new.patronictl(&["switchover", "--force", "--candidate", &new.name]);
        self.leader(Some(old));
    }

    /// Crashes the primary, or loses its whole host, at a moment when the relays have WAL that no
    /// standby has. Returns once another host has been promoted.
    pub fn fail_over(&mut self, whole_host: bool) {
        let old = self.leader(None);
        let host = &mut self.hosts[old];
        let mut conn = host.database.connect();
        let senders =
            conn.rows("SELECT pid FROM pg_stat_replication WHERE application_name ~ '^db'");
        senders.iter().for_each(|pid| signal(pid, Signal::STOP));
        let lost = Lsn(conn.lsn("SELECT pg_current_wal_lsn()").0 + LOST_BYTES);
        let ahead = format!(
            "SELECT bool_and(sent_lsn > '{lost}') FROM pg_stat_replication \
             WHERE application_name !~ '^db' AND state = 'streaming'"
        );
        wait_eq("t", || conn.value(&ahead));
        if whole_host {
            host.freeze();
        } else {
            signal(&host.postmaster(), Signal::QUIT);
            senders.iter().for_each(|pid| signal(pid, Signal::KILL));
        }
        self.leader(Some(old));
    }
}
