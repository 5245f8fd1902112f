//! The soak's consumers. However one behaves, it checks that it gets everything, in order.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use walrelay_integration::*;

/// What the load and its consumers share.
pub struct Soak {
    /// One server, or twins. Each connection goes to any of them.
    pub servers: Vec<Endpoint>,
    pub length: Duration,
    /// When each numbered commit was sent.
    pub sent: Mutex<Vec<Instant>>,
    /// Set at the end: the commit and the position that every consumer must reach.
    pub goal: Mutex<Option<(u64, Lsn)>>,
    pub sessions: AtomicU64,
}

impl Soak {
    /// For this long at the start every consumer keeps up, which gives delays a baseline.
    pub fn calm(&self) -> Duration {
        self.length / 10
    }

    fn any_server(&self) -> &Endpoint {
        &self.servers[fastrand::usize(..self.servers.len())]
    }
}

/// One consumer, over all its connections.
pub struct Consumer<'a> {
    soak: &'a Soak,
    slot: String,
    logical: bool,
    /// A logical consumer has had the commits before this number.
    next: u64,
    /// All before this has been taken in.
    position: Lsn,
}

impl Consumer<'_> {
    pub fn new(soak: &Soak, index: u64) -> Consumer<'_> {
        let (slot, logical) = (format!("s{index}"), index.is_multiple_of(2));
        let kind = if logical {
            "LOGICAL test_decoding (SNAPSHOT 'nothing')"
        } else {
            "PHYSICAL (RESERVE_WAL)"
        };
        let mut conn = soak.any_server().logical();
        conn.exec(&format!("CREATE_REPLICATION_SLOT {slot} {kind}"));
        let position = if logical { Lsn(0) } else { conn.flush_lsn() };
        Consumer {
            soak,
            slot,
            logical,
            next: 0,
            position,
        }
    }

    /// Under a new name each time, so that series which outlive their sender would pile up.
    fn connect(&self) -> Conn {
        let name = format!("{}_{}", self.slot, self.soak.sessions.fetch_add(1, SeqCst));
        let server = self.soak.any_server();
        let mut conn =
            server.connect_with(&[("replication", "database"), ("application_name", &name)]);
        let command = match self.logical {
            true => format!("START_REPLICATION SLOT {} LOGICAL 0/0", self.slot),
            false => format!(
                "START_REPLICATION SLOT {} PHYSICAL {}",
                self.slot, self.position
            ),
        };
        wait_until("the slot's last sender is gone", || {
            conn.query(&command)
                .error
                .inspect(|error| error.is("55006", "is active"))
                .is_none()
        });
        conn
    }

    /// Takes in one message. Returns the number of a commit that is new.
    fn receive(&mut self, conn: &mut Conn) -> Option<u64> {
        let (start, bytes) = conn.next_data();
        if !self.logical {
            assert_eq!(start, self.position, "a gap for {}", self.slot);
            self.position.0 += bytes.len() as u64;
            return None;
        }
        let head = String::from_utf8_lossy(&bytes[..bytes.len().min(120)]);
        if head.starts_with("COMMIT") {
            self.position = start;
        }
        let number: u64 = head.split('#').nth(1)?.parse().unwrap();
        assert!(
            number <= self.next,
            "{} got {number} before {}",
            self.slot,
            self.next
        );
        (number == self.next).then(|| std::mem::replace(&mut self.next, number + 1))
    }

    fn is_done(&self) -> bool {
        let reached = |(number, lsn)| {
            if self.logical {
                self.next >= number
            } else {
                self.position >= lsn
            }
        };
        self.soak.goal.lock().unwrap().is_some_and(reached)
    }

    /// Reads for a while, acknowledging now and then.
    fn follow(&mut self, conn: &mut Conn, length: Duration, mut on_commit: impl FnMut(u64)) {
        let started = Instant::now();
        while started.elapsed() < length && !self.is_done() {
            self.receive(conn).into_iter().for_each(&mut on_commit);
            if fastrand::u8(..20) == 0 {
                conn.acknowledge(self.position);
            }
        }
    }

    pub fn be_fickle(mut self) {
        let a_while = || self.soak.length.mul_f64(fastrand::f64() / 15.0);
        self.follow(&mut self.connect(), self.soak.calm(), drop);
        while !self.is_done() {
            let mut conn = self.connect();
            self.follow(&mut conn, a_while(), drop);
            if fastrand::bool() {
                thread::sleep(a_while());
                self.follow(&mut conn, a_while(), drop);
            }
            if fastrand::bool() {
                conn.end_stream().ok();
            }
            drop(conn);
            thread::sleep(a_while() / 2);
        }
    }

    /// After the calm, reads nothing until the soak is over.
    pub fn be_stuck(mut self) {
        let mut conn = self.connect();
        self.follow(&mut conn, self.soak.calm(), drop);
        while self.soak.goal.lock().unwrap().is_none() {
            thread::sleep(Duration::from_millis(200));
        }
        self.follow(&mut conn, Duration::MAX, drop);
    }

    /// Returns how long each commit took to arrive, by its number.
    pub fn be_prompt(mut self) -> Vec<Duration> {
        let (mut conn, soak, mut delays) = (self.connect(), self.soak, Vec::new());
        self.follow(&mut conn, Duration::MAX, |number| {
            delays.push(soak.sent.lock().unwrap()[number as usize].elapsed())
        });
        delays
    }
}
