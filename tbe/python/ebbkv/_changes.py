"""What Store.changes returns."""

import ctypes
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._abi import lib
from ._arguments import Floats, address
from ._calls import call
from ._handle import Handle

Ids = NDArray[np.uint64]


class Changes:
    """An iterator. It keeps both checkpoints' files open until it has ended or been dropped."""

    def __init__(self, store: Handle, options: _abi.ChangesOptions, shape: tuple[int, int]) -> None:
        """`shape` is that of a chunk's rows."""
        self._list, self._shape, self._turn = ctypes.c_void_p(), shape, threading.Lock()
        self._close = weakref.finalize(self, lib.ebb_changes_close, self._list)
        self._close.atexit = False  # Another thread may be in a call.
        store.call(lib.ebb_changes, options, self._list)

    def __iter__(self) -> "Changes":
        return self

    def __next__(self) -> tuple[Ids, Floats, Ids]:
        ids, rows = np.empty(self._shape[0], np.uint64), np.empty(self._shape, np.float32)
        count, removed = ctypes.c_size_t(), ctypes.c_bool()
        with self._turn:
            if self._close.alive:
                arrays = address(ids), address(rows)
                call(lib.ebb_changes_next, self._list, len(ids), *arrays, count, removed)
            if not (size := count.value):
                self._close()
                raise StopIteration
        return (ids[:0], rows[:0], ids[:size]) if removed else (ids[:size], rows[:size], ids[:0])
