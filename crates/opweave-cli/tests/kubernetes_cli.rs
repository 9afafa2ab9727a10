//! The command against a real cluster, each step in a process of its own.

#![cfg(feature = "kubernetes")]
#![allow(clippy::unwrap_used, clippy::panic)]

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// One user's machine.
struct Machine(TempDir);

struct Done {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn command(&self, words: &str, rest: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opweave"));
        command.args(words.split(' ')).args(rest);
        command.current_dir(self.0.path());
        command.env("OPWEAVE_STATE_DIR", self.0.path().join("state"));
        command.env("XDG_CONFIG_HOME", self.0.path());
        // Never the cluster of whoever runs the tests.
        variable("TEST_K8S_IMAGE");
        command.env("KUBECONFIG", variable("KUBECONFIG"));
        command
    }

    fn opweave(&self, words: &str) -> Done {
        done(&mut self.command(words, &[]))
    }

    fn run(&self, options: &str, command: &[&str]) -> Done {
        let image = variable("TEST_K8S_IMAGE");
        let words = format!("run --on kubernetes --image {image} {options} --");
        done(&mut self.command(&words, command))
    }
}

impl Done {
    fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

fn done(command: &mut Command) -> Done {
    let output = command.output().unwrap();
    Done {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

fn variable(name: &str) -> String {
    let missing = |_| panic!("{name} is not set: run `cargo xtask test --suite kubernetes`");
    std::env::var(name).unwrap_or_else(missing)
}

fn kubectl(words: &str) -> String {
    let cache = std::path::Path::new(&variable("KUBECONFIG")).with_file_name("cache");
    let mut kubectl = Command::new(variable("TEST_KUBECTL"));
    done(kubectl.arg("--cache-dir").arg(cache).args(words.split(' '))).ok()
}

fn until(what: &str, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(180), "never {what}");
        std::thread::sleep(Duration::from_millis(500));
    }
}

#[test]
#[ignore = "needs Kubernetes"]
fn two_pods_train_with_the_local_losses() {
    let machine = Machine::new();
    let text = machine.0.path().join("text");
    std::fs::write(
        &text,
        "the quick brown fox jumps over the lazy dog\n".repeat(50),
    )
    .unwrap();
    let losses = |printed: String| -> Vec<String> {
        let steps = printed.lines().filter(|line| line.starts_with("[1] step "));
        steps.map(str::to_owned).collect()
    };
    let train = [&variable("TEST_TRAIN"), "text", "--steps", "10"];
    let local = losses(done(&mut machine.command("run -n 2 --", &train)).ok());
    assert!(local.len() > 1, "{local:?}");

    // The pods share a kernel but no memory, so they must find out that they need TCP.
    let job = format!(
        "on = 'kubernetes'\n[[role]]\nreplicas = 2\nimage = '{}'\n\
         command = ['train', '/data/text', '--steps', '10']\n\
         mounts = [{{ source = {:?}, target = '/data', read_only = true }}]",
        variable("TEST_K8S_IMAGE"),
        machine.0.path(),
    );
    std::fs::write(machine.0.path().join("job.toml"), job).unwrap();
    assert_eq!(losses(machine.opweave("run job.toml").ok()), local);
    println!("{}", local.join("\n"));
}

#[test]
#[ignore = "needs Kubernetes"]
fn two_pods_talk_over_tcp() {
    let machine = Machine::new();
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_opweave"));
    let job = format!(
        "on = 'kubernetes'\n[[role]]\nreplicas = 2\nimage = '{}'\n\
         command = ['/built/opweave', 'ping', '--json', '--rounds', '10']\n\
         mounts = [{{ source = {:?}, target = '/built', read_only = true }}]",
        variable("TEST_K8S_IMAGE"),
        program.parent().unwrap(),
    );
    std::fs::write(machine.0.path().join("job.toml"), job).unwrap();
    let printed = machine.opweave("run job.toml").ok();
    let report = printed.lines().find_map(|line| line.strip_prefix("[0] "));
    let report: Value = serde_json::from_str(report.unwrap()).unwrap();
    assert_eq!(report["transport"], "tcp");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_detached_job_is_managed_from_later_processes() {
    let (here, elsewhere) = (Machine::new(), Machine::new());
    let script = "trap 'echo saved; exit 0' TERM; echo hello $RANK; sleep 999 & wait";
    let id = here
        .run("-n 2 --name left --detach", &["sh", "-c", script])
        .ok();
    let id = id.strip_suffix('\n').unwrap();
    let slug = id.strip_prefix("kubernetes://default/").unwrap();

    until("running", || {
        here.opweave("status left --json").json()["state"] == "running"
    });
    until("heard", || {
        here.opweave("logs left").ok() == "[0] hello 0\n[1] hello 1\n"
    });
    assert!(elsewhere.opweave("list --on kubernetes").ok().contains(id));
    assert_ne!(here.opweave("remove left").code, 0);

    here.opweave("cancel left").ok();
    assert_eq!(here.opweave("wait left").code, 130);
    let status = elsewhere.opweave(&format!("status {id} --json")).json();
    assert_eq!([&status["name"], &status["state"]], ["left", "cancelled"]);
    let printed = elsewhere.opweave(&format!("logs {id} --rank 1")).ok();
    assert_eq!(printed.replace("[1] ", ""), "hello 1\nsaved\n");

    here.opweave("remove left").ok();
    let left = format!("get jobs,pods,services,secrets -o name -l opweave/job={slug}");
    assert_eq!(kubectl(&left), "");
    assert_ne!(here.opweave(&format!("status {id}")).code, 0);
}

#[test]
#[ignore = "needs Kubernetes"]
fn run_exits_with_the_workers_code_and_shows_its_last_words() {
    let script = "[ $RANK = 1 ] || exec sleep 999; echo no such dataset >&2; exit 3";
    let run = Machine::new().run("-n 2", &["sh", "-c", script]);
    assert_eq!((run.code, &*run.stdout), (3, "[1] no such dataset\n"));
    assert!(
        run.stderr.contains("rank 1 exited with 3"),
        "{}",
        run.stderr
    );
    assert!(run.stderr.contains("no such dataset"), "{}", run.stderr);
}

#[test]
#[ignore = "needs Kubernetes"]
fn the_api_server_takes_what_a_dry_run_prints() {
    let machine = Machine::new();
    let options = "-n 2 --gpus 1 --memory 1.5GB --cpus 0.5 --timeout 1h --dry-run";
    let file = machine.0.path().join("list.json");
    std::fs::write(&file, machine.run(options, &["true"]).ok()).unwrap();
    let created = kubectl(&format!("create --dry-run=server -f {}", file.display()));
    assert_eq!(created.matches("(server dry run)").count(), 2, "{created}");
}

#[test]
#[ignore = "needs Kubernetes"]
fn a_kubeconfig_that_does_not_work_is_explained_and_never_quoted() {
    let machine = Machine::new();
    let file = machine.0.path().join("config");
    let fails = |config: Option<&str>, code, words: &str| {
        config.inspect(|text| std::fs::write(&file, text).unwrap());
        let mut run = machine.command("run --on kubernetes --image none -- true", &[]);
        let run = done(
            run.env("KUBECONFIG", &file)
                .env_remove("KUBERNETES_SERVICE_HOST"),
        );
        assert_eq!(run.code, code, "{}", run.stderr);
        assert!(run.stderr.contains(words), "{}", run.stderr);
        assert!(!run.stderr.contains("s3cret"), "{}", run.stderr);
    };
    let with_user = |user: &str| {
        format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{server: 'https://127.0.0.1:{}', insecure-skip-tls-verify: true}}}}]\n\
             users: [{{name: u, user: {user}}}]\n",
            variable("TEST_K8S_PORT")
        )
    };
    fails(None, 1, "no Kubernetes cluster is set up");
    fails(
        Some(&with_user("{token: [s3cret")),
        2,
        "the kubeconfig is not valid",
    );
    fails(Some(&with_user("{token: s3cret}")), 1, "refuses the login");
    let login = "{exec: {command: sh, args: [-c, 'echo s3cret; echo log in first >&2; false'], interactiveMode: Never}}";
    fails(Some(&with_user(login)), 1, "log in first");
    let login =
        "{exec: {command: echo, args: ['status: {token: [s3cret'], interactiveMode: Never}}";
    fails(
        Some(&with_user(login)),
        1,
        "something other than credentials",
    );
}
