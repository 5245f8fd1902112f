//! The consumers that are programs in this directory.

use std::process::Command;

use tempfile::TempDir;
use walrelay_integration::*;

pub const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/subscribers");

/// Compiles and lints a program beside this file. Returns its directory, and the class path to run it.
pub fn compile_java(class: &str, libraries: &str) -> (TempDir, String) {
    let classes = scratch_dir();
    Command::new("javac")
        .args(["-J-XX:TieredStopAtLevel=1", "-proc:none", "-Werror"])
        .args(["-Xlint:all,-path,-classfile", "-cp", libraries, "-d"])
        .arg(classes.path())
        .arg(format!("{PROGRAMS}/{class}.java"))
        .ok();
    let path = format!("{libraries}:{}", classes.path().display());
    (classes, path)
}
