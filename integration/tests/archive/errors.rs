//! Wrong settings and damaged archives: each error names its cause, and none a key.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::*;

const WRONG: &str = "another-secret-that-must-not-show";

#[track_caller]
fn assert_says(text: &str, cause: &str) {
    assert!(text.contains(cause), "{text}");
    for key in [Bucket::KEY_ID, Bucket::SECRET, WRONG] {
        assert!(!text.contains(key), "{text}");
    }
}

/// A server goes on serving, and says `cause` in its log and its status.
#[track_caller]
fn assert_reports(builder: WalrelayBuilder, state: &str, cause: &str) {
    let server = builder.set("log_min_messages", "debug").start();
    wait_state(&server, state);
    write(&server, 1..=1);
    assert_says(&server.log(), cause);
    let views = server
        .rows("SELECT name, setting FROM pg_settings")
        .concat();
    assert_says(
        &(server.report() + &views + &server.http("/metrics").1),
        cause,
    );
}

#[test]
fn wrong_keys_and_a_missing_bucket_are_named() {
    let archive = BUCKET.archive("wrong");
    for variable in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        assert_reports(
            primary(&archive).env(variable, WRONG),
            "failing",
            "the store refuses the keys",
        );
        assert_says(
            &archive.command("verify").env(variable, WRONG).run().stdout,
            "refuses the keys",
        );
    }
    let absent = Archive {
        url: "s3://absent/p".to_owned(),
        ..archive.clone()
    };
    assert_reports(primary(&absent), "failing", "the bucket does not exist");
    let unused = primary(&archive).create();
    assert_says(
        &restore(&absent, &unused).fails(),
        "the bucket does not exist",
    );
    assert_says(
        &restore(&archive, &unused).fails(),
        "there is no archive at s3://bucket/wrong",
    );

    let start = |builder: WalrelayBuilder| builder.create().serve_command().fails();
    let url = format!("s3://id:{WRONG}@bucket/p");
    assert_says(
        &start(primary(&archive).set("archive_url", &url)),
        "neither keys nor options",
    );
    assert_says(
        &Archive {
            url,
            ..archive.clone()
        }
        .command("restore")
        .fails(),
        "neither keys nor options",
    );
    assert_says(
        &start(primary(&archive).env("AWS_ALLOW_HTTP", "")),
        "AWS_ALLOW_HTTP=true",
    );
}

#[test]
fn https_needs_a_certificate_that_is_trusted() {
    let (archive, trusted) = (BUCKET.archive("tls"), BUCKET.certificate());
    let endpoint = format!("https://127.0.0.1:{}", BUCKET.tls_port);
    let secure = (primary(&archive).env("AWS_ENDPOINT_URL", &endpoint)).env("AWS_ALLOW_HTTP", "");
    assert_reports(secure.clone(), "failing", "certificate");
    let none = (secure.clone().env("SSL_CERT_FILE", "/dev/null")).env("SSL_CERT_DIR", "");
    assert_says(&none.create().serve_command().fails(), "certificates");
    let server = secure.env("SSL_CERT_FILE", trusted.to_str().unwrap());
    server.start().wait_archived();
    archive.command("verify").ok();
}

#[test]
fn a_prefix_is_refused_to_another_cluster_and_to_an_old_copy() {
    let archive = BUCKET.archive("taken");
    let mut owner = primary(&archive).start();
    owner.wait_archived();
    owner.stop();
    let manifest = BUCKET.get("taken/manifest");
    assert_reports(primary(&archive), "refused", "belongs to another cluster");
    assert_eq!(BUCKET.get("taken/manifest"), manifest);

    let mut copy = primary(&archive).create();
    let mut command = std::process::Command::new("cp");
    command
        .arg("-a")
        .args([owner.data_dir(), copy.data_dir()])
        .ok();
    owner.start();
    owner.wait_archived();
    copy.start();
    wait_state(&copy, "refused");
    write(&owner, 1..=1);
    owner.wait_archived();

    owner.stop();
    BUCKET.put("taken/manifest", &manifest);
    owner.start();
    wait_state(&owner, "refused");
    assert_says(
        &owner.report(),
        "is older than what this server has archived",
    );
}

#[test]
fn a_damaged_or_missing_object_is_named_and_stops_only_who_needs_it() {
    let archive = BUCKET.archive("damaged");
    let mut server = primary(&archive).start();
    server.exec(CREATE);
    write(&server, 1..=40);
    wait_away(&server, 8.0);
    server.restart();
    server.wait_archived();
    let keys = BUCKET.keys("damaged");
    let first = |end: &str| {
        (keys.iter().filter(|key| key.ends_with(end))).min_by_key(|key| key.rsplit('-').next())
    };
    let (changes, segment) = (
        first(".log").unwrap(),
        first("wal-000000010000000000000002").unwrap(),
    );
    let good = BUCKET.get(changes);
    let mut bad = good.clone();
    bad[good.len() / 2] ^= 1;
    BUCKET.put(changes, &bad);
    BUCKET.delete(segment);

    let [damaged, missing] =
        [(changes, "is damaged"), (segment, "is missing")].map(|(key, fault)| {
            format!(
                "object \"{}\" {fault}",
                key.strip_prefix("damaged/").unwrap()
            )
        });
    server.error(PEEK).is("58030", &damaged);
    let verified = archive.command("verify").run();
    assert!(!verified.status.success());
    assert_says(&verified.stdout, &damaged);
    assert_says(&verified.stdout, &missing);
    let (mut fetch, path) = (
        archive.command("wal-fetch"),
        server.scratch().join("fetched"),
    );
    let fetched = fetch
        .args(["--abort-on-error", "000000010000000000000002"])
        .arg(&path)
        .run();
    assert_eq!((fetched.status.code(), path.exists()), (Some(255), false));
    assert_says(&fetched.stderr, &missing);
    BUCKET.put(changes, &good);
    assert_delivers(&server, 40);

    // A restore that fails can be run again, and nothing starts from it meanwhile.
    lose_disk(&mut server);
    let slots: Vec<_> = (BUCKET.keys("damaged").into_iter())
        .filter(|key| key.ends_with("-slots"))
        .collect();
    let kept: Vec<_> = slots.iter().map(|key| BUCKET.get(key)).collect();
    slots.iter().for_each(|key| BUCKET.delete(key));
    assert_says(&restore(&archive, &server).fails(), "-slots\" is missing");
    assert_says(&server.serve_command().fails(), "did not finish");
    (slots.iter().zip(&kept)).for_each(|(key, bytes)| BUCKET.put(key, bytes));
    restore(&archive, &server).ok();

    let manifest = BUCKET.get("damaged/manifest");
    BUCKET.put("damaged/manifest", &manifest[..manifest.len() - 5]);
    assert_says(
        &archive.command("verify").run().stdout,
        "object \"manifest\" is damaged",
    );
    server.start();
    wait_state(&server, "failing");
    assert_delivers(&server, 40);
}

/// A stand-in for an instance's metadata service, on loopback. Returns its URL, and the requests
/// that it has had.
fn metadata_service() -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let requests = Arc::<Mutex<Vec<String>>>::default();
    let seen = requests.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = lines
                .take_while(|line| !line.is_empty())
                .collect::<String>();
            let keys = serde_json::json!({
                "AccessKeyId": Bucket::KEY_ID,
                "SecretAccessKey": Bucket::SECRET,
                "Token": "",
                "Expiration": "2100-01-01T00:00:00Z",
            });
            let body = if head.contains("credentials/role") {
                keys.to_string()
            } else {
                "role".to_owned()
            };
            seen.lock().unwrap().push(head);
            let length = body.len();
            let _ = write!(
                client,
                "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
            );
        }
    });
    (url, requests)
}

#[test]
fn the_metadata_service_is_asked_only_if_the_setting_is_on() {
    let (url, requests) = metadata_service();
    let without_keys = primary(&BUCKET.archive("instance")).env("AWS_METADATA_ENDPOINT", &url);
    let without_keys = without_keys
        .env("AWS_ACCESS_KEY_ID", "")
        .env("AWS_SECRET_ACCESS_KEY", "");
    let refusal = without_keys.clone().create().serve_command().fails();
    assert_says(&refusal, "there are no keys for s3://bucket/instance");
    assert!(requests.lock().unwrap().is_empty());

    without_keys
        .set("archive_instance_credentials", "on")
        .start()
        .wait_archived();
    assert!(!requests.lock().unwrap().is_empty());
}
