//! Stored values, printed as PostgreSQL's output and send functions print them.
//!
//! A value arrives as its *stored* bytes: the datum itself for a fixed-width type, and for a
//! variable-width one its payload, detoasted, decompressed and without the length header. Output
//! is appended to the caller's buffer, whose new tail is unspecified after an error. It is exact
//! or an error, never an approximation.
//!
//! The crate does no I/O. Even the rules of a named time zone come from the caller's [`FindZone`].

mod array;
mod date_style;
mod datetime;
mod encoding;
mod escaped;
pub mod expression;
mod extensions;
pub mod filter;
mod float;
mod functions;
mod geometry;
mod identifiers;
mod interval;
mod jsonb;
mod jsonpath;
mod like;
mod money;
mod name;
mod named;
mod narrow;
mod nested;
mod network;
mod numeric;
mod objects;
mod put;
mod range;
mod record;
pub mod relation;
mod scalar;
mod search;
mod settings;
mod types;
mod xml;
mod zone;

pub use date_style::DateStyle;
pub use datetime::{timestamp, timestamptz};
pub use encoding::{CharMap, Encoding};
pub use escaped::{escape, unescape};
pub use extensions::Extension;
pub use float::{float4, float8};
pub use functions::Symbol;
pub use identifiers::{quote_identifier, type_name};
pub use interval::{Interval, interval};
pub use jsonb::json_string;
pub use like::like;
pub use money::MoneyFormat;
pub use name::Name;
pub use numeric::Numeric;
pub use objects::{Naming, Object, Objects};
pub use put::{Put, quote_tail};
pub use scalar::bytea;
pub use settings::OutputSettings;
pub use types::{Base, Field, Kind, Modifier, SendFunction, Type};
pub use zone::{FindZone, Zone};

pub(crate) use array::Array;

use walrelay_wal::heap::Malformed;
pub use walrelay_wire::Format;
use walrelay_wire::{Oid, PgError, PgResult, Reader, SqlState, Truncated};

/// Appends a value's text, in the server's encoding.
#[inline]
pub fn text(
    ty: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> PgResult<()> {
    write_text(ty, stored, settings, out).map_err(|fault| blame(fault, ty, Format::Text, settings))
}

/// Appends a value's binary form. Strings inside it are in the client's encoding.
#[inline]
pub fn binary(
    ty: &Type,
    stored: &[u8],
    settings: &OutputSettings,
    out: &mut Vec<u8>,
) -> PgResult<()> {
    write_binary(ty, stored, settings, out)
        .map_err(|fault| blame(fault, ty, Format::Binary, settings))
}

/// Names the type inside `ty` that is not supported, if that is the fault.
#[cold]
fn blame(fault: Fault, ty: &Type, format: Format, settings: &OutputSettings) -> PgError {
    match (&fault, supported(ty, format, settings)) {
        (Fault::Unsupported(_), Err(innermost)) => innermost,
        _ => fault.explain(ty),
    }
}

/// Whether every value of a type can be printed. The error names the innermost type that cannot.
pub fn supported(ty: &Type, format: Format, settings: &OutputSettings) -> PgResult<()> {
    match &ty.kind {
        Kind::Unknown => Err(UNKNOWN_FORMAT.explain(ty)),
        _ if format == Format::Binary && ty.send == SendFunction::Unknown => {
            Err(UNKNOWN_SEND.explain(ty))
        }
        Kind::Base(base) => scalar::supported(*base, format, settings).map_err(|f| f.explain(ty)),
        Kind::Enum(_) | Kind::Named(_) => Ok(()),
        Kind::Array(inner)
        | Kind::Domain { base: inner, .. }
        | Kind::Range(inner)
        | Kind::Multirange(inner) => supported(inner, format, settings),
        Kind::Composite(fields) => fields
            .iter()
            .filter_map(|field| field.ty.as_ref())
            .try_for_each(|ty| supported(ty, format, settings)),
    }
}

#[inline]
fn write_text(ty: &Type, stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    match &ty.kind {
        Kind::Base(base) => scalar::text(*base, stored, settings, out),
        Kind::Enum(labels) => label(labels, stored).map(|label| out.put(label)),
        Kind::Array(element) => array::text(element, stored, settings, out),
        Kind::Domain { base, .. } => write_text(base, stored, settings, out),
        Kind::Range(subtype) => range::text(subtype, stored, settings, out),
        Kind::Multirange(range) => range::multi_text(range, stored, settings, out),
        Kind::Composite(fields) => record::text(fields, stored, settings, out),
        Kind::Named(objects) => objects.text(stored, settings, out),
        Kind::Unknown => Err(UNKNOWN_FORMAT),
    }
}

#[inline]
fn write_binary(ty: &Type, stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    match ty.send {
        SendFunction::Usual => {}
        SendFunction::Of(base) => return scalar::binary(base, stored, settings, out),
        SendFunction::Absent => return Err(no_send_function(ty, settings).into()),
        SendFunction::Unknown => return Err(UNKNOWN_SEND),
    }
    // PostgreSQL looks the function up even for an empty one.
    if let Kind::Array(inner) | Kind::Range(inner) = &ty.kind
        && inner.send == SendFunction::Absent
    {
        return Err(no_send_function(inner, settings).into());
    }
    match &ty.kind {
        Kind::Base(base) => scalar::binary(*base, stored, settings, out),
        Kind::Enum(labels) => settings.send(label(labels, stored)?, out),
        Kind::Array(element) => array::binary(element, stored, settings, out),
        Kind::Domain { base, .. } => write_binary(base, stored, settings, out),
        Kind::Range(subtype) => range::binary(subtype, stored, settings, out),
        Kind::Multirange(range) => range::multi_binary(range, stored, settings, out),
        Kind::Composite(fields) => record::binary(fields, stored, settings, out),
        Kind::Named(objects) => objects.binary(stored, out),
        Kind::Unknown => Err(UNKNOWN_FORMAT),
    }
}

#[cold]
fn no_send_function(ty: &Type, settings: &OutputSettings) -> PgError {
    let mut message = b"no binary output function available for type ".to_vec();
    type_name(ty, None, settings, &mut message);
    PgError::new(SqlState::UNDEFINED_FUNCTION, escape(&message))
}

fn label<'a>(labels: &'a [(Oid, Name)], stored: &[u8]) -> Result<&'a [u8], Fault> {
    let oid = Oid(Reader::new(stored).u32()?);
    let found = labels.binary_search_by_key(&oid, |(oid, _)| *oid);
    Ok(&labels[found.map_err(|_| Fault::Malformed)?].1)
}

type Written = Result<(), Fault>;

/// Why a value was not printed. The entry points add the name of its type.
#[derive(Debug)]
pub(crate) enum Fault {
    Malformed,
    /// Completes the sentence "walrelay cannot print type x: ...".
    Unsupported(&'static str),
    Other(PgError),
}

const UNKNOWN_FORMAT: Fault = Fault::Unsupported("its stored format is not known");
const UNKNOWN_SEND: Fault = Fault::Unsupported("its send function is not known, only its text");

impl Fault {
    #[cold]
    pub(crate) fn explain(self, ty: &Type) -> PgError {
        let name = format!("{}.{}", ty.namespace, ty.name);
        match self {
            Fault::Malformed => PgError::new(
                SqlState::DATA_CORRUPTED,
                format!("a stored value of type {name} is malformed"),
            ),
            Fault::Unsupported(reason) => PgError::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                format!("walrelay cannot print type {name}: {reason}"),
            ),
            Fault::Other(error) => error,
        }
    }
}

impl From<Truncated> for Fault {
    fn from(_: Truncated) -> Fault {
        Fault::Malformed
    }
}

impl From<Malformed> for Fault {
    fn from(_: Malformed) -> Fault {
        Fault::Malformed
    }
}

impl From<PgError> for Fault {
    fn from(error: PgError) -> Fault {
        Fault::Other(error)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use walrelay_wire::PgVersion;

    fn settings() -> OutputSettings {
        OutputSettings::new(PgVersion::V18, Encoding::UTF8)
    }

    /// Each base type, alone and inside each kind of container.
    fn every_type() -> Vec<Type> {
        let mut bases: Vec<Type> = (0..6000)
            .filter_map(|oid| Type::builtin(Oid(oid)))
            .collect();
        let like_text = |kind| Type {
            kind,
            ..Type::builtin(Oid(25)).unwrap()
        };
        bases.extend(Extension::all().map(|known| like_text(Kind::Base(Base::Extension(known)))));
        let mut types = bases.clone();
        for base in bases.into_iter().map(Arc::new) {
            let range = like_text(Kind::Range(base.clone()));
            let field = Field::new(base.clone());
            types.push(like_text(Kind::Array(base)));
            types.push(like_text(Kind::Multirange(Arc::new(range.clone()))));
            types.push(like_text(Kind::Composite(vec![field; 2])));
            types.push(range);
        }
        types
    }

    proptest! {
        #[test]
        fn damaged_values_fail_without_a_panic(
            stored in prop::collection::vec(
                prop_oneof![6 => Just(0u8), 3 => 0u8..9, 1 => Just(255u8), 2 => any::<u8>()],
                0..80,
            )
        ) {
            let settings = settings();
            for ty in every_type() {
                for write in [text, binary] {
                    if let Err(error) = write(&ty, &stored, &settings, &mut Vec::new()) {
                        prop_assert!(error.message.contains(&ty.name.to_string()), "{error}");
                    }
                }
            }
        }
    }

    #[test]
    fn the_innermost_unsupported_type_is_named() {
        let unknown = Type {
            namespace: "public".into(),
            name: "raster".into(),
            kind: Kind::Unknown,
            ..Type::builtin(Oid(25)).unwrap()
        };
        let array = Type {
            name: "_raster".into(),
            kind: Kind::Array(Arc::new(unknown.clone())),
            ..unknown
        };
        assert_eq!(
            supported(&array, Format::Text, &settings())
                .unwrap_err()
                .message,
            "walrelay cannot print type public.raster: its stored format is not known"
        );
    }
}
