//! The address field of a rule, and what must be looked up to match a client against it.

use std::io;
use std::net::IpAddr;

use dns_lookup::{AddrInfoHints, getaddrinfo, lookup_addr, lookup_host};
use if_addrs::IfAddr;
use tokio::sync::Semaphore;
use walrelay_wire::{PgError, PgResult, SqlState};

use crate::blocking::blocking;

/// `getaddrinfo`'s flag that forbids it to resolve a name.
const AI_NUMERICHOST: i32 = 4;
/// Clients that have not logged in yet cause look-ups, and a slow name server must not let them
/// take the threads that disk I/O needs.
static LOOKUP_TURNS: Semaphore = Semaphore::const_new(16);

pub enum Hosts {
    All,
    SameHost,
    SameNet,
    Network(Network),
    /// A host's name, or with a leading dot a domain. In lower case.
    Named(String),
}

#[derive(Clone, Copy)]
pub struct Network {
    address: IpAddr,
    /// It need not be contiguous.
    mask: u128,
}

impl Network {
    /// `None` if the two are of different families.
    pub fn masked(address: IpAddr, mask: IpAddr) -> Option<Network> {
        (address.is_ipv4() == mask.is_ipv4()).then(|| Network {
            address,
            mask: bits(mask),
        })
    }

    /// `None` if the address has fewer bits than `length`.
    pub fn prefixed(address: IpAddr, length: u32) -> Option<Network> {
        let free = (if address.is_ipv4() { 32_u32 } else { 128 }).checked_sub(length)?;
        let mask = u128::MAX.checked_shl(free).unwrap_or(0);
        Some(Network { address, mask })
    }

    fn contains(self, address: IpAddr) -> bool {
        self.address.is_ipv4() == address.is_ipv4()
            && (bits(self.address) ^ bits(address)) & self.mask == 0
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// An address as the C library reads it, and so as PostgreSQL does: `127.1` and `fe80::1%eth0` too.
pub fn numeric(text: &str) -> Option<IpAddr> {
    let hints = AddrInfoHints {
        flags: AI_NUMERICHOST,
        ..AddrInfoHints::default()
    };
    let mut found = getaddrinfo(Some(text), None, Some(hints)).ok()?;
    Some(found.next()?.ok()?.sockaddr.ip())
}

impl Hosts {
    pub async fn contain(&self, client: &mut Lookups) -> PgResult<bool> {
        let address = client.address;
        Ok(match self {
            Hosts::All => true,
            Hosts::Network(network) => network.contains(address),
            Hosts::SameHost => (client.interfaces().await?.iter()).any(|it| it.address == address),
            Hosts::SameNet => (client.interfaces().await?.iter()).any(|it| it.contains(address)),
            Hosts::Named(wanted) => client.name().await.is_some_and(|name| {
                name == wanted || (wanted.starts_with('.') && name.ends_with(wanted))
            }),
        })
    }
}

/// What has been looked up for one login. Nothing is looked up twice.
pub struct Lookups {
    address: IpAddr,
    name: Option<io::Result<String>>,
    interfaces: Option<Vec<Network>>,
}

impl Lookups {
    pub fn of(address: IpAddr) -> Lookups {
        Lookups {
            address,
            name: None,
            interfaces: None,
        }
    }

    async fn name(&mut self) -> Option<&str> {
        if self.name.is_none() {
            let address = self.address;
            self.name = Some(in_turn(move || confirmed_name(address)).await);
        }
        self.name.as_ref()?.as_deref().ok()
    }

    async fn interfaces(&mut self) -> PgResult<&[Network]> {
        if self.interfaces.is_none() {
            let listed = in_turn(if_addrs::get_if_addrs).await.map_err(|error| {
                let message = format!("error enumerating network interfaces: {error}");
                PgError::fatal(SqlState::CONNECTION_FAILURE, message)
            })?;
            let networks = listed.into_iter().filter_map(|one| match one.addr {
                IfAddr::V4(it) => Network::masked(it.ip.into(), it.netmask.into()),
                IfAddr::V6(it) => Network::masked(it.ip.into(), it.netmask.into()),
            });
            self.interfaces = Some(networks.collect());
        }
        Ok(self.interfaces.as_deref().unwrap_or_default())
    }

    /// Tells the operator why no rule with a host name matched.
    pub fn log_name(&self) {
        let address = self.address;
        match &self.name {
            Some(Ok(name)) => tracing::warn!(%address, name, "no rule has the client's host name"),
            Some(Err(error)) => tracing::warn!(%address, "the client has no host name: {error}"),
            None => {}
        }
    }
}

async fn in_turn<T: Send + 'static>(look_up: impl FnOnce() -> T + Send + 'static) -> T {
    // The thread holds the turn, since it goes on when the login times out.
    let turn = LOOKUP_TURNS.acquire().await;
    blocking(move || (look_up(), turn).0).await
}

/// Whoever owns an address can give it any name, so the name must also lead back to the address.
fn confirmed_name(address: IpAddr) -> io::Result<String> {
    let name = lookup_addr(&address)?;
    if numeric(&name).is_some() || !lookup_host(&name)?.any(|found| found == address) {
        let message = format!("\"{name}\" does not resolve to its address");
        return Err(io::Error::other(message));
    }
    Ok(name.to_ascii_lowercase())
}
