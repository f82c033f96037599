"""The arrays of one batch, and their layout."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _abi, _arguments
from ._abi import lib
from ._arguments import Floats, address
from ._errors import InvalidArgumentError, UnsupportedError
from ._handle import Handle

RowGrads = Mapping[str, ArrayLike]
Update = Callable[..., list[Floats | None]]  # a bound Store.backward, which keeps its store alive


@dataclass(frozen=True)
class Feature:
    name: str
    table: str
    dim: int
    pooling: str


class Selection:
    """The features of a call, in its order. The library refuses the names that it lacks."""

    def __init__(self, known: Mapping[str, Feature], names: Sequence[str] | None) -> None:
        if isinstance(names, str) or not isinstance(names, Iterable | None):
            raise InvalidArgumentError(f"features must be a list of names, not {names!r}")
        self.names = list(known if names is None else names)
        encoded = [_arguments.name(name, "a feature") for name in self.names]
        self._c_names = None if names is None else (ctypes.c_char_p * len(encoded))(*encoded)
        found = {index: known[name] for index, name in enumerate(self.names) if name in known}
        self.unpooled = {index: f for index, f in found.items() if f.pooling == "none"}
        self.width = sum(f.dim for f in found.values() if f.pooling != "none")

    def samples(self, num_offsets: int) -> int:
        return max(num_offsets - 1, 0) // max(len(self.names), 1)

    def input(self, **fields: Any) -> _abi.Input:
        count = 0 if self._c_names is None else len(self.names)
        return _abi.Input(features=self._c_names, num_features=count, **fields)

    def row_addresses(self, addresses: Mapping[int, int | None]) -> ctypes.Array[ctypes.c_void_p]:
        return (ctypes.c_void_p * len(self.names))(*map(addresses.get, range(len(self.names))))


class Request:
    """A call's input arrays, kept alive beside the struct that points at them."""

    def __init__(
        self,
        selection: Selection,
        ids: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        touch: bool = True,
    ) -> None:
        self.selection = selection
        self.ids = _arguments.integers(ids, "ids")
        self.offsets = _arguments.integers(offsets, "offsets")
        self.weights = self._per_id(weights, "weights")
        self._scores = self._per_id(scores, "scores")
        self.struct = selection.input(
            ids=address(self.ids),
            num_ids=len(self.ids),
            offsets=address(self.offsets),
            num_offsets=len(self.offsets),
            weights=address(self.weights),
            scores=address(self._scores),
            no_touch=not touch,
        )

    def _per_id(self, values: ArrayLike | None, what: str) -> Floats | None:
        return None if values is None else _arguments.shaped(values, what, self.ids.shape)

    def ids_of(self, index: int) -> int:
        """How many ids a feature has. The library refuses bad offsets before it writes a row."""
        samples = self.selection.samples(len(self.offsets))
        if samples == 0:
            return 0
        count = int(self.offsets[(index + 1) * samples]) - int(self.offsets[index * samples])
        return min(max(count, 0), len(self.ids))


class Lookup:
    """What a lookup found.

    Attributes:
        output: a row for each sample, with the pooled features side by side.
        rows: for each feature with `pooling: none`, a row for each of its ids.
    """

    def __init__(self, request: Request, out: Floats | None) -> None:
        self._selection = selection = request.selection
        self._shape = (selection.samples(len(request.offsets)), selection.width)
        self.output: Floats = _arguments.destination(out, self._shape)
        self._rows = {
            index: np.empty((request.ids_of(index), feature.dim), np.float32)
            for index, feature in selection.unpooled.items()
        }
        self.rows: dict[str, Floats] = {selection.names[i]: rows for i, rows in self._rows.items()}
        self._struct = _abi.Output(**self._fields(self.output, self._rows))

    def _fields(self, pooled: Floats, rows: Mapping[int, Floats]) -> dict[str, Any]:
        addresses = self._selection.row_addresses({i: address(part) for i, part in rows.items()})
        return {"pooled": address(pooled), "pooled_len": pooled.size, "rows": addresses}


class Batch(Lookup):
    """What `Store.forward` found. Its rows stay in memory until `backward` or `release`.

    A batch that is garbage collected is released.
    """

    def __init__(
        self, handle: Handle, update: Update, request: Request, out: Floats | None
    ) -> None:
        self._handle = handle
        self._update = update
        self._ticket = ctypes.c_uint64()
        self._open = True
        self._num_weights = None if request.weights is None else len(request.weights)
        super().__init__(request, out)

    def __del__(self) -> None:
        if self._open and self._ticket.value:
            self._handle.drop(self._ticket.value)

    def __reduce__(self) -> tuple[Any, ...]:
        raise UnsupportedError("a Batch cannot be copied or pickled: copy its output and rows")

    def backward(
        self, grad: ArrayLike | None, *, row_grads: RowGrads | None = None
    ) -> Floats | None:
        """Updates the rows, and closes the batch. Returns the weights' gradients, if it had any.

        `grad` is shaped like `output`, and `row_grads` like `rows`.
        """
        return self._update([self], [grad], row_grads=[row_grads])[0]

    def release(self) -> None:
        """Closes the batch without an update. Does nothing to a closed one."""
        if self._open and self._handle.usable:
            self._handle.call(lib.ebb_release, self._ticket)
        self._open = False


class Gradient:
    """A batch's gradient arrays, kept alive beside the struct that points at them."""

    def __init__(self, batch: Batch, grad: ArrayLike | None, row_grads: RowGrads | None) -> None:
        if not batch._open:
            raise InvalidArgumentError("the batch has already had its backward or release")
        given = {} if row_grads is None else row_grads
        names = batch._selection.names
        expected = sorted(names[index] for index in batch._rows)
        if not isinstance(given, Mapping) or set(given) != set(expected):
            raise InvalidArgumentError(
                f"row_grads must be a dict with the features that have `pooling: none`: {expected}"
            )
        self._pooled = _arguments.shaped([] if grad is None else grad, "grad", batch._shape)
        self._rows = {
            index: _arguments.shaped(given[names[index]], f"row_grads[{names[index]!r}]", r.shape)
            for index, r in batch._rows.items()
        }
        count = batch._num_weights
        self.weight_grads: NDArray[np.float32] | None = (
            None if count is None else np.empty(count, np.float32)
        )
        self.struct = _abi.Gradient(
            batch=batch._ticket,
            weight_grads=address(self.weight_grads),
            **batch._fields(self._pooled, self._rows),
        )
