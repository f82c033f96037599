"""A communicator over torch.distributed."""

import ctypes
import datetime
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
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self._groups: list[Any] = [
            dist.new_group(
                ranks,
                timeout=_NO_TIMEOUT,
                backend="gloo",
                use_local_synchronization=self.world_size < dist.get_world_size(),
            )
            for _ in range(CHANNELS)
        ]
        self.rank = dist.get_rank(self._groups[0])
        self._work: dict[int, Any] = {}

    def all_reduce(self, channel: int, values: NDArray[np.int64]) -> None:
        self._work[channel] = dist.all_reduce(
            torch.from_numpy(values), group=self._groups[channel], async_op=True
        )

    def all_to_all(
        self,
        channel: int,
        send: NDArray[np.uint8],
        send_bytes: list[int],
        receive: NDArray[np.uint8],
        receive_bytes: list[int],
    ) -> None:
        self._work[channel] = dist.all_to_all_single(
            _words(receive),
            _words(send),
            [size // 4 for size in receive_bytes],
            [size // 4 for size in send_bytes],
            group=self._groups[channel],
            async_op=True,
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
