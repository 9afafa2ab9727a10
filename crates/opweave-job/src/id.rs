//! The name by which any later process finds a job.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::Error;

/// `backend://slug`, or `backend://scope/slug` where a backend needs a region or a namespace to
/// find the job: `local://train-7f3k2`, `aws-batch://us-east-1/train-7f3k2`.
///
/// The slug is a valid name on every backend, and is safe in a path or a script: at most 38 of
/// `a-z`, `0-9` and `-`, starting with a letter and not ending in `-`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobId {
    backend: String,
    scope: Option<String>,
    slug: String,
}

const MAX_STEM: usize = 32;
const RANDOM_CHARS: usize = 5;
const MAX_PART: usize = 63;

impl JobId {
    /// A fresh id for a job called `name`, which may be any text.
    ///
    /// `backend` is made of `a-z`, `0-9` and `-`; `scope` may also hold capitals, `_` and `.`.
    pub fn generate(backend: &str, scope: Option<&str>, name: &str) -> Result<Self, Error> {
        let slug = format!("{}-{}", stem(name), random_suffix());
        Self::checked(backend, scope, &slug).ok_or_else(|| {
            let scope = scope
                .map(|scope| format!(" in `{scope}`"))
                .unwrap_or_default();
            Error::new(format_args!(
                "`{backend}`{scope} cannot be part of a job id"
            ))
        })
    }

    /// The backend that the job was first placed on.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// Where on its backend the job was first launched, if the backend has such places.
    pub fn scope(&self) -> Option<&str> {
        self.scope.as_deref()
    }

    /// The scope, unless the job has moved to `backend` from another.
    pub fn scope_on(&self, backend: &str) -> Option<&str> {
        self.scope().filter(|_| self.backend == backend)
    }

    /// The part after the last `/`.
    pub fn slug(&self) -> &str {
        &self.slug
    }

    fn checked(backend: &str, scope: Option<&str>, slug: &str) -> Option<Self> {
        let is_label = |text: &str, limit| {
            text.len() <= limit
                && text.starts_with(|c: char| c.is_ascii_lowercase())
                && !text.ends_with('-')
                && text
                    .chars()
                    .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
        };
        let is_scope = |text: &str| {
            text.len() <= MAX_PART
                && text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let valid = is_label(backend, MAX_PART)
            && scope.is_none_or(is_scope)
            && is_label(slug, MAX_STEM + 1 + RANDOM_CHARS);
        valid.then(|| Self {
            backend: backend.to_owned(),
            scope: scope.map(str::to_owned),
            slug: slug.to_owned(),
        })
    }
}

fn stem(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    let mut stem = words.join("-").to_ascii_lowercase();
    if !stem.starts_with(|c: char| c.is_ascii_lowercase()) {
        stem.insert_str(0, "job-");
    }
    stem.truncate(MAX_STEM);
    stem.trim_end_matches('-').to_owned()
}

fn random_suffix() -> String {
    // No vowels, so no words.
    const ALPHABET: &[u8; 30] = b"0123456789bcdfghjkmnpqrstvwxyz";
    // An id is no secret, so the clock will do where the system gives no randomness.
    let clock = || {
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .subsec_nanos()
    };
    let mut bits = getrandom::u32().unwrap_or_else(|_| clock()) as usize;
    let mut next = || {
        let letter = ALPHABET[bits % ALPHABET.len()];
        bits /= ALPHABET.len();
        char::from(letter)
    };
    (0..RANDOM_CHARS).map(|_| next()).collect()
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed =
            text.split_once("://")
                .and_then(|(backend, rest)| match rest.split_once('/') {
                    Some((scope, slug)) => Self::checked(backend, Some(scope), slug),
                    None => Self::checked(backend, None, rest),
                });
        parsed.ok_or_else(|| {
            Error::new(format_args!(
                "{} is not a job id such as local://train-7f3k2",
                opweave_text::quoted(text)
            ))
        })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.scope {
            Some(scope) => write!(f, "{}://{scope}/{}", self.backend, self.slug),
            None => write!(f, "{}://{}", self.backend, self.slug),
        }
    }
}

impl TryFrom<String> for JobId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<JobId> for String {
    fn from(id: JobId) -> Self {
        id.to_string()
    }
}
