//! Whether Slurm's `afterok` can stand for a job's `after`.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::try_join_all;
use opweave_backend::{Locator, Result};

use crate::cluster::Cluster;
use crate::run::{Place, SlurmRun};

/// It goes by Slurm's last state of each earlier job. Newer versions record one that was preempted
/// with a `GraceTime` as preempted for good, however well its restart ends.
pub(crate) async fn is_sound(cluster: Arc<Cluster>, earlier: &[Locator]) -> Result<bool> {
    let (here, mut restartable) = (cluster.name().await?, Vec::new());
    for locator in earlier {
        let run = SlurmRun::new(Arc::clone(&cluster), locator.parse::<Place>()?);
        if run.place.cluster != here {
            return Ok(false);
        }
        let label = run.history().await?.label;
        restartable.extend(label.is_none_or(|it| it.restarts.is_some()).then_some(run));
    }
    if restartable.is_empty() {
        return Ok(true);
    }
    let records = try_join_all(restartable.iter().map(SlurmRun::record)).await?;
    let partitions = records.into_iter().flatten().map(|it| it.partition);
    for partition in BTreeSet::from_iter(partitions) {
        let args = ["show", "partition", &partition];
        let shown = cluster.commands.run("scontrol", &args).await?;
        if !shown.split_whitespace().any(|it| it == "GraceTime=0") {
            return Ok(false);
        }
    }
    // There, it is a QOS that has the `GraceTime`.
    let config = cluster.commands.run("scontrol", &["show", "config"]);
    Ok(!config.await?.contains("preempt/qos"))
}
