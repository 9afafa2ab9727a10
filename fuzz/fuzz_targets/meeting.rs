//! Whatever reaches a rank's port admits nobody, and takes no more memory than it brings. A frame
//! is refused, or is written again as it came.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    opweave_meet::fuzz(bytes);
    opweave_fuzz::assert_peak_below(1);
});
