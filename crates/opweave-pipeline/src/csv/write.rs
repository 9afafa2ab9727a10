//! From a plan to a schedule file.

use std::collections::{HashMap, HashSet};

use opweave_graph::{Graph, Task, TaskRef, Transport};
use opweave_schedule::{Op, Plan, Schedule};
use opweave_text::Fault;

use super::cells::{CLOSING, Cell, OPENING};
use super::{Form, complete};
use crate::stages::{Flow, actor};
use crate::{Action, Error, Pass};

/// The plan as a file that PyTorch loads with the same `format`.
///
/// With [`Form::ComputeComms`] each send is waited for at once. A plan over `host` edges does not
/// promise that this is safe, so its transfers are placed anew as `nccl` ones.
///
/// # Errors
///
/// The graph is not a training pipeline whose tasks are named as [`Action`]s.
pub fn write(plan: &Plan, form: Form) -> Result<String, Error> {
    let refuse = |why| Error::new(format_args!("PyTorch's CSV cannot hold this plan: {why}"));
    let rows = rows_of(plan).map_err(refuse)?;
    let cells: Vec<Vec<Cell>> = match form {
        Form::ComputeOnly => rows
            .iter()
            .map(|row| row.iter().copied().map(Cell::Compute).collect())
            .collect(),
        Form::ComputeComms
            if plan
                .graph()
                .tasks()
                .all(|task| task.transport() == Transport::Nccl) =>
        {
            with_transfers(plan.schedule(), &actions(plan.graph()).map_err(refuse)?)
        }
        Form::ComputeComms => return write(&over_nccl(plan.graph(), &rows)?, form),
    };
    let line = |row: &Vec<Cell>| {
        row.iter()
            .map(Cell::to_string)
            .collect::<Vec<_>>()
            .join(",")
    };
    Ok(cells.iter().map(|row| line(row) + "\r\n").collect())
}

/// Each rank's computes, or why they are not a training step's.
pub(crate) fn rows_of(plan: &Plan) -> Result<Vec<Vec<Action>>, String> {
    let actions = actions(plan.graph())?;
    let computes = |actor| {
        let computes = plan.ops(actor).iter().filter(|op| op.peer().is_none());
        computes.map(|op| actions[op.task().index()]).collect()
    };
    let rows: Vec<Vec<Action>> = plan.graph().actors().map(computes).collect();
    check_shape(plan.graph(), &actions, &rows)?;
    Ok(rows)
}

/// Each task's action, by task id.
fn actions(graph: &Graph) -> Result<Vec<Action>, String> {
    let action = |task: TaskRef<'_>| {
        let name = task.name().escape_debug();
        Action::parse(task.name()).ok_or_else(|| {
            format!("task `{name}` is not named by stage, pass and microbatch, as in 2F0")
        })
    };
    graph.tasks().map(action).collect()
}

/// The file holds no edges, so they have to be the ones that its reader assumes.
fn check_shape(graph: &Graph, actions: &[Action], rows: &[Vec<Action>]) -> Result<(), String> {
    if graph.collectives().len() > 0 {
        return Err("it has collectives".into());
    }
    if let Some(rank) = rows.iter().position(Vec::is_empty) {
        return Err(format!("rank {rank} has no task"));
    }
    let ranks = complete::check(rows).map_err(|(_, message)| message)?;
    let microbatches: HashSet<_> = actions.iter().map(|action| action.microbatch).collect();
    if let Some(gap) = (0..microbatches.len()).find(|number| !microbatches.contains(number)) {
        return Err(format!("there is no microbatch {gap}"));
    }
    if actions.iter().all(|action| action.pass == Pass::Forward) {
        return Err("it has no backward pass".into());
    }
    let flow = Flow::new(rows);
    for (task, &action) in graph.tasks().zip(actions) {
        let remote = |input: &Action| ranks.get(&input.stage) != ranks.get(&action.stage);
        let inputs = task.inputs().iter().map(|input| actions[input.index()]);
        let given: HashSet<_> = inputs.filter(remote).collect();
        if given != flow.inputs(action).filter(remote).collect() {
            return Err(format!(
                "{action} does not take just what its neighbouring stage sends"
            ));
        }
    }
    // Within a rank the graph may leave its edges out, and so allow an order that cannot train.
    for row in rows {
        let mut later: HashSet<_> = row.iter().collect();
        for action in row {
            later.remove(action);
            if let Some(input) = flow.inputs(*action).find(|input| later.contains(input)) {
                return Err(format!("{action} runs before {input}"));
            }
        }
    }
    Ok(())
}

/// The same computes with the same costs, memory and sizes, with blocking transfers.
fn over_nccl(graph: &Graph, rows: &[Vec<Action>]) -> Result<Plan, Error> {
    let tasks: HashMap<_, _> = graph
        .tasks()
        .map(|task| (Action::parse(task.name()), task))
        .collect();
    let flow = Flow::new(rows);
    let mut blocking = Graph::builder();
    blocking.transport(Transport::Nccl).latency(graph.latency());
    blocking.actors((0..rows.len()).map(actor));
    for (rank, row) in rows.iter().enumerate() {
        let known = |&action: &Action| Some((action, tasks.get(&Some(action))?));
        for (action, like) in row.iter().filter_map(known) {
            let inputs = flow.inputs(action).map(|input| input.to_string());
            let task = Task::new(action.to_string(), actor(rank)).inputs(inputs);
            blocking.task(
                task.cost(like.cost())
                    .memory(like.memory())
                    .size(like.size()),
            );
        }
    }
    if let Some(bandwidth) = graph.bandwidth() {
        blocking.bandwidth(bandwidth);
    }
    if let Some(limit) = graph.memory_limit() {
        blocking.memory_limit(limit);
    }
    let blocking = blocking.build().map_err(|error| Error(error.into()))?;
    opweave_schedule::plan(&blocking).map_err(|error| {
        let mut fault = Fault::new(error.message());
        fault.hint = error.hint().map(str::to_owned);
        Error(fault.with_source(error))
    })
}

fn with_transfers(schedule: &Schedule, actions: &[Action]) -> Vec<Vec<Cell>> {
    let row = |ops: &[Op]| {
        // A receive belongs to the stage that reads, every other operation to the one that computes.
        let own = |op: &Op| {
            let action = actions[op.task().index()];
            let forward = action.pass == Pass::Forward;
            let moved = if forward {
                action
            } else {
                action.with_pass(Pass::Backward)
            };
            match op {
                Op::Read { .. } if forward => moved.on_stage(action.stage + 1),
                Op::Read { .. } => moved.on_stage(action.stage - 1),
                Op::Write { .. } => moved,
                _ => action,
            }
        };
        let last: HashMap<_, _> = ops
            .iter()
            .enumerate()
            .map(|(i, op)| (own(op).stage, i))
            .collect();
        let (mut cells, mut opened) = (Vec::new(), HashSet::new());
        for (index, op) in ops.iter().enumerate() {
            let action = own(op);
            if opened.insert(action.stage) {
                cells.push(Cell::Sharding(action.stage, OPENING));
            }
            match op {
                Op::Read { .. } => cells.push(Cell::Receive(action)),
                Op::Write { .. } => cells.extend([Cell::Send(action), Cell::Sent(action)]),
                _ => cells.push(Cell::Compute(action)),
            }
            if last.get(&action.stage) == Some(&index) {
                cells.extend(CLOSING.map(|kind| Cell::Sharding(action.stage, kind)));
            }
        }
        cells
    };
    schedule
        .graph()
        .actors()
        .map(|actor| row(schedule.ops(actor)))
        .collect()
}
