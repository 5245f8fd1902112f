//! Readers of large values share one bound on memory, and one that stalls holds nobody up for good.

use walrelay_integration::differential::Rig;
use walrelay_integration::{Conn, Pg, Usage, catch_up, wait_until};

const VALUE_BYTES: usize = 24 << 20;
const READERS: usize = 20;

fn rig() -> Rig {
    let rig = Rig::with(Pg::V18.cluster(), |relay| {
        relay.set("max_logical_output_memory", "40MB")
    });
    rig.upstream.exec("CREATE TABLE t (v text COMPRESSION lz4)");
    for slot in 0..=READERS {
        rig.reader("postgres").exec(&format!(
            "SELECT pg_create_logical_replication_slot('s{slot}', 'test_decoding')"
        ));
    }
    rig.upstream.exec(&format!(
        "INSERT INTO t VALUES (repeat('x', {VALUE_BYTES}))"
    ));
    catch_up(&rig.relay, &rig.upstream);
    rig
}

/// Readers in different time zones share no output.
fn start(rig: &Rig, slot: usize) -> Conn {
    let zone = format!("UTC+0:{slot:02}");
    let mut conn =
        (rig.reader("postgres")).connect_with(&[("replication", "database"), ("TimeZone", &zone)]);
    conn.start_stream(&format!("START_REPLICATION SLOT s{slot} LOGICAL 0/0"));
    conn
}

fn read_value(conn: &mut Conn) {
    assert!(conn.next_data().1.starts_with(b"BEGIN"));
    assert!(conn.next_data().1.len() > VALUE_BYTES);
}

#[track_caller]
fn assert_bounded(rig: &mut Rig) {
    wait_until("most readers wait", || {
        let metrics = rig.relay.metrics();
        metrics.sum("walrelay_output_large_waiting") >= (READERS / 2) as f64
            && metrics.sum("walrelay_output_large_bytes") >= VALUE_BYTES as f64
    });
    let peak = Usage::field(rig.relay.process().pid(), "status", "VmHWM:") * 1024.0;
    assert!(
        peak < (READERS * VALUE_BYTES * 2 / 3) as f64,
        "{peak} bytes"
    );
}

#[test]
fn stalled_streams_stay_within_the_bound_and_are_ended_for_one_that_reads() {
    let mut rig = rig();
    let mut stalled: Vec<_> = (0..READERS).map(|slot| start(&rig, slot)).collect();
    assert_bounded(&mut rig);
    stalled.truncate(3);
    read_value(&mut start(&rig, READERS));
    drop(stalled);
    wait_until("the memory is given back", || {
        let metrics = rig.relay.metrics();
        metrics.sum("walrelay_output_large_bytes") + metrics.sum("walrelay_output_large_waiting")
            == 0.0
    });

    // Two fill the streams' share, and neither leaves by itself.
    rig.reader("postgres").wait_value(
        "SELECT count(*) FROM pg_replication_slots WHERE active",
        "0",
    );
    let _stalled = [start(&rig, 0), start(&rig, 1)];
    wait_until("both hold their value", || {
        rig.relay.metrics().sum("walrelay_output_large_bytes") >= 2.0 * VALUE_BYTES as f64
    });
    read_value(&mut start(&rig, 2));
    assert!(rig.relay.log().contains("has stopped reading large output"));
}

#[test]
fn stalled_queries_stay_within_the_bound_and_hold_up_no_stream() {
    let mut rig = rig();
    let peek = |slot| {
        let mut conn = rig.reader("postgres").connect();
        conn.send_query(&format!(
            "SELECT data FROM pg_logical_slot_peek_changes('s{slot}', NULL, NULL)"
        ));
        conn
    };
    let stalled: Vec<_> = (0..READERS).map(peek).collect();
    assert_bounded(&mut rig);
    read_value(&mut start(&rig, READERS));
    std::thread::scope(|threads| {
        for mut conn in stalled {
            threads.spawn(move || assert_eq!(conn.reply().ok().rows.len(), 3));
        }
    });
}
