//! One launcher and one handle for every backend.
