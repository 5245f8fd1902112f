use std::collections::HashSet;
use std::sync::Arc;

use walrelay_values::relation::{Column, Missing, Relation, ReplicaIdentity};
use walrelay_values::{Base, Extension, Field, Kind, SendFunction, Type};
use walrelay_wire::Oid;

use super::Definition;

/// A partition with a column of each kind of type, as version 1 stored it.
const VERSION_1: &str = include_str!("version-1.json");

fn table(content: &[u8]) -> Option<Relation> {
    Definition::parse(content)?.table
}

fn old() -> Relation {
    table(VERSION_1.as_bytes()).unwrap()
}

fn table_of(ty: Arc<Type>) -> Relation {
    Relation {
        columns: vec![Column::new("c", ty)],
        ..Relation::default()
    }
}

fn composite(inner: &Arc<Type>, width: usize, missing: Missing) -> Arc<Type> {
    let field = Field {
        missing,
        ..Field::new(inner.clone())
    };
    Arc::new(Type {
        kind: Kind::Composite(vec![field; width]),
        ..Type::clone(inner)
    })
}

fn int4() -> Arc<Type> {
    Type::builtin(Oid(23)).unwrap().into()
}

#[test]
fn version_1_is_read_whole() {
    let table = old();
    assert_eq!(table.name.as_ref(), "l\u{e9}af".as_bytes());
    assert_eq!(table.identity, ReplicaIdentity::Default);
    assert_eq!(table.ancestors[0].name, "root");
    let stored = Definition::parse(VERSION_1.as_bytes()).unwrap();
    assert_eq!(stored.publications.unwrap(), ["other", "p"]);
    assert_eq!(table.publications[0].level, 1);
    assert_eq!(table.publications[0].columns, Some(vec![1]));
    assert!(table.publications[0].filter.is_some());
    let column = |name: &str| table.columns.iter().find(|c| c.name == name).unwrap();
    let ty = |name| column(name).ty.as_deref().unwrap();
    assert!(column("id").identity_key && column("id").not_null);
    assert_eq!(column("late").missing, Missing::Value(vec![7, 0, 0, 0]));
    assert_eq!(ty("amount").base_type().kind, Kind::Base(Base::Numeric));
    assert_eq!(ty("right").send, SendFunction::Absent);
    assert_eq!(ty("id").send, SendFunction::Usual);
    assert!(matches!(&ty("mood").kind, Kind::Enum(labels) if labels[1].1 == "glad"));
    assert!(matches!(&ty("pair").kind, Kind::Composite(fields) if fields[1].ty.is_none()));
    assert!(matches!(&ty("named").kind, Kind::Named(objects) if objects.named[0].name == "root"));
    assert!(matches!(ty("spans").kind, Kind::Multirange(_)));
    assert_eq!(ty("odd").kind, Kind::Unknown);
}

#[test]
fn version_2_gives_back_what_it_was_given_and_notices_a_cut() {
    let late = table_of(composite(&int4(), 2, Missing::Value(vec![1; 200])));
    for relation in [old(), late] {
        let content = Definition::of(&relation).content;
        assert_eq!(table(&content), Some(relation));
        assert!((0..content.len()).all(|len| table(&content[..len]).is_none()));
    }
    let content = Definition::of_publications(&["a".into(), "bc".into()]).content;
    assert_eq!(content, b"p\x02\x01a\x02bc");
    assert_eq!(
        Definition::parse(&content).unwrap().publications.unwrap(),
        ["a", "bc"]
    );
}

#[test]
fn the_word_of_an_extensions_type_stands_for_nothing_else() {
    for base in Extension::all().map(Base::Extension) {
        let relation = table_of(Arc::new(Type {
            kind: Kind::Base(base),
            send: SendFunction::Of(base),
            ..Type::clone(&int4())
        }));
        assert_eq!(table(&Definition::of(&relation).content), Some(relation));
    }
    let words: HashSet<_> = Extension::all().map(Extension::word).collect();
    assert_eq!(words.len(), Extension::all().count());
    assert!(words.is_superset(&["Hstore", "Ltree", "Vector"].into()));
}

#[test]
fn version_2_has_these_bytes() {
    assert_eq!(
        Definition::of(&table_of(int4())).content,
        b"\x02\x01\x17\x0apg_catalog\x04int4\x05\x03Int,\0\x05Usual\x05Usualb\x04Int4\
          \0\0\0\x05Table\x07Default\0\x01\0\x01c\x01\0\x05\x03Int\x02Non\0\0"
    );
}

#[test]
fn a_type_that_would_take_too_long_to_walk_is_damage() {
    for (width, depth, is_read) in [(1, 64, true), (1, 65, false), (2, 18, true), (2, 40, false)] {
        let nested = (0..depth).fold(int4(), |inner, _| composite(&inner, width, Missing::Null));
        let content = Definition::of(&table_of(nested)).content;
        assert!(content.len() < 100 * depth);
        assert_eq!(table(&content).is_some(), is_read);
    }
}
