//! A seeded mix of DML, DDL, savepoints and maintenance from several sessions at once.
//!
//! One thread takes turns on the sessions, so a seed repeats. A statement that would wait for a
//! lock fails instead, and failures are part of the mix. Schemas, types and enum labels are never
//! renamed here: PostgreSQL's own output for transactions that span that depends on its caches.

use fastrand::Rng;

use crate::{Conn, Endpoint, Pg};

const SESSIONS: usize = 4;
const TABLES: [&str; 5] = ["t0", "t1", "t2", "t3", "parts"];
const TYPES: [&str; 17] = [
    "int2",
    "int8",
    "float8",
    "numeric",
    "bool",
    "text",
    "text",
    "varchar(40)",
    "char(5)",
    "bytea",
    "uuid",
    "date",
    "timestamptz",
    "jsonb",
    "mood",
    "int4[]",
    "text[]",
];
const CATALOGS: [&str; 9] = [
    "pg_class",
    "pg_attribute",
    "pg_type",
    "pg_namespace",
    "pg_enum",
    "pg_index",
    "pg_inherits",
    "pg_publication",
    "pg_database",
];

struct Session {
    conn: Conn,
    in_transaction: bool,
    savepoints: usize,
}

pub struct Workload {
    pg: Pg,
    rng: Rng,
    sessions: Vec<Session>,
    prepared: Vec<u32>,
    /// Whether every prepared transaction commits. A native `two_phase` slot may cut others short.
    pub commits_prepared: bool,
    /// The source of new keys and names.
    serial: u32,
    /// Every statement so far, with its session and any error.
    pub script: Vec<String>,
}

impl Workload {
    /// Creates its tables in schema `public`. Tablespace `other` must exist.
    pub fn new(pg: Pg, upstream: &Endpoint, seed: u64) -> Workload {
        let session = |_| {
            let conn =
                upstream.connect_with(&[("lock_timeout", "1"), ("client_min_messages", "error")]);
            Session {
                conn,
                in_transaction: false,
                savepoints: 0,
            }
        };
        let mut workload = Workload {
            pg,
            rng: Rng::with_seed(seed),
            sessions: (0..SESSIONS).map(session).collect(),
            prepared: Vec::new(),
            commits_prepared: false,
            serial: 0,
            script: Vec::new(),
        };
        let mut setup = "CREATE TYPE mood AS ENUM ('sad', 'ok', 'it''s fine');".to_owned();
        TABLES
            .iter()
            .for_each(|table| setup += &workload.create(table));
        upstream.exec(&setup);
        workload.script.push(setup);
        workload
    }

    pub fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            let session = self.rng.usize(..SESSIONS);
            self.step(session);
        }
    }

    /// Commits whatever is open or prepared.
    pub fn finish(&mut self) {
        (0..SESSIONS).for_each(|session| self.send(session, "COMMIT"));
        while let Some(id) = self.prepared.pop() {
            self.send(0, &format!("COMMIT PREPARED 'p{id}'"));
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn send(&mut self, index: usize, sql: &str) {
        let session = &mut self.sessions[index];
        let mut reply = session.conn.query(sql);
        let outcome = reply
            .error
            .as_ref()
            .map(|error| format!(" -- {}", error.message));
        self.script.push(format!(
            "/* {index} */ {sql:.300};{}",
            outcome.unwrap_or_default()
        ));
        if let Some(error) = &reply.error {
            assert_ne!(error.code, "42601", "{sql}: {error:?}");
        }
        if reply.status == Some('E') {
            let undo = if session.savepoints > 0 {
                "ROLLBACK TO s"
            } else {
                "ROLLBACK"
            };
            reply = session.conn.query(undo).ok();
        }
        session.in_transaction = reply.status == Some('T');
        if !session.in_transaction {
            session.savepoints = 0;
        }
    }

    fn step(&mut self, session: usize) {
        let table = self.pick(&TABLES);
        let sql = match self.rng.u32(..100) {
            0..50 => self.dml(session, table),
            50..66 => self.ddl(session, table),
            66..69 => {
                let (transactional, serial) = (self.rng.bool(), self.next_serial());
                format!("SELECT pg_logical_emit_message({transactional}, 'mix', 'number {serial}')")
            }
            _ if self.sessions[session].in_transaction => self.control(session),
            69..77 => self.maintenance(table),
            _ => match self.prepared.pop() {
                Some(id) if self.commits_prepared => format!("COMMIT PREPARED 'p{id}'"),
                Some(id) => format!(
                    "{} PREPARED 'p{id}'",
                    self.pick(&["COMMIT", "COMMIT", "ROLLBACK"])
                ),
                None => "BEGIN".into(),
            },
        };
        self.send(session, &sql);
    }

    fn control(&mut self, session: usize) -> String {
        let savepoints = &mut self.sessions[session].savepoints;
        match self.rng.u32(..20) {
            0..3 if *savepoints > 0 => "ROLLBACK TO s".into(),
            3..5 if *savepoints > 0 => {
                *savepoints -= 1;
                "RELEASE s".into()
            }
            0..9 => {
                *savepoints += 1;
                "SAVEPOINT s".into()
            }
            9..11 => "ROLLBACK".into(),
            11..13 => {
                let id = self.next_serial();
                self.prepared.push(id);
                // Minor releases differ on a prepared transaction that wrote nothing.
                format!(
                    "SELECT pg_logical_emit_message(true, 'mix', ''); PREPARE TRANSACTION 'p{id}'"
                )
            }
            _ => "COMMIT".into(),
        }
    }

    fn maintenance(&mut self, table: &str) -> String {
        let catalog = self.pick(&CATALOGS);
        match self.rng.u32(..10) {
            0..3 => "CHECKPOINT".into(),
            3 => format!("VACUUM ANALYZE {table}"),
            4 => format!("VACUUM FULL {table}"),
            5..7 => format!("VACUUM FREEZE {catalog}"),
            _ => format!("VACUUM FULL {catalog}"),
        }
    }

    /// The name and type of each column but the key, as this session sees them.
    fn columns(&mut self, session: usize, table: &str) -> Vec<(String, String)> {
        let conn = &mut self.sessions[session].conn;
        let reply = conn.query(&format!(
            "SELECT attname, atttypid::regtype FROM pg_attribute WHERE attrelid = to_regclass('{table}') \
             AND attnum > 1 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum"
        ));
        let split = |line: &String| {
            line.split_once('|')
                .map(|(name, ty)| (name.into(), ty.into()))
        };
        reply.lines().iter().filter_map(split).collect()
    }

    fn value(&mut self, ty: &str) -> String {
        let n = self.rng.i32(-30_000..30_000);
        if self.rng.u32(..8) == 0 {
            return "NULL".into();
        }
        match ty {
            "float8" | "double precision" | "numeric" => format!("{n} / 7.0"),
            "bool" | "boolean" => (n > 0).to_string(),
            "text" => match self.rng.u32(..8) {
                0 => format!("repeat('é{n}', {})", self.rng.u32(100..60_000)),
                1 => format!("noise({n}, {})", self.rng.u32(50..400)),
                2 => format!("repeat(noise({n}, 20), 300)"),
                _ => format!("'it''s {n}'"),
            },
            "bytea" => format!("decode(noise({n}, {}), 'hex')", self.pick(&[1, 1, 300])),
            "uuid" => format!("md5('{n}')::uuid"),
            "date" => format!("date '2020-01-01' + {n}"),
            "timestamptz" | "timestamp with time zone" => format!("to_timestamp({n} * 98765.4321)"),
            "jsonb" => format!("jsonb_build_object('n', {n}, 'list', ARRAY[noise({n}, 2)])"),
            "mood" => format!("(enum_range(NULL::mood))[{}]", 1 + n.abs() % 3),
            "int4[]" | "integer[]" => format!("ARRAY[{n}, NULL, 0]"),
            "text[]" => format!("ARRAY[['a b', ''], ['{n}', NULL]]"),
            _ => format!("{}", n / 10),
        }
    }

    fn dml(&mut self, session: usize, table: &str) -> String {
        let columns = self.columns(session, table);
        let names: String = columns
            .iter()
            .map(|(name, _)| format!(", {name}"))
            .collect();
        let values: String = columns
            .iter()
            .map(|(_, ty)| format!(", {}", self.value(ty)))
            .collect();
        let id = self.next_serial() * 10;
        let some = format!("id IN (SELECT id FROM {table} ORDER BY md5(id || '{id}') LIMIT 2)");
        let assignment = match self.rng.choice(&columns) {
            Some((name, ty)) => format!("{name} = {}", self.value(ty)),
            None => format!("id = {table}.id"),
        };
        match self.rng.u32(..20) {
            0..7 => format!("INSERT INTO {table} (id{names}) VALUES ({id}{values})"),
            7..9 => format!("COPY {table} (id) FROM PROGRAM 'seq {id} {}'", id + 4),
            9..11 => format!(
                "INSERT INTO {table} (id{names}) VALUES ({id}{values}), \
                 (coalesce((SELECT min(id) FROM {table}), 0){values}) ON CONFLICT (id) DO UPDATE SET {assignment}"
            ),
            11..16 => format!("UPDATE {table} SET {assignment} WHERE {some}"),
            16..18 => format!("UPDATE {table} SET id = -id WHERE {some}"),
            _ => format!("DELETE FROM {table} WHERE {some}"),
        }
    }

    fn create(&mut self, table: &str) -> String {
        let mut columns = "id int PRIMARY KEY".to_owned();
        for _ in 0..self.rng.u32(1..6) {
            columns += &format!(", c{} {}", self.next_serial(), self.pick(&TYPES));
        }
        let noise = "CREATE OR REPLACE FUNCTION noise(int, int) RETURNS text IMMUTABLE LANGUAGE sql AS \
                     'SELECT string_agg(md5(($1 + g)::text), '''') FROM generate_series(1, $2) g';";
        match table {
            "parts" => format!(
                "CREATE TABLE parts ({columns}) PARTITION BY RANGE (id); {noise}
                 CREATE TABLE low PARTITION OF parts FOR VALUES FROM (MINVALUE) TO (0);
                 CREATE TABLE high PARTITION OF parts DEFAULT;"
            ),
            _ => format!("CREATE TABLE {table} ({columns});"),
        }
    }

    fn ddl(&mut self, session: usize, table: &str) -> String {
        let columns = self.columns(session, table);
        let column = self.rng.choice(&columns).map_or("absent", |(name, _)| name);
        let (serial, ty) = (self.next_serial(), self.pick(&TYPES));
        let alter = match self.rng.u32(..26) {
            0..2 => format!("ADD c{serial} {ty}"),
            2..6 => format!("ADD c{serial} {ty} DEFAULT {}", self.value(ty)),
            6 => format!("ADD c{serial} int8 GENERATED ALWAYS AS (id * 2) STORED"),
            7..10 => format!("DROP {column}"),
            10 => format!("RENAME {column} TO c{serial}"),
            11..13 => format!("ALTER {column} TYPE text"),
            13..17 => {
                let index = format!("USING INDEX {table}_pkey");
                format!(
                    "REPLICA IDENTITY {}",
                    self.pick(&["FULL", "FULL", "DEFAULT", &index])
                )
            }
            17 => format!("ALTER {column} SET STORAGE EXTERNAL"),
            18 if self.pg != Pg::V16 => format!("ALTER {column} SET COMPRESSION lz4"),
            19 => format!("SET TABLESPACE {}", self.pick(&["other", "pg_default"])),
            20 => return format!("TRUNCATE {table}"),
            21 => return format!("DROP TABLE {table}; {}", self.create(table)),
            22 => return format!("ALTER TYPE mood ADD VALUE 'm{serial}' BEFORE 'ok'"),
            23 => {
                return format!("GRANT SELECT ON {table} TO PUBLIC; CREATE INDEX ON {table} (id)");
            }
            24 => return format!("CLUSTER {table} USING {table}_pkey"),
            _ => format!(
                "RENAME TO r{serial}; INSERT INTO r{serial} VALUES (-{serial}1); ALTER TABLE r{serial} RENAME TO {table}"
            ),
        };
        format!("ALTER TABLE {table} {alter}")
    }
}
