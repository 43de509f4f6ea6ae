"""Keeps Python's signal handlers from seeing work that is half done.

A handler may raise `KeyboardInterrupt`, or save the state, as on pre-emption.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

# A handler, with its arguments.
Handling = Callable[[], object]

_SIGNALS: list[int] = sorted(signal.valid_signals())


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Runs the handlers of signals that arrive in the block once it has ended.

    Blocking the signals would not do, since another thread would take them and Python would still
    be told.
    """
    arrived: list[Handling] = []
    try:
        with intercepted_signals(arrived.append):
            yield
    finally:
        # The stack calls every handler, even if one of them raises.
        with ExitStack() as due:
            for handle in reversed(arrived):
                due.callback(handle)


@contextmanager
def intercepted_signals(intercept: Callable[[Handling], object]) -> Iterator[None]:
    """Leaves it to `intercept` to run the handler of each signal that arrives in the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {it: handler for it in _SIGNALS if callable(handler := signal.getsignal(it))}
    is_over = False

    def receive(number: int, frame: FrameType | None) -> None:
        handle = partial(handlers[number], number, frame)
        # A handler that raises while the others are being put back leaves this in their place.
        if is_over:
            handle()
        else:
            intercept(handle)

    try:
        for number in handlers:
            signal.signal(number, receive)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            if signal.getsignal(number) is receive:
                signal.signal(number, handler)
