//! The ledger of a host's GPUs.
