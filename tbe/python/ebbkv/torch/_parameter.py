"""The empty parameters that stand for rows, and their gradients.

Each operation on one reaches the rows, cannot concern them, or is refused. A dense optimizer may
treat both as the empty tensors that they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import _foreach_supported_types as _optimizers_fast_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_fast_types

from ._callers import called_from, called_under, in_dense_optimizer
from ._gradients import Gradient, Norms
from ._operations import METADATA, Refusal, operation_name, plainly

_REAL_GRAD: Any = torch.Tensor.grad
_ALIASES = {"data", "detach"}


def _targets(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """An operation's first argument, which is a list in a `_foreach_` one."""
    first = args[0] if args else next(iter(kwargs.values()))
    return list(first) if isinstance(first, list | tuple) else [first]


# ---- Parameters ----

_COMPILERS = ("torch.export", "torch._export", "torch._inductor")
_NOT_WRITES = {"requires_grad_", "share_memory_", "detach_"}
_WRITES = {
    *("__setitem__", "set data", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"),
}


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES
    return in_place or name in _WRITES


def _refuse_write(name: str) -> NoReturn:
    raise Refusal(
        f"this parameter is empty and only stands for rows in a store, so {name} would not reach "
        "them: skip parameters whose numel() is 0. New rows get their table's initializer, and "
        "load_state_dict or store.write gives rows values"
    )


def _check_copy() -> None:
    """A compiled or exported program finds the rows through its operator."""
    if not in_dense_optimizer() and not called_under(*_COMPILERS):
        raise Refusal(
            "this parameter is empty and only stands for rows in a store, so a copy of it would "
            "lack them: copy the model's state_dict(), or use ebbkv.torch.save"
        )


class StandIn(torch.nn.Parameter):
    """Refuses to be written or copied, since neither would reach the rows."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # It cannot trace the checks.
            return plainly(func, args, kwargs or {})
        name, kwargs = operation_name(func), kwargs or {}
        if name == "numel" and called_from("torch.nn.init"):  # Some skip an empty tensor.
            _refuse_write("nn.init")
        if name in METADATA:
            return plainly(func, args, kwargs)
        if name in _ALIASES:
            return StandIn(plainly(func, args, kwargs), False)
        written = [kwargs.get("out"), *(_targets(args, kwargs) if _writes(name) else ())]
        if any(isinstance(target, StandIn) for target in written) and not in_dense_optimizer():
            _refuse_write(name)
        if name == "clone":
            _check_copy()
        if any(issubclass(kind, _RowsGrad) for kind in types):
            return NotImplemented
        return plainly(func, args, kwargs)

    def _plain_copy(self) -> torch.nn.Parameter:
        _check_copy()
        return torch.nn.Parameter(torch.empty(self.shape, device=self.device), self.requires_grad)

    def __deepcopy__(self, memo: Any) -> torch.nn.Parameter:
        return self._plain_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)


class RowsParameter(StandIn):
    """Its `.grad` stands for `gradient`."""

    gradient: Gradient

    @classmethod
    def of(cls, gradient: Gradient, requires_grad: bool) -> "RowsParameter":
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=torch.float32, device=gradient.tape.device)
            parameter = cls(empty, requires_grad)
        parameter.gradient = gradient
        return parameter

    @property
    def grad(self) -> torch.Tensor | None:
        with torch._C.DisableTorchFunctionSubclass():
            if _REAL_GRAD.__get__(self) is None and not self.gradient.exists_anywhere():
                return None
            return _RowsGrad.of(self.gradient)

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        if isinstance(grad, _RowsGrad) and grad.gradient is self.gradient:
            return  # the end of `p.grad *= factor`
        self.gradient.discard(in_dense_optimizer)
        self.set_own_grad(grad)

    def set_own_grad(self, grad: torch.Tensor | None) -> None:
        """Sets the empty gradient that autograd keeps, and leaves the rows' alone."""
        with torch._C.DisableTorchFunctionSubclass():
            _REAL_GRAD.__set__(self, grad)


# ---- Gradients ----


def _refuse_on_gradient(what: str) -> NoReturn:
    raise Refusal(
        f"the gradient of rows in a store is not a tensor, so {what} cannot reach it. It has "
        "norm(), mul_(), div_() and zero_(), which torch.nn.utils.clip_grad_norm_ uses. For "
        "anything else, skip parameters whose numel() is 0, and put a hook on the module's output"
    )


def _norms(grads: list["_RowsGrad"], order: Any = 2, *_: Any, **options: Any) -> list[torch.Tensor]:
    order = options.get("p", options.get("ord", order))
    if order not in (2, "fro", None):
        _refuse_on_gradient(f"a norm of order {order}")
    norms_of, dtype = functools.cache(Norms), options.get("dtype") or torch.float32
    return [
        torch.tensor(
            norms_of(grad.gradient.tape).of(grad.gradient.covers), dtype=dtype, device=grad.device
        )
        for grad in grads
    ]


def _is_finite(grad: "_RowsGrad") -> torch.Tensor:
    return _norms([grad])[0].isfinite().view(1)


def _factor(given: Any, index: int) -> float | None:
    """The number that an operation has for its index-th target, if it has a single one."""
    value = given[index] if isinstance(given, list | tuple) else given
    return None if isinstance(value, torch.Tensor) and value.numel() != 1 else float(value)


_READS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("norm", "linalg_norm", "linalg_vector_norm"),
        lambda grad, *args, **options: _norms([grad], *args, **options)[0],
    ),
    "isfinite": _is_finite,
    **dict.fromkeys(("isnan", "isinf"), lambda grad: ~_is_finite(grad)),
    # TorchRec's clipping skips a gradient that has no elements.
    "numel": lambda _: 1,
}
_MULTIPLYING = {"mul_", "__imul__", "_foreach_mul_"}
_DIVIDING = {"div_", "__itruediv__", "__idiv__", "_foreach_div_"}
_ZEROING = {"zero_", "_foreach_zero_"}
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_SAME_VALUES = {*_ALIASES, "view", "reshape", "flatten", "contiguous", "float", "requires_grad_"}


class _RowsGrad(torch.Tensor):
    gradient: Gradient

    @classmethod
    def of(cls, gradient: Gradient) -> "_RowsGrad":
        grad = torch.empty(0, dtype=torch.float32, device=gradient.tape.device).as_subclass(cls)
        grad.gradient = gradient
        return grad

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in METADATA and name not in _READS:
            return plainly(func, args, kwargs)
        targets = _targets(args, kwargs)
        ours = {index: grad for index, grad in enumerate(targets) if isinstance(grad, cls)}
        if name in _SAME_VALUES and ours:
            return ours[0]
        if name == "set data" and args[0] is args[1]:  # the end of `p.grad.data *= factor`
            return None
        if name in _ZEROING:
            for grad in ours.values():
                grad.gradient.discard(in_dense_optimizer)
        elif name == _UNSCALING:
            for grad in ours.values():
                grad.gradient.unscale(args[2], args[1])
        elif name in _READS and ours and args:
            return _READS[name](*args, **kwargs)
        elif name == "_foreach_norm":
            return cls._foreach_norm(func, ours, *args, **kwargs)
        elif not (name in _MULTIPLYING | _DIVIDING and cls._scale(name, ours, args)):
            if not in_dense_optimizer():
                _refuse_on_gradient(name)
            for grad in torch.utils._pytree.tree_leaves((args, kwargs)):
                if isinstance(grad, cls):
                    grad.gradient.note_dense_step()
        return plainly(func, args, kwargs)

    @staticmethod
    def _foreach_norm(
        func: Any, ours: dict[int, "_RowsGrad"], *args: Any, **kwargs: Any
    ) -> list[torch.Tensor]:
        found = _norms(list(ours.values()), *args[1:], **kwargs)
        norms = dict(enumerate(plainly(func, args, kwargs))) | dict(zip(ours, found, strict=True))
        return list(norms.values())

    @staticmethod
    def _scale(name: str, ours: dict[int, "_RowsGrad"], args: Any) -> bool:
        """Returns whether the operation was one of scaling by numbers."""
        factors = {index: _factor(args[1], index) for index in ours if len(args) == 2}
        if not factors or None in factors.values():
            return False
        for index, factor in factors.items():
            assert factor is not None
            inverse = 1 / factor if factor else math.inf
            ours[index].gradient.scale(factor if name in _MULTIPLYING else inverse)
        return True


# One tensor of an unlisted type would put all the dense ones beside it on PyTorch's slow path.
_optimizers_fast_types.append(RowsParameter)
_clipping_fast_types.append(_RowsGrad)
