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

static BASES: LazyLock<Vec<Arc<Type>>> = LazyLock::new(|| {
    let extensions =
        Extension::all().map(|known| variable_length(Kind::Base(Base::Extension(known))));
    (0..6000)
        .filter_map(|oid| Type::builtin(Oid(oid)))
        .chain(extensions)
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

pub fn run(input: &[u8]) {
    let [base, choice, stored @ ..] = input else {
        return;
    };
    let base = BASES[usize::from(*base) % BASES.len()].clone();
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
