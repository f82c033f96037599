"""What all our modules share: nn.Module's controls either reach the rows or are refused."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from .._abi import lib
from .._batch import Selection
from .._errors import InvalidArgumentError, UnsupportedError
from .._store import Store
from . import _autograd, _operator
from ._marker import Marker, Source, check_step
from ._parameter import RowsParameter
from ._tape import Owner, tape_of
from ._tensors import Bags

Self = TypeVar("Self", bound="StoreModule")

_BY_ID = "use store.read, store.write and store.items. To tie weights, put two modules on one table"
# Attributes and arguments of PyTorch's and TorchRec's modules, and what to do without them.
ADVICE = {
    **dict.fromkeys(("weight", "_weight", "embeddings", "embedding_bags"), _BY_ID),
    "from_pretrained": "fill the table with store.write, and call requires_grad_(False)",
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


def refuse(name: str) -> NoReturn:
    raise _AbsentError(
        f"a module whose rows are in a store does not support {name}: {ADVICE[name]}"
    )


class StoreModule(torch.nn.Module):
    """A module whose rows live in a store. Its only parameter, if any, is the empty `rows`."""

    def __init__(self, store: Store, features: Sequence[str], expose_parameter: bool) -> None:
        super().__init__()
        self.store = store
        self._tape = tape_of(store)
        for name in features:
            if name not in store.features:
                known = ", ".join(store.features)
                raise InvalidArgumentError(f"there is no feature {name!r}; the store has {known}")
        self._selection = Selection(store.features, features)
        self._owner = Owner(self._selection.names, trains_in_eval=bool(expose_parameter))
        if expose_parameter:
            rows = RowsParameter(torch.empty(0, dtype=torch.float32, device=self.device))
            rows.discard = functools.partial(self._tape.discard_grads, self._owner)
            self.rows = self._owner.parameter = rows

    @property
    def device(self) -> torch.device:
        return self._tape.device

    # ---- Looking rows up ----

    def _uses_operator(self) -> bool:
        """Whether a compiler is at work, on a call that gives the rows no gradient."""
        if not torch.compiler.is_compiling():
            return False
        if not torch.is_grad_enabled():
            return True
        may_train = self._owner.trains_in_eval and self._owner.trains
        return not self.training and (torch.compiler.is_exporting() or not may_train)

    def _embed(self, prepare: Callable[[], Bags], touch: bool) -> torch.Tensor:
        if self._uses_operator():
            bags = prepare()
            weights_train = bags.weights is not None and bags.weights.requires_grad
            if not (weights_train and torch.is_grad_enabled()) or torch.compiler.is_exporting():
                return _operator.lookup(self._tape, bags)
        output: torch.Tensor = _autograd.embed(
            self._tape, self._owner, prepare, self.training, touch
        )
        return output

    def _prefetch(self, bags: Bags) -> None:
        self._tape.handle.call(lib.ebb_prefetch, bags.struct())

    # ---- nn.Module's controls ----

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self._owner.requires_grad = requires_grad
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._tape.discard_grads(self._owner)
        super().zero_grad(set_to_none)

    def _apply(self: Self, fn: Any, recurse: bool = True) -> Self:
        if fn(torch.empty(0, dtype=torch.float32, device=self.device)).dtype != torch.float32:
            refuse("dtype")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._keep_parameter()
        return self

    def _keep_parameter(self) -> None:
        """PyTorch replaces a parameter in some conversions and loads, and ours has no values."""
        if self._owner.parameter is not None:
            self._parameters["rows"] = self._owner.parameter

    def __getattr__(self, name: str) -> Any:
        if name in ADVICE:
            refuse(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ADVICE:
            refuse(name)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise UnsupportedError(
            "a module whose rows are in a store cannot be copied. Build a second model: on the "
            "same store to share the rows, or on one that opens store.checkpoint(dir)"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("TorchScript cannot reach a store: use torch.export")

    # ---- state_dict ----

    def _stock_keys(self) -> Mapping[str, str]:
        return {self.store.features[self._selection.names[0]].table: "weight"}

    def get_extra_state(self) -> torch.Tensor:
        return Marker.of(Source(self.store, self._stock_keys()))

    def set_extra_state(self, state: Any) -> None:
        check_step(self.store, state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A checkpoint is the same with and without the empty parameter.
        destination.pop(prefix + "rows", None)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        for key in self._stock_keys().values():
            if prefix + key in state:
                check_step(self.store, state[prefix + key])
        if self._owner.parameter is not None:
            state = {**state, prefix + "rows": self._owner.parameter}
        super()._load_from_state_dict(state, prefix, *rest)
        self._keep_parameter()

    def extra_repr(self) -> str:
        features = (self.store.features[name] for name in self._selection.names)
        return ", ".join(f"{f.name!r} (dim={f.dim}, pooling={f.pooling})" for f in features)
