//! What a job is: its specification, id and status, and the job file.
