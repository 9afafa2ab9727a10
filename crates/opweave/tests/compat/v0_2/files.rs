//! Job files with sweeps and services, and settings with profiles.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use opweave::job::{Config, JobSpec, Mount, Role, Workers};
use opweave::text::Source;

type Outcome = Result<(), Box<dyn Error>>;

fn stored(name: &str) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.join("tests/compat/v0_2/stored/files").join(name)
}

#[test]
fn a_stored_job_opens_whole() -> Outcome {
    let minutes = |count: u64| Duration::from_secs(60 * count);
    let trainer = Role::new(["python", "train.py", "--lr", "{rate}"]).named("trainer");
    let expected = JobSpec::new(trainer.replicas(4).workers(Workers::Gpus).gpus(8))
        .role(Role::new(["python", "server.py"]).named("ps").service())
        .named("train")
        .on("slurm,kubernetes")
        .queue("gpu-*")
        .order_by("backlog")
        .keep_waiting()
        .pending_timeout(minutes(10))
        .code(stored("project"))
        .after("prepare")
        .requeue(20)
        .timeout(minutes(60 * 60))
        .stall_timeout(minutes(30))
        .max_running(2)
        .sweep("rate", ["0.1", "0.01"])
        .sweep("seed", 1..=3);
    let job = JobSpec::read(stored("job.toml"))?;
    job.validate()?;
    assert_eq!(job, expected);
    assert_eq!(job.world_size(), 32);

    let member = job.members().nth(4).ok_or("too few members")?.job;
    assert_eq!(member.name.as_deref(), Some("train-5"));
    assert_eq!(member.roles[0].command[3], "0.01");
    assert_eq!(member.roles[0].env["seed"], "2");
    Ok(())
}

#[test]
fn stored_settings_open_whole_with_and_without_a_profile() -> Outcome {
    let text = std::fs::read(stored("opweave.toml"))?;
    let config = Config::default().then_file(&Source::from_bytes("opweave.toml", text)?)?;
    let role = || Role::new(["train"]);
    let everywhere = || role().env("WANDB_MODE", "offline").secret_env("HF_TOKEN");

    let mut job = JobSpec::new(role());
    config.apply(&mut job);
    let expected = everywhere().image("registry.example.com/trainer:1.4");
    let expected = expected.gpus(1).mount(Mount::new("datasets", "/data"));
    assert_eq!(job.roles, [expected]);
    assert_eq!((job.backends(), job.requeue), (vec!["kubernetes"], Some(5)));
    assert_eq!(config.queue("kubernetes"), Some("gpu-*"));

    let mut job = JobSpec::new(role());
    config.profile("debug")?.apply(&mut job);
    assert_eq!(job.roles, [everywhere().gpus(0)]);
    assert_eq!((job.backends(), job.requeue), (vec!["local"], Some(0)));
    Ok(())
}
