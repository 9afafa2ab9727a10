//! Whatever a peer sends on a lane is refused, or decodes to a message that encodes the same. No
//! frame takes much more memory than the limit.

#![no_main]

const POOL_LIMIT: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    opweave_exec_tcp::fuzz(bytes, POOL_LIMIT);
    opweave_fuzz::assert_peak_below(16);
});
