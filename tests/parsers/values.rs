//! A stored value of any type, printed under several settings.

use std::sync::{Arc, LazyLock};

use walrelay_values::{
    self as values, Base, Encoding, Extension, Field, Kind, OutputSettings, Type,
};
use walrelay_wire::{Oid, PgVersion};

fn variable_length(kind: Kind) -> Type {
    Type {
        kind,
        ..Type::builtin(Oid(25)).unwrap()
    }
}

fn of_extension(known: &'static Extension) -> Type {
    variable_length(Kind::Base(Base::Extension(known)))
}

static BASES: LazyLock<Vec<Arc<Type>>> = LazyLock::new(|| {
    (0..6000)
        .filter_map(|oid| Type::builtin(Oid(oid)))
        .chain(Extension::all().map(of_extension))
        .map(Arc::new)
        .collect()
});

static SETTINGS: LazyLock<[OutputSettings; 4]> = LazyLock::new(|| {
    let names = [
        "DateStyle",
        "IntervalStyle",
        "TimeZone",
        "extra_float_digits",
        "bytea_output",
    ];
    [
        ["ISO", "postgres", "UTC", "1", "hex"],
        ["SQL, DMY", "sql_standard", "Europe/Dublin", "0", "escape"],
        [
            "Postgres",
            "postgres_verbose",
            "America/St_Johns",
            "-15",
            "hex",
        ],
        ["German", "iso_8601", "Pacific/Apia", "3", "hex"],
    ]
    .map(|texts| {
        let mut settings = OutputSettings::new(PgVersion::V18, Encoding::UTF8);
        for (name, text) in names.into_iter().zip(texts) {
            settings
                .set(name, text, "postgres", walrelay::settings::find_zone)
                .unwrap();
        }
        settings
    })
});

/// An input starts with the word of an extension's type and a colon, which holds as types are added,
/// or else with a byte that picks any type.
fn base_of(input: &[u8]) -> Option<(Arc<Type>, &[u8])> {
    let named = Extension::all().find_map(|known| {
        let rest = input.strip_prefix(known.word().as_bytes())?;
        Some((of_extension(known).into(), rest.strip_prefix(b":")?))
    });
    let (pick, rest) = input.split_first()?;
    named.or_else(|| Some((BASES[usize::from(*pick) % BASES.len()].clone(), rest)))
}

pub fn run(input: &[u8]) {
    let Some((base, [choice, stored @ ..])) = base_of(input) else {
        return;
    };
    let range = || variable_length(Kind::Range(base.clone()));
    let field = Field::new(base.clone());
    let ty = match choice >> 2 {
        1 => variable_length(Kind::Array(base)),
        2 => range(),
        3 => variable_length(Kind::Multirange(Arc::new(range()))),
        4 => variable_length(Kind::Composite(vec![field; 2])),
        _ => Type::clone(&base),
    };
    let typmod = stored.first_chunk().copied().map(i32::from_le_bytes);
    values::type_name(&ty, typmod, &SETTINGS[0], &mut Vec::new());
    for print in [values::text, values::binary] {
        let _ = print(
            &ty,
            stored,
            &SETTINGS[usize::from(choice & 3)],
            &mut Vec::new(),
        );
    }
}
