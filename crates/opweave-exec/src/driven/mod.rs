//! Running driven: a caller submits executions, and the actors serve until it closes.

mod caller;
mod collector;
mod desk;
mod pending;

use std::thread;

pub use caller::Caller;
pub use pending::Pending;

use crate::actor::{Actor, Tasks};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::run::Run;
use crate::setup::{self, Role};
use crate::tensor::Value;
use crate::watch::{Limits, Wait};

pub(crate) fn drive<S: Send + 'static>(
    run: &Run,
    mut actor: impl FnMut(&str) -> Actor<'static, S>,
) -> Result<Caller> {
    let started = setup::start(run, Role::Drive, |name| Some(actor(name)))?;
    let links = started
        .caller
        .ok_or_else(|| Error::usage("this rank is not the caller"))?;
    let caller = Caller::new(links, run.timeout);
    for (engine, mut actor) in started.actors {
        // What ends an actor early also ends the job, and the caller hears of it that way.
        let thread =
            actor_thread().spawn(move || drop(serve_one(engine, &mut actor, Limits::NONE)));
        caller.adopt(thread.map_err(|cause| no_thread(&run.job, &cause))?);
    }
    Ok(caller)
}

pub(crate) fn serve<'a, S: Send>(
    run: &Run,
    mut actor: impl FnMut(&str) -> Actor<'a, S>,
) -> Result<()> {
    let mut actors = setup::start(run, Role::Serve, |name| Some(actor(name)))?
        .actors
        .into_iter();
    let Some((first, mut first_actor)) = actors.next() else {
        return Ok(());
    };
    thread::scope(|scope| {
        let mut others = Vec::new();
        for (engine, mut actor) in actors {
            let thread = actor_thread()
                .spawn_scoped(scope, move || serve_one(engine, &mut actor, Limits::NONE));
            others.push(thread.map_err(|cause| no_thread(&run.job, &cause))?);
        }
        serve_one(first, &mut first_actor, Limits::user(None))?;
        let join = |other: thread::ScopedJoinHandle<'_, _>| {
            other
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        others.into_iter().try_for_each(join)
    })
}

fn serve_one(mut engine: Engine, tasks: &mut dyn Tasks, limits: Limits) -> Result<()> {
    // An actor that is never idle would otherwise not notice an interrupt.
    let all_along = Wait::new(limits);
    loop {
        let links = engine.links();
        let going_on = all_along.check(&links.job, links.stage.run);
        match going_on
            .and_then(|()| engine.begin(Value::new()))
            .and_then(|()| engine.advance(tasks, limits))
        {
            // The caller has been told of any failure.
            Ok(()) => drop(engine.finish()),
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => {
                let job = &engine.links().job;
                job.meeting().raise(
                    job.rank(),
                    format_args!("rank {} stopped serving: {error}", job.rank()),
                );
                return Err(error);
            }
        }
    }
}

/// With the stack of a main thread, so that a task fits wherever it is placed.
fn actor_thread() -> thread::Builder {
    thread::Builder::new()
        .name("opweave-actor".into())
        .stack_size(8 << 20)
}

fn no_thread(job: &Job, cause: &std::io::Error) -> Error {
    job.meeting()
        .raise(
            job.rank(),
            format_args!("rank {} cannot start a thread: {cause}", job.rank()),
        )
        .into()
}
