//! `opweave queues`.

use opweave_testing::Ran;

use crate::user;

const QUEUES: &str = r#"[
{"name": "gpu-b", "region": "west", "priority": 2, "environments": [
  {"name": "b", "max_vcpus": 768, "used_vcpus": 144,
   "instance_types": [{"name": "p4d.24xlarge", "vcpus": 96, "memory_mib": 1132462, "gpus": 8}]}]},
{"name": "gpu-a", "region": "east", "waiting_jobs": 3, "waiting_vcpus": 576, "blocked": "no\nhosts", "environments": [
  {"name": "a", "max_vcpus": 960,
   "instance_types": [{"name": "p4d.24xlarge", "vcpus": 96, "memory_mib": 1132462, "gpus": 8}]}]},
{"name": "gpu-trn", "region": "east", "environments": [
  {"name": "t", "max_vcpus": 256,
   "instance_types": [{"name": "trn1.32xlarge", "vcpus": 128, "memory_mib": 503316, "devices": {"neuron": 16}}]}]},
{"name": "other", "environments": [{"name": "o", "max_vcpus": 8}]}
]"#;

fn queues(arguments: &str) -> Ran {
    let script = format!("opweave queues --from q.json {arguments}");
    let user = user();
    user.write("q.json", QUEUES);
    user.shell(&script)
}

#[test]
fn the_table_ranks_what_fits_and_says_why_the_rest_does_not() {
    let ran = queues("'gpu-*' -n 2 --gpus 8");
    assert_eq!((ran.code, ran.stderr.as_str()), (0, ""));
    assert_eq!(
        ran.stdout,
        "\
#  QUEUE    REGION  FREE GPUS  FREE HOSTS  FREE vCPUS  WAITING  NOTE
1  gpu-b    west     48 of 64         6.5  624 of 768        0  p4d.24xlarge
2  gpu-a    east     80 of 80          10  960 of 960        3  blocked: no hosts
-  gpu-trn  east                        -           -        -  ruled out: a replica needs 8 GPUs, and the most is 0 (trn1.32xlarge)

gpu-b is first: it alone has room for the job now
"
    );
}

#[test]
fn each_flag_narrows_or_orders() {
    let names = |arguments| {
        queues(&format!("'gpu-*' --json {arguments}"))
            .names()
            .join(" ")
    };
    assert_eq!(names("--order-by free-capacity"), "gpu-a gpu-b gpu-trn");
    assert_eq!(names("--order-by priority"), "gpu-b gpu-a gpu-trn");
    assert_eq!(names("--order-by utilization"), "gpu-trn gpu-b gpu-a");
    assert_eq!(names("--device neuron=16"), "gpu-trn");
    assert_eq!(names("--cpus 96.5"), "gpu-trn");
    assert_eq!(
        names("--memory '1000 gib' --region east --region north"),
        "gpu-a"
    );
    assert_eq!(names("--instance-type p4d.24xlarge -n 9"), "gpu-a");
}

#[test]
fn its_json_is_its_input() {
    let once = queues("--json");
    assert!(
        once.stderr
            .contains("warning: queue other: the instance types of o are unknown")
    );
    assert_eq!(
        queues("--json | opweave queues --from - --json").json(),
        once.json()
    );
}

#[test]
fn no_fit_is_a_no_and_bad_input_is_bad_usage() {
    let ran = queues("'gpu-?' --gpus 9 --json");
    ran.fails(
        1,
        "gpu-a in east: a replica needs 9 GPUs, and the most is 8 (p4d.24xlarge)\n  gpu-b in west",
    );
    assert_eq!(ran.stdout, "[]\n");
    queues("'GPU*'").fails(
        1,
        "no queue matches `GPU*`\nhint: the queues are gpu-a, gpu-b",
    );
    for arguments in [
        "-n 0",
        "--cpus nan",
        "--memory 16",
        "--device efa",
        "--order-by best",
        "--on local",
    ] {
        queues(arguments).fails(
            2,
            arguments
                .trim_end_matches(|c| c != ' ')
                .trim_end()
                .trim_start_matches('-'),
        );
    }
    let user = user();
    user.write("q.json", QUEUES.replace("used_vcpus", "used_cpus"));
    user.shell("opweave queues --from q.json")
        .fails(2, "did you mean `used_vcpus`?");
    user.shell(": >q.yaml; opweave queues --from q.yaml")
        .fails(2, "the file is empty");
    user.shell("opweave queues --from none.json")
        .fails(2, "none.json");
    user.shell("opweave queues --on bach")
        .fails(2, "unknown backend");
}

#[test]
fn this_machine_is_a_queue() {
    let user = user();
    assert_eq!(
        user.shell("opweave queues -n 500 --json").names(),
        ["local"]
    );
    user.shell("opweave queues --cpus 100000")
        .fails(1, "local: a replica needs 100000 CPUs");
}

#[cfg(all(feature = "aws-batch", feature = "kubernetes", feature = "slurm"))]
#[test]
fn what_run_refuses_it_refuses_in_the_same_words() {
    let user = user();
    user.write("opweave.toml", "[profile.far]\non = 'kubernetes'");
    for (flags, saying) in [
        ("--on kubernetes,aws-batch --queue q", "needs an `image`"),
        ("--on kubernetes,aws-batch --image i", "names no queue"),
        ("--on aws-batch --image i -- true", "needs a queue"),
        ("--on local --mount /a:/b -- true", "cannot have `mounts`"),
        ("--workers gpus -- true", "it has no `gpus`"),
        (
            "--on kubernetes --region r",
            "no regions to look in on kubernetes\nhint: set `context`",
        ),
        (
            "--profile far --region r",
            "no regions to look in on kubernetes",
        ),
        ("--on slurm,kubernetes --region r", "for --on aws-batch"),
        ("--region r", "no regions to look in on this machine"),
    ] {
        let shown = user.opweave(&format!("queues {flags}"));
        let launched = user.opweave(&format!(
            "run {} -- true",
            flags.trim_end_matches(" -- true")
        ));
        shown.fails(2, saying);
        assert_eq!((launched.code, &launched.stderr), (2, &shown.stderr));
    }
}

#[test]
fn a_size_alone_is_ranked_and_a_launch_that_would_be_refused_is_named() {
    let user = user();
    let ran = user.opweave("queues --on local --image i --json");
    ran.fails(0, "a launch would be refused: ");
    ran.fails(0, "a local process cannot run in an `image`");
    assert_eq!(ran.names(), ["local"]);
    assert_eq!(user.opweave("queues --cpus 0 --json").names(), ["local"]);
    assert_eq!(user.opweave("queues -n 2 --env A=1").stderr, "");
    user.write("job.toml", "[[role]]\ncommand = ['true']");
    user.opweave("queues job.toml")
        .fails(1, "pass --job job.toml");
    assert_eq!(
        user.opweave("queues --job job.toml --json").names(),
        ["local"]
    );
}

/// The address of a stand-in engine with 4 CPUs and 8 GiB, which only describes itself.
#[cfg(feature = "docker")]
fn small_engine() -> String {
    use std::io::{BufRead, BufReader, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: String = lines.take_while(|line| !line.is_empty()).collect();
            let body = match request.contains("/info") {
                true => r#"{"Name": "box", "NCPU": 4, "MemTotal": 8589934592}"#,
                false => r#"{"ApiVersion": "1.41"}"#,
            };
            let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length";
            let _ = write!(stream, "{head}: {}\r\n\r\n{body}", body.len());
        }
    });
    address
}

#[cfg(feature = "docker")]
#[test]
fn dockers_host_is_a_queue() {
    let user = user().env("DOCKER_HOST", small_engine());
    let ran = user.opweave("queues --on docker --json");
    assert_eq!((ran.code, ran.stderr.as_str()), (0, ""));
    assert_eq!(ran.names(), ["docker"]);
    let host = &ran.json()[0]["environments"][0]["instance_types"][0];
    assert_eq!(host["vcpus"], 4);
    assert_eq!(host["memory_mib"], 8192);

    user.opweave("queues --on docker --cpus 5").fails(1, "box");
    // A launch takes `cpus` as a ceiling for each container, so this job does run there.
    let ran = user.opweave("queues --image i -n 2 --cpus 4 --json -- true");
    assert_eq!(ran.names(), ["docker"]);
}

#[cfg(feature = "aws-batch")]
#[test]
fn aws_says_what_to_set() {
    let user = user();
    user.write("opweave.toml", "[aws-batch]\nretry_delay = '1ms'\n");
    for command in [
        "opweave queues --on aws-batch",
        "opweave run --on aws-batch --queue q --image i -- true",
    ] {
        user.shell(command)
            .fails(1, "no AWS region is set\nhint: set AWS_REGION");
        let in_region = format!("export AWS_REGION=us-east-1; {command}");
        let ran = user.shell(&format!(
            "unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY; {in_region}"
        ));
        ran.fails(1, "no AWS credentials were found");
        ran.fails(1, "hint: set AWS_PROFILE, or AWS_ACCESS_KEY_ID");
        user.shell(&in_region).fails(
            1,
            "cannot reach AWS for batch:DescribeJobQueues in us-east-1",
        );
    }
}

#[cfg(feature = "aws-batch")]
#[test]
fn a_dry_run_for_a_named_queue_needs_no_aws() {
    let command = "opweave run --on aws-batch --queue gpu --image i --dry-run -- true";
    let ran = user().shell(command);
    assert_eq!(ran.json()["SubmitJob"]["jobQueue"], "gpu");
    assert!(ran.stderr.contains("no AWS region is set"));
}
