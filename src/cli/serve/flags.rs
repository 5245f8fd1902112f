//! Gives `serve` the flags that the settings file holds.
//!
//! They rank as settings do: the file overrides the environment, and the command line the file.

use std::collections::BTreeSet;

use anyhow::ensure;
use clap::parser::ValueSource;
use clap::{ArgMatches, ValueEnum};
use walrelay_wire::{PgResult, PgVersion};

use super::{Auth, Serve, address};
use crate::pgclient::Conninfo;
use crate::settings::{Flag, read_flags};

impl Serve {
    /// Reads the settings file for its flags, and checks those that depend on each other.
    pub(super) fn take_flags(&mut self, given: &ArgMatches) -> anyhow::Result<()> {
        let flags = self.config.as_deref().map(read_flags).transpose()?;
        for flag in flags.iter().flatten() {
            match given.value_source(flag.name) {
                // A fault that is hidden today would stop some later start.
                Some(ValueSource::CommandLine) => self.clone().assign(flag)?,
                _ => self.assign(flag)?,
            }
        }
        self.from_file = flags.unwrap_or_default();
        ensure!(
            self.upstream.is_none() || self.pg_version.is_none(),
            "pg_version is for a primary, and cannot be used with an upstream"
        );
        ensure!(
            self.upstream.is_some() || self.peers.is_empty(),
            "--peer needs --upstream: only relays have twins"
        );
        Ok(())
    }

    /// At a reload: refuses a flag that the next start would, and warns of any other change. Values
    /// stay out of the log, since they can hold passwords.
    pub(super) fn review_flags(&self, now: &[Flag]) -> PgResult<()> {
        let lacks = |all: &[Flag], flag: &Flag| !all.iter().any(|other| other.is_like(flag));
        let new = now.iter().filter(|flag| lacks(&self.from_file, flag));
        let gone = self.from_file.iter().filter(|flag| lacks(now, flag));
        new.clone().try_for_each(|flag| self.clone().assign(flag))?;
        for name in BTreeSet::from_iter(new.chain(gone).map(|flag| flag.name)) {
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
