"""What all our modules share: nn.Module's controls either reach the rows or are refused."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from .._batch import Selection
from .._errors import InvalidArgumentError, UnsupportedError
from .._store import Store
from . import _autograd, _operator
from ._entry import Source
from ._gradients import Gradient
from ._holder import RowsHolder
from ._parameter import RowsParameter
from ._prefetched import Given, Prefetched
from ._tape import Owner, tape_of
from ._tensors import Bags

Self = TypeVar("Self", bound="StoreModule")

_BY_ID = "use store.read, store.write and store.items. To tie weights, put two modules on one table"
# Attributes and arguments of PyTorch's and TorchRec's modules, and what to do without them.
ADVICE = {
    **dict.fromkeys(("weight", "_weight", "embeddings", "embedding_bags"), _BY_ID),
    "from_pretrained": "call load_state_dict({'weight': weight}), and requires_grad_(False)",
    "_freeze": "call requires_grad_(False)",
    "reset_parameters": "new rows get the table's `init`, and store.erase forgets rows",
    "num_embeddings": "any 64-bit id has a row, and store.stats() counts them",
    "max_norm": "normalize the output, or rewrite the rows with store.items and store.write",
    "scale_grad_by_freq": "scale the gradient in a hook on the output",
    "mode": "the feature's `pooling` is the mode. For `max`, reduce the output of an Embedding",
    "dtype": "the table's `dtype` says how rows are kept. Cast the output, which is float32",
    "device": "the store's `device` says where rows are kept",
}


class _AbsentError(UnsupportedError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


def refuse(name: str, kind: type[UnsupportedError] = UnsupportedError) -> NoReturn:
    raise kind(f"a module whose rows are in a store does not support {name}: {ADVICE[name]}")


class StoreModule(RowsHolder):
    """A module whose rows live in a store. The empty parameter `rows` stands for them."""

    KEY = "rows"

    def __init__(self, store: Store, features: Sequence[str], expose_parameter: bool) -> None:
        super().__init__()
        self.store = store
        self._tape, self._prefetched = tape_of(store), Prefetched()
        for name in features:
            if name not in store.features:
                known = ", ".join(store.features)
                raise InvalidArgumentError(f"there is no feature {name!r}; the store has {known}")
        self._selection = Selection(store.features, features)
        rows = RowsParameter.of(Gradient(self._tape, lambda other: other is owner), True)
        tables = list(dict.fromkeys(store.features[name].table for name in features))
        self._owner = owner = Owner(tables, rows)
        self._owner_index = len(self._tape.owners)
        self._tape.owners.append(owner)
        if expose_parameter:
            self.rows = rows
        else:  # PyTorch's tools expect a parameter or a buffer under each key of a state_dict.
            self.register_buffer("rows", torch.empty(0, device=self.device))

    @property
    def device(self) -> torch.device:
        return self._tape.device

    # ---- Looking rows up ----

    def _uses_operator(self) -> bool:
        """Whether a compiler is at work, on a call that creates and counts no rows."""
        return torch.compiler.is_compiling() and not (self.training and torch.is_grad_enabled())

    def _embed(
        self, prepare: Callable[[], Bags], touch: bool, given: Callable[[], Given] = tuple
    ) -> torch.Tensor:
        """A prefetch that was `given` the same has already prepared the call."""
        if self._uses_operator():
            bags = prepare()
            # PyTorch 2.9's compiler takes is_exporting() for True.
            if torch.compiler._is_exporting_flag or not torch.is_grad_enabled():
                return _operator.lookup(self._tape, bags)
            if bags.weights is None or not bags.weights.requires_grad:
                return _operator.lookup(self._tape, bags, self._owner_index, touch)
        output: torch.Tensor = _autograd.embed(
            self._tape,
            self._owner,
            lambda: self._prefetched.take(given) or prepare(),
            self.training,
            touch,
        )
        return output

    def _prefetch(self, bags: Bags, given: Given | None) -> None:
        if self._tape.on_gpu:
            self._prefetched.keep(given, self._tape.prefetch(bags.without_padding()[0]))
        else:
            self._tape.prefetch(bags)

    # ---- nn.Module's controls ----

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self._owner.parameter.requires_grad_(requires_grad)  # even if it is not exposed
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if "rows" not in self._parameters:
            self._owner.parameter.grad = None
        super().zero_grad(set_to_none)

    def _apply(self: Self, fn: Any, recurse: bool = True) -> Self:
        if fn(torch.empty(0, dtype=torch.float32, device=self.device)).dtype != torch.float32:
            refuse("dtype")
        return super()._apply(fn, recurse)

    def __getattr__(self, name: str) -> Any:
        if name in ADVICE:
            refuse(name, _AbsentError)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ADVICE:
            refuse(name)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise UnsupportedError(
            "a module whose rows are in a store cannot be copied. Copy its state_dict(), or use "
            "ebbkv.torch.save, and load that into a second model on a store of its own"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("TorchScript cannot reach a store: use torch.export")

    def _source(self) -> Source:
        return Source(self.store, {self._owner.tables[0]: "weight"}, self._owner.parameter)

    def extra_repr(self) -> str:
        features = (self.store.features[name] for name in self._selection.names)
        return ", ".join(f"{f.name!r} (dim={f.dim}, pooling={f.pooling})" for f in features)
