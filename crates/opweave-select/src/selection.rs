//! A chain of selectors that remembers what it dropped, and why.

use std::collections::HashMap;
use std::fmt;

use crate::{Direction, JobQueue, Need, Order, Select, fit, misfit, name_matches};

const GET_MATCHING: &str = "get_matching";

/// The whole chain, as `opweave run` and `opweave queues` apply it: the queues that match and fit,
/// best first, with ties in order of name, region and backend.
pub fn choose(mut queues: Vec<JobQueue>, pattern: &str, need: &Need, order: Order) -> Selection {
    queues.sort_by(|a, b| a.identity().cmp(&b.identity()));
    let direction = order.best_first();
    let matching = queues.explain().get_matching(pattern);
    matching.filter_resource(need).order_by(order, direction)
}

/// The queues that are left, and an account of the others. [`Select::explain`] starts one.
#[derive(Clone, Debug)]
pub struct Selection {
    kept: Vec<JobQueue>,
    dropped: Vec<Dropped>,
    warnings: Vec<String>,
    /// The pattern that no queue matched.
    unmatched: Option<String>,
}

/// A queue that a selector left out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dropped {
    /// The queue, as it reached that selector.
    pub queue: JobQueue,
    /// `get_matching`, `filter_resource`, `keep_if`, or the name given to [`Select::then`].
    pub stage: String,
    /// Why, as a clause.
    pub reason: String,
}

impl Dropped {
    /// Whether it was only that the name did not match.
    pub fn by_name(&self) -> bool {
        self.stage == GET_MATCHING
    }
}

impl Selection {
    pub(crate) fn new(queues: Vec<JobQueue>) -> Self {
        Self {
            kept: queues,
            dropped: Vec::new(),
            warnings: Vec::new(),
            unmatched: None,
        }
    }

    /// The queues that are left, in their present order.
    pub fn kept(&self) -> &[JobQueue] {
        &self.kept
    }

    /// The others, in the order in which they were dropped.
    pub fn dropped(&self) -> &[Dropped] {
        &self.dropped
    }

    /// What the user should know about queues that were kept, such as unknown instance types.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The queues that are left, of which there is at least one.
    pub fn into_result(self) -> Result<Vec<JobQueue>, NoQueue> {
        if !self.kept.is_empty() {
            return Ok(self.kept);
        }
        Err(NoQueue::new(self.dropped, self.unmatched))
    }

    /// Drops the first queue, for a reason that no selector could know.
    pub fn pass_over(&mut self, stage: &str, reason: &str) {
        let mut reason = Some(reason.to_owned());
        self.sift(stage, |_| reason.take());
    }

    /// Drops each queue for which `objection` gives a reason.
    fn sift(&mut self, stage: &str, mut objection: impl FnMut(&mut JobQueue) -> Option<String>) {
        for mut queue in std::mem::take(&mut self.kept) {
            match objection(&mut queue) {
                None => self.kept.push(queue),
                Some(reason) => self.dropped.push(Dropped {
                    queue,
                    stage: stage.to_owned(),
                    reason,
                }),
            }
        }
    }
}

impl Select for Selection {
    fn get_matching(mut self, pattern: &str) -> Self {
        let matches = name_matches(pattern);
        let reason = format!("the name does not match `{pattern}`");
        self.sift(GET_MATCHING, |q| {
            (!matches(&q.name)).then(|| reason.clone())
        });
        if self.kept.is_empty() && self.dropped.iter().all(Dropped::by_name) {
            self.unmatched.get_or_insert_with(|| pattern.to_owned());
        }
        self
    }

    fn filter_resource(mut self, need: &Need) -> Self {
        self.sift("filter_resource", |queue| {
            (!fit::narrow(queue, need)).then(|| misfit::of_queue(queue, need))
        });
        self.warnings.clear();
        for queue in &self.kept {
            let environments = queue.environments.iter();
            let doubts = environments.filter_map(|e| misfit::doubt(queue, e));
            self.warnings.extend(doubts);
        }
        self
    }

    fn order_by(mut self, order: Order, direction: Direction) -> Self {
        order.sort(&mut self.kept, direction);
        self
    }

    fn keep_if(mut self, reason: &str, mut test: impl FnMut(&JobQueue) -> bool) -> Self {
        self.sift("keep_if", |queue| (!test(queue)).then(|| reason.to_owned()));
        self
    }

    fn then(mut self, stage: &str, selector: impl FnOnce(Vec<JobQueue>) -> Vec<JobQueue>) -> Self {
        let after = selector(self.kept.clone());
        // The selector may have changed the queues, so they are told apart by where they are.
        let identity = |it: &JobQueue| (it.name.clone(), it.region.clone(), it.backend.clone());
        let mut left = HashMap::<_, usize>::new();
        for queue in &after {
            *left.entry(identity(queue)).or_default() += 1;
        }
        self.sift(stage, |queue| match left.get_mut(&identity(queue)) {
            Some(count @ 1..) => {
                *count -= 1;
                None
            }
            _ => Some(format!("`{stage}` left it out")),
        });
        self.kept = after;
        self
    }

    fn explain(self) -> Selection {
        self
    }
}

/// No queue is left. The message has a line for each queue that matched, with its reason.
#[derive(Clone, Debug)]
pub struct NoQueue {
    dropped: Vec<Dropped>,
    message: String,
    hint: Option<String>,
}

impl NoQueue {
    fn new(dropped: Vec<Dropped>, unmatched: Option<String>) -> Self {
        let (message, hint) = match unmatched {
            Some(pattern) => (format!("no queue matches `{pattern}`"), names(&dropped)),
            None => (reasons(&dropped), None),
        };
        Self {
            dropped,
            message,
            hint,
        }
    }

    /// Every queue, with the reason why it was dropped.
    pub fn dropped(&self) -> &[Dropped] {
        &self.dropped
    }

    /// What it prints, less the hint.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }
}

/// Enough names to show how queues are spelt here.
fn names(dropped: &[Dropped]) -> Option<String> {
    const SHOWN: usize = 10;
    let names = dropped.iter().take(SHOWN).map(|one| &*one.queue.name);
    let names = names.collect::<Vec<_>>().join(", ").replace('\n', " ");
    match dropped.len() {
        0 => None,
        1..=SHOWN => Some(format!("the queues are {names}")),
        all => Some(format!("the queues are {names} and {} more", all - SHOWN)),
    }
}

fn reasons(dropped: &[Dropped]) -> String {
    let matched = || dropped.iter().filter(|dropped| !dropped.by_name());
    let Some(first) = matched().next() else {
        return "there are no queues".to_owned();
    };
    let one_region = matched().all(|other| other.queue.region == first.queue.region);
    let mut text = "no queue can run this job".to_owned();
    for Dropped { queue, reason, .. } in matched() {
        let region = queue.region.as_ref().filter(|_| !one_region);
        let region = region.map(|it| format!(" in {it}")).unwrap_or_default();
        let backend = queue.backend.as_ref().map(|it| format!(" on {it}"));
        let line = format!(
            "{}{}{region}: {reason}",
            queue.name,
            backend.unwrap_or_default()
        );
        text.extend(["\n  ", &line.replace('\n', " ")]);
    }
    text
}

impl fmt::Display for NoQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        (self.hint.iter()).try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for NoQueue {}
