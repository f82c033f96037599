"""The parallel arrays in which rows are read and written by id."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _abi, _arguments
from ._errors import InvalidArgumentError

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Table:
    name: str
    dim: int
    state_dim: int
    dtype: str
    lr: float
    steps: int = field(default=0, compare=False)  # for Adam's bias correction


def _details(table: Table, count: int) -> dict[str, tuple[tuple[int, ...], DTypeLike]]:
    return {
        "state": ((count, table.state_dim), np.float32),
        "counts": ((count,), np.float32),
        "scores": ((count,), np.float32),
        "last_steps": ((count,), np.uint64),
        "last_times": ((count,), np.float64),
        "admitted": ((count,), np.bool_),
    }


def empty_details(table: Table, count: int) -> Columns:
    return {name: np.empty(shape, dtype) for name, (shape, dtype) in _details(table, count).items()}


def given_details(table: Table, count: int, given: Mapping[str, ArrayLike | None]) -> Columns:
    layout = _details(table, count)
    if unknown := sorted(given.keys() - layout.keys()):
        raise InvalidArgumentError(f"a row has no {unknown[0]!r}; it has {', '.join(layout)}")
    return {
        name: _arguments.shaped(values, name, *layout[name])
        for name, values in given.items()
        if values is not None
    }


def struct(**columns: NDArray[Any]) -> _abi.Rows:
    """The caller keeps the arrays alive."""
    return _abi.Rows(**{name: _arguments.address(array) for name, array in columns.items()})
