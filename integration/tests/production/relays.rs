//! The twins. Each reaches the other through a proxy, so that they can be cut apart.

use std::fs;

use walrelay_integration::*;

use crate::patroni::Cluster;
use crate::{PASSWORD, from_manual, host_list};

pub struct Relays {
    pub twins: [Walrelay; 2],
    links: [Proxy; 2],
}

fn login(server: &Endpoint) -> Endpoint {
    server.login("relay", Some(PASSWORD))
}

impl Relays {
    pub fn start(cluster: &Cluster) -> Relays {
        let upstream = host_list(&Vec::from_iter(cluster.endpoints().iter().map(login)));
        let mut twins = ["relay1", "relay2"].map(|name| {
            let relay = Walrelay::primary().args(&["--upstream", &upstream]);
            relay.set("primary_slot_name", name).create()
        });
        let links = [&twins[1], &twins[0]].map(|peer| Proxy::to(&login(peer)));
        for (relay, link) in twins.iter_mut().zip(&links) {
            let config = relay.scratch().join("walrelay.toml");
            fs::write(&config, from_manual("toml")).unwrap();
            let (config, peer) = (config.to_str().unwrap(), link.conninfo());
            relay.reconfigure(|options| options.args(&["--config", config, "--peer", &peer]));
            relay.start();
        }
        Relays { twins, links }
    }

    pub fn endpoints(&self) -> [Endpoint; 2] {
        self.twins.each_ref().map(|relay| login(relay))
    }

    /// The twin from which a consumer reads `slot`.
    pub fn serving(&self, slot: &str) -> usize {
        let sender = format!(
            "SELECT 1 FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid \
             WHERE slot_name = '{slot}'"
        );
        wait_for("a relay that serves the slot", || {
            (self.endpoints().iter())
                .position(|relay| !relay.db("walrelay").rows(&sender).is_empty())
        })
    }

    pub fn cut_apart(&self) {
        self.links.iter().for_each(Proxy::cut);
    }

    pub fn join(&self) {
        self.links.iter().for_each(Proxy::restore);
    }

    /// Waits until both follow the upstream, and either could take over each of `slots`.
    pub fn wait_until_whole(&self, slots: &[&str]) {
        for relay in &self.twins {
            wait_until("a relay streams, and its twin is ready", || {
                let metrics = relay.metrics();
                let is_on = |name, label| metrics.get(name, &[label]) == Some(1.0);
                is_on("walrelay_upstream_state", ("state", "streaming"))
                    && (slots.iter()).all(|&slot| is_on("walrelay_slot_twin_ready", ("slot", slot)))
            });
        }
    }

    pub fn assert_no_slot_is_lost(&self) {
        let lost = "SELECT slot_name FROM pg_replication_slots WHERE wal_status = 'lost'";
        for relay in self.endpoints() {
            assert_eq!(relay.db("walrelay").rows(lost), [""; 0]);
        }
    }
}
