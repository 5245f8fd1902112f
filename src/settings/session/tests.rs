use super::*;

fn connect(
    shared: &SharedSettings,
    relay: bool,
    parameters: &[(&str, &str)],
) -> PgResult<SessionSettings> {
    let owned = |pairs: &[(&str, &str)]| -> Vec<(String, String)> {
        pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect()
    };
    let upstream = [
        ("server_version", "17.10 (Debian)"),
        ("DateStyle", "SQL, DMY"),
    ];
    let facts = ServerFacts {
        version: PgVersion::V17,
        segment_size: 1 << 20,
        user: "ann".into(),
        is_superuser: true,
        relay,
        reported: owned(if relay { &upstream } else { &[] }),
    };
    SessionSettings::new(shared.clone(), facts, &owned(parameters))
}

fn primary() -> SessionSettings {
    connect(&SharedSettings::default(), false, &[]).unwrap()
}

fn value(session: &SessionSettings, name: &str) -> String {
    session.show(name).unwrap().1
}

#[test]
fn start_up_parameters_and_options_apply() {
    let options = r" -c datestyle=German -cwal_sender_timeout=0 --application-name=a\ b";
    let parameters = [("user", "ann"), ("timezone", "CET"), ("options", options)];
    let session = connect(&SharedSettings::default(), false, &parameters).unwrap();
    let date_style = ("DateStyle".to_owned(), "German, DMY".to_owned());
    assert_eq!(session.show("DATESTYLE").unwrap(), date_style);
    assert_eq!(session.wal_sender_timeout(), None);
    assert_eq!(session.application_name(), "a b");
    assert_eq!(session.explicit("TimeZone"), Some("CET"));
    assert_eq!(session.explicit("IntervalStyle"), None);
    assert_eq!(value(&session, "wal_segment_size"), "1MB");
    assert_eq!(value(&session, "server_version_num"), "170000");
}

#[test]
fn a_relay_takes_defaults_from_its_upstream_and_lets_unknown_names_through() {
    let parameters = [("DateStyle", "ISO"), ("work_mem", "1MB")];
    let session = connect(&SharedSettings::default(), true, &parameters).unwrap();
    assert_eq!(value(&session, "datestyle"), "ISO, DMY");
    assert_eq!(value(&session, "server_version_num"), "170010");
    assert_eq!(value(&session, "work_mem"), "1MB");
    let refusal = connect(&SharedSettings::default(), false, &parameters).err();
    assert!(refusal.unwrap().is_fatal());
}

#[test]
fn set_follows_transactions_and_savepoints() {
    let mut session = primary();
    session.set("synchronous_commit", "local", false).unwrap();
    let savepoint = session.savepoint();
    session.set("synchronous_commit", "off", false).unwrap();
    session.rollback_to(&savepoint);
    assert_eq!(session.synchronous_commit(), SynchronousCommit::Local);
    session.reset("synchronous_commit", true).unwrap();
    assert_eq!(session.synchronous_commit(), SynchronousCommit::On);
    session.commit();
    assert_eq!(session.synchronous_commit(), SynchronousCommit::Local);
    session.reset_all();
    assert_eq!(session.synchronous_commit(), SynchronousCommit::On);
    session.rollback();
    assert_eq!(value(&session, "synchronous_commit"), "local");
}

#[test]
fn a_savepoint_copies_no_values_and_no_name_is_unbounded() {
    let mut session = primary();
    session.set("app.long", "text", false).unwrap();
    let before = session.explicit("app.long").unwrap().as_ptr();
    let _savepoint = session.savepoint();
    session.set("app.other", "text", false).unwrap();
    assert_eq!(session.explicit("app.long").unwrap().as_ptr(), before);
    assert!(session.reset(&"a.".repeat(MAX_TEXT_BYTES), true).is_err());
}

#[test]
fn a_reload_reaches_what_the_client_did_not_set() {
    let shared = SharedSettings::default();
    let session = connect(&shared, false, &[("wal_sender_timeout", "2s")]).unwrap();
    shared.change("synchronous_commit", "off");
    shared.change("wal_sender_timeout", "9s");
    assert_eq!(session.synchronous_commit(), SynchronousCommit::Off);
    assert_eq!(session.wal_sender_timeout(), Some(Duration::from_secs(2)));
}

#[test]
fn only_changes_are_reported() {
    let mut session = primary();
    assert_eq!(session.take_reports().len(), REPORTED.len() + 1);
    session.set("bytea_output", "escape", false).unwrap();
    session.set("application_name", "é\n", false).unwrap();
    let name = ("application_name", r"\xc3\xa9\x0a".to_owned());
    assert_eq!(session.take_reports(), [name]);
    assert_eq!(session.take_reports(), []);
}

#[test]
fn refusals_have_postgresql_codes() {
    for (name, text, code) in [
        ("server_version", "1", "55P02"),
        ("max_wal_size", "1GB", "55P02"),
        ("nonsense", "1", "42704"),
        ("DateStyle", "ISO, SQL", "22023"),
        ("extra_float_digits", "4", "22023"),
        ("statement_timeout", "1s", "0A000"),
    ] {
        let error = primary().set(name, text, false).unwrap_err();
        assert_eq!(error.code.as_str(), code, "{name}");
    }
}

#[test]
fn every_setting_that_shapes_output_can_be_set() {
    for name in walrelay_values::OutputSettings::NAMES {
        assert!(SessionSettings::is_per_connection(name), "{name}");
    }
}
