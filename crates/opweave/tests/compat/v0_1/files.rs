//! Selecting queues, and reading job, queue and graph files.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use opweave::graph::{
    ActorId, Collective, CollectiveKind, Graph, GraphBuilder, MAX_TASKS, ReduceOp, Task, TaskId,
    Transport,
};
use opweave::job::{
    Config, JobId, JobSpec, MAX_REPLICAS, Mount, Reason, Role, Size, State, Status, parse_duration,
};
use opweave::select::{
    Direction, Environment, InstanceType, JobQueue, Need, Order, Select, choose, filter_resource,
    get_matching, is_pattern, name_matches, order_by,
};
use opweave::text::Source;

type Outcome = Result<(), Box<dyn Error>>;

fn stored(name: &str) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.join("tests/compat/v0_1/stored/files").join(name)
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn a_stored_job_opens_whole_in_each_notation() -> Outcome {
    let trainer = Role::new(["python", "train.py", "--epochs", "10"])
        .named("trainer")
        .replicas(4)
        .image("registry.example.com/trainer:1.4")
        .workdir("/app")
        .env("WANDB_MODE", "offline")
        .env("FAST", "true")
        .secret_env("HF_TOKEN")
        .cpus(95.5)
        .memory(Size::from_mib(1_024_000))
        .gpus(8)
        .instance_type("p4d.24xlarge")
        .device("efa", 4)
        .mount(Mount::new("datasets", "/data").read_only());
    let expected = JobSpec::new(trainer)
        .role(Role::new(["monitor"]).image("registry.example.com/monitor:2"))
        .named("train")
        .on("kubernetes")
        .queue("gpu-*")
        .retries(1)
        .timeout(seconds(12 * 3600))
        .pending_timeout(seconds(600))
        .grace(seconds(30));

    for name in ["job.toml", "job.json", "job.yaml"] {
        let mut job = JobSpec::read(stored(name))?;
        job.validate()?;
        let slurm: BTreeMap<String, String> = job.settings.get("slurm")?;
        assert_eq!(slurm, [("account".into(), "12345".into())].into());
        assert_eq!(job.settings.queue("slurm"), Some("a100"));
        job.settings = Default::default();
        assert_eq!(job, expected, "{name}");
    }
    Ok(())
}

#[test]
fn stored_settings_open_whole() -> Outcome {
    let theirs = Source::read(stored("torchxconfig"))?;
    let config = Config::default()
        .then_file(&Source::read(stored("opweave.toml"))?)?
        .then_torchx(&theirs)?;
    let mut job = JobSpec::default();
    config.apply(&mut job);

    let mut expected = JobSpec::default()
        .on("slurm")
        .retries(2)
        .timeout(seconds(2 * 86_400))
        .pending_timeout(seconds(5400))
        .grace(seconds(45));
    expected.settings.set("slurm", "account", "research")?;
    expected.settings.set("kubernetes", "namespace", "ml")?;
    expected.settings.set("aws-batch", "priority", 7)?;
    expected.settings.set("aws-batch", "privileged", true)?;
    assert_eq!(job, expected);
    assert_eq!(
        ["slurm", "kubernetes", "aws-batch"].map(|backend| config.queue(backend)),
        ["gpu-*", "team-a", "batch-*"].map(Some)
    );

    let mut job = JobSpec::default();
    Config::default().then_torchx(&theirs)?.apply(&mut job);
    assert_eq!(job.on.as_deref(), Some("aws-batch"));
    Ok(())
}

#[test]
fn a_job_tells_its_ranks_and_its_faults() -> Outcome {
    let text = "role: [{command: [/bin/serve], name: server}, {command: [work], replicas: 2}]";
    let job = JobSpec::from_source(&Source::from_bytes("job.yaml", text)?)?;
    assert_eq!(
        (job.name_or_default(), job.grace_or_default()),
        ("serve", seconds(10))
    );
    assert_eq!((job.world_size(), job.first_rank(1)), (3, 1));
    let last = job.replicas().last().ok_or("no replicas")?;
    assert_eq!((last.rank, last.role_rank, last.role_index), (2, 1, 1));
    assert_eq!(
        (last.role.name.as_str(), last.role.resources.gpus),
        ("worker", 0)
    );

    let largest = Role::new(["true"]).replicas(MAX_REPLICAS);
    JobSpec::new(largest.clone().replicas(100_000)).validate()?;
    let error: opweave::job::Error = JobSpec::new(largest)
        .role(Role::new(["true"]).named("more"))
        .validate()
        .unwrap_err();
    assert!(error.to_string().contains("limit"));
    assert!(
        job.settings
            .error_at("mine", "key", "too odd")
            .to_string()
            .contains("too odd")
    );

    let source = Source::from_bytes("queues.json", "[\r\n{}]")?;
    assert_eq!((source.name(), source.text()), ("queues.json", "[\n{}]"));
    let error: opweave::text::Error = source.parse::<Vec<JobQueue>>().unwrap_err();
    assert!(error.line() == Some(2) && error.message().contains("`name`"));
    Ok(())
}

#[test]
fn sizes_times_ids_and_statuses() -> Outcome {
    let size: Size = "1.5 gb".parse()?;
    assert_eq!((size.bytes(), size.mib()), (1_500_000_000, 1431));
    assert_eq!(Size::from_bytes(1 << 34).to_string(), "16GiB");
    assert_eq!(parse_duration("1h 30m")?, seconds(5400));

    let id: JobId = "aws-batch://us-east-1/train-7f3k2".parse()?;
    assert_eq!(
        (id.backend(), id.scope(), id.slug()),
        ("aws-batch", Some("us-east-1"), "train-7f3k2")
    );
    assert!(
        JobId::generate("local", None, "My Job")?
            .to_string()
            .starts_with("local://my-job-")
    );

    let mut status = Status::new(id, "train", State::Running);
    assert_eq!(
        (status.state.is_final(), status.process_exit_code()),
        (false, None)
    );
    (status.state, status.reason) = (State::Failed, Some(Reason::TimedOut));
    assert_eq!(
        (status.process_exit_code(), status.nvflare_return_code()),
        (Some(124), 1)
    );
    Ok(())
}

#[test]
fn a_stored_queue_file_opens_whole() -> Outcome {
    let host = InstanceType::new("p4d.24xlarge", 96, 1_132_462)
        .with_gpus(8)
        .with_device("efa", 4)
        .with_hosts(8);
    let mut hosts = Environment::new("gpu-1b", 768)
        .with_used_vcpus(96)
        .with_multi_node(false)
        .with_shared(true)
        .with_instance_type(host);
    hosts.unknown_types.push("p9".to_owned());
    assert_eq!((hosts.free_vcpus(), hosts.free_hosts()), (672, 7.0));
    let open = JobQueue::new("gpu-b")
        .with_region("us-east-1")
        .with_priority(1)
        .with_waiting(2, 192)
        .with_blocked("no capacity")
        .with_environment(hosts)
        .with_environment(Environment::new("old", 0).disabled("its nodes are down"));
    assert_eq!(open.utilization(), 0.375);

    let queues: Vec<JobQueue> = Source::read(stored("queues.json"))?.parse()?;
    assert_eq!(
        queues,
        [
            open,
            JobQueue::new("closed").disabled("it is being drained")
        ]
    );
    Ok(())
}

fn fleet() -> Vec<JobQueue> {
    let queue = |name: &str, gpus, used| {
        let host = InstanceType::new("host", 96, 1 << 20)
            .with_gpus(gpus)
            .with_device("efa", 4);
        let hosts = Environment::new(name, 768).with_used_vcpus(used);
        JobQueue::new(name).with_environment(hosts.with_instance_type(host))
    };
    vec![
        queue("ml-busy", 8, 768),
        queue("ml-calm", 8, 96),
        queue("ml-cpu", 0, 0),
        queue("web", 8, 0),
    ]
}

fn names(queues: &[JobQueue]) -> Vec<&str> {
    queues.iter().map(|queue| queue.name.as_str()).collect()
}

#[test]
fn selectors_are_functions_and_methods() -> Outcome {
    let trainers = Need::new(2)
        .with_cpus(8.0)
        .with_memory_mib(1024)
        .with_gpus(8)
        .with_device("efa", 4);
    let need = trainers.with_instance_type("host").and(Need::default());
    assert_eq!(need.replicas(), 3);

    let chained = fleet()
        .get_matching("ml-*")
        .filter_resource(&need)
        .order_by(Order::FreeCapacity, Direction::Descending);
    assert_eq!(names(&chained), ["ml-calm", "ml-busy"]);
    let fitting = filter_resource(get_matching(fleet(), "ml-*"), &need);
    assert_eq!(
        order_by(fitting, Order::Utilization, Direction::Ascending),
        chained
    );
    assert_eq!(
        choose(fleet(), "ml-*", &need, Order::Soonest(need.clone())).into_result()?,
        chained
    );

    for (name, order, direction) in [
        ("backlog", Order::Backlog, Direction::Ascending),
        ("priority", Order::Priority, Direction::Descending),
        ("name", Order::Name, Direction::Ascending),
    ] {
        assert!(Order::NAMES.contains(&name));
        assert_eq!(
            (order.best_first(), Order::from_name(name, &need)),
            (direction, Some(order))
        );
    }
    assert!(is_pattern("ml-?") && name_matches("ml-?")("ml-a"));
    Ok(())
}

#[test]
fn a_selection_accounts_for_what_it_dropped() {
    let selection = fleet()
        .explain()
        .get_matching("ml-*")
        .filter_resource(&Need::new(1).with_gpus(1))
        .keep_if("it is full", |queue| queue.utilization() < 1.0);
    assert_eq!(names(selection.kept()), ["ml-calm"]);
    assert!(selection.warnings().is_empty());
    let dropped = selection.dropped();
    assert_eq!(
        dropped
            .iter()
            .map(|one| (&*one.queue.name, &*one.stage, one.by_name()))
            .collect::<Vec<_>>(),
        [
            ("web", "get_matching", true),
            ("ml-cpu", "filter_resource", false),
            ("ml-busy", "keep_if", false)
        ]
    );
    assert_eq!(dropped[2].reason, "it is full");
    let none = selection
        .then("mine", |_| Vec::new())
        .into_result()
        .unwrap_err();
    assert_eq!(none.dropped()[3].stage, "mine");
}

fn built() -> GraphBuilder {
    let collective = Collective::new(CollectiveKind::AllReduce, ["a1", "b1"]);
    let mut builder = Graph::builder();
    builder
        .transport(Transport::Nccl)
        .latency(0.25)
        .memory_limit(8.0)
        .actors(["B", "idle", "A"])
        .task(Task::new("a0", "A").cost(2.0).memory(1.0).takes_input())
        .task(Task::new("b0", "B").input("a0").transport(Transport::Host))
        .tasks([
            Task::new("a1", "A").after("a0"),
            Task::new("b1", "B").inputs(["b0"]),
        ])
        .collective(
            collective
                .op(ReduceOp::Max)
                .root("b1")
                .transport(Transport::Host),
        )
        .output("b1");
    builder
}

#[test]
fn a_stored_graph_opens_whole() -> Outcome {
    let graph = Graph::read(&Source::read(stored("graph.json"))?)?;
    assert_eq!(graph.to_json(), built().build()?.to_json());

    let [a0, b0, a1, b1] = [0, 1, 2, 3].map(TaskId::from_index);
    assert_eq!(
        (graph.transport(), graph.latency(), graph.memory_limit()),
        (Transport::Nccl, 0.25, Some(8.0))
    );
    assert_eq!(
        (graph.task_count(), graph.actor_count(), graph.outputs()),
        (4, 3, &[b1][..])
    );
    let actors: Vec<_> = graph
        .actors()
        .map(|actor| graph.actor_name(actor))
        .collect();
    assert_eq!(actors, ["B", "idle", "A"]);
    assert_eq!(graph.find_actor("A").map(ActorId::index), Some(2));

    let first = graph.task(graph.find_task("a0").ok_or("no a0")?);
    assert_eq!(
        (
            first.id(),
            first.name(),
            first.cost(),
            first.memory(),
            first.takes_input()
        ),
        (a0, "a0", 2.0, 1.0, true)
    );
    assert_eq!(graph.tasks_of(first.actor()), [a0, a1]);
    assert_eq!(
        (graph.task(b0).inputs(), graph.task(a1).after()),
        (&[a0][..], &[a0][..])
    );
    assert_eq!(
        [first.transport(), graph.task(b0).transport()].map(Transport::as_str),
        ["nccl", "host"]
    );

    let group = graph.collective(graph.task(a1).collective().ok_or("no collective")?);
    assert_eq!((group.id().index(), graph.collectives().len()), (0, 1));
    assert_eq!(
        (group.kind().as_str(), group.op().as_str()),
        ("all-reduce", "max")
    );
    assert_eq!(
        (group.tasks(), group.root(), group.transport()),
        (&[a1, b1][..], b1, Transport::Host)
    );
    Ok(())
}

#[test]
fn a_graph_is_changed_by_making_another() -> Outcome {
    let graph = built().build()?.with_costs(|task| task.cost() * 2.0)?;
    let graph = graph.to_builder().task(Task::new("c", "idle")).build()?;
    let costs: Vec<_> = graph.tasks().map(|task| task.cost()).collect();
    assert_eq!(costs, [4.0, 2.0, 2.0, 2.0, 1.0]);
    const { assert!(MAX_TASKS >= 2_000_000) };

    let error: opweave::graph::Error = built().output("absent").build().unwrap_err();
    assert!(error.to_string().contains("`absent`"));
    Ok(())
}
