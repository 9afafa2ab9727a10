//! Launching jobs, and their records.
