//! A loopback TCP proxy that stands in for a bad network.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use crate::Endpoint;

#[derive(Default)]
struct State {
    target: u16,
    refusing: bool,
    frozen: bool,
    /// How many reads wait for the end of a freeze.
    held: usize,
    delay: Duration,
    /// Text to replace in what is forwarded, and its replacement.
    rewrite: Option<(String, String)>,
    dropped: bool,
    sockets: Vec<Arc<TcpStream>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// Dereferences to the target's [`Endpoint`] with the proxy's port.
pub struct Proxy {
    endpoint: Endpoint,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn to(target: &Endpoint) -> Proxy {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("listen");
        let endpoint = Endpoint {
            port: listener.local_addr().expect("its address").port(),
            ..target.clone()
        };
        let shared = Arc::<Shared>::default();
        let proxy = Proxy {
            endpoint,
            shared: shared.clone(),
        };
        proxy.retarget(target);
        thread::spawn(move || accept(&listener, &shared));
        proxy
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }

    /// Sends new connections elsewhere, as when an address moves to another host.
    pub fn retarget(&self, target: &Endpoint) {
        self.change(|state| state.target = target.port);
    }

    /// Closes every connection, and each new one until [`Proxy::restore`].
    pub fn cut(&self) {
        self.change(|state| {
            (state.refusing, state.frozen) = (true, false);
            for socket in state.sockets.drain(..) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
    }

    /// Holds all bytes back, with the connections left open, until [`Proxy::restore`].
    pub fn freeze(&self) {
        self.change(|state| state.frozen = true);
    }

    /// Holds what it reads back for this long, in each direction.
    pub fn delay(&self, delay: Duration) {
        self.change(|state| state.delay = delay);
    }

    /// Replaces text in short messages. Spaces pad `new` to the length of `old`.
    pub fn rewrite(&self, old: &str, new: &str) {
        let new = format!("{new:0$}", old.len());
        self.change(|state| state.rewrite = Some((old.to_owned(), new)));
    }

    /// Whether a freeze has bytes waiting.
    pub fn is_holding(&self) -> bool {
        self.shared.state.lock().unwrap().held > 0
    }

    pub fn restore(&self) {
        self.change(|state| (state.refusing, state.frozen) = (false, false));
    }
}

fn accept(listener: &TcpListener, shared: &Arc<Shared>) {
    for client in listener.incoming().flatten() {
        let mut state = shared.state.lock().unwrap();
        if state.dropped {
            return;
        }
        if !state.refusing
            && let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, state.target))
        {
            let (client, server) = (Arc::new(client), Arc::new(server));
            state.sockets.retain(|socket| Arc::strong_count(socket) > 1);
            for (from, to) in [(client.clone(), server.clone()), (server, client)] {
                state.sockets.push(from.clone());
                let shared = shared.clone();
                thread::spawn(move || forward(&from, &to, &shared));
            }
        }
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, shared: &Shared) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = from.read(&mut buffer).unwrap_or(0);
        let mut state = shared.state.lock().unwrap();
        state.held += 1;
        state = (shared.changed.wait_while(state, |state| state.frozen)).unwrap();
        state.held -= 1;
        if let Some((old, new)) = &state.rewrite
            && let Some(at) = (buffer[..count].windows(old.len())).position(|w| w == old.as_bytes())
        {
            buffer[at..at + old.len()].copy_from_slice(new.as_bytes());
        }
        let delay = state.delay;
        drop(state);
        thread::sleep(delay);
        if count == 0 || to.write_all(&buffer[..count]).is_err() {
            let _ = to.shutdown(Shutdown::Both);
            return;
        }
    }
}

impl Deref for Proxy {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
        self.change(|state| state.dropped = true);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}
