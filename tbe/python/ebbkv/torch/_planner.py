"""Leaves room for the GPU's cache in TorchRec's plan."""

import string
from collections.abc import Callable

import torch

from . import _torchrec_internals

_UNITS = {
    **{unit: 1000**power for power, unit in enumerate(("B", "kB", "MB", "GB", "TB"))},
    **{unit: 1024**power for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB"))},
}


def _bytes(size: str, card: int) -> int:
    """Takes a size as a described config has it."""
    unit = size.lstrip(string.digits + ".")
    return int(float(size.removesuffix(unit)) * (card / 100 if unit == "%" else _UNITS[unit]))


def _card_bytes() -> int:
    if not torch.cuda.is_available():
        return 0
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def leave_room(cache_size: Callable[[int], str]) -> None:
    """Does nothing unless a planner for GPUs is calling. `cache_size` takes the number of ranks.

    A topology often has less than the card, by default 32 GiB. The cache takes that rest first.
    """
    found = _torchrec_internals.new_budget_of_planner()
    if not found or found[0].compute_device != "cuda":
        return
    whole, budget = found
    size, own_card = cache_size(whole.world_size), _card_bytes()
    for planned, device in zip(whole.devices, budget.devices, strict=True):
        card = max(own_card, planned.storage.hbm)
        device.storage.hbm -= max(_bytes(size, card) - (card - planned.storage.hbm), 0)
