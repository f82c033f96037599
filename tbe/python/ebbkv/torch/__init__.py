"""PyTorch modules over a Store, and the optimizer that updates their rows."""

from ._collection import EmbeddingBagCollection
from ._comm import Comm
from ._modules import Embedding, EmbeddingBag
from ._optimizer import Optimizer

__all__ = ["Comm", "Embedding", "EmbeddingBag", "EmbeddingBagCollection", "Optimizer"]
