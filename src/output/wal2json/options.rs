//! wal2json's options.

use foldhash::HashSet;
use walrelay_values::relation::Relation;
use walrelay_values::{self as values, Name};
use walrelay_wire::replication::PluginOption;
use walrelay_wire::{PgError, PgResult, SqlState};

use crate::output::plugin::{flag, unknown_option};
use crate::storage::changelog::Action;

const NEWEST_FORMAT: i32 = 2;

const ACTIONS: [(&str, Action); 4] = [
    ("insert", Action::Insert),
    ("update", Action::Update),
    ("delete", Action::Delete),
    ("truncate", Action::Truncate),
];

/// The flags are named after their `include-` options.
#[derive(Default)]
pub struct Options {
    pub format: i32,
    pub transaction: bool,
    pub xids: bool,
    pub timestamp: bool,
    pub origin: bool,
    pub lsn: bool,
    pub schemas: bool,
    pub pk: bool,
    pub types: bool,
    pub type_oids: bool,
    pub typmod: bool,
    pub domain_data_type: bool,
    pub column_positions: bool,
    pub not_null: bool,
    pub default: bool,
    pub numbers_as_strings: bool,
    pub pretty: bool,
    pub in_chunks: bool,
    pub actions: Vec<Action>,
    pub filter_origins: HashSet<u32>,
    filter_tables: HashSet<Pattern>,
    add_tables: HashSet<Pattern>,
    filter_prefixes: HashSet<Vec<u8>>,
    add_prefixes: HashSet<Vec<u8>>,
}

/// A schema and a table. `None` stands for any.
#[derive(Default, PartialEq, Eq, Hash)]
struct Pattern([Option<Name>; 2]);

impl Options {
    pub fn parse(given: &[PluginOption]) -> PgResult<Options> {
        let mut options = Options {
            format: 1,
            transaction: true,
            schemas: true,
            types: true,
            typmod: true,
            actions: ACTIONS.map(|(_, action)| action).into(),
            add_tables: HashSet::from_iter([Pattern::default()]),
            ..Options::default()
        };
        for (name, value) in given {
            options.set(name, value.as_deref())?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: Option<&str>) -> PgResult<()> {
        let unparsed = |code, text: &str| {
            let message = format!("could not parse value \"{text}\" for parameter \"{name}\"");
            PgError::new(code, message)
        };
        let text = value.unwrap_or_default();
        let bad_list = || unparsed(SqlState::INVALID_NAME, text);
        let items = || split(text).ok_or_else(bad_list);
        let prefixes = || items().map(|items| items.into_iter().map(values::unescape));
        let pattern = |item| -> PgResult<Pattern> {
            let (schema, table) = split_at_unescaped(item, |c| c == '.');
            let table = table.strip_prefix('.').ok_or_else(bad_list)?;
            let name = |part| Name::from(&*values::unescape(&unescape(part)));
            Ok(Pattern(
                [schema, table].map(|part| (part != "*").then(|| name(part))),
            ))
        };
        let patterns = || {
            items()?
                .into_iter()
                .map(pattern)
                .collect::<PgResult<HashSet<_>>>()
        };
        let on = || flag(name, value);
        match name {
            "include-transaction" => self.transaction = on()?,
            "include-xids" => self.xids = on()?,
            "include-timestamp" => self.timestamp = on()?,
            "include-origin" => self.origin = on()?,
            "include-lsn" => self.lsn = on()?,
            "include-schemas" => self.schemas = on()?,
            "include-pk" => self.pk = on()?,
            "include-types" => self.types = on()?,
            "include-type-oids" => self.type_oids = on()?,
            "include-typmod" => self.typmod = on()?,
            "include-domain-data-type" => self.domain_data_type = on()?,
            "include-column-positions" => self.column_positions = on()?,
            "include-not-null" => self.not_null = on()?,
            "numeric-data-types-as-string" => self.numbers_as_strings = on()?,
            "pretty-print" => self.pretty = on()?,
            "write-in-chunks" => self.in_chunks = on()?,
            "include-default" => self.default = on()?,
            "include-unchanged-toast" => {
                let message = format!("parameter \"{name}\" was deprecated");
                return Err(PgError::new(SqlState::INVALID_NAME, message));
            }
            "actions" if value.is_none() => {}
            "actions" => {
                let action = |item: &str| {
                    let known = ACTIONS.iter().find(|(name, _)| *name == item);
                    let action = known.map(|(_, action)| *action);
                    action.ok_or_else(|| unparsed(SqlState::INVALID_PARAMETER_VALUE, item))
                };
                let listed: Vec<_> = items()?.into_iter().map(action).collect::<PgResult<_>>()?;
                // Each only once, since every row is looked up here.
                self.actions = ACTIONS.map(|(_, action)| action).into();
                self.actions.retain(|action| listed.contains(action));
            }
            "filter-origins" => {
                let ids = items()?
                    .into_iter()
                    .map(|item| item.parse().map_err(|_| bad_list()));
                self.filter_origins
                    .extend(ids.collect::<PgResult<Vec<u32>>>()?);
            }
            "filter-tables" => self.filter_tables.extend(patterns()?),
            "add-tables" => self.add_tables = patterns()?,
            "filter-msg-prefixes" => self.filter_prefixes.extend(prefixes()?),
            "add-msg-prefixes" => self.add_prefixes.extend(prefixes()?),
            "format-version" => {
                let format = value.map_or(Ok(NEWEST_FORMAT), |text| text.trim().parse());
                let format = format.map_err(|_| unparsed(SqlState::INVALID_PARAMETER_VALUE, text));
                self.format = check_format(format?)?;
            }
            _ => return Err(unknown_option(name, value)),
        }
        Ok(())
    }

    pub fn selects(&self, relation: &Relation) -> bool {
        let (schema, table) = (Some(&relation.namespace), Some(&relation.name));
        let matching = [[schema, table], [schema, None], [None, table], [None, None]]
            .map(|parts| Pattern(parts.map(Option::<&Name>::cloned)));
        let is_in = |list: &HashSet<Pattern>| matching.iter().any(|pattern| list.contains(pattern));
        is_in(&self.add_tables) && !is_in(&self.filter_tables)
    }

    pub fn selects_prefix(&self, prefix: &[u8]) -> bool {
        !self.filter_prefixes.contains(prefix)
            && (self.add_prefixes.is_empty() || self.add_prefixes.contains(prefix))
    }
}

fn check_format(format: i32) -> PgResult<i32> {
    let supported = match format {
        1..=NEWEST_FORMAT => return Ok(format),
        ..1 => "1 or higher",
        _ => "2 or lower",
    };
    let message =
        format!("client sent format_version={format} but we only support format {supported}");
    Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
}

/// Splits before the first `wanted` character that does not follow a backslash.
fn split_at_unescaped(text: &str, wanted: impl Fn(char) -> bool) -> (&str, &str) {
    let mut escaped = false;
    let at = text.find(|c| {
        let found = !escaped && wanted(c);
        escaped = !escaped && c == '\\';
        found
    });
    text.split_at(at.unwrap_or(text.len()))
}

fn unescape(text: &str) -> String {
    let mut chars = text.chars();
    let next = || {
        chars
            .next()
            .and_then(|c| if c == '\\' { chars.next() } else { Some(c) })
    };
    std::iter::from_fn(next).collect()
}

/// A list's items, with their backslashes. `None` if one is empty or has a bare space.
fn split(list: &str) -> Option<Vec<&str>> {
    let (mut items, mut rest) = (Vec::new(), list.trim_ascii_start());
    while !rest.is_empty() || !items.is_empty() {
        let (item, after) = split_at_unescaped(rest, |c| c == ',' || c.is_ascii_whitespace());
        items.push(Some(item).filter(|item| !item.is_empty())?);
        match after.trim_ascii_start() {
            "" => break,
            after => rest = after.strip_prefix(',')?.trim_ascii_start(),
        }
    }
    Some(items)
}
