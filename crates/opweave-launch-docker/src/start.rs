//! From an attempt to running containers, or back to nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use opweave_backend::{Env, Error, ErrorKind, Failure, Launch, Outcome, Result, Run, shell};
use opweave_gpus::{Allocation, Ledger};
use opweave_job::{Reason, Replica};

use tokio::time::sleep;

use crate::engine::{self, AT_ONCE, Engine};

use crate::note::{Note, Writer};
use crate::options::{self, Options};
use crate::run::DockerRun;
use crate::startup::{self, Startup};
use crate::{container, gpus, network, pull, request, result_file, unlogged, upload};

/// How often a waiting attempt asks again for GPUs and a network.
const WAIT_INTERVAL: Duration = Duration::from_millis(500);

/// Something that is asked for, or why it has to be waited for.
pub(crate) type OrWait<T> = std::result::Result<T, String>;

struct Starter {
    engine: Arc<Engine>,
    launch: Launch,
    options: Options,
    /// The variables that each image sets.
    images: BTreeMap<String, Env>,
    ledger: Option<Ledger>,
    note: Writer,
    run: DockerRun,
}

/// Starts the attempt's containers. If it has to wait, it goes on doing so in a task of its own.
pub(crate) async fn start(engine: Arc<Engine>, launch: &Launch) -> Result<DockerRun> {
    let attempt = launch.attempt();
    let options = Options::of(&attempt.job().settings)?;
    if let Some(podman) = engine.podman {
        podman.check(attempt, &engine.host)?;
    }
    let ledger = gpus::ledger(&engine, launch).await?;
    let images = tokio::select! {
        ready = prepare(&engine, launch, &options) => ready?,
        () = launch.cancelled() => return Err(Error::cancelled()),
    };
    let run = DockerRun::of(Arc::clone(&engine), attempt);
    let starter = Starter {
        note: Writer::new(attempt.dir())?,
        launch: launch.clone(),
        run: run.clone(),
        engine,
        options,
        images,
        ledger,
    };
    match starter.try_once().await {
        Ok(Ok(())) => {}
        Ok(Err(_)) => drop(tokio::spawn(starter.keep_trying())),
        Err(error) => return Err(starter.undo(error).await),
    }
    Ok(run)
}

/// The steps that make nothing of the attempt's own, and so may be dropped half-way.
async fn prepare(
    engine: &Engine,
    launch: &Launch,
    options: &Options,
) -> Result<BTreeMap<String, Env>> {
    let roles = &launch.attempt().job().roles;
    let mounts = roles.iter().flat_map(|role| &role.mounts);
    let sources: BTreeSet<&str> = mounts.map(|mount| mount.source.as_str()).collect();
    for volume in sources {
        // The engine would make an empty one, and a slip of the pen would pass for lost data.
        if options::is_name(volume)
            && let Err(fault) = engine::call(
                &format!("look up {volume}"),
                engine.api.inspect_volume(volume),
            )
            .await
        {
            let error = engine::refused(format_args!("mount the volume `{volume}`"), &fault);
            return Err(error.with_hint(format_args!(
                "for a folder, write `./{volume}`; for a new volume, run `docker volume create {volume}`"
            )));
        }
    }
    let images: BTreeSet<&str> = roles
        .iter()
        .flat_map(|role| role.image.as_deref())
        .collect();
    let mut variables = BTreeMap::new();
    for image in images {
        pull::ensure(engine, launch, image, options.pull).await?;
        variables.insert(image.to_owned(), startup::image_env(engine, image).await?);
    }
    Ok(variables)
}

impl Starter {
    async fn keep_trying(self) {
        let waiting = async {
            loop {
                sleep(WAIT_INTERVAL).await;
                match self.try_once().await {
                    Ok(Ok(())) => return Ok(()),
                    Ok(Err(_)) => {}
                    Err(error) => return Err(self.undo(error).await),
                }
            }
        };
        if let Err(error) = self.launch.hiding_secrets(waiting).await {
            let outcome = match error.kind() {
                ErrorKind::Cancelled => Outcome::Cancelled,
                _ => Outcome::Failed(Failure::new(Reason::NeverStarted, error)),
            };
            // Without the note, the attempt still reads as never started.
            let _ = self.note.write(&Note::Ended(outcome));
        }
        drop(self.note);
        self.engine.announce();
    }

    async fn try_once(&self) -> Result<OrWait<()>> {
        self.check_wanted()?;
        match self.take().await? {
            Ok(gpus) => {
                self.note.write(&Note::Starting)?;
                self.create_all(gpus.as_ref().map_or(&[], Allocation::gpus))
                    .await?;
                self.start_all().await?;
                // A container may have started after `terminate` looked.
                self.check_wanted()?;
                Ok(Ok(()))
            }
            Err(reason) => {
                self.note.write(&Note::Waiting(reason.clone()))?;
                Ok(Err(reason))
            }
        }
    }

    /// Takes the GPUs and the network, both or neither.
    async fn take(&self) -> Result<OrWait<Option<Allocation>>> {
        let attempt = self.launch.attempt();
        let mut gpus = None;
        if let Some(ledger) = &self.ledger {
            match gpus::take(ledger, &self.launch).await? {
                Ok(allocation) => gpus = Some(allocation),
                Err(reason) => return Ok(Err(reason)),
            }
        }
        if let Some(network) = request::network(attempt, &self.options)
            && let Err(reason) = network::make(&self.engine, &network).await?
        {
            gpus::free(attempt.state_dir(), attempt.id())?;
            return Ok(Err(reason));
        }
        Ok(Ok(gpus))
    }

    async fn create_all(&self, gpus: &[String]) -> Result<()> {
        let mut gpus = gpus.iter().cloned();
        let mut steps = Vec::new();
        for replica in self.launch.attempt().job().replicas() {
            let own = gpus.by_ref().take(replica.role.resources.gpus as usize);
            steps.push(self.create(replica, own.collect()));
        }
        self.launch.progress("creating containers");
        in_batches(steps).await
    }

    async fn create(&self, replica: Replica<'_>, gpus: Vec<String>) -> Result<()> {
        let (role, none) = (replica.role, Env::new());
        let name = container::name(self.launch.attempt().name(), replica.rank);
        let image_env = role.image.as_ref().and_then(|image| self.images.get(image));
        let startup = Startup::of(role, image_env.unwrap_or(&none));
        let warnings = self.create_as(&name, &replica, startup, &gpus).await?;
        // Such as a limit that the kernel cannot enforce, which is the same for the whole role.
        for warning in warnings.iter().filter(|_| replica.role_rank == 0) {
            self.launch.warn(format_args!("Docker says: {warning}"));
        }
        if matches!(startup, Startup::Script(_)) && !startup::has_shell(&self.engine, &name).await?
        {
            if let Some(key) = shell::needed_for(self.launch.attempt().job(), role) {
                return Err(startup::needs_shell(role, key));
            }
            self.run.delete_one(&name).await?;
            (self.create_as(&name, &replica, Startup::Direct, &gpus)).await?;
        }
        result_file::prepare(&self.engine, &name).await?;
        match self.launch.attempt().code() {
            Some(code) => upload::code(&self.engine, &name, code, &self.launch).await,
            None => Ok(()),
        }
    }

    /// Returns the engine's warnings.
    async fn create_as(
        &self,
        name: &str,
        replica: &Replica<'_>,
        startup: Startup<'_>,
        gpus: &[String],
    ) -> Result<Vec<String>> {
        self.check_wanted()?;
        let (attempt, rank) = (self.launch.attempt(), replica.rank);
        let secrets = self.launch.secret_env(replica.role_index);
        let body = request::container(
            attempt,
            &self.options,
            replica,
            startup,
            secrets,
            gpus.to_vec(),
        )?;
        let created = engine::call(
            &format!("create {name}"),
            unlogged::create(&self.engine.api, name, &body),
        )
        .await;
        let created =
            created.map_err(|fault| engine::refused(format_args!("create rank {rank}"), &fault))?;
        Ok(created.warnings)
    }

    async fn start_all(&self) -> Result<()> {
        self.launch.progress("starting containers");
        // The others look up these names, which resolve only once they have started.
        let job = self.launch.attempt().job();
        in_batches(job.services().map(|one| self.start(one.rank)).collect()).await?;
        self.start(0).await?;
        let others = job.replicas().take(job.gang_replicas() as usize).skip(1);
        in_batches(others.map(|one| self.start(one.rank)).collect()).await
    }

    async fn start(&self, rank: u32) -> Result<()> {
        self.check_wanted()?;
        let name = container::name(self.launch.attempt().name(), rank);
        let Err(fault) = engine::call(
            &format!("start {name}"),
            self.engine.api.start_container(&name, None),
        )
        .await
        else {
            return Ok(());
        };
        let error = engine::refused(format_args!("start rank {rank}"), &fault);
        let cause = engine::cause(&fault);
        if cause.contains("could not select device driver") || cause.contains("GPU vendor") {
            return Err(error.with_hint("install the NVIDIA Container Toolkit, and restart Docker"));
        }
        Err(error)
    }

    fn check_wanted(&self) -> Result<()> {
        self.launch.check_cancelled()?;
        self.note.check_wanted()
    }

    /// Deletes what has been made, and gives the error to report.
    async fn undo(&self, error: Error) -> Error {
        let error = self.check_wanted().err().unwrap_or(error);
        match self.run.remove().await {
            Ok(()) => error,
            Err(cause) => error.with_hint(format_args!(
                "what has the label {}={} may be left behind: {}",
                container::ATTEMPT,
                self.launch.attempt().name(),
                cause.message()
            )),
        }
    }
}

/// Stops at the first error, but never drops a step: the engine would finish it unseen.
async fn in_batches(steps: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let mut batches = stream::iter(steps).chunks(AT_ONCE);
    while let Some(batch) = batches.next().await {
        let results = futures::future::join_all(batch).await;
        results.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}
