//! Names catalog objects, and lists those that the `reg*` types and `aclitem` can name.

use walrelay_values::{Base, Name, Naming, Object, Objects};
use walrelay_wire::Oid;

use super::rows::{self, Stored};
use super::view::View;

pub fn schema_name(view: View<'_>, oid: Oid) -> Name {
    view.get::<rows::Namespace>(oid)
        .map(|schema| schema.nspname.clone())
        .unwrap_or_default()
}

/// Other types can have an element type too, for subscripting.
pub fn is_array(view: View<'_>, row: &rows::Type) -> bool {
    view.get::<rows::Type>(row.typelem)
        .is_some_and(|element| element.typarray == row.oid)
}

pub fn list(view: View<'_>, naming: Naming) -> Objects {
    let takes_arguments = matches!(
        naming,
        Naming::FunctionWithArguments | Naming::OperatorWithArguments
    );
    let types = if takes_arguments {
        named(view, Naming::Type)
    } else {
        Vec::new()
    };
    Objects {
        naming,
        named: named(view, naming),
        types,
    }
}

fn named(view: View<'_>, naming: Naming) -> Vec<Object> {
    fn each<T: Stored>(view: View<'_>, describe: impl Fn(&T) -> Object) -> Vec<Object> {
        view.all().map(describe).collect()
    }
    let object = |oid, schema, name: &Name| Object {
        oid,
        schema: schema_name(view, schema),
        name: name.clone(),
        ..Object::default()
    };
    match naming {
        Naming::Relation => each(view, |row: &rows::Class| {
            object(row.oid, row.relnamespace, &row.relname)
        }),
        Naming::Type => each(view, |row: &rows::Type| Object {
            types: Vec::from_iter(
                (Base::builtin(row.oid).is_none() && is_array(view, row)).then_some(row.typelem),
            ),
            ..object(row.oid, row.typnamespace, &row.typname)
        }),
        Naming::Function | Naming::FunctionWithArguments => {
            each(view, |row: &rows::Function| Object {
                types: row.proargtypes.clone(),
                ..object(row.oid, row.pronamespace, &row.proname)
            })
        }
        Naming::Operator | Naming::OperatorWithArguments => {
            each(view, |row: &rows::Operator| Object {
                types: vec![row.oprleft, row.oprright],
                ..object(row.oid, row.oprnamespace, &row.oprname)
            })
        }
        Naming::SearchConfiguration => each(view, |row: &rows::SearchConfiguration| {
            object(row.oid, row.cfgnamespace, &row.cfgname)
        }),
        Naming::SearchDictionary => each(view, |row: &rows::SearchDictionary| {
            object(row.oid, row.dictnamespace, &row.dictname)
        }),
        Naming::Collation => each(view, |row: &rows::Collation| Object {
            encoding: Some(row.collencoding).filter(|encoding| *encoding >= 0),
            ..object(row.oid, row.collnamespace, &row.collname)
        }),
        Naming::Schema => each(view, |row: &rows::Namespace| {
            object(row.oid, Oid(0), &row.nspname)
        }),
        Naming::Role | Naming::Grant => each(view, |row: &rows::Role| {
            object(row.oid, Oid(0), &row.rolname)
        }),
    }
}
