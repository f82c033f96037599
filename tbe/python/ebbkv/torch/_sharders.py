"""Sharders that hide the moved tables from TorchRec's planner, and open one store for them all."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingEnv2D

from .. import _config
from .._calls import logger
from .._errors import ConfigError, StateError
from .._store import Store
from . import _fused, _policies, _stock, _torchrec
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
    module: Any
    sharder: Any


class _Moves:
    """The tables that move. The first collection to be sharded opens their store."""

    def __init__(self, moves: dict[str, _Move], config: _config.Config) -> None:
        self.by_name = moves
        self._config = config
        self._opened: tuple[Store, _fused.BackwardUpdate] | None = None
        self._taken: set[str] = set()

    def take(self, names: list[str], env: Any, device: Any) -> tuple[Store, _fused.BackwardUpdate]:
        if again := self._taken.intersection(names):
            raise StateError(
                f"these sharders have already moved {sorted(again)}: call ebbkv.torch.sharders "
                "for each DistributedModelParallel"
            )
        if isinstance(env, ShardingEnv2D):
            raise ConfigError("moved tables have no replicas: use DistributedModelParallel")
        if self._opened is None:
            layers = self._layers(env.world_size, device)
            store = Store(layers, comm=Comm(env.process_group) if env.world_size > 1 else None)
            self._opened = store, _fused.BackwardUpdate(store)
        self._taken.update(names)
        return self._opened

    def _layers(self, world_size: int, device: Any) -> list[_config.Layer]:
        entries = []
        given: list[_config.Layer] = [
            {"gradient_reduce": "mean" if get_gradient_division() else "sum"}
        ]
        for name, move in self.by_name.items():
            table = move.table
            options = _fused.options_of(
                table, _weight(move.module, name), move.sharder.fused_params
            )
            entry = _torchrec.table_entry(table, _torchrec.inputs([table], qualified=True))
            entries.append(entry | {"optimizer": _fused.optimizer_entry(table, options)})
            if (kvzch := options.get("kvzch_tbe_config")) and kvzch not in given:
                given.append(kvzch)
                if kvzch.kvzch_eviction_trigger_mode == 2 and options.get("l2_cache_size"):
                    above = {"above": f"{options['l2_cache_size']}GiB"}
                    given.append({"eviction": {"triggers": {"MEM_UTIL": above}}})
        given += [*_config.layers(self._config), device_layer(device or "cpu")]
        tables = [move.table for move in self.by_name.values()]
        return _policies.layers(tables, _under_top_level(entries, given), given, world_size)


def _under_top_level(entries: list[dict[str, Any]], given: list[_config.Layer]) -> list[Any]:
    """Drops each table's optimizer keys that `given` sets at the top level, so `given` wins."""
    probes = [
        {"type": "sgd", "lr": 1, "eps": 1, "beta1": 0, "beta2": 0, "weight_decay": 0},
        {"type": "adam", "lr": 2, "eps": 2, "beta1": 0.5, "beta2": 0.5, "weight_decay": 1},
    ]
    # A key is set if it comes out the same over both probes. Only `optimizer` is looked at.
    quiet = {"eviction": {"triggers": {"ITERATION": "off"}}}
    tables = [
        entry | {"eviction": {"triggers": {"ID_COUNT": {"above": 10**18}}}} for entry in entries
    ]
    first, second = (
        _config.describe([{"optimizer": probe, "tables": tables}, *given, quiet])["optimizer"]
        for probe in probes
    )
    return [
        entry
        | {"optimizer": {k: v for k, v in entry["optimizer"].items() if first[k] != second[k]}}
        for entry in entries
    ]


def _without(module: Any, names: Iterable[str]) -> Any:
    """A shallow copy of a collection, with only its other tables."""
    kind, configs = _kind(module), _configs(module)
    kept = [index for index, table in enumerate(configs) if table.name not in names]
    rest = copy.copy(module)
    holder = {configs[i].name: getattr(module, kind.HOLDER)[configs[i].name] for i in kept}
    rest._modules = {**module._modules, kind.HOLDER: torch.nn.ModuleDict(holder)}
    pooled_lists = ("_embedding_bag_configs",)
    for name in (
        pooled_lists if kind.POOLED else ("_embedding_configs", "_embedding_names_by_table")
    ):
        setattr(rest, name, [getattr(module, name)[index] for index in kept])
    return rest


def _keep_values(store: Store, module: Any, names: list[str]) -> None:
    """TorchRec keeps the values of some collections that were not built on the meta device."""
    for name in names:
        weight = _weight(module, name).detach()
        if weight.is_meta or (weight.is_cpu and _kind(module).POOLED):
            continue
        for ids in _stock.blocks(len(weight), weight.shape[1]):
            mine = np.asarray(ids)[store.owner(ids) == store.rank]
            store.write(name, mine, weight[torch.from_numpy(mine)].float().cpu())


class _MovingSharder(ModuleSharder):  # type: ignore[misc]
    """Extends a copy of the user's sharder."""

    moves: _Moves

    def _moved(self, module: Any) -> list[str]:
        return [table.name for table in _configs(module) if table.name in self.moves.by_name]

    def shardable_parameters(self, module: Any) -> dict[str, Any]:
        moved = self._moved(module)
        stock = super().shardable_parameters(module)
        kept = {name: weight for name, weight in stock.items() if name not in moved}
        # With nothing to plan, TorchRec would not call `shard`, and would allocate every table.
        if moved and not kept:
            return {_PLACEHOLDER: torch.nn.Parameter(torch.empty(1, 4, device="meta"))}
        return kept

    def shard(
        self, module: Any, params: Any, env: Any, device: Any = None, module_fqn: str | None = None
    ) -> Any:
        stock = super().shard
        if not (moved := self._moved(module)):
            return stock(module, params, env, device, module_fqn)
        store, update = self.moves.take(moved, env, device)
        plan = {name: part for name, part in params.items() if name not in (*moved, _PLACEHOLDER)}
        sharded = extend(
            stock(_without(module, moved), plan, env, device, module_fqn), _kind(module)
        )
        sharded.adopt_tables(module, _configs(module), store, update)
        if not store.checkpoints():
            _keep_values(store, module, moved)
        return sharded


def _collections(module: Any, by_type: dict[type, Any]) -> Iterator[tuple[Any, Any]]:
    """Each collection, with the sharder that TorchRec will give it, or None."""
    sharder = by_type.get(type(module))
    if isinstance(module, _COLLECTIONS):
        yield module, sharder
        return
    for child in module.children():
        yield from _collections(child, {} if sharder else by_type)


def _find_moves(model: Any, names: Sequence[str] | None, base: list[Any]) -> dict[str, _Move]:
    moves: dict[str, _Move] = {}
    known: list[str] = []
    for module, sharder in dict(_collections(model, {s.module_type: s for s in base})).items():
        for table in _configs(module):
            known.append(table.name)
            if names is not None and table.name not in names:
                continue
            if sharder is None:
                why = "its collection is a subclass with no sharder, or part of another's module"
                if names is not None:
                    raise _torchrec.refusal(table, f"it cannot move: {why}")
                logger.warning("table %r stays with TorchRec: %s", table.name, why)
            else:
                moves[table.name] = _Move(table, module, sharder)
    if unknown := sorted(set(names or ()) - set(known)):
        raise ConfigError(f"the model has no table {unknown[0]!r}; it has {', '.join(known)}")
    if names is None and not moves:
        raise ConfigError("the model has no unsharded TorchRec collection whose tables can move")
    for name, move in moves.items():
        if known.count(name) > 1:
            raise _torchrec.refusal(move.table, "another collection has a table of this name")
    return moves


def build(
    model: Any, tables: Iterable[str] | None, config: _config.Config, base: Iterable[Any] | None
) -> list[Any]:
    if isinstance(tables, str):
        raise ConfigError(f"tables must be a list of names, not {tables!r}")
    stock = get_default_sharders() if base is None else list(base)
    for default in (EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()):
        if all(sharder.module_type is not default.module_type for sharder in stock):
            stock.append(default)
    moves = _Moves(_find_moves(model, None if tables is None else list(tables), stock), config)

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
