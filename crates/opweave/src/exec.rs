//! Running a plan, with the default transports wired in.
