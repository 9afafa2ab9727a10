"""Which tensors Python code can still reach.

A stage passes on exactly the tensors that something refers to when it ends, be it an argument, a
local variable, an attribute or a list. Weak references cannot tell, because autograd keeps the
Python objects of its saved tensors alive. Reference counts can, once autograd's share is known.
"""

import sys

import torch


def holders(tensors: list[torch.Tensor], number: int) -> int:
    """How many Python references there are to `tensors[number]`, apart from the list's own."""
    references = _references(tensors, number) - _ALONE
    return references - _AUTOGRAD if tensors[number]._use_count() > 1 else references


def _references(tensors: list[torch.Tensor], number: int) -> int:
    return sys.getrefcount(tensors[number])


def _measure() -> tuple[int, int]:
    with torch.inference_mode(False), torch.enable_grad():
        tensors = [torch.ones(1, device="cpu", requires_grad=True)]
        alone = _references(tensors, 0)
        saver = tensors[0].sin()
        saved = _references(tensors, 0)
        del saver
    return alone, saved - alone


_ALONE, _AUTOGRAD = _measure()
