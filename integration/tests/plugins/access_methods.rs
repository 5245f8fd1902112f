//! Tables with another access method than `heap`.

use std::process::Command;

use walrelay_integration::differential::Rig;
use walrelay_integration::{Pg, Run, scratch_dir};

use crate::{reading, shape};

#[test]
fn heap_records_are_decoded_and_an_extensions_own_stop_only_the_slots_that_read_the_table() {
    let scratch = scratch_dir();
    let library = scratch.path().join("own_records.so");
    let headers = Pg::V17.command("pg_config").arg("--includedir-server").ok();
    Command::new("cc")
        .args([
            "-shared",
            "-fPIC",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-isystem",
            headers.trim(),
            "-o",
        ])
        .arg(&library)
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/plugins/own_records.c"
        ))
        .ok();
    let library = library.to_str().unwrap();
    let rig = Rig::with(
        Pg::V17.cluster().set("shared_preload_libraries", library),
        |relay| relay,
    );
    rig.upstream.exec(&format!(
        "CREATE FUNCTION own_record(regclass, bool) RETURNS void LANGUAGE c AS '{library}';
         CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
         CREATE TABLE special (id int) USING other; CREATE TABLE plain (id int);
         CREATE PUBLICATION special FOR TABLE special; CREATE PUBLICATION plain FOR TABLE plain"
    ));
    let create = "SELECT pg_create_logical_replication_slot('warned', 'pgoutput')";
    let notices = rig.reader("postgres").connect().query(create).ok().notices;
    assert!(
        notices[0]
            .message
            .contains("\"public.special\" has another access method")
    );

    for names_page in [true, false] {
        let pair = rig.pair("pgoutput");
        rig.upstream.exec("INSERT INTO special VALUES (1)");
        let own = format!("SELECT own_record('special', {names_page})");
        rig.upstream.exec(&format!("BEGIN; {own}; ROLLBACK"));
        assert_eq!(shape(&pair.compare(&reading("special"))), "BRIC");

        rig.upstream
            .exec(&format!("{own}; INSERT INTO plain VALUES (1)"));
        assert_eq!(shape(&pair.compare(&reading("plain"))), "BRIC");
        let stopped = pair.read_relay(&reading("special"));
        assert_eq!(shape(&stopped), "BRIC");
        let error = stopped.error.unwrap();
        assert_eq!(
            error.message,
            "cannot decode a change to table \"public.special\""
        );
    }
}
