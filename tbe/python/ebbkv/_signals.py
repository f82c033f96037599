"""Keeps a signal handler's exception from being lost inside a call.

Python runs a handler on entry to a callback, before any `try` of ours, and ctypes would report the
exception as unraisable and drop it.
"""

# `signal` wraps this in enum conversions, which would cost more than all the rest of a call.
import _signal as signal  # type: ignore[import-not-found]
import ctypes
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

Defer = Callable[[BaseException], None]

_SIGNALS = sorted(signal.valid_signals())
_sigaction = ctypes.CDLL(None).sigaction
_Action = ctypes.c_char * 256  # more than a struct sigaction


def rescuing(run: Callable[[], None], callback: CodeType, defer: Defer) -> None:
    """Calls `run`, and defers exceptions that ctypes drops from `callback`, which returns void."""
    previous = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_traceback and dropped.exc_traceback.tb_frame.f_code is callback:
            defer(dropped.exc_value)
        else:
            previous(dropped)

    sys.unraisablehook = hook
    try:
        run()
    finally:
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous


def _swap_python_handler(number: int, handler: object) -> None:
    """signal.signal() would also replace a handler or flags that native code has set."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def shielding(run: Callable[[], None], defer: Defer) -> None:
    """Calls `run`, and defers signal handlers' exceptions, so that callbacks run to their end."""
    handlers = {
        number: handler
        for number, handler in zip(_SIGNALS, map(signal.getsignal, _SIGNALS), strict=True)
        if callable(handler)
    }
    running = True

    def deferring(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            if not running:
                raise
            defer(error)

    try:
        for number in handlers:
            _swap_python_handler(number, deferring)
        run()
    finally:
        running = False
        for number, handler in handlers.items():
            # A handler may have installed another handler, which then stays.
            if signal.getsignal(number) is deferring:
                _swap_python_handler(number, handler)
