//! Any answers in any order, with the supervisor killed at any point.

use opweave_backend::{Placement, Restarts};
use opweave_job::{JobSpec, Role};
use opweave_select::JobQueue;
use opweave_store::Store;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::TestCaseResult;

use super::*;

const GRACE: Duration = Duration::from_secs(10);

/// What happens around one call.
#[derive(Clone, Debug)]
struct Turn {
    answer: u8,
    takes: u64,
    cancel: Option<u64>,
    crash: bool,
}

fn turn() -> impl Strategy<Value = Turn> {
    let cancel = prop::option::weighted(0.02, 0..20u64);
    (0..12u8, 0..8u64, cancel, prop::bool::weighted(0.03)).prop_map(
        |(answer, takes, cancel, crash)| Turn {
            answer,
            takes,
            cancel,
            crash,
        },
    )
}

/// The disk and the backend, which check each action.
struct World {
    job: JobSpec,
    now: Now,
    saved: Record,
    /// Whether the backend has a launch whose end it has not confirmed.
    is_live: bool,
    /// When a supervisor last had no reason to stop it, as far as its record tells.
    calm: Instant,
    /// What the record first gave as the reason for stopping it.
    cause: Option<Status>,
}

impl World {
    fn attempt(&self, record: &Record, number: u32) -> Box<Prepared> {
        let (id, queue) = (record.status.id.clone(), JobQueue::new("gpu"));
        let first = Attempt::first(id, self.job.clone(), Some(queue), Placement::default());
        let attempt = first.recorded(&Store::new("/state"), record, "/".into());
        Box::new(Prepared {
            attempt: attempt.numbered(number, Restarts::default()),
            native: Detached::default(),
            is_last: false,
        })
    }

    fn save(&mut self, record: &Record) -> TestCaseResult {
        prop_assert!(
            !self.saved.status.state.is_final(),
            "an outcome is written once"
        );
        prop_assert!(record.status.attempt <= Restarts::of(&self.job).total() + 1);
        let ends = record.attempts.iter().map(|it| it.status.reason);
        let crashes = ends.filter(|it| matches!(it, Some(Reason::Exited | Reason::Stalled)));
        prop_assert!(crashes.count() as u32 <= self.job.retries.unwrap());
        prop_assert!(
            !(record.status.state.is_final() && self.is_live),
            "no end was confirmed"
        );
        match (&record.stopping, &self.cause) {
            (Some(stopping), None) => self.cause = Some(stopping.cause.clone()),
            (Some(stopping), Some(first)) => prop_assert_eq!(&stopping.cause, first),
            (None, _) => (self.cause, self.calm) = (None, self.now.instant),
        }
        self.saved = record.clone();
        Ok(())
    }

    fn call(
        &mut self,
        action: Action,
        record: &Record,
        answer: u8,
    ) -> Result<Option<Event>, TestCaseError> {
        let works = if answer == 0 {
            Err(Error::unavailable("throttled"))
        } else {
            Ok(())
        };
        Ok(Some(match action {
            Action::Warn(_) | Action::Refuse(_) | Action::Abandon(_) => return Ok(None),
            Action::Save { .. } => return self.save(record).map(|()| None),
            Action::Poll(_) => self.poll(answer),
            Action::Signal(grace) => {
                let allowed = self.now.cancel.unwrap_or(GRACE).min(GRACE);
                let waited = self.now.instant - self.calm;
                prop_assert!(waited + grace >= allowed, "the grace period was cut short");
                Event::Signalled {
                    grace,
                    outcome: works,
                }
            }
            Action::Clear { remove } => {
                prop_assert!(!self.is_live);
                Event::Cleared(works.map(|()| remove))
            }
            Action::Seek(_) => unreachable!("the job was launched here"),
            Action::Place(number) => Event::Placed(works.map(|()| self.attempt(record, number))),
            Action::Launch(attempt) => {
                prop_assert!(!self.is_live, "two copies of the job would run");
                prop_assert!(self.now.cancel.is_none(), "a cancelled job was launched");
                let names = self.saved.launches.iter().map(|launched| &launched.name);
                prop_assert_eq!(names.filter(|name| *name == attempt.name()).count(), 1);
                self.is_live = works.is_ok();
                Event::Launched(works.map(|()| (Locator::default(), None)))
            }
        }))
    }

    fn poll(&mut self, answer: u8) -> Event {
        let failure = |reason| Failure::new(reason, "it failed");
        let progress = match answer {
            0 | 1 => return Event::PollFailed(Some(Error::unavailable("throttled"))),
            2 => return Event::PollFailed(None),
            3 | 4 => Progress::Queued("busy".into()),
            5..=7 => Progress::Running,
            8 => Progress::Failing(failure(Reason::Exited)),
            9 | 10 => Progress::Ended(Outcome::Failed(failure(Reason::Preempted))),
            _ => Progress::Ended(Outcome::Succeeded),
        };
        self.is_live &= !matches!(progress, Progress::Ended(_));
        Event::Polled {
            seen: Seen {
                progress,
                attempt: None,
                restarted: Vec::new(),
                times: (None, None),
                activity: Some(Ok(Activity::default())),
            },
            asked: Some(self.now.instant),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn no_course_of_events_breaks_a_promise(retries in 0..3u32, requeue in 0..3u32, limit in 1..40u64, turns in vec(turn(), 1..60)) {
        let limit = Duration::from_secs(limit);
        let job = JobSpec::new(Role::new(["train"])).queue("gpu*").grace(GRACE);
        let job = job.retries(retries).requeue(requeue).timeout(limit).pending_timeout(limit).stall_timeout(limit / 2);
        let status = Status::new("cluster://train-7f3k2".parse().unwrap(), "train", State::Queued);
        let saved = Record::new(status, Some(job.clone()));
        let now = Now { instant: Instant::now(), time: SystemTime::now(), cancel: None };
        let mut supervision = Supervision::new(saved.clone(), Detached::default(), now);
        let mut world = World { job, now, saved, is_live: false, calm: now.instant, cause: None };
        let mut event = Event::Placed(Ok(world.attempt(&supervision.record, 1)));

        for Turn { answer, takes, cancel, crash } in turns {
            let mut next = None;
            for action in supervision.step(event, world.now) {
                prop_assert!(next.is_none(), "a call is the last action");
                next = world.call(action, &supervision.record, answer)?;
            }
            let Some(next) = next else {
                let never_launched = world.saved.launches.iter().all(|it| it.locator.is_none());
                prop_assert!(world.saved.status.state.is_final() || never_launched);
                break;
            };
            event = next;
            world.now.instant += Duration::from_secs(takes);
            world.now.time += Duration::from_secs(takes);
            world.now.cancel = world.now.cancel.into_iter().chain(cancel.map(Duration::from_secs)).min();
            if crash {
                supervision = Supervision::new(world.saved.clone(), Detached::default(), world.now);
                event = Event::Attached(world.is_live.then(Locator::default));
            }
        }
    }
}
