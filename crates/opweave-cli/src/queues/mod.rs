//! The `queues` command.

mod table;

use std::path::{Path, PathBuf};

use opweave::job::{Config, JobSpec};
use opweave::launch::{self, need, order};
use opweave::select::{JobQueue, Selection, choose};
use opweave::text::Source;

use crate::failure::{Failure, Result};
use crate::jobs::JobFlags;
use crate::output::{self, progress};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show which queues could run a job, best first, and why the others could not
    Queues(Box<Args>),
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A queue's name, or a pattern with * and ? [default: the job's, or else *]
    #[arg(conflicts_with = "queue")]
    pattern: Option<String>,
    /// A job file; flags override it
    #[arg(long, value_name = "FILE")]
    job: Option<PathBuf>,
    /// Read the queues from a queue file; `-` for stdin
    #[arg(long, value_name = "FILE", conflicts_with_all = ["on", "profile"])]
    from: Option<PathBuf>,
    /// Print the queues that fit as a queue file
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "The job, as for `run`")]
    flags: JobFlags,
}

impl Command {
    pub(crate) async fn run(self) -> Result {
        let Self::Queues(args) = self;
        let is_file = |pattern: &&String| Path::new(pattern).is_file();
        let slip = args.pattern.as_ref().filter(is_file);
        let slip = slip.map(|file| format!("for a job file, pass --job {file}"));
        let json = args.json;
        let (job, selection) = args.rank().await?;
        for warning in selection.warnings() {
            output::warn(output::one_line(warning));
        }
        if json {
            let json = serde_json::to_string_pretty(selection.kept());
            output::exact(json.map_err(Failure::no)? + "\n")?;
        } else if !selection.kept().is_empty() {
            output::line(table::of(&selection))?;
            if let all @ [first, _, ..] = selection.kept() {
                let (name, why) = (output::one_line(&first.name), order(&job)?.why_first(all));
                output::line(format_args!("\n{name} is first: {why}"))?;
            }
        }
        selection.into_result().map(drop).map_err(|none| {
            let failure = Failure::no(none.message());
            let hint = slip.as_deref().or(none.hint());
            hint.into_iter().fold(failure, Failure::with_hint)
        })
    }
}

impl Args {
    async fn rank(mut self) -> Result<(JobSpec, Selection)> {
        let launchers = launch::launchers().on_notice(progress::on_notice);
        let (file, pattern) = (self.job.as_deref(), self.pattern.as_deref());
        let Some(from) = &self.from else {
            let config = self.flags.config()?;
            let mut job = self.flags.into_job(file, &launchers, &config)?;
            let selection = launchers.config(config).rank(&mut job, pattern).await?;
            return Ok((job, selection));
        };
        // A file's queues have no backend, and so no settings.
        let queues = read(from, &std::mem::take(&mut self.flags.regions))?;
        let job = self.flags.into_job(file, &launchers, &Config::default())?;
        let pattern = pattern.or(job.queue.as_deref()).unwrap_or("*");
        let selection = choose(queues, pattern, &need(&job), order(&job)?);
        Ok((job, selection))
    }
}

fn read(file: &Path, regions: &[String]) -> Result<Vec<JobQueue>> {
    let source = Source::read(file).map_err(Failure::usage)?;
    let mut queues: Vec<JobQueue> = source.parse().map_err(Failure::usage)?;
    if !regions.is_empty() {
        queues.retain(|queue| queue.region.iter().any(|region| regions.contains(region)));
    }
    Ok(queues)
}
