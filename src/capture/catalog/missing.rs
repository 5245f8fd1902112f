//! Learns the stored form of the values that columns have in rows older than themselves.
//!
//! SQL shows such a value only as text, and no function turns text into stored bytes. But a
//! printed query plan lists the bytes of its constants, and any role may ask for one. The upstream
//! also writes that plan to its own log, so the most common types are converted here.

use bytes::BufMut;
use foldhash::HashMap;
use walrelay_values::{Base, Kind, Type};
use walrelay_wire::{Oid, PgResult};

use crate::pgclient::{Client, parse_error};

const PRINT_PLANS: &str = "SET client_min_messages = log; SET debug_pretty_print = off; \
    SET plan_cache_mode = force_custom_plan; SET debug_print_plan = on";

#[derive(Default)]
pub struct Learner {
    answers: HashMap<(Oid, Vec<u8>), Option<Vec<u8>>>,
}

impl Learner {
    /// The bytes of a value of this type, varlena header included, if they can be learned.
    pub async fn stored_form(
        &mut self,
        client: &mut Client,
        ty: Option<&Type>,
        text: Vec<u8>,
    ) -> PgResult<Option<Vec<u8>>> {
        let Some(ty) = ty.map(Type::base_type).filter(|ty| is_safe_to_parse(ty)) else {
            return Ok(None);
        };
        if let Some(stored) = convert(ty, &text) {
            return Ok(Some(stored));
        }
        let question = (ty.oid, text);
        if let Some(answer) = self.answers.get(&question) {
            return Ok(answer.clone());
        }
        let answer = ask(client, ty.oid, &question.1).await?;
        self.answers.insert(question, answer.clone());
        Ok(answer)
    }
}

/// Parsing a domain's value would run its constraints, which are users' code, as the relay's role.
fn is_safe_to_parse(ty: &Type) -> bool {
    match &ty.kind {
        Kind::Domain { .. } | Kind::Unknown => false,
        Kind::Array(inner) | Kind::Range(inner) | Kind::Multirange(inner) => {
            is_safe_to_parse(inner)
        }
        Kind::Composite(fields) => fields
            .iter()
            .filter_map(|field| field.ty.as_deref())
            .all(is_safe_to_parse),
        _ => true,
    }
}

fn convert(ty: &Type, text: &[u8]) -> Option<Vec<u8>> {
    match ty.kind {
        Kind::Base(Base::Bool) => Some(vec![u8::from(text == b"t")]),
        Kind::Base(Base::Int2 | Base::Int4 | Base::Int8) => Some(
            str::from_utf8(text)
                .ok()?
                .parse::<i64>()
                .ok()?
                .to_le_bytes()
                .into(),
        ),
        Kind::Base(Base::Text) => {
            Some([&((text.len() as u32 + 4) << 2).to_le_bytes(), text].concat())
        }
        _ => None,
    }
}

/// Has the upstream plan `SELECT $1` with this value. An error, as when the type has just been
/// changed, is `None`.
async fn ask(client: &mut Client, ty: Oid, text: &[u8]) -> PgResult<Option<Vec<u8>>> {
    client.query(PRINT_PLANS).await?;
    client.send(
        b'P',
        &[&b"\0SELECT $1\0\0\x01"[..], &ty.0.to_be_bytes()].concat(),
    );
    let mut bind = b"\0\0\0\0\0\x01".to_vec();
    bind.put_u32(text.len() as u32);
    bind.put_slice(text);
    bind.put_u16(0);
    client.send(b'B', &bind);
    client.send(b'S', &[]);
    let mut stored = None;
    loop {
        let frame = client.read().await?;
        match frame.tag {
            b'N' => {
                stored = stored.or(parse_error(&frame.body)
                    .detail
                    .as_deref()
                    .and_then(constant))
            }
            b'Z' => break,
            _ => {}
        }
    }
    client.query("SET debug_print_plan = off").await?;
    Ok(stored)
}

/// Reads `:constvalue 5 [ 20 0 0 0 -61 ]`. Whether bytes are signed depends on the platform.
fn constant(plan: &str) -> Option<Vec<u8>> {
    let (_, value) = plan.split_once(":constvalue")?;
    let (bytes, _) = value.split_once('[')?.1.split_once(']')?;
    let byte = |word: &str| word.parse::<i16>().ok().map(|byte| byte as u8);
    bytes.split_ascii_whitespace().map(byte).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constant_is_read_across_lines() {
        let plan = "{CONST :location -1 :constvalue 6 [ 24 0\n 0 0 -61 169 ]} :resno 1";
        assert_eq!(constant(plan).unwrap(), [24, 0, 0, 0, 0xC3, 0xA9]);
        assert_eq!(constant("{CONST :constisnull true :constvalue <>}"), None);
    }
}
