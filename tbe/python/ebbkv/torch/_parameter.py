"""The empty parameter through which a parent module reaches its child's rows."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import UnsupportedError

_ZEROING = {"zero_", "_foreach_zero_"}
_CLIPPING = {
    *("mul_", "div_", "clamp_", "clip_"),
    *("_foreach_mul_", "_foreach_div_", "_foreach_clamp_min_", "_foreach_clamp_max_"),
}
_REAL_GRAD: Any = torch.Tensor.grad


class _RowsGrad(torch.Tensor):
    """An empty gradient, which passes `zero_` on to the rows' gradients."""

    discard: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ZEROING | _CLIPPING:
            targets = args[0] if isinstance(args[0], list | tuple) else args[:1]
            for grad in (target for target in targets if isinstance(target, cls)):
                if name in _CLIPPING:
                    raise UnsupportedError(
                        "an exposed parameter is empty, so scaling or clipping its gradient would "
                        "miss the rows: use ebbkv.torch.clip_grad_norm_, or a hook on the output"
                    )
                grad.discard()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class RowsParameter(torch.nn.Parameter):
    """Clearing its gradient, in any of PyTorch's ways, calls `discard`."""

    discard: Callable[[], None]

    @property
    def grad(self) -> torch.Tensor | None:
        grad: torch.Tensor | None = _REAL_GRAD.__get__(self)
        if grad is None:
            return None
        watched = grad.as_subclass(_RowsGrad)
        watched.discard = self.discard
        return watched

    @grad.setter
    def grad(self, grad: torch.Tensor | None) -> None:
        if grad is None:
            self.discard()
        _REAL_GRAD.__set__(self, None if grad is None else grad.as_subclass(torch.Tensor))
