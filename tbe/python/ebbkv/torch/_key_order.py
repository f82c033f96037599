"""The order of a pooled collection's keys, which is that of the columns in `.values()`.

Stock TorchRec orders them by its sharding plan. The layers above have learned that order, and a
checkpoint does not record it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._errors import ConfigError, StateError
from ._callers import called_from

Given = Sequence[str] | Mapping[str, Sequence[str]] | None
UNKNOWN = "unknown"
# These read .values() together with the keys.
_GO_BY_KEYS = ("torchrec.sparse", "torchrec.modules.regroup", "torchrec.distributed.train_pipeline")
_NOT_KNOWN = (
    "this model was loaded from stock TorchRec's checkpoint, which does not say in what order its "
    "plan put the keys of .values(). Print the stock model's output.keys(), and pass that list as "
    "key_order="
)


class KeyOrder:
    """One collection's.

    Attributes:
        loaded: what the last load said: a list of keys, UNKNOWN, or None for the declared order.
    """

    def __init__(
        self, keys: Sequence[str], tables: int, given: Sequence[str] | None, is_sharded: bool
    ) -> None:
        self._declared, self._tables, self._is_sharded = list(keys), tables, is_sharded
        self._given = [key for key in dict.fromkeys(given or ()) if key in keys]
        if self._given and (missing := [key for key in keys if key not in self._given]):
            raise ConfigError(f"key_order has {self._given}, but not {missing} of that collection")
        self.loaded: list[str] | str | None = None

    @property
    def in_force(self) -> list[str] | str | None:
        return self._given or self.loaded

    def note_stock_load(self, ranks: int) -> None:
        """Takes the number of ranks that wrote the checkpoint.

        On one rank a plan groups the tables of a kind, which can reorder three tables but not two.
        A collection that is not sharded stands in for one that was not.
        """
        is_known = self._tables == 1 or (ranks == 1 and (self._tables == 2 or not self._is_sharded))
        self.loaded = None if is_known else UNKNOWN

    def output(self, dims: list[int], values: Any) -> Any:
        """The KeyedTensor for `values`, whose columns are in the declared order."""
        from torchrec import KeyedTensor

        order = self.in_force
        if order == UNKNOWN:
            return unordered(self._declared, dims, values, _NOT_KNOWN)
        if order is None or order == self._declared:
            return KeyedTensor(self._declared, dims, values)
        parts = dict(zip(self._declared, values.split(dims, dim=1), strict=True))
        keys = [key for key in dict.fromkeys([*order, *parts]) if key in parts]
        columns = [parts[key] for key in keys]
        return KeyedTensor(keys, [part.shape[1] for part in columns], torch.cat(columns, dim=1))


def check_given(given: Given, keys_by_path: Mapping[str, Sequence[str]]) -> None:
    if isinstance(given, str):
        raise ConfigError(f"key_order must be a list of keys, not {given!r}")
    everywhere = [key for keys in keys_by_path.values() for key in keys]
    for path, keys in given.items() if isinstance(given, Mapping) else [(None, given or ())]:
        if path is not None and path not in keys_by_path:
            raise ConfigError(
                f"key_order names {path!r}, but the pooled collections with moved tables are "
                f"{list(keys_by_path)}"
            )
        known = everywhere if path is None else keys_by_path[path]
        if unknown := [key for key in keys if key not in known]:
            raise ConfigError(f"key_order names {unknown}, but the pooled keys are {known}")


@functools.cache
def _unordered_type() -> Any:
    from torchrec import KeyedTensor

    class UnorderedKeyedTensor(KeyedTensor):  # type: ignore[misc]
        def values(self) -> Any:
            if called_from(*_GO_BY_KEYS):
                return super().values()
            raise StateError(f"{self.refusal}. The keys are {self.keys()}")

    return UnorderedKeyedTensor


def unordered(keys: list[str], dims: list[int], values: Any, refusal: str) -> Any:
    """A KeyedTensor that can be read only by key."""
    output = _unordered_type()(keys, dims, values)
    output.refusal = refusal
    return output
