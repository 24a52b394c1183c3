#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| stardb_fuzz::blocks(input));
