//! Why an object is held up, where its own status does not say.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;

/// The latest note on each object, by its uid.
pub(crate) type Notes = HashMap<String, Note>;

/// A warning event, or Kueue's reason for holding a Job back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Note {
    pub(crate) reason: String,
    pub(crate) message: String,
    /// When the first warning with this reason came.
    pub(crate) since: Option<Timestamp>,
}

impl Note {
    pub(crate) fn of_events(mut events: Vec<Event>) -> Notes {
        events.sort_by_key(|event| event.last_timestamp.clone());
        let mut notes = Notes::new();
        for event in events {
            let Some(uid) = event.involved_object.uid else {
                continue;
            };
            let reason = event.reason.unwrap_or_default();
            let earlier = notes.get(&uid).filter(|note| note.reason == reason);
            let first = event.first_timestamp.map(|time| time.0);
            let since = earlier.and_then(|note| note.since);
            let note = Note {
                since: since.into_iter().chain(first).min(),
                message: event.message.unwrap_or_default(),
                reason,
            };
            notes.insert(uid, note);
        }
        notes
    }
}

/// Kubernetes' own words, on one line.
pub(super) fn quote(reason: &str, message: &str) -> String {
    let words = message.split(|c: char| c.is_whitespace() || c.is_control());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    match (reason, words.join(" ")) {
        ("", message) => message,
        (reason, message) if message.is_empty() => reason.to_owned(),
        (reason, message) => format!("{reason}: {message}"),
    }
}
