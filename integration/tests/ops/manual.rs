//! The manual's commands work as written.

use std::process::Command;

use crate::*;

/// The lines of a page's `sh` blocks, one list for each block.
fn shell_blocks(page: &str) -> Vec<Vec<String>> {
    let text = read(page);
    let blocks = text.split("```sh\n").skip(1);
    let lines = |block: &str| {
        let lines = block.lines().take_while(|line| !line.starts_with("```"));
        lines.map(String::from).collect()
    };
    blocks.map(lines).collect()
}

/// `line` in a shell that knows only walrelay, PostgreSQL 15's programs and the system's.
fn typed(line: &str, dir: &Path) -> Command {
    let walrelay = PathBuf::from(Walrelay::command().get_program());
    let own = [walrelay.parent().unwrap().to_owned(), Pg::V15.bin()];
    let system = std::env::var_os("PATH").unwrap();
    let path = std::env::join_paths(own.into_iter().chain(std::env::split_paths(&system)));
    let mut shell = Command::new("bash");
    shell
        .env_clear()
        .env("PATH", path.unwrap())
        .env("HOME", dir);
    shell.current_dir(dir).args(["-c", line]);
    shell
}

fn pages() -> Vec<String> {
    let entries = std::fs::read_dir(project("docs")).unwrap();
    let names = entries.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    names.filter(|name| name.ends_with(".md")).collect()
}

#[test]
fn the_readme_example_runs_and_is_what_the_server_suggests() {
    let blocks = shell_blocks("README.md");
    assert!(
        blocks
            .concat()
            .contains(&"cargo run --release -- serve".to_owned())
    );
    let example = blocks
        .iter()
        .find(|block| block[0].starts_with("pg_recvlogical"));

    let (dir, port, metrics_port) = (scratch_dir(), free_port(), free_port());
    let mut server = Walrelay::command()
        .arg("serve")
        .current_dir(dir.path())
        .env("WALRELAY_LISTEN", format!("127.0.0.1:{port}"))
        .env(
            "WALRELAY_METRICS_LISTEN",
            format!("127.0.0.1:{metrics_port}"),
        )
        .start();
    server.wait_for_output("curl");
    let shell = |line: &str| {
        let line = line.replace("-p 7432", &format!("-p {port}"));
        let line = line.replace(":9432", &format!(":{metrics_port}"));
        assert!(server.stdout().contains(&line), "the banner lacks {line}");
        typed(&line, dir.path()).start()
    };
    let [changes, wal, commit, scrape] = &example.expect("the example")[..] else {
        panic!("the example has changed: {example:?}");
    };
    let (mut changes, _wal) = (shell(changes), shell(wal));
    let streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
    Endpoint::new(port).wait_value(streaming, "2");
    shell(commit).wait().ok();
    changes.wait_for_output("prefix: orders, sz: 5 content:hello");
    let segment = dir.path().join("wal/000000010000000000000001.partial");
    wait_until("the message was archived", || {
        let bytes = std::fs::read(&segment).unwrap_or_default();
        bytes.windows(5).take(8192).any(|bytes| bytes == b"hello")
    });
    assert!(
        shell(scrape)
            .wait()
            .ok()
            .contains("\nwalrelay_commits_total 1\n")
    );
    server.stop(Signal::INT).ok();
}

#[test]
fn the_readme_leads_from_a_running_database_to_changes_and_a_standby() {
    let own_line = "host all postgres 127.0.0.1/32 trust\n";
    let cluster = Pg::V15.cluster().set("wal_level", "replica");
    let mut database = cluster.file("pg_hba.conf", own_line).start();
    let (dir, port, database_port) = (scratch_dir(), free_port(), database.port);
    let shell = |line: &str| {
        let line = (line.replace("-h db", "-h 127.0.0.1"))
            .replace("host=db", "host=127.0.0.1")
            .replace("-p 7432", &format!("-p {port}"));
        let mut shell = typed(&line, dir.path());
        shell
            .env("PGPORT", database_port.to_string())
            .env("PGUSER", "postgres")
            .env("WALRELAY_LISTEN", format!("127.0.0.1:{port}"))
            .env("WALRELAY_METRICS_LISTEN", "127.0.0.1:0");
        shell
    };
    let lines = shell_blocks("README.md").concat();
    let [_install, level, role, serve, consume, write, backup, ..] = &lines[..] else {
        panic!("the example has changed: {lines:?}");
    };
    let readme = read("README.md");
    let shown = |start| readme.lines().find(|line| line.starts_with(start)).unwrap();
    shell(level).ok();
    shell(role).ok();
    database.write_file("pg_hba.conf", own_line.to_owned() + shown("host "));
    database.restart();
    let mut relay = shell(serve).start();
    relay.wait_for_output("curl");
    let mut changes = shell(consume).start();
    let console = Endpoint::new(port).login("relay", Some("secret"));
    console.wait_value("SELECT state FROM pg_stat_replication", "streaming");
    shell(write).ok();
    changes.wait_for_output(shown("table "));
    drop(changes);
    console.wait_value("SELECT active FROM pg_replication_slots", "f");
    console.exec("SELECT pg_drop_replication_slot('demo')");
    shell(backup).ok();

    let mut standby = Pg::V15.cluster().create(|data| {
        Command::new("cp")
            .arg("-a")
            .arg(dir.path().join("standby"))
            .arg(data)
            .ok();
        let owner = format!("--reference={}", data.parent().unwrap().display());
        Command::new("chown").args(["-R", &owner]).arg(data).ok();
    });
    standby.start();
    database.exec("CREATE TABLE later ()");
    standby.wait_value("SELECT to_regclass('later')", "later");
    let sender = standby.value("SELECT sender_port FROM pg_stat_wal_receiver");
    assert_eq!(sender, port.to_string());

    let banner = relay.stdout();
    // The clients would ask for the password.
    let client = |line: &str| shell(line).env("PGPASSWORD", "secret").start();
    let suggested = |program| banner.lines().find(|line| line.contains(program)).unwrap();
    assert!(client(suggested("psql")).wait().ok().contains("streaming"));
    let mut changes = client(suggested("pg_recvlogical"));
    changes.wait_until("a change arrived", |changes| {
        database.exec(COMMIT);
        changes.stdout().contains("content:hello")
    });
    relay.stop(Signal::INT).ok();
}

#[test]
fn every_walrelay_command_in_the_manual_parses() {
    let mut checked = 0;
    for page in pages().iter().map(String::as_str).chain(["README.md"]) {
        let text = shell_blocks(page).concat().join("\n").replace("\\\n", " ");
        for arguments in text
            .lines()
            .filter_map(|line| line.strip_prefix("walrelay "))
        {
            // Arguments are checked in order, and --help then keeps the command from running.
            let arguments = arguments.split(['#', '|', '>', '<', '&']).next().unwrap();
            let output = Walrelay::shell(&format!("\"$0\" {arguments} --help")).run();
            assert!(
                output.status.success(),
                "{page}: walrelay {arguments}: {}",
                output.stderr
            );
            checked += 1;
        }
    }
    assert!(checked >= 10);
}

#[test]
fn the_readme_lists_every_page_and_no_link_is_dead() {
    let readme = read("README.md");
    for page in pages() {
        assert!(
            readme.contains(&format!("]({page})")),
            "the README does not list {page}"
        );
    }
    for page in pages().iter().map(String::as_str).chain(["README.md"]) {
        let text = read(page);
        for link in text.split("](").skip(1) {
            let target = link.split([')', '#']).next().unwrap();
            let path = project(page).with_file_name(target);
            let fine = target.is_empty() || target.contains("://") || path.exists();
            assert!(fine, "{page} links to {target}");
        }
    }
}
