"""PyTorch modules over a Store, their optimizer, and sharders for TorchRec."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._config import Config
from .._store import Store
from ._collection import EmbeddingBagCollection, EmbeddingCollection
from ._comm import Comm
from ._embedding import Embedding, EmbeddingBag
from ._load import Loaded, load
from ._optimizer import Optimizer, clip_grad_norm_
from ._save import PendingSave, save

__all__ = [
    "Comm",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Loaded",
    "Optimizer",
    "PendingSave",
    "clip_grad_norm_",
    "load",
    "save",
    "sharders",
    "store_of",
]


def sharders(
    model: torch.nn.Module,
    tables: Iterable[str] | None = None,
    *,
    config: Config = None,
    base: Iterable[Any] | None = None,
    key_order: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
) -> list[Any]:
    """Sharders for DistributedModelParallel, which move tables of `model` into one store.

    Args:
        tables: the names of those that move; by default all.
        config: as for `Store`. It overrides the tables' optimizers, initializers and policies.
        base: the sharders for all that stays; by default TorchRec's.
        key_order: the keys of the pooled outputs, in the order in which the model was trained.
            A dict gives a list for each collection, by its path in `model`.
    """
    from . import _sharders  # It imports TorchRec, which is optional.

    return _sharders.build(model, tables, config, base, key_order)


def store_of(model: torch.nn.Module) -> Store:
    """The store that the sharders moved the model's tables into."""
    from . import _sharders

    return _sharders.store_of(model)
