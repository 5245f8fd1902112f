//! The settings that shape a reader's output. Readers with equal ones get equal bytes.

use std::sync::Arc;

use crate::date_style::{DateFormat, DateStyle};
use crate::zone::{FindZone, Zone};
use crate::{CharMap, Encoding, Fault, MoneyFormat, Name, Put, Type, Written, escape, unescape};
use walrelay_wire::{PgError, PgResult, PgVersion, SqlState};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OutputSettings {
    pub version: PgVersion,
    pub(crate) server_encoding: Encoding,
    pub(crate) client_encoding: Encoding,
    /// For conversion between those two, and between the server's encoding and UTF8.
    maps: Vec<Arc<CharMap>>,
    pub(crate) zone: Zone,
    pub(crate) date_style: DateStyle,
    pub(crate) interval_style: IntervalStyle,
    /// Capped at 1, since all positive values mean the shortest exact form.
    pub(crate) extra_float_digits: i8,
    pub(crate) bytea_hex: bool,
    /// `None` while the format of the `lc_monetary` is not known.
    money: Option<Arc<MoneyFormat>>,
    /// With the implicit `pg_catalog`.
    pub(crate) search_path: Vec<Name>,
    /// The schemas that the reader may not use, which a search path skips.
    unusable_schemas: Vec<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IntervalStyle {
    Postgres,
    Verbose,
    SqlStandard,
    Iso8601,
}

impl OutputSettings {
    /// The settings that [`set`](Self::set) takes.
    pub const NAMES: [&str; 8] = [
        "client_encoding",
        "TimeZone",
        "DateStyle",
        "IntervalStyle",
        "extra_float_digits",
        "bytea_output",
        "lc_monetary",
        "search_path",
    ];

    /// PostgreSQL's built-in defaults, in UTC.
    pub fn new(version: PgVersion, server_encoding: Encoding) -> OutputSettings {
        OutputSettings {
            version,
            server_encoding,
            client_encoding: server_encoding,
            maps: Vec::new(),
            zone: Zone::utc(),
            date_style: DateStyle::default(),
            interval_style: IntervalStyle::Postgres,
            extra_float_digits: 1,
            bytea_hex: true,
            money: MoneyFormat::built_in("C").map(Arc::new),
            search_path: vec!["pg_catalog".into(), "public".into()],
            unusable_schemas: Vec::new(),
        }
    }

    /// Applies one of [`NAMES`](Self::NAMES), as SET would for the role `user`.
    pub fn set(
        &mut self,
        name: &str,
        value: &str,
        user: &str,
        find_zone: FindZone,
    ) -> PgResult<()> {
        let invalid = || {
            let message = format!("invalid value for parameter \"{name}\": \"{value}\"");
            PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
        };
        let word = value.to_ascii_lowercase();
        match name.to_ascii_lowercase().as_str() {
            "client_encoding" => {
                let encoding = Encoding::from_name(value)?;
                self.server_encoding.needs_maps(encoding)?;
                self.client_encoding = encoding;
            }
            "timezone" => {
                self.zone = Zone::parse(value, find_zone).ok_or_else(|| {
                    invalid().with_hint("Named zones come from the tzdata of walrelay's host.")
                })?;
            }
            "datestyle" => self.set_date_style(&word).ok_or_else(invalid)?,
            "intervalstyle" => {
                self.interval_style = match word.as_str() {
                    "postgres" => IntervalStyle::Postgres,
                    "postgres_verbose" => IntervalStyle::Verbose,
                    "sql_standard" => IntervalStyle::SqlStandard,
                    "iso_8601" => IntervalStyle::Iso8601,
                    _ => return Err(invalid()),
                }
            }
            "extra_float_digits" => match value.trim().parse::<i8>() {
                Ok(digits @ -15..=3) => self.extra_float_digits = digits.min(1),
                _ => return Err(invalid()),
            },
            "bytea_output" => match word.as_str() {
                "hex" | "escape" => self.bytea_hex = word == "hex",
                _ => return Err(invalid()),
            },
            "lc_monetary" => self.set_money(MoneyFormat::built_in(value)),
            "search_path" => self.set_search_path(value, user).ok_or_else(invalid)?,
            // Not a setting of PostgreSQL's, but it comes from the upstream along with them.
            "unusable_schemas" => {
                let schemas = Name::parse_list(value, Encoding::UTF8).ok_or_else(invalid)?;
                // A name that cannot be converted cannot be in the search path either.
                let converted = schemas.iter().filter_map(|name| self.catalog_name(name));
                self.unusable_schemas = converted.collect();
            }
            _ => {
                let message = format!("unrecognized configuration parameter \"{name}\"");
                return Err(PgError::new(SqlState::UNDEFINED_OBJECT, message));
            }
        }
        self.search_path
            .retain(|schema| !self.unusable_schemas.contains(schema));
        Ok(())
    }

    /// Gives the maps that conversion takes. Do so before any name is [`set`](Self::set).
    pub fn add_maps(&mut self, maps: Vec<Arc<CharMap>>) {
        self.maps.extend(maps);
    }

    /// Gives the format of an `lc_monetary` that is not built in.
    pub fn set_money(&mut self, format: Option<MoneyFormat>) {
        self.money = format.map(Arc::new);
    }

    pub fn knows_money(&self) -> bool {
        self.money.is_some()
    }

    pub(crate) fn money(&self) -> Result<&MoneyFormat, Fault> {
        self.money.as_deref().ok_or(Fault::Unsupported(
            "the upstream has not told the format of this lc_monetary, so connect again while it \
             answers",
        ))
    }

    /// These settings, but with dates and times in ISO format.
    pub fn with_iso_dates(mut self) -> OutputSettings {
        self.date_style.format = DateFormat::Iso;
        self
    }

    fn set_date_style(&mut self, list: &str) -> Option<()> {
        let words = Name::parse_list(list, Encoding::UTF8)?;
        let words = Vec::from_iter(words.iter().map(Name::to_string));
        let words = words.iter().map(String::as_str);
        let style = self
            .date_style
            .with(words.filter(|&word| word != "default"));
        self.date_style = style.ok()?.for_output();
        Some(())
    }

    fn set_search_path(&mut self, list: &str, user: &str) -> Option<()> {
        let mut path = Vec::new();
        for schema in Name::parse_list(list, Encoding::UTF8)? {
            let schema = if schema == "$user" {
                user.into()
            } else {
                schema
            };
            if !schema.is_empty() {
                path.push(self.catalog_name(&schema)?);
            }
        }
        if !path.iter().any(|schema| *schema == "pg_catalog") {
            path.insert(0, "pg_catalog".into());
        }
        self.search_path = path;
        Some(())
    }

    /// Whether the search path finds this type by its bare name.
    pub(crate) fn is_visible(&self, ty: &Type) -> bool {
        self.finds(&ty.namespace, &ty.homonyms)
    }

    /// Whether the search path comes to `schema`, and before any of `others`.
    pub(crate) fn finds(&self, schema: &Name, others: &[Name]) -> bool {
        let has_name = |listed: &&Name| *listed == schema || others.contains(listed);
        self.search_path.iter().find(has_name) == Some(schema)
    }

    pub fn server_encoding(&self) -> Encoding {
        self.server_encoding
    }

    pub fn client_encoding(&self) -> Encoding {
        self.client_encoding
    }

    /// Converts `out[start..]` from the server's encoding to the client's.
    #[inline]
    pub fn to_client(&self, out: &mut Vec<u8>, start: usize) -> PgResult<()> {
        if self.client_encoding == self.server_encoding {
            return Ok(());
        }
        self.server_encoding
            .convert(self.client_encoding, &self.maps, out, start)
    }

    /// Converts a reader's text to the server's encoding. Both are [`escape`]d.
    pub fn to_server(&self, text: &str, from: Encoding) -> PgResult<String> {
        let mut bytes = unescape(text);
        from.convert(self.server_encoding, &self.maps, &mut bytes, 0)?;
        Ok(escape(&bytes))
    }

    /// A name in UTF-8, as the catalogs would hold it.
    fn catalog_name(&self, name: &[u8]) -> Option<Name> {
        let mut name = name.to_vec();
        let converted = Encoding::UTF8.convert(self.server_encoding, &self.maps, &mut name, 0);
        converted.ok().map(|()| name.as_slice().into())
    }

    /// An error that has names in the server's encoding, with those in UTF-8.
    pub fn readable(&self, mut error: PgError) -> PgError {
        let fields = &mut *error;
        let sentences = [&mut fields.detail, &mut fields.hint].into_iter().flatten();
        for text in sentences.chain([&mut fields.message]) {
            let mut bytes = unescape(text);
            let converted =
                (self.server_encoding).convert(Encoding::UTF8, &self.maps, &mut bytes, 0);
            *text = String::from_utf8_lossy(&converted.map_or_else(|_| unescape(text), |()| bytes))
                .into();
        }
        error
    }

    /// Appends text in the client's encoding.
    #[inline]
    pub(crate) fn send(&self, text: &[u8], out: &mut Vec<u8>) -> Written {
        self.send_with(out, |out| {
            out.put(text);
            Ok(())
        })
    }

    /// Appends what `write` does, in the client's encoding.
    #[inline]
    pub(crate) fn send_with(
        &self,
        out: &mut Vec<u8>,
        write: impl FnOnce(&mut Vec<u8>) -> Written,
    ) -> Written {
        let start = out.len();
        write(out)?;
        Ok(self.to_client(out, start)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> PgResult<OutputSettings> {
        let mut settings = OutputSettings::new(PgVersion::V15, Encoding::UTF8);
        let find_zone = |name: &str| jiff::tz::TimeZone::get(name).ok();
        settings
            .set(name, value, "ann", find_zone)
            .map(|()| settings)
    }

    #[test]
    fn settings_that_print_alike_are_equal() {
        assert_eq!(
            with("extra_float_digits", "3"),
            with("DateStyle", "iso, YMD")
        );
        assert_eq!(with("TimeZone", "Etc/UTC"), with("timezone", "utc"));
        assert_eq!(
            with("search_path", "\"$user\""),
            with("search_path", "pg_catalog,ANN")
        );
        assert_ne!(with("TimeZone", "Europe/Rome"), with("TimeZone", "UTC"));
    }

    #[test]
    fn bad_values_are_named() {
        for name in [
            "TimeZone",
            "DateStyle",
            "IntervalStyle",
            "bytea_output",
            "client_encoding",
        ] {
            assert!(
                with(name, "nonsense")
                    .unwrap_err()
                    .message
                    .contains("nonsense")
            );
        }
    }
}
