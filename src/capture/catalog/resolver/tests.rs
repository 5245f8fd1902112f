//! Cached definitions against ones built from scratch, under random DDL.

use fastrand::Rng;
use walrelay_wire::Lsn;

use super::*;
use crate::capture::catalog::history::Write;
use crate::capture::catalog::rows::{self, Attribute, Row};

const FIRST: u32 = 20_000;
/// Each catalog's rows have this many OIDs to choose from, so that they often refer to each other.
const OIDS: u32 = 4;
const REGCLASS: Oid = Oid(2205);

fn file(number: u32) -> RelFile {
    let (tablespace, database, number) = (Oid(0), Oid(5), Oid(number));
    RelFile {
        tablespace,
        database,
        number,
    }
}

fn table(oid: u32) -> Class {
    Class {
        oid: Oid(oid),
        relfilenode: Oid(oid),
        relpersistence: b'p',
        relkind: b'r',
        ..Class::default()
    }
}

/// A row of one of the catalogs that definitions are built from. Rows refer only to higher OIDs
/// of their own catalog, which rules out cycles.
fn random_row(rng: &mut Rng) -> Row {
    let [oid, other, third] = [(); 3].map(|()| Oid(FIRST + rng.u32(..OIDS)));
    let later = Oid(oid.0 + rng.u32(1..3));
    let (name, flag): (Name, _) = (["a", "b"][rng.usize(..2)].into(), rng.bool());
    let ty = if rng.u8(..6) == 0 { REGCLASS } else { later };
    match rng.u8(..13) {
        0 | 1 => Row::Class(Class {
            relname: name,
            relnamespace: other,
            relfilenode: third,
            relkind: b"rrp"[rng.usize(..3)],
            relispartition: flag,
            relreplident: b'd',
            ..table(oid.0)
        }),
        2 | 3 => Row::Attribute(Attribute {
            attrelid: oid,
            attnum: 1 + i16::from(rng.u8(..4) == 0),
            attname: name,
            atttypid: ty,
            ..Default::default()
        }),
        4 | 5 => Row::Type(rows::Type {
            oid: if ty == REGCLASS { ty } else { oid },
            typname: name,
            typnamespace: other,
            typtype: if ty == REGCLASS {
                b'b'
            } else {
                b"cderm"[rng.usize(..5)]
            },
            typrelid: oid,
            typbasetype: later,
            ..Default::default()
        }),
        6 => Row::Namespace(rows::Namespace { oid, nspname: name }),
        7 if flag => Row::Enum(rows::Enum {
            enumtypid: oid,
            oid: other,
            enumlabel: name,
        }),
        7 => Row::Range(rows::Range {
            rngtypid: oid,
            rngsubtype: later,
            rngmultitypid: Oid(oid.0 - 1),
        }),
        8 => Row::Index(rows::Index {
            indrelid: oid,
            indexrelid: other,
            indnkeyatts: 1,
            indisprimary: flag,
            indisvalid: true,
            indislive: true,
            indkey: vec![1],
            ..Default::default()
        }),
        9 => Row::Inherits(rows::Inherits {
            inhrelid: oid,
            inhparent: later,
            ..Default::default()
        }),
        10 => Row::Publication(rows::Publication {
            oid,
            pubname: name,
            puballtables: rng.u8(..4) == 0,
            pubviaroot: flag,
            ..Default::default()
        }),
        11 => Row::PublishedRel(rows::PublishedRel {
            prrelid: oid,
            prpubid: other,
            prqual: flag.then_some(name),
            prattrs: None,
        }),
        _ => Row::PublishedSchema(rows::PublishedSchema {
            pnnspid: oid,
            pnpubid: other,
        }),
    }
}

/// The steps that write `row`, or delete it.
fn writes(top: Xid, xid: Xid, row: Row, keep: bool) -> Vec<Step> {
    let step = |(key, row)| {
        let (lsn, row) = (Lsn::INVALID, keep.then_some(row));
        let write = Write { lsn, xid, key, row };
        Step::Write { top, write }
    };
    row.entries().into_iter().map(step).collect()
}

#[test]
fn cached_definitions_equal_those_built_from_scratch() {
    let mut tables = 0;
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let (mut state, mut cached) = (CatalogState::default(), Resolver::new(PgVersion::V18));
        for round in 0..1000 {
            let top = Xid(10 * rng.u32(1..4));
            let sub = Xid(top.0 + 1);
            let xid = if state.top_of(sub).is_some() || rng.u8(..4) == 0 {
                sub
            } else {
                top
            };
            let steps = match rng.u8(..16) {
                0..3 => vec![Step::Commit(vec![top, sub])],
                3 => vec![Step::Abort(vec![top, sub])],
                4 => vec![Step::Abort(vec![sub])],
                _ => writes(top, xid, random_row(&mut rng), rng.u8(..6) > 0),
            };
            steps
                .into_iter()
                .for_each(|step| cached.apply(&mut state, step));
            if rng.u8(..50) == 0 {
                cached.sweep(&state);
            }
            for _ in 0..3 {
                let (top, file) = (Xid(10 * rng.u32(..4)), file(FIRST + rng.u32(..OIDS)));
                let mut fresh = Resolver::new(PgVersion::V18);
                let expected = fresh.by_file(&state, top, file);
                tables += usize::from(matches!(expected, Ok(Target::Table(_))));
                assert_eq!(
                    cached.by_file(&state, top, file),
                    expected,
                    "seed {seed}, {round}"
                );
                let names = fresh.publication_names(&state, top);
                assert_eq!(cached.publication_names(&state, top), names);
            }
        }
    }
    assert!(tables > 10_000, "{tables}");
}

#[test]
fn ddl_on_one_table_leaves_the_definition_of_another_cached() {
    let (mut state, mut resolver) = (CatalogState::default(), Resolver::new(PgVersion::V18));
    state.seed(Row::Class(table(FIRST)));
    let mut builds = 0;
    for top in (1..=10).map(Xid) {
        let steps = writes(top, top, Row::Class(table(FIRST + top.0)), true);
        for step in steps.into_iter().chain([Step::Commit(vec![top])]) {
            resolver.apply(&mut state, step);
            resolver.by_file(&state, top, file(FIRST)).unwrap();
            builds += resolver.latest.tables.drain().count();
        }
    }
    assert_eq!(builds, 1);
}
