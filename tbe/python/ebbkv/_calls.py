"""Carries errors, log lines and Ctrl-C across the boundary with C."""

# `signal` wraps this in enum conversions, which would cost more than all the rest of a call.
import _signal as signal  # type: ignore[import-not-found]
import logging
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import _abi
from ._abi import lib
from ._errors import BY_STATUS, Error

logger = logging.getLogger("ebbkv")


class _Held(threading.local):
    """What this thread's callbacks raised. An exception cannot pass through C."""

    interrupt: BaseException | None = None
    failure: BaseException | None = None


_held = _Held()


def hold(error: BaseException) -> None:
    """Keeps a callback's exception for the end of the call that is under way."""
    if isinstance(error, Exception):
        _held.failure = error
    else:
        _held.interrupt = error


def _holding_interrupt(function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
    # Python runs a signal's handler on entry to a callback, before any `try` of ours, and ctypes
    # would print the KeyboardInterrupt and drop it.
    handler = signal.getsignal(signal.SIGINT)
    if threading.get_ident() != threading.main_thread().ident or not callable(handler):
        return function(*arguments)

    def holding_handler(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            _held.interrupt = error

    signal.signal(signal.SIGINT, holding_handler)
    try:
        return function(*arguments)
    finally:
        # The handler may have installed its own successor.
        if signal.getsignal(signal.SIGINT) is holding_handler:
            signal.signal(signal.SIGINT, handler)


def call(
    function: Callable[..., int], *arguments: Any, on_success: Callable[[], object] | None = None
) -> None:
    """Calls a function that returns a status. `on_success` runs even if Ctrl-C came meanwhile."""
    status = _holding_interrupt(function, arguments)
    interrupt, failure = _held.interrupt, _held.failure
    _held.interrupt = _held.failure = None
    if status == 0 and on_success:
        on_success()
    if interrupt:
        raise interrupt
    if status != 0:
        message = lib.ebb_last_error().decode(errors="replace")
        raise BY_STATUS.get(status, Error)(message) from failure


def _is_interrupted(_context: int) -> bool:
    return _held.interrupt is not None


def _log(_context: int, level: int, message: bytes) -> None:
    try:
        severity = logging.WARNING if level >= _abi.LOG_WARNING else logging.INFO
        logger.log(severity, "%s", message.decode(errors="replace"))
    except BaseException as error:
        hold(error)


interrupted = _abi.InterruptedFn(_is_interrupted)
_log_callback = _abi.LogFn(_log)
lib.ebb_set_log(_log_callback, None)
