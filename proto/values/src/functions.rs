//! Recognises the functions that a base type of an extension or a user names in the catalogs.
//!
//! Such a type may borrow any function of PostgreSQL or of an extension, each on its own, so its
//! text, its binary form and its modifier are looked up one by one.

use crate::types::BUILTIN;
use crate::{Base, Extension, Modifier, Naming};

/// A function in C: its `probin`, which is empty for PostgreSQL's own, and its `prosrc`.
#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    pub library: &'a [u8],
    pub name: &'a [u8],
}

impl<'a> Symbol<'a> {
    /// The name of the built-in type whose function this is, as in `int4out` or `uuid_send`.
    fn builtin_type(self, role: &str) -> Option<&'a str> {
        let name = str::from_utf8(self.name).ok();
        let stem = name.filter(|_| self.library.is_empty())?;
        Some(match stem.strip_suffix(role)?.trim_end_matches('_') {
            "cash" => "money",
            "poly" => "polygon",
            name => name,
        })
    }

    /// The function would misread a value of another width than its own type's.
    fn builtin_format(self, role: &str, len: i16) -> Option<Base> {
        let name = self.builtin_type(role)?;
        let row = BUILTIN.iter().find(|row| (row.1, row.2) == (name, len));
        row.map(|(.., base)| *base)
    }

    fn extension(self, symbol: impl Fn(&Extension) -> Option<&str>) -> Option<Base> {
        let is_named = |known: &Extension| symbol(known).map(str::as_bytes) == Some(self.name);
        let found = Extension::all().find(|known| is_named(known) && known.is_in(self.library));
        found.map(Base::Extension)
    }

    /// The format that this output function prints, for a type that is `len` wide.
    pub fn prints(self, len: i16) -> Option<Base> {
        (self.builtin_format("out", len)).or_else(|| self.extension(|known| Some(known.output.0)))
    }

    /// What this output function names, if it is that of a `reg*` type or of `aclitem`.
    pub fn names(self, len: i16) -> Option<Naming> {
        let naming = Naming::of_type_named(self.builtin_type("out")?)?;
        (len == 4 || naming == Naming::Grant).then_some(naming)
    }

    /// The format whose binary form this send function makes.
    pub fn sends(self, len: i16) -> Option<Base> {
        let naming = self.builtin_type("send").and_then(Naming::of_type_named);
        (naming.filter(|_| len == 4).map(|_| Base::Uint4))
            .or_else(|| self.builtin_format("send", len))
            .or_else(|| self.extension(|known| Some(known.send?.0)))
    }

    /// How this function prints the modifier of a type whose output function prints `base`.
    pub fn modifier(self, base: Option<Base>) -> Modifier {
        match (self.builtin_type("typmodout"), base) {
            (Some("bit" | "varbit"), _) => Modifier::Number,
            (Some("bpchar" | "varchar"), _) => Modifier::Length,
            (Some("numeric"), _) => Modifier::Numeric,
            (Some("interval"), _) => Modifier::Interval,
            (Some("time" | "timestamp"), _) => Modifier::WithoutZone,
            (Some("timetz" | "timestamptz"), _) => Modifier::WithZone,
            (_, Some(Base::Extension(own)))
                if own.is_in(self.library)
                    && (own.modifier).is_some_and(|(name, _)| name.as_bytes() == self.name) =>
            {
                Modifier::Usual
            }
            _ => Modifier::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_counts_only_in_its_own_library_and_width() {
        for (library, name, len, is_known) in [
            ("$libdir/hstore", "hstore_out", -1, true),
            ("/usr/local/lib/vector.so", "vector_out", -1, true),
            ("$libdir/postgis-3.4", "LWGEOM_out", -1, true),
            ("$libdir/postgis_raster-3", "LWGEOM_out", -1, false),
            ("$libdir/vectors", "vector_out", -1, false),
            ("", "int4out", 4, true),
            ("", "int4out", 8, false),
            ("$libdir/mine", "int4out", 4, false),
        ] {
            let symbol = Symbol {
                library: library.as_bytes(),
                name: name.as_bytes(),
            };
            assert_eq!(symbol.prints(len).is_some(), is_known, "{library} {name}");
        }
    }
}
