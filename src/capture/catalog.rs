//! What walrelay knows of databases: a primary's list of them, and a relay's history of catalogs.
//!
//! A relay decodes a table's rows with the definition that the table had where they were logged.
//! For each database with a logical slot, [`bootstrap`] reads the catalogs once over SQL, and a
//! [`Catalog`] then follows them in the WAL alone. It never asks SQL about the past, and
//! what it cannot follow is an error, never a guess. `docs/decoding.md` explains the method.

mod bootstrap;
mod checks;
mod column_defaults;
mod databases;
mod defaults;
mod define;
mod field;
mod follow;
mod history;
mod learned;
mod missing;
mod objects;
mod pages;
mod publications;
mod resolver;
mod rows;
mod shelf;
mod store;
mod types;
mod view;

pub use bootstrap::{Seed, bootstrap, connect, read_settings, read_tables, running_ended};
pub use checks::{Warnings, obstacles};
pub use databases::{ADMIN_DATABASE, Databases};
pub use defaults::Defaults;
pub use define::Target;
pub use follow::Catalog;
pub use learned::{Learned, Reader};
