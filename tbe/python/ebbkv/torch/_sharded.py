"""TorchRec's sharded collections, extended to serve some tables from a store.

The user's own sharder shards the tables that stay. Its module then gets one of the classes here as
a further base, so that all that TorchRec does with a sharded module goes on working.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyAwaitable, LazyGetItemMixin, ShardedModule

from .._errors import Error, UnsupportedError
from .._store import Store
from . import _autograd, _loading, _torchrec, _torchrec_internals
from ._entry import Entry, Source
from ._fused import BackwardUpdate, MovedOptimizer
from ._holder import RowsHolder
from ._jagged import JaggedLookup, keyed_jagged
from ._key_order import KeyOrder
from ._parameter import StandIn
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


class MovedTable(RowsHolder):
    """Takes a table's place in the model. Its weight is empty, as that of a remote shard is."""

    KEY = "weight"

    def __init__(
        self, store: Store, name: str, order: KeyOrder | None, weighted_means: frozenset[str]
    ) -> None:
        super().__init__()
        self.store = store
        # It has two dimensions, so that a loop which initializes matrices does not pass it by.
        shape = 0, store._tables[name].dim
        self.weight = StandIn(torch.empty(shape, device=tape_of(store).device))
        self._rows = Source(store, {name: "weight"}, self.weight, order, weighted_means)

    def _source(self) -> Source:
        return self._rows


class _Result(_torchrec_internals.ShowsExchanges, LazyGetItemMixin, LazyAwaitable):  # type: ignore[misc]
    def __init__(self, kept: Any, moved_output: torch.Tensor, finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self.kept, self.moved_output, self._finish = kept, moved_output, finish

    def _wait_impl(self) -> Any:
        return self._finish(None if self.kept is None else self.kept.wait())

    def wait(self) -> Any:
        """TorchRec's opens a profiler scope, which the wait for the kept tables already has."""
        result = self._wait_impl()
        for callback in self.callbacks:
            result = callback(result)
        return result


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
    _groups: dict[tuple[str, ...], _Group]

    def adopt_tables(
        self,
        module: Any,
        tables: Sequence[Any],
        renamed: Mapping[str, str],
        update: BackwardUpdate,
        key_order: Sequence[str] | None,
    ) -> None:
        """`module` is the whole unsharded collection, and `tables` are all its configs. `renamed`
        has the store's name for each table that moves."""
        store = self._store = update.store
        self._tape, self._update = tape_of(store), update
        moved = [table for table in tables if table.name in renamed]
        self._moved_inputs = _torchrec.inputs(moved, renamed)
        self._moved_weighted = self.POOLED and module.is_weighted()
        self._name_outputs(tables, renamed)
        keys = list(self._output_names.values())
        self._key_order = KeyOrder(keys, len(tables), key_order, is_sharded=True)
        order = self._key_order if self.POOLED else None
        means = self._lookup_of(tuple(renamed.values())).weighted_means

        if not hasattr(self, self.HOLDER):
            setattr(self, self.HOLDER, torch.nn.ModuleDict())
        holder, originals = getattr(self, self.HOLDER), getattr(module, self.HOLDER)
        self._moved_weights = {}
        for name, table in renamed.items():
            holder[name] = MovedTable(store, table, order, means)
            weight = holder[name].weight.requires_grad_(originals[name].weight.requires_grad)
            self._moved_weights[table], update.groups[table]["params"] = weight, [weight]
        weight_keys = {table: f"{self.HOLDER}.{name}.weight" for name, table in renamed.items()}
        _torchrec_internals.add_tables(self, moved, MovedOptimizer(update, weight_keys))
        self._groups = {}
        self._all_moved = self._group(tuple(self._moved_weights))

    def _name_outputs(self, tables: Sequence[Any], renamed: Mapping[str, str]) -> None:
        self._output_names = {
            (renamed.get(table, table), key): name
            for (table, key), name in _torchrec.output_names(tables).items()
        }
        kept = [table for table in tables if table.name not in renamed]
        # A pooled collection names its outputs anew, from the tables that it has.
        stock_names = _torchrec.output_names(kept if self.POOLED else tables)
        self._kept_names = {at: name for at, name in stock_names.items() if at[0] not in renamed}

    def _lookup_of(self, names: tuple[str, ...]) -> JaggedLookup:
        inputs = [source for source in self._moved_inputs if source.table in names]
        lookup = JaggedLookup(self._store, inputs, self.POOLED, self._moved_weighted)
        lookup.needs_weights = False  # TorchRec's sharded collection takes missing ones for 1.
        return lookup

    def _group(self, names: tuple[str, ...]) -> Any:
        if names not in self._groups:
            owner = Owner(list(names), self._moved_weights[names[0]])
            if unnamed := [name for name in names if name in self._update.unnamed]:
                owner.refusal = (
                    f"no optimizer is named for the moved tables {unnamed}, and a dense optimizer "
                    "cannot reach them. Call apply_optimizer_in_backward on them, or give the "
                    "sharders a config such as {'optimizer': {'type': 'adam', 'lr': 0.001}}"
                )
            self._groups[names] = _Group(self._lookup_of(names), owner)
        return self._groups[names]

    # ---- TorchRec's controls ----

    def reset_parameters(self) -> None:
        """Moved rows are forgotten, so each is created anew."""
        super().reset_parameters()
        for table in self._moved_weights:
            _loading.replace_rows(self._store, table, (), _loading.none_stay)

    def register_post_lookup_tracker_fn(self, record_fn: Any) -> NoReturn:
        raise UnsupportedError(
            f"TorchRec's tracker cannot follow the moved tables {list(self._moved_weights)}: put "
            "their collection in fqns_to_skip. ebbkv.push sends only the files that have changed"
        )

    def update_shards(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "a collection with moved tables cannot be resharded in place: use ebbkv.torch.save, "
            "and load that into a model with the new plan"
        )

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Plain weights beside sharded ones are those of a stock model's data-parallel tables."""
        weights = [value for key, value in state.items() if key.startswith(prefix + self.HOLDER)]
        plain = [type(weight) in (torch.Tensor, torch.nn.Parameter) for weight in weights]
        has_rows = any(
            isinstance(w, Entry) or getattr(w, "dtype", None) == torch.uint8 for w in weights
        )
        if not has_rows and any(p and w.dim() == 2 for p, w in zip(plain, weights, strict=True)):
            self._key_order.loaded = None
            if not all(plain):
                self._key_order.note_stock_load(self._store.world_size)
        super()._load_from_state_dict(state, prefix, *rest)

    # ---- Looking rows up ----

    def _distribute(self, ctx: Any, request: _Request) -> Any:
        ctx.moved_request = request
        if self._kept_names:
            return super().input_dist(ctx, request.features)
        _torchrec_internals.skip_input_dist(self)
        return KJTListSplitsAwaitable([], ctx)

    def forward(self, features: Any, touch: bool = True) -> Any:
        """`touch=False` applies to the moved tables."""
        request = _Request(keyed_jagged(features), touch)
        if not self._kept_names:
            return self._merged(request, None)
        ctx = self.create_context()
        return self.compute_and_output_dist(ctx, self._distribute(ctx, request).wait().wait())

    def input_dist(self, ctx: Any, features: Any, touch: bool = True) -> Any:
        """A pipeline calls this a step ahead, which is when the disk reads should start."""
        request = _Request(keyed_jagged(features), touch)
        awaitable = self._distribute(ctx, request)
        if _torchrec_internals.frees_input_early(self):
            request.features = _copy_of(request.features)
        # Bad input is refused in the forward pass, where it is an error on all ranks.
        with contextlib.suppress(Error):
            request.bags = self._tape.prefetch(self._all_moved.lookup.bags(request.features))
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

    def _groups_in_force(self) -> tuple[list[_Group], bool]:
        """The frozen tables and the others, and whether there are any others."""
        with torch._C.DisableTorchFunctionSubclass():  # A stand-in's checks are slow.
            trains = [weight.requires_grad for weight in self._moved_weights.values()]
        if len(set(trains)) == 1:
            return [self._all_moved], trains[0]
        by_training: dict[bool, list[str]] = {}
        for name, is_training in zip(self._moved_weights, trains, strict=True):
            by_training.setdefault(is_training, []).append(name)
        return [self._group(tuple(names)) for names in by_training.values()], True

    def _merged(self, request: _Request, kept: Any) -> Any:
        """`kept` is the awaitable output of the tables that stay, if there are any."""
        groups, trains = self._groups_in_force()
        if (
            not trains
            and _autograd.is_training_pass(self.training)
            and not _autograd.is_in_backward()
        ):
            self._update.before_frozen_pass(self)
        moved = [(group.lookup, self._embed(group, request)) for group in groups]
        trained = moved[0][1] if moved[0][1].requires_grad else moved[-1][1]
        finish = functools.partial(self._assemble, moved=moved, features=request.features)
        # Past the metaclass, which is slow and serves only tracers. `embed` has refused those.
        return type.__call__(_Result, kept, trained, finish)

    def _embed(self, group: _Group, request: _Request) -> Any:
        def prepare() -> Bags:
            ready = request.bags if group is self._all_moved else None
            bags = ready or group.lookup.bags(request.features)
            if bags.ids.is_cuda:  # A pipeline made them on another stream.
                stream = torch.cuda.current_stream(bags.ids.device)
                request.features.record_stream(stream)
                for tensor in bags.tensors():
                    tensor.record_stream(stream)
            return bags

        return _autograd.embed(self._tape, group.owner, prepare, self.training, request.touch)


def _copy_of(features: Any) -> Any:
    """A copy that outlives the pipeline's freeing of the input's storage."""
    weights, varies = features.weights_or_none(), features.variable_stride_per_key()
    return KeyedJaggedTensor(
        features.keys(),
        features.values().clone(),
        None if weights is None else weights.clone(),
        features.lengths().clone(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if varies else None,
        inverse_indices=features.inverse_indices_or_none(),
    )


def _by_place(lookup: JaggedLookup, parts: Sequence[Any]) -> Outputs:
    return {(s.table, s.key): part for s, part in zip(lookup.inputs, parts, strict=True)}


class PooledWithMovedTables(_WithMovedTables):
    HOLDER, POOLED = "embedding_bags", True

    def _assemble(
        self, kept: Any, moved: list[tuple[JaggedLookup, torch.Tensor]], features: Any
    ) -> Any:
        moved = [(lookup, lookup.whole_batch(pooled, features)) for lookup, pooled in moved]
        if kept is None and len(moved) == 1:
            return self._key_order.output(moved[0][0].dims, moved[0][1])
        by_name = {} if kept is None else kept.to_dict()
        parts = {place: by_name[name] for place, name in self._kept_names.items()}
        for lookup, pooled in moved:
            parts |= _by_place(lookup, pooled.split(lookup.dims, dim=1))
        ordered = [parts[place] for place in self._output_names]
        return self._key_order.output(
            [part.shape[1] for part in ordered], torch.cat(ordered, dim=1)
        )


class SequencesWithMovedTables(_WithMovedTables):
    HOLDER, POOLED = "embeddings", False

    def _assemble(
        self, kept: Any, moved: list[tuple[JaggedLookup, torch.Tensor]], features: Any
    ) -> dict[str, Any]:
        parts = {place: kept[name] for place, name in self._kept_names.items()}
        inverse = features.inverse_indices_or_none()
        need_indices = _torchrec_internals.needs_indices(self)
        for lookup, rows in moved:
            sequences = lookup.sequences(lookup.split(rows, features), features, need_indices)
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
