use std::collections::BTreeMap;
use std::time::Duration;

use opweave_job::{Config, JobSpec};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::source;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Slurm {
    account: Option<String>,
    qos: Option<String>,
    nice: Option<u32>,
}

fn layered(job: &str, project: &str, user: &str) -> (JobSpec, Config) {
    let config = Config::default().then_file(&source("project.toml", project));
    let config = config
        .and_then(|config| config.then_file(&source("user.toml", user)))
        .expect("valid files");
    let mut job = JobSpec::from_source(&source("job.toml", job)).expect("a valid job");
    config.apply(&mut job);
    (job, config)
}

fn torchx(text: &str) -> Result<(JobSpec, Config), String> {
    let config = Config::default()
        .then_torchx(&source(".torchxconfig", text))
        .map_err(|error| error.to_string())?;
    let mut job = JobSpec::default();
    config.apply(&mut job);
    Ok((job, config))
}

#[test]
fn for_each_key_the_nearest_layer_wins() {
    let (job, _) = layered(
        "retries = 0\n[slurm]\naccount = 'job'",
        "retries = 2\ngrace = '1m'\n[slurm]\naccount = 'project'\nqos = 'project'",
        "on = 'slurm'\ngrace = '2m'\n[slurm]\nqos = 'user'\nnice = 5\nqueue = 'gpu'",
    );
    assert_eq!(
        (job.on.as_deref(), job.retries, job.grace),
        (Some("slurm"), Some(0), Some(Duration::from_secs(60)))
    );
    let expected = Slurm {
        account: Some("job".into()),
        qos: Some("project".into()),
        nice: Some(5),
    };
    assert_eq!(job.settings.get::<Slurm>("slurm").unwrap(), expected);
}

#[test]
fn a_files_queue_belongs_to_the_backend_that_it_names() {
    let (_, config) = layered(
        "",
        "on = 'aws-batch'\nqueue = 'batch-*'",
        "queue = 'any'\n[slurm]\nqueue = 'gpu'",
    );
    assert_eq!(
        ["aws-batch", "slurm", "kubernetes"].map(|backend| config.queue(backend)),
        ["batch-*", "gpu", "any"].map(Some)
    );
}

#[test]
fn a_fault_in_a_backends_table_is_placed_in_the_file_that_it_came_from() {
    let fault = |user| {
        layered("[slurm]\naccount = 'a'", "", user)
            .0
            .settings
            .get::<Slurm>("slurm")
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        fault("\n[slurm]\nacount = 'b'"),
        "user.toml:3: in [slurm]: unknown key `acount`\nhint: did you mean `account`?"
    );
    let wrong_type = fault("[docker]\nnice = 1\n[slurm]\nnice = 'very'");
    assert!(
        wrong_type.starts_with("user.toml:4: in [slurm]: `nice` must be a whole number"),
        "{wrong_type}"
    );
}

#[test]
fn text_in_a_backends_table_needs_no_quotes() {
    let slurm = |name, text| {
        let job = JobSpec::from_source(&source(name, text)).unwrap();
        let queue = job.settings.queue("slurm").map(str::to_owned);
        let table = job.settings.get::<Slurm>("slurm");
        table.map(|table| [table.account, table.qos, queue].map(Option::unwrap))
    };
    let toml = "[slurm]\naccount = 12345\nqos = true\nqueue = 7";
    assert_eq!(slurm("a.toml", toml).unwrap(), ["12345", "true", "7"]);
    let yaml = "slurm: {account: 0012, qos: 2024_01, queue: 7}";
    assert_eq!(slurm("a.yaml", yaml).unwrap(), ["0012", "2024_01", "7"]);
    assert_eq!(
        slurm("a.yaml", "slurm:\n  account: 1.10")
            .unwrap_err()
            .to_string(),
        "a.yaml:2: in [slurm]: `account` must be text\n\
         hint: put it in quotes, so that it stays as written"
    );
}

#[test]
fn a_fault_deep_in_a_table_has_its_own_line() {
    let text = "on = 'slurm' # nice\n[slurm.a]\nnice = 1\n[slurm.b]\nqos = 'nice'\nnice = -1";
    let (job, _) = layered(text, "", "");
    let error = job.settings.get::<BTreeMap<String, Slurm>>("slurm");
    assert_eq!(
        error.unwrap_err().to_string(),
        "job.toml:6: in [slurm]: `nice` must be a whole number, 0 or more, not -1"
    );
    let (job, _) = torchx("[slurm]\npriority = 1\n[aws_batch]\npriority = 2").unwrap();
    assert_eq!(
        job.settings
            .error_at("aws-batch", "priority", "too low")
            .to_string(),
        ".torchxconfig:4: in [aws-batch]: too low"
    );
}

#[test]
fn a_settings_file_has_no_roles() {
    let error = Config::default()
        .then_file(&source("opweave.toml", "[[role]]\ncommand = ['a']"))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("opweave.toml:1: unknown key `role`"),
        "{error}"
    );
}

#[test]
fn torchxconfig_is_read_as_configparser_reads_it() {
    let (job, config) = torchx(
        "# made by torchx configure\n[DEFAULT]\nteam = vision\n\n[cli:run]\nscheduler: aws_batch\n\n\
         [aws_batch]\njob_queue = pt_r2p-%(team)s-*\nuser = #FIXME:(str) who you are\nprivileged = Yes\n\
         share_id = None\npriority = 7\nJob_Role_Arn = wrong case\n\
         execution_role_arn = arn:aws:iam::1:role/100%%\nimage_repo = ignored\n\
         ulimits = nofile:1024:2048;\n  ; a comment\n  memlock:-1:-1\n\n\
         [kubernetes]\n  queue=a\n  namespace=ml\n[slurm]\npartition = gpu # not a comment\n[component:dist.ddp]\nj = 100%\n",
    )
    .unwrap();
    assert_eq!(job.on.as_deref(), Some("aws-batch"));
    assert_eq!(config.queue("aws-batch"), Some("pt_r2p-vision-*"));
    assert_eq!(config.queue("slurm"), Some("gpu # not a comment"));
    assert_eq!(
        job.settings.get::<Value>("kubernetes").unwrap(),
        json!({"namespace": "ml"})
    );
    assert_eq!(
        job.settings.get::<Value>("aws-batch").unwrap(),
        json!({"privileged": true, "priority": 7, "execution_role_arn": "arn:aws:iam::1:role/100%",
               "ulimits": ["nofile:1024:2048", "memlock:-1:-1"]})
    );
}

#[test]
fn torchx_schedulers_and_both_spellings_of_the_queue() {
    for (theirs, ours) in [
        ("local_cwd", "local"),
        ("local_docker", "docker"),
        ("slurm", "slurm"),
    ] {
        assert_eq!(
            torchx(&format!("[cli:run]\nscheduler = {theirs}"))
                .unwrap()
                .0
                .on
                .unwrap(),
            ours
        );
    }
    let unknown = torchx("[cli:run]\nscheduler = gcp_batch")
        .unwrap()
        .0
        .check_backends(&["local"])
        .unwrap_err();
    assert!(
        unknown
            .to_string()
            .starts_with(".torchxconfig:2: unknown backend `gcp_batch`"),
        "{unknown}"
    );
    assert_eq!(
        torchx("[aws_batch]\nqueue = a\njob_queue = b")
            .unwrap()
            .1
            .queue("aws-batch"),
        Some("a")
    );
    assert_eq!(
        torchx("[aws_batch]\nqueue = None\njob_queue = b")
            .unwrap()
            .1
            .queue("aws-batch"),
        Some("b")
    );
}

#[test]
fn a_bad_torchxconfig_is_refused_with_its_line() {
    let doubling: String = (0..9)
        .map(|level| format!("k{level} = {}\n", format!("%(k{})s", level + 1).repeat(30)))
        .collect();
    let faults = [
        ("queue = a", ":1: a `[section]` must come first"),
        ("[aws_batch]\nqueue", ":2: expected `key = value`"),
        (
            "[aws_batch]\nqueue = a\nqueue = b",
            ":3: `queue` stands twice",
        ),
        ("[slurm]\n[slurm]", ":2: section `slurm` stands twice"),
        (
            "[aws_batch]\npriority = high",
            ":2: `priority` in [aws_batch] must be a whole number",
        ),
        (
            "[aws_batch]\nprivileged = maybe",
            ":2: `privileged` in [aws_batch] must be true or false",
        ),
        ("[aws_batch]\nqueue = 5%", ":2: `queue`: write `%%`"),
        (
            "[aws_batch]\nqueue = %(queue)s",
            ":2: `queue`: references nest deeper than the limit of 10",
        ),
        (
            &format!("[aws_batch]\nqueue = %(k0)s\n{doubling}k9 =\n"),
            ":2: `queue`: the value is longer than the limit",
        ),
    ];
    for (text, told) in faults {
        let error = torchx(text).unwrap_err();
        assert!(
            error.starts_with(&format!(".torchxconfig{told}")),
            "{error}"
        );
    }
}

/// The job as `backend` gets it, with these `.torchxconfig` files below it.
fn on(backend: &str, job: &str, files: &[&str]) -> Result<JobSpec, String> {
    let add = |config: Config, text: &&str| config.then_torchx(&source(".torchxconfig", text));
    let config = files.iter().try_fold(Config::default(), add).expect("INI");
    let mut job = JobSpec::from_source(&source("job.toml", job)).expect("a valid job");
    config.apply(&mut job);
    // A keeper does it again.
    for _ in 0..2 {
        (config.apply_on(backend, &mut job)).map_err(|error| error.to_string())?;
    }
    Ok(job)
}

#[test]
fn every_slurm_key_of_torchx_is_used() {
    let file = "[slurm]\npartition = gpu\ntime = 10\nconstraint = a100|h100\nqos = high\n\
                account = 0012\ncomment = it's \"mine\"\nmail-user = me@example.com\n\
                mail-type = END,FAIL\njob_dir = runs";
    let job = on("slurm", "", &[file]).unwrap();
    assert_eq!(job.timeout, Some(Duration::from_secs(600)));
    assert_eq!(
        job.settings.get::<Value>("slurm").unwrap(),
        json!({"account": "0012", "qos": "high", "constraint": "a100|h100",
               "job_dir": std::env::current_dir().unwrap().join("runs"),
               "sbatch": ["--mail-type=END,FAIL", "--mail-user=me@example.com",
                          "--comment=it's \"mine\""]})
    );
    assert_eq!(torchx(file).unwrap().1.ignored("slurm"), [""; 0]);
    assert_eq!(on("local", "", &[file]).unwrap().timeout, None);
}

#[test]
fn options_of_sbatch_are_merged_one_by_one() {
    let files = [
        "[slurm]\ncomment = home\nmail-type = ALL\ntime = 5",
        "[slurm]\ncomment = here\nmail-user = me\ntime = 7",
    ];
    let own = "[slurm]\nsbatch = ['--exclusive', '--mail-type=END']";
    let job = on("slurm", own, &files).unwrap();
    assert_eq!(
        job.settings.get::<Value>("slurm").unwrap()["sbatch"],
        json!([
            "--mail-user=me",
            "--comment=home",
            "--exclusive",
            "--mail-type=END"
        ])
    );
    assert_eq!(job.timeout, Some(Duration::from_secs(300)));
    let timeout = |own| on("slurm", own, &files).unwrap().timeout;
    assert_eq!(timeout("timeout = 9"), Some(Duration::from_secs(9)));
    assert_eq!(timeout("[slurm]\nsbatch = ['--time=60']"), None);
}

#[test]
fn slurms_time_holds_on_none_of_the_jobs_other_backends() {
    let job = on(
        "slurm",
        "on = ['slurm', 'aws-batch']",
        &["[slurm]\ntime = 5"],
    )
    .unwrap();
    let expected = json!({"sbatch": ["--time=5"]});
    assert_eq!(job.settings.get::<Value>("slurm").unwrap(), expected);
    assert_eq!(job.timeout, None);
}

#[test]
fn time_is_read_in_each_of_slurms_forms() {
    let with = |time| on("slurm", "", &[&format!("[slurm]\ntime = {time}")]);
    for (time, seconds) in [
        ("90", 5400),
        ("1:30", 90),
        ("02:03:04", 7384),
        ("48:00:00", 172_800),
        ("1-2", 93_600),
        ("1-2:3", 93_780),
        ("1-02:03:04", 93_784),
    ] {
        let timeout = with(time).unwrap().timeout;
        assert_eq!(timeout, Some(Duration::from_secs(seconds)), "{time}");
    }
    // Left out, the limit would be the partition's default.
    for time in ["0", "0-00:00", "UNLIMITED", "infinite", "-1"] {
        let job = with(time).unwrap();
        let expected = json!({"sbatch": [format!("--time={time}")]});
        assert_eq!(job.settings.get::<Value>("slurm").unwrap(), expected);
        assert_eq!(job.timeout, None);
    }
    for time in [
        "1h",
        "1.5",
        "+5",
        "1:2:3:4",
        "1-",
        "-2",
        "1:2-3",
        "99999999999",
    ] {
        let error = with(time).unwrap_err();
        assert!(
            error.starts_with(".torchxconfig:2: `time` in [slurm] must be MINUTES"),
            "{error}"
        );
    }
}

#[test]
fn a_bad_slurm_value_stops_only_a_job_on_slurm() {
    for line in [
        "time = soon",
        "job_dir = /runs/%u",
        "job_dir = ~/runs",
        "comment = a\n b",
    ] {
        let file = format!("[slurm]\n{line}");
        assert!(on("local", "", &[&file]).is_ok());
        let error = on("slurm", "", &[&file]).unwrap_err();
        assert!(error.starts_with(".torchxconfig:2: "), "{error}");
    }
}

#[test]
fn ignored_keys_are_named_for_their_backend_alone() {
    let (_, config) = torchx(
        "[DEFAULT]\nteam = vision\n[slurm]\npartition = %(team)s\nmail_user = me\nnomem = 100%\n\
         [kubernetes]\nqueue = default\nimage_repo = None\n[local_docker]\ncopy_env = FOO_*\n\
         [local_cwd]\nlog_dir = #FIXME:(str) where",
    )
    .unwrap();
    assert_eq!(
        config.ignored("slurm"),
        [
            ".torchxconfig:5: `mail_user` in [slurm] is ignored\nhint: did you mean `mail-user`?",
            ".torchxconfig:6: `nomem` in [slurm] is ignored"
        ]
    );
    assert_eq!(
        ["kubernetes", "docker", "local", "aws-batch"].map(|name| config.ignored(name).concat()),
        [
            ".torchxconfig:8: `queue` in [kubernetes] is ignored",
            ".torchxconfig:11: `copy_env` in [local_docker] is ignored",
            "",
            ""
        ]
    );
    let (_, config) = torchx("[DEFAULT]\nimage_repo = r\n[aws_batch]").unwrap();
    assert_eq!(
        config.ignored("aws-batch"),
        [".torchxconfig:2: `image_repo` in [aws_batch] is ignored"]
    );
}
