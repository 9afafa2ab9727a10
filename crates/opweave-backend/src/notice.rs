//! What a library has to say while it works, since it does not print.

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
    /// That the job as written is likely a mistake, such as one worker for eight GPUs.
    Advice(String),
    /// What a dry run would ship, with a line for each file.
    Code(String),
}
