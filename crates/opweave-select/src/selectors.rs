//! The selectors, as free functions and as chained methods.

use wildmatch::WildMatch;

use crate::{Direction, JobQueue, Need, Order, Selection, fit};

/// Keeps the queues whose whole name matches `pattern`, in which `*` stands for any text and `?`
/// for one character. Case counts.
pub fn get_matching(mut queues: Vec<JobQueue>, pattern: &str) -> Vec<JobQueue> {
    let matches = name_matches(pattern);
    queues.retain(|queue| matches(&queue.name));
    queues
}

/// Keeps the queues that could run the job if they were idle, and in them only the environments
/// and instance types that could.
///
/// - The queue and the environment are enabled, and `multi_node` if there are several replicas.
/// - The job's time is within the queue's `max_seconds`.
/// - An instance type holds one replica, and that many instances are within `max_vcpus`.
/// - In a `shared` environment, the replicas need only pack onto the hosts.
/// - An environment whose instance types are unknown is kept, with none listed.
pub fn filter_resource(mut queues: Vec<JobQueue>, need: &Need) -> Vec<JobQueue> {
    queues.retain_mut(|queue| fit::narrow(queue, need));
    queues
}

/// Sorts the queues. Ties keep their order.
pub fn order_by(mut queues: Vec<JobQueue>, order: Order, direction: Direction) -> Vec<JobQueue> {
    order.sort(&mut queues, direction);
    queues
}

/// The test that [`get_matching`] puts names to, for a backend that wants to skip the other
/// queues before it describes them.
pub fn name_matches(pattern: &str) -> impl Fn(&str) -> bool + Send + Sync + use<> {
    let pattern = WildMatch::new(pattern);
    move |name| pattern.matches(name)
}

/// Whether `text` has a wildcard, and so may match more than one name.
pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?'])
}

/// The selectors as methods, on a `Vec<JobQueue>` and on a [`Selection`], which also keeps an
/// account of what each one dropped.
pub trait Select: Sized + sealed::Sealed {
    /// See [`get_matching`].
    #[must_use]
    fn get_matching(self, pattern: &str) -> Self;

    /// See [`filter_resource`].
    #[must_use]
    fn filter_resource(self, need: &Need) -> Self;

    /// See [`order_by`].
    #[must_use]
    fn order_by(self, order: Order, direction: Direction) -> Self;

    /// Keeps the queues that pass `test`. The account gives `reason` for the others.
    #[must_use]
    fn keep_if(self, reason: &str, test: impl FnMut(&JobQueue) -> bool) -> Self;

    /// Applies a selector of your own, which the account calls `stage`.
    #[must_use]
    fn then(self, stage: &str, selector: impl FnOnce(Vec<JobQueue>) -> Vec<JobQueue>) -> Self;

    /// Keeps an account from here on.
    #[must_use]
    fn explain(self) -> Selection;
}

impl Select for Vec<JobQueue> {
    fn get_matching(self, pattern: &str) -> Self {
        get_matching(self, pattern)
    }

    fn filter_resource(self, need: &Need) -> Self {
        filter_resource(self, need)
    }

    fn order_by(self, order: Order, direction: Direction) -> Self {
        order_by(self, order, direction)
    }

    fn keep_if(mut self, _reason: &str, test: impl FnMut(&JobQueue) -> bool) -> Self {
        self.retain(test);
        self
    }

    fn then(self, _stage: &str, selector: impl FnOnce(Self) -> Self) -> Self {
        selector(self)
    }

    fn explain(self) -> Selection {
        Selection::new(self)
    }
}

/// Nobody else implements [`Select`], so it can gain methods.
mod sealed {
    pub trait Sealed {}
    impl Sealed for Vec<crate::JobQueue> {}
    impl Sealed for crate::Selection {}
}
