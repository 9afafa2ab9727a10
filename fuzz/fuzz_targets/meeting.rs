//! Whatever reaches a rank's port is read without a panic, and takes no more memory than it brings.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| opweave_meet::fuzz(bytes));
