"""Communicators written in Python, and their table of C callbacks."""

import abc
import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._calls import defer


class Communicator(abc.ABC):
    """How ranks reach each other. `ebbkv.torch.Comm` is one; subclass this to bring your own.

    No method may block or call the store. There are two channels, 0 and 1, each with at most one
    operation under way. Operations start in the same order on all ranks within a channel, but not
    across channels. The arrays stay valid until `poll` returns True.
    """

    rank: int
    world_size: int
    moves_device_memory: bool = False  # whether to use all_to_all_device. The same on all ranks

    @abc.abstractmethod
    def all_reduce(self, channel: int, values: NDArray[np.int64]) -> None:
        """Starts to sum `values` over the ranks, in place."""

    @abc.abstractmethod
    def all_to_all(
        self,
        channel: int,
        send: NDArray[np.uint8],
        send_bytes: list[int],
        receive: NDArray[np.uint8],
        receive_bytes: list[int],
    ) -> None:
        """Starts to exchange a part with each rank. The parts lie end to end, in rank order."""

    @abc.abstractmethod
    def poll(self, channel: int) -> bool:
        """Whether the channel's operation is done. Raises if it failed."""

    def all_to_all_device(
        self, send: int, send_bytes: list[int], receive: int, receive_bytes: list[int], stream: int
    ) -> None:
        """As `all_to_all`, between addresses on the store's GPU, which are never null.

        It enqueues the exchange in order with the CUDA stream, and is not polled.
        """
        raise NotImplementedError

    def abort(self) -> None:  # noqa: B027
        """The store has given up on the other ranks, and makes no further calls."""


def _view(address: int | None, size: int) -> NDArray[np.uint8]:
    if not address:
        return np.empty(0, np.uint8)
    # Not a ctypes array: ctypes keeps a type for every length that it has seen.
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(_Memory(interface))


class _Memory:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def callbacks(comm: Communicator) -> _abi.Comm:
    """The struct owns the callbacks, so it must outlive the store."""
    reason = ctypes.create_string_buffer(1024)

    def catching(body: Callable[..., int]) -> Callable[..., int]:
        def callback(_context: int, *arguments: Any) -> int:
            try:
                return body(*arguments)
            except BaseException as error:
                defer(error)
                text = f"{type(error).__name__}: {error}".encode(errors="replace")
                reason.value = text[: len(reason) - 1]
                return _abi.COMM_FAILED

        return callback

    def all_reduce(channel: int, values: int, count: int) -> int:
        comm.all_reduce(channel, _view(values, 8 * count).view(np.int64))
        return _abi.COMM_PENDING

    def all_to_all(channel: int, send: int, send_sizes: Any, receive: int, sizes: Any) -> int:
        sent, received = send_sizes[: comm.world_size], sizes[: comm.world_size]
        comm.all_to_all(
            channel, _view(send, sum(sent)), sent, _view(receive, sum(received)), received
        )
        return _abi.COMM_PENDING

    def all_to_all_device(send: int, send_sizes: Any, receive: int, sizes: Any, stream: Any) -> int:
        sent, received = send_sizes[: comm.world_size], sizes[: comm.world_size]
        comm.all_to_all_device(send, sent, receive, received, stream or 0)
        return _abi.COMM_DONE

    def poll(channel: int) -> int:
        return _abi.COMM_DONE if comm.poll(channel) else _abi.COMM_PENDING

    def abort() -> int:
        comm.abort()
        return _abi.COMM_DONE

    table = _abi.Comm(
        rank=comm.rank,
        world_size=comm.world_size,
        all_reduce=_abi.AllReduceFn(catching(all_reduce)),
        all_to_all=_abi.AllToAllFn(catching(all_to_all)),
        poll=_abi.PollFn(catching(poll)),
        abort=_abi.AbortFn(catching(abort)),
        error=_abi.ErrorFn(lambda _context: ctypes.addressof(reason)),
    )
    if comm.moves_device_memory:
        table.all_to_all_device = _abi.AllToAllDeviceFn(catching(all_to_all_device))
    return table
