//! Where and how to connect: a connection string, completed from the `PG*` variables.
//!
//! An option of libpq's that asks for something walrelay cannot do is refused, never ignored.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use walrelay_wire::{PgError, PgResult, SqlState};

use super::syntax;

/// libpq waits for ever, which would keep a relay from trying its next host.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The options, each with the variable that stands in for it.
const OPTIONS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("fallback_application_name", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("keepalives", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_count", ""),
    ("tcp_user_timeout", ""),
];

/// Options that are accepted with the values that ask for nothing new, or with any if `None`.
/// `pg_basebackup -R` writes most of them.
const INERT: &[(&str, &str, Option<&[&str]>)] = &[
    ("replication", "", None),
    ("client_encoding", "", None),
    ("krbsrvname", "", None),
    ("gssdelegation", "", None),
    ("sslcompression", "", None),
    ("sslsni", "", Some(&["1"])),
    ("sslcertmode", "PGSSLCERTMODE", Some(&["allow"])),
    ("gssencmode", "PGGSSENCMODE", Some(&["disable", "prefer"])),
    ("load_balance_hosts", "", Some(&["disable"])),
    (
        "ssl_min_protocol_version",
        "PGSSLMINPROTOCOLVERSION",
        Some(&["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ),
    ("service", "PGSERVICE", Some(&[])),
    ("require_auth", "PGREQUIREAUTH", Some(&[])),
    ("requirepeer", "PGREQUIREPEER", Some(&[])),
    ("sslcrl", "PGSSLCRL", Some(&[])),
    ("sslcrldir", "PGSSLCRLDIR", Some(&[])),
    ("sslpassword", "", Some(&[])),
];

macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($variant),* }

        impl $name {
            const WORDS: &[(&str, $name)] = &[$(($word, $name::$variant)),*];
        }
    };
}

keywords! {
    /// From the laxest to the strictest.
    SslMode {
        Disable = "disable", Allow = "allow", Prefer = "prefer", Require = "require",
        VerifyCa = "verify-ca", VerifyFull = "verify-full"
    }
}
keywords! {
    /// `target_session_attrs`.
    Target {
        Any = "any", ReadWrite = "read-write", ReadOnly = "read-only", Primary = "primary",
        Standby = "standby", PreferStandby = "prefer-standby"
    }
}
keywords! {
    ChannelBinding { Disable = "disable", Prefer = "prefer", Require = "require" }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Password(pub Vec<u8>);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A host name, an address, or the directory of a Unix socket.
    pub name: String,
    /// Stands in for looking the name up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub(super) fn socket_path(&self) -> Option<String> {
        let local = self.address.is_none() && self.name.starts_with('/');
        local.then(|| format!("{}/.s.PGSQL.{}", self.name, self.port))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket_path() {
            Some(path) => f.write_str(&path),
            None if self.name.contains(':') => write!(f, "[{}]:{}", self.name, self.port),
            None => write!(f, "{}:{}", self.name, self.port),
        }
    }
}

/// TCP's own watch over a connection. `None` leaves the system's value.
#[derive(Clone, Copy, Debug)]
pub struct Keepalives {
    pub enabled: bool,
    pub idle: Option<Duration>,
    pub interval: Option<Duration>,
    pub count: Option<u32>,
    pub user_timeout_ms: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Conninfo {
    /// At least one.
    pub hosts: Vec<Host>,
    pub user: String,
    pub dbname: Option<String>,
    pub password: Option<Password>,
    pub application_name: String,
    /// `None` if it was not given.
    pub target: Option<Target>,
    pub(super) passfile: Option<PathBuf>,
    /// Whether somebody chose that file. The default one need not exist.
    pub(super) names_passfile: bool,
    pub(super) options: Option<String>,
    /// For each address. `None` waits for ever.
    pub(super) connect_timeout: Option<Duration>,
    pub(super) channel_binding: ChannelBinding,
    pub(super) sslmode: SslMode,
    /// `sslnegotiation=direct`: TLS begins without a request for it.
    pub(super) direct_tls: bool,
    /// These three are `None` where `~/.postgresql` is to be tried.
    pub(super) sslrootcert: Option<PathBuf>,
    pub(super) sslcert: Option<PathBuf>,
    pub(super) sslkey: Option<PathBuf>,
    pub(super) home: Option<PathBuf>,
    pub(super) keepalives: Keepalives,
    /// The options in force but the password, as a connection string.
    public: String,
}

fn invalid(fault: impl fmt::Display) -> PgError {
    let message = format!("invalid connection string: {fault}");
    PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

impl Conninfo {
    /// `text` may be empty, which leaves everything to the environment.
    pub fn parse(text: &str) -> PgResult<Conninfo> {
        Conninfo::with_defaults(text, &[])
    }

    /// `defaults` are options for what neither `text` nor the environment gives.
    pub fn with_defaults(text: &str, defaults: &[(&str, &str)]) -> PgResult<Conninfo> {
        Conninfo::resolve(text, defaults, &|name| std::env::var(name).ok())
    }

    /// As [`Conninfo::with_defaults`], for a server that is not the one which the environment names.
    /// Passwords and TLS still come from there.
    pub fn of_another_server(text: &str, defaults: &[(&str, &str)]) -> PgResult<Conninfo> {
        let naming = [
            "PGHOST",
            "PGHOSTADDR",
            "PGPORT",
            "PGUSER",
            "PGTARGETSESSIONATTRS",
        ];
        let applies = |name: &str| !naming.contains(&name);
        let variable = |name: &str| std::env::var(name).ok().filter(|_| applies(name));
        Conninfo::resolve(text, defaults, &variable)
    }

    pub(super) fn resolve(
        text: &str,
        defaults: &[(&str, &str)],
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> PgResult<Conninfo> {
        let options = Options::gather(text, defaults, variable)?;
        let account = system_account();
        let home = variable("HOME").or_else(|| Some(account.as_ref()?.1.clone()));
        let home = home.map(PathBuf::from);
        let user = options.text("user").or_else(|| Some(account?.0));
        let system_roots = options.get("sslrootcert") == Some("system");
        let sslmode = match options.keyword("sslmode", SslMode::WORDS)? {
            None | Some(SslMode::VerifyFull) if system_roots => SslMode::VerifyFull,
            Some(_) if system_roots => {
                return Err(invalid("sslrootcert=system needs sslmode=verify-full"));
            }
            mode => mode.unwrap_or(SslMode::Prefer),
        };
        let ways = &[("postgres", false), ("direct", true)];
        let direct_tls = options.keyword("sslnegotiation", ways)? == Some(true);
        if direct_tls && sslmode < SslMode::Require {
            let message = "sslnegotiation=direct needs sslmode=require or stricter";
            return Err(invalid(message));
        }
        let path = |key| options.get(key).map(PathBuf::from);
        Ok(Conninfo {
            hosts: options.hosts()?,
            user: user.ok_or_else(|| invalid("it names no user"))?,
            dbname: options.text("dbname"),
            password: options.get("password").map(|text| Password(text.into())),
            application_name: (options.text("application_name"))
                .or_else(|| options.text("fallback_application_name"))
                .unwrap_or_else(|| "walrelay".into()),
            target: options.keyword("target_session_attrs", Target::WORDS)?,
            names_passfile: path("passfile").is_some(),
            passfile: path("passfile").or_else(|| Some(home.as_ref()?.join(".pgpass"))),
            options: options.text("options"),
            connect_timeout: match options.number("connect_timeout")? {
                None => Some(DEFAULT_CONNECT_TIMEOUT),
                Some(0) => None,
                Some(seconds) => Some(Duration::from_secs(seconds.into())),
            },
            channel_binding: options
                .keyword("channel_binding", ChannelBinding::WORDS)?
                .unwrap_or(ChannelBinding::Prefer),
            sslmode,
            direct_tls,
            sslrootcert: path("sslrootcert"),
            sslcert: path("sslcert"),
            sslkey: path("sslkey"),
            home,
            keepalives: options.keepalives()?,
            public: options.public(),
        })
    }
}

/// The options in force, with the password masked.
impl fmt::Display for Conninfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.public)
    }
}

/// The name and home directory of the user who runs this process.
fn system_account() -> Option<(String, String)> {
    let uid = rustix::process::geteuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").ok()?;
    accounts
        .lines()
        .find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, id, _, _, home, ..] if id == uid => Some((name.into(), home.into())),
            _ => None,
        })
}

struct Options(BTreeMap<String, String>);

impl Options {
    fn gather(
        text: &str,
        defaults: &[(&str, &str)],
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> PgResult<Options> {
        let inert = INERT.iter().map(|&(key, variable, _)| (key, variable));
        let known: BTreeMap<&str, &str> = OPTIONS.iter().copied().chain(inert).collect();
        let mut values = BTreeMap::new();
        values.extend(defaults.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())));
        for (&key, name) in known.iter().filter(|(_, name)| !name.is_empty()) {
            let value = variable(name).filter(|value| !value.is_empty());
            values.extend(value.map(|value| (key.to_owned(), value)));
        }
        for (key, value) in syntax::parse(text).map_err(invalid)? {
            if !known.contains_key(key.as_str()) {
                // Only a near miss is surely not a piece of a password.
                let near = |name: &&&str| strsim::damerau_levenshtein(name, &key) <= 2;
                return Err(invalid(match known.keys().find(near) {
                    Some(name) => format!("it has an unknown option; did you mean \"{name}\"?"),
                    None => "it has an unknown option, or a value that needs quoting".into(),
                }));
            }
            values.insert(key, value);
        }
        values.retain(|_, value| !value.is_empty());
        for &(key, _, accepted) in INERT {
            if let (Some(value), Some(accepted)) = (values.remove(key), accepted)
                && !accepted.contains(&value.as_str())
            {
                return Err(invalid(match accepted {
                    [] => format!("option \"{key}\" is not supported"),
                    _ => format!("option \"{key}\" can only be {}", accepted.join(" or ")),
                }));
            }
        }
        Ok(Options(values))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key).cloned()
    }

    fn number(&self, key: &str) -> PgResult<Option<u32>> {
        let number = self.get(key).map(|text| text.trim().parse()).transpose();
        number.map_err(|_| invalid(format!("option \"{key}\" must be a whole number")))
    }

    fn keyword<T: Copy>(&self, key: &str, words: &[(&str, T)]) -> PgResult<Option<T>> {
        let Some(text) = self.get(key) else {
            return Ok(None);
        };
        let found = words.iter().find(|(word, _)| *word == text);
        found.map(|&(_, value)| Some(value)).ok_or_else(|| {
            let words: Vec<&str> = words.iter().map(|(word, _)| *word).collect();
            let words = words.join(", ");
            invalid(format!("option \"{key}\" must be one of {words}"))
        })
    }

    fn hosts(&self) -> PgResult<Vec<Host>> {
        let list = |key| -> Vec<&str> {
            let items = self.get(key).into_iter().flat_map(|text| text.split(','));
            items.map(str::trim).collect()
        };
        let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        let fits = |list: &[&str]| list.is_empty() || list.len() == count;
        if !(fits(&names) && fits(&addresses) && (fits(&ports) || ports.len() == 1)) {
            return Err(invalid(
                "host, hostaddr and port have lists of unequal length",
            ));
        }
        let host = |index: usize| {
            let item = |list: &[&'_ str]| {
                let item = list.get(index).or(list.first());
                item.filter(|item| !item.is_empty()).map(|s| s.to_string())
            };
            let port = item(&ports).map_or(Some(5432), |port| port.parse().ok());
            let address = item(&addresses).map(|text| text.parse()).transpose();
            Ok(Host {
                name: (item(&names).or_else(|| item(&addresses))).unwrap_or_else(socket_directory),
                address: address.map_err(|_| invalid("hostaddr must be a numeric address"))?,
                port: (port.filter(|&port| port > 0))
                    .ok_or_else(|| invalid("a port must be a number from 1 to 65535"))?,
            })
        };
        (0..count).map(host).collect()
    }

    fn keepalives(&self) -> PgResult<Keepalives> {
        let positive = |key| Ok::<_, PgError>(self.number(key)?.filter(|&n| n > 0));
        let seconds = |n: u32| Duration::from_secs(n.into());
        Ok(Keepalives {
            enabled: self.number("keepalives")? != Some(0),
            idle: positive("keepalives_idle")?.map(seconds),
            interval: positive("keepalives_interval")?.map(seconds),
            count: positive("keepalives_count")?,
            user_timeout_ms: positive("tcp_user_timeout")?,
        })
    }

    fn public(&self) -> String {
        let pair = |(key, value): (&String, &String)| {
            if key == "password" {
                "password=********".to_owned()
            } else if value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\') {
                let value = value.replace('\\', "\\\\").replace('\'', "\\'");
                format!("{key}='{value}'")
            } else {
                format!("{key}={value}")
            }
        };
        self.0.iter().map(pair).collect::<Vec<_>>().join(" ")
    }
}

/// Where a server's socket is by default: distributions and PostgreSQL's own build differ.
fn socket_directory() -> String {
    let packaged = "/var/run/postgresql";
    let exists = std::path::Path::new(packaged).is_dir();
    if exists { packaged } else { "/tmp" }.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> PgResult<Conninfo> {
        Conninfo::resolve(text, &[("port", "7")], &|name| match name {
            "PGUSER" => Some("env".into()),
            "PGSSLMODE" => Some("require".into()),
            _ => None,
        })
    }

    fn hosts(text: &str) -> Vec<String> {
        let hosts = parse(text).unwrap().hosts;
        hosts.iter().map(Host::to_string).collect()
    }

    #[test]
    fn both_forms_say_the_same() {
        let pairs = r"host=a,::1,/run port = 1,,3 user='a b' password='p@/\'' dbname=d\ b";
        let uri = "postgres://a%20b:p@%2F'@a:1,[::1],%2Frun:3/d%20b";
        for text in [pairs, uri] {
            let conninfo = parse(text).unwrap();
            assert_eq!(hosts(text), ["a:1", "[::1]:5432", "/run/.s.PGSQL.3"]);
            assert_eq!(conninfo.password, Some(Password(b"p@/'".into())));
            assert_eq!(
                conninfo.to_string(),
                "dbname='d b' host=a,::1,/run password=******** port=1,,3 sslmode=require user='a b'"
            );
        }
    }

    #[test]
    fn the_text_overrules_the_environment_which_overrules_defaults() {
        let conninfo = parse("postgresql://h?sslmode=disable").unwrap();
        assert_eq!(
            (&*conninfo.user, conninfo.sslmode),
            ("env", SslMode::Disable)
        );
        assert_eq!(hosts("host=a,b"), ["a:7", "b:7"]);
        assert_eq!(hosts("hostaddr=10.0.0.1 port=2"), ["10.0.0.1:2"]);
    }

    #[test]
    fn what_pg_basebackup_writes_is_accepted() {
        let text = "user=r passfile='/p' channel_binding=prefer host=h port=5432 sslmode=prefer \
            sslnegotiation=postgres sslcompression=0 sslcertmode=allow sslsni=1 \
            ssl_min_protocol_version=TLSv1.2 gssencmode=prefer krbsrvname=postgres \
            gssdelegation=0 target_session_attrs=any load_balance_hosts=disable";
        assert_eq!(hosts(text), ["h:5432"]);
    }

    #[test]
    fn faults_are_named_without_a_piece_of_the_password() {
        let cases = [
            ("password=x hunter2", "not followed"),
            ("password=x hunter2=y", "unknown option"),
            ("password='hunter2", "not closed"),
            ("pasword=hunter2", "did you mean \"password\""),
            ("postgres://u:hunter2/x@h", "%2F"),
            ("postgres://u:hunter2?x=@h", "unknown option"),
            ("postgres://u:hunter2", "a port must"),
            ("postgres://u:hunter2%@h", "%25"),
            ("mysql://u:hunter2@h?a=b", "unknown option"),
            ("host=a,b port=1,2,3", "unequal"),
            ("sslmode=verify", "verify-ca, verify-full"),
            ("gssencmode=require", "can only be disable or prefer"),
            ("sslcrl=/x", "not supported"),
            ("sslrootcert=system", "verify-full"),
        ];
        for (text, expected) in cases {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
        assert!(!format!("{:?}", parse("password=hunter2")).contains("hunter2"));
    }
}
