"""The ranks that save or load together: all, or each alone if its stores have one rank."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from .._errors import DiskError, Error, UnsupportedError
from .._store import Store

Result = TypeVar("Result")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch warns of a save on one rank, and of any use of TorchRec's sharded tensors."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        warnings.filterwarnings("ignore", "Please use DTensor instead")
        yield


class Ranks:
    def __init__(self, stores: Iterable[Store]) -> None:
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        sizes = {store.world_size for store in stores} or {world_size}
        if sizes not in ({1}, {world_size}):
            raise UnsupportedError(
                "save and load need stores over the default process group: use store.checkpoint "
                "and store.restore"
            )
        self.alone = sizes == {1}
        self.leads = self.alone or dist.get_rank() == 0

    def each(self, work: Callable[[], Result]) -> Result:
        """Runs on every rank, and fails on all if it does on any. Returns rank 0's result."""
        outcome: tuple[Any, Exception | None]
        try:
            outcome = work(), None
        except Exception as error:
            is_io = isinstance(error, OSError) and not isinstance(error, Error)
            outcome = None, DiskError(str(error)) if is_io else error
        outcomes: list[Any] = [outcome]
        if not self.alone:
            outcomes *= dist.get_world_size()
            dist.all_gather_object(outcomes, outcome)
        for _, failure in (outcome, *outcomes):
            if failure:
                raise failure
        result: Result = outcomes[0][0]
        return result

    def first(self, work: Callable[[], Result]) -> Result:
        return self.each(work if self.leads else lambda: None)  # type: ignore[return-value]

    def run_dcp(self, call: str, flat: dict[str, Any], **where: Any) -> None:
        import torch.distributed.checkpoint as dcp

        with quietly():
            getattr(dcp, call)(flat, no_dist=self.alone, **where)
