//! Runs opweave jobs on Kubernetes.
