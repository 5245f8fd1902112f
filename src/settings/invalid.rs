//! Why a value is refused, and PostgreSQL's error for it.

use walrelay_wire::{PgError, SqlState};

/// What is wrong with a value.
#[derive(Debug, PartialEq)]
pub enum Invalid {
    Syntax,
    NotBoolean,
    Range {
        value: String,
        range: String,
    },
    Hint(String),
    /// A hint, for a value that may hold a secret and so is not repeated.
    Unshown(&'static str),
    Detail(SqlState, String),
}

impl Invalid {
    pub fn detail(detail: impl Into<String>) -> Invalid {
        Invalid::Detail(SqlState::INVALID_PARAMETER_VALUE, detail.into())
    }

    pub fn explain(self, name: &str, text: &str) -> PgError {
        let code = SqlState::INVALID_PARAMETER_VALUE;
        let invalid = format!("invalid value for parameter \"{name}\": \"{text}\"");
        match self {
            Invalid::Syntax => PgError::new(code, invalid),
            Invalid::Hint(hint) => PgError::new(code, invalid).with_hint(hint),
            Invalid::Unshown(hint) => {
                PgError::new(code, format!("invalid value for parameter \"{name}\""))
                    .with_hint(hint)
            }
            Invalid::Detail(code, detail) => PgError::new(code, invalid).with_detail(detail),
            Invalid::NotBoolean => PgError::new(
                code,
                format!("parameter \"{name}\" requires a Boolean value"),
            ),
            Invalid::Range { value, range } => PgError::new(
                code,
                format!("{value} is outside the valid range for parameter \"{name}\" ({range})"),
            ),
        }
    }
}
