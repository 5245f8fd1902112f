//! The types whose text names catalog objects: the `reg*` types and `aclitem`.
//!
//! Any value may name any object of its kind, so such a type's description lists them all.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Align, Encoding, Fault, Format, Kind, Name, OutputSettings, Put, Type, Written,
    quote_identifier, quote_tail, type_name,
};
use crate::{Oid, PgVersion, Reader};

/// What a type's values name, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Naming {
    Relation,
    Type,
    Function,
    FunctionWithArguments,
    Operator,
    OperatorWithArguments,
    SearchConfiguration,
    SearchDictionary,
    Collation,
    Schema,
    Role,
    /// `aclitem`: two roles and what one grants the other.
    Grant,
}

impl Naming {
    pub fn of_type(oid: Oid) -> Option<Naming> {
        Some(match oid.0 {
            24 => Naming::Function,
            1033 => Naming::Grant,
            2202 => Naming::FunctionWithArguments,
            2203 => Naming::Operator,
            2204 => Naming::OperatorWithArguments,
            2205 => Naming::Relation,
            2206 => Naming::Type,
            3734 => Naming::SearchConfiguration,
            3769 => Naming::SearchDictionary,
            4089 => Naming::Schema,
            4096 => Naming::Role,
            4191 => Naming::Collation,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub oid: Oid,
    pub schema: Name,
    pub name: Name,
    /// A function's or an operator's arguments, or an array type's element.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub types: Vec<Oid>,
    /// The one encoding that a collation works in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<i32>,
}

/// Both lists are in order of OID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub naming: Naming,
    pub named: Vec<Object>,
    /// The types, where arguments are printed.
    pub types: Vec<Object>,
}

fn find(objects: &[Object], oid: Oid) -> Option<&Object> {
    objects
        .binary_search_by_key(&oid, |object| object.oid)
        .ok()
        .map(|index| &objects[index])
}

/// The objects with these OIDs, and all that share a name with one, since they can hide it.
fn with_homonyms(objects: &[Object], oids: impl Iterator<Item = Oid>) -> Vec<Object> {
    let found = oids.filter_map(|oid| find(objects, oid));
    let names: HashSet<&[u8]> = found.map(|object| &*object.name).collect();
    let kept = objects
        .iter()
        .filter(|object| names.contains(&*object.name));
    kept.cloned().collect()
}

/// What it takes to print these types, arrays among them.
fn with_elements(types: &[Object], oids: impl Iterator<Item = Oid>) -> Vec<Object> {
    let found = oids.filter_map(|oid| find(types, oid));
    with_homonyms(
        types,
        found.flat_map(|ty| ty.types.iter().copied().chain([ty.oid])),
    )
}

impl Objects {
    /// Only what it takes to print values that name `oids`.
    pub(super) fn narrowed(&self, oids: &BTreeSet<Oid>) -> Objects {
        let named = match self.naming {
            Naming::Type => with_elements(&self.named, oids.iter().copied()),
            _ => with_homonyms(&self.named, oids.iter().copied()),
        };
        let arguments = named.iter().flat_map(|object| &object.types);
        Objects {
            naming: self.naming,
            types: with_elements(&self.types, arguments.copied()),
            named,
        }
    }

    pub(super) fn supported(&self, format: Format) -> Written {
        match (self.naming, format) {
            (Naming::Grant, Format::Binary) => Err(Fault::Unsupported("it has no binary form")),
            _ => Ok(()),
        }
    }

    pub(super) fn binary(&self, stored: &[u8], out: &mut Vec<u8>) -> Written {
        self.supported(Format::Binary)?;
        out.put(Reader::new(stored).u32()?.to_be_bytes());
        Ok(())
    }

    pub(super) fn text(
        &self,
        stored: &[u8],
        settings: &OutputSettings,
        out: &mut Vec<u8>,
    ) -> Written {
        let mut fields = Reader::new(stored);
        let oid = Oid(fields.u32()?);
        let is_operator = matches!(
            self.naming,
            Naming::Operator | Naming::OperatorWithArguments
        );
        match (self.naming, find(&self.named, oid)) {
            (Naming::Grant, _) => return self.grant(oid, fields, settings.version, out),
            (_, None) if oid.0 == 0 && !is_operator => out.push(b'-'),
            (_, None) => out.put_decimal(oid.0),
            (Naming::Type, Some(_)) => put_type(&self.named, oid, settings, out)?,
            (_, Some(object)) => {
                if self.needs_schema(object, settings) {
                    quote_identifier(&object.schema, settings.version, out);
                    out.push(b'.');
                }
                match is_operator {
                    true => out.put(&object.name),
                    false => quote_identifier(&object.name, settings.version, out),
                }
                if matches!(
                    self.naming,
                    Naming::FunctionWithArguments | Naming::OperatorWithArguments
                ) {
                    self.arguments(object, settings, out)?;
                }
            }
        }
        Ok(())
    }

    /// Whether the bare name would find nothing, something else, or several.
    fn needs_schema(&self, object: &Object, settings: &OutputSettings) -> bool {
        let rank = |object: &Object| {
            let fits = |id| Encoding::from_id(id).is_ok_and(|own| own == settings.server_encoding);
            let place = settings
                .search_path
                .iter()
                .position(|schema| *schema == object.schema);
            place.filter(|_| object.encoding.is_none_or(fits))
        };
        let overloads_count = match self.naming {
            Naming::Schema | Naming::Role => return false,
            naming => matches!(naming, Naming::Function | Naming::Operator),
        };
        let Some(own) = rank(object) else { return true };
        let mut rivals = self.named.iter().filter(|other| other.name == object.name);
        rivals.any(|other| {
            rank(other).is_some_and(|theirs| {
                if other.types == object.types {
                    theirs < own
                } else {
                    overloads_count
                }
            })
        })
    }

    fn arguments(&self, object: &Object, settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
        out.push(b'(');
        for (index, &ty) in object.types.iter().enumerate() {
            if index > 0 {
                out.push(b',');
            }
            match ty.0 {
                0 => out.put("NONE"),
                _ => put_type(&self.types, ty, settings, out)?,
            }
        }
        out.push(b')');
        Ok(())
    }

    fn grant(
        &self,
        grantee: Oid,
        mut fields: Reader<'_>,
        version: PgVersion,
        out: &mut Vec<u8>,
    ) -> Written {
        const RIGHTS: &[u8] = b"arwdDxtXUCTcsAm";
        let grantor = Oid(fields.u32()?);
        let (held, grantable) = match version {
            PgVersion::V15 => (fields.u16()?.into(), fields.u16()?.into()),
            _ => (fields.u32()?, fields.u32()?),
        };
        if grantee.0 != 0 {
            self.role(grantee, out);
        }
        out.push(b'=');
        for (bit, &letter) in RIGHTS.iter().enumerate() {
            out.extend((held >> bit & 1 == 1).then_some(letter));
            out.extend((grantable >> bit & 1 == 1).then_some(b'*'));
        }
        out.push(b'/');
        self.role(grantor, out);
        Ok(())
    }

    fn role(&self, oid: Oid, out: &mut Vec<u8>) {
        let Some(role) = find(&self.named, oid) else {
            return out.put_decimal(oid.0);
        };
        let start = out.len();
        out.put(&role.name);
        if !role
            .name
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
        {
            quote_tail(out, start, b'"', |byte| (byte == b'"').then_some(byte));
        }
    }
}

fn put_type(types: &[Object], oid: Oid, settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    // Only the names of this description are read.
    let outline = |object: &Object, kind| {
        let homonyms = types.iter().filter(|other| other.name == object.name);
        Type {
            oid: object.oid,
            namespace: object.schema.clone(),
            name: object.name.clone(),
            homonyms: homonyms.map(|other| other.schema.clone()).collect(),
            len: -1,
            align: Align::Int,
            by_val: false,
            delimiter: b',',
            kind,
        }
    };
    let object = find(types, oid).ok_or(Fault::Malformed)?;
    let element = object
        .types
        .first()
        .and_then(|element| find(types, *element));
    let kind = element.map_or(Kind::Unknown, |element| {
        Kind::Array(Arc::new(outline(element, Kind::Unknown)))
    });
    type_name(&outline(object, kind), None, settings, out);
    Ok(())
}
