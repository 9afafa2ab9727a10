//! Runs opweave jobs on AWS Batch.
