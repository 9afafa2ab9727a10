//! Carries tensors between hosts over TCP.
