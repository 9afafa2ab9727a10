//! The replicas' output. Kubernetes merges stdout and stderr.

mod cursor;
mod replica;
mod saved;

use std::collections::HashMap;
use std::sync::Arc;

use futures::channel::mpsc;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::LogParams;
use opweave_launch::backend::Progress;
use opweave_launch::{Error, ErrorKind, LogQuery, LogStream, Result};
use tokio::sync::watch;

use self::replica::Reader;
pub(crate) use self::saved::Saved;
use crate::marks;
use crate::run::{Followed, Reading};
use crate::state::pod;

/// What the readers need to know of the attempt.
#[derive(Default)]
struct View {
    /// The pods that have a log, by rank.
    pods: HashMap<u32, Source>,
    ended: bool,
}

#[derive(Clone)]
struct Source {
    pod: String,
    growing: bool,
}

pub(crate) async fn stream(followed: Arc<Followed>, query: LogQuery) -> Result<LogStream> {
    let view = match query.follow {
        true => View::default(),
        false => View::of(&followed.read().await?),
    };
    let (output, chunks) = mpsc::channel(0);
    // Polled as part of the stream, so that nothing is read unless it is taken.
    let reading = async move {
        let (views, view) = watch::channel(view);
        let ranks = (0..followed.world_size()).filter(|&rank| query.wants(rank));
        let readers = ranks.map(|rank| Reader::new(&followed, rank, view.clone(), output.clone()));
        let readers: Vec<_> = readers.collect();
        if !query.follow {
            let mut result = Ok(());
            for reader in readers {
                result = result.and(reader.read_so_far().await);
            }
            return result;
        }
        let readers: FuturesUnordered<_> = readers.into_iter().map(Reader::follow).collect();
        tokio::select! {
            results = readers.collect::<Vec<_>>() => results.into_iter().collect(),
            error = keep_up_to_date(&followed, &views) => Err(error),
        }
    };
    // One replica's error comes last, so that it costs the others nothing.
    let reading = reading.boxed().shared();
    let driven = reading.clone().into_stream().filter_map(|_| async { None });
    let error = reading.into_stream().filter_map(|it| async { it.err() });
    let chunks = stream::select(chunks.map(Ok), driven);
    Ok(LogStream::new(chunks.chain(error.map(Err))))
}

/// Returns only if the attempt could never be read. A login that expires later may be renewed.
async fn keep_up_to_date(followed: &Followed, views: &watch::Sender<View>) -> Error {
    let mut has_read = false;
    loop {
        let mut waiting = true;
        let version = followed.subscription.version();
        match followed.read().await {
            Ok(reading) => {
                waiting = reading.verdict.progress != Progress::Running;
                has_read = true;
                views.send_replace(View::of(&reading));
            }
            Err(error) if has_read || error.kind() == ErrorKind::Unavailable => {}
            Err(error) => return error,
        }
        followed.subscription.changed(version, waiting).await;
    }
}

impl View {
    fn of(reading: &Reading) -> Self {
        let pods = reading.objects.pods_by_rank().into_iter();
        let pods = pods.filter(|(_, pod)| pod::has_started(pod));
        let sources = pods.map(|(rank, pod)| {
            let growing = pod::is_active(pod, Timestamp::now());
            let pod = pod.name_any();
            (rank, Source { pod, growing })
        });
        Self {
            pods: sources.collect(),
            ended: matches!(reading.verdict.progress, Progress::Ended(_)),
        }
    }
}

fn params(follow: bool, since_time: Option<Timestamp>) -> LogParams {
    LogParams {
        container: Some(marks::CONTAINER.to_owned()),
        timestamps: true,
        follow,
        since_time,
        ..LogParams::default()
    }
}
