"""A communicator over torch.distributed."""

import ctypes
import datetime
import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .._abi import CHANNELS
from .._comm import Communicator
from .._errors import StateError

# The store keeps the time, by the config's `timeout`.
_NO_TIMEOUT = datetime.timedelta(days=20)

# A Comm's groups last as long as their parent. Closing them sooner would cut off a slower rank.
_made: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _words(data: NDArray[np.uint8]) -> torch.Tensor:
    return torch.from_numpy(data.view(np.int32))


class Comm(Communicator):
    """Connects the ranks of a process group, by default all of them. Creating it is collective.

    It opens Gloo groups of its own, whatever the group's backend, so the store's traffic never
    mixes with the trainer's. It serves one store at a time.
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

    def poll(self, channel: int) -> bool:
        if not self._work[channel].is_completed():
            return False
        self._work.pop(channel).wait()
        return True

    def abort(self) -> None:
        # Gloo cannot cancel, and a group's destructor waits for what is under way. Leaking the
        # groups lets the process exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._groups))
