//! Step 3: places each transfer at a moment when both its ends are between computes.
//!
//! The result is one global sequence of computes and transfers, of which each actor runs its
//! share. The earliest unfinished entry always has all its actors waiting at it, so no placement
//! can hang, however wrong the costs are.

mod links;
mod pass;

use opweave_graph::Graph;

use crate::lower::{Lowered, NONE, task_id};
use crate::order::Order;
use crate::{Op, Schedule};
use pass::Pass;

/// An entry of the global sequence. Host transfers need none: they go next to their computes.
#[derive(Clone, Copy)]
enum Entry {
    Compute(u32),
    Transfer(u32),
}

pub(crate) struct Placement {
    sequence: Vec<Entry>,
}

pub(crate) fn place(lowered: &Lowered, order: &Order) -> Placement {
    let mut pass = Pass::new(lowered, order);
    pass.run();
    Placement {
        sequence: pass.sequence,
    }
}

impl Placement {
    pub(crate) fn into_schedule(self, graph: &Graph, lowered: &Lowered) -> Schedule {
        let mut schedule = Schedule::new(graph);
        let mut unread = vec![true; lowered.transfers.items().len()];
        // Each end of a transfer, with the actor that runs it.
        let ends = |transfer| {
            let transfer = lowered.transfer(transfer);
            let value = task_id(transfer.value);
            let (from, to) = (
                graph.task(value).actor(),
                lowered.actors[transfer.to as usize],
            );
            (
                (from, Op::Write { value, to }),
                (to, Op::Read { value, from }),
            )
        };
        let on_host = |&transfer: &u32| lowered.transfer(transfer).link == NONE;
        let mut push = |(actor, op)| schedule.push(actor, op);
        for entry in self.sequence {
            match entry {
                Entry::Transfer(transfer) => {
                    let (write, read) = ends(transfer);
                    push(write);
                    push(read);
                }
                Entry::Compute(task) => {
                    for transfer in lowered.needs[task as usize].iter().copied().filter(on_host) {
                        if std::mem::take(&mut unread[transfer as usize]) {
                            push(ends(transfer).1);
                        }
                    }
                    push((
                        graph.task(task_id(task)).actor(),
                        Op::Compute {
                            task: task_id(task),
                        },
                    ));
                    let sends = lowered
                        .transfers
                        .range(task as usize)
                        .map(|transfer| transfer as u32);
                    sends
                        .filter(on_host)
                        .for_each(|transfer| push(ends(transfer).0));
                }
            }
        }
        schedule
    }
}
