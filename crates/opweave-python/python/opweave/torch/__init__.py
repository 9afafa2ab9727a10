"""Pipeline-parallel training of an unchanged PyTorch module."""

from opweave.torch._batch import Batch
from opweave.torch._errors import (
    CheckpointError,
    CutError,
    MemoryLimitError,
    SplitError,
    VerifyError,
)
from opweave.torch._example import measure
from opweave.torch._measurement import Measurement, Report
from opweave.torch._pipeline import Pipeline
from opweave.torch._verify import Verified

__all__ = [
    "Batch",
    "CheckpointError",
    "CutError",
    "Measurement",
    "MemoryLimitError",
    "Pipeline",
    "Report",
    "SplitError",
    "Verified",
    "VerifyError",
    "measure",
]
