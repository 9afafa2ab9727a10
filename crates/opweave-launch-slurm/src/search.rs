//! Finding jobs of which this machine has no locator.
//!
//! A job of opweave's is known by its working directory, which is its folder.

use std::collections::BTreeMap;
use std::sync::Arc;

use opweave_backend::{Attach, Error, ErrorKind, Result};
use opweave_job::{JobId, Status};

use crate::cluster::Cluster;
use crate::folder::{Folder, Label};
use crate::history::History;
use crate::options::Options;
use crate::record::Record;
use crate::run::{self, Place, SlurmRun};

struct Found {
    record: Record,
    label: Label,
    /// Whether the record is the controller's, not the accounting's.
    is_current: bool,
    /// The folders of the job's earlier launches.
    older: Vec<Folder>,
}

pub(crate) async fn run(
    cluster: Arc<Cluster>,
    target: &Attach,
    options: &Options,
) -> Result<SlurmRun> {
    let cluster_name = cluster.name().await?;
    let place = |id, name: &str, folder, ranks| Place {
        cluster: cluster_name.to_owned(),
        bin_dir: options.bin_dir.clone(),
        name: name.to_owned(),
        older: Vec::new(),
        least_minutes: None,
        id,
        folder,
        ranks,
    };
    let name = target.name();
    let is_wanted = |record: &Record| match target.job() {
        Some(_) => record.name == name,
        None => record.name.starts_with(name),
    };
    // The controller may have the job while the accounting is down.
    let (past, doubt) = match cluster.all_past().await {
        Ok((past, warning)) => (past, Ok(warning)),
        Err(error) => (Vec::new(), Err(error)),
    };
    if let Some(found) = newest(&cluster, past, is_wanted).await?.remove(target.id()) {
        let Found {
            record,
            label,
            older,
            ..
        } = found;
        let place = place(
            record.id,
            &record.name,
            Folder::at(&record.dir),
            label.ranks,
        );
        let mut run = SlurmRun::new(cluster, Place { older, ..place });
        run.found = Some(label);
        return Ok(run);
    }
    // The launcher was killed half-way, and Slurm has since run the job and forgotten it.
    let folder = Folder::named(name, target.dir(), options);
    if let Some(job) = target.job()
        && let Some(id) = folder.with(Folder::notes).await?.started
    {
        let place = place(id, name, folder, job.rank_count());
        return Ok(SlurmRun::new(cluster, place));
    }
    let message = format!(
        "the cluster `{cluster_name}` has no job {} of yours",
        target.id()
    );
    Err(Error::new(ErrorKind::NotFound, message).with_hints(doubt?))
}

/// With a warning, if some may be missing.
pub(crate) async fn statuses(cluster: &Cluster) -> Result<(Vec<Status>, Option<String>)> {
    let (past, warning) = cluster.all_past().await.unwrap_or_else(|error| {
        let warning = format!("jobs that only Slurm's accounting knows are left out: {error}");
        (Vec::new(), Some(warning))
    });
    let mut statuses = Vec::new();
    for found in newest(cluster, past, |_| true).await?.into_values() {
        let Found {
            record,
            label,
            is_current,
            ..
        } = found;
        let folder = Folder::at(&record.dir);
        let history = folder.with(|it| History::default().updated(it)).await?;
        let trusted = Some(&record).filter(|record| is_current || record.has_ended());
        let progress = run::progress(trusted, &history, &folder).await?;
        let mut status = progress.status(label.id, label.name);
        status.attempt = history.attempt().unwrap_or(label.attempt);
        (status.queue, status.folder) = (Some(record.partition), label.copy);
        statuses.push(status);
    }
    Ok((statuses, warning))
}

/// Each job's newest launch whose folder is still there.
async fn newest(
    cluster: &Cluster,
    past: Vec<Record>,
    is_wanted: impl Fn(&Record) -> bool,
) -> Result<BTreeMap<JobId, Found>> {
    let current = cluster
        .all_current(None)
        .await?
        .into_iter()
        .map(|record| (record, true));
    let past = past.into_iter().map(|record| (record, false));
    let mut records: Vec<_> = current.chain(past).collect();
    records.retain(|(record, _)| is_wanted(record) && record.dir.ends_with(&record.name));
    // The first component of a heterogeneous job has the lowest number, and stands for the job.
    records.sort_by_key(|(record, is_current)| (record.name.clone(), record.id, !is_current));
    records.dedup_by(|(a, _), (b, _)| a.name == b.name);
    records.sort_by_key(|(record, _)| record.id);

    let mut jobs = BTreeMap::<_, Found>::new();
    for (record, is_current) in records {
        if let Some(label) = Folder::at(&record.dir)
            .with(|folder| Ok(folder.label()))
            .await?
        {
            let mut older = Vec::new();
            if let Some(before) = jobs.remove(&label.id) {
                older = before.older;
                older.push(Folder::at(before.record.dir));
            }
            jobs.insert(
                label.id.clone(),
                Found {
                    record,
                    label,
                    is_current,
                    older,
                },
            );
        }
    }
    Ok(jobs)
}
