//! The types of catalog columns, read from a stored tuple or from the text that SQL returns.

use walrelay_values::Name;
use walrelay_values::relation::Missing;
use walrelay_wire::{Oid, Reader};

/// What comes before the elements in a one-dimensional array without nulls.
const ARRAY_HEADER: usize = 20;

/// A null, and a column that this version lacks, read as the default. `None` is a malformed value.
pub trait Field: Default {
    fn from_stored(bytes: &[u8]) -> Option<Self>;
    fn from_text(text: &[u8]) -> Option<Self>;
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Field for $int {
            fn from_stored(bytes: &[u8]) -> Option<Self> {
                bytes.try_into().ok().map(<$int>::from_le_bytes)
            }

            fn from_text(text: &[u8]) -> Option<Self> {
                str::from_utf8(text).ok()?.parse().ok()
            }
        }
    )*};
}

integers!(i16, i32, u32);

impl Field for Oid {
    fn from_stored(bytes: &[u8]) -> Option<Oid> {
        u32::from_stored(bytes).map(Oid)
    }

    fn from_text(text: &[u8]) -> Option<Oid> {
        u32::from_text(text).map(Oid)
    }
}

impl Field for bool {
    fn from_stored(bytes: &[u8]) -> Option<bool> {
        Some(bytes != [0])
    }

    fn from_text(text: &[u8]) -> Option<bool> {
        Some(text == b"t")
    }
}

/// The type `"char"`, which SQL prints as nothing when it is zero.
impl Field for u8 {
    fn from_stored(bytes: &[u8]) -> Option<u8> {
        bytes.first().copied()
    }

    fn from_text(text: &[u8]) -> Option<u8> {
        Some(text.first().copied().unwrap_or(0))
    }
}

/// The types `name`, which is padded with zeros, `text` and `pg_node_tree`.
impl Field for Name {
    fn from_stored(bytes: &[u8]) -> Option<Name> {
        Some(Reader::new(bytes).cstr().unwrap_or(bytes).into())
    }

    fn from_text(text: &[u8]) -> Option<Name> {
        Some(text.into())
    }
}

/// The type `bytea` in a TOAST table, which SQL is never asked for.
impl Field for Box<[u8]> {
    fn from_stored(bytes: &[u8]) -> Option<Self> {
        Some(bytes.into())
    }

    fn from_text(_: &[u8]) -> Option<Self> {
        None
    }
}

impl<T: Field> Field for Option<T> {
    fn from_stored(bytes: &[u8]) -> Option<Self> {
        T::from_stored(bytes).map(Some)
    }

    fn from_text(text: &[u8]) -> Option<Self> {
        T::from_text(text).map(Some)
    }
}

/// The types `int2vector` and `oidvector`.
impl<T: Field> Field for Vec<T> {
    fn from_stored(bytes: &[u8]) -> Option<Self> {
        let elements = bytes.get(ARRAY_HEADER..).unwrap_or_default();
        elements
            .chunks(size_of::<T>())
            .map(T::from_stored)
            .collect()
    }

    fn from_text(text: &[u8]) -> Option<Self> {
        let words = text
            .split(|&byte| byte == b' ')
            .filter(|word| !word.is_empty());
        words.map(T::from_text).collect()
    }
}

/// `attmissingval`, an array of one element. The value kept here still has its varlena header.
/// Text does not tell the stored form, so the bootstrap asks for that separately.
impl Field for Missing {
    fn from_stored(bytes: &[u8]) -> Option<Missing> {
        Some(Missing::Value(bytes.get(ARRAY_HEADER..)?.into()))
    }

    fn from_text(_: &[u8]) -> Option<Missing> {
        Some(Missing::Unknown)
    }
}
