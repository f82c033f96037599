"""Closes the stores that a program leaves open: with a checkpoint, if the program ends cleanly.

Python tells an exit handler of an uncaught exception, but not of the status given to sys.exit. So
after that call, the library commits the checkpoint once the process's status is known.
"""

import atexit
import contextlib
import dataclasses
import dis
import enum
import gc
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from . import _arguments, _config
from ._abi import STATS_JSON, lib
from ._calls import logger
from ._errors import CommError, Error
from ._handle import Handle


class _Ending(enum.Enum):
    CLEAN = enum.auto()
    FAILED = enum.auto()
    BY_SYS_EXIT = enum.auto()
    DROPPED = enum.auto()  # by a program that goes on


class _Store(Protocol):
    def _tell_follower(self) -> None: ...


@dataclasses.dataclass(eq=False)
class _Open:
    """A store that may be open. Its handle outlives a dropped `owner`. A reader has no `path`."""

    owner: "weakref.ref[_Store]"
    handle: Handle
    path: str | None
    ranks: int
    failure: Error | None = None  # of the last attempt to save it


_stores: list[_Open] = []
_program: list[FrameType] = []  # the main thread's outermost frame


def is_clean(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code is None or (isinstance(error.code, int) and error.code == 0)
    return error is None


def close_for_exit(close: Callable[[bool], None]) -> None:
    """A lost rank cannot be waited for, so it does not hold up an exit."""
    try:
        close(True)
    except CommError as error:
        logger.error("the store was not saved at exit: %s", error)
        close(False)


def _is_saving(handle: Handle) -> bool:
    return bool(json.loads(handle.text(lib.ebb_stats_text, STATS_JSON))["checkpoint_active"])


def _was_removed(path: str) -> bool:
    """An open store's path is never empty: it has a LOCK."""
    try:
        return not os.listdir(path)
    except OSError:
        return not os.path.isdir(path)


def _save(store: _Open, ending: _Ending) -> None:
    handle, path = store.handle, store.path
    if ending is _Ending.FAILED or (path and _was_removed(path)):
        if path:
            logger.warning("the store at %s was never closed, and takes no checkpoint", path)
    elif path and ending is _Ending.BY_SYS_EXIT:
        handle.close_at_exit()
    elif path or _is_saving(handle):
        handle.close(checkpoint=True)


def _close(store: _Open, ending: _Ending) -> None:
    if not store.handle.usable:
        return
    # If a dropped store's save fails, the next open or the program's end tries again.
    stays_open = ending is _Ending.DROPPED
    try:
        _save(store, ending)
        stays_open = False
    except Error as error:
        logger.error("a store was never closed, and could not be saved: %s", error)
        store.failure = error
        stays_open &= not isinstance(error, CommError)
    finally:
        if not stays_open:
            store.handle.close(checkpoint=False)
    if owner := store.owner():
        owner._tell_follower()


def _close_all(stores: list[_Open], ending: _Ending) -> None:
    """In the order of opening, which is the same on all ranks."""
    stores = [store for store in stores if store.handle.usable]
    threads = []
    for store in stores:
        # Ranks that are threads of this process wait for each other.
        peers = [each for each in stores if each.ranks > 1 and each.path == store.path]
        if store.path and store in peers[:-1]:
            threads.append(threading.Thread(target=_close, args=(store, ending)))
            threads[-1].start()
        else:
            _close(store, ending)
    for thread in threads:
        thread.join()


def _at_exit() -> None:
    frame = _program.pop() if _program else None
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # a prompt outlives its errors
        _close_all(_stores, _Ending.FAILED)
    elif frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
        _close_all(_stores, _Ending.CLEAN)
    else:
        _close_all(_stores, _Ending.BY_SYS_EXIT)


def _at_end_of_worker() -> None:
    """A process of `multiprocessing` ends by os._exit, and catches its own exceptions."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_bootstrap":
        frame = frame.f_back
    if frame and frame.f_globals["__name__"] == "multiprocessing.process":
        succeeded = frame.f_locals.get("exitcode") == 0
        _close_all(_stores, _Ending.CLEAN if succeeded else _Ending.FAILED)


def make_way_for(
    path: _arguments.Path | None, config: list[_config.Layer], goes_back: bool
) -> None:
    """Saves and closes the dropped stores before a trainer opens, to free their memory and paths.

    An open that names a step `goes_back`: like `restore`, it gives up what is not saved. A save
    could prune the checkpoint that it names.
    """
    stores = [store for store in _stores if store.handle.usable and store.path]
    try:
        wanted = stores and (path or _config.describe(config)["path"])
    except Error:
        return  # The open reports it, on all ranks.
    earlier = [store for store in stores if wanted and store.path == os.path.realpath(wanted)]
    if any(store.owner() for store in earlier):
        gc.collect()  # A save is collective, so the ranks must agree on what is dropped.
    dropped = [store for store in stores if not store.owner()]
    # The other ranks may not have dropped their part of a store on another path yet.
    _close_all(
        [each for each in dropped if each not in earlier and each.ranks == 1], _Ending.DROPPED
    )
    earlier = [store for store in earlier if store in dropped]
    _close_all(earlier, _Ending.FAILED if goes_back else _Ending.DROPPED)
    for store in earlier:
        if store.handle.usable and store.failure:
            raise type(store.failure)(
                f"an earlier store at {store.path} was never closed, and cannot be saved: "
                f"{store.failure}. Mend that and open the path again, or give up what it has not "
                "saved by passing a checkpoint's `step`"
            )


def watch(store: _Store, handle: Handle, path: str | None, ranks: int) -> None:
    """A dropped store with no `path` is closed at once."""
    for closed in [each for each in _stores if not each.handle.usable]:
        with contextlib.suppress(ValueError):  # Another thread may be opening a store too.
            _stores.remove(closed)
    _stores.append(_Open(weakref.ref(store), handle, path and os.path.realpath(path), ranks))
    if not path:
        weakref.finalize(store, handle.close, False).atexit = False
    main = threading.main_thread()
    if not _program and main.is_alive() and (frame := sys._current_frames().get(main.ident or 0)):
        while frame.f_back:
            frame = frame.f_back
        _program.append(frame)


# Registered before any handler that could use a store, and so run after them.
atexit.register(_at_exit)
with contextlib.suppress(RuntimeError):  # if the program is already ending
    threading._register_atexit(_at_end_of_worker)  # type: ignore[attr-defined]
