"""A communicator over torch.distributed."""

import contextlib
import ctypes
import datetime
import time
import types
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .._abi import CHANNELS
from .._comm import Communicator
from .._errors import RankTimeoutError, StateError

# The store itself enforces the config's `timeout`.
_NO_TIMEOUT = datetime.timedelta(days=20)
_POLL_SECONDS = 0.005


@dataclass
class _Channels:
    """A Gloo group for each channel, and the operations that are under way."""

    groups: list[Any]
    user: "weakref.ref[Comm]"
    work: dict[int, Any] = field(default_factory=dict)
    is_broken: bool = False

    @property
    def is_idle(self) -> bool:
        return self.user() is None and not self.work and not self.is_broken


@dataclass
class _Pool:
    """Channels last as long as their parent group, since closing them sooner would cut off a slower
    rank. A new Comm takes over those that no rank uses any more."""

    channels: list[_Channels] = field(default_factory=list)
    comms_made: int = 0


_pools: weakref.WeakKeyDictionary[Any, _Pool] = weakref.WeakKeyDictionary()


def _timeout_of(group: Any) -> datetime.timedelta:
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)


def _meet(keys: Any, ranks: int, pool: _Pool, timeout: datetime.timedelta) -> int:
    """Waits for all ranks, in Python so that Ctrl-C works. Returns which channels they take."""
    idle = [index for index, channels in enumerate(pool.channels) if channels.is_idle]
    for index in idle:
        keys.add(f"idle/{index}", 1)
    if keys.add("arrived", 1) == ranks:
        everywhere = (index for index in idle if keys.add(f"idle/{index}", 0) == ranks)
        keys.set("chosen", str(next(everywhere, len(pool.channels))))
    deadline = time.monotonic() + timeout.total_seconds()
    while not keys.check(["chosen"]):
        if time.monotonic() > deadline:
            raise RankTimeoutError(
                f"only {keys.add('arrived', 0)} of {ranks} ranks created a Comm within the process "
                f"group's timeout of {timeout.total_seconds():g} s"
            )
        time.sleep(_POLL_SECONDS)
    return int(keys.get("chosen"))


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
        self._channels = self._connect(parent)
        self._groups, self._work = self._channels.groups, self._channels.work
        self.moves_device_memory = _uses_nccl(parent)
        # A weak reference, since destroy_process_group ends a group by dropping it.
        self._parent = weakref.ref(parent)

    def _connect(self, parent: Any) -> _Channels:
        pool, timeout = _pools.setdefault(parent, _Pool()), _timeout_of(parent)
        pool.comms_made += 1
        prefixed = torch._C._distributed_c10d.PrefixStore
        keys = prefixed(f"ebbkv/{pool.comms_made}", parent.get_group_store())
        index = _meet(keys, self.world_size, pool, timeout)
        if index == len(pool.channels):
            # Not new_group, which numbers groups by a count that only these ranks would raise.
            groups: list[Any] = [
                dist.ProcessGroupGloo(prefixed(str(n), keys), self.rank, self.world_size, timeout)
                for n in range(CHANNELS)
            ]
            for group in groups:
                group._set_default_timeout(_NO_TIMEOUT)
            pool.channels.append(_Channels(groups, weakref.ref(self)))
        pool.channels[index].user = weakref.ref(self)
        return pool.channels[index]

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
        self._work[channel].wait()
        del self._work[channel]
        return True

    def abort(self) -> None:
        # Gloo cannot cancel, and a group's destructor waits for what is under way. Leaking the
        # groups lets the process exit.
        self._channels.is_broken = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._groups))
