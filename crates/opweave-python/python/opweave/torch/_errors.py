"""What `Pipeline` raises, beside the errors of the core."""

from opweave._errors import Error, UsageError


class SplitError(Error, ValueError):
    """The model cannot be split where asked. The message says why."""


class CutError(SplitError, UsageError):
    """The batch's microbatches do not add up to the batch. The message says what to do."""


class MemoryLimitError(SplitError):
    """No split fits the ranks' memory. `ranks_needed` is the size of a job that would, if any."""

    ranks_needed: int | None = None


class VerifyError(Error):
    """The pipeline's loss or gradients differ from the unsplit model's."""


class CheckpointError(Error):
    """Weights could not be saved or loaded. What was saved before is as it was."""
