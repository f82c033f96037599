"""Keeps a trained order of keys from being lost in TorchRec's own pooled collection.

Nothing here reorders that collection's output, since its own state_dict could not carry the order.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import IncompatibleError
from . import _torchrec, _torchrec_internals
from ._key_order import UNKNOWN, unordered

_WRAPPERS = ("module", "_orig_mod", "_dmp_wrapped_module")


def _bare(path: str) -> list[str]:
    return [part for part in path.split(".") if part and part not in _WRAPPERS]


def _collection_at(state: Mapping[str, Any], path: str) -> Any:
    for name, model in state.items():
        if isinstance(model, torch.nn.Module):
            for at, module in model.named_modules(prefix=name, remove_duplicate=False):
                if _bare(at) == _bare(path) and _torchrec_internals.bag_configs(module):
                    return module
    return None


def _agree(keys: list[str], trained: list[str] | str) -> bool:
    """Keys that only one side has are those of added or retired tables."""
    if trained == UNKNOWN:
        return False
    return [key for key in keys if key in trained] == [key for key in trained if key in keys]


def _watch(sharded: Any, path: str, trained: list[str] | str) -> None:
    """A plan's order shows only in the output, and a user cannot choose it."""
    known = "an order that its save does not know" if trained == UNKNOWN else f"the order {trained}"
    refusal = (
        f"{path} was trained with the keys of .values() in {known}, and TorchRec's plan has its "
        "own. Read the output by key, or with KeyedTensor.regroup"
    )

    def checked(output: Any) -> Any:
        if _agree(output.keys(), trained):
            return output
        return unordered(output.keys(), output.length_per_key(), output.values(), refusal)

    if earlier := vars(sharded).get("_ebbkv_order_hook"):
        earlier.remove()
    sharded._ebbkv_order_hook = sharded.register_forward_hook(
        lambda _module, _input, awaitable: awaitable.callbacks.append(checked)
    )


def check(
    state: Mapping[str, Any], path: str, trained: list[str] | str | None
) -> Callable[[], None] | None:
    """For the collection at `path`, which has no moved table. Gives what the load must then do.

    `trained` is as `KeyOrder.loaded`.
    """
    collection = _collection_at(state, path)
    if collection is None:
        if trained:
            raise IncompatibleError(
                f"{path} was trained with an order of keys that a state dict cannot be checked "
                "against: give load the model itself, with TorchRec's EmbeddingBagCollection there"
            )
        return None
    declared = list(_torchrec.output_names(_torchrec_internals.bag_configs(collection)).values())
    if hasattr(collection, "output_dist"):
        return lambda: _watch(collection, path, trained or declared)
    if trained == UNKNOWN:
        raise IncompatibleError(
            f"{path} began as stock TorchRec's checkpoint, which does not say in what order its "
            "plan put the keys of .values(): load the save with ebbkv.torch.sharders(model, "
            "key_order=...), and save it again"
        )
    if trained and not _agree(declared, trained):
        raise IncompatibleError(
            f"{path} was trained with the keys of .values() in the order {trained}, but here they "
            f"are {declared}: declare its tables and their features in the trained order"
        )
    return None
