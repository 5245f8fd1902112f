//! Reads a new password from a terminal or a pipe. A terminal is left as it was found, also after
//! Ctrl-C.

use std::io::{self, BufRead, IsTerminal, Stdin, Write};

use anyhow::{Result, bail, ensure};
use rustix::process::{Signal, getpid, kill_process};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};

use super::printable;
use crate::pgclient::Password;

pub fn read(user: &str) -> Result<Password> {
    let stdin = io::stdin();
    if !stdin.is_terminal() {
        let mut line = Vec::new();
        stdin.lock().read_until(b'\n', &mut line)?;
        return from_line(line);
    }
    let prompt = format!("Password for {}", printable(user));
    let password = from_line(ask(&stdin, &prompt)?)?;
    let again = from_line(ask(&stdin, "Again")?);
    ensure!(
        again.is_ok_and(|again| again == password),
        "the passwords differ"
    );
    Ok(password)
}

fn from_line(mut line: Vec<u8>) -> Result<Password> {
    while line.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
    match line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&line) {
        [] => bail!("the password is empty: type one, or pipe it to standard input"),
        bytes if bytes.contains(&0) => bail!("the password holds a NUL byte: is it in UTF-16?"),
        bytes => Ok(Password(bytes.to_vec())),
    }
}

/// Reads a line that the terminal does not show.
fn ask(terminal: &Stdin, prompt: &str) -> Result<Vec<u8>> {
    let normal = tcgetattr(terminal)?;
    // As a signal, Ctrl-C would end the process with echo off. So it ends the line instead.
    let interrupt = normal.special_codes[SpecialCodeIndex::VINTR];
    let mut hidden = normal.clone();
    hidden.special_codes[SpecialCodeIndex::VEOL] = interrupt;
    hidden
        .local_modes
        .remove(LocalModes::ECHO | LocalModes::ISIG);
    hidden.local_modes.insert(LocalModes::ICANON);
    tcsetattr(terminal, OptionalActions::Now, &hidden)?;
    let _ = write!(io::stderr(), "{prompt}: ");
    // A terminal hands over one line at a time.
    let mut input = terminal.lock();
    let line = input.fill_buf().map(<[u8]>::to_vec);
    tcsetattr(terminal, OptionalActions::Now, &normal)?;
    let _ = writeln!(io::stderr());
    let line = line?;
    input.consume(line.len());
    if line.last() == Some(&interrupt) {
        kill_process(getpid(), Signal::INT)?;
        bail!("interrupted");
    }
    Ok(line)
}
