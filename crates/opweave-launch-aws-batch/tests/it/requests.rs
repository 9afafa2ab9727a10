//! What is sent to Batch for a job.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use opweave_job::{JobSpec, Mount, Role, Size, State};
use opweave_launch_aws_batch::AwsBatchLauncher;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::world::{World, assert_has, job, output, script, with};

fn sizes(container: &Value) -> Vec<&str> {
    let requirements = container["resourceRequirements"].as_array().unwrap();
    requirements
        .iter()
        .map(|r| r["value"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn a_dry_run_shows_what_is_sent_less_the_token() {
    let world = World::new();
    world.aws.state().add_queue("trn", "EC2", &["trn1"], 512)["schedulingPolicyArn"] =
        "arn:fair".into();
    for replicas in [1, 2] {
        let mut role = script(replicas, "true")
            .mount(Mount::new("datasets", "/data").read_only())
            .mount(Mount::new("/scratch", "/tmp/scratch"));
        role.resources.devices = [("neuron".into(), 16), ("efa".into(), 2)].into();
        let spec = JobSpec::new(role)
            .queue("trn")
            .timeout(Duration::from_secs(30));
        let spec = with(
            spec,
            json!({
                "share_id": "research", "job_role_arn": "arn:job", "execution_role_arn": "arn:exec",
                "secrets": {"HF_TOKEN": "arn:secret"}, "volumes": {"datasets": "fs-0123:/sets"},
                "tags": {"team": "r2p"}, "privileged": true,
            }),
        );
        let shown = world.dry_run(spec.clone()).await;
        assert_eq!(world.aws.state().submitted().len() as u32, replicas - 1);
        let status = world.run(spec).await;
        assert_eq!(status.state, State::Succeeded);

        let aws = world.aws.state();
        let sent = |call| aws.calls_to(call).pop().unwrap();
        assert_eq!(
            shown["RegisterJobDefinition"],
            sent("registerjobdefinition")
        );
        let mut submission = sent("submitjob");
        let at = [
            "/containerOverrides",
            "/nodeOverrides/nodePropertyOverrides/0/containerOverrides",
        ];
        let overrides = submission.pointer_mut(at[replicas as usize - 1]).unwrap();
        let variables = overrides["environment"].as_array_mut().unwrap();
        let is_token = |variable: &Value| variable["name"] == "OPWEAVE_JOB_TOKEN";
        let token = variables.iter().position(is_token);
        assert_eq!(token.map(|at| variables.remove(at)).is_some(), replicas > 1);
        submission["jobDefinition"] = shown["SubmitJob"]["jobDefinition"].clone();
        let slug = shown["SubmitJob"]["jobName"].as_str().unwrap();
        let renamed = submission.to_string().replace(status.id.slug(), slug);
        assert_eq!(shown["SubmitJob"], renamed.parse::<Value>().unwrap());
    }

    let aws = world.aws.state();
    let container = &aws.definitions[1]["nodeProperties"]["nodeRangeProperties"][0]["container"];
    let devices = container["linuxParameters"]["devices"].as_array().unwrap();
    let paths = [0, 15, 17].map(|index| devices[index]["hostPath"].as_str().unwrap());
    assert_eq!(
        paths,
        ["/dev/neuron0", "/dev/neuron15", "/dev/infiniband/uverbs1"]
    );
    assert_eq!(
        (&container["instanceType"], sizes(container)),
        (&json!("trn1.32xlarge"), vec!["128", "440401"])
    );
    assert_eq!(container["ulimits"][0]["name"], "memlock");
    assert_eq!(
        container["secrets"],
        json!([{"name": "HF_TOKEN", "valueFrom": "arn:secret"}])
    );
    assert_eq!(
        container["volumes"],
        json!([
            {"name": "mount-0", "efsVolumeConfiguration":
                {"fileSystemId": "fs-0123", "rootDirectory": "/sets", "transitEncryption": "ENABLED"}},
            {"name": "mount-1", "host": {"sourcePath": "/scratch"}},
        ])
    );
    assert_eq!(
        container["mountPoints"][0],
        json!({"sourceVolume": "mount-0", "containerPath": "/data", "readOnly": true})
    );
}

#[tokio::test]
async fn a_definition_is_reused_whatever_the_arguments() {
    let mut world = World::new();
    world.run(job(1, "echo one")).await;
    // A later process, which has to look the definition up.
    let later = AwsBatchLauncher::with_config(world.aws.config());
    world.launchers = world.launchers.clone().register(later);
    // Somebody edits it in the console.
    let mut edited = world.aws.state().definitions[0].clone();
    (edited["revision"], edited["jobDefinitionArn"]) =
        (json!(2), json!("arn:aws:batch:us-east-1:1:edited"));
    world.aws.state().definitions.push(edited);
    world
        .run(
            JobSpec::new(script(1, "echo two").env("LR", "3"))
                .named("other")
                .queue("main"),
        )
        .await;
    world
        .run(JobSpec::new(script(1, "echo one").cpus(2.0)).queue("main"))
        .await;

    let jobs = world.aws.state().submitted();
    assert_eq!(jobs[0]["jobDefinition"], jobs[1]["jobDefinition"]);
    assert_ne!(jobs[0]["jobDefinition"], jobs[2]["jobDefinition"]);
    assert_eq!(world.aws.state().calls_to("registerjobdefinition").len(), 2);
}

#[tokio::test]
async fn text_arrives_byte_for_byte() {
    let world = World::new();
    let words = [
        "Ref::name",
        "",
        "it's",
        "$(true) `true` $$ \\",
        "a\tb",
        "é😀",
        "*",
        "-n",
    ];
    let env = [
        ("EMPTY", ""),
        ("odd.name", "x=y"),
        ("IFS", ":"),
        ("ow_code", "7"),
        ("PLAIN", "Ref::x 'q'"),
        ("PATH", "/nowhere:/usr/bin"),
    ];
    let folder = world.dir.path().join("it's here");
    std::fs::create_dir(&folder).unwrap();
    for replicas in [1, 2] {
        let run = async |role: Role| {
            let role = role
                .replicas(replicas)
                .image("trainer")
                .workdir(folder.to_str().unwrap());
            let handle = world.launch(JobSpec::new(role).queue("main")).await;
            output(&handle).await.pop_last().unwrap().1
        };
        let printed = run(Role::new(["printf", "[%s]"].into_iter().chain(words))).await;
        assert_eq!(printed, format!("[{}]\n", words.join("][")));
        assert_eq!(
            run(Role::new(["pwd"])).await,
            format!("{}\n", folder.display())
        );
        let role = env
            .iter()
            .fold(Role::new(["env"]), |role, (k, v)| role.env(*k, *v));
        let printed = run(role).await;
        for (name, value) in env {
            assert!(
                printed
                    .lines()
                    .any(|line| line == format!("{name}={value}")),
                "{name}: {printed}"
            );
        }
        assert!(!printed.contains("OPWEAVE_COMMAND") && !printed.contains("OPWEAVE_NODE"));
    }
}

/// Text that compresses as badly as any that can be typed.
fn noise(bytes: usize) -> String {
    let blocks = (0..bytes.div_ceil(32)).flat_map(|number| Sha256::digest(number.to_string()));
    BASE64_STANDARD.encode(Vec::from_iter(blocks))[..bytes].to_owned()
}

#[tokio::test]
async fn a_long_command_runs_or_is_refused_at_once() {
    let world = World::new();
    let long = |replicas, text: &str| job(replicas, &format!("x='{text}'; echo ${{#x}}"));
    let runs = async |replicas, text: &str| {
        let printed = output(&world.launch(long(replicas, text)).await).await;
        assert_eq!(printed[&0], format!("{}\n", text.len()));
    };
    // Whatever fits must start. A gang's longest commands need Python, which another suite has.
    let fits = async |replicas, bytes| {
        let shown = world.launchers.dry_run(long(replicas, &noise(bytes))).await;
        shown.is_ok()
    };
    let mut bytes = 0;
    while fits(1, bytes + 20).await {
        bytes += 20;
    }
    runs(1, &noise(bytes)).await;
    let refusal = world.refusal(long(1, &noise(bytes + 100))).await;
    assert_has(&refusal, "too long for AWS Batch, even compressed");
    // The sizes that the manual gives.
    for (replicas, bytes) in [(1, 2200), (2, 700)] {
        let spec = long(replicas, &noise(bytes)).retries(1).requeue(1);
        let hour = std::time::Duration::from_secs(3600);
        world.dry_run(spec.timeout(hour).stall_timeout(hour)).await;
    }
    for replicas in [1, 2] {
        runs(replicas, &"--flag value ".repeat(2000)).await;
    }

    let many = (0..200).fold(script(1, "echo $NAME_0 $NAME_199"), |role, number| {
        role.env(format!("NAME_{number}"), format!("it's {number}"))
    });
    let handle = world.launch(JobSpec::new(many).queue("main")).await;
    assert_eq!(output(&handle).await[&0], "it's 0 it's 199\n");
}

#[tokio::test]
async fn a_stored_secret_stands_for_secret_env() {
    let world = World::new();
    world.aws.state().secrets.insert("arn:token", "hush");
    let role = script(1, "echo $ONLY_IN_AWS").secret_env("ONLY_IN_AWS");
    let keys = json!({"secrets": {"ONLY_IN_AWS": "arn:token"}, "execution_role_arn": "arn:exec"});
    let spec = with(JobSpec::new(role).queue("main"), keys);
    assert_eq!(
        output(&world.launch(spec.clone()).await).await[&0],
        "hush\n"
    );

    let launchers = world.launchers.clone().secret("ONLY_IN_AWS", "from here");
    let handle = launchers.launch(spec).await.unwrap();
    assert_eq!(output(&handle).await[&0], "hush\n");
    assert!(!format!("{:?}", world.aws.state().calls).contains("from here"));
}

#[tokio::test]
async fn a_mount_of_a_folder_on_this_machine_is_refused() {
    let world = World::new();
    for source in [
        ".",
        "..",
        "./data",
        "data/sets",
        "~",
        "~/data",
        "datasets",
        "fs-data",
        "fs-0123:sets",
        "near",
    ] {
        let spec = JobSpec::new(script(1, "true").mount(Mount::new(source, "/data")));
        let spec = with(spec.queue("main"), json!({"volumes": {"near": "./data"}}));
        assert_has(
            &world.refusal(spec).await,
            "is not a host's absolute path, an EFS file system",
        );
    }
    assert!(world.aws.state().calls.is_empty());
}

#[tokio::test]
async fn a_job_with_neuron_devices_has_its_host_to_itself_or_is_refused() {
    let world = World::new();
    {
        let mut aws = world.aws.state();
        aws.add_queue("large", "SPOT", &["trn1.32xlarge"], 512);
        aws.add_queue("mixed", "EC2", &["trn1"], 512);
        aws.add_queue("newer", "EC2", &["trn1.2xlarge", "trn9"], 512);
    }
    let spec = |queue, cpus| {
        let mut role = script(1, "true").cpus(cpus);
        role.resources.devices.insert("neuron".into(), 1);
        JobSpec::new(role).queue(queue)
    };
    for spec in [spec("large", 2.0), spec("mixed", 128.0)] {
        let request = world.dry_run(spec).await;
        assert_eq!(
            sizes(&request["RegisterJobDefinition"]["containerProperties"])[0],
            "128"
        );
    }
    assert_has(
        &world.refusal(spec("mixed", 2.0)).await,
        "on trn1.32xlarge beside another",
    );
    assert_has(
        &world.refusal(spec("newer", 2.0)).await,
        "the size of trn9 is unknown",
    );
    world
        .aws
        .state()
        .denied
        .insert("describecomputeenvironments");
    assert_has(
        &world.refusal(spec("large", 2.0)).await,
        "the instance types of large are unknown",
    );
}

#[tokio::test]
async fn fargate_gets_a_size_that_exists_and_none_of_what_it_lacks() {
    let world = World::new();
    world.aws.state().add_queue("far", "FARGATE_SPOT", &[], 64);
    let spec = JobSpec::new(script(1, "true").cpus(0.3).memory(Size::from_mib(1500))).queue("far");
    assert_has(
        &world.refusal(spec.clone()).await,
        "hint: set `execution_role_arn`",
    );
    let spec = with(
        spec,
        json!({"execution_role_arn": "arn:exec", "assign_public_ip": true}),
    );
    assert_eq!(world.run(spec.clone()).await.state, State::Succeeded);
    assert_eq!(
        sizes(&world.aws.state().definitions[0]["containerProperties"]),
        ["0.5", "2048"]
    );

    let privileged = with(spec, json!({"privileged": true}));
    assert_has(
        &world.refusal(privileged.clone()).await,
        "Fargate, which does not allow `privileged`",
    );
    assert_eq!(
        world.run(privileged.queue("*")).await.queue.unwrap(),
        "main"
    );
}

#[tokio::test]
async fn a_share_is_sent_to_fair_share_queues_only() {
    let world = World::new();
    world.aws.state().add_queue("fair", "EC2", &["m5"], 64)["schedulingPolicyArn"] =
        "arn:fair".into();
    assert_has(
        &world.refusal(job(1, "true").queue("fair")).await,
        "hint: set `share_id`",
    );
    for queue in ["fair", "main"] {
        let spec = with(
            job(1, "true").queue(queue),
            json!({"share_id": "research", "priority": 5}),
        );
        assert_eq!(world.run(spec).await.state, State::Succeeded);
    }
}

#[tokio::test]
async fn a_single_node_gets_its_instance_type_or_is_refused() {
    let world = World::new();
    world.aws.state().add_queue("family", "EC2", &["c5"], 999);
    let spec = |replicas, queue| {
        let mut spec = job(replicas, "true").queue(queue);
        spec.roles[0].resources.instance_type = Some("c5.4xlarge".into());
        spec
    };
    assert_has(
        &world.refusal(spec(1, "family")).await,
        "cannot be held to c5.4xlarge",
    );
    assert_eq!(world.run(spec(1, "*")).await.queue.unwrap(), "main");
    let request = world.dry_run(spec(2, "family")).await;
    let range = &request["RegisterJobDefinition"]["nodeProperties"]["nodeRangeProperties"][0];
    assert_eq!(range["container"]["instanceType"], "c5.4xlarge");
}

#[tokio::test]
async fn what_batch_cannot_honour_is_refused_before_any_call() {
    let world = World::new();
    let of = |role| JobSpec::new(role).queue("main");
    let mut odd_device = script(1, "true");
    odd_device.resources.devices.insert("tpu".into(), 1);
    let set = |keys| with(job(1, "true"), keys);
    let secret = |name: &str| json!({"secrets": {name: "arn"}, "execution_role_arn": "arn"});
    let cases = [
        (of(Role::new(["true"])), "needs an `image`"),
        (
            of(script(1, "true").secret_env("PATH")),
            "`secrets = { PATH = \"ARN\" }`",
        ),
        (
            of(script(1, "true").env("AWS_BATCH_X", "1")),
            "`AWS_BATCH_X` in `env` is a reserved",
        ),
        (set(secret("hf.token")), "would not reach the worker"),
        (
            with(of(script(1, "true").env("A", "1")), secret("A")),
            "in both `env` and `secrets`",
        ),
        (of(odd_device), "unknown device `tpu`"),
        (
            job(1, "true").grace(Duration::from_secs(31)),
            "`grace` is longer than the 30s",
        ),
        (JobSpec::new(script(1, "true")), "needs a queue"),
        (set(json!({"shareid": "x"})), "did you mean `share_id`?"),
        (set(json!({"share_id": "a b"})), "`share_id` must be"),
        (set(json!({"priority": 10_000})), "from 0 to 9999"),
        (set(json!({"ulimits": ["nofile"]})), "NAME:SOFT:HARD"),
        (set(json!({"poll_interval": 0})), "more than 0"),
        (
            set(json!({"secrets": {"A": "arn"}})),
            "needs `execution_role_arn`",
        ),
    ];
    for (spec, message) in cases {
        assert_has(&world.refusal(spec).await, message);
    }
    assert!(world.aws.state().calls.is_empty());
}

#[tokio::test]
async fn a_denied_call_names_the_action_to_allow() {
    let world = World::new();
    for (call, action) in [
        ("registerjobdefinition", "RegisterJobDefinition"),
        ("submitjob", "SubmitJob"),
    ] {
        world.aws.state().denied = [call, "describejobdefinitions"].into();
        let hint = format!("hint: allow the IAM action batch:{action}");
        assert_has(&world.refusal(job(1, "true")).await, &hint);
    }
    assert_has(
        &world.warnings(),
        "so the job definition is registered anew",
    );
}

#[tokio::test]
async fn a_programs_own_subscriber_is_told_of_calls_and_never_what_they_send() {
    let world = World::new();
    let path = world.dir.path().join("log");
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(std::fs::File::create(&path).unwrap());
    let _guard = tracing::subscriber::set_default(subscriber.finish());
    let handle = world.launch(job(2, "echo $OPWEAVE_JOB_TOKEN")).await;
    let token = output(&handle).await.remove(&0).unwrap();

    let log = std::fs::read_to_string(path).unwrap();
    assert_has(&log, "AWS: batch:SubmitJob");
    assert_eq!(token.trim().len(), 32);
    assert!(!log.contains(token.trim()) && !log.contains("Signature="));
}

#[tokio::test]
async fn the_workers_of_a_lone_node_share_a_token_of_its_own() {
    let world = World::new();
    let role = script(1, "echo $OPWEAVE_JOB_TOKEN").workers(2);
    let spec = JobSpec::new(role).queue("main");
    let first = output(&world.launch(spec.clone()).await).await;
    assert_eq!((first[&0].trim().len(), &first[&0]), (32, &first[&1]));
    assert_ne!(output(&world.launch(spec).await).await, first);
}
