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
    let path = format!(
        "{}:{}",
        Pg::V15.bin().display(),
        std::env::var("PATH").unwrap()
    );
    let shell = |line: &str| {
        let line = line.replace("-p 7432", &format!("-p {port}"));
        let line = line.replace(":9432", &format!(":{metrics_port}"));
        assert!(server.stdout().contains(&line), "the banner lacks {line}");
        let mut shell = Command::new("bash");
        shell.env_clear().env("PATH", &path).current_dir(dir.path());
        shell.args(["-c", &line]).start()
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
            let mut shell = Command::new("bash");
            shell.args(["-c", &format!("\"$0\" {arguments} --help")]);
            let output = shell.arg(Walrelay::command().get_program()).run();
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
