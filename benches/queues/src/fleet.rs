//! The simulated service. Queues are served in order of priority. Each is first in, first out,
//! and a first job that has no room holds up its own queue only.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use opweave_select::{Environment, JobQueue};

use crate::workload::{Job, Workload};

#[derive(Clone)]
pub(crate) struct Fleet<'a> {
    workload: &'a Workload,
    by_priority: Vec<usize>,
    now: u64,
    /// Outages that begin later than this do not happen.
    horizon: u64,
    free_hosts: Vec<u64>,
    /// (end, pool, hosts) of each running job.
    running: BinaryHeap<Reverse<(u64, usize, u64)>>,
    waiting: Vec<VecDeque<usize>>,
    waiting_vcpus: Vec<u64>,
}

impl<'a> Fleet<'a> {
    pub(crate) fn new(workload: &'a Workload) -> Self {
        let count = workload.queues.len();
        let mut by_priority: Vec<_> = (0..count).collect();
        by_priority.sort_by_key(|&queue| Reverse(workload.queues[queue].priority));
        Self {
            workload,
            by_priority,
            now: 0,
            horizon: u64::MAX,
            free_hosts: workload.pools.iter().map(|pool| pool.hosts).collect(),
            running: BinaryHeap::new(),
            waiting: vec![VecDeque::new(); count],
            waiting_vcpus: vec![0; count],
        }
    }

    /// The job waits in all of `queues` until it starts in one. `started` is told each job that starts,
    /// and when.
    pub(crate) fn submit(
        &mut self,
        job: usize,
        queues: &[usize],
        started: &mut impl FnMut(usize, u64),
    ) {
        for &queue in queues {
            self.waiting[queue].push_back(job);
            self.waiting_vcpus[queue] += self.vcpus(job, queue);
        }
        self.dispatch(started);
    }

    pub(crate) fn run_until(&mut self, time: u64, started: &mut impl FnMut(usize, u64)) {
        while self.step(time, started) {}
        self.now = time;
    }

    /// When `job` would start in `queue` if nothing else arrived and no new outage began, or `None`
    /// if that is after `limit`.
    pub(crate) fn foresee(&self, job: usize, queue: usize, limit: u64) -> Option<u64> {
        let mut future = self.clone();
        future.horizon = self.now;
        let start = std::cell::Cell::new(None);
        let mut started = |other, time| start.set(start.get().or((other == job).then_some(time)));
        future.submit(job, &[queue], &mut started);
        while start.get().is_none() && future.step(limit, &mut started) {}
        start.get()
    }

    /// What discovery would report now. A queue's name is its index.
    pub(crate) fn snapshot(&self) -> Vec<JobQueue> {
        let describe = |(index, queue): (usize, &crate::workload::Queue)| {
            let waiting = &self.waiting[index];
            let mut described = JobQueue::new(format!("{index:02}"))
                .with_priority(queue.priority)
                .with_waiting(waiting.len() as u64, self.waiting_vcpus[index]);
            // A first job that has room and yet waits is held up by an outage.
            let first = waiting.front().map(|&job| &self.workload.jobs[job]);
            if first.is_some_and(|job| queue.pools.iter().any(|&pool| self.has_room(pool, job))) {
                described = described.with_blocked("CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY");
            }
            for &index in &queue.pools {
                let pool = &self.workload.pools[index];
                let environment = Environment::new(index.to_string(), pool.hosts * pool.host.vcpus)
                    .with_used_vcpus((pool.hosts - self.free_hosts[index]) * pool.host.vcpus)
                    .with_instance_type(pool.host.clone());
                described = described.with_environment(environment);
            }
            described
        };
        let queues = self.workload.queues.iter();
        queues.enumerate().map(describe).collect()
    }

    /// Moves on to the next end of a job or an outage, unless that is after `limit`.
    fn step(&mut self, limit: u64, started: &mut impl FnMut(usize, u64)) -> bool {
        let outages = (0..self.free_hosts.len()).filter_map(|pool| self.outage_end(pool));
        let ends = self.running.peek().map(|job| job.0.0);
        let Some(next) = outages.chain(ends).min().filter(|&next| next <= limit) else {
            return false;
        };
        self.now = next;
        while let Some(&Reverse((_, pool, hosts))) = self.running.peek().filter(|j| j.0.0 <= next) {
            self.running.pop();
            self.free_hosts[pool] += hosts;
        }
        self.dispatch(started);
        true
    }

    fn dispatch(&mut self, started: &mut impl FnMut(usize, u64)) {
        let mut has_withdrawn = false;
        for place in 0..self.by_priority.len() {
            let queue = self.by_priority[place];
            while let Some(&index) = self.waiting[queue].front() {
                let job = &self.workload.jobs[index];
                let mut pools = self.workload.queues[queue].pools.iter().copied();
                let open = |&pool: &usize| self.has_room(pool, job) && !self.is_out(pool);
                let Some(pool) = pools.find(open) else { break };
                for other in 0..self.waiting.len() {
                    if let Ok(at) = self.waiting[other].binary_search(&index) {
                        self.waiting[other].remove(at);
                        self.waiting_vcpus[other] -= self.vcpus(index, other);
                        has_withdrawn |= other != queue;
                    }
                }
                self.free_hosts[pool] -= job.replicas;
                let end = self.now + job.seconds;
                self.running.push(Reverse((end, pool, job.replicas)));
                started(index, self.now);
            }
        }
        // A copy that is gone may have held up a queue that has had its turn.
        if has_withdrawn {
            self.dispatch(started);
        }
    }

    fn has_room(&self, pool: usize, job: &Job) -> bool {
        job.replicas <= self.free_hosts[pool] && job.gpus <= self.workload.pools[pool].host.gpus
    }

    /// The outage that is under way or comes next.
    fn outage(&self, pool: usize) -> Option<(u64, u64)> {
        let outages = &self.workload.pools[pool].outages;
        let next = outages.get(outages.partition_point(|&(_, to)| to <= self.now));
        next.copied().filter(|&(from, _)| from <= self.horizon)
    }

    fn outage_end(&self, pool: usize) -> Option<u64> {
        self.outage(pool).map(|(_, to)| to)
    }

    fn is_out(&self, pool: usize) -> bool {
        self.outage(pool).is_some_and(|(from, _)| from <= self.now)
    }

    /// A waiting job's size, on the first of the queue's pools that has its GPUs.
    fn vcpus(&self, job: usize, queue: usize) -> u64 {
        let job = &self.workload.jobs[job];
        let pools = self.workload.queues[queue].pools.iter();
        let mut hosts = pools.map(|&pool| &self.workload.pools[pool].host);
        let host = hosts.find(|host| job.gpus <= host.gpus);
        host.map_or(0, |host| job.replicas * host.vcpus)
    }
}

#[cfg(test)]
mod tests {
    use opweave_select::InstanceType;

    use super::*;
    use crate::workload::{Pool, Queue};

    #[test]
    fn jobs_wait_for_room_for_the_job_ahead_and_for_an_outage() {
        let job = |arrives, seconds, replicas| Job {
            arrives,
            seconds,
            replicas,
            gpus: 0,
        };
        let workload = Workload {
            pools: vec![Pool {
                hosts: 4,
                host: InstanceType::new("host", 2, 0),
                outages: vec![(200, 300)],
            }],
            queues: vec![Queue {
                priority: 0,
                pools: vec![0],
            }],
            jobs: vec![
                job(0, 100, 3),
                job(10, 50, 4),
                job(20, 5, 1),
                job(250, 5, 1),
            ],
        };
        let mut fleet = Fleet::new(&workload);
        let (mut starts, mut foreseen) = (Vec::new(), Vec::new());
        let mut started = |_, time| starts.push(time);
        for (index, job) in workload.jobs.iter().enumerate() {
            fleet.run_until(job.arrives, &mut started);
            foreseen.extend(fleet.foresee(index, 0, u64::MAX));
            fleet.submit(index, &[0], &mut started);
        }
        assert!(fleet.snapshot()[0].blocked.is_some());
        fleet.run_until(u64::MAX, &mut started);
        assert_eq!(starts, [0, 100, 150, 300]);
        assert_eq!(foreseen, starts);
    }
}
