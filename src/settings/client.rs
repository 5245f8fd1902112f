//! PostgreSQL's parameters that exist only within a connection: those that clients set, and the
//! facts that they ask for.

use walrelay_values::{DateStyle, Encoding};
use walrelay_wire::SqlState;

use super::invalid::Invalid;
use super::kinds::{Boolean, Kind, Time};
use super::units::{MAX, MS, PLAIN};

pub struct Parameter {
    pub name: &'static str,
    /// Applies unless [`super::ServerFacts`] has another value.
    pub default: &'static str,
    pub rule: Rule,
}

/// What a client may set a parameter to.
pub enum Rule {
    Fixed,
    Text,
    Identifier,
    Boolean,
    Integer(i64, i64),
    Word(&'static [&'static str]),
    DateStyle,
    Encoding,
    /// A time-out that only an upstream enforces.
    Timeout,
}

const ISOLATION: Rule = Rule::Word(&[
    "serializable",
    "repeatable read",
    "read committed",
    "read uncommitted",
]);
const INTERVAL_STYLE: Rule =
    Rule::Word(&["postgres", "postgres_verbose", "sql_standard", "iso_8601"]);
const MESSAGE_LEVEL: Rule = Rule::Word(&[
    "debug5", "debug4", "debug3", "debug2", "debug1", "debug", "log", "info", "notice", "warning",
    "error",
]);

const fn row(name: &'static str, default: &'static str, rule: Rule) -> Parameter {
    Parameter {
        name,
        default,
        rule,
    }
}

pub static PARAMETERS: &[Parameter] = &[
    row("application_name", "", Rule::Identifier),
    row("bytea_output", "hex", Rule::Word(&["escape", "hex"])),
    row("client_encoding", "UTF8", Rule::Encoding),
    row("client_min_messages", "notice", MESSAGE_LEVEL),
    row("DateStyle", "ISO, MDY", Rule::DateStyle),
    row("default_transaction_isolation", "read committed", ISOLATION),
    row("default_transaction_read_only", "off", Rule::Boolean),
    row("extra_float_digits", "1", Rule::Integer(-15, 3)),
    row("idle_in_transaction_session_timeout", "0", Rule::Timeout),
    row("idle_session_timeout", "0", Rule::Timeout),
    row("IntervalStyle", "postgres", INTERVAL_STYLE),
    row("lc_monetary", "C", Rule::Text),
    row("lock_timeout", "0", Rule::Timeout),
    row(
        "scram_iterations",
        "4096",
        Rule::Integer(1, i32::MAX as i64),
    ),
    row("search_path", "\"$user\", public", Rule::Text),
    row("standard_conforming_strings", "on", Rule::Word(&["on"])),
    row("statement_timeout", "0", Rule::Timeout),
    row("TimeZone", "UTC", Rule::Text),
    row("transaction_isolation", "read committed", ISOLATION),
    row("transaction_read_only", "off", Rule::Boolean),
    row("transaction_timeout", "0", Rule::Timeout),
    row("block_size", "8192", Rule::Fixed),
    row("data_directory_mode", "0700", Rule::Fixed),
    row("in_hot_standby", "off", Rule::Fixed),
    row("integer_datetimes", "on", Rule::Fixed),
    row("is_superuser", "off", Rule::Fixed),
    row("max_identifier_length", "63", Rule::Fixed),
    row("server_encoding", "UTF8", Rule::Fixed),
    row("server_version", "", Rule::Fixed),
    row("server_version_num", "", Rule::Fixed),
    row("session_authorization", "", Rule::Fixed),
    row("wal_block_size", "8192", Rule::Fixed),
    row("wal_level", "logical", Rule::Fixed),
];

/// Those that ParameterStatus announces, at login and whenever they change.
pub const REPORTED: &[&str] = &[
    "application_name",
    "client_encoding",
    "DateStyle",
    "default_transaction_read_only",
    "in_hot_standby",
    "integer_datetimes",
    "IntervalStyle",
    "is_superuser",
    "server_encoding",
    "server_version",
    "session_authorization",
    "standard_conforming_strings",
    "TimeZone",
];

/// Those that it announces only from some `server_version_num` on.
pub const REPORTED_SINCE: &[(&str, &str)] =
    &[("scram_iterations", "160000"), ("search_path", "180000")];

pub fn find(name: &str) -> Option<&'static Parameter> {
    PARAMETERS
        .iter()
        .find(|p| p.name.eq_ignore_ascii_case(name))
}

impl Rule {
    /// Checks `text` and returns it as `SHOW` prints it. A relay accepts values that only its
    /// upstream acts on.
    pub fn normalize(&self, text: &str, current: &str, relay: bool) -> Result<String, Invalid> {
        let unsupported = |why: &str| Invalid::Detail(SqlState::FEATURE_NOT_SUPPORTED, why.into());
        match self {
            Rule::Fixed | Rule::Text => Ok(text.to_owned()),
            Rule::Identifier => Ok(printable(text)),
            Rule::Boolean => Ok(Boolean.show(&Boolean.parse(text)?)),
            Rule::Integer(min, max) => Ok(PLAIN.parse(text, *min, *max)?.to_string()),
            Rule::DateStyle => date_style(text, current),
            Rule::Word(words) => match words.iter().find(|w| w.eq_ignore_ascii_case(text)) {
                Some(word) => Ok((*word).to_owned()),
                None => Err(Invalid::Hint(format!(
                    "Available values: {}.",
                    words.join(", ")
                ))),
            },
            Rule::Encoding => match Encoding::from_name(text) {
                Ok(known) if relay || [Encoding::UTF8, Encoding::SQL_ASCII].contains(&known) => {
                    Ok(known.name().into())
                }
                Err(_) if relay => Err(Invalid::Hint("Name one of PostgreSQL's encodings.".into())),
                _ => Err(unsupported("A primary speaks UTF8 and SQL_ASCII only.")),
            },
            Rule::Timeout => {
                let kind = Time(MS, 0, MAX);
                match kind.parse(text)? {
                    time if relay || time.is_zero() => Ok(kind.show(&time)),
                    _ => Err(unsupported("A primary has no such time-out: use 0.")),
                }
            }
        }
    }
}

/// At most 63 bytes of `text`, with all but printable ASCII escaped as PostgreSQL 16 does.
fn printable(text: &str) -> String {
    let mut clean = String::new();
    for byte in text[..text.floor_char_boundary(63)].bytes() {
        match byte {
            b' '..=b'~' => clean.push(byte.into()),
            _ => clean.push_str(&format!("\\x{byte:02x}")),
        }
    }
    clean
}

/// A style, an order or both. What `text` leaves out stays as in `current`.
fn date_style(text: &str, current: &str) -> Result<String, Invalid> {
    let apply = |style: DateStyle, list: &str| {
        style.with(list.split(',').map(|word| word.trim().trim_matches('"')))
    };
    let current = apply(DateStyle::default(), current).unwrap_or_default();
    Ok(apply(current, text).map_err(Invalid::detail)?.to_string())
}
