"""Keeps Python's signal handlers out of work that must happen whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SIGNALS: list[int] = sorted(signal.valid_signals())


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Runs the handlers of signals that arrive in the block once it has ended.

    A handler may raise `KeyboardInterrupt`, or save the state, as on pre-emption. Blocking the
    signals would not do, since another thread would take them and Python would still be told.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {it: handler for it in _SIGNALS if callable(handler := signal.getsignal(it))}
    arrived: dict[int, FrameType | None] = {}
    is_over = False

    def defer(number: int, frame: FrameType | None) -> None:
        # A handler that raises while the others are being put back leaves this in their place.
        if is_over:
            handlers[number](number, frame)
        else:
            arrived[number] = frame

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        is_over = True
        # The stack calls every handler, even if one of them raises.
        with ExitStack() as due:
            for number, frame in reversed(arrived.items()):
                due.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if signal.getsignal(number) is defer:
                    signal.signal(number, handler)
