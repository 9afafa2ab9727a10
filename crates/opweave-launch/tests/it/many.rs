//! Jobs that wait for their turn.

use std::env;
use std::future::pending;

use opweave_job::{Reason, State};

use crate::scripted::{RUNNING, Scripted, failed, job, succeeded};

#[tokio::test(start_paused = true)]
async fn a_chain_that_is_run_again_keeps_its_order() {
    let backend = Scripted::new([
        vec![succeeded()],
        vec![RUNNING, failed(Reason::Exited)],
        vec![RUNNING, RUNNING, RUNNING, succeeded()],
        vec![RUNNING, succeeded()],
        vec![succeeded()],
    ]);
    let launchers = backend.launchers();
    let prepare = launchers.launch(job().named("prepare")).await.unwrap();
    let train = launchers.launch(job().after("prepare")).await.unwrap();
    assert_eq!(train.wait().await.unwrap().reason, Some(Reason::Exited));

    let both = vec![train.id().clone(), prepare.id().clone()];
    let ids = launchers.launch_all(both).await.unwrap();
    let again = launchers.attach(&ids[1]).await.unwrap();
    assert_eq!(again.spec().unwrap().after, [ids[0].to_string()]);
    assert_eq!(again.wait().await.unwrap().state, State::Succeeded);
    assert_eq!(launchers.find("prepare").await.unwrap().id(), &ids[0]);

    let alone = launchers.rerun(&train).await.unwrap();
    assert!(alone.spec().unwrap().after.is_empty());
}

#[tokio::test]
async fn a_keeper_gets_the_secrets_that_its_client_was_given() {
    const TEST: &str = "a_keeper_gets_the_secrets_that_its_client_was_given";
    const AS_KEEPER: &str = "as-the-keeper";
    let backend = Scripted::new([]);
    if env::args().any(|word| word == AS_KEEPER) {
        backend.world().echoes = true;
        return backend.launchers().keep(pending()).await.unwrap();
    }
    let program = env::current_exe().unwrap();
    let keeper = [program.to_str().unwrap(), "--quiet", TEST, AS_KEEPER];
    let launchers = backend.launchers().keeper(keeper).secret("GIVEN", "hush");
    let mut job = job();
    job.roles[0].secret_env.push("GIVEN".into());
    let ids = launchers.launch_all(job).await.unwrap();
    let ended = launchers.wait_all(&ids).await.unwrap().remove(0);
    let message = ended.message.unwrap();
    assert!(message.starts_with(r#"{"GIVEN": "***""#), "{message}");
}
