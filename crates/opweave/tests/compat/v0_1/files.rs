//! Selecting queues, and reading job, queue and graph files.
