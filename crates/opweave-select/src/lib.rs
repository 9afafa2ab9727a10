//! Picks a job queue through chainable transforms.
