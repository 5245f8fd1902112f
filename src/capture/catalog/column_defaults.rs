//! Builds a column's default from its row of `pg_attrdef` and the objects that it names.

use std::collections::BTreeSet;
use std::sync::Arc;

use walrelay_values::expression::{self, ColumnDefault, Names, Qualified};
use walrelay_values::{Kind, Name, Naming, Object, Objects, Type};
use walrelay_wire::Oid;

use super::objects::schema_name;
use super::resolver::Builder;
use super::rows::{self, Attribute, AttributeDefault, Class, Collation, Function, Operator};
use super::rows::{Space, Stored, Table};
use super::types::Allowance;
use super::view::View;

const REGCLASS: Oid = Oid(2205);

impl Builder<'_> {
    /// The types in it count against `allowance`.
    pub fn column_default(
        &mut self,
        column: &Attribute,
        allowance: &mut Allowance,
    ) -> ColumnDefault {
        if column.attisdropped || column.attgenerated != 0 || column.has_default == Some(false) {
            return ColumnDefault::None;
        }
        let row = (self.view).pair::<AttributeDefault>(column.attrelid, Oid(column.attnum as u32));
        let Some(tree) = row.and_then(|row| row.adbin.as_ref()) else {
            return ColumnDefault::not_kept();
        };
        let version = self.version;
        let mut names = Lookup {
            builder: self,
            allowance,
        };
        expression::deparse(tree, version, &mut names)
    }
}

struct Lookup<'a, 'b> {
    builder: &'a mut Builder<'b>,
    allowance: &'a mut Allowance,
}

impl Lookup<'_, '_> {
    /// `describe` gives a row's schema, its name, and what else a row must share in order to hide
    /// it. Finding those reads the whole catalog, so the answer is cached.
    fn qualified<T: Stored, R: PartialEq>(
        &mut self,
        oid: Oid,
        describe: fn(&T) -> (Oid, &Name, R),
    ) -> Option<Qualified> {
        let find = |builder: &mut Builder<'_>| {
            let view = builder.view;
            let (schema, name, rest) = describe(view.get(oid)?);
            let homonyms = view.all().map(describe);
            let homonyms =
                homonyms.filter(|other| other.1 == name && other.0 != schema && other.2 == rest);
            Some(Qualified {
                schema: schema_name(view, schema),
                name: name.clone(),
                homonyms: homonyms.map(|other| schema_name(view, other.0)).collect(),
            })
        };
        let key: (Table, Oid) = (T::TABLE, oid);
        self.builder.cached(|kinds| &mut kinds.names, key, find)
    }
}

impl Names for Lookup<'_, '_> {
    fn ty(&mut self, oid: Oid, stored: Option<&[u8]>) -> Option<Arc<Type>> {
        let view = self.builder.view;
        let relation =
            stored.and_then(|stored| Some(Oid(u32::from_le_bytes(stored.try_into().ok()?))));
        let listed = match relation {
            _ if oid != REGCLASS => None,
            Some(relation) => with_homonyms(view, relation),
            None => Some(Vec::new()),
        };
        if let Some(named) = listed {
            // Every `serial` column comes here. With the list of all relations that this type
            // otherwise has, its table's definition would be built anew after any DDL.
            let objects = Objects {
                naming: Naming::Relation,
                named,
                types: Vec::new(),
            };
            let row = view.get::<rows::Type>(oid)?;
            return Some(Arc::new(Type {
                oid,
                name: row.typname.clone(),
                homonyms: super::types::homonyms(view, row),
                kind: Kind::Named(objects),
                ..Type::builtin(Oid(26))?
            }));
        }
        let (mut ty, parts) = self.builder.type_at(oid, 0);
        if ty.listed_objects() > 0 {
            let mut named = BTreeSet::new();
            stored
                .map_or(Ok(()), |stored| ty.named_by(stored, &mut named))
                .ok()?;
            ty = ty.narrowed(&named);
        }
        self.allowance.spend(parts).then_some(ty)
    }

    fn field(&mut self, ty: Oid, number: u32) -> Option<Name> {
        let view = self.builder.view;
        let field = view.pair::<Attribute>(view.get::<rows::Type>(ty)?.typrelid, Oid(number));
        Some(field?.attname.clone())
    }

    fn function(&mut self, oid: Oid) -> Option<Qualified> {
        self.qualified(oid, |row: &Function| {
            (row.pronamespace, &row.proname, row.proargtypes.clone())
        })
    }

    fn operator(&mut self, oid: Oid) -> Option<Qualified> {
        self.qualified(oid, |row: &Operator| {
            (row.oprnamespace, &row.oprname, (row.oprleft, row.oprright))
        })
    }

    fn collation(&mut self, oid: Oid) -> Option<Qualified> {
        self.qualified(oid, |row: &Collation| {
            (row.collnamespace, &row.collname, ())
        })
    }
}

/// A sequence, and the sequences and tables that share its name, in order of OID.
fn with_homonyms(view: View<'_>, oid: Oid) -> Option<Vec<Object>> {
    let name = &view
        .get::<Class>(oid)
        .filter(|class| class.relkind == b'S')?
        .relname;
    let hash = rows::name_hash(name);
    let tables = view.linked::<rows::Type>(Space::TypeByName, hash);
    let tables = tables.filter_map(|ty| view.get::<Class>(ty.typrelid));
    let all = tables.chain(view.linked(Space::TypeByName, hash));
    let object = |class: &Class| Object {
        oid: class.oid,
        schema: schema_name(view, class.relnamespace),
        name: class.relname.clone(),
        ..Object::default()
    };
    let mut objects = Vec::from_iter(all.filter(|class| class.relname == *name).map(object));
    objects.sort_by_key(|object| object.oid);
    Some(objects).filter(|objects| objects.iter().any(|object| object.oid == oid))
}
