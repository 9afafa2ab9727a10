//! Launching jobs, with the default launchers wired in.
