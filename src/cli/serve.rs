//! `walrelay serve`: gathers the settings, starts logging and the runtime, and runs the server.

mod flags;

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use clap::{ArgMatches, Args, ValueEnum};
use rustix::process::{Resource, getrlimit, setrlimit};
use walrelay_wire::PgVersion;

use super::{banner, logging};
use crate::pgclient::Conninfo;
use crate::server::{self, ServeOptions};
use crate::settings::{
    Flag, LogFormat, SETTINGS, Setting, SettingSources, Settings, SharedSettings,
};
use crate::storage::disk::Dir;

#[derive(Args, Clone)]
pub struct Serve {
    /// Where the log and the slots are kept; created if missing
    #[arg(short = 'D', long, env = "WALRELAY_DATA_DIR", value_name = "DIR", default_value = super::DATA_DIR)]
    data_dir: PathBuf,

    /// The address for PostgreSQL clients
    #[arg(long, env = "WALRELAY_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7432", value_parser = address)]
    listen: SocketAddr,

    /// The address for /metrics, /healthz and /readyz
    #[arg(long, env = "WALRELAY_METRICS_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:9432", value_parser = address)]
    metrics_listen: SocketAddr,

    /// Relay this PostgreSQL server, given as a connection string or URI
    #[arg(
        long,
        env = "WALRELAY_UPSTREAM",
        value_name = "CONNINFO",
        hide_env_values = true
    )]
    upstream: Option<String>,

    /// Mirror slots with this relay of the same upstream; repeat it for more twins
    #[arg(
        id = "peer",
        long = "peer",
        env = "WALRELAY_PEER",
        value_name = "CONNINFO",
        value_delimiter = '\n',
        hide_env_values = true
    )]
    peers: Vec<String>,

    /// The PostgreSQL version, 15 to 18, whose WAL a new primary writes [default: 15]
    #[arg(
        long,
        env = "WALRELAY_PG_VERSION",
        value_name = "MAJOR",
        conflicts_with = "upstream"
    )]
    pg_version: Option<PgVersion>,

    /// Let clients in without a password, when there is no users file
    #[arg(long, env = "WALRELAY_AUTH", value_name = "METHOD", ignore_case = true)]
    auth: Option<Auth>,

    /// A TOML file of settings and of these flags, read again on SIGHUP
    #[arg(long, env = "WALRELAY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// A setting; each also has a variable, such as WALRELAY_WAL_KEEP_SIZE
    #[arg(short = 'c', value_name = "NAME=VALUE", value_parser = assignment)]
    settings: Vec<(String, String)>,

    /// The command line and the variables, without the file.
    #[arg(skip)]
    given: ArgMatches,

    /// The flags in the settings file, as of the start.
    #[arg(skip)]
    from_file: Vec<Flag>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Auth {
    Trust,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let addresses = text.trim().to_socket_addrs().map_err(|error| {
        format!("{error}; write a host and a port, such as 127.0.0.1:7432 or [::1]:7432")
    })?;
    let first = addresses.min_by_key(SocketAddr::is_ipv6);
    first.ok_or_else(|| "the host has no address".into())
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    let name = name.trim().replace('-', "_");
    // Clap repeats a value that it refuses, so one that may hold keys is left for the loading.
    if !name.eq_ignore_ascii_case("archive_url") {
        let checked = Settings::default().set(&name, value);
        checked.map_err(|error| error.to_string())?;
    }
    Ok((name, value.to_owned()))
}

fn variable(setting: &Setting) -> String {
    format!("WALRELAY_{}", setting.name.to_ascii_uppercase())
}

impl Serve {
    pub fn run(mut self, given: &ArgMatches) -> ExitCode {
        let settings = match self.take_flags(given).and_then(|()| self.load_settings()) {
            Ok(settings) => settings,
            Err(error) => return super::failure(&error),
        };
        let format = settings.get().log_format;
        match (self.serve(settings), format) {
            (Ok(()), _) => ExitCode::SUCCESS,
            (Err(error), LogFormat::Text) => super::failure(&error),
            (Err(error), LogFormat::Json) => {
                tracing::error!("{error:#}");
                ExitCode::FAILURE
            }
        }
    }

    fn load_settings(&self) -> anyhow::Result<SharedSettings> {
        let mut base = Settings::default();
        for setting in SETTINGS {
            if let Some(value) =
                std::env::var_os(variable(setting)).filter(|value| !value.is_empty())
            {
                let set = base.set(setting.name, &value.to_string_lossy());
                set.with_context(|| variable(setting))?;
            }
        }
        let started = self.clone();
        Ok(SharedSettings::load(SettingSources {
            base,
            file: self.config.clone(),
            review_flags: Some(Arc::new(move |flags| started.review_flags(flags))),
            store: Some(Arc::new(Dir::os(&self.data_dir))),
            command_line: self.settings.clone(),
        })?)
    }

    fn serve(self, settings: SharedSettings) -> anyhow::Result<()> {
        let follow_log_level = logging::start(&settings);
        warn_of_mistyped_variables();
        raise_open_file_limit();
        let initial = settings.get();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        if let Some(threads) = initial.worker_threads {
            runtime.worker_threads(threads);
        }
        let runtime = runtime.enable_all().thread_name("walrelay").build();
        let runtime = runtime.context("could not start the runtime")?;
        runtime.spawn(follow_log_level);

        // Without a users file, a relay serves the role of its own upstream connection.
        let upstream = self
            .upstream
            .as_deref()
            .filter(|_| initial.users_file.is_none());
        let role = upstream.and_then(|text| Some(Conninfo::parse(text).ok()?.user));
        let options = ServeOptions {
            data_dir: self.data_dir,
            listen: self.listen,
            metrics_listen: self.metrics_listen,
            upstream: self.upstream,
            peers: self.peers,
            pg_version: self.pg_version,
            trust: self.auth == Some(Auth::Trust),
            settings,
        };
        runtime.block_on(server::serve(options, |ready| {
            let text = match initial.log_format {
                LogFormat::Text => banner::text(&ready, role.as_deref()),
                LogFormat::Json => banner::json(&ready),
            };
            // The server is of use even if nobody reads its output.
            let _ = io::stdout().write_all(text.as_bytes());
        }))
    }
}

/// Other programs share the environment, so an unknown variable is no error.
fn warn_of_mistyped_variables() {
    let mut known: Vec<_> = SETTINGS.iter().map(variable).collect();
    known.extend(super::flag_variables());
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        let Some(given) = name.strip_prefix("WALRELAY_") else {
            continue;
        };
        let suffixes = known.iter().filter_map(|k| k.strip_prefix("WALRELAY_"));
        match crate::settings::nearest(given, suffixes) {
            Some(meant) if meant != given => {
                tracing::warn!("{name} means nothing to walrelay. Did you mean WALRELAY_{meant}?");
            }
            _ => {}
        }
    }
}

/// The usual soft limit of 1,024 is less than `max_wal_senders`.
fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!(%error, "could not raise the limit on open files");
    }
}
