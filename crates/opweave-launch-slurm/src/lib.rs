//! Runs opweave jobs on Slurm.
