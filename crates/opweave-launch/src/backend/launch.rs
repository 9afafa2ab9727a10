//! What a launcher is told only when it launches.

use std::fmt;

use tokio::sync::watch;

use super::{Attempt, Env, TOKEN_VAR};
use crate::secrets::Secrets;
use crate::{Error, Launchers, Notice, Result};

/// An attempt together with its secrets, and a line to whoever is launching it.
#[derive(Clone)]
pub struct Launch {
    pub(crate) attempt: Attempt,
    pub(crate) secrets: Secrets,
    pub(crate) launchers: Launchers,
    pub(crate) cancelled: watch::Receiver<bool>,
}

impl Launch {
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

    /// Shows what the launch is busy with, such as `pulling trainer:1.4: 40%`.
    pub fn progress(&self, message: impl fmt::Display) {
        let message = self.secrets.hide(message);
        self.launchers.notices.send(Notice::Progress(message));
    }

    /// Tells the user something that does not stop the launch.
    pub fn warn(&self, message: impl fmt::Display) {
        self.launchers.notices.warn(self.secrets.hide(message));
    }

    /// `text` with `***` in the place of each secret, for quoting a service that may echo a request.
    /// This is done for [`Launch::progress`], [`Launch::warn`] and the error of a launch.
    pub fn without_secrets(&self, text: impl fmt::Display) -> String {
        self.secrets.hide(text)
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

/// Leaves out the secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
