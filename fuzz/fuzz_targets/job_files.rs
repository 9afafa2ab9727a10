//! Any text, as a job file, `opweave.toml`, `.torchxconfig` and a job record, is refused in plain
//! words or can be stored and read again.

#![no_main]

use std::fs;

use opweave_fuzz::{assert_peak_below, assert_plain, assert_well_told, scratch, source};
use opweave_job::{Config, JobId, JobSpec, Role, State, Status};
use opweave_store::{Record, Store};
use opweave_text::Source;

const BACKENDS: [&str; 5] = ["local", "docker", "kubernetes", "aws-batch", "slurm"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(source) = source(bytes) {
        match JobSpec::from_source(&source) {
            Ok(job) => as_job(job),
            Err(error) => assert_well_told(error, &source),
        }
        for config in [
            Config::default().then_file(&source),
            Config::default().then_torchx(&source),
        ] {
            match config {
                Ok(config) => {
                    as_settings(&config, &source);
                    match config.profile("debug") {
                        Ok(config) => as_settings(&config, &source),
                        Err(error) => assert_plain(error),
                    }
                }
                Err(error) => assert_well_told(error, &source),
            }
        }
    }
    // A record has to go by the disk, which is slow.
    if bytes.windows(8).any(|word| word == b"\"status\"") {
        as_record(bytes);
    }
    assert_peak_below(64);
});

fn as_job(job: JobSpec) {
    match job.validate() {
        Ok(()) => assert!(
            job.replicas()
                .flat_map(|replica| replica.ranks())
                .eq(0..job.rank_count())
        ),
        Err(error) => return assert_plain(error),
    }
    for member in job.members().take(4) {
        assert!(member.job.sweep.is_empty());
        member.job.validate().unwrap_or_else(assert_plain);
    }
    let json = serde_json::to_string(&job).unwrap();
    let again = JobSpec::from_source(&Source::from_bytes("job.json", json).unwrap());
    assert_eq!(again.unwrap(), job);

    let id = JobId::generate("local", None, job.name_or_default()).unwrap();
    let record = Record::new(
        Status::new(id, job.name_or_default(), State::Queued),
        Some(job),
    );
    assert_is_stored_whole(&record);
}

fn as_settings(config: &Config, source: &Source) {
    config
        .check_backends(&BACKENDS)
        .unwrap_or_else(|error| assert_well_told(error, source));
    let mut job = JobSpec::new(Role::new(["true"])).retries(7);
    config.apply(&mut job);
    assert_eq!(job.retries, Some(7));
    let once = job.clone();
    config.apply(&mut job);
    assert_eq!(job, once);
}

fn as_record(bytes: &[u8]) {
    let id = "slurm://train-7f3k2".parse().unwrap();
    let read = scratch(|folder| {
        let store = Store::new(folder);
        fs::create_dir_all(store.job_dir(&id)).unwrap();
        fs::write(store.job_dir(&id).join("record.json"), bytes).unwrap();
        store.read(&id)
    });
    read.iter().for_each(assert_is_stored_whole);
}

fn assert_is_stored_whole(record: &Record) {
    let json = serde_json::to_string(record).unwrap();
    assert_eq!(&serde_json::from_str::<Record>(&json).unwrap(), record);
}
