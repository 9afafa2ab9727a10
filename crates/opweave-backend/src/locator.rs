//! What a backend notes in order to find an attempt again.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A backend's own note of where an attempt is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Locator(pub(crate) opweave_store::Locator);

impl Locator {
    /// Holds `value`. One that JSON cannot hold gives a locator that cannot be parsed.
    pub fn new(value: &impl Serialize) -> Self {
        Self(opweave_store::Locator::new(value))
    }

    /// The value that it was made from.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        self.0.parse().map_err(|why| {
            Error::other(format_args!(
                "the job's record does not say where the job is: {why}"
            ))
        })
    }
}

impl From<Locator> for opweave_store::Locator {
    fn from(locator: Locator) -> Self {
        locator.0
    }
}

impl From<opweave_store::Locator> for Locator {
    fn from(stored: opweave_store::Locator) -> Self {
        Self(stored)
    }
}
