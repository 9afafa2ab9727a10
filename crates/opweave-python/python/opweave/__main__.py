"""The `opweave` command."""

import signal
import sys

from opweave import _native


def main() -> int:
    # The command deals with signals itself, and Python's handler would only note them for later.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["opweave", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
