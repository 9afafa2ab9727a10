//! Commands on jobs that were launched earlier.

use std::io;
use std::time::Duration;

use comfy_table::{Table, presets};
use opweave::job::{State, Status};
use opweave::launch::{ErrorKind, JobHandle, Launchers, LogQuery};

use super::progress::ProgressLine;
use super::report;
use super::text::{printable, printable_lines};
use crate::failure::Result;
use crate::output;

pub(super) async fn status(job: &JobHandle, json: bool) -> Result {
    let status = job.poll().await?;
    if json {
        return print_json(&status);
    }
    let rows = [
        ("id", Some(status.id.to_string())),
        ("name", Some(printable(&status.name))),
        ("queue", status.queue),
        ("attempt", Some(status.attempt.to_string())),
        ("state", Some(status.state.to_string())),
        ("reason", status.reason.map(|reason| reason.to_string())),
        ("exit code", status.exit_code.map(|code| code.to_string())),
        (
            "failed rank",
            status.failed_rank.map(|rank| rank.to_string()),
        ),
        ("message", status.message),
    ];
    let mut known = rows
        .into_iter()
        .filter_map(|(key, value)| Some((key, printable_lines(&value?))));
    output::data(|out| known.try_for_each(|(key, value)| writeln!(out, "{key:<12} {value}")))
}

pub(super) async fn list(launchers: &Launchers, backend: Option<&str>, json: bool) -> Result {
    let statuses = launchers.list(backend).await?;
    if json {
        return print_json(&statuses);
    }
    if statuses.is_empty() {
        output::note("there are no jobs");
        return Ok(());
    }
    output::line(table(statuses).trim_fmt())
}

pub(super) async fn logs(job: &JobHandle, follow: bool, rank: Option<u32>) -> Result {
    let mut query = LogQuery::default();
    (query.follow, query.rank) = (follow, rank);
    match job.write_logs(query, io::stdout(), io::stderr()).await {
        Err(error) if error.kind() == ErrorKind::OutputClosed => Ok(()),
        outcome => Ok(outcome?),
    }
}

pub(super) async fn wait(job: &JobHandle, line: &ProgressLine) -> Result {
    // Waiting puts up with a backend that is away for a while, but not with one that was never there.
    job.poll().await?;
    let status = tokio::select! {
        status = job.wait() => status,
        never = line.track(job) => never,
    };
    line.clear();
    report::conclude(job, &status?).await
}

pub(super) async fn cancel(job: &JobHandle, grace: Option<Duration>) -> Result {
    job.poll().await?;
    let status = job.terminate(grace).await?;
    match status.state {
        State::Cancelled => output::note(status),
        _ => output::note(format_args!("the job had already ended: {status}")),
    }
    Ok(())
}

fn table(statuses: Vec<Status>) -> Table {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["ID", "NAME", "QUEUE", "STATE", "ATTEMPT", "MESSAGE"]);
    for status in statuses {
        let message = status.message.unwrap_or_default();
        let row = [
            status.id.to_string(),
            status.name,
            status.queue.unwrap_or_default(),
            status.state.to_string(),
            status.attempt.to_string(),
            message.lines().next().unwrap_or_default().to_owned(),
        ];
        table.add_row(row.map(|cell| printable(&cell)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table
}

fn print_json(value: &impl serde::Serialize) -> Result {
    output::data(|out| {
        serde_json::to_writer(&mut *out, value)?;
        writeln!(out)
    })
}
