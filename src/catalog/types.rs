//! Builds self-contained type descriptions from catalog rows.

use std::sync::Arc;

use foldhash::HashMap;
use walrelay_proto::Oid;
use walrelay_proto::values::{Align, Base, Field, Kind, Name, Naming, Type};

use super::history::View;
use super::objects;
use super::rows::{self, Attribute, Enum, Function, Namespace, Range, Space};

/// Types nested deeper count as unknown, which bounds the recursion of all that reads them.
const MAX_DEPTH: usize = 20;

/// The types built from one view of the catalogs, each with how deeply it nests.
#[derive(Default)]
pub struct Types {
    built: HashMap<Oid, (Arc<Type>, usize)>,
}

pub fn schema_name(view: View<'_>, oid: Oid) -> Name {
    view.get::<Namespace>(oid)
        .map(|schema| schema.nspname.clone())
        .unwrap_or_default()
}

impl Types {
    /// `None` for a dropped column.
    pub fn of_attribute(&mut self, view: View<'_>, attribute: &Attribute) -> Option<Arc<Type>> {
        (!attribute.attisdropped).then(|| self.build(view, attribute.atttypid, 0).0)
    }

    fn build(&mut self, view: View<'_>, oid: Oid, depth: usize) -> (Arc<Type>, usize) {
        if let Some(built) = self
            .built
            .get(&oid)
            .filter(|(_, height)| depth + height <= MAX_DEPTH)
        {
            return built.clone();
        }
        let Some(row) = view.get::<rows::Type>(oid) else {
            return (Arc::new(absent(oid)), 0);
        };
        let (kind, height) = match depth < MAX_DEPTH {
            true => self.kind(view, row, depth),
            false => (Kind::Unknown, 1),
        };
        let alike = view.linked::<rows::Type>(Space::TypeByName, rows::name_hash(&row.typname));
        let homonyms = alike.filter(|other| other.oid != oid && other.typname == row.typname);
        let ty = Arc::new(Type {
            oid,
            namespace: schema_name(view, row.typnamespace),
            name: row.typname.clone(),
            len: row.typlen,
            align: rows::align(row.typalign),
            by_val: row.typbyval,
            delimiter: row.typdelim,
            homonyms: homonyms
                .map(|other| schema_name(view, other.typnamespace))
                .collect(),
            kind,
        });
        // One that was cut short would be whole nearer the top.
        if depth + height <= MAX_DEPTH {
            self.built.insert(oid, (ty.clone(), height));
        }
        (ty, height)
    }

    fn kind(&mut self, view: View<'_>, row: &rows::Type, depth: usize) -> (Kind, usize) {
        let mut height = 0;
        let mut inner = |oid| {
            let (ty, below) = self.build(view, oid, depth + 1);
            height = height.max(below + 1);
            ty
        };
        let kind = match row.typtype {
            b'b' if let Some(naming) = Naming::of_type(row.oid) => {
                Some(Kind::Named(objects::list(view, naming)))
            }
            b'b' => match Base::builtin(row.oid) {
                Some(base) => Some(Kind::Base(base)),
                None if is_array(view, row) => Some(Kind::Array(inner(row.typelem))),
                None => view
                    .get::<Function>(row.typoutput)
                    .and_then(|output| Base::extension(&output.probin, &output.prosrc))
                    .map(Kind::Base),
            },
            b'e' => {
                let labels = view.under::<Enum>(row.oid);
                Some(Kind::Enum(
                    labels
                        .map(|label| (label.oid, label.enumlabel.clone()))
                        .collect(),
                ))
            }
            b'd' => Some(Kind::Domain {
                base: inner(row.typbasetype),
                typmod: row.typtypmod,
            }),
            b'r' => view
                .get::<Range>(row.oid)
                .map(|range| Kind::Range(inner(range.rngsubtype))),
            b'm' => view
                .linked::<Range>(Space::RangeByMultirange, row.oid.0)
                .next()
                .map(|range| Kind::Multirange(inner(range.rngtypid))),
            b'c' => {
                let fields = view
                    .under::<Attribute>(row.typrelid)
                    .map(|attribute| Field {
                        ty: (!attribute.attisdropped).then(|| inner(attribute.atttypid)),
                        len: attribute.attlen,
                        align: rows::align(attribute.attalign),
                    });
                Some(Kind::Composite(fields.collect()))
            }
            _ => None,
        };
        (kind.unwrap_or(Kind::Unknown), height)
    }
}

/// Other types can have an element type too, for subscripting.
pub fn is_array(view: View<'_>, row: &rows::Type) -> bool {
    view.get::<rows::Type>(row.typelem)
        .is_some_and(|element| element.typarray == row.oid)
}

fn absent(oid: Oid) -> Type {
    Type {
        oid,
        namespace: Name::default(),
        name: oid.to_string().as_str().into(),
        len: -1,
        align: Align::Int,
        by_val: false,
        delimiter: b',',
        homonyms: Vec::new(),
        kind: Kind::Unknown,
    }
}
