use opweave_backend::{Attempt, Launcher, Placement};
use opweave_job::{JobSpec, Mount, Role};
use opweave_select::JobQueue;
use opweave_text::Source;
use serde_json::{Value, json};

use super::{Manifests, check, secret_key};
use crate::KubernetesLauncher;

const ROLE: &str = "[[role]]\nimage = 'trainer:1.4'\ncommand = ['python', 'train.py']\n";

fn job(name: &str, text: &str) -> JobSpec {
    JobSpec::from_source(&Source::from_bytes(name, text).unwrap()).unwrap()
}

fn items(job: JobSpec, queue: Option<&str>) -> Vec<Value> {
    check(&job).unwrap();
    let id = "kubernetes://research/train-7f3k2".parse().unwrap();
    let attempt = Attempt::first(id, job, queue.map(JobQueue::new), Placement::default());
    let list = Manifests::new(&attempt, "ada").unwrap().list().unwrap();
    list["items"].as_array().unwrap().clone()
}

fn pod(job: JobSpec) -> Value {
    items(job, None)[0]["spec"]["template"]["spec"].clone()
}

#[test]
fn every_setting() {
    let table = r#"
[kubernetes]
kubeconfig = "/etc/clusters/east.yaml"
context = "east"
namespace = "research"
service_account = "trainer"
priority_class = "batch-high"
pull_policy = "if-not-present"
pull_secrets = ["registry-login"]
node_selector = { "cloud.google.com/gke-accelerator" = "nvidia-h100-80gb" }
tolerations = [{ key = "dedicated", value = "training", effect = "NoSchedule" }]
labels = { team = "speech" }
annotations = { "cluster-autoscaler.kubernetes.io/safe-to-evict" = "false" }
gpu_resource = "nvidia.com/gpu"
shm_size = "64GiB"
bucket = "s3://my-team/opweave"
error_timeout = "20s"
request_timeout = "30s"

[kubernetes.pod.spec]
securityContext = { runAsUser = 1000 }
containers = [{ name = "worker", envFrom = [{ secretRef = { name = "wandb" } }] }]
"#;
    let text = format!(
        "name = 'train'\ntimeout = '12h'\ngrace = '1500ms'\n{ROLE}replicas = 4\n\
         env = {{ PRICE = '$5' }}\nsecret_env = ['HF_TOKEN']\n\
         resources = {{ cpus = 1.5, memory = '1000GiB', gpus = 8, instance_type = 'p5', devices = {{ efa = 4 }} }}\n\
         mounts = [{{ source = 'datasets/imagenet', target = '/data', read_only = true }}]\n{table}"
    );
    let mut items = items(job("job.toml", &text), Some("gpu-a"));
    let worker = &mut items[0]["spec"]["template"]["spec"]["containers"][0];
    worker["lifecycle"]["preStop"]["exec"]["command"][2] = json!("(a script)");
    insta::assert_snapshot!(format!("{:#}", json!(items)));
}

#[test]
fn later_roles_have_their_ranks_spelt_out() {
    let role = |name: &str| Role::new(["run"]).image("i").named(name).replicas(2);
    let items = items(JobSpec::new(role("a")).role(role("b")), None);
    let ranks = items[1..3].iter().map(|job| {
        let env = &job["spec"]["template"]["spec"]["containers"][0]["env"];
        let of = |name| env.as_array().unwrap().iter().find(|it| it["name"] == name);
        let value = |name| of(name).unwrap()["value"].clone();
        json!([job["metadata"]["name"], value("RANK"), value("ROLE_RANK")])
    });
    let expected = json!([["train-7f3k2-r2", "2", "0"], ["train-7f3k2-r3", "3", "1"]]);
    assert_eq!(ranks.collect::<Value>(), expected);
    assert_eq!(items[3]["kind"], "Service");
}

#[test]
fn an_overlay_changes_only_what_it_names() {
    let overlay = "mounts = [{ source = 'a', target = '/a' }]
        [kubernetes.pod.spec]
        hostNetwork = true
        hostPID = true
        volumes = [{ name = 'shm', hostPath = { path = '/dev/shm' } }, { name = 'tmp', emptyDir = {} }]";
    let pod = pod(job("job.toml", &format!("{ROLE}{overlay}")));
    let volumes = json!([
        { "name": "mount-0", "persistentVolumeClaim": { "claimName": "a", "readOnly": false } },
        { "name": "shm", "hostPath": { "path": "/dev/shm" } },
        { "name": "tmp", "emptyDir": {} },
    ]);
    assert_eq!(pod["volumes"], volumes);
    assert_eq!(pod["dnsPolicy"], "ClusterFirstWithHostNet");
    assert_eq!(pod["shareProcessNamespace"], false);
}

#[test]
fn a_mount_of_the_users_takes_the_place_of_dev_shm() {
    let mount = Mount::new("/dev/shm", "/dev/shm/");
    let pod = pod(JobSpec::new(Role::new(["run"]).image("i").mount(mount)));
    assert_eq!(pod["volumes"].as_array().unwrap().len(), 1);
}

#[test]
fn an_overlays_hook_takes_the_place_of_ours() {
    let overlay = "[kubernetes.pod.spec]
        containers = [{ name = 'worker', lifecycle = { preStop = { sleep = { seconds = 5 } } } }]";
    let pod = pod(job("job.toml", &format!("{ROLE}{overlay}")));
    let hook = json!({ "preStop": { "sleep": { "seconds": 5 } } });
    assert_eq!(pod["containers"][0]["lifecycle"], hook);
}

#[test]
fn replicas_with_a_part_of_a_nodes_gpus_are_warned_of() {
    let warns = |replicas, gpus| {
        let job = JobSpec::new(Role::new(["run"]).replicas(replicas).gpus(gpus));
        KubernetesLauncher::new()
            .advice(&job)
            .concat()
            .contains("NVLink")
    };
    assert!(warns(8, 1) && !warns(1, 1) && !warns(2, 8) && !warns(8, 0));
}

#[test]
fn labels_need_no_quotes() {
    let text = "role: [{image: i, command: [run]}]
kubernetes:
  node_selector: {spot: false, rack: 12}
  tolerations: [{key: gpu, value: true}]";
    let pod = pod(job("job.yaml", text));
    assert_eq!(
        pod["nodeSelector"],
        json!({ "spot": "false", "rack": "12" })
    );
    assert_eq!(
        pod["tolerations"],
        json!([{ "key": "gpu", "value": "true" }])
    );
}

#[test]
fn what_cannot_be_honoured_is_named() {
    let cases = [
        ("workdir = 'app'", "`workdir` is `app`"),
        (
            "[[role]]\nname = 'b'\ncommand = ['b']\nreplicas = 1001",
            "the limit of 1000",
        ),
        ("workers = 2\n[kubernetes]\nshell = false", "need /bin/sh"),
        ("workers = 2\nsecret_env = ['a-b']", "would not pass `a-b`"),
        ("resources.devices.tpu = 1", "no name for the device `tpu`"),
        (
            "resources = { gpus = 1, devices = { 'nvidia.com/gpu' = 2 } }",
            "twice",
        ),
        (
            "mounts = [{ source = './data', target = '/d' }]",
            "`./data` is not the name",
        ),
        (
            "mounts = [{ source = 'a/../b', target = '/d' }]",
            "without `..`",
        ),
        ("[kubernetes]\nnamspace = 'a'", "did you mean `namespace`"),
        (
            "[kubernetes]\nnamespace = 'a/b'",
            "`namespace` cannot be `a/b`",
        ),
        (
            "[kubernetes]\npull_secrets = ['']",
            "`pull_secrets` cannot be",
        ),
        ("[kubernetes]\npull_policy = 'often'", "`if-not-present`"),
        (
            "[kubernetes]\nerror_timeout = 'soon'",
            "`soon` is not a time",
        ),
        ("[kubernetes]\nlabels = { v = 1.10 }", "in quotes"),
        (
            "[kubernetes]\nlabels = { 'opweave/job' = 'a' }",
            "set by opweave",
        ),
        ("[kubernetes]\ntolerations = [{ efect = 'a' }]", "`effect`"),
        ("[kubernetes.pod]\nhostIPC = true", "`pod.spec.hostIPC`"),
        ("[kubernetes.pod]\nspec = 1", "must be a table"),
        (
            "[kubernetes.pod.spec]\nrestartPolicy = 'Always'",
            "set by opweave",
        ),
        (
            "[kubernetes.pod.spec]\ncontainers = [{ name = 'main' }]",
            "name = \"worker\"",
        ),
    ];
    for (text, words) in cases {
        let error = check(&job("job.toml", &format!("{ROLE}{text}"))).unwrap_err();
        assert!(error.to_string().contains(words), "{text}: {error}");
    }
    let error = check(&JobSpec::new(Role::new(["run"]))).unwrap_err();
    assert!(error.to_string().contains("no `image`"));
}

#[test]
fn odd_variables_get_keys_of_their_own() {
    let keys = ["HF_TOKEN", "a b", "a-20b", ".."].map(secret_key);
    assert_eq!(keys, ["HF_TOKEN", "a-20b", "a-2d20b", "-2e-2e"]);
}

#[test]
fn a_keeper_watches_for_evictions_where_no_start_up_program_does() {
    let watches = |more: &str| {
        let job = job("job.toml", &format!("{ROLE}{more}"));
        let duties = KubernetesLauncher::new().detached(&job).urgent;
        duties.contains(&"telling an eviction from a success")
    };
    assert!(!watches(""));
    assert!(watches("[kubernetes]\nshell = false"));
    assert!(watches("secret_env = ['api.key']"));
}
