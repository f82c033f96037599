"""What a state_dict holds in place of rows: the store's step, in a tensor that knows its store."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import IncompatibleError, UnsupportedError
from .._store import Store
from ._tape import tape_of

_COPIES = {"detach", "clone", "to", "cpu", "contiguous"}
_OMITS_ROWS = (
    "a state_dict holds the store's step, but none of its rows: save it with ebbkv.torch.save"
)


@dataclass(frozen=True)
class Source:
    """Where a marker comes from.

    Attributes:
        stock_keys: for each table, the key of PyTorch's or TorchRec's weight, from the marker's own
            module.
        replaces_weight: the marker has that very key, so its trainer may expect rows there.
    """

    store: Store
    stock_keys: Mapping[str, str]
    replaces_weight: bool = False


def check_step(store: Store, saved: Any) -> None:
    if isinstance(saved, torch.Tensor) and saved.dim() != 0:
        raise UnsupportedError(
            "load_state_dict cannot load rows into a store: use ebbkv.torch.load, or store.write"
        )
    step, current = int(saved), store.stats()["step"]
    if step != current:
        raise IncompatibleError(
            f"this state_dict was saved at step {step}, but the store is at step {current}. The "
            f"rows are not in a state_dict: use ebbkv.torch.load, or first store.restore({step})"
        )


class Marker(torch.Tensor):
    source: Source

    @classmethod
    def of(cls, source: Source, step: torch.Tensor | None = None) -> "Marker":
        if step is None:
            step = torch.tensor(source.store.stats()["step"], dtype=torch.int64, device="cpu")
        marker = step.as_subclass(cls)
        marker.source = source
        return marker

    def plain(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if name == "copy_" and isinstance(first, cls):
            check_step(first.source.store, args[1])  # dcp.load fills a state_dict in place
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return (
            cls.of(first.source, result) if name in _COPIES and isinstance(first, cls) else result
        )

    def __deepcopy__(self, memo: Any) -> "Marker":
        return Marker.of(self.source, self.plain().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.source.replaces_weight:
            self._warn()
        return self.plain().__reduce_ex__(protocol)

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        """dcp.save calls this."""
        from torch.distributed.checkpoint.planner_helpers import _create_write_items

        if self.source.replaces_weight and not self.source.store._path:
            raise UnsupportedError(_OMITS_ROWS)
        self._warn()
        return _create_write_items(key, self.plain())

    def _warn(self) -> None:
        tape_of(self.source.store).warn_once(f"{_OMITS_ROWS}, or call store.checkpoint() too")
