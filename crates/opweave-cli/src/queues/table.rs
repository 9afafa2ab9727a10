//! A selection as a table: the queues that fit, best first, then those that were ruled out.

use std::collections::BTreeSet;
use std::time::Duration;

use comfy_table::CellAlignment;
use opweave::select::{Environment, JobQueue, Selection};

use crate::jobs::brief;
use crate::output;

const HEADER: [&str; 10] = [
    "#",
    "QUEUE",
    "BACKEND",
    "REGION",
    "FREE GPUS",
    "FREE HOSTS",
    "FREE vCPUS",
    "WAITING",
    "LIMIT",
    "NOTE",
];
const TEXTS: [&str; 4] = ["QUEUE", "BACKEND", "REGION", "NOTE"];
const TYPES_SHOWN: usize = 2;

pub(super) fn of(selection: &Selection) -> String {
    let kept = (1..).zip(selection.kept()).map(|(place, queue)| {
        let note = match &queue.blocked {
            Some(reason) => format!("blocked: {reason}"),
            None => instance_types(queue),
        };
        row(queue, Some(place), note)
    });
    let dropped = selection.dropped().iter().filter(|d| !d.by_name());
    let dropped = dropped.map(|d| row(&d.queue, None, format!("ruled out: {}", d.reason)));
    let mut rows = vec![HEADER.map(str::to_owned).to_vec()];
    rows.extend(kept.chain(dropped));
    for column in (0..HEADER.len()).rev() {
        if rows.iter().skip(1).all(|row| row[column].is_empty()) {
            rows.iter_mut().for_each(|row| drop(row.remove(column)));
        }
    }
    let is_number = rows[0].iter().map(|title| !TEXTS.contains(&title.as_str()));
    let is_number: Vec<bool> = is_number.collect();

    let mut table = output::table(rows);
    for (column, is_number) in table.column_iter_mut().zip(is_number) {
        if is_number {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

fn row(queue: &JobQueue, place: Option<usize>, note: String) -> Vec<String> {
    let environments = || queue.environments.iter();
    let sum = |of: fn(&Environment) -> u64| environments().map(of).fold(0, u64::saturating_add);
    // A job runs within one environment, so only the freest matters.
    let hosts = environments()
        .map(Environment::free_hosts)
        .fold(0.0, f64::max);
    let hosts = (hosts * 10.0).floor() / 10.0;
    let part = |free, all| format!("{} of {}", sum(free), sum(all));
    // A backend need not count the load of a queue that is ruled out.
    let counted = |text: String| place.map_or("-".to_owned(), |_| text);
    let gpus = (sum(Environment::max_gpus) > 0)
        .then(|| part(Environment::free_gpus, Environment::max_gpus));
    let limit = queue.max_seconds.map(Duration::from_secs);
    vec![
        counted(place.unwrap_or_default().to_string()),
        queue.name.clone(),
        queue.backend.clone().unwrap_or_default(),
        queue.region.clone().unwrap_or_default(),
        gpus.map(counted).unwrap_or_default(),
        counted(hosts.to_string()),
        counted(part(Environment::free_vcpus, |e| e.max_vcpus)),
        counted(queue.waiting_jobs.to_string()),
        limit.map(brief).unwrap_or_default(),
        note,
    ]
}

/// The smallest of the types that the job could run on.
fn instance_types(queue: &JobQueue) -> String {
    let types = queue.environments.iter().flat_map(|e| &e.instance_types);
    let types: BTreeSet<_> = types.map(|host| (host.vcpus, host.name.as_str())).collect();
    let names: Vec<_> = types.iter().take(TYPES_SHOWN).map(|host| host.1).collect();
    match (names.join(", "), types.len() - names.len()) {
        _ if types.is_empty() => "instance types unknown".to_owned(),
        (names, 0) => names,
        (names, more) => format!("{names} and {more} more"),
    }
}
