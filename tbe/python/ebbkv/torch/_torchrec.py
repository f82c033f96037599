"""Translates TorchRec's table configs into ours. Every option is honoured or refused."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._errors import ConfigError

_TABLE_OPTIONS = {
    *("name", "embedding_dim", "feature_names", "pooling", "data_type", "init_fn"),
    *("num_embeddings", "weight_init_min", "weight_init_max"),  # these shape the default init_fn
    *("use_virtual_table", "virtual_table_eviction_policy"),
    "total_num_buckets",  # not needed, since rows move to any number of ranks
}
# New rows of a virtual table lie within this of 0, for FP32 and for the narrower types.
_VIRTUAL_FP32_RANGE, _VIRTUAL_RANGE = math.sqrt(1 / 4e9), 0.001


def refusal(table: Any, text: str) -> ConfigError:
    return ConfigError(f"table {table.name!r}: {text}")


def refuse_others(table: Any, options: Any, honoured: set[str]) -> None:
    """Refuses each further option, known or not, that is not what TorchRec would make it."""
    names = [field.name for field in dataclasses.fields(options)]
    plain = type(options)(**{name: getattr(options, name) for name in names if name in honoured})
    for name in names:
        if name not in honoured and getattr(options, name) != getattr(plain, name):
            raise refusal(table, f"ebbkv does not support {name}={getattr(options, name)!r}")


def _choice(table: Any, option: str, allowed: tuple[str, ...]) -> str:
    value = getattr(table, option, None)
    name = str(getattr(value, "name", value))
    if name not in allowed:
        raise refusal(table, f"{option} must be one of {', '.join(allowed)}, not {name}")
    return name.lower()


def _default_range(table: Any) -> tuple[float, float]:
    low, high = table.weight_init_min, table.weight_init_max
    reach = math.sqrt(1 / table.num_embeddings)
    # A number of rows that no machine holds means "unlimited", as a virtual table's does.
    if table.use_virtual_table or reach < _VIRTUAL_FP32_RANGE / 10:
        reach = _VIRTUAL_FP32_RANGE if table.data_type.name == "FP32" else _VIRTUAL_RANGE
    return -reach if low is None else low, reach if high is None else high


def _init(table: Any) -> dict[str, Any]:
    function: Any = table.init_fn
    given: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        given = function.keywords
        function = function.func
    if function is torch.nn.init.uniform_ and given.keys() <= {"a", "b"}:
        low, high = given.get("a", 0.0), given.get("b", 1.0)
        if (low, high) == (table.get_weight_init_min(), table.get_weight_init_max()):
            low, high = _default_range(table)
        return {"type": "uniform", "low": low, "high": high}
    if function is torch.nn.init.normal_ and given.keys() <= {"mean", "std"}:
        return {"type": "normal", "mean": given.get("mean", 0.0), "std": given.get("std", 1.0)}
    if function is torch.nn.init.zeros_:
        return {"type": "zeros"}
    raise refusal(
        table,
        "rows are created on first use, so init_fn must be torch.nn.init's uniform_, normal_ or "
        "zeros_, or a functools.partial of one with keywords",
    )


@dataclasses.dataclass(frozen=True)
class Input:
    """Where a feature of the store gets its ids, and the score that each of them adds."""

    feature: str
    key: str
    table: str  # as the store names it
    dim: int
    score: float | None
    virtual: bool


def _score(table: Any, key: str) -> float | None:
    policy = table.virtual_table_eviction_policy
    mapping = getattr(policy, "feature_score_mapping", None) or {}
    default = getattr(policy, "feature_score_default_value", None)
    if not getattr(policy, "enable_auto_feature_score_collection", False):
        if mapping or default is not None:
            raise refusal(table, "feature scores need enable_auto_feature_score_collection")
        return None
    score = mapping.get(key, default)
    if score is None and not policy.eviction_ttl_mins:
        raise refusal(table, f"{key!r} is not in feature_score_mapping, which has no default")
    return float(score or 0)


def output_names(tables: Sequence[Any]) -> dict[tuple[str, str], str]:
    """By table and key, in output order. A key that feeds several tables gives `key@table`."""
    uses = collections.Counter(key for table in tables for key in table.feature_names)
    return {
        (table.name, key): f"{key}@{table.name}" if uses[key] > 1 else key
        for table in tables
        for key in table.feature_names
    }


def check_tables(tables: Sequence[Any], pooled: bool) -> None:
    kind = "EmbeddingBagConfigs" if pooled else "EmbeddingConfigs"
    for table in tables:
        if not hasattr(table, "feature_names") or hasattr(table, "pooling") != pooled:
            raise ConfigError(f"tables must be TorchRec's {kind}, not {table!r}")
    names = collections.Counter(table.name for table in tables)
    for table in tables:
        if names[table.name] > 1:
            raise refusal(table, "another table has this name")
        if not pooled and table.embedding_dim != tables[0].embedding_dim:
            raise refusal(table, "the tables of an EmbeddingCollection must have one embedding_dim")
        # TorchRec's models read the names back from the configs.
        table.feature_names = table.feature_names or [table.name]


def inputs(tables: Sequence[Any], renamed: Mapping[str, str] | None = None) -> list[Input]:
    """In output order. Features are named as the outputs are or, if the store's name for each
    table is given, `key@table`."""
    names = output_names(tables)
    return [
        Input(
            f"{key}@{renamed[table.name]}" if renamed else names[table.name, key],
            key,
            renamed[table.name] if renamed else table.name,
            table.embedding_dim,
            _score(table, key),
            table.use_virtual_table,
        )
        for table in tables
        for key in table.feature_names
    ]


def table_entry(table: Any, name: str, inputs: Sequence[Input]) -> dict[str, Any]:
    """An entry for our config's `tables`, without its eviction policy."""
    refuse_others(table, table, _TABLE_OPTIONS)
    pooled = hasattr(table, "pooling")
    return {
        "name": name,
        "dim": table.embedding_dim,
        "rows": min(int(table.num_embeddings), 2**63) or "auto",
        "dtype": _choice(table, "data_type", ("FP32", "FP16", "BF16")),
        "pooling": _choice(table, "pooling", ("SUM", "MEAN")) if pooled else "none",
        "features": [source.feature for source in inputs if source.table == name],
        "init": _init(table),
    }
