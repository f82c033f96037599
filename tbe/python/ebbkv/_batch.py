"""The arrays of one batch, and their layout."""

import contextlib
import ctypes
import functools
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

_NO_OUTPUT = _abi.Output()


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
        self._input = _abi.Input()
        if names is not None:
            self._input.features = (ctypes.c_char_p * len(encoded))(*encoded)
            self._input.num_features = len(encoded)
        found = {index: known[name] for index, name in enumerate(self.names) if name in known}
        self.unpooled = {index: f for index, f in found.items() if f.pooling == "none"}
        self.width = sum(f.dim for f in found.values() if f.pooling != "none")

    def samples(self, num_offsets: int) -> int:
        return (num_offsets - 1) // len(self.names) if num_offsets and self.names else 0

    def input(self, **fields: Any) -> _abi.Input:
        """A copy of a ready struct, which is several times cheaper than a new one."""
        struct = _abi.Input.from_buffer_copy(self._input)
        struct.names = self._input  # keeps the features' names alive
        for field, value in fields.items():
            setattr(struct, field, value)
        return struct

    def row_addresses(self, addresses: Mapping[int, int | None]) -> ctypes.Array[ctypes.c_void_p]:
        return (ctypes.c_void_p * len(self.names))(*map(addresses.get, range(len(self.names))))


class Selections:
    """A store's latest selections, since a server names the same features in every call."""

    def __init__(self, known: Mapping[str, Feature]) -> None:
        self._known = known
        self._all = Selection(known, None)
        self._cached = functools.lru_cache(64)(functools.partial(Selection, known))

    def __call__(self, names: Sequence[str] | None) -> Selection:
        if names is None:
            return self._all
        if isinstance(names, list | tuple):
            # Selection explains a name that cannot be hashed.
            with contextlib.suppress(TypeError):
                return self._cached(tuple(names))
        return Selection(self._known, names)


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
        self.samples = selection.samples(len(self.offsets))
        self.struct = struct = selection.input()
        struct.ids, struct.num_ids = address(self.ids), len(self.ids)
        struct.offsets, struct.num_offsets = address(self.offsets), len(self.offsets)
        struct.no_touch = not touch
        self.weights = None
        if weights is not None:
            self.weights = _arguments.shaped(weights, "weights", self.ids.shape)
            struct.weights = address(self.weights)
        if scores is not None:
            self._scores = _arguments.shaped(scores, "scores", self.ids.shape)
            struct.scores = address(self._scores)

    def ids_of(self, index: int) -> int:
        """How many ids a feature has. The library refuses bad offsets before it writes a row."""
        samples = self.samples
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
        self._shape = (request.samples, selection.width)
        self.output: Floats = _arguments.destination(out, self._shape)
        self._rows: dict[int, Floats] = {}
        self.rows: dict[str, Floats] = {}
        for index, feature in selection.unpooled.items():
            rows = np.empty((request.ids_of(index), feature.dim), np.float32)
            self._rows[index] = self.rows[feature.name] = rows
        self._struct = _abi.Output.from_buffer_copy(_NO_OUTPUT)
        self._point(self._struct, self.output, self._rows)

    def _point(
        self, struct: _abi.Output | _abi.Gradient, pooled: Floats, rows: Mapping[int, Floats]
    ) -> None:
        struct.pooled, struct.pooled_len = address(pooled), pooled.size
        if rows:
            struct.rows = self._selection.row_addresses({i: address(r) for i, r in rows.items()})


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
        self.struct = _abi.Gradient(batch=batch._ticket, weight_grads=address(self.weight_grads))
        batch._point(self.struct, self._pooled, self._rows)
