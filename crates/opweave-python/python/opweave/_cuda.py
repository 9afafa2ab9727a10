"""The calls into torch that move CUDA tensors to and from the NCCL transport."""

import math
from types import SimpleNamespace

import torch


def stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def lend(tensor: torch.Tensor) -> tuple[torch.Tensor, int, int, int]:
    """A contiguous copy that nobody else can change, with its GPU, address and stream."""
    if not tensor.is_cuda:
        raise TypeError(f"a tensor on `{tensor.device}` cannot be sent")
    owned = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    owned.copy_(tensor.detach())
    return owned, owned.device.index, owned.data_ptr(), stream(owned.device.index)


def copy(device: int, address: int, dtype: str, shape: list[int]) -> torch.Tensor:
    """Copies the memory at `address` into a tensor of torch's own, on the current stream."""
    owned = torch.empty(shape, dtype=getattr(torch, dtype), device=torch.device("cuda", device))
    if math.prod(shape):
        # As bytes, since the interface has no name for types such as bfloat16.
        array = {"shape": (owned.nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        lent = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=owned.device)
        owned.view(-1).view(torch.uint8).copy_(lent)
    return owned
