"""A module that has an empty tensor where PyTorch's has its weights, and an Entry in its state."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from ._entry import Entry, Source

Self = TypeVar("Self", bound="RowsHolder")

RELEASE_0_2_KEY = "_extra_state"


class RowsHolder(torch.nn.Module):
    KEY: str  # of the parameter or buffer, and so of the entry

    def _source(self) -> Source:
        raise NotImplementedError

    @contextlib.contextmanager
    def _without_stand_in(self) -> Iterator[None]:
        """PyTorch would convert it, write to it or replace it."""
        tensors: Any = self._parameters if self.KEY in self._parameters else self._buffers
        stand_in, tensors[self.KEY] = tensors[self.KEY], None
        try:
            yield
        finally:
            tensors[self.KEY] = stand_in

    def _apply(self: Self, fn: Any, recurse: bool = True) -> Self:
        with self._without_stand_in():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + self.KEY] = Entry.of(self._source())

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        source, others = self._source(), dict(state)
        whole = [key for key in (self.KEY, RELEASE_0_2_KEY) if prefix + key in state]
        by_table = {t: key for t, key in source.stock_keys.items() if prefix + key in state}
        if whole:
            source.load(others.pop(prefix + whole[0]))
        elif by_table:
            missing += [prefix + k for t, k in source.stock_keys.items() if t not in by_table]
            for table, key in by_table.items():
                source.load(others.pop(prefix + key), [table])
        else:
            missing.append(prefix + self.KEY)
        with self._without_stand_in():
            super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)
