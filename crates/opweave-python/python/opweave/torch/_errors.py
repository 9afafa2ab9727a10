"""What `Pipeline` raises, beside the errors of the core."""

from opweave._errors import Error


class SplitError(Error, ValueError):
    """The model cannot be split where asked. The message says why."""


class VerifyError(Error):
    """The pipeline's loss or gradients differ from the unsplit model's."""
