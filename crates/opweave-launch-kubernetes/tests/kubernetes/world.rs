//! A namespace of a test's own, and a user who has only the manual's role in it.

use std::fmt::Debug;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::TryStreamExt;
use opweave_job::{JobId, JobSpec, Mount, Reason, Role, State, Status};
use opweave_launch::{JobHandle, Launchers, LogQuery, Notice};
use opweave_launch_kubernetes::KubernetesLauncher;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::time::{Instant, sleep, timeout};

use crate::relay::Relay;

const PATIENCE: Duration = Duration::from_secs(180);

/// Says `ready`, then waits until it is told to end.
pub(crate) const IDLE: &str = "echo ready; while :; do sleep 1; done";

/// Says `ready`, then waits for [`World::open_gate`].
pub(crate) const GATE: &str = "echo ready; until [ -e /gate/open ]; do sleep 0.2; done";

static NODE: RwLock<()> = RwLock::const_new(());

pub(crate) struct World {
    pub(crate) namespace: String,
    pub(crate) launchers: Launchers,
    pub(crate) relay: Relay,
    pub(crate) dir: TempDir,
    warnings: Arc<Mutex<String>>,
    _shared: Option<RwLockReadGuard<'static, ()>>,
    _alone: Option<RwLockWriteGuard<'static, ()>>,
}

impl World {
    pub(crate) async fn new() -> Self {
        Self::set_up(Some(NODE.read().await), None).await
    }

    /// For a test that needs the node to itself.
    pub(crate) async fn alone() -> Self {
        Self::set_up(None, Some(NODE.write().await)).await
    }

    async fn set_up(
        shared: Option<RwLockReadGuard<'static, ()>>,
        alone: Option<RwLockWriteGuard<'static, ()>>,
    ) -> Self {
        let dir = tempfile::Builder::new().prefix("test-").tempdir().unwrap();
        let name = dir.path().file_name().unwrap().to_str().unwrap();
        let warnings = Arc::new(Mutex::new(String::new()));
        let heard = Arc::clone(&warnings);
        let listen = move |notice| {
            if let Notice::Warning(warning) | Notice::Advice(warning) = notice {
                *heard.lock().unwrap() += &(warning + "\n");
            }
        };
        let world = Self {
            warnings,
            namespace: name.to_lowercase(),
            launchers: (Launchers::new().register(KubernetesLauncher::new()))
                .on_notice(listen)
                .without_keeper()
                .state_dir(dir.path().join("state")),
            relay: Relay::to(variable("TEST_K8S_PORT").parse().unwrap()).await,
            dir,
            _shared: shared,
            _alone: alone,
        };
        let namespace = &world.namespace;
        let objects = [
            format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {namespace}}}}}"),
            "{apiVersion: v1, kind: ServiceAccount, metadata: {name: user}}".to_owned(),
            world.granting(0),
        ];
        world.apply(&objects.join("\n---\n")).await;

        let token = world.kubectl("create token user").await;
        let admin = std::fs::read_to_string(variable("KUBECONFIG")).unwrap();
        let (_, rest) = admin.split_once("certificate-authority-data: ").unwrap();
        let config = json!({
            "current-context": "test",
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "user", "namespace": namespace } }],
            "users": [{ "name": "user", "user": { "token": token.trim() } }],
            "clusters": [{ "name": "test", "cluster": {
                "server": format!("https://127.0.0.1:{}", world.relay.port),
                "certificate-authority-data": rest.split('}').next(),
            } }],
        });
        std::fs::write(world.kubeconfig(), config.to_string()).unwrap();
        world
    }

    pub(crate) fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }

    /// The manual's role number `index`, and its binding to the user.
    pub(crate) fn granting(&self, index: usize) -> String {
        let (text, role) = documented_role(index);
        let (kind, namespace) = (role["kind"].as_str().unwrap(), &self.namespace);
        let name = role["metadata"]["name"].as_str().unwrap();
        let binding = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": format!("{kind}Binding"),
            "metadata": { "name": format!("{name}-{namespace}") },
            "roleRef": { "kind": kind, "name": name },
            "subjects": [{ "kind": "ServiceAccount", "name": "user", "namespace": namespace }],
        });
        format!("{text}\n---\n{binding}")
    }

    /// Gives `job` this user, the test image, and the keys of `table`.
    pub(crate) fn here(&self, mut job: JobSpec, table: Value) -> JobSpec {
        for role in &mut job.roles {
            role.image.get_or_insert(variable("TEST_K8S_IMAGE"));
        }
        let mut table = table;
        table["kubeconfig"] = json!(self.kubeconfig());
        for (key, value) in table.as_object().unwrap() {
            job.settings.set("kubernetes", key, value).unwrap();
        }
        job.on("kubernetes")
    }

    pub(crate) async fn launch(&self, role: Role) -> JobHandle {
        self.launch_with(JobSpec::new(role), json!({})).await
    }

    pub(crate) async fn launch_with(&self, job: JobSpec, table: Value) -> JobHandle {
        self.launchers.launch(self.here(job, table)).await.unwrap()
    }

    pub(crate) async fn detach(&self, job: JobSpec, table: Value) -> JobId {
        self.launchers.detach(self.here(job, table)).await.unwrap()
    }

    /// Every warning so far, each on a line.
    pub(crate) fn warnings(&self) -> String {
        self.warnings.lock().unwrap().clone()
    }

    /// A job of `role` whose `secret_env` holds a variable that the tests are run with.
    pub(crate) fn with_secret(&self, mut role: Role) -> JobSpec {
        role.secret_env.push("TEST_K8S_IMAGE".to_owned());
        JobSpec::new(role)
    }

    /// Lets `role` use [`GATE`].
    pub(crate) fn gated(&self, role: Role) -> Role {
        role.mount(Mount::new(self.dir.path().to_str().unwrap(), "/gate"))
    }

    pub(crate) fn open_gate(&self) {
        std::fs::write(self.dir.path().join("open"), "").unwrap();
    }

    /// Runs kubectl as the administrator.
    pub(crate) async fn kubectl(&self, words: &str) -> String {
        kubectl(&self.namespace, words, "").await
    }

    pub(crate) async fn apply(&self, yaml: &str) {
        // kubectl takes a leading `{` to mean JSON.
        kubectl(&self.namespace, "apply -f -", &format!("---\n{yaml}")).await;
    }

    pub(crate) async fn patch(&self, object: &str, patch: Value) {
        let words = format!("patch {object} --type merge --patch-file /dev/stdin");
        kubectl(&self.namespace, &words, &patch.to_string()).await;
    }

    pub(crate) async fn get(&self, words: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {words} -o json")).await).unwrap()
    }

    pub(crate) async fn pod_of(&self, slug: &str, index: u32) -> String {
        let labels = format!("opweave/job={slug},batch.kubernetes.io/job-completion-index={index}");
        let pods = self.get(&format!("pods -l {labels}")).await;
        pods["items"][0]["metadata"]["name"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Asks for the pod's eviction, as `kubectl drain` does.
    pub(crate) async fn evict(&self, pod: &str) {
        let namespace = &self.namespace;
        let words = format!("create --raw /api/v1/namespaces/{namespace}/pods/{pod}/eviction -f -");
        let eviction =
            json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } });
        kubectl(namespace, &words, &eviction.to_string()).await;
    }

    /// What there is of any job.
    pub(crate) async fn objects(&self) -> Vec<String> {
        let code = "get configmaps -o name -l app.kubernetes.io/managed-by=opweave";
        let mut all = objects(&self.namespace, "").await;
        all.extend(self.kubectl(code).await.lines().map(str::to_owned));
        all
    }

    /// The user's calls so far, from the API server's own log.
    pub(crate) fn calls(&self) -> Vec<Value> {
        let user = format!("\"system:serviceaccount:{}:user\"", self.namespace);
        let log = std::fs::read_to_string(variable("TEST_K8S_AUDIT_LOG")).unwrap();
        let lines = log.lines().filter(|line| line.contains(&user));
        // The last line may be half written.
        lines.flat_map(serde_json::from_str).collect()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // Deleting the namespace would take the API server hundreds of calls.
        let words = [
            "delete",
            "jobs",
            "--all",
            "--wait=false",
            "-n",
            &self.namespace,
        ];
        let mut kubectl = std::process::Command::new(variable("TEST_KUBECTL"));
        let _ = kubectl.args(words).output();
    }
}

pub(crate) fn variable(name: &str) -> String {
    let missing = |_| panic!("{name} is not set: run `cargo xtask test --suite kubernetes`");
    std::env::var(name).unwrap_or_else(missing)
}

/// The manual's YAML block number `index`, as text and parsed.
pub(crate) fn documented_role(index: usize) -> (String, Value) {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/kubernetes.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let block = manual.split("```yaml\n").nth(index + 1).unwrap();
    let text = block.split("```").next().unwrap();
    let source = opweave_text::Source::from_bytes("role.yaml", text.as_bytes().to_vec()).unwrap();
    (text.to_owned(), source.parse().unwrap())
}

pub(crate) async fn objects(namespace: &str, options: &str) -> Vec<String> {
    let words = format!("get jobs,pods,services,secrets -o name {options}");
    let names = kubectl(namespace, &words, "").await;
    names.lines().map(str::to_owned).collect()
}

async fn kubectl(namespace: &str, words: &str, input: &str) -> String {
    let cache = PathBuf::from(variable("KUBECONFIG")).with_file_name("cache");
    let mut child = Command::new(variable("TEST_KUBECTL"))
        .args(["-n", namespace, "--cache-dir", cache.to_str().unwrap()])
        .args(words.split_whitespace())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).await.unwrap();
    drop(stdin);
    let output = child.wait_with_output().await.unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "kubectl {words}: {complaint}");
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn sh(script: &str) -> Role {
    Role::new(["sh", "-c", script])
}

/// The same, with a command that does not show that the image has a shell.
pub(crate) fn direct(script: &str) -> Role {
    Role::new(["env", "sh", "-c", script])
}

/// The first value from `look` that passes `test`.
pub(crate) async fn until<T: Debug>(look: impl AsyncFn() -> T, test: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look().await;
        if test(&seen) {
            return seen;
        }
        assert!(began.elapsed() < PATIENCE, "it is still {seen:?}");
        sleep(Duration::from_millis(400)).await;
    }
}

/// Waits for the job to be in `state`, with `words` in its message.
pub(crate) async fn reaches(job: &JobHandle, state: State, words: &str) -> Status {
    let is_it = |status: &Status| status.state == state && status.to_string().contains(words);
    let look = async || job.poll().await.unwrap();
    let status = until(look, |status| is_it(status) || status.state.is_final()).await;
    assert!(is_it(&status), "not {state} with {words:?}: {status}");
    status
}

pub(crate) async fn outcome(job: &JobHandle) -> Status {
    match timeout(PATIENCE, job.wait()).await {
        Ok(status) => status.unwrap(),
        Err(_) => panic!("no outcome: {:?}", job.poll().await),
    }
}

pub(crate) async fn fails(job: &JobHandle, reason: Reason, words: &str) -> Status {
    let status = outcome(job).await;
    assert_eq!(status.reason, Some(reason), "{status}");
    assert!(status.to_string().contains(words), "no {words:?}: {status}");
    status
}

/// Gives all of the job's output.
pub(crate) async fn succeeds(job: &JobHandle) -> String {
    let status = outcome(job).await;
    let printed = output(job, LogQuery::default()).await;
    assert_eq!(status.state, State::Succeeded, "{status}\n{printed}");
    printed
}

pub(crate) async fn output(job: &JobHandle, query: LogQuery) -> String {
    let bytes = job.logs(query).map_ok(|chunk| chunk.bytes).try_concat();
    String::from_utf8(timeout(PATIENCE, bytes).await.unwrap().unwrap()).unwrap()
}

/// Waits for each of the first `ranks` replicas to say `ready`.
pub(crate) async fn ready(job: &JobHandle, ranks: usize) {
    let look = async || output(job, LogQuery::default()).await;
    until(look, |text| text.matches("ready\n").count() == ranks).await;
}

/// Waits for the Job to count so many `pods` as ready.
pub(crate) async fn running(world: &World, id: &JobId, pods: usize) {
    let job = format!("job {}", id.slug());
    let ready = async || world.get(&job).await["status"]["ready"].clone();
    until(ready, |ready| ready == pods).await;
}
