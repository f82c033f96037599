"""The lifetime of an ebb_store: no call meets a freed one, whatever threads and the GC do."""

import collections
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _abi, _config
from ._abi import lib
from ._calls import call, interrupted, returned_text
from ._errors import Error, StateError

# The calls that read a table whole.
_READS = frozenset({"ebb_items", "ebb_table_at", "ebb_stats_text", "ebb_prometheus"})


class Handle:
    def __init__(self, layers: list[_config.Layer], options: _abi.OpenOptions) -> None:
        options.interrupted = interrupted
        self._options: object = options  # owns the communicator's callbacks
        self.readonly = bool(options.readonly)
        self.changes = 0  # rises with every call that may have changed a row
        self._call = functools.partial(call, has_comm=bool(options.comm))
        self._pointer = ctypes.c_void_p()
        self._process = os.getpid()
        self._closing = threading.Lock()
        self._callers: list[int] = []
        self._dropped: collections.deque[int] = collections.deque()
        try:
            with _config.built(layers) as config:
                self._call(lib.ebb_open, config, options, self._pointer)
        except BaseException:
            self.close(checkpoint=False)
            raise

    @property
    def usable(self) -> bool:
        return bool(self._pointer) and os.getpid() == self._process

    def __enter__(self) -> ctypes.c_void_p:
        """The ebb_store, which `close` leaves alone until the block ends."""
        self._callers.append(threading.get_ident())
        if self._closing.locked() or not self._pointer:
            self.__exit__()
            raise StateError("the store is closed")
        return self._pointer

    def __exit__(self, *_: object) -> None:
        self._callers.remove(threading.get_ident())

    def call(
        self,
        function: Callable[..., int],
        *arguments: Any,
        on_success: Callable[[], object] | None = None,
    ) -> None:
        self.changes += function.__name__ not in _READS
        with self as pointer:
            if self._dropped and self._callers.count(threading.get_ident()) == 1:
                self._release_dropped()
            self._call(function, pointer, *arguments, on_success=on_success)

    def text(self, function: Callable[..., int], *arguments: Any) -> str:
        return returned_text(self.call, function, *arguments).decode()

    def drop(self, ticket: int) -> None:
        """Queues a batch for release in the next call, since a finalizer may run in a callback."""
        self._dropped.append(ticket)

    def _release_dropped(self) -> None:
        while self._dropped:
            # Another thread may have taken the ticket, or closed its batch.
            with contextlib.suppress(IndexError, Error):
                self._call(lib.ebb_release, self._pointer, self._dropped.popleft())

    def failing_together(self, function: Callable[..., int], *nulls: Any) -> "_Preparation":
        """Wraps the preparation of a collective call, which the other ranks may already be in.

        If it fails, the call is made with null arguments, so that it fails on every rank.
        """
        return _Preparation((self, function, nulls))

    def close(self, checkpoint: bool) -> None:
        self._close_by(lib.ebb_close, checkpoint)

    def close_at_exit(self) -> None:
        self._close_by(lib.ebb_close_at_exit)

    def _close_by(self, function: Callable[..., int], *arguments: Any) -> None:
        if not self.usable:
            return
        if threading.get_ident() in self._callers:
            raise StateError("a store cannot be closed from inside one of its own calls")
        with self._closing:
            while self._callers:
                time.sleep(0.001)
            if self._pointer:
                self._call(function, self._pointer, *arguments, on_success=self._forget)

    def _forget(self) -> None:
        self._pointer, self._options = ctypes.c_void_p(), None


class _Preparation(tuple[Handle, Callable[..., int], tuple[Any, ...]]):
    """See Handle.failing_together. A generator would cost a tenth of a small lookup."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Exception):
            handle, function, nulls = self
            with contextlib.suppress(Error):
                handle.call(function, *nulls)
