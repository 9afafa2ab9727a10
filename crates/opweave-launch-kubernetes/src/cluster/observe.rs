//! Reads the objects of all the attempts that are followed, in a bounded number of calls.
//!
//! The pods and Jobs of up to 100 attempts are listed together, when a watch reports a change or
//! after 10 s. Warning events are listed only while a pod is missing or being set up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod};
use opweave_backend::{Batcher, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Api;
use crate::state::{Note, Notes, Objects};
use crate::{kueue, marks};

/// The pause between two readings. Each is one list of pods and one of Jobs.
const READ_INTERVAL: Duration = Duration::from_millis(300);
/// The pause between two readings of why pods are missing or slow to start.
const NOTES_INTERVAL: Duration = Duration::from_secs(2);
/// Their names go into the URL, of which proxies allow 8 KiB.
const MAX_ATTEMPTS_PER_READ: usize = 100;

#[derive(Clone)]
pub(crate) struct Observer(Batcher<String, Arc<Objects>>);

struct Reader {
    api: Api,
    notes: Mutex<Option<(Instant, Arc<Notes>)>>,
}

impl Observer {
    pub(super) fn new(api: Api) -> Self {
        let notes = Mutex::default();
        let reader = Arc::new(Reader { api, notes });
        let read = move |names| Arc::clone(&reader).read(names);
        Self(Batcher::new(READ_INTERVAL, MAX_ATTEMPTS_PER_READ, read))
    }

    /// The objects of the attempt called `name`, read after this call began.
    pub(crate) async fn objects(&self, name: &str) -> Result<Arc<Objects>> {
        Ok(self.0.get(name.to_owned()).await?.unwrap_or_default())
    }
}

impl Reader {
    async fn read(self: Arc<Self>, names: Vec<String>) -> Result<HashMap<String, Arc<Objects>>> {
        let selector = format!("{} in ({})", marks::LAUNCH, names.join(","));
        // Pods first, so that whatever made a Job delete a pod is seen along with the deletion.
        let pods = self.api.list::<Pod>(&selector).await?;
        let jobs = self.api.list::<Job>(&selector).await?;
        let mut attempts = Objects::by_attempt(jobs, pods);
        let notes = self.notes(&attempts).await;
        let attempts = attempts.drain().map(|(name, objects)| {
            let notes = Arc::clone(&notes);
            (name, Arc::new(Objects { notes, ..objects }))
        });
        Ok(attempts.collect())
    }

    /// They only explain a wait, so a user who may not read them does without.
    async fn notes(&self, attempts: &HashMap<String, Objects>) -> Arc<Notes> {
        if !attempts.values().any(Objects::needs_notes) {
            return Arc::default();
        }
        if let Some((read_at, notes)) = &*self.notes.lock()
            && read_at.elapsed() < NOTES_INTERVAL
        {
            return Arc::clone(notes);
        }
        let events = self.api.list_where::<Event>("type=Warning").await;
        let mut notes = Note::of_events(events.unwrap_or_default());
        let jobs = attempts.values().flat_map(|objects| &objects.jobs);
        notes.extend(kueue::notes(&self.api, jobs.collect()).await);
        let notes = Arc::new(notes);
        *self.notes.lock() = Some((Instant::now(), Arc::clone(&notes)));
        notes
    }
}
