//! Restarts, which are a keeper's to make.

use opweave::launch::DockerLauncher;
use opweave::launch::conformance::Suite;

use super::{image, user};
use crate::scenarios;

#[tokio::test]
#[ignore = "needs Docker"]
async fn detached_gangs_conform() {
    let (scratch, image) = (tempfile::tempdir().unwrap(), image());
    let suite = Suite::new(DockerLauncher::new(), scratch.path());
    let suite = suite.adapt(move |job| job.roles[0].image = Some(image.clone()));
    scenarios::conforms_with_a_keeper(suite).await;
}

#[test]
#[ignore = "needs Docker"]
fn a_stopped_rank_is_named_and_the_job_restarts() {
    scenarios::a_stopped_rank_is_named_and_the_job_restarts(&user(), "train");
}
