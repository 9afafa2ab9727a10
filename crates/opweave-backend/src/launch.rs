//! What a launcher is told only when it launches.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::secrets::{self, Secrets};
use crate::{Attempt, Env, Error, Notice, Result, TOKEN_VAR};

/// An attempt together with its secrets, and a line to whoever is launching it.
#[derive(Clone)]
pub struct Launch {
    attempt: Attempt,
    secrets: Secrets,
    client: Arc<dyn Client>,
    cancelled: watch::Receiver<bool>,
    is_detached: bool,
    is_at_home: bool,
}

/// A line to the user, for what a [`Run`](crate::Run) has to say after the launch.
#[derive(Clone, Default)]
pub struct Notifier(pub(crate) Option<Arc<dyn Client>>);

/// Whoever launches an attempt. The supervisor implements this, and a backend uses [`Launch`].
#[async_trait]
pub trait Client: Send + Sync + 'static {
    /// Passes a message on to the user.
    fn notify(&self, notice: Notice);

    /// As [`Launch::has_ended`].
    async fn has_ended(&self, id: &str) -> bool;

    /// As [`Launch::input`].
    fn input(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Launch {
    /// The launch of `attempt`, which is no longer wanted once `cancelled` holds true.
    pub fn new(
        attempt: Attempt,
        secrets: Secrets,
        client: Arc<dyn Client>,
        cancelled: watch::Receiver<bool>,
    ) -> Self {
        Self {
            attempt,
            secrets,
            client,
            cancelled,
            is_detached: false,
            is_at_home: true,
        }
    }

    /// Sets [`Launch::is_detached`].
    #[must_use]
    pub fn detached(mut self, is_detached: bool) -> Self {
        self.is_detached = is_detached;
        self
    }

    /// Sets [`Launch::is_at_home`].
    #[must_use]
    pub fn at_home(mut self, is_at_home: bool) -> Self {
        self.is_at_home = is_at_home;
        self
    }

    /// Whether this process has the environment that the job was submitted in. One that has only
    /// attached to the job does not.
    pub fn is_at_home(&self) -> bool {
        self.is_at_home
    }

    /// Whether the client goes as soon as the launch returns. A backend refuses a job that it
    /// cannot see through alone.
    pub fn is_detached(&self) -> bool {
        self.is_detached
    }

    /// For the [`Run`](crate::Run) to keep. It hides no secrets.
    pub fn notifier(&self) -> Notifier {
        Notifier(Some(Arc::clone(&self.client)))
    }

    /// What to launch.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// The job token and the role's `secret_env`. Keep them out of command lines, files and errors.
    pub fn secret_env(&self, role_index: usize) -> Env {
        let names = self
            .attempt
            .job
            .roles
            .get(role_index)
            .into_iter()
            .flat_map(|role| &role.secret_env);
        let secrets = names.filter_map(|name| self.secrets.values.get_key_value(name));
        let mut env: Env = secrets
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        env.insert(TOKEN_VAR.to_owned(), self.token().to_owned());
        env
    }

    /// The value of `OPWEAVE_JOB_TOKEN`, new for each launch.
    pub fn token(&self) -> &str {
        &self.secrets.token
    }

    /// The standard input for a job's only worker, where that runs on this machine.
    pub fn input(&self) -> Option<BorrowedFd<'_>> {
        self.client.input()
    }

    /// Shows what the launch is busy with, such as `pulling trainer:1.4: 40%`.
    pub fn progress(&self, message: impl fmt::Display) {
        let message = self.secrets.hide(message);
        self.client.notify(Notice::Progress(message));
    }

    /// Tells the user something that does not stop the launch.
    pub fn warn(&self, message: impl fmt::Display) {
        self.client
            .notify(Notice::Warning(self.secrets.hide(message)));
    }

    /// Does `work`, with the secrets hidden in the [calls](crate::calls) that it logs and in its
    /// error. This is done for `launch`, so only a task that goes on after that needs it.
    pub async fn hiding_secrets<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = secrets::CURRENT.scope(self.secrets.clone(), work).await;
        outcome.map_err(|error| {
            let hint = error.hint().map(|hint| self.secrets.hide(hint));
            // Without its source, which cannot be searched for them.
            Error::new(error.kind(), self.secrets.hide(error.message())).with_hints(hint)
        })
    }

    /// Whether the job with this id, on any backend, is known to have ended. It looks as
    /// `opweave status` does, and so clears up after a job whose supervisor was killed.
    pub async fn has_ended(&self, id: String) -> bool {
        self.client.has_ended(&id).await
    }

    /// Returns once the launch is no longer wanted. Undo what was done, and return
    /// [`Error::cancelled`].
    pub async fn cancelled(&self) {
        if self
            .cancelled
            .clone()
            .wait_for(|cancelled| *cancelled)
            .await
            .is_err()
        {
            std::future::pending().await
        }
    }

    /// [`Error::cancelled`] if the launch is no longer wanted.
    pub fn check_cancelled(&self) -> Result<()> {
        if *self.cancelled.borrow() {
            Err(Error::cancelled())
        } else {
            Ok(())
        }
    }
}

impl Notifier {
    /// Tells the user something that is no error, such as that a part of a log is gone.
    pub fn warn(&self, message: impl fmt::Display) {
        if let Some(client) = &self.0 {
            client.notify(Notice::Warning(message.to_string()));
        }
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}

/// Leaves out the secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
