//! Named pipeline schedules as graphs, and PyTorch's schedule CSV.
