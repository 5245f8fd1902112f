//! One connection's settings: its start-up parameters and `SET`s, over the server's.
//!
//! `SET` is transactional. The values are copied on write, so a transaction that sets nothing
//! costs a pointer comparison, and a savepoint is a reference to the values of its moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use walrelay_wire::{PgError, PgResult, PgVersion, Severity, SqlState};

use super::client::{self, PARAMETERS, REPORTED, REPORTED_SINCE, Rule};
use super::kinds::{Kind, SegmentBytes, Time};
use super::units::{MAX, MS, Unit};
use super::{SETTINGS, Scope, Setting, Settings, SharedSettings, SynchronousCommit, unrecognized};

/// Bounds on what one connection can make the server remember.
const MAX_PARAMETERS: usize = 1000;
const MAX_TEXT_BYTES: usize = 64 << 10;
/// The memory of one parameter apart from its name and value, including the map's overhead.
const ENTRY_BYTES: usize = 100;

/// What a connection is told about the server and itself.
#[derive(Clone, Debug)]
pub struct ServerFacts {
    pub version: PgVersion,
    pub segment_size: u64,
    pub user: String,
    pub is_superuser: bool,
    /// A relay accepts parameters that it does not know, since its upstream may.
    pub relay: bool,
    /// Values that replace the built-in defaults: in a relay, what the upstream reported.
    pub reported: Vec<(String, String)>,
}

/// A row of `pg_settings`.
pub struct Shown {
    pub name: &'static str,
    /// The value as a bare number of `unit`, where there is one.
    pub setting: String,
    pub unit: Option<&'static str>,
    pub vartype: &'static str,
    pub context: &'static str,
    pub description: &'static str,
}

/// What the client set, by lower-case name. Each savepoint can hold a copy, so the texts are shared.
#[derive(Clone, Default)]
struct Values {
    session: BTreeMap<Arc<str>, Arc<str>>,
    /// Until the transaction ends. `None` hides the session's value.
    local: BTreeMap<Arc<str>, Option<Arc<str>>>,
}

/// The values to return to at `ROLLBACK TO`.
#[derive(Clone)]
pub struct Savepoint(Arc<Values>);

impl Savepoint {
    /// An upper bound on the memory that this savepoint holds and `outer` does not share.
    pub fn bytes_beyond(&self, outer: &Savepoint) -> usize {
        if Arc::ptr_eq(&self.0, &outer.0) {
            return 0;
        }
        let Values { session, local } = &*self.0;
        let session = session.iter().map(|(name, text)| name.len() + text.len());
        let local =
            (local.iter()).map(|(name, text)| name.len() + text.as_deref().map_or(0, str::len));
        session.chain(local).map(|bytes| ENTRY_BYTES + bytes).sum()
    }
}

pub struct SessionSettings {
    shared: SharedSettings,
    /// The server's settings of `generation`, with the client's values applied.
    effective: Arc<Settings>,
    generation: u64,
    facts: BTreeMap<&'static str, String>,
    relay: bool,
    /// What `RESET` returns to.
    startup: BTreeMap<String, String>,
    committed: Arc<Values>,
    current: Arc<Values>,
    announced: BTreeMap<&'static str, String>,
    unannounced: bool,
}

impl SessionSettings {
    /// `parameters` are all those of the start-up packet. An error is fatal.
    pub fn new(
        shared: SharedSettings,
        facts: ServerFacts,
        parameters: &[(String, String)],
    ) -> PgResult<SessionSettings> {
        let values = Arc::<Values>::default();
        let mut session = SessionSettings {
            generation: shared.generation(),
            effective: shared.get(),
            shared,
            relay: facts.relay,
            facts: facts.into_values(),
            startup: BTreeMap::new(),
            committed: values.clone(),
            current: values,
            announced: BTreeMap::new(),
            unannounced: true,
        };
        let fatal = |error: PgError| error.with_severity(Severity::Fatal);
        for (name, text) in startup_settings(parameters).map_err(fatal)? {
            let value = session.normalize(&name, &text).map_err(fatal)?;
            session.startup.insert(name.to_ascii_lowercase(), value);
        }
        session.changed();
        Ok(session)
    }

    #[inline]
    pub fn synchronous_commit(&self) -> SynchronousCommit {
        self.read(|settings| settings.synchronous_commit)
    }

    pub fn wal_sender_timeout(&self) -> Option<Duration> {
        self.read(|settings| settings.wal_sender_timeout)
    }

    /// The `statement_timeout` that the client has set. The upstream's default is not known here.
    pub fn statement_timeout(&self) -> Option<Duration> {
        let limit = Time(MS, 0, MAX).parse(self.explicit("statement_timeout")?);
        limit.ok().filter(|limit| !limit.is_zero())
    }

    /// Whether `client_min_messages` lets a notice or warning through.
    pub fn wants(&self, severity: Severity) -> bool {
        match self.explicit("client_min_messages") {
            Some("error") => false,
            Some("warning") => severity >= Severity::Warning,
            _ => true,
        }
    }

    pub fn application_name(&self) -> &str {
        self.explicit("application_name").unwrap_or_default()
    }

    #[inline]
    fn read<T>(&self, field: impl Fn(&Settings) -> T) -> T {
        if self.generation == self.shared.generation() {
            field(&self.effective)
        } else {
            field(&self.overlay())
        }
    }

    /// The value that the client itself gave, at start-up or with `SET`, as `SHOW` prints it.
    pub fn explicit(&self, name: &str) -> Option<&str> {
        let key = name.to_ascii_lowercase();
        let set = match self.current.local.get(&*key) {
            Some(local) => local.as_deref(),
            None => self.current.session.get(&*key).map(|value| &**value),
        };
        set.or(self.startup.get(&key).map(String::as_str))
    }

    /// What the client gave at start-up, `options` included, for a connection to the upstream.
    pub fn startup_parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        self.startup.iter().map(|(k, v)| (k.as_str(), v.as_str()))
    }

    /// What the client has `SET` beyond the current transaction.
    pub fn session_parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        let set = self.current.session.iter();
        set.map(|(k, v)| (&**k, &**v))
    }

    /// A parameter's canonical name and its value.
    pub fn show(&self, name: &str) -> PgResult<(String, String)> {
        if let Some(parameter) = client::find(name) {
            return Ok((parameter.name.into(), self.value(parameter).into()));
        }
        if let Some(setting) = Setting::find(name) {
            return Ok((setting.name.into(), self.server_value(setting)));
        }
        let value = self.explicit(name).ok_or_else(|| unknown(name))?;
        Ok((name.to_ascii_lowercase(), value.into()))
    }

    /// Every parameter, by name.
    pub fn show_all(&self) -> Vec<Shown> {
        let server = SETTINGS.iter().map(|setting| {
            let (value, unit) = (self.server_value(setting), (setting.unit)());
            Shown {
                name: setting.name,
                setting: unit.and_then(|u| u.bare(&value)).unwrap_or(value),
                unit: unit.map(Unit::name),
                vartype: (setting.vartype)(),
                context: match setting.scope {
                    Scope::Start => "postmaster",
                    Scope::Reload => "sighup",
                    Scope::Session => "user",
                },
                description: setting.description(),
            }
        });
        let client = PARAMETERS.iter().map(|parameter| Shown {
            name: parameter.name,
            setting: self.value(parameter).into(),
            unit: None,
            vartype: "string",
            context: match parameter.rule {
                Rule::Fixed => "internal",
                _ => "user",
            },
            description: "",
        });
        let mut all: Vec<_> = server.chain(client).collect();
        all.sort_by_key(|shown| shown.name.to_ascii_lowercase());
        all
    }

    fn value(&self, parameter: &client::Parameter) -> &str {
        let fact = self.facts.get(parameter.name).map(String::as_str);
        let value = self.explicit(parameter.name).or(fact);
        value.unwrap_or(parameter.default)
    }

    fn server_value(&self, setting: &Setting) -> String {
        let fact = self.facts.get(setting.name).cloned();
        fact.unwrap_or_else(|| self.read(|settings| setting.show(settings)))
    }

    /// `SET`, or `SET LOCAL`. It lasts only if [`SessionSettings::commit`] follows.
    pub fn set(&mut self, name: &str, text: &str, local: bool) -> PgResult<()> {
        let value = self.normalize(name, text)?;
        self.assign(name, Some(value.into()), local)
    }

    /// `RESET`, or `SET [LOCAL] name TO DEFAULT`.
    pub fn reset(&mut self, name: &str, local: bool) -> PgResult<()> {
        check_length(name.len())?;
        self.check_settable(name)?;
        self.assign(name, None, local)
    }

    pub fn reset_all(&mut self) {
        self.restore(Arc::default());
    }

    fn assign(&mut self, name: &str, value: Option<Arc<str>>, local: bool) -> PgResult<()> {
        let key = Arc::<str>::from(name.to_ascii_lowercase());
        let values = Arc::make_mut(&mut self.current);
        let full = values.session.len() + values.local.len() >= MAX_PARAMETERS;
        if full && !values.session.contains_key(&key) && !values.local.contains_key(&key) {
            let message = format!("a connection can set at most {MAX_PARAMETERS} parameters");
            return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        if local {
            values.local.insert(key, value);
        } else {
            values.local.remove(&key);
            match value {
                Some(value) => values.session.insert(key, value),
                None => values.session.remove(&key),
            };
        }
        self.changed();
        Ok(())
    }

    /// Whether `name` is one of walrelay's parameters that a connection can set for itself.
    pub fn is_per_connection(name: &str) -> bool {
        client::find(name).is_some_and(|parameter| !matches!(parameter.rule, Rule::Fixed))
            || Setting::find(name).is_some_and(|setting| setting.scope == Scope::Session)
    }

    fn check_settable(&self, name: &str) -> PgResult<()> {
        let when = match (client::find(name), Setting::find(name).map(|s| s.scope)) {
            (Some(parameter), _) if matches!(parameter.rule, Rule::Fixed) => "",
            (Some(_), _) | (_, Some(Scope::Session)) => return Ok(()),
            (_, Some(Scope::Reload)) if self.relay => return Ok(()),
            (_, Some(Scope::Reload)) => " now",
            (_, Some(Scope::Start)) => " without restarting the server",
            (None, None) if self.relay || name.contains('.') => return Ok(()),
            (None, None) => return Err(unknown(name)),
        };
        let message = format!("parameter \"{name}\" cannot be changed{when}");
        Err(PgError::new(SqlState::CANT_CHANGE_RUNTIME_PARAM, message))
    }

    fn normalize(&self, name: &str, text: &str) -> PgResult<String> {
        check_length(name.len() + text.len())?;
        self.check_settable(name)?;
        if let Some(parameter) = client::find(name) {
            let current = self.value(parameter);
            let value = parameter.rule.normalize(text, current, self.relay);
            return value.map_err(|invalid| invalid.explain(parameter.name, text));
        }
        let Some(setting) = Setting::find(name) else {
            return Ok(text.to_owned());
        };
        let mut trial = Settings::clone(&self.effective);
        setting.assign(&mut trial, text)?;
        Ok(setting.show(&trial))
    }

    /// Ends a transaction, explicit or implicit, keeping its `SET`s.
    #[inline]
    pub fn commit(&mut self) {
        if !Arc::ptr_eq(&self.current, &self.committed) {
            Arc::make_mut(&mut self.current).local.clear();
            self.committed = self.current.clone();
            self.changed();
        } else if self.generation != self.shared.generation() {
            self.changed();
        }
    }

    /// Ends a transaction, undoing its `SET`s.
    pub fn rollback(&mut self) {
        self.restore(self.committed.clone());
    }

    pub fn savepoint(&self) -> Savepoint {
        Savepoint(self.current.clone())
    }

    pub fn rollback_to(&mut self, savepoint: &Savepoint) {
        self.restore(savepoint.0.clone());
    }

    fn restore(&mut self, values: Arc<Values>) {
        if !Arc::ptr_eq(&self.current, &values) {
            self.current = values;
            self.changed();
        }
    }

    fn changed(&mut self) {
        self.generation = self.shared.generation();
        self.effective = self.overlay();
        self.unannounced = true;
    }

    fn overlay(&self) -> Arc<Settings> {
        let mut settings = self.shared.get();
        for setting in SETTINGS.iter().filter(|s| s.scope == Scope::Session) {
            if let Some(text) = self.explicit(setting.name) {
                let assigned = setting.assign(Arc::make_mut(&mut settings), text);
                debug_assert!(assigned.is_ok(), "the value was checked when it was set");
            }
        }
        settings
    }

    /// The ParameterStatus messages that are due before the next ReadyForQuery: all at first,
    /// then those whose value changed.
    #[inline]
    pub fn take_reports(&mut self) -> Vec<(&'static str, String)> {
        if !std::mem::take(&mut self.unannounced) {
            return Vec::new();
        }
        let version = self.facts["server_version_num"].as_str();
        let newer = REPORTED_SINCE.iter().filter(|(_, since)| version >= *since);
        let reported = REPORTED
            .iter()
            .chain(newer.map(|(name, _)| name))
            .filter_map(|name| client::find(name));
        let due: Vec<_> = reported
            .map(|parameter| (parameter.name, self.value(parameter).to_owned()))
            .filter(|(name, value)| self.announced.get(name) != Some(value))
            .collect();
        self.announced.extend(due.iter().cloned());
        due
    }
}

impl ServerFacts {
    fn into_values(self) -> BTreeMap<&'static str, String> {
        let version = format!(
            "{}.0 (walrelay {})",
            self.version,
            env!("CARGO_PKG_VERSION")
        );
        let mut values = BTreeMap::from([("server_version", version)]);
        for (name, value) in self.reported {
            values.extend(client::find(&name).map(|parameter| (parameter.name, value)));
        }
        values.remove("application_name");
        let mut numbers = values["server_version"].split(|c: char| !c.is_ascii_digit());
        let minor: u16 = numbers.nth(1).and_then(|n| n.parse().ok()).unwrap_or(0);
        let number = self.version.major() * 10_000 + u32::from(minor);
        let is_superuser = if self.is_superuser { "on" } else { "off" };
        values.extend([
            ("server_version_num", number.to_string()),
            ("wal_segment_size", SegmentBytes.show(&self.segment_size)),
            ("session_authorization", self.user),
            ("is_superuser", is_superuser.to_owned()),
        ]);
        values
    }
}

fn check_length(bytes: usize) -> PgResult<()> {
    if bytes > MAX_TEXT_BYTES {
        let message = format!("a parameter can have at most {MAX_TEXT_BYTES} bytes");
        return Err(PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    Ok(())
}

fn unknown(name: &str) -> PgError {
    let server = SETTINGS.iter().map(|setting| setting.name);
    unrecognized(name, server.chain(PARAMETERS.iter().map(|p| p.name)))
}

/// The settings in a start-up packet. Those in `options` come first, so that the others win.
fn startup_settings(parameters: &[(String, String)]) -> PgResult<Vec<(String, String)>> {
    let (mut settings, mut direct) = (Vec::new(), Vec::new());
    for (name, value) in parameters {
        match name.as_str() {
            "user" | "database" | "replication" => {}
            "options" => settings.extend(parse_options(value)?),
            _ if name.starts_with("_pq_.") => {}
            _ => direct.push((name.clone(), value.clone())),
        }
    }
    settings.append(&mut direct);
    Ok(settings)
}

/// Reads `-c name=value`, `-cname=value` and `--name=value`. A backslash escapes a space.
fn parse_options(text: &str) -> PgResult<Vec<(String, String)>> {
    let mut words = vec![String::new()];
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let last = words.len() - 1;
        match c {
            '\\' => words[last].extend(chars.next()),
            _ if c.is_ascii_whitespace() => words.push(String::new()),
            _ => words[last].push(c),
        }
    }
    let mut words = words.iter().map(String::as_str).filter(|w| !w.is_empty());
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let assignment = match word {
            "-c" => words.next(),
            _ => word.strip_prefix("-c").or(word.strip_prefix("--")),
        };
        let (name, value) = assignment.and_then(|a| a.split_once('=')).ok_or_else(|| {
            let message = format!("invalid command-line argument for server process: {word}");
            PgError::new(SqlState::SYNTAX_ERROR, message).with_hint("Write -c name=value.")
        })?;
        settings.push((name.replace('-', "_"), value.to_owned()));
    }
    Ok(settings)
}

#[cfg(test)]
mod tests;
