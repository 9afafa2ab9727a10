//! Commands on jobs that were launched earlier.

use std::io;
use std::time::Duration;

use humantime::format_duration;
use opweave::job::{State, Status};
use opweave::launch::{ErrorKind, JobHandle, Launchers, LogQuery, UserSignals};

use super::report;
use crate::failure::Result;
use crate::output::{self, progress};

pub(super) async fn status(job: &JobHandle, json: bool) -> Result {
    let status = job.poll().await?;
    let silence = job.silence().await.unwrap_or_else(|error| {
        output::warn(format_args!(
            "cannot tell how long it has been silent: {error}"
        ));
        None
    });
    let silence = silence.map(|it| Duration::from_secs(it.as_secs()));
    if json {
        let mut fields = serde_json::json!(status);
        if let Some(silence) = silence {
            fields["silent_seconds"] = silence.as_secs().into();
        }
        return output::json(&fields);
    }
    let rows = [
        ("id", Some(status.id.to_string())),
        ("name", Some(output::one_line(&status.name))),
        ("queue", status.queue.as_deref().map(output::one_line)),
        ("attempt", Some(status.attempt.to_string())),
        ("state", Some(status.state.to_string())),
        ("reason", status.reason.map(|reason| reason.to_string())),
        ("exit code", status.exit_code.map(|code| code.to_string())),
        (
            "failed rank",
            status.failed_rank.map(|rank| rank.to_string()),
        ),
        (
            "silent for",
            silence.map(|it| format_duration(it).to_string()),
        ),
        ("folder", status.folder.map(|it| it.display().to_string())),
        ("message", status.message),
    ];
    // A message's further lines are indented, so that none reads as a row.
    let row = |(key, value): (&str, Option<String>)| {
        Some(format!(
            "{key:<12} {}",
            value?.replace('\n', &format!("\n{:13}", ""))
        ))
    };
    output::line(Vec::from_iter(rows.into_iter().filter_map(row)).join("\n"))
}

pub(super) async fn list(launchers: &Launchers, backend: Option<&str>, json: bool) -> Result {
    let statuses = launchers.list(backend).await?;
    if json {
        return output::json(&statuses);
    }
    if statuses.is_empty() {
        output::note("there are no jobs");
        return Ok(());
    }
    let header = ["ID", "NAME", "QUEUE", "STATE", "ATTEMPT", "MESSAGE"].map(str::to_owned);
    let rows = [header.to_vec()]
        .into_iter()
        .chain(statuses.into_iter().map(row));
    output::line(output::table(rows).trim_fmt())
}

pub(super) async fn logs(job: &JobHandle, query: LogQuery) -> Result {
    let mut signals = UserSignals::new()?;
    let written = tokio::select! {
        written = job.write_logs(query, io::stdout(), io::stderr()) => written,
        never = signals.pass_to(job) => never,
    };
    match written {
        Err(error) if error.kind() == ErrorKind::OutputClosed => Ok(()),
        outcome => Ok(outcome?),
    }
}

pub(super) async fn wait(job: &JobHandle) -> Result {
    let mut signals = UserSignals::new()?;
    // Waiting puts up with a backend that is away for a while, but not with one that was never there.
    job.poll().await?;
    let status = tokio::select! {
        status = job.wait() => status,
        never = progress::track(job) => never,
        never = signals.pass_to(job) => never,
    };
    progress::clear();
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

pub(super) async fn remove(job: JobHandle, with_folder: bool) -> Result {
    if with_folder {
        return Ok(job.remove_with_folder().await?);
    }
    let folder = job.poll().await?.folder;
    job.remove().await?;
    if let Some(folder) = folder.filter(|it| it.exists()) {
        output::note(format_args!(
            "the workers' folder stays: {}",
            folder.display()
        ));
    }
    Ok(())
}

fn row(status: Status) -> Vec<String> {
    let message = status.message.unwrap_or_default();
    vec![
        status.id.to_string(),
        status.name,
        status.queue.unwrap_or_default(),
        status.state.to_string(),
        status.attempt.to_string(),
        message.lines().next().unwrap_or_default().to_owned(),
    ]
}
