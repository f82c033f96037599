"""Translates TorchRec's table configs into ours. Every option is honoured or refused."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._calls import logger
from .._errors import ConfigError

# TorchRec decays once a round. With `expire`, our rounds are this far apart by default.
_STEPS_PER_ROUND = 10_000

_TABLE_OPTIONS = {
    *("name", "embedding_dim", "feature_names", "pooling", "data_type", "init_fn"),
    *("num_embeddings", "weight_init_min", "weight_init_max"),  # these shape the default init_fn
    *("use_virtual_table", "virtual_table_eviction_policy", "total_num_buckets"),
}
_POLICY_OPTIONS = {
    *("training_id_eviction_trigger_count", "training_id_keep_count", "enable_eviction"),
    *("eviction_threshold", "eviction_ttl_mins", "decay_rate"),
    *("enable_auto_feature_score_collection", "feature_score_mapping"),
    "feature_score_default_value",
    *("meta_header_len", "embedding_dim", "initialized"),  # TorchRec's own bookkeeping
}


def _refusal(table: Any, text: str) -> ConfigError:
    return ConfigError(f"table {table.name!r}: {text}")


def _refuse_others(table: Any, options: Any, honoured: set[str]) -> None:
    """Refuses each further option, known or not, that is not what TorchRec would make it."""
    names = [field.name for field in dataclasses.fields(options)]
    plain = type(options)(**{name: getattr(options, name) for name in names if name in honoured})
    for name in names:
        if name not in honoured and getattr(options, name) != getattr(plain, name):
            raise _refusal(table, f"ebbkv does not support {name}={getattr(options, name)!r}")


def _choice(table: Any, option: str, allowed: tuple[str, ...]) -> str:
    value = getattr(table, option, None)
    name = str(getattr(value, "name", value))
    if name not in allowed:
        raise _refusal(table, f"{option} must be one of {', '.join(allowed)}, not {name}")
    return name.lower()


def _init(table: Any) -> dict[str, Any]:
    function: Any = table.init_fn
    given: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        given = function.keywords
        function = function.func
    if function is torch.nn.init.uniform_ and given.keys() <= {"a", "b"}:
        return {"type": "uniform", "low": given.get("a", 0.0), "high": given.get("b", 1.0)}
    if function is torch.nn.init.normal_ and given.keys() <= {"mean", "std"}:
        return {"type": "normal", "mean": given.get("mean", 0.0), "std": given.get("std", 1.0)}
    if function is torch.nn.init.zeros_:
        return {"type": "zeros"}
    raise _refusal(
        table,
        "rows are created on first use, so init_fn must be torch.nn.init's uniform_, normal_ or "
        "zeros_, or a functools.partial of one with keywords",
    )


def _decay(table: Any, rate: float, round_length: float, unit: str) -> dict[str, Any]:
    if not 0 < rate <= 1:
        raise _refusal(table, f"decay_rate must be above 0 and at most 1, not {rate}")
    if rate == 1:
        return {}
    return {"half_life": f"{max(1, round(round_length * math.log(0.5, rate)))} {unit}"}


def _by_count(table: Any, policy: Any) -> dict[str, Any]:
    if not policy.eviction_threshold:
        return {}
    decay = _decay(table, policy.decay_rate, _STEPS_PER_ROUND, "steps")
    return {"expire": {"min_count": policy.eviction_threshold}, **decay}


def _by_time(_table: Any, policy: Any) -> dict[str, Any]:
    return {"expire": {"ttl": f"{policy.eviction_ttl_mins}min"}} if policy.eviction_ttl_mins else {}


def _by_count_and_time(table: Any, policy: Any) -> dict[str, Any]:
    by_count, by_time = _by_count(table, policy), _by_time(table, policy)
    if not by_count or not by_time:
        return by_count or by_time
    # One table's durations cannot mix steps and time, so here the ttl stands for a round.
    decay = _decay(table, policy.decay_rate, policy.eviction_ttl_mins, "min")
    return {"expire": by_count["expire"] | by_time["expire"], **decay}


def _by_norm(_table: Any, policy: Any) -> dict[str, Any]:
    return {"expire": {"min_l2": policy.eviction_threshold}} if policy.eviction_threshold else {}


def _by_score(table: Any, policy: Any) -> dict[str, Any]:
    if not policy.enable_eviction:
        return {}
    if policy.eviction_ttl_mins:
        return _by_time(table, policy)
    decay = _decay(table, policy.decay_rate, _STEPS_PER_ROUND, "steps")
    return {"order": "score", "action": "drop", **decay}


_POLICIES: dict[str, Callable[[Any, Any], dict[str, Any]]] = {
    "CountBasedEvictionPolicy": _by_count,
    "TimestampBasedEvictionPolicy": _by_time,
    "CountTimestampMixedEvictionPolicy": _by_count_and_time,
    "FeatureL2NormBasedEvictionPolicy": _by_norm,
    "FeatureScoreBasedEvictionPolicy": _by_score,
    "NoEvictionPolicy": lambda _table, _policy: {},
}


def _eviction(table: Any, policy: Any, world_size: int) -> dict[str, Any]:
    translate = _POLICIES.get(type(policy).__name__)
    if translate is None:
        raise _refusal(table, f"ebbkv does not support {type(policy).__name__}")
    _refuse_others(table, policy, _POLICY_OPTIONS)
    eviction: dict[str, Any] = {"action": "spill", **translate(table, policy)}
    # TorchRec's row counts are per rank, and ours are summed over the ranks.
    above = getattr(policy, "training_id_eviction_trigger_count", 0) * world_size
    target = getattr(policy, "training_id_keep_count", 0) * world_size
    if target and not above:
        raise _refusal(table, "training_id_keep_count needs training_id_eviction_trigger_count")
    if above and getattr(policy, "enable_eviction", True):
        counts = {"above": above, "target": target} if target else {"above": above}
        eviction["triggers"] = {"ID_COUNT": counts}
    return eviction


@dataclasses.dataclass(frozen=True)
class Input:
    """Where a feature of the store gets its ids, and the score that each of them adds."""

    feature: str
    key: str
    table: str
    dim: int
    score: float | None


def _score(table: Any, key: str) -> float | None:
    policy = table.virtual_table_eviction_policy
    mapping = getattr(policy, "feature_score_mapping", None) or {}
    default = getattr(policy, "feature_score_default_value", None)
    if not getattr(policy, "enable_auto_feature_score_collection", False):
        if mapping or default is not None:
            raise _refusal(table, "feature scores need enable_auto_feature_score_collection")
        return None
    score = mapping.get(key, default)
    if score is None and not policy.eviction_ttl_mins:
        raise _refusal(table, f"{key!r} is not in feature_score_mapping, which has no default")
    return float(score or 0)


def inputs(tables: Sequence[Any]) -> list[Input]:
    """In output order. As in TorchRec, a key that feeds several tables gives `key@table`."""
    for table in tables:
        if not dataclasses.is_dataclass(table) or not hasattr(table, "pooling"):
            raise ConfigError(f"tables must be TorchRec's EmbeddingBagConfigs, not {table!r}")
    names = collections.Counter(table.name for table in tables)
    for table in tables:
        if names[table.name] > 1:
            raise _refusal(table, "another table has this name")
        # TorchRec's models read the names back from the configs.
        table.feature_names = table.feature_names or [table.name]
    uses = collections.Counter(key for table in tables for key in table.feature_names)
    return [
        Input(
            f"{key}@{table.name}" if uses[key] > 1 else key,
            key,
            table.name,
            table.embedding_dim,
            _score(table, key),
        )
        for table in tables
        for key in table.feature_names
    ]


def table_entry(table: Any, features: list[str], world_size: int) -> dict[str, Any]:
    """An entry for our config's `tables`."""
    _refuse_others(table, table, _TABLE_OPTIONS)
    if table.total_num_buckets is not None:
        logger.warning(
            "table %r needs no total_num_buckets: rows move to any number of ranks", table.name
        )
    entry = {
        "name": table.name,
        "dim": table.embedding_dim,
        "dtype": _choice(table, "data_type", ("FP32", "FP16", "BF16")),
        "pooling": _choice(table, "pooling", ("SUM", "MEAN")),
        "features": features,
        "init": _init(table),
    }
    if (policy := table.virtual_table_eviction_policy) is not None:
        entry["eviction"] = _eviction(table, policy, world_size)
        logger.info("table %r: %s becomes %s", table.name, type(policy).__name__, entry["eviction"])
    return entry
