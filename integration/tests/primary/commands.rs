//! Replication commands get PostgreSQL's answers: columns, types, tags, SQLSTATEs and wording.

use super::*;

/// Runs `commands`, one a line, on one connection.
fn play(mut conn: Conn, commands: &str) -> Vec<String> {
    let run = |command: &str| format!("{command} => {}", observed(&conn.query(command)));
    commands.lines().map(str::trim).map(run).collect()
}

const ON_BOTH_KINDS: &str = r#"IDENTIFY_SYSTEM
    IDENTIFY_SYSTEM;
    SHOW data_directory_mode
    SHOW wal_segment_size
    SHOW WAL_LEVEL
    SHOW "wal_block_size"
    SHOW no_such_setting
    TIMELINE_HISTORY 1
    TIMELINE_HISTORY 2
    TIMELINE_HISTORY 0
    READ_REPLICATION_SLOT missing
    DROP_REPLICATION_SLOT missing
    DROP_REPLICATION_SLOT missing WAIT
    START_REPLICATION SLOT missing 0/0
    START_REPLICATION 0/1000000 TIMELINE 2
    START_REPLICATION 0/1000000 TIMELINE 0
    CREATE_REPLICATION_SLOT bare PHYSICAL
    CREATE_REPLICATION_SLOT bare PHYSICAL
    READ_REPLICATION_SLOT bare
    CREATE_REPLICATION_SLOT old PHYSICAL RESERVE_WAL
    READ_REPLICATION_SLOT "old"
    CREATE_REPLICATION_SLOT NEW PHYSICAL ( RESERVE_WAL )
    READ_REPLICATION_SLOT new
    CREATE_REPLICATION_SLOT off PHYSICAL (reserve_wal false)
    READ_REPLICATION_SLOT off
    CREATE_REPLICATION_SLOT twice PHYSICAL (reserve_wal, reserve_wal)
    CREATE_REPLICATION_SLOT odd PHYSICAL (colour 'red')
    CREATE_REPLICATION_SLOT "Upper" PHYSICAL
    CREATE_REPLICATION_SLOT "../escape" PHYSICAL
    CREATE_REPLICATION_SLOT a123456789b123456789c123456789d123456789e123456789f123456789g123456789 PHYSICAL
    DROP_REPLICATION_SLOT a123456789b123456789c123456789d123456789e123456789f123456789g12
    CREATE_REPLICATION_SLOT passing TEMPORARY PHYSICAL (RESERVE_WAL)
    READ_REPLICATION_SLOT passing
    DROP_REPLICATION_SLOT missing
    READ_REPLICATION_SLOT passing
    DROP_REPLICATION_SLOT bare
    DROP_REPLICATION_SLOT old WAIT
    DROP_REPLICATION_SLOT new
    DROP_REPLICATION_SLOT off
    IDENTIFY_SYSTEM; IDENTIFY_SYSTEM
    IDENTIFY_SYSTEM now
    CREATE_REPLICATION_SLOT s
    START_REPLICATION
    START_REPLICATION SLOT s LOGICAL 0/0 ("unclosed"#;

const ON_PHYSICAL: &str = "SELECT 1

    identify_system
    CREATE_REPLICATION_SLOT s LOGICAL test_decoding
    START_REPLICATION SLOT s LOGICAL 0/0";

const ON_LOGICAL: &str = r#"SELECT pg_catalog.set_config('search_path', '', false);

    CREATE_REPLICATION_SLOT a LOGICAL test_decoding NOEXPORT_SNAPSHOT
    CREATE_REPLICATION_SLOT "b" LOGICAL "pgoutput" ( SNAPSHOT 'nothing')
    CREATE_REPLICATION_SLOT c LOGICAL pgoutput ( TWO_PHASE, SNAPSHOT 'nothing')
    CREATE_REPLICATION_SLOT d LOGICAL pgoutput NOEXPORT_SNAPSHOT TWO_PHASE
    CREATE_REPLICATION_SLOT e LOGICAL pgoutput (SNAPSHOT 'use')
    CREATE_REPLICATION_SLOT e LOGICAL pgoutput (SNAPSHOT 'sometimes')
    CREATE_REPLICATION_SLOT e LOGICAL pgoutput (RESERVE_WAL)
    CREATE_REPLICATION_SLOT a LOGICAL test_decoding
    SELECT slot_name, plugin, slot_type, database, temporary, active, two_phase FROM pg_replication_slots ORDER BY 1
    READ_REPLICATION_SLOT a
    START_REPLICATION SLOT a PHYSICAL 0/0
    START_REPLICATION SLOT missing LOGICAL 0/0
    START_REPLICATION SLOT a LOGICAL 0/0 ("colour" 'red')
    CREATE_REPLICATION_SLOT p PHYSICAL RESERVE_WAL
    START_REPLICATION SLOT p LOGICAL 0/0
    BEGIN
    DROP_REPLICATION_SLOT missing
    IDENTIFY_SYSTEM
    ROLLBACK"#;

const FAILOVER: &str = r#"CREATE_REPLICATION_SLOT f LOGICAL pgoutput ( FAILOVER, SNAPSHOT 'nothing')
    SELECT failover FROM pg_replication_slots WHERE slot_name = 'f'
    ALTER_REPLICATION_SLOT "f" ( FAILOVER false );
    SELECT failover FROM pg_replication_slots WHERE slot_name = 'f'
    ALTER_REPLICATION_SLOT missing ( FAILOVER true )
    ALTER_REPLICATION_SLOT p ( FAILOVER true )
    ALTER_REPLICATION_SLOT f ( colour 'red' )
    CREATE_REPLICATION_SLOT t TEMPORARY LOGICAL pgoutput ( FAILOVER, SNAPSHOT 'nothing')"#;

#[test]
fn commands_are_answered_as_by_postgresql_of_the_same_version() {
    for pg in Pg::ALL {
        alike(pg, |server| {
            let mut seen = play(server.physical(), ON_BOTH_KINDS);
            seen.extend(play(server.logical(), ON_BOTH_KINDS));
            seen.extend(play(server.physical(), ON_PHYSICAL));
            seen.extend(play(server.logical(), ON_LOGICAL));
            if pg >= Pg::V17 {
                seen.extend(play(server.logical(), FAILOVER));
            }
            seen
        });
    }
}

#[test]
fn slots_that_belong_to_others_are_refused_as_by_postgresql() {
    alike(Pg::V18, |server| {
        server.exec("CREATE DATABASE other");
        let mut holder = server.logical();
        holder.exec("CREATE_REPLICATION_SLOT idle LOGICAL test_decoding (SNAPSHOT 'nothing')");
        holder.exec("CREATE_REPLICATION_SLOT busy LOGICAL test_decoding (SNAPSHOT 'nothing')");
        holder.exec("CREATE_REPLICATION_SLOT passing TEMPORARY PHYSICAL");
        holder.start_stream("START_REPLICATION SLOT busy LOGICAL 0/0");
        let error = server.logical().error("DROP_REPLICATION_SLOT busy");
        error.is("55006", &format!("is active for PID {}", holder.pid));
        let commands = "START_REPLICATION SLOT busy LOGICAL 0/0
            START_REPLICATION SLOT passing 0/0
            DROP_REPLICATION_SLOT passing";
        let mut seen = play(server.logical(), commands);
        seen.extend(play(
            server.db("other").logical(),
            "START_REPLICATION SLOT idle LOGICAL 0/0",
        ));
        seen.extend(play(server.physical(), "DROP_REPLICATION_SLOT idle"));
        seen
    });
}

#[test]
fn an_unknown_plugin_leaves_no_slot() {
    let server = primary().start();
    let error = server
        .logical()
        .error("CREATE_REPLICATION_SLOT s LOGICAL no_such_plugin");
    error.is("58P01", "no_such_plugin");
    assert_eq!(
        server.value("SELECT count(*) FROM pg_replication_slots"),
        "0"
    );
}

#[test]
fn the_extended_protocol_is_refused_on_replication_connections() {
    alike(Pg::V18, |server| {
        let refusal = |mut conn: Conn| {
            conn.send(b'P', b"\0SELECT 1\0\0\0");
            conn.send(b'S', b"");
            observed(&conn.reply())
        };
        vec![refusal(server.physical()), refusal(server.logical())]
    });
}
