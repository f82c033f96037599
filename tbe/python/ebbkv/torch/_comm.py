"""A communicator over torch.distributed."""

import contextlib
import ctypes
import datetime
import types
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .._abi import CHANNELS
from .._comm import Communicator
from .._errors import StateError

# The store itself enforces the config's `timeout`.
_NO_TIMEOUT = datetime.timedelta(days=20)

# A Comm's groups last as long as their parent. Closing them sooner would cut off a slower rank.
_made: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _words(data: NDArray[np.uint8]) -> torch.Tensor:
    return torch.from_numpy(data.view(np.int32))


def _uses_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in dist.get_backend_config(group)


def _device_words(address: int, size: int) -> torch.Tensor:
    # At least one word, since PyTorch finds the GPU by the address.
    shape = (max(size // 4, 1),)
    interface = {"data": (address, False), "shape": shape, "typestr": "<i4", "version": 2}
    with torch._C.DisableTorchFunction():  # else torch would copy it to a default device
        words = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface))
    return words[: size // 4]


def _on_stream(handle: int, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if handle == torch.cuda.current_stream(device).cuda_stream:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.get_stream_from_external(handle, device))


class Comm(Communicator):
    """Connects the ranks of a process group, by default all of them. Creating it is collective.

    If the group uses NCCL, a GPU's ids, rows and gradients go through the group itself, so they
    take turns with the trainer's collectives. All else, the eviction check included, goes through
    Gloo groups of its own. It serves one store at a time.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if not dist.is_initialized():
            raise StateError("call torch.distributed.init_process_group() before creating a Comm")
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise StateError("this process is not in the group")
        self.world_size = dist.get_world_size(group)
        parent: Any = group or dist.group.WORLD
        earlier = _made.setdefault(parent, [])
        # Not new_group, which numbers groups by a count that only this group's ranks would raise.
        self._groups: list[Any] = [
            dist.ProcessGroupGloo(
                torch._C._distributed_c10d.PrefixStore(
                    f"ebbkv/{len(earlier)}/{channel}", parent.get_group_store()
                ),
                self.rank,
                self.world_size,
                _NO_TIMEOUT,
            )
            for channel in range(CHANNELS)
        ]
        earlier.append(self._groups)
        self._work: dict[int, Any] = {}
        self.moves_device_memory = _uses_nccl(parent)
        # A weak reference, since destroy_process_group ends a group by dropping it.
        self._parent = weakref.ref(parent)

    def all_reduce(self, channel: int, values: NDArray[np.int64]) -> None:
        self._work[channel] = self._groups[channel].allreduce([torch.from_numpy(values)])

    def all_to_all(
        self,
        channel: int,
        send: NDArray[np.uint8],
        send_bytes: list[int],
        receive: NDArray[np.uint8],
        receive_bytes: list[int],
    ) -> None:
        self._work[channel] = self._groups[channel].alltoall_base(
            _words(receive),
            _words(send),
            [size // 4 for size in receive_bytes],
            [size // 4 for size in send_bytes],
        )

    def all_to_all_device(
        self, send: int, send_bytes: list[int], receive: int, receive_bytes: list[int], stream: int
    ) -> None:
        if (group := self._parent()) is None:
            raise StateError("the Comm's process group has been destroyed")
        sent = _device_words(send, sum(send_bytes))
        with _on_stream(stream, sent.device):
            dist.all_to_all_single(
                _device_words(receive, sum(receive_bytes)),
                sent,
                [size // 4 for size in receive_bytes],
                [size // 4 for size in send_bytes],
                group,
            )

    def poll(self, channel: int) -> bool:
        if not self._work[channel].is_completed():
            return False
        self._work.pop(channel).wait()
        return True

    def abort(self) -> None:
        # Gloo cannot cancel, and a group's destructor waits for what is under way. Leaking the
        # groups lets the process exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._groups))
