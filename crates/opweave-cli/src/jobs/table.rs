//! Jobs as a table.

use std::time::Duration;

use opweave::launch::Summary;

use crate::output;

const HEADER: [&str; 9] = [
    "ID", "NAME", "SWEEP", "QUEUE", "STATE", "ATTEMPT", "AGE", "DURATION", "MESSAGE",
];
const SWEEP: usize = 2;

pub(super) fn of(jobs: &[Summary]) -> String {
    let mut rows = vec![HEADER.map(str::to_owned).to_vec()];
    rows.extend(jobs.iter().map(row));
    if jobs.iter().all(|job| job.sweep.is_empty()) {
        rows.iter_mut().for_each(|row| drop(row.remove(SWEEP)));
    }
    output::table(rows).trim_fmt()
}

pub(super) fn values(job: &Summary) -> String {
    let pairs = job
        .sweep
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    Vec::from_iter(pairs).join(" ")
}

fn row(job: &Summary) -> Vec<String> {
    let status = &job.status;
    let age = job.submitted.map(|it| it.elapsed().unwrap_or_default());
    let mut queue = status.queue.clone().unwrap_or_default();
    if job.backend != status.id.backend() {
        queue += &format!(" on {}", job.backend);
    }
    let message = status.message.iter().flat_map(|it| it.lines()).next();
    vec![
        status.id.to_string(),
        status.name.clone(),
        values(job),
        queue,
        status.state.to_string(),
        status.attempt.to_string(),
        age.map_or("-".to_owned(), brief),
        job.duration().map_or("-".to_owned(), brief),
        message.unwrap_or_default().to_owned(),
    ]
}

/// In its two largest units, as one word.
pub(crate) fn brief(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3_600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3_600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3_600 % 24),
    }
}
