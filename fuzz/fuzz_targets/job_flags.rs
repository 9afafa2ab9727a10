//! The values of `--sweep`, `--set`, `--mount` and `--workers` are refused in plain words, or make a
//! job that reads back from its file.

#![no_main]

use opweave_fuzz::{assert_peak_below, assert_plain};
use opweave_job::{JobSpec, Mount, Role, Sweep, Workers};
use opweave_text::Source;

const BACKENDS: [&str; 3] = ["slurm.", "docker.", "kubernetes."];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let role = || Role::new(["train"]);
    match Sweep::parse_values(&text) {
        Ok(values) => sweep(&text, &values),
        Err(error) => assert_plain(error),
    }
    match text.parse::<Mount>() {
        Ok(mount) => {
            let rest = text.strip_prefix(&format!("{}:{}", mount.source, mount.target));
            assert!(matches!(
                (rest, mount.read_only),
                (Some(":ro"), true) | (Some("" | ":rw"), false)
            ));
            reads_back(&JobSpec::new(role().mount(mount)));
        }
        Err(error) => assert_plain(error),
    }
    match text.parse::<Workers>() {
        Ok(workers) => reads_back(&JobSpec::new(role().gpus(2).workers(workers))),
        Err(error) => assert_plain(error),
    }
    settings(&text);
    assert_peak_below(64);
});

/// The text is a template too. Only `{x}` in it is replaced, and no value is taken for a key.
fn sweep(text: &str, values: &[String]) {
    let job = JobSpec::new(Role::new(["train", "{x}", text])).sweep("x", values);
    if let Err(error) = job.validate() {
        return assert_plain(error);
    }
    assert_eq!(job.members().len(), values.len());
    for (member, value) in job.members().zip(values).take(8) {
        let role = &member.job.roles[0];
        assert_eq!([&role.command[1], &role.env["x"]], [value; 2]);
        assert!(text.contains('$') || role.command[2] == text.replace("{x}", value));
    }
    if values.len() < 100 {
        reads_back(&job);
    }
}

fn reads_back(job: &JobSpec) {
    if let Err(error) = job.validate() {
        return assert_plain(error);
    }
    let source = Source::from_bytes("job.json", serde_json::to_string(job).unwrap());
    assert_eq!(&JobSpec::from_source(&source.unwrap()).unwrap(), job);
}

/// One `--set` on each line.
fn settings(text: &str) {
    let mut job = JobSpec::new(Role::new(["train"]));
    for setting in text.lines() {
        let before = job.clone();
        if let Err(error) = job.settings.assign(setting) {
            assert_plain(error);
            assert_eq!(job, before);
        }
        // A launch refuses a table that is no backend's.
        if !BACKENDS.iter().any(|it| setting.starts_with(it)) {
            job = before;
        }
    }
    let recorded = serde_json::to_string(&job).unwrap();
    assert_eq!(serde_json::from_str::<JobSpec>(&recorded).unwrap(), job);
}
