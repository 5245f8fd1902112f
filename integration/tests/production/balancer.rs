//! Real HAProxy, for a consumer that takes only one address.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;
use walrelay_integration::*;

use crate::from_manual;

pub struct Balancer {
    pub port: u16,
    _haproxy: (Process, TempDir),
}

impl Balancer {
    pub fn start(twins: &[Walrelay; 2]) -> Balancer {
        let (dir, port) = (scratch_dir(), free_port());
        let mut config =
            from_manual("haproxy").replace("127.0.0.1:7432", &format!("127.0.0.1:{port}"));
        for (name, relay) in ["relay1", "relay2"].iter().zip(twins) {
            let there = format!("{name}:7432 check port 9432");
            assert!(config.contains(&there));
            let here = format!("127.0.0.1:{} check port {}", relay.port, relay.metrics_port);
            config = config.replace(&there, &here);
        }
        let file = dir.path().join("haproxy.cfg");
        fs::write(&file, config).unwrap();
        let mut haproxy = Command::new("/usr/sbin/haproxy")
            .arg("-f")
            .arg(file)
            .start();
        haproxy.wait_until("it listens", |_| {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Balancer {
            port,
            _haproxy: (haproxy, dir),
        }
    }
}
