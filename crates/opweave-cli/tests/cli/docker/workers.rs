//! Several workers in a container, their signals, and the start-up program that runs them.

use opweave_testing::{IDLE, Ran, Signal, User, signal, sorted, started, text, tool, until};

use super::proxy::{Answer, Proxy};
use super::{container, docker, user};

/// An image of busybox, which goes when this is dropped.
struct Image(String);

impl Image {
    /// `setup` is run in the image's `/bin`, and `changes` are lines of a Dockerfile.
    fn new(name: &str, setup: &str, changes: &[&str]) -> Self {
        let name = format!("127.0.0.1:1/opweave-{name}:{}", std::process::id());
        let root = tempfile::tempdir().unwrap();
        let script = format!(
            r#"cd "$0"; chmod 755 .; mkdir bin; cp /bin/busybox bin
               (cd bin; for name in $(./busybox --list | grep -vx busybox); do ln -s busybox "$name"; done; {setup})
               tar -c . | docker import "$@""#
        );
        let mut args = vec!["-ec", &script, text(root.path())];
        args.extend(changes.iter().flat_map(|change| ["-c", change]));
        args.extend(["-", &name]);
        tool("sh", args.as_slice());
        Self(name)
    }

    fn user(&self) -> User {
        user().flags(&["--image", &self.0])
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        docker(&["image", "rm", "--force", &self.0]);
    }
}

#[test]
#[ignore = "needs a Docker engine"]
fn workers_have_ranks_and_logs_of_their_own() {
    let user = user();
    let script = "echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $(hostname | sed s/.*-//)";
    let ran = user.run("-n 2 --workers 2 --name four", script);
    let lines = [
        "0 0 0 4 rank0",
        "1 1 0 4 rank0",
        "2 0 1 4 rank2",
        "3 1 1 4 rank2",
    ];
    let prefixed = lines.map(|line| format!("[{}] {line}", &line[..1]));
    assert_eq!(sorted(ran.success()), prefixed);
    assert_eq!(
        user.opweave("logs four --rank 3").success(),
        "3 1 1 4 rank2\n"
    );
}

#[test]
#[ignore = "needs a Docker engine"]
fn the_first_worker_to_fail_is_named_though_its_container_ends_last() {
    let user = user();
    // Rank 2 passes the word on once its container has reported rank 3's failure, and stays until
    // rank 4 has been stopped. Its pause sets the times of the two failures apart.
    let script = r#"case $RANK in
        0) until [ -e /s/told ]; do sleep 0.1; done; exit 1;;
        1) exec sleep 600;;
        2) trap 'until [ -s /.opweave/result ]; do sleep 0.1; done; sleep 1; touch /s/told' TERM
           touch /s/ready; until [ -e /s/stopped ]; do sleep 0.1 & wait; done;;
        3) until [ -e /s/ready ] && [ -e /s/ready4 ]; do sleep 0.1; done; exit 7;;
        4) trap 'touch /s/stopped; exit' TERM; touch /s/ready4; while :; do sleep 0.1 & wait; done;;
        5) exec sleep 600;;
    esac"#;
    user.write(
        "job.toml",
        "[[role]]\nmounts = [{ source = '~', target = '/s' }]",
    );
    let ran = user.run("job.toml -n 3 --workers 2 --grace 10m --name gang", script);
    ran.fails(7, "rank 3 exited with 7");
    assert_eq!(user.status("gang")["failed_rank"], 3);
}

#[test]
#[ignore = "needs a Docker engine"]
fn the_worker_that_ran_out_of_memory_is_named() {
    let script = format!("[ $RANK = 3 ] && exec tail /dev/zero; {IDLE}");
    let hopeful = "echo 0 >$OPWEAVE_RESULT_FILE; exec tail /dev/zero";
    (user().run("--memory 64MiB", hopeful)).fails(137, "rank 0 ran out of memory");
    (user().run("-n 2 --workers 2 --memory 64MiB", &script)).fails(137, "rank 3 ran out of memory");
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_container_that_is_gone_is_named_by_its_first_rank() {
    let user = user();
    let id = user.detach("-n 2 --workers 2", IDLE);
    user.await_ready(&id, 4);
    super::kill_keeper(&user);
    docker(&["rm", "--force", &container(&id, 2)]);
    let status = user.outcome(&id);
    assert!(
        status["reason"] == "lost" && status["failed_rank"] == 2,
        "{status}"
    );
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_trainer_behind_a_script_saves_with_its_children_at_the_timeout() {
    let trainer = r#"trap "sleep 3; kill -0 \$! && echo saved; exit" TERM
        (: >/s/ready; exec sleep 600) & wait"#;
    let shared = tempfile::tempdir().unwrap();
    let ready = shared.path().join("ready");
    // The time may be up before the trainer has set its trap.
    let proxy = Proxy::new(move |request| {
        if request.line.contains("/kill") {
            until("the trainer to be ready", || ready.exists());
        }
        Answer::Pass
    });
    let (user, source) = (proxy.user(), text(shared.path()));
    let job = format!("[[role]]\nmounts = [{{ source = '{source}', target = '/s' }}]");
    user.write("job.toml", job);
    let ran = user.run(
        "job.toml --timeout 1s --grace 10m",
        &format!("sh -c '{trainer}'; echo after"),
    );
    assert_eq!((ran.code, ran.stdout.as_str()), (124, "saved\n"), "{ran:?}");
}

#[test]
#[ignore = "needs a Docker engine"]
fn sigusr1_to_the_command_reaches_every_worker() {
    let user = user();
    let script = "trap 'echo usr1' USR1; echo ready; sleep 600 & while kill -0 $!; do wait; done";
    let mut client = started(&mut user.job("-n 2 --workers 2 --name told", script), 4);
    signal(client.id(), Signal::USR1);
    until("all to hear", || {
        user.logs("told").matches("usr1").count() == 4
    });
    assert_eq!(user.status("told")["state"], "running");
    signal(client.id(), Signal::INT);
    assert_eq!(client.wait().unwrap().code(), Some(130));
}

#[test]
#[ignore = "needs a Docker engine"]
fn an_image_without_a_shell_runs_one_worker_and_refuses_several() {
    for (name, setup) in [("no-shell", "rm sh"), ("broken-shell", "ln -sf dash sh")] {
        let image = Image::new(name, setup, &[]);
        let user = image.user();
        let run = |workers| {
            let flags = format!("run --image {} -n 2 --workers {workers}", image.0);
            user.opweave(&format!("{flags} -- /bin/echo hello"))
        };
        run(2).fails(2, "several `workers` need /bin/sh");
        assert!(user.jobs().is_empty());
        let filter = format!("--filter=ancestor={}", image.0);
        assert_eq!(docker(&["ps", "--all", "--quiet", &filter]), "");
        assert_eq!(sorted(run(1).success()), ["[0] hello", "[1] hello"]);
    }
}

#[test]
#[ignore = "needs a Docker engine"]
fn variables_that_a_shell_would_change_arrive_whole() {
    let changes = ["ENV PATH=/nowhere app.mode=fast IFS=x ow_kill_after=1 OPTIND=image"];
    let image = Image::new("variables", ":", &changes);
    let user = image.user().env("UID", "hunter2");
    let run = |flags: &str| {
        let flags = format!("run --image {} --env OPTIND=7 --env a-b=c {flags}", image.0);
        user.opweave(&format!("{flags} -- /bin/env"))
    };
    let (one, two, secret) = (run(""), run("--workers 2"), run("--secret-env UID"));
    for pair in "PATH=/nowhere app.mode=fast IFS=x ow_kill_after=1 OPTIND=7 a-b=c".split(' ') {
        let count = |ran: &Ran| {
            let lines = ran.success().lines();
            lines
                .filter(|line| line.rsplit(' ').next() == Some(pair))
                .count()
        };
        assert_eq!(
            [&one, &two, &secret].map(count),
            [1, 2, 1],
            "{pair} in {two:?}"
        );
    }
    assert!(secret.stdout.contains("UID=hunter2\n") && secret.stderr.contains("secret `UID`"));
    run("--secret-env UID --workers 2").fails(2, "would not pass on the secret `UID`");
}

#[test]
#[ignore = "needs a Docker engine"]
fn one_replica_gets_all_gpus_and_several_are_warned_of() {
    let proxy = Proxy::new(|request| {
        request.body = request.body.replace("DeviceRequests", "NotAskedFor");
        Answer::Pass
    });
    let user = proxy.user().env("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    let whole = user.run(
        "--gpus 4 --workers gpus",
        "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES",
    );
    assert_eq!(
        sorted(whole.success()),
        ["[0] 0", "[1] 1", "[2] 2", "[3] 3"]
    );
    let created = proxy.seen("/containers/create");
    assert!(created.len() == 1 && created[0].body.contains(r#""DeviceIDs":["0","1","2","3"]"#));
    assert!(!whole.stderr.contains("NVLink"), "{whole:?}");
    for flags in ["-n 4 --gpus 1", "-n 4 --gpus 1 --dry-run"] {
        let split = user.run(flags, "true");
        assert_eq!(
            split.stderr.matches("`--workers gpus`").count(),
            1,
            "{split:?}"
        );
    }
}
