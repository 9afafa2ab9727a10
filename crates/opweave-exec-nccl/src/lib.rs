//! Carries GPU tensors over NCCL.
