//! Runs an actor's part of a plan.
