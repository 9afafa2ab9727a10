//! Finds the other ranks of a job, and notices when one is lost.
