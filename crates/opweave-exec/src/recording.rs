//! When each operation really ran, on one clock for all ranks.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use opweave_graph::ActorId;
use opweave_schedule::{Plan, Span, Timing};

use crate::board::Question;
use crate::job::Job;

/// How many times rank 0 is asked for the time. The quickest answer counts.
const CLOCK_SAMPLES: usize = 8;
const CLOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Nanoseconds that never jump, counted from the epoch so that they agree within a host.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    start: Instant,
    at_start: i64,
}

impl Clock {
    pub(crate) fn new() -> Self {
        let since_epoch = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        Self {
            start: Instant::now(),
            at_start: since_epoch.as_nanos() as i64,
        }
    }

    /// Rank 0's clock, as well as this rank can tell.
    pub(crate) fn shared(job: &Job) -> Self {
        let own = job.board().clock;
        let sample = |_| {
            let before = own.now();
            let answer = job
                .meeting()
                .ask(&[0], &Question::Time.about(0), CLOCK_TIMEOUT)
                .pop()??;
            Some((
                before,
                i64::from_le_bytes(answer.try_into().ok()?),
                own.now(),
            ))
        };
        let best = (0..CLOCK_SAMPLES)
            .map_while(sample)
            .min_by_key(|(before, _, after)| after - before);
        match best {
            // Only a clock that is provably off is corrected, since the estimate has its own error.
            Some((before, theirs, after)) if !(before..=after).contains(&theirs) => Self {
                at_start: own
                    .at_start
                    .wrapping_add(theirs.wrapping_sub(before.midpoint(after))),
                ..own
            },
            _ => own,
        }
    }

    pub(crate) fn now(self) -> i64 {
        self.at_start
            .wrapping_add(self.start.elapsed().as_nanos() as i64)
    }
}

/// The times of one actor's latest execution.
pub(crate) struct Recorder {
    pub(crate) clock: Clock,
    /// For each operation: when it was reached, how long it waited, and when it ended.
    times: Vec<[i64; 3]>,
    /// When the step under way began, if it has had to pause.
    began: Option<i64>,
}

impl Recorder {
    pub(crate) fn new(clock: Clock) -> Self {
        Self {
            clock,
            times: Vec::new(),
            began: None,
        }
    }

    pub(crate) fn clear(&mut self) {
        self.times.clear();
    }

    pub(crate) fn begin_step(&mut self) {
        self.began.get_or_insert_with(|| self.clock.now());
    }

    /// Ends a step of operation `op`, if it belongs to one.
    pub(crate) fn end_step(&mut self, op: Option<usize>, waited: bool) {
        let (Some(began), Some(op)) = (self.began.take(), op) else {
            return;
        };
        self.times.resize(op + 1, [began, 0, began]);
        let [_, waiting, end] = &mut self.times[op];
        *end = self.clock.now();
        *waiting += if waited { *end - began } else { 0 };
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.times)
    }
}

/// Puts the [`Recorder::bytes`] of actors together, in microseconds from the first operation.
pub(crate) fn timing<'a>(
    plan: &Plan,
    actors: impl Iterator<Item = (usize, &'a [u8])> + Clone,
) -> Timing {
    let times = |bytes: &'a [u8]| {
        bytes
            .chunks_exact(size_of::<[i64; 3]>())
            .map(bytemuck::pod_read_unaligned::<[i64; 3]>)
    };
    let zero = actors
        .clone()
        .filter_map(|(_, bytes)| Some(times(bytes).next()?[0]))
        .min()
        .unwrap_or(0);
    let micros = |time: i64| time.wrapping_sub(zero) as f64 / 1e3;
    let mut timing = Timing::new(plan.graph());
    for (actor, bytes) in actors {
        let actor = ActorId::from_index(actor);
        for (&op, [reached, waiting, end]) in plan.ops(actor).iter().zip(times(bytes)) {
            timing.push(
                actor,
                Span::new(
                    op,
                    micros(reached),
                    micros(reached.wrapping_add(waiting)),
                    micros(end),
                ),
            );
        }
    }
    timing
}
