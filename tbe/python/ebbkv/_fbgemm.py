"""Reads FBGEMM's KVZCHTBEConfig as a layer of our config. FBGEMM itself is never imported."""

from typing import Any

from ._errors import ConfigError

DISABLED = 0
_TRIGGERS = (None, "ITERATION", "MEM_UTIL", "MANUAL", "ID_COUNT", "FREE_MEM")  # by trigger mode
_HONOURED = {
    "kvzch_eviction_trigger_mode",
    *("eviction_free_mem_threshold_gb", "eviction_free_mem_check_interval_batch"),
    # These tune FBGEMM's estimate of a cut-off, which ebbkv takes from a sample.
    *("threshold_calculation_bucket_stride", "threshold_calculation_bucket_num"),
}


def is_kvzch(value: object) -> bool:
    return hasattr(value, "kvzch_eviction_trigger_mode")


def layer(kvzch: Any) -> dict[str, Any]:
    for name, default in kvzch._field_defaults.items():
        if name not in _HONOURED and (value := getattr(kvzch, name)) != default:
            raise ConfigError(f"KVZCHTBEConfig: ebbkv does not support {name}={value!r}")
    mode = kvzch.kvzch_eviction_trigger_mode
    if not isinstance(mode, int) or not 0 <= mode < len(_TRIGGERS):
        raise ConfigError(f"kvzch_eviction_trigger_mode must be 0 to 5, not {mode!r}")
    if mode == DISABLED:
        return {}
    eviction: dict[str, Any] = {"expire": {"triggers": [_TRIGGERS[mode], "MANUAL"]}}
    if _TRIGGERS[mode] == "FREE_MEM":
        eviction |= {
            "check_interval": kvzch.eviction_free_mem_check_interval_batch,
            "check_lag": 0,
            "triggers": {"FREE_MEM": {"below": f"{kvzch.eviction_free_mem_threshold_gb}GiB"}},
        }
    return {"eviction": eviction}
