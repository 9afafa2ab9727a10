//! From a schedule file to a graph, and to a schedule if the file places the transfers.

use std::collections::HashMap;

use opweave_graph::{ActorId, Graph, Transport};
use opweave_schedule::{Op, Schedule};
use opweave_text::{Fault, Source};

use super::cells::{self, Cell, Row};
use super::complete;
use crate::stages::Flow;
use crate::{Action, Error, Pass, Stage};

/// What a schedule file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Contents {
    /// The computes, in the file's order.
    pub graph: Graph,
    /// Every operation, unchecked, unless the file is compute-only.
    pub schedule: Option<Schedule>,
}

/// Whether the file is a schedule CSV rather than a graph or a plan: by its name's ending, or by
/// its first cell.
pub fn is_csv(source: &Source) -> bool {
    let name = source.name().to_ascii_lowercase();
    let start = source
        .text()
        .trim_start_matches(|c: char| c.is_whitespace() || ",;\"(".contains(c));
    name.ends_with(".csv")
        || name.ends_with(".tsv")
        || start.starts_with("sep=")
        || start.starts_with(|c: char| c.is_ascii_digit())
}

/// Reads either form of the file.
///
/// # Errors
///
/// A cell that is no action, or computes that do not make a whole pipeline. A wrong order and a
/// missing transfer are left for the planner and the checker to find.
pub fn read(source: &Source) -> Result<Contents, Error> {
    contents(source).map_err(|error| Error(error.into()))
}

fn contents(source: &Source) -> Result<Contents, opweave_text::Error> {
    let rows = cells::rows(source)?;
    let fault = |row: &Row, message: String| source.error(Fault::new(message)).on_line(row.line);
    let computes: Vec<Vec<Action>> = rows.iter().map(computes).collect();
    if computes.iter().all(Vec::is_empty) {
        return Err(source.error(Fault::new("the file lists nothing to compute")));
    }
    if let Some(rank) = older_form(&computes) {
        let fault = Fault::new("this is an older PyTorch's form: it has B and W, but no I")
            .with_hint(
                "its B is the input's gradient; change each B to I, but not SEND_B or RECV_B",
            );
        return Err(source.error(fault).on_line(rows[rank].line));
    }
    let ranks =
        complete::check(&computes).map_err(|(rank, message)| fault(&rows[rank], message))?;
    let graph = crate::copies::builder(&computes, 1, |_| Stage::default())
        .transport(Transport::Nccl)
        .build();
    let graph =
        graph.map_err(|error| source.error(Fault::new(error.message()).with_source(error)))?;
    if rows
        .iter()
        .zip(&computes)
        .all(|(row, computes)| row.cells.len() == computes.len())
    {
        return Ok(Contents {
            graph,
            schedule: None,
        });
    }

    let names = Names {
        graph: &graph,
        flow: Flow::new(&computes),
        ranks,
    };
    let mut schedule = Schedule::new(&graph);
    for (actor, row) in graph.actors().zip(&rows) {
        for &cell in row
            .cells
            .iter()
            .filter(|cell| !matches!(cell, Cell::Sent(_) | Cell::Sharding(..)))
        {
            let op = names.op(cell).ok_or_else(|| {
                fault(
                    row,
                    format!("{cell} has no stage or microbatch to match it"),
                )
            })?;
            schedule.push(actor, op);
        }
    }
    Ok(Contents {
        graph,
        schedule: Some(schedule),
    })
}

/// The first rank with a W, if the file has a B and no I.
fn older_form(rows: &[Vec<Action>]) -> Option<usize> {
    let rank_with = |pass| (rows.iter()).position(|row| row.iter().any(|one| one.pass == pass));
    rank_with(Pass::Weight)
        .filter(|_| rank_with(Pass::Backward).is_some() && rank_with(Pass::Input).is_none())
}

fn computes(row: &Row) -> Vec<Action> {
    let action = |cell: &Cell| match *cell {
        Cell::Compute(action) => Some(action),
        _ => None,
    };
    row.cells.iter().filter_map(action).collect()
}

struct Names<'a> {
    graph: &'a Graph,
    flow: Flow,
    ranks: HashMap<usize, usize>,
}

impl Names<'_> {
    fn op(&self, cell: Cell) -> Option<Op> {
        let task = |action: Action| self.graph.find_task(&action.to_string());
        let home = |stage: usize| self.ranks.get(&stage).copied().map(ActorId::from_index);
        match cell {
            Cell::Compute(action) => Some(Op::Compute {
                task: task(action)?,
            }),
            Cell::Send(sent) if sent.pass == Pass::Forward => Some(Op::Write {
                value: task(sent)?,
                to: home(sent.stage + 1)?,
            }),
            Cell::Send(sent) => {
                let value = task(self.flow.gradient(sent))?;
                Some(Op::Write {
                    value,
                    to: home(sent.stage.checked_sub(1)?)?,
                })
            }
            Cell::Receive(reader) => {
                let sent = self.flow.received(reader)?;
                Some(Op::Read {
                    value: task(sent)?,
                    from: home(sent.stage)?,
                })
            }
            Cell::Sent(_) | Cell::Sharding(..) => None,
        }
    }
}
