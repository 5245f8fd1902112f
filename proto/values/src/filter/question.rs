//! What the upstream is asked about a filter: one SQL statement, run for many rows at once.
//!
//! The statement names no table and no publication. A row's values are bound to it, so its answer
//! does not depend on what has been altered or dropped since the change.

use std::borrow::Cow;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{builtin, malformed};
use crate::{OutputSettings, Put, Type};
use walrelay_wire::{Oid, PgResult};

/// Stands for a question, or for a question and a row's values.
pub type Key = [u8; 32];

/// A row's stored values, one for each of a question's parameters.
pub type Arguments<'a> = [Option<Cow<'a, [u8]>>];

/// The upstream's value for an expression.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Null,
    /// A value of one byte, such as a condition's.
    Byte(u8),
    Bytes(Arc<[u8]>),
}

impl Answer {
    /// From the binary form of a field.
    pub fn new(field: Option<&[u8]>) -> Answer {
        match field {
            None => Answer::Null,
            Some(&[byte]) => Answer::Byte(byte),
            Some(bytes) => Answer::Bytes(bytes.into()),
        }
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Answer::Null => None,
            Answer::Byte(byte) => Some(std::slice::from_ref(byte)),
            Answer::Bytes(bytes) => Some(bytes),
        }
    }
}

/// Where a filter gets what it cannot compute.
pub trait Answers {
    /// The upstream's answer or error, or `None` if it has yet to be asked.
    fn get(&self, question: &Arc<Question>, arguments: &Arguments<'_>) -> PgResult<Option<Answer>>;
}

/// A built-in object, of which a node tree has only the OID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Builtin {
    Function(Oid),
    Operator(Oid),
    Type(Oid),
    Collation(Oid),
}

/// SQL in the database's encoding, with the offsets at which the names of objects belong.
#[derive(Debug, Default)]
pub(super) struct Template {
    pub text: Vec<u8>,
    pub gaps: Vec<(usize, Builtin)>,
}

/// One of the table's columns, whose values are bound as an array.
#[derive(Debug)]
pub(super) struct Parameter {
    pub column: usize,
    /// As [`builtin::portable`] gives it.
    pub ty: Type,
}

#[derive(Debug)]
pub struct Question {
    sql: Template,
    pub(super) parameters: Vec<Parameter>,
    settings: Arc<OutputSettings>,
    key: Key,
}

impl Question {
    /// What a session must set, so that it reads values as they are printed here.
    pub const SESSION: &str = "SET DateStyle = 'ISO, MDY'; SET IntervalStyle = postgres; \
        SET TimeZone = 'UTC'; SET lc_monetary = 'C'; SET xmloption = content; \
        SET array_nulls = on; SET extra_float_digits = 1";

    pub(super) fn new(
        sql: Template,
        parameters: Vec<Parameter>,
        settings: Arc<OutputSettings>,
    ) -> Question {
        let text = Sha256::new().chain_update(&sql.text);
        Question {
            key: text
                .chain_update(format!("\0{:?}", sql.gaps))
                .finalize()
                .into(),
            sql,
            parameters,
            settings,
        }
    }

    /// Equal for questions with the same statement, whichever tables they are about.
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn key_with(&self, arguments: &Arguments<'_>) -> Key {
        let mut hasher = Sha256::new().chain_update(self.key);
        for argument in arguments {
            let len = argument
                .as_ref()
                .map_or(u32::MAX, |value| value.len() as u32);
            hasher.update(len.to_le_bytes());
            hasher.update(argument.as_deref().unwrap_or_default());
        }
        hasher.finalize().into()
    }

    fn objects(&self) -> Vec<Builtin> {
        let mut objects = Vec::from_iter(self.sql.gaps.iter().map(|(_, object)| *object));
        objects.sort_unstable();
        objects.dedup();
        objects
    }

    /// A query for the names that [`Question::statement`] takes, each in a row.
    pub fn names_query(&self) -> String {
        let lookups = self.objects().into_iter().map(|object| {
            let (oid, format, catalog, prefix) = match object {
                Builtin::Function(oid) => (oid, "%s.%I", "proc", "pro"),
                Builtin::Operator(oid) => (oid, "OPERATOR(%s.%s)", "operator", "opr"),
                Builtin::Type(oid) => (oid, "%s.%I", "type", "typ"),
                Builtin::Collation(oid) => (oid, "%s.%I", "collation", "coll"),
            };
            format!(
                "SELECT format('{format}', {prefix}namespace::regnamespace, {prefix}name) \
                 FROM pg_{catalog} WHERE oid = {};",
                oid.0
            )
        });
        lookups.collect()
    }

    /// The statement. It returns a row of one field for each row of its parameters, in their order.
    pub fn statement(&self, names: &[Vec<u8>]) -> PgResult<Vec<u8>> {
        let (objects, mut sql, mut done) = (self.objects(), Vec::new(), 0);
        if names.len() != objects.len() {
            return Err(malformed().with_detail("It uses an object that the upstream lacks."));
        }
        for (offset, object) in &self.sql.gaps {
            sql.put(&self.sql.text[std::mem::replace(&mut done, *offset)..*offset]);
            sql.put(&names[objects.partition_point(|other| other < object)]);
        }
        sql.put(&self.sql.text[done..]);
        Ok(sql)
    }

    /// A row's values in the form in which they are sent, each after its length.
    pub fn encode(&self, arguments: &Arguments<'_>) -> PgResult<Vec<u8>> {
        let mut row = Vec::new();
        for (Parameter { ty, .. }, argument) in self.parameters.iter().zip(arguments) {
            let write = match builtin::is_sent_in_binary(ty) {
                true => crate::binary,
                false => crate::text,
            };
            match argument {
                Some(stored) => row.put_counted(|out| write(ty, stored, &self.settings, out))?,
                None => row.put((-1i32).to_be_bytes()),
            }
        }
        Ok(row)
    }

    /// The statement's binary parameters, for rows that [`Question::encode`] made.
    pub fn bind(&self, rows: &[&[u8]]) -> Vec<Vec<u8>> {
        let mut rows = rows.to_vec();
        let array = |Parameter { ty, .. }: &Parameter| {
            let element = match builtin::is_sent_in_binary(ty) {
                true => ty.oid,
                false => builtin::TEXT,
            };
            // One dimension, a flag for nulls, the elements' type, their number and the first index.
            let header = [1, 1, element.0, rows.len() as u32, 1];
            let mut array = header.map(u32::to_be_bytes).concat();
            for row in &mut rows {
                let len = row.first_chunk().map_or(0, |len| i32::from_be_bytes(*len));
                array.put(row.split_off(..4 + len.max(0) as usize).unwrap_or_default());
            }
            array
        };
        self.parameters.iter().map(array).collect()
    }
}
