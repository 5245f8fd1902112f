//! What is known of the databases.

mod databases;

pub use databases::Databases;
