"""TorchRec's sharded collections, extended to serve some tables from a store.

The user's own sharder shards the tables that stay. Its module then gets one of the classes here as
a further base, so that all that TorchRec does with a sharded module goes on working.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import JaggedTensor, KeyedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyAwaitable, LazyGetItemMixin, ShardedModule
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer

from .._abi import lib
from .._errors import Error
from .._store import Store
from . import _autograd, _torchrec
from ._fused import BackwardUpdate
from ._jagged import JaggedLookup
from ._marker import Marker, Source, check_step
from ._tape import Owner, tape_of
from ._tensors import Bags

Outputs = dict[tuple[str, str], Any]  # by table and key


def extend(instance: Any, mixin: type) -> Any:
    base: Any = type(instance)
    instance.__class__ = _extended(mixin, base)
    return instance


@functools.cache
def _extended(mixin: type, base: Any) -> Any:
    return type(base)(base.__name__, (mixin, base), {"__module__": mixin.__module__})


class MovedTable(torch.nn.Module):
    """Holds a table's place in the model. Its weight is empty, as that of a remote shard is."""

    def __init__(self, store: Store, name: str, requires_grad: bool) -> None:
        super().__init__()
        self.store = store
        self._source = Source(store, {name: "weight"}, replaces_weight=True)
        empty = torch.empty(0, device=tape_of(store).device)
        self.weight = torch.nn.Parameter(empty, requires_grad)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = Marker.of(self._source)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        _metadata, _strict, missing_keys, *_ = rest
        if prefix + "weight" in state:
            check_step(self.store, state[prefix + "weight"])
        else:
            missing_keys.append(prefix + "weight")


class _FusedOptimizer(FusedOptimizer):  # type: ignore[misc]
    """Only holds the parameter groups: the backward pass has already done the update."""

    def step(self, closure: Any = None) -> None:
        pass

    def zero_grad(self, set_to_none: bool = False) -> None:
        pass


class _Result(LazyGetItemMixin, LazyAwaitable):  # type: ignore[misc]
    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()


@dataclass
class _Request:
    features: Any
    touch: bool
    bags: Bags | None = None  # of all moved tables, if a prefetch has made them


@dataclass(frozen=True)
class _Group:
    """Moved tables that one call serves: all of them, unless some are frozen."""

    lookup: JaggedLookup
    owner: Owner


class _WithMovedTables(ShardedModule):  # type: ignore[misc]
    """What the two collections share."""

    HOLDER: str  # the attribute that has a module for each table
    POOLED: bool
    _optim: Any
    _groups: dict[tuple[str, ...], _Group]

    def adopt_tables(
        self, module: Any, tables: Sequence[Any], store: Store, update: BackwardUpdate
    ) -> None:
        """`module` is the whole unsharded collection, and `tables` are all its configs."""
        self._store, self._tape, self._update = store, tape_of(store), update
        self._moved_inputs = _torchrec.inputs([t for t in tables if t.name in update.groups], True)
        self._moved_weighted = self.POOLED and module.is_weighted()
        self._output_names = _torchrec.output_names(tables)
        kept = [table for table in tables if table.name not in update.groups]
        # A pooled collection names its outputs anew, from the tables that it has.
        renamed = _torchrec.output_names(kept if self.POOLED else tables)
        self._kept_names = {at: name for at, name in renamed.items() if at[0] not in update.groups}

        if not hasattr(self, self.HOLDER):
            setattr(self, self.HOLDER, torch.nn.ModuleDict())
        holder, originals = getattr(self, self.HOLDER), getattr(module, self.HOLDER)
        self._moved_weights = {}
        for name in dict.fromkeys(source.table for source in self._moved_inputs):
            holder[name] = MovedTable(store, name, originals[name].weight.requires_grad)
            self._moved_weights[name] = holder[name].weight
            update.groups[name]["params"] = [holder[name].weight]
        optimizer = _FusedOptimizer(
            {f"{self.HOLDER}.{name}.weight": p for name, p in self._moved_weights.items()},
            {weight: {} for weight in self._moved_weights.values()},
            [update.groups[name] for name in self._moved_weights],
        )
        for weight in self._moved_weights.values():
            weight._in_backward_optimizers = [optimizer]
        self._optim = CombinedOptimizer([*self._optim.optimizers, ("", optimizer)])
        self._groups = {}
        self._all_moved = self._group(tuple(self._moved_weights))
        self._all_moved.lookup.warn_of_weighted_means(store)

    def _group(self, names: tuple[str, ...]) -> Any:
        if names not in self._groups:
            inputs = [source for source in self._moved_inputs if source.table in names]
            lookup = JaggedLookup(self._store, inputs, self.POOLED, self._moved_weighted)
            weight = self._moved_weights[names[0]]
            self._groups[names] = _Group(lookup, Owner(list(names), True, weight, True))
        return self._groups[names]

    def _distribute(self, ctx: Any, request: _Request) -> Any:
        ctx.moved_request = request
        if self._kept_names:
            return super().input_dist(ctx, request.features)
        self._has_uninitialized_input_dist = False
        return KJTListSplitsAwaitable([], ctx)

    def forward(self, features: Any, touch: bool = True) -> Any:
        """`touch=False` applies to the moved tables."""
        if not self._kept_names:
            return self._merged(_Request(features, touch), None)
        ctx = self.create_context()
        distributed = self._distribute(ctx, _Request(features, touch)).wait().wait()
        return self.compute_and_output_dist(ctx, distributed)

    def input_dist(self, ctx: Any, features: Any, touch: bool = True) -> Any:
        """A pipeline calls this a step ahead, which is when the disk reads should start."""
        request = _Request(features, touch)
        awaitable = self._distribute(ctx, request)
        if getattr(self, "_free_features_storage_early", False):
            request.features = _copy_of(features)
        # Bad input is refused in the forward pass, where it is an error on all ranks.
        with contextlib.suppress(Error):
            request.bags = self._all_moved.lookup.bags(request.features)
            self._tape.handle.call(lib.ebb_prefetch, request.bags.struct())
        return awaitable

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        stock = super().compute_and_output_dist
        return self._with_moved(ctx, lambda: stock(ctx, input))

    def output_dist(self, ctx: Any, output: Any) -> Any:
        stock = super().output_dist
        return self._with_moved(ctx, lambda: stock(ctx, output))

    def _with_moved(self, ctx: Any, start_kept: Callable[[], Any]) -> Any:
        request, ctx.moved_request = ctx.moved_request, None
        if request is None:  # A sharder's own compute_and_output_dist has called output_dist.
            return start_kept()
        return self._merged(request, start_kept() if self._kept_names else None)

    def _merged(self, request: _Request, kept: Any) -> Any:
        """`kept` is the awaitable output of the tables that stay, if there are any."""
        by_training: dict[bool, list[str]] = {}
        for name, weight in self._moved_weights.items():
            by_training.setdefault(weight.requires_grad, []).append(name)
        groups = [self._group(tuple(names)) for names in by_training.values()]
        moved = [(group.lookup, self._embed(group, request)) for group in groups]
        return _Result(
            lambda: self._assemble(None if kept is None else kept.wait(), moved, request.features)
        )

    def _embed(self, group: _Group, request: _Request) -> Any:
        def prepare() -> Bags:
            ready = request.bags if group is self._all_moved else None
            bags = ready or group.lookup.bags(request.features)
            if bags.ids.is_cuda:  # A pipeline made them on another stream.
                stream = torch.cuda.current_stream(bags.ids.device)
                request.features.record_stream(stream)
                for tensor in (bags.ids, bags.offsets, bags.weights, bags.scores):
                    if tensor is not None:
                        tensor.record_stream(stream)
            return bags

        return _autograd.embed(self._tape, group.owner, prepare, self.training, request.touch)


def _copy_of(features: Any) -> Any:
    """A copy that outlives the pipeline's freeing of the input's storage."""
    return features.permute(list(range(len(features.keys()))))


def _by_place(lookup: JaggedLookup, parts: Sequence[Any]) -> Outputs:
    return {(s.table, s.key): part for s, part in zip(lookup.inputs, parts, strict=True)}


class PooledWithMovedTables(_WithMovedTables):
    HOLDER, POOLED = "embedding_bags", True

    def _assemble(
        self, kept: Any, moved: list[tuple[JaggedLookup, torch.Tensor]], features: Any
    ) -> Any:
        names = list(self._output_names.values())
        moved = [(lookup, lookup.whole_batch(pooled, features)) for lookup, pooled in moved]
        if kept is None and len(moved) == 1:
            return KeyedTensor(names, moved[0][0].dims, moved[0][1])
        by_name = {} if kept is None else kept.to_dict()
        parts = {place: by_name[name] for place, name in self._kept_names.items()}
        for lookup, pooled in moved:
            parts |= _by_place(lookup, pooled.split(lookup.dims, dim=1))
        ordered = [parts[place] for place in self._output_names]
        return KeyedTensor(names, [part.shape[1] for part in ordered], torch.cat(ordered, dim=1))


class SequencesWithMovedTables(_WithMovedTables):
    HOLDER, POOLED = "embeddings", False

    def _assemble(
        self, kept: Any, moved: list[tuple[JaggedLookup, torch.Tensor]], features: Any
    ) -> dict[str, Any]:
        parts = {place: kept[name] for place, name in self._kept_names.items()}
        inverse = features.inverse_indices_or_none()
        for lookup, rows in moved:
            sequences = lookup.sequences(lookup.split(rows, features), features, self._need_indices)
            if inverse is not None:
                samples = dict(zip(*inverse, strict=True))
                sequences = list(map(_repeated, sequences, (samples[k] for k in lookup.keys)))
            parts |= _by_place(lookup, sequences)
        return {name: parts[place] for place, name in self._output_names.items()}


def _repeated(distinct: Any, samples: torch.Tensor) -> Any:
    """The whole batch's sequences, where sample i has the distinct sequence samples[i]."""
    lengths = distinct.lengths()[samples]
    shifts = distinct.offsets()[samples] - (lengths.cumsum(0) - lengths)
    places = shifts.repeat_interleave(lengths)
    places += torch.arange(len(places), device=places.device)
    ids = distinct.weights_or_none()
    return JaggedTensor(distinct.values()[places], None if ids is None else ids[places], lengths)
