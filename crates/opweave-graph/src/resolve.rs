//! Turns names into ids, and refuses what is not well formed.

use opweave_text::Fault;

use crate::collective::Group;
use crate::graph::{Data, Row};
use crate::limits::Count;
use crate::names::Names;
use crate::{
    ActorId, Collective, CollectiveId, GraphBuilder, MAX_NAME_BYTES, MAX_NUMBER, Task, TaskId,
};

pub(crate) fn resolve(parts: &GraphBuilder) -> Result<Data, Fault> {
    let edge_count = check_size(&parts.tasks)?;
    let setting = |key, value| {
        amount(value)
            .map_err(|why| Fault::new(format!("`{key}` is {value:?}, but {why}")).under(key))
    };
    if parts.bandwidth == Some(0.0) {
        let fault = Fault::new("`bandwidth` is 0, so nothing could cross");
        return Err(fault
            .with_hint("leave it out if size takes no time")
            .under("bandwidth"));
    }
    let mut data = Data {
        transport: parts.transport,
        latency: setting("latency", parts.latency)?,
        bandwidth: (parts.bandwidth.map(|rate| setting("bandwidth", rate))).transpose()?,
        memory_limit: parts
            .memory_limit
            .map(|limit| setting("memory_limit", limit))
            .transpose()?,
        actor_names: Names::default(),
        task_names: Names::with_capacity(parts.tasks.len()),
        rows: Vec::with_capacity(parts.tasks.len()),
        edges: Vec::with_capacity(edge_count),
        bind_order: Vec::new(),
        groups: Vec::with_capacity(parts.collectives.len()),
        outputs: Vec::new(),
    };
    for (index, actor) in parts.actors.iter().flatten().enumerate() {
        add_actor(&mut data, actor).map_err(|fault| fault.in_item("actors", index))?;
    }
    for (index, task) in parts.tasks.iter().enumerate() {
        add_task(&mut data, task, parts.actors.is_some())
            .map_err(|fault| fault.in_item("tasks", index))?;
    }
    if let Some([one, other]) = data.actor_names.look_alikes() {
        let [one, other] = [one, other].map(|name| name.escape_default());
        let message =
            format!("the actors \"{one}\" and \"{other}\" look alike, but would be two ranks");
        return Err(Fault::new(message).with_hint("spell one actor's name one way"));
    }
    for (index, task) in parts.tasks.iter().enumerate() {
        add_edges(&mut data, index, task).map_err(|fault| fault.in_item("tasks", index))?;
    }
    for (index, collective) in parts.collectives.iter().enumerate() {
        add_collective(&mut data, collective)
            .map_err(|fault| fault.in_item("collectives", index))?;
    }
    for (index, output) in parts.outputs.iter().enumerate() {
        let id = find_task(&data, output, || "`outputs` names".to_owned())
            .map_err(|fault| fault.in_item("outputs", index))?;
        data.outputs.push(id);
    }
    Ok(data)
}

/// Returns the number of edges.
fn check_size(tasks: &[Task]) -> Result<usize, Fault> {
    if tasks.is_empty() {
        return Err(Fault::new("the graph has no tasks").under("tasks"));
    }
    let edges = tasks.iter().map(Task::edge_count).sum();
    let (mut task_count, mut edge_count) = (Count::TASKS, Count::EDGES);
    task_count
        .add(tasks.len())
        .and(edge_count.add(edges))
        .map_err(Fault::new)?;
    Ok(edges)
}

/// Names end up in terminals, pictures and CSV cells, none of which can show a control character.
fn check_name(what: &str, name: &str) -> Result<(), Fault> {
    if name.is_empty() {
        return Err(Fault::new(format!("{what} has an empty name")));
    }
    if name.len() > MAX_NAME_BYTES {
        let start: String = name.chars().take(20).collect();
        let message = format!(
            "the name of {what} is longer than the limit of {MAX_NAME_BYTES} bytes: {start:?}…"
        );
        return Err(Fault::new(message));
    }
    let is_plain = name.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if !is_plain && name.chars().any(char::is_control) {
        return Err(Fault::new(format!(
            "the name of {what} holds a control character: {name:?}"
        )));
    }
    Ok(())
}

fn signed_amount(value: f64) -> Result<f64, &'static str> {
    if !value.is_finite() {
        Err("it must be a finite number")
    } else if value.abs() > MAX_NUMBER {
        Err("the limit is 1e18")
    } else {
        // Adding zero turns -0 into 0, so that equal amounts have equal bits.
        Ok(value + 0.0)
    }
}

fn amount(value: f64) -> Result<f64, &'static str> {
    if value < 0.0 {
        Err("it must not be negative")
    } else {
        signed_amount(value)
    }
}

pub(crate) fn cost(task: &str, value: f64) -> Result<f64, Fault> {
    amount(value).map_err(|why| {
        Fault::new(format!(
            "the `cost` of task `{task}` is {value:?}, but {why}"
        ))
        .under("cost")
    })
}

fn size(task: &Task, bandwidth: Option<f64>) -> Result<f64, Fault> {
    let Task { name, size, .. } = task;
    let checked = match bandwidth {
        Some(rate) if size / rate > MAX_NUMBER => Err("it would take more than 1e18 to cross"),
        _ => amount(*size),
    };
    checked.map_err(|why| {
        Fault::new(format!(
            "the `size` of task `{name}` is {size:?}, but {why}"
        ))
        .under("size")
    })
}

fn add_actor(data: &mut Data, name: &str) -> Result<ActorId, Fault> {
    check_name("an actor", name)?;
    let index = data
        .actor_names
        .insert(name)
        .ok_or_else(|| Fault::new(format!("`actors` lists `{name}` twice")))?;
    data.bind_order.push(Vec::new());
    Ok(ActorId::from_index(index))
}

fn add_task(data: &mut Data, task: &Task, actors_are_listed: bool) -> Result<(), Fault> {
    let Task {
        name,
        actor,
        memory,
        ..
    } = task;
    check_name("a task", name).map_err(|fault| fault.under("name"))?;
    let index = data
        .task_names
        .insert(name)
        .ok_or_else(|| Fault::new(format!("two tasks are named `{name}`")).under("name"))?;
    let actor = match data.actor_names.find(actor) {
        Some(index) => ActorId::from_index(index),
        None if actors_are_listed => {
            check_name("an actor", actor).map_err(|fault| fault.under("actor"))?;
            let message =
                format!("task `{name}` is on actor `{actor}`, which `actors` does not list");
            return Err(Fault::new(message)
                .suggest(actor, data.actor_names.iter())
                .under("actor"));
        }
        None => add_actor(data, actor).map_err(|fault| fault.under("actor"))?,
    };
    data.bind_order[actor.index()].push(TaskId::from_index(index));
    data.rows.push(Row {
        cost: cost(name, task.cost)?,
        memory: signed_amount(*memory).map_err(|why| {
            Fault::new(format!(
                "the `memory` of task `{name}` is {memory:?}, but {why}"
            ))
            .under("memory")
        })?,
        size: size(task, data.bandwidth)?,
        actor,
        inputs_at: 0,
        after_at: 0,
        edges_end: 0,
        collective: None,
        transport: task.transport,
        takes_input: task.takes_input,
    });
    Ok(())
}

/// `who` starts the error message, as in "task `b` takes input".
fn find_task(data: &Data, name: &str, who: impl FnOnce() -> String) -> Result<TaskId, Fault> {
    if let Some(index) = data.task_names.find(name) {
        return Ok(TaskId::from_index(index));
    }
    check_name("an unknown task", name)?;
    let message = format!("{} `{name}`, but no task has that name", who());
    Err(Fault::new(message).suggest(name, data.task_names.iter()))
}

fn add_edges(data: &mut Data, index: usize, task: &Task) -> Result<(), Fault> {
    let name = &task.name;
    data.rows[index].inputs_at = data.edges.len() as u32;
    for (at, input) in task.inputs.iter().enumerate() {
        let id = find_task(data, input, || format!("task `{name}` takes input"))
            .map_err(|fault| fault.in_item("inputs", at))?;
        data.edges.push(id);
    }
    data.rows[index].after_at = data.edges.len() as u32;
    for (at, earlier) in task.after.iter().enumerate() {
        let id = find_task(data, earlier, || format!("task `{name}` runs after"))
            .map_err(|fault| fault.in_item("after", at))?;
        if data.rows[id.index()].actor != data.rows[index].actor {
            let message =
                format!("task `{name}` runs after `{earlier}`, which is on another actor");
            let hint = "`after` orders the tasks of one actor; use `inputs` between actors";
            return Err(Fault::new(message).with_hint(hint).in_item("after", at));
        }
        data.edges.push(id);
    }
    data.rows[index].edges_end = data.edges.len() as u32;
    Ok(())
}

fn add_collective(data: &mut Data, collective: &Collective) -> Result<(), Fault> {
    let id = CollectiveId::from_index(data.groups.len());
    let what = format!("collective {} ({})", id.index() + 1, collective.kind);
    let refuse = |message: String| Err(Fault::new(message));

    let mut tasks = Vec::with_capacity(collective.tasks.len());
    for (at, name) in collective.tasks.iter().enumerate() {
        let task = find_task(data, name, || format!("{what} lists"))
            .map_err(|fault| fault.in_item("tasks", at))?;
        match data.rows[task.index()].collective.replace(id) {
            None => tasks.push(task),
            Some(other) if other == id => return refuse(format!("{what} lists `{name}` twice")),
            Some(other) => {
                return refuse(format!(
                    "task `{name}` is in both collective {} and {what}",
                    other.index() + 1
                ));
            }
        }
    }
    let Some(&first) = tasks.first() else {
        return refuse(format!("{what} has no tasks"));
    };

    let mut by_actor: Vec<_> = tasks
        .iter()
        .map(|task| (data.rows[task.index()].actor, task.index()))
        .collect();
    by_actor.sort_unstable();
    if let Some(pair) = by_actor.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return refuse(format!(
            "{what} needs its tasks on distinct actors, but `{}` and `{}` are both on `{}`",
            data.task_names.get(pair[0].1),
            data.task_names.get(pair[1].1),
            data.actor_names.get(pair[0].0.index()),
        ));
    }

    let root = match &collective.root {
        Some(name) => find_task(data, name, || format!("{what} has the root"))
            .map_err(|fault| fault.under("root"))?,
        None => first,
    };
    if !tasks.contains(&root) {
        let name = data.task_names.get(root.index());
        return refuse(format!(
            "{what} has the root `{name}`, which is not one of its tasks"
        ));
    }
    data.groups.push(Group {
        kind: collective.kind,
        tasks,
        op: collective.op.unwrap_or_default(),
        root,
        transport: collective.transport,
    });
    Ok(())
}
