//! The settings that shape values' text, as the upstream would give them to a new session.
//!
//! They are asked for whenever a reader starts, and stored for when the upstream is down. The files
//! are only a cache: one that cannot be read or written stops no reader while the upstream answers.
//! Without either, a reader is refused, since guessed settings would change its values' text.

mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use walrelay_values::OutputSettings;
use walrelay_wire::{PgError, PgResult, SqlState};

use self::stored::DEFAULTS;
use crate::backend::ConnectionKind;
use crate::blocking::blocking;
use crate::pgclient::{Row, Upstream, field};
use crate::storage::disk::{Dir, DiskError, DiskResult};

const DIRECTORY: &str = "defaults";
/// How long a reader waits for the upstream when there is a stored answer.
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(5);

/// Setting the search path leaves its `reset_val` as it was. An SQL_ASCII database can have names
/// that are not UTF-8, which the upstream would refuse to send as such.
const SESSION: &str = "SET search_path = '';
    SELECT set_config('client_encoding',
        CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END,
        false)";

/// The server's values, then what `ALTER DATABASE` and `ALTER ROLE` put over them, weakest first.
/// Last come the schemas that each role's search path skips.
const QUERY: &str = "
    SELECT role, name, value FROM (
        SELECT 0 AS rank, '' AS role, name, reset_val AS value FROM pg_settings
        WHERE name <> 'client_encoding'
        UNION ALL
        SELECT 1 + (setdatabase <> 0)::int + 2 * (setrole <> 0)::int, coalesce(rolname, ''),
               split_part(item, '=', 1), substr(item, strpos(item, '=') + 1)
        FROM pg_db_role_setting LEFT JOIN pg_roles ON oid = setrole, unnest(setconfig) AS item
        WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        UNION ALL
        SELECT 5, rolname, 'unusable_schemas', string_agg(quote_ident(nspname), ',' ORDER BY nspname)
        FROM pg_roles r, pg_namespace n
        WHERE rolreplication AND nspname !~ '^pg_' AND NOT has_schema_privilege(r.oid, n.oid, 'USAGE')
        GROUP BY rolname
    ) AS settings WHERE name = ANY (NAMES) OR rank = 5 ORDER BY rank, role, name";

/// Changes whenever the answer to [`QUERY`] may have. Unlike that query, it needs no new login.
const FINGERPRINT: &str = "
    SELECT pg_conf_load_time(), (SELECT oid FROM pg_database WHERE datname = current_database()),
        ARRAY(SELECT s FROM pg_db_role_setting s),
        ARRAY(SELECT (rolname, ARRAY(SELECT nspname FROM pg_namespace n
                  WHERE NOT has_schema_privilege(r.oid, n.oid, 'USAGE')))
              FROM pg_roles r WHERE rolreplication),
        ARRAY(SELECT pg_get_userbyid(setrole) FROM pg_db_role_setting)";

#[derive(Clone, PartialEq)]
struct Setting {
    /// Empty for every role.
    role: String,
    name: String,
    value: String,
}

/// One database's settings.
struct Answer {
    settings: Vec<Setting>,
    /// When the query that gave or last confirmed them began.
    checked: Instant,
    /// The rows of [`FINGERPRINT`] from just before the upstream gave them.
    fingerprint: Option<Vec<Row>>,
}

type Values = BTreeSet<(String, String)>;
type SharedAnswer = Arc<tokio::sync::Mutex<Option<Answer>>>;

#[derive(Clone)]
pub struct Defaults {
    dir: Dir,
    upstream: Upstream,
    databases: Arc<parking_lot::Mutex<HashMap<String, SharedAnswer>>>,
}

fn file_name(database: &str) -> String {
    database.bytes().map(|byte| format!("{byte:02x}")).collect()
}

impl Defaults {
    /// Reads every database's stored settings in the data directory. Does blocking I/O.
    pub fn verify(dir: &Dir) -> DiskResult<()> {
        if !dir.has(DIRECTORY)? {
            return Ok(());
        }
        let dir = dir.sub(DIRECTORY);
        let mut names = dir
            .list()?
            .into_iter()
            .filter(|name| !name.ends_with(".tmp"));
        names.try_for_each(|name| dir.load(&name, DEFAULTS).map(drop))
    }

    /// The path of a database's stored settings in the data directory.
    pub fn path(database: &str) -> String {
        format!("{DIRECTORY}/{}", file_name(database))
    }

    /// `dir` is the data directory.
    pub fn new(dir: Dir, upstream: Upstream) -> Defaults {
        Defaults {
            dir,
            upstream,
            databases: Arc::default(),
        }
    }

    /// Names and values for [`OutputSettings::set`], as of `max_age` ago or later. Readers that
    /// start together share one query.
    pub async fn get(
        &self,
        database: &str,
        role: &str,
        max_age: Duration,
    ) -> PgResult<Vec<(String, String)>> {
        let asked = Instant::now();
        let shared = self.shared(database);
        let mut answer = shared.lock().await;
        let settings = match &mut *answer {
            Some(recent) if recent.checked + max_age >= asked => &recent.settings,
            stale => {
                let fresh = self.check(database, stale.as_ref()).await?;
                &stale.insert(fresh).settings
            }
        };
        let own = settings
            .iter()
            .filter(|setting| setting.role.is_empty() || setting.role == role);
        let strongest: BTreeMap<_, _> = own.map(|s| (s.name.clone(), s.value.clone())).collect();
        Ok(strongest.into_iter().collect())
    }

    /// Makes sure that a database's first reader can start while the upstream is down. Returns the
    /// names and values that any role has.
    pub async fn ensure_stored(&self, database: &str) -> PgResult<Values> {
        let shared = self.shared(database);
        let mut answer = shared.lock().await;
        if answer.is_none() {
            *answer = Some(self.check(database, None).await?);
        }
        Ok(distinct(
            answer.as_ref().map_or(&[], |answer| &answer.settings),
        ))
    }

    fn shared(&self, database: &str) -> SharedAnswer {
        let mut databases = self.databases.lock();
        databases.entry(database.into()).or_default().clone()
    }

    /// Confirms the `last` answer without a login, if pollers keep a connection open and nothing has
    /// changed. Otherwise gets a new one.
    async fn check(&self, database: &str, last: Option<&Answer>) -> PgResult<Answer> {
        let (checked, mut fingerprint) = (Instant::now(), None);
        if self.upstream.link().state.is_connected() {
            let asked = self.upstream.ask_if_kept(database, FINGERPRINT);
            let asked = tokio::time::timeout(UPSTREAM_TIMEOUT, asked).await;
            fingerprint = asked.ok().flatten();
        }
        let unchanged = fingerprint.is_some() && last.is_some_and(|l| l.fingerprint == fingerprint);
        let (settings, is_current) = match last.map(|last| last.settings.clone()) {
            Some(known) if unchanged => (known, true),
            known => self.refresh(database, known).await?,
        };
        Ok(Answer {
            settings,
            checked,
            fingerprint: fingerprint.filter(|_| is_current),
        })
    }

    /// The settings, and whether the upstream gave them just now. `known` is the last answer in this
    /// run, which is no older than the stored one.
    async fn refresh(
        &self,
        database: &str,
        known: Option<Vec<Setting>>,
    ) -> PgResult<(Vec<Setting>, bool)> {
        let (dir, name) = (self.dir.sub(DIRECTORY), file_name(database));
        let stored = blocking(move || {
            dir.load(&name, DEFAULTS)?
                .ok_or_else(|| DiskError::Missing {
                    path: dir.join(&name),
                    remedy: "try again when the upstream answers",
                })
        })
        .await;
        let (fresh, is_current) = match known.map_or_else(|| stored.clone(), Ok) {
            Ok(last) if !self.upstream.link().state.is_connected() => (last, false),
            Ok(last) => {
                match tokio::time::timeout(UPSTREAM_TIMEOUT, ask(&self.upstream, database)).await {
                    Ok(Ok(fresh)) => (fresh, true),
                    _ => (last, false),
                }
            }
            Err(unusable) => {
                let hint = format!("No stored copy can stand in, since {unusable}.");
                let asked = ask(&self.upstream, database).await;
                (asked.map_err(|error| error.with_hint(hint))?, true)
            }
        };
        if stored.as_ref().ok() != Some(&fresh) {
            if let Err(error @ DiskError::Damaged { .. }) = stored {
                tracing::warn!(%error, "replacing a copy of the upstream's settings");
            }
            self.store(database, fresh.clone()).await;
        }
        Ok((fresh, is_current))
    }

    async fn store(&self, database: &str, settings: Vec<Setting>) {
        let (dir, name) = (self.dir.clone(), file_name(database));
        blocking(move || {
            let cache = dir.ensure_sub(DIRECTORY);
            if let Err(error) = cache.and_then(|dir| dir.store(&name, DEFAULTS, &settings)) {
                tracing::warn!(%error, "could not store the upstream's settings for an outage");
                // A later run must not fall back on settings that are known to be out of date.
                drop(dir.sub(DIRECTORY).remove(&name));
            }
        })
        .await
    }

    /// The names and values that any role has now. Nothing is stored.
    pub async fn survey(upstream: &Upstream, database: &str) -> PgResult<Values> {
        Ok(distinct(&ask(upstream, database).await?))
    }
}

fn distinct(settings: &[Setting]) -> Values {
    let pairs = settings.iter().map(|s| (s.name.clone(), s.value.clone()));
    pairs.collect()
}

async fn ask(upstream: &Upstream, database: &str) -> PgResult<Vec<Setting>> {
    let names = format!("'{{{}}}'", OutputSettings::NAMES.join(","));
    let rows = async {
        let mut client = upstream
            .connect_unchanged(database, ConnectionKind::Sql)
            .await?;
        client.query(SESSION).await?;
        client.query(&QUERY.replace("NAMES", &names)).await
    };
    let rows = rows.await.map_err(|cause| {
        let message = format!("could not read the upstream's settings for database \"{database}\"");
        PgError::new(SqlState::CONNECTION_FAILURE, message).with_detail(cause.to_string())
    })?;
    let setting = |row| {
        Ok(Setting {
            role: field(row, 0)?,
            name: field(row, 1)?,
            value: field(row, 2)?,
        })
    };
    let mut settings: Vec<_> = rows.iter().map(setting).collect::<PgResult<_>>()?;
    if let Err(error) = uncover_server_values(upstream, &mut settings).await {
        tracing::warn!(%error, "the settings of the relay's role will apply to other roles too");
    }
    Ok(settings)
}

/// Where the relay's own role has a setting, its session took that for the server's value. A
/// physical connection gets no settings from its role, and so shows the real one.
async fn uncover_server_values(upstream: &Upstream, settings: &mut [Setting]) -> PgResult<()> {
    let own_role = &upstream.conninfo().user;
    let is_hidden = |name: &&str| {
        let mut own = settings.iter().filter(|setting| setting.role == *own_role);
        *name != "client_encoding" && own.any(|setting| setting.name == *name)
    };
    let hidden: Vec<_> = OutputSettings::NAMES
        .into_iter()
        .filter(is_hidden)
        .collect();
    if hidden.is_empty() {
        return Ok(());
    }
    let connect = upstream.connect_unchanged("", ConnectionKind::Physical);
    let mut client = connect.await?;
    for name in hidden {
        let value = field(&client.query_one(&format!("SHOW {name}")).await?, 0)?;
        // The server's values come first.
        if let Some(server) = settings.iter_mut().find(|setting| setting.name == name) {
            server.value = value;
        }
    }
    Ok(())
}
