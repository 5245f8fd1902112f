//! Works out the settings that shape a reader's output, and has them ready for an outage.

use std::time::{Duration, SystemTime};

use walrelay_values::{Encoding, OutputSettings};
use walrelay_wire::replication::PluginOption;
use walrelay_wire::{Oid, PgError, PgResult, Timestamp};

use super::Logical;
use crate::backend::Backend;
use crate::capture::catalog::Reader;
use crate::output::Framing;
use crate::settings::{SessionSettings, find_zone};

/// How long a connection that polls may miss a reload of the upstream's settings.
const POLLED_DEFAULTS_AGE: Duration = Duration::from_secs(5);

impl Logical {
    /// What the reader has set, over its database's and role's defaults.
    pub(super) async fn output_settings(
        &self,
        encoding: Encoding,
        framing: Framing,
        backend: &Backend,
        session: &SessionSettings,
    ) -> PgResult<OutputSettings> {
        let values = self.reader_values(framing, backend, session).await?;
        let database = backend.client.database.as_deref().unwrap_or_default();
        (self.apply(encoding, database, &backend.client.user, &values)).await
    }

    async fn reader_values(
        &self,
        framing: Framing,
        backend: &Backend,
        session: &SessionSettings,
    ) -> PgResult<Vec<(String, String)>> {
        let role = &backend.client.user;
        let database = backend.client.database.as_deref().unwrap_or_default();
        // PostgreSQL fixes most defaults at login, so a poller does not need them anew for each call.
        let connected = Timestamp::from(SystemTime::now()).0 - backend.started.0;
        let max_age = match framing {
            Framing::Rows => {
                Duration::from_micros(connected.max(0) as u64).min(POLLED_DEFAULTS_AGE)
            }
            Framing::Stream => Duration::ZERO,
        };
        let mut values = match &self.0.defaults {
            Some(defaults) => defaults.get(database, role, max_age).await?,
            None => vec![session.show("TimeZone")?],
        };
        for name in OutputSettings::NAMES {
            let own = session.explicit(name);
            values.extend(own.map(|value| (name.to_owned(), value.to_owned())));
        }
        Ok(values)
    }

    /// For a listing, which has the encoding and time zone that the session shows. Another reader
    /// gets its database's, unless it has set its own.
    pub(super) async fn listing_settings(
        &self,
        encoding: Encoding,
        backend: &Backend,
        session: &SessionSettings,
    ) -> PgResult<OutputSettings> {
        let mut values = self.reader_values(Framing::Rows, backend, session).await?;
        values.extend([session.show("client_encoding")?, session.show("TimeZone")?]);
        let database = backend.client.database.as_deref().unwrap_or_default();
        (self.apply(encoding, database, &backend.client.user, &values)).await
    }

    pub(super) async fn apply(
        &self,
        encoding: Encoding,
        database: &str,
        role: &str,
        values: &[(String, String)],
    ) -> PgResult<OutputSettings> {
        let version = self.0.log.layout().version;
        if let Some(learned) = &self.0.learned {
            let reader = Reader {
                version,
                database,
                encoding,
                role,
            };
            return Box::pin(learned.settings(reader, values)).await;
        }
        let mut settings = OutputSettings::new(version, encoding);
        for (name, value) in values {
            settings.set(name, value, role, find_zone)?;
        }
        Ok(settings)
    }

    /// Stores what a database's first reader needs in order to start while the upstream is down.
    pub(super) async fn prepare_for_outage(&self, database: Oid, name: &str) -> PgResult<()> {
        let (Some(defaults), Some(encoding)) = (&self.0.defaults, self.encoding(database)) else {
            return Ok(());
        };
        let mut wanted = defaults.ensure_stored(name).await?;
        wanted.retain(|(setting, _)| setting == "client_encoding" || setting == "lc_monetary");
        for value in wanted {
            // Only the readers that have this value depend on it, and they get the error again.
            drop(self.apply(encoding, name, "", &[value]).await);
        }
        Ok(())
    }

    /// Warnings about a database's tables, with their names in UTF-8.
    pub(super) async fn readable(
        &self,
        database: Oid,
        name: &str,
        all: Vec<PgError>,
    ) -> Vec<PgError> {
        let Some(encoding) = self.encoding(database).filter(|_| !all.is_empty()) else {
            return all;
        };
        match self.apply(encoding, name, "", &[]).await {
            Ok(settings) => all.into_iter().map(|one| settings.readable(one)).collect(),
            Err(_) => all,
        }
    }

    fn encoding(&self, database: Oid) -> Option<Encoding> {
        let view = self.0.decoder.view();
        Some(view.borrow().databases.get(&database)?.coverage.encoding)
    }

    /// The encoding of an upstream's database, if it has a slot here and that is not UTF8.
    pub fn encoding_of(&self, database: &str) -> Option<Encoding> {
        let view = self.0.decoder.view();
        let is_plain = |encoding: Encoding| encoding == Encoding::UTF8;
        // Most relays have no other, and their logins need not look at the slots.
        if (view.borrow().databases.values()).all(|known| is_plain(known.coverage.encoding)) {
            return None;
        }
        let slots = self.0.slots.list();
        let logical = slots.iter().filter_map(|slot| slot.state.logical());
        let mut own = logical.filter(|slot| slot.database_name == database);
        own.find_map(|slot| self.encoding(slot.database))
            .filter(|&known| !is_plain(known))
    }
}

/// A plugin's options in the database's encoding. A replication command has them in the client's,
/// and SQL has brought them to UTF8.
pub(super) fn convert_options(
    mut options: Vec<PluginOption>,
    framing: Framing,
    settings: &OutputSettings,
) -> PgResult<Vec<PluginOption>> {
    let from = match framing {
        Framing::Stream => settings.client_encoding(),
        Framing::Rows => Encoding::UTF8,
    };
    for (name, value) in &mut options {
        for text in value.iter_mut().chain([name]) {
            *text = settings.to_server(text, from)?;
        }
    }
    Ok(options)
}
