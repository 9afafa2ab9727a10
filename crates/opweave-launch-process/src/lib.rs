//! Runs opweave jobs as local processes.
