//! What a backend does by itself.

/// What goes on working once no opweave process is left. By default, nothing but the job itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each has a method of its name")]
pub struct Detached {
    pub keeper: bool,
    pub gang_stop: bool,
    pub timeout: bool,
    pub pending_timeout: bool,
    pub retries: bool,
    pub stall_timeout: bool,
    pub urgent: Vec<&'static str>,
}

impl Detached {
    /// The job runs on this machine, where a keeper process stays behind to do all of the below.
    #[must_use]
    pub fn keeper(mut self, keeper: bool) -> Self {
        self.keeper = keeper;
        self
    }

    /// The backend stops the other replicas when one fails.
    #[must_use]
    pub fn gang_stop(mut self, gang_stop: bool) -> Self {
        self.gang_stop = gang_stop;
        self
    }

    /// The backend enforces `timeout`.
    #[must_use]
    pub fn timeout(mut self, timeout: bool) -> Self {
        self.timeout = timeout;
        self
    }

    /// The backend removes a job that waits past `pending_timeout`. Failover always needs a client.
    #[must_use]
    pub fn pending_timeout(mut self, pending_timeout: bool) -> Self {
        self.pending_timeout = pending_timeout;
        self
    }

    /// The backend enforces `stall_timeout`.
    #[must_use]
    pub fn stall_timeout(mut self, stall_timeout: bool) -> Self {
        self.stall_timeout = stall_timeout;
        self
    }

    /// The backend makes an attempt's [restarts](crate::Attempt::restarts) itself, and tells of them
    /// in [`Run::attempt`](crate::Run::attempt). Any that it leaves unused are the supervisor's.
    #[must_use]
    pub fn retries(mut self, retries: bool) -> Self {
        self.retries = retries;
        self
    }

    /// One more duty that the cluster cannot do, such as "deleting its Secret". For any that is
    /// left, a keeper on this machine attaches to the detached job.
    #[must_use]
    pub fn urgent(mut self, duty: Option<&'static str>) -> Self {
        self.urgent.extend(duty);
        self
    }
}
