//! Gives `serve` the flags that the settings file holds.
//!
//! They rank as settings do: the file overrides the environment, and the command line the file.

use std::collections::BTreeSet;

use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches, ValueEnum};
use walrelay_wire::{PgResult, PgVersion};

use super::{Auth, Serve, address};
use crate::pgclient::Conninfo;
use crate::settings::{Flag, fault, read_flags};

impl Serve {
    /// Reads the settings file for its flags.
    pub(super) fn take_flags(&mut self, given: &ArgMatches) -> anyhow::Result<()> {
        let flags = self.config.as_deref().map(read_flags).transpose()?;
        *self = Serve::with_file(given, flags.unwrap_or_default())?;
        Ok(())
    }

    /// The flags of a start with these arguments and this file.
    fn with_file(given: &ArgMatches, from_file: Vec<Flag>) -> PgResult<Serve> {
        let mut serve = Serve::from_arg_matches(given).expect("they were parsed before");
        for flag in &from_file {
            match given.value_source(flag.name) {
                // A fault that is hidden today would stop some later start.
                Some(ValueSource::CommandLine) => serve.clone().assign(flag)?,
                _ => serve.assign(flag)?,
            }
        }
        if serve.upstream.is_some() && serve.pg_version.is_some() {
            return Err(fault(
                "pg_version is for a primary, and cannot be used with an upstream",
            ));
        }
        if serve.upstream.is_none() && !serve.peers.is_empty() {
            return Err(fault("--peer needs --upstream: only relays have twins"));
        }
        (serve.given, serve.from_file) = (given.clone(), from_file);
        Ok(serve)
    }

    /// At a reload: refuses flags that the next start would, and warns of any other change. Values
    /// stay out of the log, since they can hold passwords.
    pub(super) fn review_flags(&self, now: &[Flag]) -> PgResult<()> {
        let lacks = |all: &[Flag], flag: &Flag| !all.iter().any(|other| other.is_like(flag));
        let new = now.iter().filter(|flag| lacks(&self.from_file, flag));
        let gone = self.from_file.iter().filter(|flag| lacks(now, flag));
        let changed = BTreeSet::from_iter(new.chain(gone).map(|flag| flag.name));
        if changed.is_empty() {
            return Ok(());
        }
        let next = Serve::with_file(&self.given, now.to_vec())?;
        if next.data_dir == self.data_dir && next.upstream.is_some() != self.upstream.is_some() {
            return Err(fault(
                "\"upstream\" cannot be added or removed: a data directory stays a primary's or a relay's",
            ));
        }
        for name in changed {
            tracing::warn!(name, "this setting changes only at the next start");
        }
        Ok(())
    }

    fn assign(&mut self, flag: &Flag) -> PgResult<()> {
        self.parse(flag).map_err(|cause| flag.fault(&cause))
    }

    fn parse(&mut self, flag: &Flag) -> Result<(), String> {
        let conninfo = |text: &str| match Conninfo::parse(text) {
            Ok(_) => Ok(text.to_owned()),
            Err(error) => Err(error.to_string()),
        };
        let value = flag.values.first().map(|text| text.trim());
        let required = || value.ok_or("it cannot be empty");
        match flag.name {
            "peer" => {
                let peers = flag.values.iter().map(|text| conninfo(text));
                self.peers = peers.collect::<Result<_, _>>()?;
            }
            "data_dir" => self.data_dir = required()?.into(),
            "listen" => self.listen = address(required()?)?,
            "metrics_listen" => self.metrics_listen = address(required()?)?,
            "upstream" => self.upstream = value.map(conninfo).transpose()?,
            "pg_version" => {
                let version = value.map(str::parse::<PgVersion>).transpose();
                self.pg_version = version.map_err(|error| error.to_string())?;
            }
            "auth" => {
                let auth = value.map(|text| Auth::from_str(text, true)).transpose();
                self.auth =
                    auth.map_err(|_| "the only method is \"trust\"; for others, see hba_file")?;
            }
            other => unreachable!("{other} is not a flag"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command};

    use super::*;
    use crate::settings::FLAGS;

    #[test]
    fn the_file_can_hold_every_flag_but_its_own_name() {
        let command = Serve::augment_args(Command::new("serve"));
        let long = command
            .get_arguments()
            .filter(|flag| flag.get_long().is_some());
        let names = long.map(|flag| flag.get_id().as_str());
        let names = BTreeSet::from_iter(names.filter(|name| *name != "config"));
        assert_eq!(names, BTreeSet::from(FLAGS));
    }
}
