//! `money` in real locales, which the test compiles from the C library's sources.

use std::fs;
use std::process::Command;

use walrelay_integration::differential::Rig;
use walrelay_integration::{Event, Pg, Run, catch_up};

use crate::{BINARY, TEXT};

/// Signs before, behind and as brackets; no, two and three decimals; and marks of several bytes.
const LOCALES: [&str; 9] = [
    "de_DE", "de_CH", "fr_FR", "en_HK", "nl_NL", "is_IS", "ar_KW", "en_IN", "cmn_TW",
];

#[test]
fn money_prints_in_any_locale_and_after_a_restart_without_the_upstream() {
    let mut upstream = Pg::V15.start();
    let directory = upstream.data_dir().with_file_name("locales");
    fs::create_dir(&directory).unwrap();
    for locale in LOCALES {
        let source = directory.join("source");
        fs::write(
            &source,
            format!("LC_MONETARY\ncopy \"{locale}\"\nEND LC_MONETARY\n"),
        )
        .unwrap();
        // It complains of the categories that are left out, and fills them in.
        let mut compile = Command::new("localedef");
        compile.args(["--quiet", "--force", "--charmap=UTF-8", "--inputfile"]);
        compile
            .arg(source)
            .arg(directory.join(format!("{locale}.UTF-8")));
        compile.start().wait();
    }
    upstream.environment.push(("LOCPATH", directory));
    upstream.restart();
    let mut rig = Rig::over(upstream, |relay| relay);
    rig.upstream
        .exec("CREATE DATABASE w TEMPLATE template0 ENCODING 'WIN1252' LOCALE 'C'");
    rig.upstream
        .exec("ALTER DATABASE w SET lc_monetary = 'de_DE.UTF-8'");
    let [pair, western] = ["postgres", "w"].map(|database| {
        let upstream = rig.upstream.db(database);
        upstream.exec("CREATE TABLE t (one money, many money[]); CREATE PUBLICATION everything FOR ALL TABLES");
        let pair = rig.pair_in(database, "pgoutput", false);
        upstream.exec(
            "SET lc_monetary = 'C'; INSERT INTO t SELECT v, ARRAY[v] FROM unnest(
                 '{0,0.01,-0.01,9.99,-1234.5,1000000,92233720368547758.07,-92233720368547758.08}'::money[]) v",
        );
        pair
    });
    pair.compare(TEXT).shows(&["-$1,234.50"]);
    for locale in LOCALES {
        let reader = [("lc_monetary", &*format!("{locale}.UTF-8"))];
        assert!(
            !pair
                .compare_with(TEXT, &reader)
                .text()
                .contains("-$1,234.50")
        );
        pair.compare_with(BINARY, &reader);
    }
    let start = |slot: &str| format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 ({TEXT})");
    let mut lost = pair.relay.logical();
    lost.exec("SET lc_monetary = 'nowhere'");
    lost.error(&start(&pair.slot)).is("22023", "lc_monetary");

    // Nobody has read the second database yet.
    catch_up(&rig.relay, &rig.upstream);
    rig.upstream.stop();
    rig.relay.restart();
    let mut reader =
        (western.relay).connect_with(&[("replication", "database"), ("client_encoding", "UTF8")]);
    reader.start_stream(&start(&western.slot));
    loop {
        match reader.event() {
            Event::Data { bytes, .. }
                if String::from_utf8_lossy(&bytes).contains("-1.234,50 €") =>
            {
                break;
            }
            Event::Data { bytes, .. } => assert_ne!(bytes[0], b'C'),
            other => assert!(matches!(other, Event::Keepalive { .. }), "{other:?}"),
        }
    }
    drop(reader);
    rig.upstream.start();
    western.compare(TEXT);
}
