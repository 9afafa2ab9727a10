//! Supervision against a scripted backend, on a paused clock.

mod choosing;
mod detaching;
mod failover;
mod many;
mod scripted;
mod supervising;
