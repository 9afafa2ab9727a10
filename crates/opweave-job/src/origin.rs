//! The file that a setting came from, for errors that only show once a backend is known.

use std::sync::Arc;

use opweave_text::{Fault, Source};

use crate::Error;

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    /// A file in which the setting stands under its own keys.
    File(Arc<Source>),
    /// Likewise, but under the profile of this name.
    Profile(Arc<Source>, String),
    /// A line of a `.torchxconfig`, which has other keys.
    Line(Arc<Source>, usize),
}

impl Origin {
    pub(crate) fn of(source: &Source) -> Self {
        Self::File(Arc::new(source.clone()))
    }

    pub(crate) fn in_profile(&self, name: &str) -> Self {
        let (Self::File(source) | Self::Profile(source, _) | Self::Line(source, _)) = self;
        Self::Profile(Arc::clone(source), name.to_owned())
    }

    /// A setting's fault, with its file and line if it came from a file.
    pub(crate) fn error(origin: Option<&Self>, fault: Fault) -> Error {
        match origin {
            Some(Self::File(source)) => source.error(fault).into(),
            Some(Self::Profile(source, name)) => {
                source.error(fault.under(name).under("profile")).into()
            }
            Some(Self::Line(source, line)) => source.error(fault).on_line(*line).into(),
            None => Error(fault),
        }
    }
}
