//! How large a replication command and its options may be. Each limit is far above real use.

use super::PluginOption;
use crate::{PgError, PgResult, SqlState};

/// For a command's text, and for the names and values of all options together.
const MAX_BYTES: usize = 4 << 20;
pub(super) const MAX_OPTIONS: usize = 1000;
/// For all lists together, since wal2json adds up those of an option that is repeated.
const MAX_LIST_ITEMS: usize = 100_000;

fn exceeded(message: String) -> PgError {
    PgError::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
}

pub(super) fn too_many_options() -> PgError {
    exceeded(format!("a command can have at most {MAX_OPTIONS} options"))
}

pub(super) fn check_command(text: &str) -> PgResult<()> {
    if text.len() > MAX_BYTES {
        return Err(exceeded(format!(
            "a replication command can have at most {MAX_BYTES} bytes"
        )));
    }
    Ok(())
}

/// Fails if options pass a limit, whichever plugin they are for. Every comma counts as the start
/// of a list item, also one that is quoted.
pub fn check_options(options: &[PluginOption]) -> PgResult<()> {
    if options.len() > MAX_OPTIONS {
        return Err(too_many_options());
    }
    let (mut bytes, mut items) = (0, 0);
    for (name, value) in options {
        let value = value.as_deref().unwrap_or_default();
        let passed = |limit: usize, unit: &str| {
            exceeded(format!("options can have at most {limit} {unit} together"))
                .with_detail(format!("Option \"{name:.63}\" passes that limit."))
        };
        bytes += name.len() + value.len();
        if bytes > MAX_BYTES {
            return Err(passed(MAX_BYTES, "bytes"));
        }
        let commas = memchr::memchr_iter(b',', value.as_bytes()).count();
        items += commas + usize::from(commas > 0);
        if items > MAX_LIST_ITEMS {
            return Err(passed(MAX_LIST_ITEMS, "list items"));
        }
    }
    Ok(())
}
