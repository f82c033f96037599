"""Names the operations that PyTorch hands to a tensor subclass."""

from typing import Any

import torch

from .._errors import StateError

# Not UnsupportedError: PyTorch's operators take a TypeError for NotImplemented, and go on.
Refusal = StateError

# These neither read nor write a tensor's values.
METADATA = frozenset(
    {
        *("shape", "size", "numel", "nelement", "dim", "ndim", "ndimension", "stride", "nbytes"),
        *("dtype", "itemsize", "element_size", "is_floating_point", "is_complex", "is_quantized"),
        *("layout", "is_sparse", "is_sparse_csr", "is_nested", "is_mkldnn", "is_contiguous"),
        *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_xla", "is_xpu", "is_mps"),
        *("requires_grad", "is_leaf", "grad_fn", "retains_grad", "is_inference", "_version"),
        *("names", "_base", "_is_view", "__repr__", "__format__", "__hash__", "__dir__"),
    }
)


def operation_name(func: Any) -> str:
    """A function's or a property's name. Assigning to `data` is "set data"."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    described = func.__self__
    attribute: str = getattr(described, "__name__", None) or described.fget.__name__
    return attribute if name == "__get__" else f"set {attribute}"


def plainly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operation as if its tensors were of no subclass."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)
