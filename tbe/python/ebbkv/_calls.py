"""Carries errors, log lines and signal handlers' exceptions across the boundary with C."""

import ctypes
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any

from . import _abi, _signals
from ._abi import lib
from ._errors import BY_STATUS, Error

logger = logging.getLogger("ebbkv")


class _Deferred(threading.local):
    """What this thread's callbacks raised. An exception cannot pass through C."""

    interrupt: BaseException | None = None  # raised when the call returns
    failure: BaseException | None = None  # the cause of the call's own error


_deferred = _Deferred()


def _defer_interrupt(error: BaseException) -> None:
    _deferred.interrupt = error


def defer(error: BaseException) -> None:
    """Keeps a communicator's exception for the end of the call that is under way."""
    if isinstance(error, Exception):
        _deferred.failure = error
    else:
        _deferred.interrupt = error


def call(
    function: Callable[..., int],
    *arguments: Any,
    on_success: Callable[[], object] | None = None,
    has_comm: bool = False,
) -> None:
    """Calls a function that returns a status. `on_success` runs even if a signal came meanwhile."""
    statuses: list[int] = []

    def run() -> None:
        # A pending handler would raise between a plain call and the assignment of its result.
        statuses.extend(itertools.starmap(function, (arguments,)))

    try:
        if threading.get_ident() != threading.main_thread().ident:
            run()
        elif has_comm:
            _signals.shielding(run, _defer_interrupt)
        else:
            _signals.rescuing(run, _log.__code__, _defer_interrupt)
    finally:
        interrupt, failure = _deferred.interrupt, _deferred.failure
        _deferred.interrupt = _deferred.failure = None
        if on_success and statuses == [0]:
            on_success()
    if interrupt:
        raise interrupt
    if statuses[0] != 0:
        message = lib.ebb_last_error().decode(errors="replace")
        raise BY_STATUS.get(statuses[0], Error)(message) from failure


def returned_text(caller: Callable[..., object], *arguments: Any) -> bytes:
    """Has `caller` make a call whose last argument receives text."""
    result = ctypes.c_char_p()
    try:
        caller(*arguments, result)
        return result.value or b""
    finally:
        lib.ebb_free(result)


def _is_interrupted(_context: int) -> bool:
    return _deferred.interrupt is not None


def _log(_context: int, level: int, message: bytes) -> None:
    try:
        severity = logging.WARNING if level >= _abi.LOG_WARNING else logging.INFO
        logger.log(severity, "%s", message.decode(errors="replace"))
    except BaseException as error:
        _deferred.interrupt = error


interrupted = _abi.InterruptedFn(_is_interrupted)
_log_callback = _abi.LogFn(_log)
lib.ebb_set_log(_log_callback, None)
