//! What the facts about an attempt's replicas add up to. Pure, and the same for every backend.

use opweave_job::Reason;

use crate::{Failure, Outcome, Progress};

/// What a backend knows of an attempt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Facts {
    /// In rank order. One may stand for all where the service does not tell them apart, and one
    /// may be added for a part of the backend's own that has to succeed too.
    pub replicas: Vec<ReplicaState>,
    /// The replicas of its services, which are not among `replicas`.
    pub services: Vec<ReplicaState>,
    /// When the last of `replicas` ended. If they all succeeded, a service that fails later is ignored.
    pub gang_ended: Option<i64>,
    /// Whether some of the attempt is still there, whatever the replicas' states say.
    pub lingers: bool,
    /// How it ends, if it was stopped as a whole: by a person, a time limit or a preemption. What
    /// the replicas did then is fallout.
    pub stopped: Option<Outcome>,
    /// When the service begins to stop it without a word. A failure from then on is fallout.
    pub deadline: Option<Fault>,
    /// Why it ended short of success, for when no replica accounts for that.
    pub unexplained: Option<Failure>,
}

/// Where one replica stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplicaState {
    /// Waiting for resources, for this reason.
    Queued(String),
    /// Being set up, as the text says.
    Starting(String),
    /// It can never start. That is the cause only if no other replica has failed.
    Stuck(Failure),
    /// Its worker runs.
    Running,
    /// It ended well.
    Succeeded,
    /// It ended badly, which may be the cause or its fallout.
    Failed(Fault),
    /// It was cut short because of another, and so is neither a success nor the cause.
    Stopped,
}

/// A failure and its time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What went wrong.
    pub failure: Failure,
    /// In any unit that the attempt's other times have too. A service reports some failures late or
    /// without a time, such as a lost host: those have none, and count as the first.
    pub at: Option<i64>,
}

impl ReplicaState {
    /// A replica that ended at `at`, with `failure` unless it succeeded.
    pub fn ended(failure: Option<Failure>, at: Option<i64>) -> Self {
        failure.map_or(Self::Succeeded, |failure| {
            Self::Failed(Fault { failure, at })
        })
    }
}

impl Facts {
    /// Nothing but the replicas' states.
    pub fn new(replicas: impl IntoIterator<Item = ReplicaState>) -> Self {
        Self {
            replicas: replicas.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Where the attempt stands. It has ended only when nothing of it is left, and has succeeded
    /// only if every replica of the gang has. The cause of a failure is the first of the [suspects](Self::suspects).
    pub fn verdict(&self) -> Progress {
        let (mut queued, mut starting, mut stuck, mut runs) = (None, None, None, false);
        for replica in self.all() {
            match replica {
                ReplicaState::Queued(why) => queued = queued.or(Some(why)),
                ReplicaState::Starting(what) => starting = starting.or(Some(what)),
                ReplicaState::Stuck(failure) => stuck = stuck.or(Some(failure)),
                ReplicaState::Running => runs = true,
                ReplicaState::Succeeded | ReplicaState::Failed(_) | ReplicaState::Stopped => {}
            }
        }
        let cause = match &self.stopped {
            Some(Outcome::Failed(failure)) => Some(failure),
            Some(_) => None,
            None => self.suspects().first().copied().or(stuck),
        };
        let is_finishing =
            !self.services.is_empty() && self.stopped.is_none() && self.gang_has_succeeded();
        match (cause, queued, starting) {
            (_, None, None) if !runs && !self.lingers => Progress::Ended(self.outcome(cause)),
            (Some(cause), ..) => Progress::Failing(cause.clone()),
            _ if is_finishing => Progress::Finishing,
            (None, Some(why), _) => Progress::Queued(why.clone()),
            (None, None, Some(what)) => Progress::Starting(what.clone()),
            (None, None, None) => Progress::Running,
        }
    }

    /// The failures that came first, in rank order. There are several where the service's clock is
    /// too coarse to tell, and none once the attempt was stopped as a whole.
    pub fn suspects(&self) -> Vec<&Failure> {
        let end = self.gang_ended.filter(|_| self.gang_has_succeeded());
        let is_late = |fault: &Fault| end.is_some() && fault.at > end;
        let faults = self.all().filter_map(|replica| match replica {
            ReplicaState::Failed(fault) if self.stopped.is_none() && !is_late(fault) => Some(fault),
            _ => None,
        });
        let mut faults: Vec<_> = faults.collect();
        faults.extend(self.deadline.as_ref().filter(|_| !faults.is_empty()));
        // At one time, what was done to a worker comes before a worker's own exit: peers exit when
        // they lose one of their number, or never find it.
        let order = |Fault { failure, at }: &Fault| {
            (
                *at,
                failure.reason != Reason::NeverStarted,
                failure.reason == Reason::Exited,
            )
        };
        let first = faults.iter().map(|fault| order(fault)).min();
        faults.retain(|fault| Some(order(fault)) == first);
        faults.sort_by_key(|fault| fault.failure.rank);
        faults.into_iter().map(|fault| &fault.failure).collect()
    }

    /// Whether every one of `replicas` has.
    pub fn gang_has_succeeded(&self) -> bool {
        !self.replicas.is_empty()
            && self
                .replicas
                .iter()
                .all(|it| *it == ReplicaState::Succeeded)
    }

    fn all(&self) -> impl Iterator<Item = &ReplicaState> {
        self.replicas.iter().chain(&self.services)
    }

    fn outcome(&self, cause: Option<&Failure>) -> Outcome {
        let gone = || {
            Failure::new(
                Reason::Lost,
                "the job is gone, and nothing says how it ended",
            )
        };
        match (cause, &self.stopped) {
            (Some(cause), _) => Outcome::Failed(cause.clone()),
            (None, Some(outcome)) => outcome.clone(),
            (None, None) if self.gang_has_succeeded() => Outcome::Succeeded,
            (None, None) => Outcome::Failed(self.unexplained.clone().unwrap_or_else(gone)),
        }
    }
}
