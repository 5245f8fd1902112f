//! Turns WAL into change logs.
//!
//! [`decode`] puts transactions together on the decoder's thread, and [`catalog`] tells it what each
//! table looked like where its rows were logged.

pub mod catalog;
pub mod decode;
