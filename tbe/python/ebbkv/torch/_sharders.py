"""Sharders that hide the moved tables from TorchRec's planner, and open one store for them all."""

import collections
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingEnv2D, ShardingType

from .. import _config
from .._calls import logger
from .._errors import ConfigError, Error, StateError
from .._store import Store
from . import _fused, _key_order, _loading, _planner, _policies, _torchrec, _torchrec_internals
from ._collection import device_layer
from ._comm import Comm
from ._sharded import MovedTable, PooledWithMovedTables, SequencesWithMovedTables, extend

_COLLECTIONS = (EmbeddingBagCollection, EmbeddingCollection)
_PLACEHOLDER = "ebbkv_placeholder"


def _kind(module: Any) -> Any:
    pooled = isinstance(module, EmbeddingBagCollection)
    return PooledWithMovedTables if pooled else SequencesWithMovedTables


def _configs(module: Any) -> list[Any]:
    pooled = _kind(module).POOLED
    return list(module.embedding_bag_configs() if pooled else module.embedding_configs())


def _weight(module: Any, name: str) -> Any:
    return getattr(module, _kind(module).HOLDER)[name].weight


@dataclass(frozen=True)
class _Move:
    table: Any
    path: str  # of its collection
    module: Any
    sharder: Any


class _Moves:
    """The tables that move, by their names in the store. The first collection to be sharded opens
    that store."""

    def __init__(
        self, moves: dict[str, _Move], config: _config.Config, key_order: _key_order.Given
    ) -> None:
        self._by_name, self._config, self._key_order = moves, config, key_order
        self._update: _fused.BackwardUpdate | None = None
        self._taken: set[str] = set()
        pooled = {m.path: m.module for m in moves.values() if _kind(m.module).POOLED}
        keys = {p: list(_torchrec.output_names(_configs(m)).values()) for p, m in pooled.items()}
        _key_order.check_given(key_order, keys)

    def of(self, module: Any) -> dict[str, str]:
        """The store's name for each moved table of a collection, which may be a copy."""
        renamed = {}
        for table in _configs(module):
            alike = {n: m for n, m in self._by_name.items() if m.table.name == table.name}
            own = [name for name, move in alike.items() if move.module is module] or list(alike)
            if len(own) > 1:
                raise StateError(
                    f"several collections have a table {table.name!r}: call ebbkv.torch.sharders "
                    "on the very model that is sharded, and not on a copy"
                )
            if own:
                renamed[table.name] = own[0]
        return renamed

    def key_order_of(self, table: str) -> Sequence[str] | None:
        move, given = self._by_name[table], self._key_order
        if not _kind(move.module).POOLED:
            return None
        return given.get(move.path) if isinstance(given, Mapping) else given

    def take(self, names: list[str], env: Any, device: Any) -> _fused.BackwardUpdate:
        if again := self._taken.intersection(names):
            raise StateError(
                f"these sharders have already moved {sorted(again)}: call ebbkv.torch.sharders "
                "for each DistributedModelParallel"
            )
        if isinstance(env, ShardingEnv2D):
            raise ConfigError("moved tables have no replicas: use DistributedModelParallel")
        if self._update is None:
            layers, unnamed = self._layers(env.world_size, device)
            store = Store(layers, comm=Comm(env.process_group) if env.world_size > 1 else None)
            self._update = _fused.BackwardUpdate(store, unnamed)
        self._taken.update(names)
        return self._update

    def cache_size(self, world_size: int) -> str:
        """On a GPU. A bad config is refused later, when all ranks open the store."""
        try:
            return str(_config.describe(self._layers(world_size, "cuda:0")[0])["memory"]["device"])
        except Error:
            return "0B"

    def _layers(self, world_size: int, device: Any) -> tuple[list[_config.Layer], list[str]]:
        """The store's config, and the tables for which nothing names an optimizer."""
        entries, named = [], set()
        given: list[_config.Layer] = [{"gradient_reduce": _fused.gradient_reduce()}]
        for name, move in self._by_name.items():
            table, weight = move.table, _weight(move.module, move.table.name)
            options = _fused.options_of(table, weight, move.sharder.fused_params)
            if options.keys() & {"optimizer", "learning_rate"}:
                named.add(name)
            inputs = _torchrec.inputs([table], {table.name: name})
            entry = _torchrec.table_entry(table, name, inputs)
            entries.append(entry | {"optimizer": _fused.optimizer_entry(table, options)})
            if (kvzch := options.get("kvzch_tbe_config")) and kvzch not in given:
                given.append(kvzch)
                if kvzch.kvzch_eviction_trigger_mode == 2 and options.get("l2_cache_size"):
                    above = {"above": f"{options['l2_cache_size']}GiB"}
                    given.append({"eviction": {"triggers": {"MEM_UTIL": above}}})
        given += [*_config.layers(self._config), device_layer(device or "cpu")]
        for entry, keys in zip(entries, _optimizer_keys_set(entries, given), strict=True):
            entry["optimizer"] = {k: v for k, v in entry["optimizer"].items() if k not in keys}
            if keys & {"type", "lr"}:
                named.add(entry["name"])
        tables = [move.table for move in self._by_name.values()]
        layers = _policies.layers(tables, entries, given, world_size, needs_mode=True)
        return layers, [name for name in self._by_name if name not in named]


def _optimizer_keys_set(entries: list[Any], given: list[_config.Layer]) -> list[set[str]]:
    """For each table, the keys of `optimizer` that `given` sets, at either level."""
    probes = [
        {"type": "sgd", "lr": 1, "eps": 1, "beta1": 0, "beta2": 0, "weight_decay": 0},
        {"type": "adam", "lr": 2, "eps": 2, "beta1": 0.5, "beta2": 0.5, "weight_decay": 1},
    ]
    # A key is set if it comes out the same over both probes. Only `optimizer` is looked at.
    quiet = {"eviction": {"triggers": {"ITERATION": "off"}}}
    counted = {"optimizer": {}, "eviction": {"triggers": {"ID_COUNT": {"above": 10**18}}}}
    tables = [entry | counted for entry in entries]
    first, second = (
        _config.describe([{"optimizer": probe, "tables": tables}, *given, quiet])["tables"]
        for probe in probes
    )
    return [
        {key for key in probes[0] if one["optimizer"][key] == other["optimizer"][key]}
        for one, other, _ in zip(first, second, entries, strict=False)
    ]


def _keep_values(store: Store, module: Any, renamed: Mapping[str, str]) -> None:
    """TorchRec keeps the values of some collections that were not built on the meta device."""
    for name, table in renamed.items():
        weight = _weight(module, name)
        if not weight.is_meta and not (weight.is_cpu and _kind(module).POOLED):
            _loading.from_weight(store, table, weight)


class _MovingSharder(ModuleSharder):  # type: ignore[misc]
    """Extends a copy of the user's sharder."""

    moves: _Moves
    _plans_placeholder = False

    def shardable_parameters(self, module: Any) -> dict[str, Any]:
        if moved := self.moves.of(module):
            _planner.leave_room(self.moves.cache_size)
        stock = super().shardable_parameters(module)
        kept = {name: weight for name, weight in stock.items() if name not in moved}
        # With nothing to plan, TorchRec would not call `shard`, and would allocate every table.
        self._plans_placeholder = bool(moved and not kept)
        if self._plans_placeholder:
            return {_PLACEHOLDER: torch.nn.Parameter(torch.empty(1, 4, device="meta"))}
        return kept

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The planner asks this after shardable_parameters, and warns of data-parallel tables."""
        kinds: list[str] = super().sharding_types(compute_device_type)
        whole = ShardingType.TABLE_WISE.value
        return [whole] if self._plans_placeholder and whole in kinds else kinds

    def shard(
        self, module: Any, params: Any, env: Any, device: Any = None, module_fqn: str | None = None
    ) -> Any:
        stock = super().shard
        if not (moved := self.moves.of(module)):
            return stock(module, params, env, device, module_fqn)
        names, kind, tables = list(moved.values()), _kind(module), _configs(module)
        update = self.moves.take(names, env, device)
        plan = {name: part for name, part in params.items() if name not in (*moved, _PLACEHOLDER)}
        rest = _torchrec_internals.without_tables(module, kind.HOLDER, tables, moved)
        sharded = extend(stock(rest, plan, env, device, module_fqn), kind)
        sharded.adopt_tables(module, tables, moved, update, self.moves.key_order_of(names[0]))
        if not update.store.checkpoints():
            _keep_values(update.store, module, moved)
        return sharded


def _collections(module: Any, path: str, by_type: dict[type, Any]) -> Iterator[tuple[Any, ...]]:
    """Each collection, with its path and the sharder that TorchRec will give it, or None."""
    sharder = by_type.get(type(module))
    if isinstance(module, _COLLECTIONS):
        yield module, (path, sharder)
        return
    for name, child in module.named_children():
        yield from _collections(child, f"{path}.{name}".lstrip("."), {} if sharder else by_type)


def _find_moves(model: Any, names: Sequence[str] | None, base: list[Any]) -> dict[str, _Move]:
    moves: list[_Move] = []
    known: list[str] = []
    found = dict(_collections(model, "", {sharder.module_type: sharder for sharder in base}))
    for module, (path, sharder) in found.items():
        for table in _configs(module):
            known.append(table.name)
            if names is not None and table.name not in names:
                continue
            if sharder is None:
                why = "its collection is a subclass with no sharder, or part of another's module"
                if names is not None:
                    raise _torchrec.refusal(table, f"it cannot move: {why}")
                logger.info("table %r stays with TorchRec: %s", table.name, why)
            else:
                moves.append(_Move(table, path, module, sharder))
    if unknown := sorted(set(names or ()) - set(known)):
        raise ConfigError(f"the model has no table {unknown[0]!r}; it has {', '.join(known)}")
    if names is None and not moves:
        raise ConfigError("the model has no unsharded TorchRec collection whose tables can move")
    uses = collections.Counter(move.table.name for move in moves)
    return {
        f"{m.path}.{m.table.name}" if uses[m.table.name] > 1 else m.table.name: m for m in moves
    }


def build(
    model: Any,
    tables: Iterable[str] | None,
    config: _config.Config,
    base: Iterable[Any] | None,
    key_order: _key_order.Given,
) -> list[Any]:
    if isinstance(tables, str):
        raise ConfigError(f"tables must be a list of names, not {tables!r}")
    stock = get_default_sharders() if base is None else list(base)
    for default in (EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()):
        if all(sharder.module_type is not default.module_type for sharder in stock):
            stock.append(default)
    found = _find_moves(model, None if tables is None else list(tables), stock)
    moves = _Moves(found, config, key_order)

    def moving(sharder: Any) -> Any:
        extended = extend(copy.copy(sharder), _MovingSharder)
        extended.moves = moves
        return extended

    return [moving(s) if issubclass(s.module_type, _COLLECTIONS) else s for s in stock]


def store_of(model: torch.nn.Module) -> Store:
    stores = {module.store for module in model.modules() if isinstance(module, MovedTable)}
    if len(stores) != 1:
        raise StateError(
            f"the model's moved tables are in {len(stores)} stores, not one. They move when "
            "DistributedModelParallel gets ebbkv.torch.sharders(model), and a plan made with those"
        )
    return stores.pop()
