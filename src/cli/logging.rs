//! The server's log, on standard error: one event a line, as text or JSON.

use std::fmt;
use std::io::{self, IsTerminal};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::reload;

use crate::audit;
use crate::settings::{LogFormat, LogLevel, SharedSettings};

/// Starts logging. The result, while it is polled, makes the level follow reloads.
pub fn start(settings: &SharedSettings) -> impl Future<Output = ()> + use<> {
    let mut reloads = settings.subscribe();
    let initial = settings.get();
    let (levels, handle) = reload::Layer::new(filter(initial.log_min_messages));
    // A closed standard error must not end the server.
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
    let lines = lines.with_writer(io::stderr).with_target(false);
    let lines = match initial.log_format {
        LogFormat::Json => (lines.json().flatten_event(true).with_span_list(false)).boxed(),
        LogFormat::Text => {
            let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            let fields = debug_fn(write_field).delimited(" ");
            lines.with_ansi(colour).fmt_fields(fields).boxed()
        }
    };
    tracing_subscriber::registry()
        .with(levels)
        .with(lines)
        .init();
    async move {
        while reloads.changed().await.is_ok() {
            let wanted = filter(reloads.borrow_and_update().log_min_messages);
            let _ = handle.reload(wanted);
        }
    }
}

fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Error => LevelFilter::ERROR,
    };
    // Only walrelay's own: the HTTP client's events can repeat a request's headers, and so the
    // archive's keys.
    Targets::new()
        .with_target("walrelay", level)
        .with_target(audit::TARGET, LevelFilter::INFO)
}

/// Clients choose some of the text, and must not be able to forge a line with it.
fn write_field(out: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(out, "{field}=")?;
    }
    out.write_str(&super::printable(&format!("{value:?}")))
}
