//! Output plugins: what a change log's entries look like to a consumer.
//!
//! A [`Format`] is a plugin with its options and its reader's settings. What it renders from a
//! place in a change log depends on nothing else, so the [`Stream`]s of equal formats render each
//! [`Chunk`] once between them. Each reader keeps for itself only what it has been
//! told about tables, and what it has streamed of open transactions.

mod announce;
mod asking;
mod budget;
mod chunk;
mod following;
mod listing;
mod out;
mod pgoutput;
mod plugin;
mod render;
mod selection;
mod share;
mod stream;
mod tables;
mod test_decoding;
mod wal2json;

use std::sync::Arc;

use walrelay_values::OutputSettings;
use walrelay_wire::replication::PluginOption;
use walrelay_wire::{PgError, PgResult, PgVersion, SqlState};

pub use announce::Announced;
pub use asking::{Asker, Database, Delay, Session as FilterSession};
pub use chunk::Chunk;
pub use out::{Framing, Part};
pub use render::Limits;
pub use selection::{Selection, TableName, name_stop, qualified};
pub use share::Renderings;
pub use stream::{Next, Stream};

use plugin::{Plugin, TwoPhase};
use render::{Render, Renderer};

/// All that decides what a reader is sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub plugin: String,
    pub options: Vec<PluginOption>,
    pub version: PgVersion,
    /// Whether the WAL is a PostgreSQL server's, whose plugins of that version are the model.
    pub is_relayed: bool,
    pub settings: OutputSettings,
    pub framing: Framing,
    /// Whether the slot already has two-phase decoding on.
    pub two_phase: bool,
    pub selection: Selection,
}

type Start = fn(Request) -> PgResult<Format>;

const PLUGINS: [(&str, Start); 3] = [
    ("pgoutput", Format::of::<pgoutput::PgOutput>),
    ("test_decoding", Format::of::<test_decoding::TestDecoding>),
    ("wal2json", Format::of::<wal2json::Wal2Json>),
];

fn find(plugin: &str) -> PgResult<Start> {
    let found = PLUGINS.iter().find(|(name, _)| *name == plugin);
    found.map(|(_, start)| *start).ok_or_else(|| {
        let message = format!("could not access file \"{plugin}\": No such file or directory");
        let names = PLUGINS.map(|(name, _)| name).join(", ");
        PgError::new(SqlState::UNDEFINED_FILE, message)
            .with_hint(format!("walrelay has these output plugins: {names}."))
    })
}

/// Fails unless walrelay has a plugin of this name.
pub fn check_plugin(plugin: &str) -> PgResult<()> {
    find(plugin).map(drop)
}

/// A plugin that has accepted its options.
#[derive(Clone)]
pub struct Format {
    request: Request,
    render: Arc<dyn Render>,
    binary: bool,
    two_phase: bool,
    /// Whether it is sent large transactions before their end.
    streams: bool,
    /// Whether it leaves out what was replayed from another server.
    skips_replayed: bool,
}

impl Format {
    pub fn new(request: Request) -> PgResult<Format> {
        find(&request.plugin)?(request)
    }

    /// The format of `walrelay changes`, which is no plugin that a slot could have.
    pub fn listing(request: Request) -> PgResult<Format> {
        Format::of::<listing::Listing>(request)
    }

    fn of<P: Plugin>(request: Request) -> PgResult<Format> {
        let plugin = P::start(&request)?;
        let two_phase = match plugin.two_phase() {
            TwoPhase::Never => false,
            TwoPhase::AsSlot => request.two_phase,
            TwoPhase::Requested => true,
        };
        Ok(Format {
            binary: plugin.is_binary(),
            streams: plugin.streams(),
            skips_replayed: plugin.skips_origin(u16::MAX),
            render: Arc::new(Renderer::new(plugin, &request, two_phase)),
            two_phase,
            request,
        })
    }

    /// Whether its messages are not text.
    pub fn is_binary(&self) -> bool {
        self.binary
    }

    /// Whether it sends a prepared transaction at its prepare.
    pub fn is_two_phase(&self) -> bool {
        self.two_phase
    }
}
