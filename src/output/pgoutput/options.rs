//! pgoutput's options. Those of version 18 are accepted whatever the WAL's version.

use foldhash::HashSet;
use walrelay_values::{Encoding, Name};
use walrelay_wire::replication::PluginOption;
use walrelay_wire::{PgError, PgResult, SqlState};

use crate::output::plugin::invalid_option;

const MAX_PROTOCOL: u32 = 4;

#[derive(Default)]
pub struct Options {
    /// In the reader's order, each once, in UTF-8.
    pub publications: Vec<Name>,
    pub binary: bool,
    pub messages: bool,
    pub two_phase: bool,
    /// `streaming 'on'`, and `streaming 'parallel'`, whose aborts say when they happened.
    pub streaming: bool,
    pub parallel: bool,
    /// `origin 'none'`.
    pub only_local: bool,
}

fn syntax_error(message: impl Into<String>) -> PgError {
    PgError::new(SqlState::SYNTAX_ERROR, message)
}

/// Unlike other plugins, pgoutput takes only these four words.
fn boolean(value: Option<&str>) -> Option<bool> {
    match value.map(str::to_ascii_lowercase).as_deref() {
        None | Some("true" | "on") => Some(true),
        Some("false" | "off") => Some(false),
        Some(_) => None,
    }
}

fn protocol(text: &str) -> PgResult<u32> {
    let number: u64 = text
        .trim_start()
        .parse()
        .map_err(|_| invalid_option("invalid proto_version".into()))?;
    u32::try_from(number)
        .map_err(|_| invalid_option(format!("proto_version \"{text}\" out of range")))
}

fn publication_names(text: &str, encoding: Encoding) -> PgResult<Vec<Name>> {
    let mut names = Name::parse_list(text, encoding)
        .ok_or_else(|| PgError::new(SqlState::INVALID_NAME, "invalid publication_names syntax"))?;
    let mut seen = HashSet::default();
    names.retain(|name| seen.insert(name.clone()));
    Ok(names)
}

impl Options {
    pub fn parse(given: &[PluginOption], encoding: Encoding) -> PgResult<Options> {
        let mut options = Options::default();
        let mut version = None;
        for (index, (name, value)) in given.iter().enumerate() {
            if given[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(syntax_error("conflicting or redundant options"));
            }
            let value = value.as_deref();
            let text = || value.ok_or_else(|| syntax_error(format!("{name} requires a parameter")));
            let on = |or: &str| {
                boolean(value)
                    .ok_or_else(|| syntax_error(format!("{name} requires a Boolean value{or}")))
            };
            let is = |word: &str| value.is_some_and(|value| value.eq_ignore_ascii_case(word));
            match name.as_str() {
                "proto_version" => version = Some(protocol(text()?)?),
                "publication_names" => options.publications = publication_names(text()?, encoding)?,
                "binary" => options.binary = on("")?,
                "messages" => options.messages = on("")?,
                "two_phase" => options.two_phase = on("")?,
                "streaming" if is("parallel") => options.parallel = true,
                "streaming" => options.streaming = on(" or \"parallel\"")?,
                "origin" if is("none") || is("any") => options.only_local = is("none"),
                "origin" => {
                    return Err(invalid_option(format!(
                        "unrecognized origin value: \"{}\"",
                        text()?
                    )));
                }
                _ => {
                    let message = format!("unrecognized pgoutput option: {name}");
                    return Err(PgError::new(SqlState::INTERNAL_ERROR, message));
                }
            }
        }
        let missing = |name| invalid_option(format!("option \"{name}\" missing"));
        let version = version.ok_or_else(|| missing("proto_version"))?;
        if options.publications.is_empty() {
            return Err(missing("publication_names"));
        }
        let features = [
            (options.streaming, "streaming", 2),
            (options.parallel, "parallel streaming", 4),
            (options.two_phase, "two-phase commit", 3),
        ];
        check_protocol(version, features)?;
        Ok(options)
    }
}

/// Each feature comes with whether it was asked for, and the first protocol that has it.
fn check_protocol(version: u32, features: [(bool, &str, u32); 3]) -> PgResult<()> {
    let supports = format!("client sent proto_version={version} but server only supports protocol");
    let lacking = features
        .into_iter()
        .find(|&(wanted, _, since)| wanted && version < since);
    let message = match (version, lacking) {
        (0, _) => format!("{supports} 1 or higher"),
        _ if version > MAX_PROTOCOL => format!("{supports} {MAX_PROTOCOL} or lower"),
        (_, Some((_, feature, since))) => {
            return Err(invalid_option(format!(
                "requested proto_version={version} does not support {feature}, need {since} or higher"
            )));
        }
        (_, None) => return Ok(()),
    };
    Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
}
