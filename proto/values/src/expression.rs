//! A column's default, as `pg_get_expr` prints it.
//!
//! That text depends on the reader: its search path qualifies names, and its settings shape
//! constants. So [`deparse`] turns the stored tree into [`Piece`]s that need no catalog, and each
//! reader [`print`]s those.

mod deparse;
mod syntax;

use std::sync::Arc;

pub use deparse::{Names, deparse};

use crate::{Name, OutputSettings, Put, Type, quote_identifier, quote_tail, type_name};
use walrelay_wire::{PgError, PgResult, SqlState};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ColumnDefault {
    /// Also that of a generated column.
    #[default]
    None,
    Expression(Arc<[Piece]>),
    /// There may be one. This says why it cannot be printed.
    Unknown(Arc<str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(Name),
    /// A stored value, to be printed in quotes.
    Literal(Arc<Type>, Name),
    /// With its modifier.
    Type(Arc<Type>, i32),
    /// A function or a collation.
    Object(Qualified),
    Operator(Qualified),
}

/// An object's name, and what decides whether it needs its schema.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qualified {
    pub schema: Name,
    pub name: Name,
    /// The other schemas that have an object which can hide this one in a search path.
    pub homonyms: Vec<Name>,
}

impl ColumnDefault {
    /// For a table whose catalogs were first read by a release that kept no defaults.
    pub fn not_kept() -> ColumnDefault {
        ColumnDefault::Unknown(
            "its database's slots are older than the relay's record of defaults".into(),
        )
    }

    /// In the server's encoding.
    pub fn text(&self, settings: &OutputSettings) -> PgResult<Option<Vec<u8>>> {
        match self {
            ColumnDefault::None => Ok(None),
            ColumnDefault::Expression(pieces) => print(pieces, settings).map(Some),
            ColumnDefault::Unknown(reason) => Err(unsupported(&**reason)),
        }
    }
}

fn unsupported(reason: impl Into<String>) -> PgError {
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, reason)
}

fn print(pieces: &[Piece], settings: &OutputSettings) -> PgResult<Vec<u8>> {
    let mut text = Vec::new();
    let out = &mut text;
    let is_visible = |object: &Qualified| settings.finds(&object.schema, &object.homonyms);
    let put_schema = |object: &Qualified, out: &mut Vec<u8>| {
        quote_identifier(&object.schema, settings.version, out);
        out.push(b'.');
    };
    for piece in pieces {
        match piece {
            Piece::Text(text) => out.put(text),
            Piece::Literal(ty, stored) => {
                let start = out.len();
                crate::text(ty, stored, settings, out)?;
                quote_tail(out, start, b'\'', |byte| (byte == b'\'').then_some(byte));
            }
            Piece::Type(ty, typmod) if !ty.knows_modifier(*typmod) => {
                return Err(unsupported(format!(
                    "it has a modifier of type {}",
                    ty.name
                )));
            }
            Piece::Type(ty, typmod) => type_name(ty, Some(*typmod), settings, out),
            Piece::Object(object) => {
                if !is_visible(object) {
                    put_schema(object, out);
                }
                quote_identifier(&object.name, settings.version, out);
            }
            Piece::Operator(operator) if is_visible(operator) => out.put(&operator.name),
            Piece::Operator(operator) => {
                out.put("OPERATOR(");
                put_schema(operator, out);
                out.put(&operator.name);
                out.push(b')');
            }
        }
    }
    Ok(text)
}
