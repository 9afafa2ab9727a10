//! What the ends of the pods' logs show.

use futures::{AsyncReadExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::LogParams;
use opweave_backend::{Activity, Error, Result};

use crate::cluster::Api;
use crate::marks;
use crate::run::{CALLS_AT_ONCE, Followed};
use crate::state::pod;

/// A line that does not end within this is output enough.
const MAX_BYTES: u64 = 1 << 20;

pub(crate) async fn activity(followed: &Followed) -> Result<Activity> {
    let (objects, mut activity) = (followed.read().await?.objects, Activity::default());
    let mut reads = Vec::new();
    let gang = objects.pods.iter().filter(|it| !marks::is_service(*it));
    for pod in gang.filter(|it| pod::is_running(it)) {
        pod::started_at(pod).inspect(|&at| activity.saw(at.into()));
        reads.push(tail(&followed.cluster.api, pod.name_any()));
    }
    let mut tails = stream::iter(reads).buffer_unordered(CALLS_AT_ONCE);
    while let Some(tail) = tails.try_next().await? {
        for (stamp, line) in tail.lines().filter_map(|line| line.split_once(' ')) {
            if let Ok(at) = stamp.parse::<Timestamp>() {
                activity.saw_line(at.into(), line);
            }
        }
    }
    Ok(activity)
}

async fn tail(api: &Api, pod: String) -> Result<String> {
    let params = LogParams {
        tail_lines: Some(Activity::LINES.into()),
        ..super::params(false, None)
    };
    let (mut log, mut bytes) = (api.log(&pod, &params).await?.take(MAX_BYTES), Vec::new());
    match tokio::time::timeout(api.timeout, log.read_to_end(&mut bytes)).await {
        Ok(Ok(_)) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        _ => Err(Error::unavailable(format_args!(
            "the output of the pod {pod} broke off"
        ))),
    }
}
