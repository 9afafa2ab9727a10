//! What a library has to say while it works, since it does not print.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A message for the user that is neither a result nor an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Notice {
    /// What a launch is busy with. Each replaces the one before.
    Progress(String),
    /// Something worth knowing, such as a fallback that was taken.
    Warning(String),
}

/// Where notices go. By default, nowhere.
#[derive(Clone, Default)]
pub(crate) struct Notices(Option<Arc<dyn Fn(Notice) + Send + Sync>>);

impl Notices {
    pub(crate) fn to(listener: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub(crate) fn send(&self, notice: Notice) {
        if let Some(listener) = &self.0 {
            listener(notice);
        }
    }

    pub(crate) fn warn(&self, message: impl fmt::Display) {
        self.send(Notice::Warning(message.to_string()));
    }
}

impl fmt::Debug for Notices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Notices")
    }
}
