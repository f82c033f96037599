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

Hold = Callable[[BaseException], None]

_SIGNALS = sorted(signal.valid_signals())
_sigaction = ctypes.CDLL(None).sigaction
_Action = ctypes.c_char * 256  # more than a struct sigaction


def rescuing(run: Callable[[], None], callback: CodeType, hold: Hold) -> None:
    """Takes back what ctypes drops from `callback`, which must have no result to lose."""
    previous = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_traceback and dropped.exc_traceback.tb_frame.f_code is callback:
            hold(dropped.exc_value)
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


def shielding(run: Callable[[], None], hold: Hold) -> None:
    """Runs handlers as usual but holds their exceptions, for callbacks that must run whole."""
    handlers = {
        number: handler
        for number, handler in zip(_SIGNALS, map(signal.getsignal, _SIGNALS), strict=True)
        if callable(handler)
    }
    running = True

    def holding(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            if not running:
                raise
            hold(error)

    try:
        for number in handlers:
            _swap_python_handler(number, holding)
        run()
    finally:
        running = False
        for number, handler in handlers.items():
            # A handler may have installed its own successor.
            if signal.getsignal(number) is holding:
                _swap_python_handler(number, handler)
