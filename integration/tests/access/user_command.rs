//! `walrelay user`, from a script and on a terminal.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use walrelay_integration::*;

use crate::{Users, as_user, user_command};

#[test]
fn the_user_command_edits_a_private_file() {
    let users = Users::with(&[
        &["ann", "--physical"],
        &["b o", "--database", "x y", "--write"],
    ]);
    let run = |password, args: &[&str]| user_command(&users.path, password, args);
    let mode = fs::metadata(&users.path).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    for (password, args, expected) in [
        ("p", &["add", "ann", "--admin"][..], "already exists"),
        ("", &["add", "cy", "--admin"], "password is empty"),
        ("p", &["add", "cy"], "give the user a right"),
        ("p", &["add", "cy\nroot", "--admin"], "control characters"),
        ("", &["remove", "cy"], "does not exist"),
    ] {
        let said = run(password, args).fails();
        assert!(said.contains(expected), "{said}");
    }
    assert_eq!(files_under(users.path.parent().unwrap()), [&*users.path]);
    run("p", &["add", "ann", "--replace"])
        .envs([("WALRELAY_ADMIN", "1"), ("WALRELAY_WRITE", "no")])
        .ok();
    assert_eq!(
        run("", &["list"]).ok(),
        "ann  admin\nb o  write database=\"x y\"\n"
    );
}

#[test]
fn editors_take_turns_also_in_a_running_servers_data_directory() {
    let server = Walrelay::primary().start();
    let file = server.data_dir().join("users");
    let add = |name| user_command(&file, "p", &["add", name, "--write"]).start();
    for mut editor in ["a", "b", "c", "d", "e", "f"].map(add) {
        editor.wait().ok();
    }
    assert_eq!(user_command(&file, "", &["list"]).ok().lines().count(), 6);
}

/// Runs `walrelay user add NAME` on a terminal, and types each of `answers` at its prompt. Returns
/// what the terminal showed, up to the exit status.
fn add_on_a_terminal(users: &Users, name: &str, answers: &[&str]) -> String {
    let dir = scratch_dir();
    Command::new("mkfifo").arg("keys").current_dir(&dir).ok();
    let keys = File::options()
        .read(true)
        .write(true)
        .open(dir.path().join("keys"));
    let mut keys = keys.unwrap();
    let session = format!(
        r#"trap : INT; "$BINARY" user add {name} --all-databases; echo "status $?"; stty -a"#
    );
    // A test run that a script put in the background has inherited that Ctrl-C is ignored.
    let script = r#"BINARY=$0 exec env --default-signal=INT script -qec "$1" /dev/null <keys"#;
    let mut terminal = Walrelay::shell(script);
    terminal
        .env("SHELL", "/bin/sh")
        .env("WALRELAY_USERS_FILE", &users.path);
    let mut terminal = terminal.arg(session).current_dir(&dir).start();
    for (prompt, answer) in ["Password for", "Again"].iter().zip(answers) {
        terminal.wait_for_output(prompt);
        keys.write_all(answer.as_bytes()).unwrap();
    }
    let screen = terminal.wait().ok().replace('\r', "");
    let (shown, modes) = screen.split_once("\nspeed").expect(&screen);
    let modes: Vec<_> = modes.split_whitespace().collect();
    assert!(
        modes.contains(&"echo") && modes.contains(&"isig"),
        "{screen}"
    );
    shown.to_owned()
}

#[test]
fn the_prompt_hides_the_password_and_restores_the_terminal() {
    let users = Users::with(&[]);
    let shown = add_on_a_terminal(&users, "ann", &["pw-annx\x7f\r", "pw-ann\r"]);
    assert!(
        shown.starts_with("Password for ann: \nAgain: \nUser \"ann\""),
        "{shown}"
    );
    for (name, answers, ending) in [
        ("ann", &[][..], "its password and rights\nstatus 1"),
        ("bob", &["one\r", "two\r"], "the passwords differ\nstatus 1"),
        ("bob", &["\r"], "pipe it to standard input\nstatus 1"),
        ("bob", &["half\x03"], "Password for bob: \nstatus 130"),
    ] {
        let shown = add_on_a_terminal(&users, name, answers);
        assert!(shown.ends_with(ending), "{shown}");
    }
    let server = users.guard(Walrelay::primary()).start();
    as_user(&server, "ann").exec("SELECT 1");
}
