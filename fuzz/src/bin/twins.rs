#![no_main]

#[path = "../../../tests/parsers/twins.rs"]
mod target;

libfuzzer_sys::fuzz_target!(|input: &[u8]| target::run(input));
