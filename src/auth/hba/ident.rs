//! The maps of `ident_file`, which has the syntax of PostgreSQL's `pg_ident.conf`.
//!
//! A line `MAP NAME ROLE` lets whoever a certificate or the system calls NAME log in as ROLE.

use std::path::Path;

use regex_lite::Regex;
use walrelay_wire::PgResult;

use super::names::{Name, regex};
use super::tokens::{self, Files, Line, Token};

/// In a role's name, this stands for the first group of the expression before it.
const FIRST_GROUP: &str = "\\1";

#[derive(Default)]
pub struct IdentMaps(Vec<Entry>);

struct Entry {
    map: String,
    holder: Holder,
    role: Name,
}

enum Holder {
    Exactly(String),
    Like(Regex),
}

impl IdentMaps {
    pub fn load(files: &dyn Files, path: &Path) -> PgResult<IdentMaps> {
        let entries = tokens::read(files, path)?.into_iter().map(Entry::parse);
        Ok(IdentMaps(entries.collect::<PgResult<_>>()?))
    }

    pub fn has(&self, map: &str) -> bool {
        self.0.iter().any(|entry| entry.map == map)
    }

    /// Whether `holder` may log in as `role`. Without a map the two names must be the same.
    pub fn allow(&self, map: Option<&str>, holder: &str, role: &str) -> bool {
        let Some(map) = map else {
            return holder == role;
        };
        (self.0.iter()).any(|entry| entry.map == map && entry.allows(holder, role))
    }
}

impl Entry {
    fn parse(Line { place, fields }: Line) -> PgResult<Entry> {
        let mut fields = fields.into_iter().map(<[Token; 1]>::try_from);
        let mut next = || match fields.next() {
            Some(Ok([token])) => Ok(token),
            Some(Err(_)) => Err(place.fault("multiple values in ident field")),
            None => Err(place.fault("missing entry at end of line")),
        };
        let (map, holder, role) = (next()?.text, next()?, next()?);
        let holder = regex(&holder, &place)?.map_or(Holder::Exactly(holder.text), Holder::Like);
        let role = Name::parse_role(role, &place)?;
        if let (Holder::Like(regex), Name::Exactly(role)) = (&holder, &role)
            && role.contains(FIRST_GROUP)
            && regex.captures_len() < 2
        {
            return Err(place.fault(format!(
                "regular expression \"{regex}\" has no subexpressions as requested by \
                 backreference in \"{role}\""
            )));
        }
        Ok(Entry { map, holder, role })
    }

    fn allows(&self, holder: &str, role: &str) -> bool {
        match (&self.holder, &self.role) {
            (Holder::Exactly(name), roles) => name == holder && roles.matches(role),
            (Holder::Like(regex), Name::Exactly(template)) if template.contains(FIRST_GROUP) => {
                let group = regex.captures(holder).and_then(|groups| groups.get(1));
                group.is_some_and(|it| template.replacen(FIRST_GROUP, it.as_str(), 1) == role)
            }
            (Holder::Like(regex), roles) => regex.is_match(holder) && roles.matches(role),
        }
    }
}
