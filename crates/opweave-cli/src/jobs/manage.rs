//! Commands on jobs that were launched earlier.

use std::io;
use std::time::Duration;

use humantime::format_duration;
use opweave::job::State;
use opweave::launch::{ErrorKind, JobHandle, Launchers, LogQuery, UserSignals};

use super::{report, table};
use crate::failure::Result;
use crate::output::{self, progress};

pub(super) async fn status(job: &JobHandle, json: bool) -> Result {
    job.poll().await?;
    let summary = job.summary();
    let silence = job.silence().await.unwrap_or_else(|error| {
        output::warn(format_args!(
            "cannot tell how long it has been silent: {error}"
        ));
        None
    });
    let silence = silence.map(|it| Duration::from_secs(it.as_secs()));
    if json {
        let mut fields = serde_json::json!(summary);
        if let Some(silence) = silence {
            fields["silent_seconds"] = silence.as_secs().into();
        }
        return output::json(&fields);
    }
    let (status, fields) = (summary.status.clone(), serde_json::json!(summary));
    let time = |key: &str| Some(format!("{}Z", fields[key].as_str()?.split('.').next()?));
    let ends = summary.attempts.iter().map(|it| {
        let why = it.message.as_deref().unwrap_or_default();
        format!("attempt {}: {}", it.attempt, output::one_line(why))
    });
    let some = |text: String| Some(text).filter(|text| !text.is_empty());
    let rows = [
        ("id", Some(status.id.to_string())),
        ("name", Some(output::one_line(&status.name))),
        ("sweep", some(output::one_line(&table::values(&summary)))),
        ("command", summary.command.as_deref().map(spelt)),
        (
            "backend",
            (summary.backend != status.id.backend()).then(|| summary.backend.clone()),
        ),
        (
            "backend id",
            summary.backend_id.as_deref().map(output::one_line),
        ),
        ("queue", status.queue.as_deref().map(output::one_line)),
        ("attempt", Some(status.attempt.to_string())),
        ("state", Some(status.state.to_string())),
        ("reason", status.reason.map(|reason| reason.to_string())),
        ("exit code", status.exit_code.map(|code| code.to_string())),
        (
            "failed rank",
            status.failed_rank.map(|rank| rank.to_string()),
        ),
        ("submitted", time("submitted")),
        ("started", time("started")),
        ("ended", time("ended")),
        (
            "silent for",
            silence.map(|it| format_duration(it).to_string()),
        ),
        ("folder", status.folder.map(|it| it.display().to_string())),
        ("earlier", some(Vec::from_iter(ends).join("\n"))),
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

/// On one line, with the words that need it in quotes.
fn spelt(command: &[String]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,@+".contains(c);
    let word = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.clone(),
        false => format!("{word:?}"),
    };
    Vec::from_iter(command.iter().map(word)).join(" ")
}

pub(super) async fn list(
    launchers: &Launchers,
    backend: Option<&str>,
    pattern: &str,
    states: &[State],
    json: bool,
) -> Result {
    let mut jobs = launchers.summaries(backend, pattern).await?;
    jobs.retain(|job| states.is_empty() || states.contains(&job.status.state));
    if json {
        return output::json(&jobs);
    }
    if jobs.is_empty() {
        let such = if pattern == "*" && states.is_empty() {
            ""
        } else {
            "such "
        };
        output::note(format_args!("there are no {such}jobs"));
        return Ok(());
    }
    output::line(table::of(&jobs))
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
