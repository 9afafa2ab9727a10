"""Takes SIGTERM and SIGUSR1 as a request to stop, from when a script first asks for one."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

# What handled each signal before.
_before: dict[int, Any] = {}
_received: list[int] = []
# The pipelines that have asked.
_listeners: set[int] = set()


def listen(listener: int) -> None:
    # Only the main thread may set a handler.
    if threading.current_thread() is threading.main_thread():
        _listeners.add(listener)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if number not in _before:
                _before[number] = signal.signal(number, _note)


def is_asked() -> bool:
    return bool(_received)


def leave(listener: int, has_seen: bool) -> None:
    """After the last, signals do what they did before. So does one that was never told of."""
    if listener in _listeners and threading.current_thread() is threading.main_thread():
        _listeners.remove(listener)
        if not _listeners:
            unseen = [] if has_seen else [one for one in _received if not callable(_before[one])]
            _restore()
            for number in unseen:
                signal.raise_signal(number)


def _note(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    if callable(before := _before.get(number)):
        before(number, frame)


def _restore() -> None:
    for number, before in _before.items():
        if signal.getsignal(number) is _note:
            signal.signal(number, signal.SIG_DFL if before is None else before)
    for state in (_before, _received, _listeners):
        state.clear()


# A data loader's or a pool's process is ended with SIGTERM.
os.register_at_fork(after_in_child=_restore)
