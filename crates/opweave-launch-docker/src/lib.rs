//! Runs opweave jobs as Docker containers.
