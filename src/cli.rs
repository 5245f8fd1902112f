//! The command line. Each subcommand has a module; this one parses and reports failure.
//!
//! The exit status is 0 for success, 1 for failure and 2 for a wrong command line.

mod accept_loss;
mod adopt;
mod archive;
mod banner;
mod changes;
mod check;
mod connect;
mod logging;
mod password;
mod report;
mod restore;
mod serve;
mod slots;
mod status;
mod user;
mod verify;
mod wal_fetch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};

const DATA_DIR: &str = "walrelay-data";

/// PostgreSQL's WAL sender as a service of its own
#[derive(Parser)]
#[command(name = "walrelay", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a primary, or with --upstream a relay
    Serve(serve::Serve),
    /// Say whether a PostgreSQL database can be relayed, and what to change if not
    Check(check::Check),
    /// Show a running server's source, positions, senders and slots
    Status(status::ShowStatus),
    /// List, create, rewind, alter, drop and adopt a running server's slots
    Slots(slots::Slots),
    /// Print a database's recent changes with their commit times, without a slot
    Changes(changes::Changes),
    /// Add, list and remove the users in a users file
    #[command(subcommand)]
    User(user::Command),
    /// Check the files of a stopped server, or an archive
    Verify(verify::Verify),
    /// Make a data directory from an archive
    Restore(restore::Restore),
    /// Fetch a WAL file from an archive, as a standby's restore_command
    WalFetch(wal_fetch::WalFetch),
    /// Let a stopped server start again without the files that it has lost
    AcceptLoss(accept_loss::AcceptLoss),
    /// Print a script that completes walrelay's arguments in a shell
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
}

pub fn main() -> ExitCode {
    let matches = with_lenient_variables(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match cli.command {
        Command::Serve(serve) => {
            return serve.run(matches.subcommand().map_or(&matches, |it| it.1));
        }
        Command::Check(check) => connect::block_on(check.run()),
        Command::Status(status) => connect::block_on(status.run()),
        Command::Slots(slots) => connect::block_on(slots.run()),
        Command::Changes(changes) => connect::block_on(changes.run()),
        Command::User(command) => connect::block_on(user::run(command)),
        Command::Verify(verify) => verify.run(),
        Command::Restore(restore) => restore.run(),
        Command::WalFetch(fetch) => return fetch.run(),
        Command::AcceptLoss(accept) => accept.run(),
        Command::Completions { shell } => completions(shell),
    };
    result.map_or_else(|error| failure(&error), |()| ExitCode::SUCCESS)
}

/// A switch's variable takes `1`, `on` or `yes` as well as `true`.
///
/// One that is off or empty counts as not set, and so conflicts with no flag. Compose files and
/// unit files write an empty variable for "not set".
fn with_lenient_variables(command: clap::Command) -> clap::Command {
    let (context, switch) = (clap::Command::default(), BoolishValueParser::new());
    let lenient = |mut flag: clap::Arg| {
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        if let Some(value) = flag.get_env().and_then(std::env::var_os) {
            let is_off = is_switch && matches!(switch.parse_ref(&context, None, &value), Ok(false));
            if value.is_empty() || is_off {
                flag = flag.env(None);
            }
        }
        match is_switch {
            true => flag.value_parser(switch),
            false => flag,
        }
    };
    command
        .mut_args(lenient)
        .mut_subcommands(with_lenient_variables)
}

fn failure(error: &anyhow::Error) -> ExitCode {
    // A reader such as `head` that has seen enough is no failure.
    let kind = error.downcast_ref().map(io::Error::kind);
    if kind == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "walrelay: {error:#}");
    ExitCode::FAILURE
}

/// `text` with its control characters escaped, so that it cannot drive a terminal or start a line.
fn printable(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() {
            true => clean.extend(c.escape_default()),
            false => clean.push(c),
        }
    }
    clean
}

/// The variables that stand for flags, of all subcommands.
fn flag_variables() -> Vec<String> {
    let (mut variables, mut commands) = (Vec::new(), vec![Cli::command()]);
    while let Some(command) = commands.pop() {
        let names = command.get_arguments().filter_map(|flag| flag.get_env());
        variables.extend(names.map(|name| name.to_string_lossy().into_owned()));
        commands.extend(command.get_subcommands().cloned());
    }
    variables
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "walrelay", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_variables(command: &clap::Command) {
        for flag in command.get_arguments() {
            // `-c` has a variable for each setting.
            let Some(long) = flag.get_long() else {
                continue;
            };
            let named = format!("WALRELAY_{}", long.to_uppercase().replace('-', "_"));
            let variable = flag.get_env().and_then(|name| name.to_str());
            assert_eq!(variable, Some(&*named), "{}", command.get_name());
        }
        command.get_subcommands().for_each(check_variables);
    }

    #[test]
    fn every_flag_has_a_variable_of_its_name() {
        Cli::command().debug_assert();
        check_variables(&Cli::command());
    }
}
