//! Images that have only some of the tools that the node script can use.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use opweave_job::State;

use crate::world::{World, job, script, until, wait};

/// Gives the image `trainer` a shell's usual tools, and `programs`, and nothing else. Returns
/// the folder that holds them.
pub(crate) fn only_with(world: &World, programs: &[&str]) -> PathBuf {
    let bin = world.dir.path().join("bin");
    std::fs::create_dir(&bin).unwrap();
    let usual = "cat date fold grep mkfifo readlink rm sh sleep tr".split(' ');
    for name in usual.chain(programs.iter().copied()) {
        let path = ["/usr/bin", "/bin", "/usr/local/bin"].map(|dir| format!("{dir}/{name}"));
        let found = path.iter().find(|path| std::fs::exists(path).unwrap());
        symlink(found.expect(name), bin.join(name)).unwrap();
    }
    world
        .aws
        .state()
        .paths
        .insert("trainer".into(), bin.to_str().unwrap().into());
    bin
}

/// With nobody attached, the main node stays for a slow one, and leaves when one fails.
pub(crate) async fn holds_together_alone(world: &World) {
    let run = async |spec| {
        let id = world.launchers.detach(spec).await.unwrap();
        let last = || world.aws.state().submitted().pop().unwrap();
        until(async || last()["stoppedAt"].is_u64()).await;
        assert!(last()["isTerminated"].is_null());
        wait(&world.launchers.attach(&id).await.unwrap()).await
    };
    let ended = async |text: &str| run(job(3, text)).await;
    assert_eq!(
        ended("[ $MASTER_ADDR = 127.0.0.1 ] && { [ $RANK != 1 ] || sleep 1; }")
            .await
            .state,
        State::Succeeded
    );
    // The whole container dies, and so can say nothing.
    let status = ended("[ $RANK != 2 ] || kill -9 0; exec sleep 600").await;
    assert_eq!((status.failed_rank, status.exit_code), (Some(2), Some(137)));
    for others in ["exit 0", "exec sleep 600"] {
        let status = ended(&format!("[ $RANK = 1 ] || {others}; sleep 0.3; exit 3")).await;
        assert_eq!(
            (status.failed_rank, status.exit_code),
            (Some(1), Some(3)),
            "{status}"
        );
    }
    // It stays for the gang alone, but a service can still fail the job.
    let with_service = |gang, service| job(2, gang).role(script(2, service).named("ps").service());
    let finds = "[ $OPWEAVE_ROLE_PS_ADDRS = 127.0.0.1,127.0.0.1 ]";
    let status = run(with_service(finds, "exec sleep 600")).await;
    assert_eq!(status.state, State::Succeeded, "{status}");
    let fails = "[ $ROLE_RANK = 1 ] || exec sleep 600; exit 3";
    let status = run(with_service("[ $RANK = 1 ] || exec sleep 600", fails)).await;
    assert_eq!(
        (status.failed_rank, status.exit_code),
        (Some(3), Some(3)),
        "{status}"
    );
}
