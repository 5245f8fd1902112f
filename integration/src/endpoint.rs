//! Where and as whom to connect, for walrelay and PostgreSQL alike.

use std::process::Command;

use crate::{Conn, Lsn, Pg, ServerError, wait_eq, wait_until};

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// On 127.0.0.1.
    pub port: u16,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
}

impl Endpoint {
    pub fn new(port: u16) -> Endpoint {
        Endpoint {
            port,
            user: "postgres".into(),
            password: None,
            database: "postgres".into(),
        }
    }

    pub fn db(&self, database: &str) -> Endpoint {
        Endpoint {
            database: database.into(),
            ..self.clone()
        }
    }

    pub fn login(&self, user: &str, password: Option<&str>) -> Endpoint {
        Endpoint {
            user: user.into(),
            password: password.map(String::from),
            ..self.clone()
        }
    }

    /// In libpq's `key=value` form, with quotes only where they are needed.
    pub fn conninfo(&self) -> String {
        let pair = |key: &str, value: &str| {
            if !value.is_empty()
                && value
                    .bytes()
                    .all(|b| b.is_ascii_alphanumeric() || b == b'_')
            {
                return format!(" {key}={value}");
            }
            format!(
                " {key}='{}'",
                value.replace('\\', "\\\\").replace('\'', "\\'")
            )
        };
        let password = self.password.as_ref().map(|text| pair("password", text));
        format!("host=127.0.0.1 port={}", self.port)
            + &pair("user", &self.user)
            + &pair("dbname", &self.database)
            + &password.unwrap_or_default()
    }

    /// One of PostgreSQL's client programs, aimed here through its environment.
    pub fn command(&self, pg: Pg, program: &str) -> Command {
        let mut command = pg.command(program);
        command
            .env("PGHOST", "127.0.0.1")
            .env("PGPORT", self.port.to_string())
            .env("PGUSER", &self.user)
            .env("PGDATABASE", &self.database)
            .envs(self.password.iter().map(|text| ("PGPASSWORD", text)));
        command
    }

    /// `psql -c` with bare output, stopping at the first error.
    pub fn psql(&self, pg: Pg, sql: &str) -> Command {
        let mut command = self.command(pg, "psql");
        command.args(["-XAtqw", "-v", "ON_ERROR_STOP=1", "-c", sql]);
        command
    }

    /// A driver's connection, for the extended protocol and typed values.
    #[track_caller]
    pub fn client(&self) -> postgres::Client {
        postgres::Client::connect(&self.conninfo(), postgres::NoTls).expect("connect")
    }

    /// A connection with more start-up parameters, such as `replication` or `application_name`.
    #[track_caller]
    pub fn connect_with(&self, parameters: &[(&str, &str)]) -> Conn {
        Conn::open(self, parameters).expect("connect")
    }

    #[track_caller]
    pub fn connect(&self) -> Conn {
        self.connect_with(&[])
    }

    #[track_caller]
    pub fn physical(&self) -> Conn {
        self.connect_with(&[("replication", "true")])
    }

    #[track_caller]
    pub fn logical(&self) -> Conn {
        self.connect_with(&[("replication", "database")])
    }

    /// [`Conn::exec`] on a new connection.
    #[track_caller]
    pub fn exec(&self, sql: &str) {
        self.connect().exec(sql);
    }

    /// [`Conn::rows`] on a new connection.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.connect().rows(sql)
    }

    /// [`Conn::value`] on a new connection.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.connect().value(sql)
    }

    /// [`Conn::lsn`] on a new connection.
    #[track_caller]
    pub fn lsn(&self, sql: &str) -> Lsn {
        self.connect().lsn(sql)
    }

    /// [`Conn::error`] on a new connection.
    #[track_caller]
    pub fn error(&self, sql: &str) -> ServerError {
        self.connect().error(sql)
    }

    /// Waits until the rows of `sql`, one a line, are `expected`.
    #[track_caller]
    pub fn wait_value(&self, sql: &str, expected: &str) {
        let mut conn = self.connect();
        wait_eq(expected, || conn.rows(sql).join("\n"));
    }

    /// [`Conn::flush_lsn`] on a new connection.
    #[track_caller]
    pub fn flush_lsn(&self) -> Lsn {
        self.physical().flush_lsn()
    }
}

/// Waits until `relay` has what `upstream` has now, on its timeline. Returns that position.
///
/// A relay's commands on logical slots wait for that themselves, but only for a few seconds.
#[track_caller]
pub fn catch_up(relay: &Endpoint, upstream: &Endpoint) -> Lsn {
    let (wanted, mut conn) = (upstream.physical().position(), relay.physical());
    wait_until("the relay catches up", || conn.position() >= wanted);
    wanted.1
}

/// A connection string that lists all of `hosts`, for the role `postgres`.
pub fn conninfo_of(hosts: &[&Endpoint]) -> String {
    let ports: Vec<String> = hosts.iter().map(|host| host.port.to_string()).collect();
    let names = vec!["127.0.0.1"; hosts.len()].join(",");
    format!("host={names} port={} user=postgres", ports.join(","))
}
