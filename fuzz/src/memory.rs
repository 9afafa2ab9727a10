//! Watches the heap. libFuzzer's own limit on allocations needs a sanitizer, and so a nightly Rust.

use std::alloc::System;

use cap::Cap;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// Call it after each input, so that the first one to take too much is the one that fails.
pub fn assert_peak_below(mib: usize) {
    let peak = HEAP.max_allocated();
    assert!(peak < mib << 20, "the heap held {peak} bytes");
}
