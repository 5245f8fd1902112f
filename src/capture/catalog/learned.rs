//! What the relay learns from its upstream in order to print as that does: how it converts between
//! encodings, and how its locales write `money`.
//!
//! Each answer is stored, so that a reader can start while the upstream is down. The files are only
//! a cache: one that is missing or damaged is learned again.

mod ask;
mod stored;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::OnceCell;
use walrelay_values::{CharMap, Encoding, MoneyFormat, OutputSettings};
use walrelay_wire::{PgError, PgResult, PgVersion, SqlState};

use self::ask::Maps;
use self::stored::{CONVERSION, MONEY};
use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::pgclient::{Client, Upstream};
use crate::settings::find_zone;
use crate::storage::disk::{Dir, DiskResult, Format};

const DIRECTORY: &str = "learned";
const MONEY_FILE: &str = "money";
/// How long a reader waits for the maps that it may well do without.
const MAPS_TIMEOUT: Duration = Duration::from_secs(30);
const MONEY_TIMEOUT: Duration = Duration::from_secs(5);
/// A locale can change with the upstream's C library, so it is asked about again at this age.
const MONEY_AGE: Duration = Duration::from_secs(60);
/// Readers choose the names, so only so many of the newest are kept.
const MAX_LOCALES: usize = 100;

/// How one locale prints [`MoneyFormat::SAMPLE`] and its negative, in a database of one encoding.
#[derive(Clone)]
struct Locale {
    name: String,
    encoding: Encoding,
    samples: [Vec<u8>; 2],
    /// When the upstream was last asked, in this run.
    asked: Option<Instant>,
}

/// Whose settings are wanted.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub version: PgVersion,
    pub database: &'a str,
    pub encoding: Encoding,
    pub role: &'a str,
}

type Pair = (Encoding, Encoding);

pub struct Learned {
    /// `None` if nothing is to be stored.
    dir: Option<Dir>,
    upstream: Upstream,
    maps: parking_lot::Mutex<HashMap<Pair, Arc<OnceCell<Maps>>>>,
    /// `None` until the file has been read.
    locales: tokio::sync::Mutex<Option<Vec<Locale>>>,
}

impl Learned {
    /// `dir` is the data directory.
    pub fn new(dir: Option<Dir>, upstream: Upstream) -> Learned {
        Learned {
            dir,
            upstream,
            maps: Default::default(),
            locales: Default::default(),
        }
    }

    /// Reads all that is stored in the data directory. Does blocking I/O.
    pub fn verify(dir: &Dir) -> DiskResult<()> {
        if !dir.has(DIRECTORY)? {
            return Ok(());
        }
        let dir = dir.sub(DIRECTORY);
        dir.list()?.iter().try_for_each(|name| match name.as_str() {
            _ if name.ends_with(".tmp") => Ok(()),
            MONEY_FILE => dir.load(name, MONEY).map(drop),
            _ => dir.load(name, CONVERSION).map(drop),
        })
    }

    /// Applies `values` in order, for [`OutputSettings::set`], and learns what they call for.
    pub async fn settings(
        &self,
        reader: Reader<'_>,
        values: &[(String, String)],
    ) -> PgResult<OutputSettings> {
        let (database, server) = (reader.database, reader.encoding);
        let last = |wanted: &str| values.iter().rfind(|(name, _)| name == wanted);
        let mut settings = OutputSettings::new(reader.version, server);
        let client = last("client_encoding").map(|(_, name)| Encoding::from_name(name));
        let client = client.transpose()?.unwrap_or(server);
        settings.add_maps(self.maps(database, (server, client)).await?);
        if client != Encoding::UTF8 {
            settings.add_maps(self.maps_for_names(database, server).await);
        }
        for (name, value) in values {
            settings.set(name, value, reader.role, find_zone)?;
        }
        if let Some((_, locale)) = last("lc_monetary")
            && MoneyFormat::built_in(locale).is_none()
        {
            settings.set_money(self.money(reader, locale).await?);
        }
        Ok(settings)
    }

    /// What conversion between a database's encoding and another takes. It may be nothing.
    pub async fn maps(
        &self,
        database: &str,
        (server, client): Pair,
    ) -> PgResult<Vec<Arc<CharMap>>> {
        self.find_maps(database, (server, client), true).await
    }

    /// The maps to and from UTF8 if they can be had. Only names beyond ASCII need them.
    async fn maps_for_names(&self, database: &str, server: Encoding) -> Vec<Arc<CharMap>> {
        let may_ask = self.may_answer();
        let found = self.find_maps(database, (server, Encoding::UTF8), may_ask);
        let found = tokio::time::timeout(MAPS_TIMEOUT, found).await;
        found.ok().and_then(Result::ok).unwrap_or_default()
    }

    async fn find_maps(
        &self,
        database: &str,
        (server, client): Pair,
        may_ask: bool,
    ) -> PgResult<Vec<Arc<CharMap>>> {
        if !server.needs_maps(client)? {
            return Ok(Vec::new());
        }
        let mut order = [server, client];
        order.sort_by_key(|encoding| (*encoding == Encoding::UTF8, encoding.name()));
        let (pair, name) = (Pair::from(order), order.map(Encoding::name).join("-"));
        let cell = self.maps.lock().entry(pair).or_default().clone();
        let maps = cell.get_or_try_init(|| async {
            let stored = self.load(&name, CONVERSION).await;
            if let Some(maps) = stored.filter(|maps| maps[0].encodings() == pair) {
                return Ok(maps);
            }
            let learned = match may_ask {
                true => async { ask::maps(&mut self.connect(database).await?, pair).await }.await,
                false => Err(PgError::new(SqlState::CONNECTION_FAILURE, "it is away")),
            };
            let maps = learned.map_err(|mut error| {
                error.message = format!(
                    "could not learn how the upstream converts {server} to {client}: {}",
                    error.message
                );
                error
            })?;
            tracing::info!(%server, %client, "learned a conversion from the upstream");
            self.store(&name, CONVERSION, maps.clone()).await;
            Ok::<_, PgError>(maps)
        });
        Ok(maps.await?.to_vec())
    }

    /// `None` if the upstream is away and never told. Only a reader that meets `money` then fails.
    async fn money(&self, reader: Reader<'_>, name: &str) -> PgResult<Option<MoneyFormat>> {
        let mut locales = self.locales.lock().await;
        if locales.is_none() {
            *locales = self.load(MONEY_FILE, MONEY).await;
        }
        let locales = locales.get_or_insert_default();
        let is_it = |known: &Locale| known.name == name && known.encoding == reader.encoding;
        let is_recent = |known: &Locale| known.asked.is_some_and(|at| at.elapsed() < MONEY_AGE);
        if self.may_answer() && !locales.iter().any(|l| is_it(l) && is_recent(l)) {
            let asked = async { ask::money(&mut self.connect(reader.database).await?, name).await };
            match tokio::time::timeout(MONEY_TIMEOUT, asked).await {
                Ok(Ok(samples)) if !locales.iter().any(|l| is_it(l) && l.samples == samples) => {
                    locales.retain(|known| !is_it(known));
                    locales.truncate(MAX_LOCALES - 1);
                    let locale = Locale {
                        name: name.into(),
                        encoding: reader.encoding,
                        samples,
                        asked: None,
                    };
                    locales.insert(0, locale);
                    self.store(MONEY_FILE, MONEY, locales.clone()).await;
                }
                // PostgreSQL refuses a locale that it lacks to its own readers too.
                Ok(Err(error)) if error.code == SqlState::INVALID_PARAMETER_VALUE => {
                    return Err(error);
                }
                Ok(Err(error)) => {
                    tracing::warn!(%error, locale = ?name, "could not learn money's format")
                }
                Ok(Ok(_)) | Err(_) => {}
            }
            let known = locales.iter_mut().filter(|known| is_it(known));
            known.for_each(|known| known.asked = Some(Instant::now()));
        }
        let known = locales.iter().find(|known| is_it(known));
        Ok(known.and_then(|known| MoneyFormat::from_samples(&known.samples[0], &known.samples[1])))
    }

    /// Whether a question is worth a reader's wait. Without stored answers it always is.
    fn may_answer(&self) -> bool {
        self.dir.is_none() || self.upstream.link().state.is_connected()
    }

    async fn connect(&self, database: &str) -> PgResult<Client> {
        self.upstream.connect(database, ConnectionKind::Sql).await
    }

    async fn load<T: Send + 'static>(&self, name: &str, format: Format<T>) -> Option<T> {
        let (dir, name) = (self.dir.as_ref()?.sub(DIRECTORY), name.to_owned());
        let loaded = blocking(move || dir.load(&name, format)).await;
        let warn =
            |error: &_| tracing::warn!(%error, "ignoring what was learned from the upstream");
        loaded.inspect_err(warn).ok()?
    }

    async fn store<T: Send + 'static>(&self, name: &str, format: Format<T>, value: T) {
        let (Some(dir), name) = (self.dir.clone(), name.to_owned()) else {
            return;
        };
        let stored = blocking(move || dir.ensure_sub(DIRECTORY)?.store(&name, format, &value));
        if let Err(error) = stored.await {
            tracing::warn!(%error, "could not store what was learned from the upstream");
        }
    }
}
