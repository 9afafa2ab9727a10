//! Which backends can honour a job.

use std::sync::Arc;

use opweave_job::JobSpec;
use opweave_select::Order;

use crate::context::Context;
use crate::{Error, Launcher, Result, need};

/// Checks the job, and fills in its backend and that backend's default queue. Of several backends,
/// it gives the first that can honour the job.
pub(crate) fn launcher(context: &Context, job: &mut JobSpec) -> Result<Arc<dyn Launcher>> {
    let backends = context.backends();
    context.config.check_backends(&backends)?;
    job.check_backends(&backends)?;
    job.validate()?;
    // Backends number replicas in the order of the roles.
    job.roles.sort_by_key(|role| role.service);
    order(job)?;
    let launcher = match job.backends()[..] {
        [] => first_default(context, job)?,
        [backend] => context.launcher(backend)?,
        _ => return first_of_several(context, job),
    };
    let backend = launcher.backend();
    context.config.apply_on(backend, job)?;
    if job.queue.is_none() && launcher.has_queues() {
        let queue = job
            .settings
            .queue(backend)
            .or(context.config.queue(backend));
        job.queue = queue.map(str::to_owned);
    }
    check(context, launcher.as_ref(), job)?;
    job.on = Some(backend.to_owned());
    Ok(Arc::clone(launcher))
}

/// The job as it is on one of its backends, or why it cannot run there.
pub(crate) fn variant(
    context: &Context,
    job: &JobSpec,
    backend: &str,
) -> Result<(Arc<dyn Launcher>, JobSpec)> {
    let (launcher, mut own) = (Arc::clone(context.launcher(backend)?), job.clone());
    if job.backends().len() > 1 {
        own.on = Some(backend.to_owned());
        own.queue = own.queue.or(job.settings.queue(backend).map(Into::into));
        check(context, launcher.as_ref(), &own)?;
        if own.queue.is_none() {
            return Err(Error::invalid("the job names no queue for it"));
        }
    }
    Ok((launcher, own))
}

fn first_of_several(context: &Context, job: &mut JobSpec) -> Result<Arc<dyn Launcher>> {
    let names = Vec::from_iter(job.backends().into_iter().map(str::to_owned));
    // A later launch may be made where the settings files say something else.
    for backend in &names {
        context.config.apply_on(backend, job)?;
        if let (None, Some(queue)) = (job.settings.queue(backend), context.config.queue(backend)) {
            job.settings.set(backend, "queue", queue)?;
        }
    }
    let mut reasons = String::new();
    for backend in &names {
        match variant(context, job, backend) {
            Ok((launcher, _)) => return Ok(launcher),
            Err(reason) => reasons += &format!("\n  {backend}: {}", reason.message()),
        }
    }
    let error = Error::invalid(format_args!("no backend accepts the job:{reasons}"));
    Err(error.with_hints(job.queue.is_none().then_some("pass --queue with a pattern")))
}

fn check(context: &Context, launcher: &dyn Launcher, job: &JobSpec) -> Result<()> {
    let backend = launcher.backend();
    if job.on.is_some() {
        launcher.accepts(job)?;
    }
    if job.rank_count() > job.replica_count() && !launcher.runs_workers() {
        let message = format!("`{backend}` cannot run several `workers` in a replica");
        return Err(Error::invalid(message));
    }
    let lacking = [
        ("service", job.has_services() && !launcher.runs_services()),
        ("code", job.code.is_some() && !launcher.ships_code()),
        (
            "stall_timeout",
            job.stall_timeout.is_some() && !launcher.sees_activity(),
        ),
    ];
    if let Some((key, _)) = lacking.into_iter().find(|(_, is_lacking)| *is_lacking) {
        return Err(Error::invalid(format!("`{backend}` cannot honour `{key}`")));
    }
    if job.queue.is_some() && !launcher.has_queues() {
        let message = format!("`{backend}` has no queues to choose from");
        return Err(needs_queues(&context.launchers, &message));
    }
    Ok(())
}

/// The first default launcher that accepts the job.
fn first_default<'a>(context: &'a Context, job: &JobSpec) -> Result<&'a Arc<dyn Launcher>> {
    let launchers = &context.launchers;
    let mut defaults = launchers
        .iter()
        .filter(|launcher| launcher.is_default())
        .peekable();
    if defaults.peek().is_none() {
        let error = Error::invalid("the job names no backend, and there is no default one");
        return Err(error.with_hint(format_args!(
            "set `on` to one of {}",
            context.backends().join(", ")
        )));
    }
    let mut reasons = String::new();
    for launcher in defaults.filter(|launcher| job.queue.is_none() || launcher.has_queues()) {
        match launcher.accepts(job) {
            Ok(()) => return Ok(launcher),
            Err(reason) => {
                let reason = reason.to_string().replace('\n', "\n    ");
                reasons.push_str(&format!("\n  {}: {reason}", launcher.backend()));
            }
        }
    }
    if reasons.is_empty() {
        return Err(needs_queues(
            launchers,
            "the job names a queue, but no backend that has queues",
        ));
    }
    Err(Error::invalid(format_args!(
        "no backend accepts the job:{reasons}"
    )))
}

fn needs_queues(launchers: &[Arc<dyn Launcher>], message: &str) -> Error {
    let with_queues = launchers.iter().filter(|launcher| launcher.has_queues());
    let names: Vec<&str> = with_queues.map(|launcher| launcher.backend()).collect();
    let hint = match names.as_slice() {
        [] => "leave out the queue".to_owned(),
        names => format!("leave out the queue, or run on {}", names.join(", ")),
    };
    Error::invalid(message).with_hint(hint)
}

/// The order that `job` puts its queues in, for the selectors.
pub fn order(job: &JobSpec) -> Result<Order> {
    let name = job.order_by.as_deref().unwrap_or("soonest");
    Order::from_name(name, &need(job)).ok_or_else(|| {
        let hint = format!("the orders are {}", Order::NAMES.join(", "));
        Error::invalid(format_args!("unknown `order_by` {name:?}")).with_hint(hint)
    })
}
