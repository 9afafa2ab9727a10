"""Pipeline-parallel training of an unchanged PyTorch module."""

from opweave.torch._errors import SplitError, VerifyError
from opweave.torch._pipeline import Pipeline
from opweave.torch._verify import Verified

__all__ = ["Pipeline", "SplitError", "Verified", "VerifyError"]
