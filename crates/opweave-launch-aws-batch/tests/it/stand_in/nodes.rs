//! Takes one job through its states, running each node as a process group.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, pipe};
use std::net::TcpListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use super::{NO_IMAGE, Shared, items, node_range, now, text};

const TICK: Duration = Duration::from_millis(10);
/// How long after the main node the others start, and how long a waiting job takes to be cancelled.
const LAG: Duration = Duration::from_millis(100);
/// Unless a definition asks for blocking, every so many lines one is dropped.
const DROP_EVERY: usize = 500;
const MAX_OVERRIDE_BYTES: usize = 8192;

pub(super) struct Runner {
    shared: Shared,
    id: String,
    queue: String,
    attempts: u64,
    /// Its `evaluateOnExit`.
    rules: Value,
    multi_node: bool,
    /// Each node's container, and its overrides.
    nodes: Vec<(Value, Value)>,
}

struct Node {
    id: String,
    process: Child,
    output: JoinHandle<()>,
}

impl Runner {
    pub(super) fn new(shared: Shared, job: &Value, definition: &Value, submission: &Value) -> Self {
        let mut nodes = Vec::new();
        for range in items(&definition["nodeProperties"]["nodeRangeProperties"]) {
            let mut overrides = items(&submission["nodeOverrides"]["nodePropertyOverrides"]).iter();
            let overrides = overrides
                .find(|o| o["targetNodes"] == range["targetNodes"])
                .unwrap();
            let node = (
                range["container"].clone(),
                overrides["containerOverrides"].clone(),
            );
            nodes.extend(node_range(&range["targetNodes"]).map(|_| node.clone()));
        }
        let multi_node = !nodes.is_empty();
        if !multi_node {
            nodes.push((
                job["container"].clone(),
                submission["containerOverrides"].clone(),
            ));
        }
        Self {
            shared,
            id: text(&job["jobId"]).to_owned(),
            queue: text(&job["jobQueue"])
                .rsplit('/')
                .next()
                .unwrap()
                .to_owned(),
            attempts: job["retryStrategy"]["attempts"].as_u64().unwrap_or(1),
            rules: job["retryStrategy"]["evaluateOnExit"].clone(),
            multi_node,
            nodes,
        }
    }

    pub(super) fn run(self) {
        for attempt in 1..=self.attempts {
            if !self.wait_for_hosts() {
                thread::sleep(LAG);
                while self.lingers() {
                    thread::sleep(TICK);
                }
                return self.set(&self.id, json!({"status": "FAILED", "stoppedAt": now()}));
            }
            self.attempt(attempt);
            if self.shared.lock().jobs[&self.id]["status"] != "RUNNABLE" {
                return;
            }
        }
    }

    fn is_stopped(&self) -> bool {
        let state = self.shared.lock();
        state.closing || state.jobs[&self.id]["isTerminated"] == true
    }

    fn lingers(&self) -> bool {
        let state = self.shared.lock();
        state.lingering && !state.closing && state.stuck.contains_key(&self.queue)
    }

    fn wait_for_hosts(&self) -> bool {
        while !self.is_stopped() {
            let reason = self.shared.lock().stuck.get(&self.queue).cloned();
            self.set(
                &self.id,
                json!({"status": "RUNNABLE", "statusReason": reason}),
            );
            thread::sleep(TICK);
            if reason.is_none() {
                return true;
            }
        }
        false
    }

    fn attempt(&self, attempt: u64) {
        self.set(&self.id, json!({"status": "STARTING"}));
        for index in (0..self.nodes.len()).filter(|_| self.multi_node) {
            let id = self.node_id(index);
            let details = json!({"nodeIndex": index, "isMainNode": index == 0});
            let arn = format!(
                "{}#{index}",
                text(&self.shared.lock().jobs[&self.id]["jobArn"])
            );
            self.set(
                &id,
                json!({"jobId": id, "jobArn": arn, "status": "SUBMITTED", "nodeDetails": details}),
            );
        }
        let (ports, lag) = (ports(), LAG + self.shared.lock().slow_pull);
        let mut running = Vec::from_iter(self.start(0, attempt, &ports));
        let (main, began) = (self.node_id(0), Instant::now());
        let (mut waiting, mut told) = (1..self.nodes.len(), None);
        while !running.is_empty() {
            let stopping = self.is_stopped() || running[0].id != main;
            if !stopping && began.elapsed() >= lag {
                running.extend(
                    waiting
                        .next_back()
                        .and_then(|i| self.start(i, attempt, &ports)),
                );
            }
            if stopping && told.is_none() {
                told = Some(Instant::now());
                for node in &running {
                    let _ = kill_process(node.pid(), Signal::TERM);
                }
            }
            let state = self.shared.lock();
            let out_of_time = state.closing || told.is_some_and(|at| at.elapsed() >= state.grace);
            for node in running
                .iter()
                .filter(|n| out_of_time || state.doomed.contains_key(&n.id))
            {
                let _ = kill_process_group(node.pid(), Signal::KILL);
            }
            drop(state);
            for node in running.extract_if(.., |node| node.process.try_wait().unwrap().is_some()) {
                self.reap(node, attempt);
            }
            thread::sleep(TICK);
        }
        for index in waiting {
            self.set(
                &self.node_id(index),
                json!({"status": "FAILED", "stoppedAt": now()}),
            );
        }
    }

    fn node_id(&self, index: usize) -> String {
        match self.multi_node {
            true => format!("{}#{index}", self.id),
            false => self.id.clone(),
        }
    }

    fn start(&self, index: usize, attempt: u64, ports: &[(&str, u16)]) -> Option<Node> {
        let (id, container) = (self.node_id(index), &self.nodes[index].0);
        let variables = self.variables(index, attempt);
        // Batch hands ECS all of these as overrides, from the definition too.
        let named = variables.iter();
        let named =
            Value::from_iter(named.map(|(name, value)| json!({"name": name, "value": value})));
        let overrides = json!({"containerOverrides": [{"name": "default", "command": container["command"],
            "environment": named, "resourceRequirements": container["resourceRequirements"]}]});
        let too_long = overrides.to_string().len() > MAX_OVERRIDE_BYTES;
        if too_long || container["image"] == NO_IMAGE {
            let ending = match too_long {
                true => json!({"statusReason": "Container Overrides length must be at most 8192"}),
                false => json!({"statusReason": "Task failed to start",
                    "container": {"reason": "CannotPullContainerError: pull access denied"}}),
            };
            self.end(&id, ending, attempt);
            return None;
        }
        let (reader, writer) = pipe().unwrap();
        let words: Vec<_> = items(&container["command"]).iter().map(text).collect();
        // A container starts with no signal ignored, however the tests were started.
        let process = Command::new("/usr/bin/env")
            .arg("--default-signal")
            .args(&words)
            .env_clear()
            .envs(self.image_variables(container))
            .envs(variables)
            .envs(
                ports
                    .iter()
                    .filter(|_| self.multi_node)
                    .map(|(name, port)| (name, port.to_string())),
            )
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .process_group(0)
            .spawn()
            .unwrap();

        let stream = format!("stream/{}/{index}/{attempt}", self.id);
        let started = json!({"status": "RUNNING", "startedAt": now()});
        self.set(
            &id,
            json!({"container": {"logStreamName": stream, "exitCode": null, "reason": null}}),
        );
        self.set(&id, started.clone());
        if index == 0 {
            self.set(&self.id, started);
        }
        let shared = self.shared.clone();
        shared
            .lock()
            .containers
            .insert(id.clone(), Pid::from_child(&process));
        let logging = &container["logConfiguration"]["options"];
        let group = logging["awslogs-group"]
            .as_str()
            .unwrap_or("/aws/batch/job");
        let (stream, blocks) = ((group.to_owned(), stream), logging["mode"] == "blocking");
        let output = thread::spawn(move || {
            // CloudWatch has no empty events, and holds only text.
            let lines = BufReader::new(reader).split(b'\n').map(Result::unwrap);
            let lines = (1..).zip(lines.filter(|line| !line.is_empty()));
            for (_, line) in lines.filter(|(number, _)| blocks || number % DROP_EVERY != 0) {
                let event = (now(), String::from_utf8_lossy(&line).into_owned());
                shared
                    .lock()
                    .streams
                    .entry(stream.clone())
                    .or_default()
                    .push(event);
            }
        });
        Some(Node {
            id,
            process,
            output,
        })
    }

    /// What the container has from its image and from ECS.
    fn image_variables(&self, container: &Value) -> Vec<(String, String)> {
        let state = self.shared.lock();
        let path = state.paths.get(text(&container["image"])).cloned();
        let path = path.unwrap_or_else(|| std::env::var("PATH").unwrap());
        let path = format!("{}:{path}", state.scratch.display());
        // In a VPC without DNS host names, a node's name leads nowhere.
        let own = [("PATH", path.as_str()), ("HOSTNAME", "3f9c2a71d0be")];
        let secrets = items(&container["secrets"]).iter();
        let secrets = secrets.filter_map(|it| {
            Some((
                text(&it["name"]),
                *state.secrets.get(text(&it["valueFrom"]))?,
            ))
        });
        let all = own
            .into_iter()
            .chain(state.image_env.clone())
            .chain(secrets);
        all.map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect()
    }

    /// What it has from the job and from Batch.
    fn variables(&self, index: usize, attempt: u64) -> BTreeMap<String, String> {
        let (container, overrides) = &self.nodes[index];
        let mut env = vec![
            ("AWS_BATCH_JOB_ID", format!("{:0>40}", self.node_id(index))),
            ("AWS_BATCH_JOB_ATTEMPT", attempt.to_string()),
            ("AWS_BATCH_JQ_NAME", format!("{:-<64}", self.queue)),
            ("AWS_BATCH_CE_NAME", format!("{:-<64}", self.queue)),
        ];
        let given = items(&container["environment"])
            .iter()
            .chain(items(&overrides["environment"]));
        let given = given.map(|v| (text(&v["name"]), text(&v["value"]).to_owned()));
        env.extend(given.filter(|(_, value)| !value.is_empty()));
        if self.multi_node {
            env.extend([
                ("AWS_BATCH_JOB_NODE_INDEX", index.to_string()),
                ("AWS_BATCH_JOB_NUM_NODES", self.nodes.len().to_string()),
                ("AWS_BATCH_JOB_MAIN_NODE_INDEX", "0".to_owned()),
            ]);
            let main = (
                "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS",
                "127.0.0.1".to_owned(),
            );
            env.extend((index > 0).then_some(main));
        }
        env.into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .collect()
    }

    fn reap(&self, mut node: Node, attempt: u64) {
        self.shared.lock().containers.remove(&node.id);
        // A container's other processes end with its first.
        let _ = kill_process_group(node.pid(), Signal::KILL);
        let status = node.process.wait().unwrap();
        node.output.join().unwrap();
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        let doom = self.shared.lock().doomed.remove(&node.id);
        let plain = json!({"statusReason": "Essential container in task exited", "container": {"exitCode": code}});
        self.end(&node.id, doom.unwrap_or(plain), attempt);
    }

    /// Records a node's end. The main node's is the whole job's, whatever the others are doing.
    fn end(&self, id: &str, mut ending: Value, attempt: u64) {
        let (is_main, stopped) = (id == self.node_id(0), self.is_stopped());
        let succeeded = ending["container"]["exitCode"] == 0 && !stopped;
        let retried =
            !succeeded && !stopped && is_main && attempt < self.attempts && self.retries(&ending);
        ending["stoppedAt"] = now().into();
        ending["status"] = match (succeeded, retried) {
            (true, _) => "SUCCEEDED",
            (_, true) => "RUNNABLE",
            _ => "FAILED",
        }
        .into();
        let state = &mut *self.shared.lock();
        if is_main && self.multi_node {
            let mut of_job = ending.clone();
            of_job["container"].take();
            merge(state.jobs.get_mut(&self.id).unwrap(), of_job);
        }
        let node = state.jobs.get_mut(id).unwrap();
        merge(node, ending);
        let record = json!({"stoppedAt": node["stoppedAt"], "statusReason": node["statusReason"], "container": node["container"]});
        node["attempts"] = [items(&node["attempts"]), &[record]].concat().into();
    }

    /// The first rule that matches decides. Without one, Batch retries.
    fn retries(&self, ending: &Value) -> bool {
        let code = ending["container"]["exitCode"]
            .as_i64()
            .map(|it| it.to_string());
        let facts = [
            ("onExitCode", code.as_deref()),
            ("onReason", ending["container"]["reason"].as_str()),
            ("onStatusReason", ending["statusReason"].as_str()),
        ];
        let matches = |rule: &&Value| {
            facts
                .iter()
                .all(|(key, fact)| match (rule[key].as_str(), fact) {
                    (None, _) => true,
                    (Some(pattern), Some(fact)) => match pattern.strip_suffix('*') {
                        Some(start) => fact.starts_with(start),
                        None => pattern == *fact,
                    },
                    (Some(_), None) => false,
                })
        };
        items(&self.rules)
            .iter()
            .find(matches)
            .is_none_or(|rule| rule["action"] == "RETRY")
    }

    fn set(&self, id: &str, fields: Value) {
        merge(
            self.shared.lock().jobs.entry(id.to_owned()).or_default(),
            fields,
        );
    }
}

impl Node {
    fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

/// The reason given to TerminateJob stays.
fn merge(job: &mut Value, fields: Value) {
    let Value::Object(fields) = fields else {
        return;
    };
    for (key, value) in fields {
        match value {
            _ if key == "statusReason" && job["isTerminated"] == true => {}
            Value::Object(_) => merge(&mut job[key], value),
            _ => job[key] = value,
        }
    }
}

/// Real nodes have an address each. These share one, so each job gets ports of its own, from below
/// the range that the kernel hands out.
fn ports() -> [(&'static str, u16); 4] {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 10_000 + (std::process::id() % 20) as u16 * 900;
    let free = || {
        let mut ports =
            std::iter::repeat_with(|| base + NEXT.fetch_add(1, Ordering::Relaxed) % 900);
        ports
            .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
            .unwrap()
    };
    let master = free();
    [
        ("MASTER_PORT", master),
        ("PET_MASTER_PORT", master),
        ("OPWEAVE_PORT", free()),
        ("OPWEAVE_NODE_PORT", free()),
    ]
}
