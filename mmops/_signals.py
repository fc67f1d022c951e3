"""Holding back signals during work that an exception would leave half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run Python's signal handlers, Ctrl-C's among them, after the block. A repeated signal gets through."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run on no other.
        yield
        return
    handlers = {int(n): handler for n in signal.valid_signals() if callable(handler := signal.getsignal(n))}
    pending: dict[int, FrameType | None] = {}
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if holding and number not in pending:
            pending[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        holding = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:  # The block may have set its own.
                signal.signal(number, handler)
        for number, frame in pending.items():
            handlers[number](number, frame)
