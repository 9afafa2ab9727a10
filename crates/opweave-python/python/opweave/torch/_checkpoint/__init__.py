"""Checkpoints that each rank writes its part of, and that load in any shape."""

from opweave.torch._checkpoint.loading import load
from opweave.torch._checkpoint.saving import save

__all__ = ["load", "save"]
