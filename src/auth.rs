//! Who may connect, and what they may do.

mod rights;

pub use rights::{Databases, Identity, Rights, ScramKeys};
