//! Whether rows of actions make a whole pipeline, whatever their order.

use std::collections::{HashMap, HashSet};

use crate::stages::Flow;
use crate::{Action, Pass};

/// A fault, and the row that shows it.
pub(super) type Fault = (usize, String);

/// Returns the rank of each stage.
pub(super) fn check(rows: &[Vec<Action>]) -> Result<HashMap<usize, usize>, Fault> {
    let actions = || {
        let rows = rows.iter().enumerate();
        rows.flat_map(|(rank, row)| row.iter().map(move |&action| (rank, action)))
    };
    let (mut ranks, mut listed) = (HashMap::new(), HashSet::new());
    for (rank, action) in actions() {
        let home = *ranks.entry(action.stage).or_insert(rank);
        if home != rank {
            let stage = action.stage;
            return Err((
                rank,
                format!("{action} is on rank {rank}, but stage {stage} is on rank {home}"),
            ));
        }
        if !listed.insert(action) {
            return Err((rank, format!("{action} is listed twice")));
        }
    }

    let flow = Flow::new(rows);
    let trains = listed.iter().any(|action| action.pass != Pass::Forward);
    for (rank, action) in actions() {
        let whole = action.with_pass(Pass::Backward);
        if action.pass == Pass::Input && listed.contains(&whole) {
            return Err((rank, format!("{action} repeats half of {whole}")));
        }
        let follows = match action.pass {
            Pass::Forward if trains => Some(flow.gradient(action)),
            Pass::Input => Some(action.with_pass(Pass::Weight)),
            _ => None,
        };
        let next = Some(action.on_stage(action.stage + 1))
            .filter(|next| next.pass == Pass::Forward && ranks.contains_key(&next.stage));
        let mut needed = flow.inputs(action).chain(follows).chain(next);
        if let Some(missing) = needed.find(|needed| !listed.contains(needed)) {
            let row = ranks.get(&missing.stage).copied().unwrap_or(rank);
            return Err((
                row,
                format!("{missing} is missing, though there is {action}"),
            ));
        }
    }
    Ok(ranks)
}
