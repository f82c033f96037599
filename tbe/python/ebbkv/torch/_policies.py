"""Translates TorchRec's eviction policies, so that they forget a row only when FBGEMM would."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _config, _fbgemm
from .._calls import logger
from .._errors import ConfigError
from ._torchrec import refusal, refuse_others

Settings = dict[str, Any]

_NEVER = 10**18  # the highest count that a config takes
_MINUTES_PER_SCORE_DECAY = 24 * 60
_DEFAULT_ITERATION_STEPS = 10_000  # rounded up to a whole number of checks

_OPTIONS = {
    *("training_id_eviction_trigger_count", "training_id_keep_count", "enable_eviction"),
    *("eviction_threshold", "eviction_ttl_mins", "decay_rate"),
    *("enable_auto_feature_score_collection", "feature_score_mapping"),
    "feature_score_default_value",
    *("meta_header_len", "embedding_dim", "initialized"),  # TorchRec's own bookkeeping
}


@dataclass(frozen=True)
class _Rounds:
    """When a table forgets. Counts are summed over the ranks, where TorchRec's are per rank."""

    triggers: list[str]
    above: int
    target: int
    steps_apart: int | None  # if the rounds come at a fixed interval


def _decay(table: Any, rate: float, period: float | None, unit: str) -> Settings:
    if not 0 < rate <= 1:
        raise refusal(table, f"decay_rate must be above 0 and at most 1, not {rate}")
    if rate == 1 or not period:
        return {}
    return {"half_life": f"{max(1, round(period * math.log(0.5, rate)))} {unit}"}


def _by_count(table: Any, policy: Any, rounds: _Rounds) -> Settings:
    if not policy.eviction_threshold:
        return {}
    # FBGEMM decays once a round. Any guess at an irregular period could decay faster.
    decay = _decay(table, policy.decay_rate, rounds.steps_apart, "steps")
    return {"expire": {"min_count": policy.eviction_threshold}, **decay}


def _by_time(_table: Any, policy: Any, _rounds: _Rounds) -> Settings:
    return {"expire": {"ttl": f"{policy.eviction_ttl_mins}min"}} if policy.eviction_ttl_mins else {}


def _by_count_and_time(table: Any, policy: Any, rounds: _Rounds) -> Settings:
    by_count, by_time = _by_count(table, policy, rounds), _by_time(table, policy, rounds)
    # No decay, since one table's durations cannot mix steps and time.
    return {"expire": by_count["expire"] | by_time["expire"]} if by_count and by_time else {}


def _by_norm(_table: Any, policy: Any, _rounds: _Rounds) -> Settings:
    return {"expire": {"min_l2": policy.eviction_threshold}} if policy.eviction_threshold else {}


def _by_score(table: Any, policy: Any, rounds: _Rounds) -> Settings:
    if not policy.enable_eviction:
        return {}
    if policy.eviction_ttl_mins:
        return _by_time(table, policy, rounds)
    ordered = {
        "order": "score",
        **_decay(table, policy.decay_rate, _MINUTES_PER_SCORE_DECAY, "min"),
    }
    if rounds.above or rounds.target:
        count = _id_count(rounds.above or _NEVER, rounds.target)
        return ordered | {"action": "drop", "expire": {}, **count}
    return ordered | ({"action": "drop"} if "FREE_MEM" in rounds.triggers else {})


_POLICIES: dict[str, Callable[[Any, Any, _Rounds], Settings]] = {
    "CountBasedEvictionPolicy": _by_count,
    "TimestampBasedEvictionPolicy": _by_time,
    "CountTimestampMixedEvictionPolicy": _by_count_and_time,
    "FeatureL2NormBasedEvictionPolicy": _by_norm,
    "FeatureScoreBasedEvictionPolicy": _by_score,
    "NoEvictionPolicy": lambda _table, _policy, _rounds: {},
}


def _id_count(above: int, target: int) -> Settings:
    counts = {"above": max(above, target), "target": target} if target else {"above": above}
    return {"triggers": {"ID_COUNT": counts}}


def _own(settings: Settings, name: str) -> Settings:
    own: Settings = next(t["eviction"] for t in settings["tables"] if t["name"] == name)
    return own


def _rounds(table: Any, name: str, world_size: int, settings: Settings | None) -> _Rounds:
    policy = table.virtual_table_eviction_policy
    above = getattr(policy, "training_id_eviction_trigger_count", 0) * world_size
    target = getattr(policy, "training_id_keep_count", 0) * world_size
    if settings is None:
        return _Rounds(["MANUAL"], above, target, None)
    shared = settings["eviction"]
    triggers = shared["expire"].get("triggers")
    if not triggers:  # No trigger mode was given, so every trigger that someone asked for counts.
        count = _own(settings, name)["triggers"]["ID_COUNT"]
        asked_for = {
            "FREE_MEM": not above,
            "MEM_UTIL": shared["triggers"]["MEM_UTIL"] != "off",
            "ID_COUNT": count != "off" and count["above"] != _NEVER,
            "ITERATION": shared["triggers"]["ITERATION"] != "off",
            "MANUAL": True,
        }
        triggers = [trigger for trigger, wanted in asked_for.items() if wanted]
    steps = None
    if "ITERATION" in triggers:
        iteration = shared["triggers"]["ITERATION"]
        interval = shared["check_interval"]
        default = math.ceil(_DEFAULT_ITERATION_STEPS / interval) * interval
        steps = default if iteration == "off" else iteration["every"]
    return _Rounds(triggers, above if "ID_COUNT" in triggers else 0, target, steps)


def _eviction(table: Any, rounds: _Rounds) -> Settings:
    policy = table.virtual_table_eviction_policy
    translate = _POLICIES.get(type(policy).__name__)
    if translate is None:
        raise refusal(table, f"ebbkv does not support {type(policy).__name__}")
    refuse_others(table, policy, _OPTIONS)
    eviction: Settings = {"action": "spill"}
    if rounds.above and getattr(policy, "enable_eviction", True):
        eviction |= _id_count(rounds.above, rounds.target)
    eviction |= translate(table, policy, rounds)
    if "expire" in eviction:
        eviction["expire"]["triggers"] = rounds.triggers
    return eviction


def _fitting_checks(layers: list[_config.Layer]) -> list[_config.Layer]:
    """FBGEMM's iteration trigger takes any interval, so shorten N until it divides ours."""
    every_step = {"eviction": {"check_interval": 1, "check_lag": 0}}
    try:
        _config.describe(layers)
    except ConfigError:
        iteration = _config.describe([*layers, every_step])["eviction"]["triggers"]["ITERATION"]
        rest = _config.describe([*layers, {"eviction": {"triggers": {"ITERATION": "off"}}}])
        every, longest = iteration["every"], rest["eviction"]["check_interval"]
        interval = next(n for n in range(min(longest, every), 0, -1) if every % n == 0)
        lag = min(rest["eviction"]["check_lag"], interval - 1)
        return [{"eviction": {"check_interval": interval, "check_lag": lag}}]
    return []


def _check_mode(table: Any, name: str, settings: Settings, needs_mode: bool) -> None:
    """For a table whose policy forgets rows."""
    shared = settings["eviction"]
    listed = shared["expire"].get("triggers", ())
    own = _own(settings, name).get("expire", {}).get("triggers", ["MANUAL"])
    if needs_mode and not listed and own == ["MANUAL"]:
        raise refusal(
            table,
            "its eviction policy has no trigger mode, and the planner's constraints do not reach "
            "a moved table. Pass config=KVZCHTBEConfig(kvzch_eviction_trigger_mode=...) to the "
            "sharders, or set eviction.expire.triggers in their config",
        )
    if "MEM_UTIL" in listed and shared["triggers"]["MEM_UTIL"] == "off":
        raise refusal(
            table,
            "trigger mode 2 has no threshold, so its policy would never apply: set "
            "eviction.triggers.MEM_UTIL.above in the config",
        )


def layers(
    tables: Sequence[Any],
    entries: list[Settings],
    given: list[_config.Layer],
    world_size: int,
    needs_mode: bool = False,
) -> list[_config.Layer]:
    """A store's whole config: the tables' `entries`, then their policies, then `given`.

    `needs_mode` says that the trainer may have a trigger mode where it cannot be seen.
    """
    kvzch: list[Any] = [layer for layer in given if _fbgemm.is_kvzch(layer)]
    disabled = kvzch and kvzch[-1].kvzch_eviction_trigger_mode == _fbgemm.DISABLED
    ruled = {
        entry["name"]: table
        for table, entry in zip(tables, entries, strict=True)
        if table.virtual_table_eviction_policy is not None and not disabled
    }

    def policies(settings: Settings | None) -> list[Settings]:
        return [
            {"name": name, "eviction": _eviction(table, _rounds(table, name, world_size, settings))}
            for name, table in ruled.items()
        ]

    # A first draft shows which triggers the given layers turn on.
    draft: list[_config.Layer] = [{"tables": entries}, {"tables": policies(None)}, *given]
    fitting = _fitting_checks(draft)
    settings = _config.describe(draft + fitting)
    final = policies(settings)
    for policy in final:
        name, eviction = policy["name"], policy["eviction"]
        if "expire" in eviction or eviction["action"] == "drop":
            _check_mode(ruled[name], name, settings, needs_mode)
        logger.info("table %r: its policy becomes %s", name, eviction)
    return [{"tables": entries}, {"tables": final}, *given, *fitting]
