//! The types whose text names catalog objects: the `reg*` types and `aclitem`.

use std::sync::Arc;

use crate::objects::find;
use crate::{
    Encoding, Fault, Kind, Modifier, Naming, Object, Objects, OutputSettings, Put, SendFunction,
    Type, Written, quote_identifier, quote_tail, type_name,
};
use walrelay_wal::heap::Align;
use walrelay_wire::{Oid, PgVersion, Reader};

impl Objects {
    pub(crate) fn binary(&self, stored: &[u8], out: &mut Vec<u8>) -> Written {
        out.put(Reader::new(stored).u32()?.to_be_bytes());
        Ok(())
    }

    pub(crate) fn text(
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
            delimiter: b',',
            send: SendFunction::Usual,
            modifier: Modifier::Usual,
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
