//! Version 2 of a stored definition: a list of types, and then the tables that refer to them.
//!
//! A type is stored once, after the types that it is made of, and is referred to by its place in
//! the list. docs/formats.md has the layout.

mod default;

use std::sync::Arc;

use bytes::BufMut;
use foldhash::HashMap;
use walrelay_values::expression::ColumnDefault;
use walrelay_values::relation::{Actions, Column, Coverage, Missing, Relation};
use walrelay_values::{Field, Kind, Name, Object, Objects, Type};
use walrelay_wire::{Oid, Reader};

use super::Stored;
use super::names::Named;

/// The first byte of a table's definition, and of a list of publications.
const TABLE: u8 = 2;
const PUBLICATIONS: u8 = b'p';

/// Printing a value recurses through its type. The catalogs give no type that is nearly this deep
/// or, with each use of a part counted, this large.
const MAX_DEPTH: u32 = 64;
const MAX_PARTS: u32 = 1 << 20;

pub fn write(relation: &Relation) -> Vec<u8> {
    let (mut types, mut tables) = (TypeList::default(), Out::default());
    tables.table(relation, &mut types);
    tables.list(&relation.ancestors, |out, ancestor| {
        out.table(ancestor, &mut types)
    });
    tables.list(&relation.publications, Out::coverage);
    let mut out = Out(vec![TABLE]);
    out.number(types.places.len() as u32);
    [out.0, types.stored.0, tables.0].concat()
}

pub fn write_publications(names: &[Name]) -> Vec<u8> {
    let mut out = Out(vec![PUBLICATIONS]);
    out.list(names, Out::name);
    out.0
}

#[derive(Default)]
struct TypeList {
    stored: Out,
    /// Counted from 1. Equal types of one view of the catalogs share their allocation.
    places: HashMap<*const Type, u32>,
}

impl TypeList {
    fn place(&mut self, ty: &Arc<Type>) -> u32 {
        if let Some(&place) = self.places.get(&Arc::as_ptr(ty)) {
            return place;
        }
        let mut out = Out::default();
        out.ty(ty, self);
        self.stored.0.append(&mut out.0);
        let place = self.places.len() as u32 + 1;
        self.places.insert(Arc::as_ptr(ty), place);
        place
    }
}

#[derive(Default)]
struct Out(Vec<u8>);

impl Out {
    /// Seven bits to a byte, the lowest first. A byte's top bit says that more follow.
    fn number(&mut self, mut number: u32) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    /// One more than the number, which makes the frequent -1 short.
    fn signed(&mut self, number: impl Into<i32>) {
        self.number(number.into().wrapping_add(1) as u32);
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u32);
        self.0.put_slice(bytes);
    }

    fn name(&mut self, name: &Name) {
        self.bytes(name);
    }

    fn word(&mut self, named: impl Named) {
        self.bytes(named.word().as_bytes());
    }

    fn flags<const N: usize>(&mut self, flags: [bool; N]) {
        let bits = flags
            .iter()
            .rev()
            .fold(0, |bits, &on| bits << 1 | u8::from(on));
        self.0.push(bits);
    }

    fn list<T>(&mut self, items: &[T], mut put: impl FnMut(&mut Out, &T)) {
        self.number(items.len() as u32);
        items.iter().for_each(|item| put(self, item));
    }

    /// Zero stands for a dropped column's.
    fn reference(&mut self, ty: Option<&Arc<Type>>, types: &mut TypeList) {
        self.number(ty.map_or(0, |ty| types.place(ty)));
    }

    fn missing(&mut self, missing: &Missing) {
        match missing {
            Missing::Null => self.0.push(b'n'),
            Missing::Unknown => self.0.push(b'?'),
            Missing::Value(value) => {
                self.0.push(b'v');
                self.bytes(value);
            }
        }
    }

    fn ty(&mut self, ty: &Type, types: &mut TypeList) {
        self.number(ty.oid.0);
        self.name(&ty.namespace);
        self.name(&ty.name);
        self.signed(ty.len);
        self.word(ty.align);
        self.0.push(ty.delimiter);
        self.list(&ty.homonyms, Out::name);
        self.word(ty.send);
        self.word(ty.modifier);
        let mut around = |out: &mut Out, tag, inner| {
            out.0.push(tag);
            out.reference(Some(inner), types);
        };
        match &ty.kind {
            Kind::Base(base) => {
                self.0.push(b'b');
                self.word(*base);
            }
            Kind::Enum(labels) => {
                self.0.push(b'e');
                self.list(labels, |out, (oid, label)| {
                    out.number(oid.0);
                    out.name(label);
                });
            }
            Kind::Array(element) => around(self, b'a', element),
            Kind::Range(bound) => around(self, b'r', bound),
            Kind::Multirange(range) => around(self, b'm', range),
            Kind::Domain { base, typmod } => {
                around(self, b'd', base);
                self.signed(*typmod);
            }
            Kind::Composite(fields) => {
                self.0.push(b'c');
                self.list(fields, |out, field| {
                    out.reference(field.ty.as_ref(), types);
                    out.signed(field.len);
                    out.word(field.align);
                    out.missing(&field.missing);
                });
            }
            Kind::Named(objects) => {
                self.0.push(b'n');
                self.word(objects.naming);
                self.list(&objects.named, Out::object);
                self.list(&objects.types, Out::object);
            }
            Kind::Unknown => self.0.push(b'?'),
        }
    }

    fn object(&mut self, object: &Object) {
        self.number(object.oid.0);
        self.name(&object.schema);
        self.name(&object.name);
        self.list(&object.types, |out, oid| out.number(oid.0));
        self.signed(object.encoding.unwrap_or(-1));
    }

    fn table(&mut self, table: &Relation, types: &mut TypeList) {
        self.number(table.oid.0);
        self.name(&table.namespace);
        self.name(&table.name);
        self.word(table.kind);
        self.word(table.identity);
        self.flags([table.outside_heap]);
        self.list(&table.columns, |out, column| {
            let has_default = column.default != ColumnDefault::None;
            out.flags([
                column.not_null,
                column.identity_key,
                column.primary_key,
                has_default,
            ]);
            out.name(&column.name);
            out.reference(column.ty.as_ref(), types);
            out.signed(column.typmod);
            out.signed(column.len);
            out.word(column.align);
            out.word(column.generated);
            out.missing(&column.missing);
            out.column_default(&column.default, types);
        });
    }

    fn coverage(&mut self, terms: &Coverage) {
        let sent = terms.actions;
        self.flags([
            sent.insert,
            sent.update,
            sent.delete,
            sent.truncate,
            terms.generated,
        ]);
        self.name(&terms.publication);
        self.number(terms.level as u32);
        self.list(terms.columns.as_slice(), |out, columns| {
            out.list(columns, |out, column| out.signed(*column))
        });
        self.list(terms.filter.as_slice(), Out::name);
    }
}

pub fn read(content: &[u8]) -> Option<Stored> {
    let mut input = In {
        fields: Reader::new(content),
        types: Vec::new(),
        referred: Size::default(),
    };
    let mut stored = Stored::default();
    match input.byte()? {
        TABLE => stored.table = Some(relation(&mut input)?),
        PUBLICATIONS => stored.publications = Some(input.list(In::name)?),
        _ => return None,
    }
    input.fields.is_empty().then_some(stored)
}

fn relation(input: &mut In<'_>) -> Option<Relation> {
    for _ in 0..input.number()? {
        input.referred = Size::default();
        let ty = input.ty()?;
        let Size { depth, parts } = input.referred;
        if depth > MAX_DEPTH || parts > MAX_PARTS {
            return None;
        }
        input.types.push((Arc::new(ty), input.referred));
    }
    let table = input.table()?;
    Some(Relation {
        ancestors: input.list(|input| input.table().map(Arc::new))?,
        publications: input.list(In::coverage)?,
        ..table
    })
}

/// How much lies below a type.
#[derive(Clone, Copy, Default)]
struct Size {
    depth: u32,
    parts: u32,
}

struct In<'a> {
    fields: Reader<'a>,
    types: Vec<(Arc<Type>, Size)>,
    /// The size of the type that is being read.
    referred: Size,
}

impl<'a> In<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.fields.u8().ok()
    }

    fn number(&mut self) -> Option<u32> {
        let mut number = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.byte()?;
            number |= u32::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    fn oid(&mut self) -> Option<Oid> {
        self.number().map(Oid)
    }

    fn signed<T: TryFrom<i32>>(&mut self) -> Option<T> {
        (self.number()? as i32).wrapping_sub(1).try_into().ok()
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.fields.take(len as usize).ok()
    }

    fn name(&mut self) -> Option<Name> {
        self.bytes().map(Name::from)
    }

    fn word<T: Named>(&mut self) -> Option<T> {
        T::from_word(self.bytes()?)
    }

    fn flags<const N: usize>(&mut self) -> Option<[bool; N]> {
        let bits = self.byte()?;
        Some(std::array::from_fn(|nth| bits >> nth & 1 != 0))
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }

    fn reference(&mut self) -> Option<Option<Arc<Type>>> {
        let Some(index) = self.number()?.checked_sub(1) else {
            return Some(None);
        };
        let (ty, below) = self.types.get(index as usize)?;
        self.referred.depth = self.referred.depth.max(below.depth + 1);
        self.referred.parts = self.referred.parts.saturating_add(below.parts + 1);
        Some(Some(ty.clone()))
    }

    fn missing(&mut self) -> Option<Missing> {
        match self.byte()? {
            b'n' => Some(Missing::Null),
            b'?' => Some(Missing::Unknown),
            b'v' => Some(Missing::Value(self.bytes()?.into())),
            _ => None,
        }
    }

    fn ty(&mut self) -> Option<Type> {
        Some(Type {
            oid: self.oid()?,
            namespace: self.name()?,
            name: self.name()?,
            len: self.signed()?,
            align: self.word()?,
            delimiter: self.byte()?,
            homonyms: self.list(In::name)?,
            send: self.word()?,
            modifier: self.word()?,
            kind: self.kind()?,
        })
    }

    fn kind(&mut self) -> Option<Kind> {
        Some(match self.byte()? {
            b'b' => Kind::Base(self.word()?),
            b'e' => Kind::Enum(self.list(|input| Some((input.oid()?, input.name()?)))?),
            b'a' => Kind::Array(self.reference()??),
            b'r' => Kind::Range(self.reference()??),
            b'm' => Kind::Multirange(self.reference()??),
            b'd' => Kind::Domain {
                base: self.reference()??,
                typmod: self.signed()?,
            },
            b'c' => Kind::Composite(self.list(|input| {
                Some(Field {
                    ty: input.reference()?,
                    len: input.signed()?,
                    align: input.word()?,
                    missing: input.missing()?,
                })
            })?),
            b'n' => Kind::Named(Objects {
                naming: self.word()?,
                named: self.list(In::object)?,
                types: self.list(In::object)?,
            }),
            b'?' => Kind::Unknown,
            _ => return None,
        })
    }

    fn object(&mut self) -> Option<Object> {
        Some(Object {
            oid: self.oid()?,
            schema: self.name()?,
            name: self.name()?,
            types: self.list(In::oid)?,
            encoding: Some(self.signed()?).filter(|encoding| *encoding >= 0),
        })
    }

    fn table(&mut self) -> Option<Relation> {
        Some(Relation {
            oid: self.oid()?,
            namespace: self.name()?,
            name: self.name()?,
            kind: self.word()?,
            identity: self.word()?,
            outside_heap: self.flags().map(|[on]| on)?,
            columns: self.list(In::column)?,
            ..Relation::default()
        })
    }

    fn column(&mut self) -> Option<Column> {
        let [not_null, identity_key, primary_key, has_default] = self.flags()?;
        Some(Column {
            name: self.name()?,
            ty: self.reference()?,
            typmod: self.signed()?,
            len: self.signed()?,
            align: self.word()?,
            generated: self.word()?,
            missing: self.missing()?,
            default: match has_default {
                true => self.column_default()?,
                false => ColumnDefault::None,
            },
            not_null,
            identity_key,
            primary_key,
        })
    }

    fn coverage(&mut self) -> Option<Coverage> {
        let [insert, update, delete, truncate, generated] = self.flags()?;
        Some(Coverage {
            publication: self.name()?,
            level: self.number()? as usize,
            columns: self.list(|input| input.list(In::signed))?.pop(),
            filter: self.list(In::name)?.pop(),
            actions: Actions {
                insert,
                update,
                delete,
                truncate,
            },
            generated,
            backdated: false,
        })
    }
}
