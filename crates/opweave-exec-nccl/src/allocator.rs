//! Memory for received tensors that comes from another library.

use opweave_tensor::{BoxError, Layout, Tensor};

use crate::gpu::Gpu;

/// A library that caches GPU memory, as PyTorch does. It may hold all that is free, so
/// [`Nccl::allocator`](crate::Nccl::allocator) takes the memory for received tensors from it.
pub trait Allocator: Send + Sync {
    /// New memory for the transport to fill, made a tensor by [`Gpu::adopt`]. With `None`, the
    /// transport uses its own pool.
    fn take(&self, gpu: Gpu, layout: &Layout) -> Result<Option<Tensor>, BoxError>;

    /// Gives the driver what is cached. This is called before NCCL may need memory of its own.
    fn trim(&self, gpu: Gpu) -> Result<(), BoxError>;
}
