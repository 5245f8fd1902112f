//! Consumers that connect, stall, vanish and resume, under a steady load.
//!
//! Each must get everything, in order, while the server's memory, descriptors and metric series
//! level off. `WALRELAY_SOAK_SECONDS` and `WALRELAY_SOAK_CONSUMERS` make it long and wide.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use walrelay_integration::*;

struct Soak {
    server: Endpoint,
    length: Duration,
    /// When each numbered commit was sent.
    sent: Mutex<Vec<Instant>>,
    /// Set at the end: the commit and the position that every consumer must reach.
    goal: Mutex<Option<(u64, Lsn)>>,
    sessions: AtomicU64,
}

/// One consumer, over all its connections.
struct Consumer<'a> {
    soak: &'a Soak,
    slot: String,
    logical: bool,
    /// A logical consumer has had the commits before this number.
    next: u64,
    /// All before this has been taken in.
    position: Lsn,
}

impl Consumer<'_> {
    fn new(soak: &Soak, index: u64) -> Consumer<'_> {
        let (slot, logical) = (format!("s{index}"), index.is_multiple_of(2));
        let kind = if logical {
            "LOGICAL test_decoding (SNAPSHOT 'nothing')"
        } else {
            "PHYSICAL (RESERVE_WAL)"
        };
        let mut conn = soak.server.logical();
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
        let mut conn = self
            .soak
            .server
            .connect_with(&[("replication", "database"), ("application_name", &name)]);
        rustix::net::sockopt::set_socket_recv_buffer_size(conn.socket(), 64 << 10).unwrap();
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

    fn be_fickle(mut self) {
        let a_while = || self.soak.length.mul_f64(fastrand::f64() / 15.0);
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

    /// Reads nothing until the soak is over.
    fn be_stuck(mut self) {
        let mut conn = self.connect();
        while self.soak.goal.lock().unwrap().is_none() {
            thread::sleep(Duration::from_millis(200));
        }
        self.follow(&mut conn, Duration::MAX, drop);
    }

    /// Returns how long each commit took to arrive.
    fn be_prompt(mut self) -> Vec<Duration> {
        let (mut conn, soak, mut delays) = (self.connect(), self.soak, Vec::new());
        self.follow(&mut conn, Duration::MAX, |number| {
            delays.push(soak.sent.lock().unwrap()[number as usize].elapsed())
        });
        delays.sort();
        delays
    }
}

/// Resident MiB, descriptors and metric series.
fn footprint(server: &Walrelay, pid: u32) -> [usize; 3] {
    let resident = Usage::field(pid, "status", "VmRSS:") as usize >> 10;
    [
        resident,
        Usage::of(pid).descriptors,
        server.metrics().samples.len(),
    ]
}

/// `commit` is given the text to commit, and how far the soak has come, from 0 to 1.
fn soak(options: WalrelayBuilder, mut commit: impl FnMut(&Endpoint, &str, f64) + Send) {
    let count = env_or("WALRELAY_SOAK_CONSUMERS", 40);
    raise_file_limit();
    let mut server = options
        .set("wal_sender_timeout", "0")
        .set("wal_tail_size", "2MB")
        .set("max_wal_size", "32MB")
        .start();
    let pid = server.process().pid();
    let soak = &Soak {
        server: server.clone(),
        length: Duration::from_secs(env_or("WALRELAY_SOAK_SECONDS", 6)),
        sent: Mutex::default(),
        goal: Mutex::default(),
        sessions: AtomicU64::new(0),
    };
    let mut consumers = Vec::new();
    for first in (0..count).step_by(10) {
        thread::scope(|scope| {
            let indexes = first..count.min(first + 10);
            let new: Vec<_> = indexes
                .map(|index| scope.spawn(move || Consumer::new(soak, index)))
                .collect();
            consumers.extend(new.into_iter().map(|consumer| consumer.join().unwrap()));
        });
    }
    let (before, started, over) = (
        footprint(&server, pid),
        Instant::now(),
        AtomicBool::new(false),
    );
    let mut thirds = [[0; 3]; 3];

    let delays = thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                let number = soak.sent.lock().unwrap().len();
                soak.sent.lock().unwrap().push(Instant::now());
                let text = format!("#{number}#{}", "x".repeat(fastrand::usize(..3000)));
                commit(
                    &soak.server,
                    &text,
                    started.elapsed().div_duration_f64(soak.length),
                );
                thread::sleep(Duration::from_micros((100 * count).max(20_000)));
            }
        });
        let prompt = consumers.remove(0);
        let prompt = scope.spawn(|| prompt.be_prompt());
        let start = |(index, consumer)| {
            let behave = if index % 20 < 2 {
                Consumer::be_stuck
            } else {
                Consumer::be_fickle
            };
            scope.spawn(move || behave(consumer))
        };
        let others: Vec<_> = consumers.into_iter().enumerate().map(start).collect();
        let watcher = scope.spawn(|| {
            for sample in 0..30 {
                thread::sleep(soak.length / 30);
                for (most, now) in thirds[sample / 10].iter_mut().zip(footprint(&server, pid)) {
                    *most = now.max(*most);
                }
            }
            server.flush_lsn()
        });
        let end = watcher.join();
        let commits = soak.sent.lock().unwrap().len() as u64;
        *soak.goal.lock().unwrap() = Some((commits, *end.as_ref().unwrap_or(&Lsn(0))));
        let failed = others
            .into_iter()
            .filter_map(|consumer| consumer.join().err())
            .count();
        let delays = prompt.join();
        over.store(true, SeqCst);
        assert!(end.is_ok() && failed == 0, "{failed} consumers failed");
        delays.unwrap()
    });

    let at = |percent| delays[(delays.len() - 1) * percent / 100];
    println!(
        "{} commits, {} connections",
        delays.len(),
        soak.sessions.load(SeqCst)
    );
    println!(
        "delay of the prompt consumer: median {:?}, 99th percentile {:?}, most {:?}",
        at(50),
        at(99),
        at(100)
    );
    println!(
        "MiB, descriptors and series: {before:?} before, and at most {thirds:?} in each third"
    );
    let [_, middle, last] = thirds;
    assert!(last[0] <= middle[0] * 5 / 4 + 16, "memory keeps growing");
    assert!(
        last[1] <= before[1] + 3 * count as usize + 20,
        "descriptors pile up"
    );
    wait_until("descriptors and series are back where they were", || {
        let [_, descriptors, series] = footprint(&server, pid);
        descriptors <= before[1] + 10 && series <= before[2] + 10
    });
    println!("afterwards: {:?}", footprint(&server, pid));
    server.stop();
}

#[test]
fn on_a_primary() {
    soak(Walrelay::primary(), |server, text, _| {
        server.exec(&format!(
            "SELECT pg_logical_emit_message(true, 'soak', '{text}')"
        ));
    });
}

#[test]
fn through_a_relay_with_ddl_and_an_upstream_that_restarts() {
    let mut upstream = Pg::V18.start();
    upstream.exec("CREATE TABLE events (body text)");
    let options = Walrelay::relay(&upstream).set("wal_retrieve_retry_interval", "100ms");
    let (mut conn, mut commits, mut restarts) = (upstream.connect(), 0, 0);
    soak(options, |_, text, progress| {
        commits += 1;
        match commits % 60 {
            10 => conn.exec("ALTER TABLE events ADD COLUMN extra int DEFAULT 7"),
            25 => conn
                .exec("CREATE TABLE passing (id int PRIMARY KEY); INSERT INTO passing VALUES (1)"),
            40 => conn.exec("ALTER TABLE events DROP COLUMN extra"),
            55 => conn.exec("DROP TABLE passing; TRUNCATE events"),
            _ => {}
        }
        conn.exec(&format!("INSERT INTO events (body) VALUES ('{text}')"));
        if restarts < 4 && progress * 5.0 > f64::from(restarts + 1) {
            restarts += 1;
            if restarts % 2 == 0 {
                upstream.stop()
            } else {
                upstream.crash()
            }
            upstream.start();
            conn = upstream.connect();
        }
    });
}
