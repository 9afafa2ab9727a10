use std::time::Duration;

use opweave_job::{JobSpec, Mount, Role, Size};

use crate::source;

fn fault(name: &str, text: &str) -> String {
    let checked = JobSpec::from_source(&source(name, text)).and_then(|job| {
        job.check_backends(&["local", "slurm"])?;
        job.validate()
    });
    checked.expect_err(text).to_string()
}

#[test]
fn every_key_is_read_alike_in_each_notation() {
    let role = Role::new(["python", "train.py", "--lr", "3e-4"])
        .named("trainer")
        .replicas(4)
        .image("registry.example.com/trainer:1.4")
        .workdir("/app")
        .env("WANDB_MODE", "offline")
        .env("EPOCHS", "10")
        .env("FAST", "true")
        .secret_env("HF_TOKEN")
        .cpus(96.0)
        .memory(Size::from_mib(1_024_000))
        .gpus(8)
        .device("efa", 4)
        .mount(Mount::new("datasets", "/data").read_only());
    let mut expected = JobSpec::new(role)
        .named("train")
        .on("aws-batch")
        .queue("pt_r2p-gpu_cluster-*")
        .retries(1)
        .timeout(Duration::from_secs(12 * 3600))
        .pending_timeout(Duration::from_secs(600))
        .grace(Duration::from_secs(30));
    expected
        .settings
        .set("aws-batch", "share_id", "research")
        .unwrap();

    let json = serde_json::to_string(&expected).unwrap();
    let windows = format!("\u{feff}{}", include_str!("job.toml").replace('\n', "\r\n"));
    let files = [
        ("a.toml", include_str!("job.toml")),
        ("a.yaml", include_str!("job.yaml")),
        ("a.json", &json),
        ("A.TOML", &windows),
        ("stdin", include_str!("job.yaml")),
    ];
    for (name, text) in files {
        assert_eq!(
            JobSpec::from_source(&source(name, text)).unwrap(),
            expected,
            "{name}"
        );
    }
}

#[test]
fn unquoted_yaml_values_reach_the_worker_as_written() {
    let values = [
        "1.10",
        "007",
        "0x1F",
        "1e3",
        "no",
        "True",
        "1_000",
        "2024-01-01",
        "12:30",
        ".inf",
    ];
    for value in values {
        let text =
            format!("name: {value}\nrole:\n- command: [echo, {value}]\n  env:\n    X: {value}\n");
        let job = JobSpec::from_source(&source("a.yaml", &text)).unwrap();
        assert_eq!(
            [
                job.name_or_default(),
                &job.roles[0].command[1],
                &job.roles[0].env["X"]
            ],
            [value; 3]
        );
    }
}

#[test]
fn numbers_may_be_written_as_other_tools_write_them() {
    let text = r#"{"$schema": "job.json", "version": 1.0, "name": 7, "grace": 0.5,
                   "role": [{"command": ["sleep", 1], "replicas": 2.0, "workdir": 2024}]}"#;
    let role = Role::new(["sleep", "1"]).replicas(2).workdir("2024");
    let expected = JobSpec::new(role)
        .named("7")
        .grace(Duration::from_millis(500));
    assert_eq!(JobSpec::from_source(&source("a.json", text)), Ok(expected));
}

#[test]
fn a_fault_is_named_with_its_line() {
    let role = "[[role]]\ncommand = ['true']\n";
    let faults = [
        (
            format!("retrys = 1\n{role}"),
            "a.toml:1: unknown key `retrys`\nhint: did you mean `retries`?",
        ),
        (
            format!("{role}replica = 2"),
            "a.toml:3:1: unknown key `replica`\nhint: did you mean `replicas`?",
        ),
        (
            "[[roles]]\ncommand = ['true']".into(),
            "a.toml:1: unknown key `roles`\nhint: did you mean `role`?",
        ),
        (
            "command = ['true']".into(),
            "a.toml:1: unknown key `command`\nhint: `command` belongs in a job file's `[[role]]`",
        ),
        (
            format!("{role}[env]\nA = 'b'"),
            "a.toml:3: unknown key `env`\nhint: `env` belongs in a job file's `[[role]]`",
        ),
        (
            format!("{role}[slrum]"),
            "a.toml:3: unknown key `slrum`\nhint: did you mean `slurm`?",
        ),
        (
            format!("\non = 'slrum'\n{role}"),
            "a.toml:2: unknown backend `slrum`\nhint: did you mean `slurm`?",
        ),
        (
            format!("version = 2\nfuture = 1\n{role}"),
            "a.toml:1: version 2 is newer",
        ),
        (
            "[[role]]\ncommand = 'python a.py'".into(),
            "a.toml:2:11: `command` is a list",
        ),
        (
            "[role]\ncommand = ['true']".into(),
            "a.toml:1:1: `role` is a list of roles",
        ),
        (
            "[[role]]\ncommand = []".into(),
            "role `worker`: `command` is empty or missing",
        ),
        ("name = 'x'".into(), "the job has no `role`"),
        (
            format!("{role}replicas = 0"),
            "a.toml:3: role `worker`: `replicas` must be at least 1",
        ),
        (
            format!("{role}replicas = 100001"),
            "a.toml:3: the job has more `replicas` than the limit of 100000",
        ),
        (
            format!("{role}replicas = 4294967295\n{role}replicas = 2"),
            "a.toml:3: the job has more `replicas`",
        ),
        (
            format!("{role}name = 'a'\n{role}name = 'a'"),
            "a.toml:6: two roles are called `a`",
        ),
        (
            format!("{role}env = {{ LR = 1.10 }}"),
            "a.toml:3:14: `LR` must be text\nhint: put it in quotes",
        ),
        (
            format!("{role}env = {{ DAY = 2024-01-31 }}"),
            "a.toml:3:15: `DAY` must be text\nhint: put it in quotes",
        ),
        (
            format!("gpus = 1\n{role}"),
            "a.toml:1: unknown key `gpus`\nhint: `gpus` belongs in a role's `resources`",
        ),
        (
            format!("# RANK\nname = 'RANK'\n{role}secret_env = [\n'A',\n'RANK']"),
            "a.toml:7: role `worker`: `RANK` is set by opweave",
        ),
        (
            format!("{role}env = {{ RANK = '0' }}"),
            "a.toml:3: role `worker`: `RANK` is set by opweave",
        ),
        (
            format!("{role}resources = {{ memory = 512 }}"),
            "a.toml:3:24: `512` is not a size: it needs a unit",
        ),
        (
            format!("{role}resources = {{ cpus = nan }}"),
            "a.toml:3: role `worker`: `cpus` must be more than 0",
        ),
        (
            format!("{role}mounts = [{{ source = 'a' }}]"),
            "a.toml:3:11: missing key `target`",
        ),
        (
            format!("{role}mounts = [{{ source = '', target = '/a' }}]"),
            "a.toml:3: role `worker`: `source` is empty",
        ),
        (
            format!("{role}mounts = [{{ source = 'a', target = 'b' }}]"),
            "a.toml:3: role `worker`: the mount `target` `b` is not an absolute",
        ),
        (
            format!("timeout = 'soon'\n{role}"),
            "a.toml:1:11: `soon` is not a time",
        ),
        (format!("timeout = 0\n{role}"), "a.toml:1: `timeout` is 0"),
        (
            format!(
                "{role}[[role]]\nname = 'b'\ncommand = ['true']\nreplicas = 1\n[[role]]\nname = 'c'\nreplicas = 0"
            ),
            "a.toml:9: role `c`",
        ),
    ];
    for (text, start) in faults {
        let told = fault("a.toml", &text);
        assert!(told.starts_with(start), "{text}\n{told}");
    }
    let told = fault(
        "a.json",
        r#"{"role": [{"command": ["true"], "env": {"A": "1", "A": "2"}}]}"#,
    );
    assert!(told.contains("`A` is given twice"), "{told}");
}

#[test]
fn a_secret_that_was_written_in_by_mistake_is_not_repeated() {
    let told = fault(
        "a.toml",
        "[[role]]\ncommand = ['true']\nsecret_env = ['TOKEN=hunter2']",
    );
    assert!(
        told.contains("`TOKEN`") && !told.contains("hunter2"),
        "{told}"
    );
}

#[test]
fn ranks_are_numbered_through_the_roles() {
    let job =
        JobSpec::new(Role::new(["a"]).named("a").replicas(2)).role(Role::new(["b"]).replicas(2));
    let places: Vec<_> = job
        .replicas()
        .map(|replica| (replica.rank, replica.role_index, replica.role_rank))
        .collect();
    assert_eq!(places, [(0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 1)]);
}
